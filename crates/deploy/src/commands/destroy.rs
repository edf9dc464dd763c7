//! `destroy`: deleting a cluster's service, and seeing to it that no VM is left.

use std::collections::BTreeSet;

use oneburst_cluster::ProviderKind;
use oneburst_model::{CONTROLLER_ROLE, ServiceId, VmId, VmState, count};
use oneburst_onegate::ServiceState;
use oneburst_opennebula::{Cloud, Error as CloudError, Service};
use serde_json::json;

use super::disks::Ending;
use super::holdings::Holdings;
use super::lock::Lock;
use super::progress::Progress;
use super::report::print_destroyed;
use super::watch::{GRACE, describe};
use super::{direct, find_service};
use crate::cli::Destroy;
use crate::error::Timeout;
use crate::{Console, Error};

pub async fn destroy(options: &Destroy, console: &mut Console<'_>) -> Result<(), Error> {
    let config = super::load_cluster_file(&options.file)?.config;
    if config.provider() == ProviderKind::Direct {
        return direct::destroy(&config, options, console).await;
    }
    let cloud = options.access.cloud()?;
    let holdings = Holdings { cloud: &cloud, user: cloud.user().await?.id, cluster: &config.name };
    let lock = Lock::take(holdings, "destroy", options.timeout, console).await?;
    lock.hold_during(destroy_service(holdings, options, console)).await
}

async fn destroy_service(holdings: Holdings<'_>, options: &Destroy, console: &mut Console<'_>) -> Result<(), Error> {
    let (cloud, name) = (holdings.cloud, holdings.cluster);
    let service = find_service(holdings).await?;
    let vms = service.as_ref().map(|it| format!(", service {}, with its {}", it.id, count(it.vms().count(), "VM")));
    let fate = holdings.confirm_destroy(vms, options, console).await?;
    let mut ended = BTreeSet::new();
    if let Some(service) = &service {
        end_controller(holdings, service, fate.keeps_disks(), options, console).await?;
        ended = end(cloud, service, options, console).await?;
    }
    if let Some(template) = holdings.deployed_template().await?
        && !is_in_use(cloud, template.id).await?
    {
        cloud.delete_vm_template(template.id).await?;
    }
    let kept = holdings.release(&fate, console).await?;
    let id = service.map(|service| service.id);
    print_destroyed(name, json!({ "name": name, "service": id, "vms": ended, "kept": kept }), options, console)
}

/// A controller that has disks is not left to OneFlow, which deletes a VM that takes no terminate, and its data with it.
async fn end_controller(
    holdings: Holdings<'_>,
    service: &Service,
    keeps_disks: bool,
    options: &Destroy,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    let cloud = holdings.cloud;
    for &controller in service.vms_of(CONTROLLER_ROLE) {
        if cloud.vm_record(controller).await?.disks().disks.is_empty() {
            continue;
        }
        let mut ending =
            Ending::new(holdings.disks(), controller, options.timeout).for_destroy(options.hard, keeps_disks);
        ending.power_off(console).await?;
        // The copy back may take an hour, and nothing can run without /home. Any VM that refuses goes with the service.
        for vm in service.vms().filter(|vm| *vm != controller) {
            cloud.act_on_vm(vm, if options.hard { "terminate-hard" } else { "terminate" }).await.ok();
        }
        ending.finish(console).await?;
    }
    Ok(())
}

/// A service that has been renamed still needs its template at every scale.
async fn is_in_use(cloud: &Cloud, template: u32) -> Result<bool, Error> {
    let services = cloud.services().await?;
    let live = services.iter().filter(|service| service.state != ServiceState::Done);
    Ok(live.flat_map(|service| &service.roles).any(|role| role.template == Some(template.into())))
}

/// Returns the VMs that the service had.
async fn end(
    cloud: &Cloud,
    service: &Service,
    options: &Destroy,
    console: &mut Console<'_>,
) -> Result<BTreeSet<VmId>, Error> {
    let mut teardown = Teardown { cloud, id: service.id, live: BTreeSet::new(), ended: BTreeSet::new(), asked: false };
    teardown.live.extend(service.vms());
    let mut progress = Progress::new(options.timeout);
    loop {
        let (lines, details) = match teardown.step(options.hard || progress.elapsed() > GRACE).await {
            Ok(None) => return Ok(teardown.ended),
            Ok(Some(details)) => (vec![format!("{} left", count(teardown.live.len(), "VM"))], details),
            Err(Error::Cloud(error @ CloudError::Unreachable { .. })) => {
                (vec![error.to_string()], vec![error.to_string()])
            }
            Err(error) => return Err(error),
        };
        let timed_out = |timeout| Error::NotEnded { id: service.id, timeout: Timeout { awaited: details, ..timeout } };
        progress.wait(lines, console).await.map_err(timed_out)?;
    }
}

struct Teardown<'a> {
    cloud: &'a Cloud,
    id: ServiceId,
    live: BTreeSet<VmId>,
    ended: BTreeSet<VmId>,
    asked: bool,
}

impl Teardown<'_> {
    /// What is still there, in words, or `None` when all has gone.
    async fn step(&mut self, hard: bool) -> Result<Option<Vec<String>>, Error> {
        // Read before the delete too: the pools may have grown while the user was being asked.
        let mut service = self.read().await?;
        if service.is_some() && !self.asked {
            // A second delete would make OneFlow drop its record while the controller still runs.
            if service.is_some_and(|service| service.state != ServiceState::Undeploying) {
                match self.cloud.delete_service(self.id).await {
                    // One of its VMs is in a state that takes no terminate, and passes.
                    Err(CloudError::Refused { reason, .. }) if reason.contains("Error undeploying") => {
                        return Ok(Some(vec![reason]));
                    }
                    outcome => outcome?,
                }
            }
            self.asked = true;
            service = self.read().await?;
        }
        let mut details: Vec<_> =
            service.iter().map(|it| format!("service {} is {}", it.id, it.state_name())).collect();
        details.extend(service.iter().filter_map(|service| service.errors.last().cloned()));
        for id in self.live.clone() {
            let vm = self.cloud.vm(id).await?;
            if vm.state == VmState::Done {
                self.live.remove(&id);
                self.ended.insert(id);
                continue;
            }
            details.push(describe(&vm));
            // OneFlow forgets VMs of a role that has fewer than its cardinality, as after a failed scale.
            if hard || service.is_none() {
                match self.cloud.terminate_hard(id).await {
                    // Some states take no terminate, and pass.
                    Err(CloudError::Refused { reason, .. }) => details.push(reason),
                    outcome => outcome?,
                }
            }
        }
        Ok(Some(details).filter(|details| !details.is_empty()))
    }

    async fn read(&mut self) -> Result<Option<Service>, Error> {
        let service = self.cloud.service(self.id).await?;
        self.live.extend(service.iter().flat_map(Service::vms).filter(|id| !self.ended.contains(id)));
        Ok(service)
    }
}
