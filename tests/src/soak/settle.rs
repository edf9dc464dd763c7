//! Once faults stop, the queue must empty, VMs and nodes must match one to one, and each pool must be at its `min`.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::{POOLS, site_administrator};
use crate::{Lab, Vm};

const LIMIT: Duration = Duration::from_secs(420);
/// A state counts as one that OneGate cannot clear only once oneburst has had this long with it.
const STUCK_AFTER: Duration = Duration::from_secs(20);
const SITE_TIDIED_EVERY: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
struct Service {
    state: String,
    roles: Vec<Role>,
}

#[derive(Deserialize)]
struct Role {
    name: String,
    state: String,
}

/// Plays the administrator where OneGate has no way out, and notes each time that it does.
pub fn wait(lab: &Lab, is_attached: bool, interventions: &mut Vec<String>) -> Result<(), String> {
    let mut tidied_at = Instant::now();
    let (began, mut free_at) = (Instant::now(), Instant::now());
    loop {
        let (service, vms) = (lab.json::<Service>(&["service"]), lab.workers());
        let Some(lack) = lack(lab, &service, &vms) else { return Ok(()) };
        if began.elapsed() > LIMIT {
            return Err(format!("{} s after the faults ended, {lack}", LIMIT.as_secs()));
        }
        if is_attached && tidied_at.elapsed() > SITE_TIDIED_EVERY {
            site_administrator::tidy_up(lab);
            tidied_at = Instant::now();
        }
        match remedy(&service, &vms) {
            Some(_) if free_at.elapsed() < STUCK_AFTER => {}
            Some((cause, command)) => {
                let was_told = lab.status_text().contains(match command.as_str() {
                    "recover" => "which the service's owner may",
                    _ => "the cloud's administrator must",
                });
                if !was_told {
                    return Err(format!("`oneburst status` does not ask for an administrator in {cause}"));
                }
                lab.attempt(&Vec::from_iter(command.split(' ')));
                interventions.push(cause.to_owned());
                free_at = Instant::now();
            }
            None => free_at = Instant::now(),
        }
        sleep(Duration::from_secs(1));
    }
}

/// OneGate has no `recover`, and a role leaves WARNING only when one of its VMs starts.
fn remedy(service: &Service, vms: &[Vm]) -> Option<(&'static str, String)> {
    if service.state == "FAILED_SCALING" {
        return Some(("FAILED_SCALING", "recover".to_owned()));
    }
    let is_hopeless = |vm: &Vm| vm.state == "UNKNOWN" || vm.state.ends_with("FAILURE");
    let mut warned = service.roles.iter().filter(|role| role.state == "WARNING" && service.state == "WARNING");
    let role = warned.find(|role| vms.iter().filter(|vm| vm.role == role.name).all(is_hopeless))?;
    Some(match vms.iter().find(|vm| vm.role == role.name) {
        Some(vm) if vm.state == "UNKNOWN" => ("WARNING, with a pool's last VM lost", format!("resume {}", vm.id)),
        Some(vm) => ("WARNING, with a pool's only VM failed to boot", format!("retry {}", vm.id)),
        None => ("WARNING, with a pool's last VM gone", "restart-flow".to_owned()),
    })
}

fn lack(lab: &Lab, service: &Service, vms: &[Vm]) -> Option<String> {
    let ask = |script| {
        let output = lab.attempt(&["exec", "controller", "--", "timeout", "20", "sh", "-c", script]);
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
    };
    let (Some(jobs), Some(nodes)) = (ask("squeue -h -o '%i %T %r'"), ask("sinfo -h -N -p all -o '%N %T'")) else {
        return Some("Slurm does not answer".to_owned());
    };
    let nodes: BTreeSet<_> = nodes.lines().map(str::to_owned).collect();
    let expected: BTreeSet<_> = vms.iter().map(|vm| format!("{} idle", vm.hostname)).collect();
    let off_min = POOLS.iter().find(|(pool, min, _)| vms.iter().filter(|vm| vm.role == *pool).count() != *min);
    if let Some(job) = jobs.lines().next() {
        Some(format!("the queue still has job {job}"))
    } else if nodes != expected {
        Some(format!("Slurm has {nodes:?}, and the VMs call for {expected:?}"))
    } else if let Some((pool, ..)) = off_min {
        Some(format!("pool {pool} is not at its min"))
    } else {
        (service.state != "RUNNING").then(|| format!("the service is {}", service.state))
    }
}
