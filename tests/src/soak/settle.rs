//! Once faults stop, the queue must empty, running workers and nodes must match one to one, each pool must be at its
//! `min` but for its parked VMs, and the login node must reach Slurm.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::{LOGIN, Pool, site_administrator};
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

/// Waits for the cluster to settle. Plays the administrator where OneGate has no way out, and notes each time that it does.
pub fn wait(lab: &Lab, pools: &[Pool], is_attached: bool, interventions: &mut Vec<String>) -> Result<(), String> {
    let mut tidied_at = Instant::now();
    let began = Instant::now();
    let mut free_at = began;
    loop {
        let service = lab.json::<Service>(&["service"]);
        let vms = lab.workers();
        let Some(lack) = what_is_unsettled(lab, pools, &service, &vms) else { return Ok(()) };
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

/// The stuck state that the service is in, if any, and the lab's command that clears it.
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

fn what_is_unsettled(lab: &Lab, pools: &[Pool], service: &Service, vms: &[Vm]) -> Option<String> {
    let ask = |host: &str, script| {
        let output = lab.attempt(&["exec", host, "--", "timeout", "20", "sh", "-c", script]);
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
    };
    let jobs = ask("controller", "squeue -h -o '%i %T %r'");
    let nodes = ask("controller", "sinfo -h -N -p all -o '%N %T'");
    let (Some(jobs), Some(nodes)) = (jobs, nodes) else {
        return Some("Slurm does not answer".to_owned());
    };
    if let Some(job) = jobs.lines().next() {
        return Some(format!("the queue still has job {job}"));
    }

    let (parked, running): (Vec<_>, Vec<_>) =
        vms.iter().partition(|vm| ["SUSPENDED", "POWEROFF"].contains(&vm.state.as_str()));
    let (login_nodes, workers): (Vec<&Vm>, Vec<&Vm>) = running.iter().partition(|vm| vm.role == LOGIN);
    let nodes: BTreeSet<_> = nodes.lines().map(str::to_owned).collect();
    let expected: BTreeSet<_> = workers.iter().map(|vm| format!("{} idle", vm.hostname)).collect();
    if nodes != expected {
        return Some(format!("Slurm has {nodes:?}, and the VMs call for {expected:?}"));
    }
    for Pool { name, min, parked: most_parked, .. } in pools {
        let count = |vms: &[&Vm]| vms.iter().filter(|vm| vm.role == *name).count();
        if count(&running) != *min {
            return Some(format!("pool {name} is not at its min"));
        }
        if count(&parked) > *most_parked {
            return Some(format!("pool {name} has more VMs switched off than it may park"));
        }
    }
    // A VM that a fault has switched off must not pass for a parked one.
    if !parked.is_empty()
        && parked_by_status(ask("controller", "oneburst status --json || true")) != Some(parked.len() as u64)
    {
        return Some(format!("`oneburst status` does not count {} parked VMs", parked.len()));
    }
    if let Some(vm) = login_nodes.iter().find(|vm| ask(&vm.id.to_string(), "runuser -u researcher squeue").is_none()) {
        return Some(format!("Slurm does not answer on the login node {}", vm.hostname));
    }
    (service.state != "RUNNING").then(|| format!("the service is {}", service.state))
}

fn parked_by_status(json: Option<String>) -> Option<u64> {
    let status: serde_json::Value = serde_json::from_str(&json?).ok()?;
    Some(status["pools"].as_array()?.iter().filter_map(|pool| pool["parked"].as_u64()).sum())
}
