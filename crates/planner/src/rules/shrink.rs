//! Lets idle VMs go.
//!
//! A node that has been idle for `idle_timeout` is drained. If the next reading still shows no job on it and none
//! that needs it, its VM is terminated or parked. Otherwise the node is resumed.

use std::cmp::Reverse;
use std::time::Duration;

use oneburst_model::{Mark, Moment, roughly};
use oneburst_slurm::Node;

use super::parking;
use super::terminate::decide_to_terminate;
use crate::action::Action;
use crate::demand::Demand;
use crate::draft::Draft;
use crate::memory::Memory;
use crate::view::{Phase, PoolView, View, Worker};

/// Slurm takes a resumed node for silent for a second. An `srun` that asks for a step just then does not ask again for
/// two minutes, so a job that has only just started gets this long to make its first.
const LAUNCH_TIME: Duration = Duration::from_secs(5);

pub(crate) fn release_idle(view: &mut View, demand: &Demand, draft: &mut Draft) {
    let now = view.now;
    for (pool_index, pool) in view.pools.iter_mut().enumerate() {
        let displacement = demand.displacement.as_ref().filter(|displacement| displacement.pool == pool_index);
        let displaced = displacement.map(|it| it.vms_to_end(pool, demand, &draft.memory, now)).unwrap_or_default();
        let served = |index| has_served_for_its_shape(pool, index, demand, &mut draft.memory);
        let only_for_shape: Vec<_> = (0..pool.subpools.len()).map(served).collect();
        // A provider that needs a VM of the pool started needs one to be left.
        let floor = pool.settings.min.max(pool.role.needs_start.is_some().into());
        let mut to_displace = displaced.len() as u32;
        let mut spare = pool.count(&[Phase::Usable]).saturating_sub(floor + to_displace);
        let mut replaceable = replaceable_under_min(pool, &draft.memory);
        let mut order: Vec<_> = (0..pool.workers.len()).filter(|it| pool.workers[*it].phase == Phase::Usable).collect();
        order.sort_by_key(|index| {
            let worker = &pool.workers[*index];
            (worker.mark.is_none(), !pool.has_old_settings(worker), Reverse(worker.subpool))
        });

        for index in order {
            let worker = &pool.workers[index];
            let Some(node) = worker.node.map(|node| node.name.clone()) else { continue };
            let is_old = pool.has_old_settings(worker);
            let is_displaced = displaced.contains(&worker.id);
            let (timeout, why) = match worker.subpool {
                _ if is_displaced => {
                    (Duration::ZERO, "it is idle, and its place in max is needed for a VM in another cloud".to_owned())
                }
                Some(index) if only_for_shape[index] => {
                    (Duration::ZERO, "it was booted only to learn the pool's shape".to_owned())
                }
                _ if is_old => (Duration::ZERO, "it is idle, and its pool's VMs have other settings now".to_owned()),
                _ => (
                    pool.settings.idle_timeout,
                    format!("it has been idle for {}", roughly(pool.settings.idle_timeout)),
                ),
            };
            let spare = if is_displaced {
                &mut to_displace
            } else if spare == 0 && is_old {
                &mut replaceable
            } else {
                &mut spare
            };
            let (drained, may_remove) =
                (worker.mark == Some(Mark::Idle), view.listing_is_current && worker.is_cloud_readable);
            let late_job_seen_at = draft.memory.vm(worker.id).late_job_seen_at;
            let is_launching = worker.has_work() && late_job_seen_at.is_some_and(|at| now.since(at) < LAUNCH_TIME);
            let reason_to_keep = reason_to_keep(pool, worker, demand, late_job_seen_at.is_some(), *spare);
            // A drained node counts towards `min` only once a reading shows that it has been resumed.
            *spare = spare.saturating_sub(drained.into());
            match reason_to_keep {
                Some(_) if is_launching => {}
                Some(reason) if drained => draft.step(Action::Resume { node }, reason),
                None if may_remove && drained => {
                    let (vm, is_to_be_parked) =
                        (worker.id, !is_displaced && parking::has_place_for(pool, worker, &draft.memory));
                    decide_to_terminate(pool, index, &why, &mut draft.memory);
                    draft.memory.vm(vm).is_to_be_parked = is_to_be_parked;
                }
                // During a roll call Slurm may not know of the node's jobs.
                None if is_in_roll_call(worker, &draft.memory) => {}
                None if may_remove && idle_for(worker, &draft.memory, now) >= timeout => {
                    *spare -= 1;
                    draft.step(Action::Drain { node, mark: Mark::Idle }, &why);
                }
                // An idle VM of a later cloud will go in its time, so it keeps none of an earlier one from staying.
                None if may_remove && worker.subpool > Some(0) => *spare -= 1,
                _ => {}
            }
        }
    }
}

/// How many VMs with old settings may go although the pool is at its `min`: a quarter at a time, while new ones work.
fn replaceable_under_min(pool: &PoolView, memory: &Memory) -> u32 {
    let missing = pool.settings.min.saturating_sub(pool.count(&[Phase::Usable]));
    if pool.has_failure(memory) { 0 } else { pool.settings.min.div_ceil(4).saturating_sub(missing) }
}

fn reason_to_keep(
    pool: &PoolView,
    worker: &Worker,
    demand: &Demand,
    had_a_job: bool,
    spare: u32,
) -> Option<&'static str> {
    if worker.has_work() || had_a_job {
        Some("a job started there before the drain")
    } else if demand.needed.contains(&worker.id) {
        Some("a waiting job needs it")
    } else if worker.is_held {
        Some("it is reserved")
    } else if !pool.is_scaling() {
        Some("its pool is not being scaled")
    } else if worker.subpool.is_some_and(|index| pool.subpools[index].learned.is_none())
        && !pool.has_old_settings(worker)
    {
        Some("its pool's shape is still to be learned from it")
    } else if spare == 0 {
        Some("its pool would fall under min")
    } else {
        None
    }
}

fn is_in_roll_call(worker: &Worker, memory: &Memory) -> bool {
    let is_to_be_drained = |node: &Node| memory.roll_call.iter().any(|it| it.to_drain.contains(&node.name));
    matches!(worker.mark, Some(Mark::RollCall | Mark::Clearing)) || worker.node.is_some_and(is_to_be_drained)
}

fn idle_for(worker: &Worker, memory: &Memory, now: Moment) -> Duration {
    now.since(memory.vms.get(&worker.id).and_then(|vm| vm.idle_since).unwrap_or(now))
}

/// Whether a subpool's only VM was booted to show its shape, has done so, and has found no other use.
fn has_served_for_its_shape(pool: &PoolView, index: usize, demand: &Demand, memory: &mut Memory) -> bool {
    let workers = || pool.workers.iter().filter(|it| it.subpool == Some(index) && !pool.has_old_settings(it));
    let in_use = workers().any(|it| {
        it.has_work() || it.is_parked() || it.phase == Phase::AdministratorDrained || demand.needed.contains(&it.id)
    });
    let is_alone = workers().filter(|worker| worker.phase != Phase::Gone).count() == 1;
    let remembered = memory.pool(&pool.subpools[index].name);
    remembered.learning_shape &= !in_use && (remembered.request.is_some() || is_alone) && pool.settings.min == 0;
    remembered.learning_shape && !pool.needs_shape_in(&pool.subpools[index])
}
