//! Following a service until it can be used, and saying meanwhile what it waits for.

use std::time::Duration;

use oneburst_model::encoding::decode;
use oneburst_model::persistent_state::{ANSWER, Answer};
use oneburst_model::{CONTROLLER_ROLE, ServiceId, VmId, VmState, printable};
use oneburst_onegate::ServiceState;
use oneburst_opennebula::{Cloud, Error as CloudError, Service, Vm, VmRecord, listed};

use super::progress::Progress;
use super::verdict::verdict_of;
use crate::{Console, Error};

/// A guest that is still booting ignores its shutdown, and OneFlow would wait for ever.
pub const GRACE: Duration = Duration::from_secs(60);

enum Observation {
    Ready(Box<(Service, Vm)>),
    Waiting { lines: Vec<String>, silent: bool },
}

/// Returns the service and its controller.
pub async fn until_ready(
    cloud: &Cloud,
    id: ServiceId,
    limit: Duration,
    console: &mut Console<'_>,
) -> Result<(Service, Vm), Error> {
    let mut progress = Progress::new(limit);
    let mut ready = Vec::new();
    loop {
        let (lines, silent) = match look(cloud, id, &mut ready, &mut progress).await {
            Ok(Observation::Ready(found)) => return Ok(*found).inspect(|(service, _)| remark_on(service, console)),
            Ok(Observation::Waiting { lines, silent }) => (lines, silent),
            // The service goes on starting while a server restarts.
            Err(Error::Cloud(error @ CloudError::Unreachable { .. })) => (vec![error.to_string()], false),
            Err(error) => return Err(error),
        };
        if let Err(mut timeout) = progress.wait(lines, console).await {
            let hint = "A VM that runs and never reports READY most often cannot reach OneGate, or has another image. \
                        Log in to it, and run `oneburst doctor` or `oneburst-worker doctor`.";
            timeout.awaited.extend(silent.then(|| hint.to_owned()));
            return Err(Error::NotReady { id, timeout });
        }
    }
}

/// `ready` holds the VMs that need no second look.
async fn look(
    cloud: &Cloud,
    id: ServiceId,
    ready: &mut Vec<VmId>,
    progress: &mut Progress,
) -> Result<Observation, Error> {
    use ServiceState::*;
    let service = cloud.service(id).await?.ok_or(Error::Ending(id))?;
    // 11 to 14 are the states for networks: deploying, undeploying, and the failure of each.
    let failed = match service.state {
        Undeploying | FailedUndeploying | Other(12 | 14) => return Err(Error::Ending(id)),
        // The controller may already be scaling, which is no reason to keep its user waiting.
        Running | Scaling | Cooldown | Warning | FailedScaling => return ready_controller(cloud, service).await,
        state => matches!(state, FailedDeploying | Other(13)),
    };
    let (mut lines, mut silent) = (vec![format!("service {id} is {}", service.state_name())], false);
    let mut troubles = service.errors.clone();
    for role in service.roles.iter().filter(|role| role.state != Running) {
        let mut awaited = Vec::new();
        for &member in &role.vms {
            if !ready.contains(&member) {
                let record = cloud.vm_record(member).await?;
                if role.name == CONTROLLER_ROLE {
                    check_has_not_refused(&record)?;
                    progress.note_copying(&record.disks());
                }
                match record.vm {
                    vm if vm.ready => ready.push(member),
                    vm => awaited.push(vm),
                }
            }
        }
        silent |= awaited.iter().any(|vm| vm.state == VmState::Running);
        troubles.extend(awaited.iter().filter(|vm| vm.trouble.is_some()).map(describe));
        match &awaited[..] {
            [] => {}
            [only] if role.vms.len() == 1 => lines.push(describe(only)),
            _ => {
                let all = role.vms.len();
                lines.push(format!("{}: {} of {all} VMs are ready", role.name, all - awaited.len()));
                // One stands for all: a full cloud gives every VM the same message.
                lines.extend(awaited.iter().find(|vm| vm.trouble.is_some()).map(describe));
            }
        }
    }
    if failed {
        return Err(Error::Failed { id, state: service.state_name(), reasons: listed(troubles.iter().take(10)) });
    }
    Ok(Observation::Waiting { lines, silent })
}

/// OneFlow also stops waiting for a VM that ends or powers off, so its RUNNING proves nothing of the controller.
async fn ready_controller(cloud: &Cloud, service: Service) -> Result<Observation, Error> {
    let Some(&id) = service.vms_of(CONTROLLER_ROLE).first() else {
        return Err(Error::NoController { id: service.id, state: "its VM is gone".to_owned() });
    };
    let record = cloud.vm_record(id).await?;
    let (verdict, controller) = (verdict_of(&record), record.vm);
    match controller.state {
        VmState::Running if controller.ready && verdict.is_in_force()? => {
            Ok(Observation::Ready(Box::new((service, controller))))
        }
        VmState::Pending | VmState::Booting | VmState::Running => Ok(Observation::Waiting {
            lines: vec![describe(&controller)],
            silent: controller.state == VmState::Running,
        }),
        _ => Err(Error::NoController { id: service.id, state: describe(&controller) }),
    }
}

fn remark_on(service: &Service, console: &mut Console<'_>) {
    if matches!(service.state, ServiceState::Warning | ServiceState::FailedScaling) {
        let reasons = listed(service.errors.last());
        console.say(format!("Service {} is {}, in which OneFlow cannot scale it{reasons}", service.id, service.state));
    }
}

pub fn describe(vm: &Vm) -> String {
    let Vm { id, name, state, .. } = vm;
    match (&vm.trouble, vm.address) {
        (Some(trouble), _) => format!("VM {id}, {name}: {state}: {trouble}"),
        (None, Some(address)) if *state == VmState::Running && !vm.ready => {
            format!("VM {id}, {name}: running at {address}, not READY yet")
        }
        (None, _) => format!("VM {id}, {name}: {state}"),
    }
}

pub fn answer_of(controller: &VmRecord) -> Option<Answer> {
    decode(controller.attribute(ANSWER)?)
}

/// Fails if the controller says that it will not start.
pub fn check_has_not_refused(controller: &VmRecord) -> Result<(), Error> {
    match answer_of(controller) {
        Some(Answer::Refused(why)) => Err(Error::State(format!("the controller does not start: {}", printable(&why)))),
        _ => Ok(()),
    }
}
