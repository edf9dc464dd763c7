//! Why no VMs are being asked for, and exactly who can do what about it.
//!
//! A VM's owner may run `onevm resume`. `onevm recover` is for the cloud's administrator alone.

use oneburst_model::cloud::{Allowance, Intake};
use oneburst_model::{VmState, count, printable, roughly};

use crate::memory::Memory;
use crate::rules::failures::BREAKER_ROUNDS;
use crate::view::{Phase, PoolView, SubpoolView, View};

/// Why the provider takes no request until someone or something acts, if that is so.
pub(crate) fn blockage(view: &View) -> Option<String> {
    match &view.cloud.intake {
        Intake::Open { .. } | Intake::Busy { .. } => None,
        Intake::Blocked { advice, .. } | Intake::Closing { advice } => Some(advice.clone()),
        Intake::AwaitsStart { cause, last_resort } => {
            let pool = view.pools.iter().find(|pool| pool.role.needs_start.is_some());
            let remedy = pool.map(|pool| way_to_a_start(pool, last_resort)).or_else(|| blocker_outside_the_pools(view));
            Some(format!("{cause}: {}", remedy.as_deref().unwrap_or(last_resort)))
        }
    }
}

/// Names a VM that holds the provider up, and that the planner never touches.
pub(crate) fn blocker_outside_the_pools(view: &View) -> Option<String> {
    let (name, blocker) = view.other_roles().find_map(|(name, role)| Some((name, role.blockers.first()?)))?;
    Some(format!(
        "VM {0} {1}, which holds up all scaling. Its role {2} is not a pool, so oneburst leaves it alone; see \
         `onevm show {0}`",
        blocker.vm,
        blocker.symptom,
        printable(name)
    ))
}

fn way_to_a_start(pool: &PoolView, last_resort: &str) -> String {
    let off = pool.workers.iter().find(|worker| worker.phase == Phase::Off).and_then(|it| Some((it.id, it.state()?)));
    let running = [Phase::Usable, Phase::Draining, Phase::Starting, Phase::SlurmDrained, Phase::NotResponding];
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
        _ => format!("pool {name} has lost a VM, and {last_resort}"),
    }
}

/// Why a pool asks for no VMs, or for fewer than it could use.
pub(crate) fn hindrance(view: &View, pool: &PoolView, memory: &Memory) -> Option<String> {
    let name = pool.name;
    if pool.orders.paused {
        return Some(format!("pool {name} is paused; `oneburst pool resume {name}` restarts its scaling"));
    }
    let of_a_subpool = |subpool: &SubpoolView| {
        // A failure is on record until a VM joins, so it may be long past. It comes first only while its back-off is
        // all that keeps the pool from asking.
        let is_out_of_quota = subpool.allowance.is_some_and(|allowance| allowance.vms == 0);
        let is_backing_off = memory.is_backing_off(&subpool.name, view.now) && !is_out_of_quota;
        let present = if is_backing_off { None } else { shortage(pool, subpool) };
        unreadable(subpool).or(present).or_else(|| back_off(view, subpool, memory))
    };
    pool.subpools.iter().filter_map(of_a_subpool).reduce(|all, next| format!("{all}; and {next}"))
}

/// Whether any of the pool's clouds gives it fewer VMs than its `max` has room for.
pub(crate) fn is_held_back(view: &View, pool: &PoolView, memory: &Memory) -> bool {
    pool.orders.paused || pool.subpools.iter().any(|it| it.on_offer(memory, view.now) < pool.room().max(1))
}

fn unreadable(subpool: &SubpoolView) -> Option<String> {
    Some(format!("cloud {} cannot be read: {}", subpool.name.cloud.as_ref()?, subpool.error?))
}

pub(crate) fn shortage(pool: &PoolView, subpool: &SubpoolView) -> Option<String> {
    let Allowance { vms, cause, .. } = subpool.allowance.filter(|allowance| allowance.vms < pool.room())?;
    let more = if *vms == 0 { "no more VMs".to_owned() } else { format!("only {}", count(*vms, "more VM")) };
    Some(format!("{} can have {more}, because {cause}", subpool.name.in_words()))
}

pub(crate) fn back_off(view: &View, subpool: &SubpoolView, memory: &Memory) -> Option<String> {
    let (name, failure) = (subpool.name.in_words(), memory.failure(&subpool.name)?);
    let (cause, left) = (&failure.cause, roughly(failure.retry_at.since(view.now)));
    Some(match (view.now < failure.retry_at, failure.rounds >= BREAKER_ROUNDS) {
        (true, false) => format!("{name} tries again in {left}, because {cause}"),
        (true, true) => format!(
            "{name} is stopped after {} in a row, and tries a single VM in {left}. Last time {cause}",
            count(failure.rounds, "failed request")
        ),
        (false, _) => format!("{name} is trying again; last time {cause}"),
    })
}
