//! Lets idle VMs go.
//!
//! A node that has been idle for `idle_timeout` is drained. If the next reading still shows no job on it and none
//! that needs it, its VM is terminated. Otherwise the node is resumed.

use std::time::Duration;

use oneburst_model::{Mark, Moment, roughly};
use oneburst_slurm::Node;

use super::terminate::decide_to_terminate;
use crate::action::Action;
use crate::demand::Demand;
use crate::draft::Draft;
use crate::memory::Memory;
use crate::view::{Phase, PoolView, View, Worker};

pub(crate) fn release_idle(view: &mut View, demand: &Demand, draft: &mut Draft) {
    let now = view.now;
    let may_remove = view.listing_is_current;
    for pool in &mut view.pools {
        let is_only_for_shape = has_served_for_its_shape(pool, demand, &mut draft.memory);
        let timeout = if is_only_for_shape { Duration::ZERO } else { pool.settings.idle_timeout };
        let why = match is_only_for_shape {
            true => "it was booted only to learn the pool's shape".to_owned(),
            false => format!("it has been idle for {}", roughly(timeout)),
        };
        // A provider that needs a VM of the pool started needs one to be left.
        let floor = pool.settings.min.max(pool.role.needs_start.is_some().into());
        let mut spare = pool.count(&[Phase::Usable]).saturating_sub(floor);
        let mut order: Vec<_> = (0..pool.workers.len()).filter(|it| pool.workers[*it].phase == Phase::Usable).collect();
        order.sort_by_key(|index| pool.workers[*index].mark.is_none());

        for index in order {
            let worker = &pool.workers[index];
            let Some(node) = worker.node.map(|node| node.name.clone()) else { continue };
            let drained = worker.mark == Some(Mark::Idle);
            match reason_to_keep(pool, worker, demand, spare) {
                Some(reason) if drained => draft.step(Action::Resume { node }, reason),
                None if may_remove && drained => {
                    spare -= u32::from(decide_to_terminate(pool, index, &why, &mut draft.memory))
                }
                // During a roll call Slurm may not know of the node's jobs.
                None if is_in_roll_call(worker, &draft.memory) => {}
                None if may_remove && idle_for(worker, &draft.memory, now) >= timeout => {
                    spare -= 1;
                    draft.step(Action::Drain { node, mark: Mark::Idle }, &why);
                }
                _ => {}
            }
        }
    }
}

fn reason_to_keep(pool: &PoolView, worker: &Worker, demand: &Demand, spare: u32) -> Option<&'static str> {
    if worker.has_work() {
        Some("a job started there before the drain")
    } else if demand.needed.contains(&worker.id) {
        Some("a waiting job needs it")
    } else if worker.held {
        Some("it is reserved")
    } else if !pool.is_scaling() {
        Some("its pool is not being scaled")
    } else if pool.learned.is_none() {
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

/// Whether the pool's only VM was booted to show its shape, has done so, and has found no other use.
fn has_served_for_its_shape(pool: &PoolView, demand: &Demand, memory: &mut Memory) -> bool {
    let awaited = memory.pool(pool.name).request.is_some();
    let in_use = pool
        .workers
        .iter()
        .any(|it| it.has_work() || it.phase == Phase::AdministratorDrained || demand.needed.contains(&it.id));
    let learning_shape = &mut memory.pool(pool.name).learning_shape;
    *learning_shape &= !in_use && (awaited || pool.live() == 1) && pool.settings.min == 0;
    *learning_shape && !pool.needs_shape()
}
