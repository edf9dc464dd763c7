//! Replaces a pool's VMs a few at a time, so that a new image rolls out under a running queue.

use oneburst_model::Mark;

use super::terminate::decide_to_terminate;
use crate::action::Action;
use crate::draft::Draft;
use crate::view::{Phase, PoolView, View, Worker};

const REFRESHED: &str = "its pool is being refreshed";
const DETACHING: &str = "oneburst is being detached";

pub(crate) fn replace_outdated(view: &mut View, draft: &mut Draft) {
    for pool in &mut view.pools {
        for index in 0..pool.workers.len() {
            let worker = &pool.workers[index];
            let Some(node) =
                worker.node.filter(|_| worker.phase == Phase::Draining && worker.mark == Some(Mark::Outdated))
            else {
                continue;
            };
            if !pool.must_replace(worker) || pool.orders.paused || worker.held {
                draft.step(Action::Resume { node: node.name.clone() }, "it is not to be replaced for now");
            } else if !worker.has_work() && worker.is_in_sight {
                let reason = if worker.subpool.is_some() { REFRESHED } else { cause_of_removal(pool) };
                decide_to_terminate(pool, index, reason, &mut draft.memory);
            }
        }
        drain_removed(pool, draft);
        end_unusable_if_retiring(pool, draft);
        // While new VMs fail, the old ones are all there is.
        if pool.orders.refresh.is_some() && !pool.orders.paused && !pool.has_failure(&draft.memory) {
            drain_next(pool, draft);
        }
    }
}

/// All the nodes of a pool or a cloud that was removed stop taking jobs at once.
fn drain_removed(pool: &mut PoolView, draft: &mut Draft) {
    let is_due = |it: &&Worker| it.subpool.is_none() && it.phase == Phase::Usable && it.mark.is_none() && !it.held;
    let due: Vec<_> = pool.workers.iter().filter(is_due).filter(|_| !pool.orders.paused).map(|it| it.id).collect();
    for vm in due {
        pool.drain(vm, Mark::Outdated, cause_of_removal(pool), draft);
    }
}

/// Nobody will look after such a VM once oneburst is detached, so an administrator's drain does not keep it.
fn end_unusable_if_retiring(pool: &mut PoolView, draft: &mut Draft) {
    use Phase::{AdministratorDrained, NotResponding, Off, SlurmDrained};
    for index in (0..pool.workers.len()).filter(|_| pool.orders.retiring).collect::<Vec<_>>() {
        let worker = &pool.workers[index];
        let is_unusable = matches!(worker.phase, AdministratorDrained | SlurmDrained | NotResponding | Off);
        if is_unusable && !worker.has_work() && worker.is_in_sight {
            decide_to_terminate(pool, index, DETACHING, &mut draft.memory);
        }
    }
}

/// Why a VM that its pool has no place for is to go.
pub(super) fn cause_of_removal(pool: &PoolView) -> &'static str {
    if pool.orders.retiring { DETACHING } else { "its pool or its cloud was removed" }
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
    outdated
        .retain(|worker| worker.phase == Phase::Usable && worker.mark.is_none() && !worker.held && worker.is_in_sight);
    outdated.sort_by_key(|worker| worker.load.jobs);
    let next: Vec<_> = outdated.iter().take(batch.saturating_sub(under_way) as usize).map(|worker| worker.id).collect();
    for vm in next {
        pool.drain(vm, Mark::Outdated, REFRESHED, draft);
    }
}
