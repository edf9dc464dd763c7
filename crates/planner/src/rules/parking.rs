//! Keeps some of a pool's idle VMs suspended or powered off, and wakes them before any new one is made.
//!
//! A VM is parked in three steps, after its node has been retired as for a terminate. It is told to stay out of the
//! cluster, and its node is deleted. Once its agent reports that it stands by, it is suspended or powered off.

use std::collections::HashMap;
use std::time::Duration;

use oneburst_cluster::ParkBy;
use oneburst_model::{Mark, Moment, VmState, roughly};

use super::grow::Wanted;
use super::refresh::cause_of_removal;
use super::terminate::decide_to_terminate;
use crate::action::Action;
use crate::draft::Draft;
use crate::memory::Memory;
use crate::view::{Phase, PoolView, View, Worker};

/// How long an action on a VM may take to show in the VM's record.
const TIME_TO_SHOW: Duration = Duration::from_secs(10);
/// A VM that still runs after so many suspends is powered off instead, and terminated after as many of those.
const ATTEMPTS: u32 = 2;

/// Whether the pool has a place among its parked VMs for this idle one.
pub(crate) fn has_place_for(pool: &PoolView, worker: &Worker, memory: &Memory) -> bool {
    let remembered = |worker: &Worker| memory.vms.get(&worker.id);
    let has_a_place = |it: &&Worker| it.is_parked() || remembered(it).is_some_and(|vm| vm.is_to_be_parked);
    pool.settings.parked > 0
        && reason_to_end(pool, worker).is_none()
        && !remembered(worker).is_some_and(|vm| vm.cannot_be_parked)
        && pool.workers.iter().filter(has_a_place).count() < pool.settings.parked as usize
}

fn reason_to_end(pool: &PoolView, worker: &Worker) -> Option<&'static str> {
    if pool.is_unwanted(worker) {
        Some(cause_of_removal(pool))
    } else if pool.is_outdated(worker.id) {
        Some("it is parked, and its pool is being refreshed")
    } else if pool.has_old_settings(worker) {
        Some("it is parked, and its pool's VMs have other settings now")
    } else {
        (pool.live() - pool.count(&[Phase::Leaving]) > pool.settings.max.unwrap_or(0))
            .then_some("its pool is past its max")
    }
}

/// Takes each VM that is being parked or woken a step further, and ends those that cannot be or are not wanted.
pub(crate) fn follow_progress(view: &mut View, draft: &mut Draft) {
    let (now, under_way) = (view.now, view.under_way);
    for pool in &mut view.pools {
        let mut places = pool.settings.parked;
        for index in 0..pool.workers.len() {
            let worker = &pool.workers[index];
            let reason = match worker.phase {
                _ if !worker.is_cloud_readable => None,
                Phase::Starting if worker.node.is_none() => follow_wake(worker, under_way, now, draft),
                Phase::Parked | Phase::Parking if pool.orders.paused => None,
                Phase::Parked | Phase::Parking if places == 0 => Some("its pool keeps fewer VMs parked".to_owned()),
                Phase::Parked | Phase::Parking => {
                    let unwanted = reason_to_end(pool, worker).map(str::to_owned);
                    places -= u32::from(unwanted.is_none());
                    unwanted.or_else(|| overdue(pool, worker, now, &draft.memory))
                }
                Phase::Leaving | Phase::Gone => None,
                _ => {
                    draft.memory.vm(worker.id).woken_at = None;
                    release_if_joined(worker, draft);
                    None
                }
            };
            if let Some(reason) = reason {
                decide_to_terminate(pool, index, &reason, &mut draft.memory);
            }
        }
    }
}

/// Says why a VM that was to be woken is given up on, if it is.
fn follow_wake(worker: &Worker, under_way: &[Action], now: Moment, draft: &mut Draft) -> Option<String> {
    let action = Action::Wake { vm: worker.id };
    let woken_at = &mut draft.memory.vm(worker.id).woken_at;
    let (since, detail) = (*woken_at).zip(worker.detail)?;
    if under_way.contains(&action) {
        *woken_at = Some(now);
        draft.still_wanted.insert(action);
        None
    } else if detail.state == VmState::Running && !worker.is_told_to_park {
        *woken_at = None;
        None
    } else {
        let has_failed = detail.read_at > since + TIME_TO_SHOW && detail.state != VmState::Booting;
        has_failed.then(|| format!("it has failed to wake, and is {}", detail.state))
    }
}

