//! What the controller cannot mend, and exactly who can do what about it.
//!
//! The service's owner may run `oneflow recover` and `onevm resume`. `onevm recover` is for the cloud's administrator
//! alone, and OneFlow recovers a service in WARNING for no one.

use oneburst_appliance::printable;
use oneburst_onegate::{ServiceState, VmState};

use super::failures::BREAKER_ROUNDS;
use super::memory::Memory;
use super::view::{Phase, PoolView, View};
use super::{bookings, count};
use crate::time::roughly;

/// Why OneFlow takes no scale until someone or something acts, if that is so.
pub(super) fn blockage(view: &View) -> Option<String> {
    let (id, state) = (view.cloud.service, view.cloud.state);
    Some(match state {
        ServiceState::Running | ServiceState::Scaling | ServiceState::Deploying | ServiceState::Cooldown => {
            return None;
        }
        ServiceState::FailedScaling | ServiceState::FailedDeploying => format!(
            "OneFlow is in {state} and takes no scale: it had no free lease or quota for a VM, or a boot failed. \
             An administrator must make room and run `oneflow recover {id}`, which the service's owner may; only more \
             quota or addresses take the cloud's administrator"
        ),
        ServiceState::Warning => {
            let pool = view.pools.iter().find(|pool| pool.role.state == ServiceState::Warning);
            let remedy = pool.map_or_else(|| RESTART.to_owned(), way_out_of_warning);
            format!("OneFlow is in WARNING and takes no scale: {remedy}")
        }
        _ => format!("OneFlow is in {state} and takes no scale; see `oneflow show {id}`"),
    })
}

const RESTART: &str = "the cloud's administrator must run `systemctl restart opennebula-flow` on the front-end";

fn way_out_of_warning(pool: &PoolView) -> String {
    let off = pool.workers.iter().find(|worker| worker.phase == Phase::Off).and_then(|it| Some((it.id, it.state()?)));
    let running = [Phase::Usable, Phase::Draining, Phase::Coming, Phase::Faulted, Phase::Silent];
    let can_restart_one = pool.is_scaling() && pool.count(&running) > 0;
    let name = pool.name;
    match off {
        Some((vm, VmState::PoweredOff)) if pool.is_scaling() => format!("VM {vm} is powered off, and is being resumed"),
        Some((vm, VmState::PoweredOff)) => format!("VM {vm} is powered off; `onevm resume {vm}` ends that"),
        _ if can_restart_one => {
            format!("a VM of pool {name} will be restarted as soon as it has no job, which ends that")
        }
        Some((vm, VmState::BootFailure)) => {
            format!("VM {vm} failed to boot; the cloud's administrator must run `onevm recover --retry {vm}`")
        }
        Some((vm, VmState::Lost)) => format!(
            "the host of VM {vm} is lost; unless it returns, the cloud's administrator must run \
             `onevm recover --recreate {vm}`"
        ),
        _ => format!("pool {name} has lost a VM, and {RESTART}"),
    }
}

/// Why a pool asks for no VMs, or for only one.
pub(super) fn hindrance(view: &View, pool: &PoolView, memory: &Memory) -> Option<String> {
    let name = pool.name;
    if pool.orders.paused {
        return Some(format!("pool {name} is paused; `oneburst pool resume {name}` restarts its scaling"));
    }
    let failure = memory.failure(name)?;
    let (cause, left) = (&failure.cause, roughly(failure.retry_at.since(view.now)));
    Some(match (view.now < failure.retry_at, failure.rounds >= BREAKER_ROUNDS) {
        (true, false) => format!("pool {name} tries again in {left}, because {cause}"),
        (true, true) => format!(
            "pool {name} is stopped after {} in a row, and tries a single VM in {left}. Last time {cause}",
            count(failure.rounds, "failed request")
        ),
        (false, _) => format!("pool {name} is trying again; last time {cause}"),
    })
}

pub(super) fn problems(view: &View, memory: &Memory) -> Vec<String> {
    let mut problems: Vec<_> = blockage(view).into_iter().chain(view.cloud.unfit_roles.iter().cloned()).collect();
    if !view.cloud.complete {
        problems.push("OneGate lists a VM that it cannot name, so no node or VM is touched".to_owned());
    }
    for name in view.config.pools.keys() {
        if !view.pools.iter().any(|pool| pool.name.as_str().eq_ignore_ascii_case(name.as_str())) {
            problems.push(format!("pool {name} is configured, but the service has no role of that name"));
        }
    }
    for pool in &view.pools {
        let is_trying = memory.is_backing_off(pool.name, view.now) || pool.count(&[Phase::Coming]) > 0;
        problems.extend(hindrance(view, pool, memory).filter(|_| is_trying && !pool.orders.paused));
        let (name, listed) = (pool.name, pool.role.vms.len());
        if view.cloud.state == ServiceState::Running && pool.role.cardinality as usize > listed && pool.is_scaling() {
            problems.push(format!(
                "role {name} has {} but a cardinality of {}, so it grows only past that",
                count(listed, "VM"),
                pool.role.cardinality
            ));
        }
        problems.extend(bookings::shortfalls(view, pool, memory));
        problems.extend(troubled_workers(pool, memory));
    }
    problems
}

/// The first request is gentle, and the second may come while the guest shuts down.
const STUBBORN: u32 = 3;

/// The first few, so that status fits a screen.
fn troubled_workers<'a>(pool: &'a PoolView, memory: &'a Memory) -> impl Iterator<Item = String> + 'a {
    let trouble = pool.workers.iter().filter_map(|worker| match (worker.phase, worker.node) {
        (Phase::Coming, _) => Some(format!("VM {} has not joined: {}", worker.id, worker.detail?.note.as_ref()?)),
        (Phase::Faulted, Some(node)) => Some(format!("Slurm drained {}: {}", node.name, printable(&node.reason))),
        (Phase::Silent, Some(node)) => Some(format!("{} does not answer Slurm, though its VM is there", node.name)),
        (Phase::Leaving, _) if memory.vms.get(&worker.id)?.terminates >= STUBBORN => Some(format!(
            "VM {0} is still there after several requests to terminate it; see `onevm show {0}`, and if its host is \
             lost, ask the cloud's administrator to run `onevm recover --delete {0}`",
            worker.id
        )),
        _ => None,
    });
    trouble.take(2)
}
