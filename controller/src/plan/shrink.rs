//! Lets idle VMs go.
//!
//! A node that has been idle for `idle_timeout` is drained. If the next reading still shows no job on it and none
//! that needs it, its VM is terminated. Otherwise the node is given back.

use std::time::Duration;

use oneburst_appliance::Mark;
use oneburst_onegate::ServiceState;

use super::demand::Demand;
use super::memory::Memory;
use super::terminate::condemn;
use super::view::{Phase, PoolView, View, Worker};
use super::{Action, Plan};
use crate::time::{Time, roughly};

pub(super) fn release_idle(view: &mut View, demand: &Demand, plan: &mut Plan) {
    let (now, sure) = (view.now, view.sure);
    for pool in &mut view.pools {
        let scouted = has_scouted(pool, demand, &mut plan.memory);
        let timeout = if scouted { Duration::ZERO } else { pool.settings.idle_timeout };
        let why = match scouted {
            true => "it was booted only to learn the pool's shape".to_owned(),
            false => format!("it has been idle for {}", roughly(timeout)),
        };
        // A role in WARNING needs one VM to get out of it.
        let floor = pool.settings.min.max((pool.role.state == ServiceState::Warning).into());
        let mut spare = pool.count(&[Phase::Usable]).saturating_sub(floor);
        let mut order: Vec<_> = (0..pool.workers.len()).filter(|it| pool.workers[*it].phase == Phase::Usable).collect();
        order.sort_by_key(|index| pool.workers[*index].mark.is_none());

        for index in order {
            let worker = &pool.workers[index];
            let Some(node) = worker.node.map(|node| node.name.clone()) else { continue };
            let drained = worker.mark == Some(Mark::Idle);
            match reason_to_keep(pool, worker, demand, spare) {
                Some(reason) if drained => plan.step(Action::Resume { node }, reason),
                None if sure && drained => spare -= u32::from(condemn(pool, index, &why, &mut plan.memory)),
                None if sure && idle_for(worker, &plan.memory, now) >= timeout => {
                    spare -= 1;
                    plan.step(Action::Drain { node, mark: Mark::Idle }, &why);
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

/// Slurm's own record covers jobs that came and went between two readings.
fn idle_for(worker: &Worker, memory: &Memory, now: Time) -> Duration {
    let seen_idle = memory.vms.get(&worker.id).and_then(|memo| memo.idle_since).unwrap_or(now);
    now.since(seen_idle.max(Time::from_secs(worker.node.map_or(0, |node| node.last_busy))))
}

/// Whether the pool's only VM was booted to show its shape, has done so, and has found no other use.
fn has_scouted(pool: &PoolView, demand: &Demand, memory: &mut Memory) -> bool {
    let awaited = memory.request.as_ref().is_some_and(|request| request.pool == *pool.name);
    let in_use =
        pool.workers.iter().any(|it| it.has_work() || it.phase == Phase::Kept || demand.needed.contains(&it.id));
    let scouting = &mut memory.pool(pool.name).scouting;
    *scouting &= !in_use && (awaited || pool.live() == 1) && pool.settings.min == 0;
    *scouting && !pool.needs_shape()
}
