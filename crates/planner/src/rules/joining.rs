//! Takes a worker from its first report to a node that takes jobs.
//!
//! A worker starts slurmd when it is told to register, and its node then shows drained. It is told at once if Slurm has
//! no record under its name. Otherwise that record is cleared first. The node is opened when every VM has its name.

use std::collections::HashMap;
use std::time::Duration;

use oneburst_cluster::Config;
use oneburst_model::worker::WorkerState;
use oneburst_model::{Mark, Moment, VmId, VmState};
use oneburst_slurm::{Node, NodeName};

use super::doubling_pause;
use super::reaper::is_last_of_a_reservation;
use crate::action::Action;
use crate::draft::Draft;
use crate::memory::Memory;
use crate::snapshot::Snapshot;
use crate::view::{Phase, PoolView, View, Worker};
use crate::worker_report::WorkerReport;

/// How long slurmd may take to register before it is restarted. The limit doubles with each restart.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_REGISTRATION_TIMEOUT: Duration = Duration::from_secs(80);
/// How long a job that has asked for a reboot waits for slurmd, once the VM's agent is back.
const SLURMD_AFTER_REBOOT_TIMEOUT: Duration = Duration::from_secs(60);
/// A worker that shuts down deletes its node a moment before its report says so.
const REPORT_DELAY: Duration = Duration::from_secs(1);

/// Tells workers to register: those that wait for it, and those whose node Slurm has lost.
pub(crate) fn register(view: &View, draft: &mut Draft) {
    for pool in view.pools.iter().filter(|pool| pool.has_nodes()) {
        for worker in pool.workers.iter().filter(|worker| worker.phase != Phase::Gone && !worker.is_told_to_park) {
            let Some(report) = worker.current_report() else { continue };
            let reason = match report.state {
                WorkerState::Preparing if !report.may_register => {
                    let is_name_free = clear_old_records(view, worker, report, draft);
                    (is_name_free && pool.closure.is_none()).then_some("no earlier node is in its way")
                }
                WorkerState::Preparing => {
                    clear_if_slurmd_is_overdue(view, worker, report, draft);
                    None
                }
                WorkerState::Running => reason_to_register_again(view, worker, report, &mut draft.memory),
                _ => None,
            };
            if let Some(reason) = reason.filter(|_| worker.phase != Phase::Leaving) {
                draft.memory.vm(worker.id).registrations += 1;
                draft.step(Action::Register { vm: worker.id }, reason);
            }
        }
    }
}

/// Clears the worker's node from before it booted, and any other under its name. Says whether none is left to clear.
fn clear_old_records(view: &View, worker: &Worker, report: &WorkerReport, draft: &mut Draft) -> bool {
    let Some(name) = &report.name else { return false };
    let is_own_cleared = worker.node.is_none_or(|node| {
        // Slurm has asked for this boot, and gives the node the state that it was told to when slurmd registers.
        let is_expected = node.state.rebooting && report.hardware.as_ref().is_none_or(|shape| *shape == node.shape);
        let must_stay = node.set_by_administrator() || worker.is_required;
        (is_expected && node.name == *name)
            || (worker.seen_dead_at.is_none() && clear(view, node, worker.has_work(), must_stay, draft))
    });
    let is_anothers = |node: &&Node| node.name == *name && worker.node.is_none_or(|own| own.name != *name);
    let is_others_cleared = view.queue.nodes.iter().find(is_anothers).is_none_or(|node| {
        // The reaper decides that the other VM is dead, and deletes its node unless something still needs that.
        let is_deleted = draft.has_step(&Action::Delete { node: node.name.clone() });
        let is_of_this_cluster = node.tag().is_some_and(|tag| tag.service == view.cloud.service);
        is_of_this_cluster
            && node.state.down
            && node.is_abandoned()
            && !is_deleted
            && clear(view, node, false, true, draft)
    });
    is_own_cleared && is_others_cleared
}

/// A record that was kept for a reboot is cleared after all if no slurmd comes for it, and it has a job or could get one.
fn clear_if_slurmd_is_overdue(view: &View, worker: &Worker, report: &WorkerReport, draft: &mut Draft) {
    let Some(node) = worker.node.filter(|node| !node.state.down && (worker.has_work() || !node.state.drain)) else {
        return;
    };
    let waits_since = draft.memory.vm(worker.id).node_since.unwrap_or(view.now).max(report.state_since);
    if view.now.since(waits_since) >= SLURMD_AFTER_REBOOT_TIMEOUT {
        clear(view, node, worker.has_work(), node.set_by_administrator() || worker.is_required, draft);
    }
}

/// Requeues the jobs of an old record, and deletes it unless it must stay. Says whether slurmd may register under it.
fn clear(view: &View, node: &Node, has_work: bool, must_stay: bool, draft: &mut Draft) -> bool {
    const REASON: &str = "its record is from before its VM booted";
    let keeps_reason = node.set_by_administrator() || node.mark() == Some(Mark::Terminating);
    let is_evicted = node.state.down && node.is_abandoned() && (keeps_reason || node.mark() == Some(Mark::Left));
    if !is_evicted || has_work {
        let reason = if keeps_reason { node.reason.clone() } else { Mark::Left.reason().to_owned() };
        draft.step(Action::Evict { node: node.name.clone(), reason }, REASON);
    }
    let is_reserved =
        view.queue.reservations.iter().any(|it| !it.is_blanket() && it.nodes.contains(node.name.as_str()));
    if must_stay || is_reserved || is_last_of_a_reservation(view, node, &Default::default()) {
        return is_evicted && !has_work;
    }
    draft.step(Action::Delete { node: node.name.clone() }, REASON);
    false
}

