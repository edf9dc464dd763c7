//! Replaces a pool's VMs a few at a time, so that a new image rolls out under a running queue.

use oneburst_model::Mark;

use super::terminate::decide_to_terminate;
use crate::action::Action;
use crate::draft::Draft;
use crate::view::{Phase, PoolView, View};

pub(crate) fn replace_outdated(view: &mut View, draft: &mut Draft) {
    for pool in &mut view.pools {
        for index in 0..pool.workers.len() {
            let worker = &pool.workers[index];
            let Some(node) =
                worker.node.filter(|_| worker.phase == Phase::Draining && worker.mark == Some(Mark::Outdated))
            else {
                continue;
            };
            if !pool.is_outdated(worker.id) || pool.orders.paused || worker.held {
                draft.step(Action::Resume { node: node.name.clone() }, "it is not to be replaced for now");
            } else if !worker.has_work() {
                decide_to_terminate(pool, index, "its pool is being refreshed", &mut draft.memory);
            }
        }
        // While new VMs fail, the old ones are all there is.
        if pool.orders.refresh.is_some() && !pool.orders.paused && draft.memory.failure(pool.name).is_none() {
            drain_next(pool, draft);
        }
    }
}

/// VMs that a pool which is scaled by hand has given up to the refresh, and must get back.
pub(crate) fn owed(pool: &PoolView) -> u32 {
    pool.orders.refresh.filter(|_| !pool.is_autoscaled()).map_or(0, |refresh| refresh.size.saturating_sub(pool.live()))
}

/// A quarter of the pool at most is out of service at a time, idle nodes first.
fn drain_next(pool: &mut PoolView, draft: &mut Draft) {
    let awaited = |phase| matches!(phase, Phase::Usable | Phase::Draining | Phase::Starting | Phase::Leaving);
    let mut outdated: Vec<_> = pool.workers.iter().filter(|it| pool.is_outdated(it.id) && awaited(it.phase)).collect();
    if outdated.is_empty() && owed(pool) == 0 && !pool.needs_shape() {
        draft.step(Action::EndRefresh { pool: pool.name.clone() }, "it has no outdated VM in service");
        return;
    }
    let batch = pool.orders.refresh.map_or(1, |refresh| refresh.size.div_ceil(4).max(1));
    let short = if pool.is_autoscaled() { pool.settings.min.saturating_sub(pool.live()) } else { owed(pool) };
    let under_way = pool.count(&[Phase::Draining, Phase::Leaving, Phase::Starting, Phase::Unjoined]) + short;
    outdated.retain(|worker| worker.phase == Phase::Usable && worker.mark.is_none() && !worker.held);
    outdated.sort_by_key(|worker| worker.load.jobs);
    let next: Vec<_> = outdated.iter().take(batch.saturating_sub(under_way) as usize).map(|worker| worker.id).collect();
    for vm in next {
        pool.drain(vm, Mark::Outdated, "its pool is being refreshed", draft);
    }
}
