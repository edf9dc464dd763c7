//! Replaces the VMs whose agents do not speak the protocol, as after an upgrade of the controller.
//!
//! Such a VM is outdated, not dead. It keeps its jobs, its name and its export. But it hears of no new user or node, so
//! it must get no new job. All that tells it apart is that it never reports, so it is drained long before it is
//! terminated, and a late report puts it back in service.

use std::time::Duration;

use oneburst_model::Mark;

use super::terminate::decide_to_terminate;
use crate::draft::Draft;
use crate::view::{AgentStatus, Phase, View};

/// How long a VM must have failed to report before it is terminated.
const TERMINATION_DELAY: Duration = Duration::from_secs(45);
const REASON: &str = "its worker agent has not reported, and is taken for one of an earlier release";

pub(crate) fn replace(view: &mut View, draft: &mut Draft) {
    let (now, is_roll_call_on) = (view.now, view.is_roll_call_on);
    for pool in view.pools.iter_mut().filter(|pool| !pool.orders.paused) {
        for index in 0..pool.workers.len() {
            let worker = &pool.workers[index];
            let AgentStatus::Outdated { since } = worker.agent else { continue };
            let is_empty = match (worker.phase, worker.mark) {
                _ if worker.is_held => false,
                (Phase::Usable, Some(Mark::RollCall | Mark::Clearing)) if is_roll_call_on => false,
                (Phase::Usable, _) => {
                    pool.drain(worker.id, Mark::Outdated, REASON, draft);
                    continue;
                }
                (Phase::Draining, Some(Mark::Outdated)) => !worker.has_work(),
                // Such a login node does not say whether it is in use, so it is only reported.
                _ => false,
            };
            // Nothing would replace a VM of a pool that is scaled by hand, so that one is only reported.
            if is_empty && worker.is_cloud_readable && pool.is_autoscaled() && now.since(since) >= TERMINATION_DELAY {
                decide_to_terminate(pool, index, REASON, &mut draft.memory);
            }
        }
    }
}
