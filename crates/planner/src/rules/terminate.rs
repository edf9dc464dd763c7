//! The one way a VM is ended: its node is drained for good, a later reading shows no job, and then it is terminated
//! until it is seen gone. One that is to be parked leaves this way at the last step.

use std::collections::HashSet;
use std::time::Duration;

use oneburst_model::{Mark, Moment, VmState};

use super::doubling_pause;
use crate::action::Action;
use crate::draft::Draft;
use crate::memory::{Memory, VmMemory};
use crate::view::{Phase, PoolView, View, Worker};

const FIRST_REPEAT: Duration = Duration::from_secs(4);
const SLOWEST_REPEAT: Duration = Duration::from_secs(300);
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(90);
/// The first request is gentle, and the second may come while the guest shuts down. After so many, something is wrong.
pub(crate) const TERMINATES_TO_REPORT: u32 = 3;

/// Decides that a VM is to go, and says whether it may.
pub(crate) fn decide_to_terminate(pool: &mut PoolView, index: usize, reason: &str, memory: &mut Memory) -> bool {
    if is_needed_for_restart(pool, &pool.workers[index]) {
        return false;
    }
    pool.workers[index].phase = Phase::Leaving;
    memory.vm(pool.workers[index].id).termination_reason = Some(reason.into());
    true
}

/// Whether the VM is on its way out, and nothing is known to hold that up.
pub(super) fn is_about_to_end(worker: &Worker, memory: &Memory) -> bool {
    let goes_on = |vm: &VmMemory| !vm.is_to_be_parked && vm.terminates < TERMINATES_TO_REPORT;
    worker.phase == Phase::Leaving && worker.takes_actions() && memory.vms.get(&worker.id).is_some_and(goes_on)
}

/// Whether the provider needs a VM of the pool started, and this is the only one that could be.
fn is_needed_for_restart(pool: &PoolView, worker: &Worker) -> bool {
    let is_healthy = |worker: &Worker| !matches!(worker.phase, Phase::Off | Phase::Leaving | Phase::Gone);
    let outlasts = |other: &Worker| is_healthy(other) || (other.phase == Phase::Off && !is_healthy(worker));
    pool.role.needs_start.is_some() && !pool.workers.iter().any(|other| other.id != worker.id && outlasts(other))
}

pub(crate) fn terminate_drained(view: &View, draft: &mut Draft) {
    let under_way: HashSet<_> = view.under_way.iter().collect();
    for pool in &view.pools {
        for worker in pool.workers.iter().filter(|worker| worker.phase == Phase::Leaving) {
            let remembered = draft.memory.vm(worker.id);
            let reason =
                remembered.termination_reason.get_or_insert_with(|| "its node was drained for this".into()).to_string();
            if let Some(node) = worker.node.filter(|_| worker.mark != Some(Mark::Terminating)) {
                if worker.seen_dead_at.is_none() {
                    draft.step(Action::Drain { node: node.name.clone(), mark: Mark::Terminating }, reason);
                }
            } else if !worker.has_work() && !worker.is_required && worker.takes_actions() {
                // Only a terminate waits for a reservation to be moved off the node.
                remembered.is_to_be_parked &=
                    !worker.is_reserved() && worker.seen_dead_at.is_none() && !worker.is_on_a_lost_host();
                if remembered.is_to_be_parked {
                    let action = Action::Park { vm: worker.id };
                    if !under_way.contains(&action) {
                        draft.step(action.clone(), reason);
                    }
                    draft.still_wanted.insert(action);
                    continue;
                }
                let attempts = [false, true].map(|hard| Action::Terminate { vm: worker.id, hard });
                let is_under_way = attempts.iter().any(|attempt| under_way.contains(attempt));
                draft.still_wanted.extend(attempts);
                let hard = next_try(worker, remembered, view.now, pool.settings.boot_timeout);
                let Some(hard) = hard.filter(|_| !is_under_way) else { continue };
                let again = if remembered.terminates > 0 { "; it is still there" } else { "" };
                remembered.terminates += 1;
                remembered.acted_at = Some(view.now);
                draft.step(Action::Terminate { vm: worker.id, hard }, format!("{reason}{again}"));
            }
        }
    }
}

/// Whether to send a terminate now, and if so whether a hard one.
fn next_try(worker: &Worker, remembered: &VmMemory, now: Moment, boot_timeout: Duration) -> Option<bool> {
    let Some(last_try) = remembered.acted_at.filter(|_| remembered.terminates > 0) else {
        // A guest that has been resumed meanwhile must get no time to run the jobs that were requeued.
        let may_run_old_jobs = remembered.may_run_jobs && worker.node.is_none();
        return Some(worker.seen_dead_at.is_some() || worker.state() == Some(VmState::Pending) || may_run_old_jobs);
    };
    let pause = doubling_pause(FIRST_REPEAT, remembered.terminates - 1, SLOWEST_REPEAT);
    let detail = worker.detail.filter(|detail| detail.read_at > last_try + pause)?;
    (detail.state != VmState::ShuttingDown || now.since(last_try) > SHUTDOWN_LIMIT.min(boot_timeout)).then_some(true)
}