/// A running slurmd does not register again by itself, whatever has become of its node.
fn reason_to_register_again(
    view: &View,
    worker: &Worker,
    report: &WorkerReport,
    memory: &mut Memory,
) -> Option<&'static str> {
    let read_at = view.queue.read_at;
    let remembered = memory.vm(worker.id);
    let reason = match worker.node {
        _ if worker.seen_dead_at.is_some() || worker.state() == Some(VmState::ShuttingDown) => None,
        None => Some("Slurm has no node for it"),
        Some(node) if node.is_abandoned() => Some("its node was taken for dead"),
        Some(node) if has_left(node) => (remembered.registrations == 0).then_some("its node had left"),
        Some(_) => {
            remembered.registrations = 0;
            None
        }
    };
    remembered.node_lost_at = reason.map(|_| remembered.node_lost_at.unwrap_or(read_at));
    let restarts = remembered.registrations.saturating_sub(1);
    let timeout = doubling_pause(REGISTRATION_TIMEOUT, restarts, LONGEST_REGISTRATION_TIMEOUT);
    let due = (remembered.node_lost_at? + REPORT_DELAY).max(report.state_since + timeout);
    reason.filter(|_| read_at >= due)
}

/// Whether the node's slurmd has to register anew before the node can be opened.
fn has_left(node: &Node) -> bool {
    node.mark() == Some(Mark::Left) || (node.mark() == Some(Mark::Joining) && node.state.down)
}

/// Whether the worker's node has registered, and only waits to be opened.
pub(crate) fn is_ready_to_open(pool: &PoolView, worker: &Worker, memory: &Memory, now: Moment) -> bool {
    let Some(node) = worker.node.filter(|_| matches!(worker.phase, Phase::Starting | Phase::Unjoined)) else {
        return false;
    };
    let has_registered = if has_left(node) {
        memory.vms.get(&worker.id).is_some_and(|vm| vm.registrations > 0)
    } else {
        matches!(worker.mark, Some(Mark::Joining | Mark::Booking))
    };
    has_registered
        && !node.is_abandoned()
        && !worker.has_work()
        && pool.closure.is_none()
        && worker.current_report().is_some_and(|report| report.may_open)
        && !memory.has_stray_steps(worker.id, now)
}

/// Opens the nodes that are ready, but for those that a booking is only now being moved onto.
pub(crate) fn open(view: &View, draft: &mut Draft) {
    for pool in &view.pools {
        for worker in pool.workers.iter().filter(|worker| !worker.awaits_booking) {
            if let Some(node) = worker.node.filter(|_| is_ready_to_open(pool, worker, &draft.memory, view.now)) {
                let reason = if worker.is_reserved() { "its booking is in place" } else { JOINED };
                draft.memory.opened_since_reading.insert(worker.id);
                draft.step(Action::Open { node: node.name.clone(), cpu_bind: pool.settings.cpu_bind }, reason);
            }
        }
    }
}

const JOINED: &str = "it has joined, and every VM has its name";

/// Opens the new nodes in `joining`, which Slurm has shown since the snapshot's queue was read. Any node that takes
/// more thought is left to a whole plan.
pub(crate) fn open_new(snapshot: &Snapshot, joining: &[NodeName], config: &Config, draft: &mut Draft, now: Moment) {
    let Some(queue) = &snapshot.queue else { return };
    let is_complicated =
        snapshot.over_budget || snapshot.is_stopping || queue.reservations.iter().any(|it| it.is_movable());
    for (vm, report, name) in unopened(snapshot, &draft.memory) {
        let is_leaving = draft.memory.vms.get(&vm).is_some_and(|vm| vm.termination_reason.is_some());
        if is_complicated || is_leaving || !report.jobs_with_steps.is_empty() || !is_about_to_register(report, now) {
            draft.read_queue_soon = true;
        } else if joining.contains(name) {
            let cpu_bind = config.pool(report.pool.as_str()).and_then(|pool| pool.cpu_bind);
            draft.memory.opened_since_reading.insert(vm);
            draft.step(Action::Open { node: name.clone(), cpu_bind }, JOINED);
        } else {
            draft.awaits_nodes = true;
        }
    }
}

/// Notes whether a node is about to show in Slurm, and is worth looking for before the next whole reading.
pub(crate) fn note_awaited_nodes(snapshot: &Snapshot, draft: &mut Draft, now: Moment) {
    draft.awaits_nodes =
        unopened(snapshot, &draft.memory).iter().any(|(_, report, _)| is_about_to_register(report, now));
}

fn is_about_to_register(report: &WorkerReport, now: Moment) -> bool {
    now.since(report.state_since) < REGISTRATION_TIMEOUT
}

/// The workers that could take jobs, and whose nodes have been neither seen open nor opened since.
fn unopened<'a>(snapshot: &'a Snapshot, memory: &Memory) -> Vec<(VmId, &'a WorkerReport, &'a NodeName)> {
    let Some(queue) = &snapshot.queue else { return Vec::new() };
    let mut waiting: HashMap<_, _> = snapshot
        .current_reports()
        .filter(|(vm, report)| report.may_open && !memory.opened_since_reading.contains(vm))
        .filter_map(|(vm, report)| Some((report.name.as_ref()?, (vm, report))))
        .collect();
    for node in queue.nodes.iter().filter(|node| node.mark() != Some(Mark::Joining) || node.state.down) {
        waiting.remove(&node.name);
    }
    let mut waiting: Vec<_> = waiting.into_iter().map(|(name, (vm, report))| (vm, report, name)).collect();
    waiting.sort_by_key(|(vm, ..)| *vm);
    waiting
}
