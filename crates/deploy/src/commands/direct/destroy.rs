//! Takes the controller's tokens, ends it, and then ends the cluster's VMs in every cloud.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use oneburst_cluster::Config;
use oneburst_model::{CloudName, ServiceId, VmId, VmState, count};
use oneburst_opennebula::direct::{Register, names};
use oneburst_opennebula::{Error as CloudError, listed};
use serde_json::json;

use super::controller;
use super::site::{self, Site};
use crate::cli::Destroy;
use crate::commands::disks::{Ending, check_can_be_ended};
use crate::commands::progress::Progress;
use crate::commands::watch::{GRACE, describe};
use crate::{Console, Error};

/// How long the clouds must stay empty, since oned may still be carrying out the controller's last request.
const QUIET: Duration = Duration::from_secs(3);

pub async fn destroy(config: &Config, options: &Destroy, console: &mut Console<'_>) -> Result<(), Error> {
    let (sites, _) = site::open_all(&options.file, config, &options.access, &options.skip_cloud).await?;
    let lock = super::lock(&sites, config, "destroy", options.timeout, console).await?;
    lock.hold_during(destroy_locked(config, options, console)).await
}

async fn destroy_locked(config: &Config, options: &Destroy, console: &mut Console<'_>) -> Result<(), Error> {
    let name = &config.name;
    let (sites, register) = site::open_all(&options.file, config, &options.access, &options.skip_cloud).await?;
    let (holdings, mut vms) = (sites[0].holdings(name), None);
    if let Some(register) = &register {
        check_none_is_missed(register, &sites, &options.skip_cloud)?;
        for site in &sites {
            *vms.get_or_insert(0) +=
                site.vms(register.deployment.cluster).await.map_err(|error| site.blame(error))?.len();
        }
    }
    let vms = vms.map(|vms| format!(", with its {}", count(vms, "VM")));
    let fate = holdings.confirm_destroy(vms, options, console).await?;
    let keeps_disks = fate.keeps_disks();
    let mut ended = BTreeMap::new();
    if let Some(register) = &register {
        ended = end(&sites, register, options.hard, keeps_disks, options.timeout, console).await?;
    }
    let kept = holdings.release(&fate, console).await?;
    if let Some(register) = &register {
        let cluster = register.deployment.cluster;
        // With the disks, the cluster keeps its id and its options.
        if !keeps_disks {
            sites[0].client.delete_vm_template(register.template).await.map_err(|error| sites[0].blame(error))?;
        }
        for cloud in &options.skip_cloud {
            console.say(format!(
                "In cloud {cloud}, delete the VMs and revoke the tokens that begin with {}.",
                names::prefix(cluster)
            ));
        }
    }
    let vms: Vec<_> = ended.values().flatten().collect();
    match register.map(|register| register.deployment.cluster) {
        id if options.json => console
            .print(format!("{:#}", json!({ "name": name, "service": id, "vms": vms, "clouds": ended, "kept": kept }))),
        Some(_) => console.print(format!("Cluster {name} is destroyed.")),
        None => console.print(format!("You have no cluster called {name}.")),
    }
}

pub fn check_none_is_missed(register: &Register, sites: &[Site], skipped: &[CloudName]) -> Result<(), Error> {
    let used = register.deployment.clouds.iter().chain(&register.clouds_in_use);
    for (cloud, access) in used.filter(|(cloud, _)| !skipped.contains(cloud)) {
        if !sites.iter().any(|site| site.is_cloud(access)) {
            let problem = format!(
                "the cluster uses it, as {} at {}; give the file a table for it with that account, or pass --skip-cloud {cloud}",
                access.user, access.endpoint
            );
            return Err(Error::InCloud { cloud: cloud.clone(), problem });
        }
    }
    Ok(())
}

