//! Withdraws VMs that will not become nodes, and makes their pool back off.

use std::time::Duration;

use oneburst_appliance::printable;
use oneburst_cluster::{Pool, PoolName};
use oneburst_onegate::VmState;

use super::Plan;
use super::memory::{Failure, Memory};
use super::terminate::condemn;
use super::view::{Phase, PoolView, View, Worker};
use crate::time::{Time, roughly};

/// After this many failed requests in a row, a pool tries with one VM at a time.
pub(super) const BREAKER_ROUNDS: u32 = 3;
/// An unplaced VM holds up every pool's scaling, so it is not given the whole `boot_timeout`.
const PLACEMENT_LIMIT: Duration = Duration::from_secs(120);

pub(super) fn withdraw(view: &mut View, plan: &mut Plan) {
    let now = view.now;
    for pool in &mut view.pools {
        for index in 0..pool.workers.len() {
            let worker = &pool.workers[index];
            if worker.phase == Phase::Usable {
                note_success(pool.name, worker, &mut plan.memory, now);
            }
            let memo = plan.memory.vm(worker.id);
            let (noticed, unusable_for) =
                (memo.noticed, memo.unusable_since.map_or(Duration::ZERO, |at| now.since(at)));
            let Some(fault) = fault(pool, worker, unusable_for) else { continue };
            let cause = format!("VM {} {fault}", worker.id);
            let blames_pool = memo.fresh || worker.phase == Phase::Faulted;
            if condemn(pool, index, &format!("it {fault}"), &mut plan.memory) && blames_pool {
                strike(pool.name, &pool.settings, noticed, cause, &mut plan.memory, now);
            }
        }
    }
}

/// Why the VM is given up on, if it is.
fn fault(pool: &PoolView, worker: &Worker, unusable_for: Duration) -> Option<String> {
    let limit = pool.settings.boot_timeout;
    let placement_limit = if pool.is_autoscaled() { limit.min(PLACEMENT_LIMIT) } else { limit };
    let note = worker.detail.and_then(|it| it.note.as_ref()).map(|note| format!(" ({note})")).unwrap_or_default();
    match (worker.phase, worker.state()) {
        // Left for 30 s, it would put the service in FAILED_SCALING.
        (Phase::Off, Some(VmState::BootFailure)) if worker.node.is_none() => Some(format!("failed to boot{note}")),
        _ if pool.orders.paused || worker.has_work() => None,
        (Phase::Coming, Some(VmState::Pending)) if unusable_for >= placement_limit => {
            Some(format!("was not placed on a host within {}{note}", roughly(placement_limit)))
        }
        (Phase::Coming, Some(_)) if unusable_for >= limit => {
            Some(format!("did not join the cluster within {}{note}", roughly(limit)))
        }
        (Phase::Silent, Some(_)) if unusable_for >= limit => {
            Some(format!("has not answered Slurm for {}", roughly(limit)))
        }
        _ if !pool.is_autoscaled() => None,
        (Phase::Faulted, _) if worker.is_movable() => {
            Some(format!("was drained by Slurm ({})", printable(worker.node.map_or("", |node| &node.reason))))
        }
        (Phase::Off, Some(VmState::Lost)) if worker.node.is_none() => Some("is on a host that was lost".to_owned()),
        (Phase::Off, Some(state)) if unusable_for >= limit => Some(format!("has been {state} for {}", roughly(limit))),
        _ => None,
    }
}

fn note_success(pool: &PoolName, worker: &Worker, memory: &mut Memory, now: Time) {
    let memo = memory.vm(worker.id);
    memo.power_actions = 0;
    let (noticed, was_fresh) = (memo.noticed, std::mem::take(&mut memo.fresh));
    let pool = memory.pool(pool);
    if was_fresh {
        let took = now.since(noticed).as_millis() as u64;
        pool.boot_millis = Some(pool.boot_millis.map_or(took, |mean| (3 * mean + took) / 4));
    }
    // A VM of the request that failed says nothing about the next one.
    pool.failure.take_if(|failure| noticed > failure.at && (was_fresh || noticed > failure.retry_at));
}

/// Counts a failure of something that began at `began`. VMs that fail together count once.
pub(super) fn strike(pool: &PoolName, settings: &Pool, began: Time, cause: String, memory: &mut Memory, now: Time) {
    let failure = &mut memory.pool(pool).failure;
    let rounds = failure.as_ref().map_or(1, |earlier| earlier.rounds.saturating_add((began > earlier.at).into()));
    *failure = Some(Failure { rounds, at: now, retry_at: now + back_off(settings, rounds), cause });
}

/// A twentieth of `boot_timeout` at first, doubling up to three times that timeout.
fn back_off(settings: &Pool, rounds: u32) -> Duration {
    let first = (settings.boot_timeout / 20).max(Duration::from_secs(2));
    first.saturating_mul(1 << (rounds - 1).min(16)).min(settings.boot_timeout * 3).max(first)
}
