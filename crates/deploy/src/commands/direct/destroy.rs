//! Takes the controller's tokens, ends it, and then ends the cluster's VMs in every cloud.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use oneburst_cluster::Config;
use oneburst_model::{CloudName, ServiceId, VmId, VmState, count};
use oneburst_opennebula::Error as CloudError;
use oneburst_opennebula::direct::{CloudAccess, Register, names};
use serde_json::json;

use super::cloud_login::{self, CloudLogin};
use super::{Cluster, controller, standby};
use crate::cli::Destroy;
use crate::commands::disks::{Ending, check_can_be_ended};
use crate::commands::holdings::DataFate;
use crate::commands::lock::Lock;
use crate::commands::progress::Progress;
use crate::commands::report::print_destroyed;
use crate::commands::watch::{GRACE, describe};
use crate::{Console, Error};

/// How long the clouds must stay empty, since oned may still be carrying out the controller's last request.
const QUIET: Duration = Duration::from_secs(3);

type VmsByCloud = BTreeMap<CloudName, BTreeSet<VmId>>;

pub async fn destroy(config: &Config, options: &Destroy, console: &mut Console<'_>) -> Result<(), Error> {
    let (logins, _) = cloud_login::open_all(&options.file, config, &options.access, Some(&options.skip_cloud)).await?;
    let lock = Lock::take(logins[0].holdings(&config.name), "destroy", options.timeout, console).await?;
    lock.hold_during(destroy_locked(config, options, console)).await
}

async fn destroy_locked(config: &Config, options: &Destroy, console: &mut Console<'_>) -> Result<(), Error> {
    let name = &config.name;
    let (logins, register) =
        cloud_login::open_all(&options.file, config, &options.access, Some(&options.skip_cloud)).await?;
    let holdings = logins[0].holdings(name);
    let Some(register) = &register else {
        let fate = holdings.confirm_destroy(None, options, console).await?;
        let kept = holdings.release(&fate, console).await?;
        let json = json!({ "name": name, "service": null, "vms": [], "clouds": {}, "kept": kept });
        return print_destroyed(name, json, options, console);
    };
    let cluster = Cluster::new(&logins, register, options.timeout);
    check_none_is_missed(cluster, &options.skip_cloud)?;
    if !options.delete_data {
        standby::await_takeover(cluster, console).await?;
    }
    let mut vms = 0;
    for login in &logins {
        vms += login.vms(cluster.id).await.map_err(|error| login.blame(error))?.len();
    }
    let fate = holdings.confirm_destroy(Some(format!(", with its {}", count(vms, "VM"))), options, console).await?;
    let ended = end(cluster, options.hard, fate.keeps_disks(), &options.skip_cloud, console).await?;
    let kept = holdings.release(&fate, console).await?;
    if matches!(fate, DataFate::Kept) {
        standby::delete_spare_disks(cluster).await?;
    }
    // With the disks, the cluster keeps its id and its options.
    if !fate.keeps_disks() {
        holdings.cloud.delete_vm_template(register.template).await.map_err(|error| cluster.home.blame(error))?;
    }
    let vms: Vec<_> = ended.values().flatten().collect();
    let json = json!({ "name": name, "service": cluster.id, "vms": vms, "clouds": ended, "kept": kept });
    print_destroyed(name, json, options, console)
}

fn clouds_of(register: &Register) -> impl Iterator<Item = (&CloudName, &CloudAccess)> {
    register.deployment.clouds.iter().chain(&register.clouds_in_use)
}

/// Fails if the cluster uses a cloud that the command has neither logged in to nor been told to skip.
pub fn check_none_is_missed(Cluster { logins, register, .. }: Cluster<'_>, skipped: &[CloudName]) -> Result<(), Error> {
    for (cloud, access) in clouds_of(register).filter(|(cloud, _)| !skipped.contains(cloud)) {
        if !logins.iter().any(|login| login.is_cloud(access)) {
            let problem = format!(
                "the cluster uses it, as {} at {}; give the file a table for it with that account, or pass --skip-cloud {cloud}",
                access.user, access.endpoint
            );
            return Err(Error::InCloud { cloud: cloud.clone(), problem });
        }
    }
    Ok(())
}

/// Ends all of a cluster's VMs but those in the `skipped` clouds, and returns those that it found in each cloud.
pub async fn end(
    cluster: Cluster<'_>,
    is_hard: bool,
    keeps_data: bool,
    skipped: &[CloudName],
    console: &mut Console<'_>,
) -> Result<VmsByCloud, Error> {
    let Cluster { home, register, limit, .. } = cluster;
    let grace = (!is_hard).then_some(GRACE);
    standby::dismiss(cluster, keeps_data, console).await?;
    let with_disks = controller::find(cluster).await?.map(|vm| vm.disks()).filter(|vm| !vm.disks.is_empty());
    let ended = match with_disks {
        Some(controller) => {
            if keeps_data {
                check_can_be_ended(&controller)?;
            }
            let disks = cluster.holdings().disks();
            let mut ending = Ending::new(disks, controller.vm, limit).for_destroy(is_hard, keeps_data);
            ending.power_off(console).await?;
            let controllers: Vec<_> = home.controllers(cluster.id).await?.iter().map(|member| member.vm.id).collect();
            // The others go before the copy back, which may take an hour. One that will not end does not put that off.
            let others = end_vms(cluster, &controllers, grace, console).await;
            ending.finish(console).await?;
            let mut ended = others?;
            for spare in controllers.iter().filter(|vm| **vm != controller.vm) {
                Ending::new(disks, *spare, limit).for_destroy(true, false).finish(console).await?;
            }
            ended.entry(home.name.clone()).or_default().extend(controllers);
            ended
        }
        None => end_vms(cluster, &[], grace, console).await?,
    };
    give_up_clouds(cluster, skipped, console).await?;
    // No cloud has a VM any more, so the next file may lack one.
    register.set_clouds_in_use(&home.client, &BTreeMap::new()).await.map_err(|error| home.blame(error))?;
    Ok(ended)
}