/// Ends all of a cluster's VMs, and returns those that it found in each cloud.
pub async fn end(
    sites: &[Site],
    register: &Register,
    is_hard: bool,
    keeps_data: bool,
    limit: Duration,
    console: &mut Console<'_>,
) -> Result<BTreeMap<CloudName, BTreeSet<VmId>>, Error> {
    let (home, cluster, grace) = (&sites[0], register.deployment.cluster, (!is_hard).then_some(GRACE));
    let with_disks = controller::find(home, cluster).await?.map(|vm| vm.disks()).filter(|vm| !vm.disks.is_empty());
    let ended = match with_disks {
        Some(controller) => {
            if keeps_data {
                check_can_be_ended(&controller)?;
            }
            let disks = home.holdings(&register.deployment.name).disks();
            let mut ending = Ending::new(disks, controller.vm, limit).for_destroy(is_hard, keeps_data);
            ending.power_off(console).await?;
            // The others go before the copy back, which may take an hour. One that will not end does not put that off.
            let others = end_vms(sites, cluster, Some(controller.vm), grace, limit, console).await;
            ending.finish(console).await?;
            let mut ended = others?;
            ended.entry(home.name.clone()).or_default().insert(controller.vm);
            ended
        }
        None => end_vms(sites, cluster, None, grace, limit, console).await?,
    };
    // No cloud has a VM any more, so the next file may lack one.
    register.set_clouds_in_use(&home.client, &BTreeMap::new()).await.map_err(|error| home.blame(error))?;
    Ok(ended)
}

/// The same for all but the `spared` controller, and with no care for disks. VMs have the time `grace` to shut down.
pub async fn end_vms(
    sites: &[Site],
    cluster: ServiceId,
    spared: Option<VmId>,
    grace: Option<Duration>,
    limit: Duration,
    console: &mut Console<'_>,
) -> Result<BTreeMap<CloudName, BTreeSet<VmId>>, Error> {
    let (mut progress, mut quiet_since) = (Progress::new(limit), Duration::ZERO);
    let mut teardown = Teardown { cluster, spared, hard: false, controller_runs: true, found: BTreeMap::new() };
    loop {
        teardown.hard = grace.is_none_or(|grace| progress.elapsed() > grace);
        let (mut lines, mut details) = (Vec::new(), Vec::new());
        for (index, site) in sites.iter().enumerate() {
            match teardown.step(site, index == 0, &mut details).await {
                Ok(0) => {}
                Ok(vms) => lines.push(format!("{} left in cloud {}", count(vms, "VM"), site.name)),
                Err(error @ CloudError::Unreachable { .. }) => lines.push(site.blame(error).to_string()),
                Err(error) => return Err(site.blame(error)),
            }
        }
        if !lines.is_empty() || !details.is_empty() {
            quiet_since = progress.elapsed();
        } else if progress.elapsed() > quiet_since + QUIET {
            return Ok(teardown.found);
        }
        progress.show(lines, console);
        match progress.pause().await {
            Err(waited) if !progress.last().is_empty() => {
                return Err(Error::VmsLeft {
                    waited,
                    reasons: listed(progress.last().iter().chain(&details).take(20)),
                });
            }
            Err(_) => tokio::time::sleep(QUIET).await,
            Ok(()) => {}
        }
    }
}

struct Teardown {
    cluster: ServiceId,
    spared: Option<VmId>,
    hard: bool,
    controller_runs: bool,
    found: BTreeMap<CloudName, BTreeSet<VmId>>,
}

impl Teardown {
    /// Returns how many VMs the cloud still has, and adds to `details` what it found.
    async fn step(&mut self, site: &Site, is_home: bool, details: &mut Vec<String>) -> Result<usize, CloudError> {
        let (prefix, controller) = (names::prefix(self.cluster), names::controller(self.cluster));
        if site.revoke_tokens(|token| token.starts_with(&prefix)).await? > 0 {
            details.push(format!("the controller had tokens for cloud {}", site.name));
        }
        let mut vms = site.vms(self.cluster).await?;
        if is_home {
            vms.retain(|vm| Some(vm.id) != self.spared);
            self.controller_runs = vms.iter().any(|vm| vm.name == controller);
        }
        self.found.entry(site.name.clone()).or_default().extend(vms.iter().map(|vm| vm.id));
        // A controller that will not end, as on a lost host, has no token left to replace its workers with.
        for vm in vms.iter().filter(|vm| vm.name == controller || !self.controller_runs || self.hard) {
            details.push(describe(vm));
            if self.hard || vm.state != VmState::ShuttingDown {
                match site.client.act_on_vm(vm.id, if self.hard { "terminate-hard" } else { "terminate" }).await {
                    // Some states take no terminate, and pass.
                    Err(CloudError::Refused { reason, .. }) => details.push(reason),
                    outcome => outcome?,
                }
            }
        }
        Ok(vms.len())
    }
}
