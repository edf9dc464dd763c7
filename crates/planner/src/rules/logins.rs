//! Replaces outdated login nodes when nobody uses them, and ends the jobs that a lost one leaves behind.

use oneburst_model::worker::WorkerState;
use oneburst_model::{Moment, Now, VmId, VmState};

use super::failures::FAILED_SETTINGS;
use super::terminate::decide_to_terminate;
use crate::action::Action;
use crate::draft::Draft;
use crate::memory::{LoginBoot, Memory};
use crate::view::{Phase, PoolView, View, Worker};

const UNUSED: &str = "it is an outdated login node, and nobody uses it";

pub(crate) fn replace_outdated(view: &mut View, memory: &mut Memory) {
    for pool in view.pools.iter_mut().filter(|pool| !pool.has_nodes()) {
        let at_once = pool.orders.refresh.is_some_and(|refresh| refresh.at_once);
        if !at_once {
            keep_those_now_in_use(pool, memory);
        }
        let mut may_go = if pool.has_failure(memory) { 0 } else { places_out_of_service(pool) };
        for index in 0..pool.workers.len() {
            let worker = &pool.workers[index];
            let is_due = worker.phase == Phase::ServingLogins && pool.is_outdated(worker.id);
            if !is_due || !worker.is_cloud_readable || pool.orders.paused {
                continue;
            }
            // Nothing tells whether a silent one is in use.
            let is_unused = worker.current_report().is_some_and(|report| !report.is_in_use);
            if at_once {
                decide_to_terminate(pool, index, "it is an outdated login node", memory);
            } else if is_unused && (may_go > 0 || !serves_logins(worker)) {
                may_go = may_go.saturating_sub(1);
                decide_to_terminate(pool, index, UNUSED, memory);
            }
        }
    }
}

fn serves_logins(worker: &Worker) -> bool {
    worker.current_report().is_some_and(|report| report.state == WorkerState::ServingLogins)
}

/// How many more may be replaced now: a quarter at a time, where a successor counts only once people can work on it.
fn places_out_of_service(pool: &PoolView) -> u32 {
    let is_in_service = |worker: &&Worker| {
        worker.phase == Phase::ServingLogins && (pool.is_outdated(worker.id) || serves_logins(worker))
    };
    let missing = pool.settings.min.saturating_sub(pool.workers.iter().filter(is_in_service).count() as u32);
    pool.settings.min.div_ceil(4).saturating_sub(missing)
}

/// A login node cannot be drained, so it may come up, or someone may log in, before its terminate has been carried out.
fn keep_those_now_in_use(pool: &mut PoolView, memory: &mut Memory) {
    for worker in pool.workers.iter_mut().filter(|worker| worker.phase == Phase::Leaving) {
        let remembered = memory.vm(worker.id);
        let is_reprieved = match remembered.termination_reason.as_deref() {
            Some(UNUSED) => worker.report.is_some_and(|report| report.is_in_use),
            Some(FAILED_SETTINGS) => true,
            _ => false,
        };
        if is_reprieved && serves_logins(worker) {
            worker.phase = Phase::ServingLogins;
            remembered.termination_reason = None;
            remembered.terminates = 0;
        }
    }
}

/// It is `srun` or `salloc` that ends such a job. So one whose login node has ended or rebooted would keep its VMs until
/// Slurm's `InactiveLimit`, which must be long, since it also ends the job of a command that is only stopped.
pub(crate) fn cancel_jobs_of_lost_nodes(view: &View, draft: &mut Draft) {
    note_losses(view, &mut draft.memory);
    draft.read_cloud_soon |= draft.memory.login_nodes.values().any(|boot| boot.dead_at.is_some());
    let mut lost = std::mem::take(&mut draft.memory.lost_login_nodes);
    lost.retain(|(_, lost_at)| view.queue.jobs.iter().any(|job| job.submitted <= lost_at.secs()));
    for (host, lost_at) in &lost {
        let action = Action::CancelInteractive { host: host.clone(), submitted_by: *lost_at };
        draft.step(action, "that login node has ended or rebooted");
    }
    draft.memory.lost_login_nodes = lost;
}

fn note_losses(view: &View, memory: &mut Memory) {
    let clocks = Now { wall: view.wall, steady: view.now };
    for worker in view.pools.iter().filter(|pool| !pool.has_nodes()).flat_map(|pool| &pool.workers) {
        let Some(report) = worker.report.filter(|_| death_seen_at(view, worker.id).is_none()) else { continue };
        let Some(name) = report.name.clone() else { continue };
        let last_heard_at = clocks.wall_time_of(report.silent_since.unwrap_or(view.queue.read_at));
        let boot = LoginBoot { name, boot_id: report.boot_id, last_heard_at, dead_at: None };
        let is_another = |earlier: &LoginBoot| earlier.boot_id.zip(report.boot_id).is_some_and(|(old, new)| old != new);
        if let Some(earlier) = memory.login_nodes.insert(worker.id, boot).filter(is_another) {
            memory.lost_login_nodes.insert((earlier.name, earlier.last_heard_at));
        }
    }
    // As for a worker, a second reading must agree.
    for (vm, mut boot) in std::mem::take(&mut memory.login_nodes) {
        match (boot.dead_at, death_seen_at(view, vm)) {
            (Some(first), Some(second)) if second > first => {
                // It may have run commands after it was last heard, and no successor had by the first reading.
                memory.lost_login_nodes.insert((boot.name, clocks.wall_time_of(first)));
            }
            (first, reading) => {
                boot.dead_at = reading.and(first.or(reading));
                memory.login_nodes.insert(vm, boot);
            }
        }
    }
}

/// The time of the reading that shows that the VM's processes have ended, if one does. A suspended VM keeps them.
fn death_seen_at(view: &View, vm: VmId) -> Option<Moment> {
    match view.workers().find(|worker| worker.id == vm) {
        Some(worker) if worker.current_report().is_some() || worker.state() == Some(VmState::Parked) => None,
        Some(worker) => worker.seen_dead_at,
        None if view.cloud.roles.values().any(|role| role.vms.contains(&vm)) => None,
        None => Some(view.cloud.read_at),
    }
}