/// A VM that has a node in service, and is to stay out of the cluster, would have neither slurmd nor a key.
fn release_if_joined(worker: &Worker, draft: &mut Draft) {
    if worker.is_told_to_park && worker.node.is_some() && worker.state() == Some(VmState::Running) {
        draft.memory.vm(worker.id).cannot_be_parked = true;
        draft.still_wanted.insert(Action::Wake { vm: worker.id });
        draft.step(Action::Wake { vm: worker.id }, "it has joined again instead of standing by");
    }
}

fn overdue(pool: &PoolView, worker: &Worker, now: Moment, memory: &Memory) -> Option<String> {
    let (since, limit) = (memory.vms.get(&worker.id)?.unusable_since?, pool.settings.boot_timeout);
    (now.since(since) >= limit).then(|| format!("it could not be parked within {}", roughly(limit)))
}

/// Wakes the VMs that are wanted, and carries on parking the others.
pub(crate) fn wake_or_park(view: &View, wanted: &[Vec<Wanted>], draft: &mut Draft) {
    for (pool, wanted) in view.pools.iter().zip(wanted).filter(|(pool, _)| !pool.role.parked.is_empty()) {
        let to_wake = wanted.iter().enumerate().flat_map(|(index, wanted)| {
            pool.wakeable(index).take(wanted.wakes as usize).map(move |worker| (worker.id, wanted.purpose))
        });
        let to_wake: HashMap<_, _> = to_wake.collect();
        for worker in pool.workers.iter().filter(|worker| worker.is_parked() && worker.takes_actions()) {
            let vm = worker.id;
            let stops = [Action::Suspend { vm }, Action::PowerOff { vm }];
            let is_shown = |at: Moment| worker.detail.is_some_and(|detail| detail.read_at > at + TIME_TO_SHOW);
            let is_at_rest = worker.state() == Some(VmState::Running)
                && draft.memory.vm(vm).acted_at.is_none_or(is_shown)
                && !stops.iter().any(|stop| view.under_way.contains(stop));
            draft.still_wanted.extend(stops);
            match (worker.node, to_wake.get(&vm)) {
                (Some(node), _) if worker.mark == Some(Mark::Terminating) && !worker.is_required => {
                    draft.step(Action::Delete { node: node.name.clone() }, "its VM is being parked");
                }
                (None, Some(purpose)) if worker.phase == Phase::Parked || is_at_rest => {
                    let remembered = draft.memory.vm(vm);
                    (remembered.woken_at, remembered.unusable_since) = (Some(view.now), None);
                    draft.still_wanted.insert(Action::Wake { vm });
                    draft.step(Action::Wake { vm }, purpose.in_words(pool, None));
                }
                (None, None) if is_at_rest && worker.stands_by() => switch_off(pool, worker, view.now, draft),
                _ => {}
            }
        }
    }
}

fn switch_off(pool: &PoolView, worker: &Worker, now: Moment, draft: &mut Draft) {
    // A host cannot save the state of a device that is passed through.
    let has_gpus =
        worker.subpool.and_then(|index| pool.subpools[index].learned).is_none_or(|it| !it.shape.gpus.is_empty());
    let suspends = if pool.settings.park_by == ParkBy::Suspend && !has_gpus { ATTEMPTS } else { 0 };
    let (vm, remembered) = (worker.id, draft.memory.vm(worker.id));
    let earlier = remembered.power_actions;
    (remembered.acted_at, remembered.power_actions) = (Some(now), earlier + 1);
    match earlier {
        _ if earlier < suspends => draft.step(Action::Suspend { vm }, "it is being parked"),
        0 => draft.step(Action::PowerOff { vm }, "it is being parked"),
        _ if earlier < suspends + ATTEMPTS => draft.step(Action::PowerOff { vm }, "it is to be parked, and still runs"),
        _ => remembered.termination_reason = Some("it is to be parked, and does not stop".into()),
    }
}
