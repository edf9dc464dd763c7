//! Keeps a VM that may still run its jobs from doing harm once they have been requeued.
//!
//! A guest that is cut off, suspended or on a lost host can come back. So it loses `/home` and is shut out of the cluster
//! before the reaper sets its node down. Only a new boot lets it in again.

use oneburst_model::VmState;

use super::silence::should_answer;
use crate::action::Action;
use crate::draft::Draft;
use crate::view::{View, Worker};

/// Fences a dead VM if that is needed, and says whether its jobs may be requeued.
pub(super) fn ensure_harmless(worker: &Worker, fate: &str, draft: &mut Draft) -> bool {
    if worker.is_fenced {
        return !worker.has_export;
    }
    let may_come_back = worker.is_listed && !matches!(worker.state(), Some(VmState::Done | VmState::PoweredOff));
    let needs_a_fence = may_come_back && draft.memory.vm(worker.id).may_run_jobs;
    if needs_a_fence {
        draft.step(Action::Fence { vm: worker.id }, format!("{fate}, and it may still run its jobs"));
    }
    !needs_a_fence
}

/// Fences the VMs whose jobs Slurm has requeued by its own timeout, and completes fences that have failed. That cannot wait
/// for the cloud, which may be what is out of reach.
pub(crate) fn fence_those_given_up(view: &View, draft: &mut Draft) {
    for worker in view.workers() {
        let is_down = worker.node.is_some_and(|node| node.state.down && should_answer(node));
        if worker.is_fenced && worker.has_export {
            draft.step(Action::Fence { vm: worker.id }, "it still has /home");
        } else if is_down && worker.is_unreachable && worker.seen_dead_at.is_none() {
            ensure_harmless(worker, "it cannot be reached, Slurm has set its node down", draft);
        }
    }
}
