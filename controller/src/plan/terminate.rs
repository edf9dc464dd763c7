//! The one way a VM is ended: its node is drained for good, a later reading shows no job, and then it is terminated
//! until it is seen gone. The cardinality is never lowered, because OneFlow would end the oldest VMs, jobs and all.

use std::time::Duration;

use oneburst_appliance::Mark;
use oneburst_onegate::{ServiceState, VmState};

use super::memory::{Memory, VmMemory};
use super::view::{Phase, PoolView, View, Worker};
use super::{Action, Plan};
use crate::time::Time;

const FIRST_REPEAT: Duration = Duration::from_secs(4);
const SLOWEST_REPEAT: Duration = Duration::from_secs(300);
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(90);

/// Decides that a VM is to go, and says whether it may.
pub(super) fn condemn(pool: &mut PoolView, index: usize, reason: &str, memory: &mut Memory) -> bool {
    if is_last_hope(pool, &pool.workers[index]) {
        return false;
    }
    pool.workers[index].phase = Phase::Leaving;
    memory.vm(pool.workers[index].id).condemned = Some(reason.into());
    true
}

/// Only a VM of its own can bring a role out of WARNING. With none, only a restart of OneFlow helps.
pub(super) fn is_last_hope(pool: &PoolView, worker: &Worker) -> bool {
    let is_healthy = |worker: &Worker| !matches!(worker.phase, Phase::Off | Phase::Leaving | Phase::Gone);
    let outlasts = |other: &Worker| is_healthy(other) || (other.phase == Phase::Off && !is_healthy(worker));
    pool.role.state == ServiceState::Warning
        && !pool.workers.iter().any(|other| other.id != worker.id && outlasts(other))
}

pub(super) fn see_off(view: &View, plan: &mut Plan) {
    for pool in &view.pools {
        for worker in pool.workers.iter().filter(|worker| worker.phase == Phase::Leaving) {
            let memo = plan.memory.vm(worker.id);
            let reason = memo.condemned.get_or_insert_with(|| "its node was drained for this".into()).to_string();
            if let Some(node) = worker.node.filter(|_| worker.mark != Some(Mark::Terminating)) {
                if worker.seen_dead_at.is_none() {
                    plan.step(Action::Drain { node: node.name.clone(), mark: Mark::Terminating }, reason);
                }
            } else if worker.has_work() {
                continue;
            } else if let Some(hard) = next_try(worker, memo, view.now, pool.settings.boot_timeout) {
                let again = if memo.terminates > 0 { "; it is still there" } else { "" };
                (memo.terminates, memo.acted_at) = (memo.terminates + 1, Some(view.now));
                plan.step(Action::Terminate { vm: worker.id, hard }, format!("{reason}{again}"));
            }
        }
    }
}

/// Whether to send a terminate now, and if so whether a hard one.
fn next_try(worker: &Worker, memo: &VmMemory, now: Time, boot_timeout: Duration) -> Option<bool> {
    let Some(last_try) = memo.acted_at.filter(|_| memo.terminates > 0) else {
        return Some(worker.seen_dead_at.is_some() || worker.state() == Some(VmState::Pending));
    };
    let pause = FIRST_REPEAT.saturating_mul(1 << (memo.terminates - 1).min(8)).min(SLOWEST_REPEAT);
    let detail = worker.detail.filter(|detail| detail.read_at > last_try + pause)?;
    (detail.state != VmState::ShuttingDown || now.since(last_try) > SHUTDOWN_LIMIT.min(boot_timeout)).then_some(true)
}
