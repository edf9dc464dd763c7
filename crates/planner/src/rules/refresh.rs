//! Replaces a pool's VMs a few at a time, so that a new image rolls out under a running queue, and lets unwanted
//! ones go all at once.

use oneburst_model::Mark;

use super::terminate::decide_to_terminate;
use crate::action::Action;
use crate::draft::Draft;
use crate::snapshot::Refresh;
use crate::view::{AgentStatus, Phase, PoolView, View, Worker};

const REFRESHED: &str = "its pool is being refreshed";

pub(crate) fn replace_outdated(view: &mut View, draft: &mut Draft) {
    for pool in &mut view.pools {
        for index in 0..pool.workers.len() {
            let worker = &pool.workers[index];
            let Some(node) =
                worker.node.filter(|_| worker.phase == Phase::Draining && worker.mark == Some(Mark::Outdated))
            else {
                continue;
            };
            let is_fit = !pool.must_replace(worker) && worker.agent == AgentStatus::Current;
            if is_fit || pool.orders.paused || worker.is_held {
                draft.step(Action::Resume { node: node.name.clone() }, "it is not to be replaced for now");
            } else if pool.must_replace(worker) && !worker.has_work() && worker.is_cloud_readable {
                let reason = if pool.is_unwanted(worker) { cause_of_removal(pool) } else { REFRESHED };
                decide_to_terminate(pool, index, reason, &mut draft.memory);
            }
        }
        drain_unwanted(pool, draft);
        end_unusable(pool, draft);
        // While new VMs fail, the old ones are all there is.
        if pool.orders.refresh.is_some() && !pool.orders.paused && !pool.has_failure(&draft.memory) {
            drain_next(pool, draft);
        }
    }
}

/// All unwanted nodes stop taking jobs at once. One that is drained as idle would be resumed for a waiting job.
fn drain_unwanted(pool: &mut PoolView, draft: &mut Draft) {
    let is_open = |it: &Worker| it.mark.is_none() || (pool.closure.is_some() && it.mark == Some(Mark::Idle));
    let is_due = |it: &&Worker| pool.is_unwanted(it) && it.phase == Phase::Usable && is_open(it) && !it.is_held;
    let due: Vec<_> = pool.workers.iter().filter(is_due).filter(|_| !pool.orders.paused).map(|it| it.id).collect();
    for vm in due {
        pool.drain(vm, Mark::Outdated, cause_of_removal(pool), draft);
    }
}

/// Nobody will look after such a VM once oneburst is detached, and nothing pays for it once the budget has run out. So
/// an administrator's drain does not keep it.
fn end_unusable(pool: &mut PoolView, draft: &mut Draft) {
    use Phase::{AdministratorDrained, NotResponding, Off, SlurmDrained, Starting, Unjoined};
    for index in 0..pool.workers.len() {
        let worker = &pool.workers[index];
        let must_go = match worker.phase {
            AdministratorDrained | SlurmDrained | NotResponding | Off if pool.orders.retiring => true,
            AdministratorDrained | SlurmDrained | NotResponding | Off | Starting | Unjoined => {
                pool.closure.is_some() && !worker.is_held
            }
            _ => false,
        };
        if must_go && !worker.has_work() && worker.is_cloud_readable {
            decide_to_terminate(pool, index, cause_of_removal(pool), &mut draft.memory);
        }
    }
}

/// Why an unwanted VM is to go.
pub(super) fn cause_of_removal(pool: &PoolView) -> &'static str {
    match (pool.orders.retiring, pool.closure) {
        (true, _) => "oneburst is being detached",
        (_, Some(closure)) => closure.cause(),
        _ => "its pool or its cloud was removed",
    }
}

/// VMs that a pool which is scaled by hand has given up to the refresh, and must get back.
pub(crate) fn owed(pool: &PoolView) -> u32 {
    pool.orders.refresh.filter(|_| !pool.is_autoscaled()).map_or(0, |refresh| refresh.size.saturating_sub(pool.live()))
}

/// Unless it is to go at once, a quarter of the pool at most is out of service at a time, idle nodes first.
fn drain_next(pool: &mut PoolView, draft: &mut Draft) {
    let awaited = |phase| {
        matches!(phase, Phase::Usable | Phase::ServingLogins | Phase::Draining | Phase::Starting | Phase::Leaving)
    };
    let mut outdated: Vec<_> = pool.workers.iter().filter(|it| pool.is_outdated(it.id) && awaited(it.phase)).collect();
    if outdated.is_empty() && owed(pool) == 0 && !pool.needs_shape() {
        draft.step(Action::EndRefresh { pool: pool.name.clone() }, "it has no outdated VM in service");
        return;
    }
    let batch_of = |refresh: Refresh| if refresh.at_once { u32::MAX } else { refresh.size.div_ceil(4).max(1) };
    let batch = pool.orders.refresh.map_or(1, batch_of);
    let short = if pool.is_autoscaled() { pool.settings.min.saturating_sub(pool.live()) } else { owed(pool) };
    let under_way = pool.count(&[Phase::Draining, Phase::Leaving, Phase::Starting, Phase::Unjoined]) + short;
    outdated.retain(|worker| {
        worker.phase == Phase::Usable && worker.mark.is_none() && !worker.is_held && worker.is_cloud_readable
    });
    outdated.sort_by_key(|worker| worker.load.jobs);
    let next: Vec<_> = outdated.iter().take(batch.saturating_sub(under_way) as usize).map(|worker| worker.id).collect();
    for vm in next {
        pool.drain(vm, Mark::Outdated, REFRESHED, draft);
    }
}