/// Has the next controller forget what the cluster had in the `skipped` clouds, and says what is left to do there.
async fn give_up_clouds(cluster: Cluster<'_>, skipped: &[CloudName], console: &mut Console<'_>) -> Result<(), Error> {
    let Cluster { id, home, register, .. } = cluster;
    let used = clouds_of(register).map(|(cloud, _)| cloud);
    let given_up: BTreeSet<_> = used.filter(|cloud| skipped.contains(cloud)).cloned().collect();
    if given_up.is_empty() {
        return Ok(());
    }
    for cloud in &given_up {
        console.say(format!(
            "In cloud {cloud}, delete the VMs and revoke the tokens that begin with {}. If that cloud is gone for good, \
             take its table out of the file.",
            names::prefix(id)
        ));
    }
    let mut deployment = register.deployment.clone();
    deployment.skipped_clouds.extend(given_up);
    register.set_deployment(&home.client, &deployment).await.map_err(|error| home.blame(error))
}

/// Ends all of a cluster's VMs but the `spared` controllers, with no care for disks. VMs have the time `grace` to shut down.
pub async fn end_vms(
    cluster: Cluster<'_>,
    spared: &[VmId],
    grace: Option<Duration>,
    console: &mut Console<'_>,
) -> Result<VmsByCloud, Error> {
    let (mut progress, mut quiet_since) = (Progress::new(cluster.limit), Duration::ZERO);
    let mut teardown = Teardown {
        cluster: cluster.id,
        spared: spared.to_vec(),
        hard: false,
        controller_runs: true,
        found: BTreeMap::new(),
    };
    loop {
        teardown.hard = grace.is_none_or(|grace| progress.elapsed() > grace);
        let (mut lines, mut details) = (Vec::new(), Vec::new());
        for (index, login) in cluster.logins.iter().enumerate() {
            match teardown.step(login, index == 0, &mut details).await {
                Ok(0) => {}
                Ok(vms) => lines.push(format!("{} left in cloud {}", count(vms, "VM"), login.name)),
                Err(error @ CloudError::Unreachable { .. }) => lines.push(login.blame(error).to_string()),
                Err(error) => return Err(login.blame(error)),
            }
        }
        if !lines.is_empty() || !details.is_empty() {
            quiet_since = progress.elapsed();
        } else if progress.elapsed() > quiet_since + QUIET {
            return Ok(teardown.found);
        }
        match progress.wait(lines, console).await {
            Err(mut timeout) if !timeout.awaited.is_empty() => {
                timeout.awaited.extend(details);
                timeout.awaited.truncate(20);
                return Err(Error::VmsLeft(timeout));
            }
            Err(_) => tokio::time::sleep(QUIET).await,
            Ok(()) => {}
        }
    }
}

struct Teardown {
    cluster: ServiceId,
    spared: Vec<VmId>,
    hard: bool,
    controller_runs: bool,
    found: VmsByCloud,
}

impl Teardown {
    /// Returns how many VMs the cloud still has, and adds to `details` what it found.
    async fn step(
        &mut self,
        login: &CloudLogin,
        is_home: bool,
        details: &mut Vec<String>,
    ) -> Result<usize, CloudError> {
        let (prefix, controller) = (names::prefix(self.cluster), names::controller(self.cluster));
        if login.revoke_tokens(|token| token.starts_with(&prefix)).await? > 0 {
            details.push(format!("the controller had tokens for cloud {}", login.name));
        }
        let mut vms = login.vms(self.cluster).await?;
        if is_home {
            vms.retain(|vm| !self.spared.contains(&vm.id));
            self.controller_runs = vms.iter().any(|vm| vm.name == controller);
        }
        self.found.entry(login.name.clone()).or_default().extend(vms.iter().map(|vm| vm.id));
        // A controller that will not end, as on a lost host, has no token left to replace its workers with.
        for vm in vms.iter().filter(|vm| vm.name == controller || !self.controller_runs || self.hard) {
            details.push(describe(vm));
            if self.hard || vm.state != VmState::ShuttingDown {
                match login.client.act_on_vm(vm.id, if self.hard { "terminate-hard" } else { "terminate" }).await {
                    // Some states take no terminate, and pass.
                    Err(CloudError::Refused { reason, .. }) => details.push(reason),
                    outcome => outcome?,
                }
            }
        }
        Ok(vms.len())
    }
}
