//! Applies the provider's remedies for whatever keeps it from taking requests, where that is safe and worth while.

use std::time::Duration;

use oneburst_model::cloud::Remedy;
use oneburst_model::{Mark, Moment, VmId, VmState};

use super::doubling_pause;
use super::failures::record_failure;
use super::terminate::decide_to_terminate;
use crate::action::Action;
use crate::draft::Draft;
use crate::memory::{Memory, VmMemory};
use crate::view::{Phase, PoolView, View, Worker};

/// How long an action on a VM may take to show in the VM's record.
const TIME_TO_SHOW: Duration = Duration::from_secs(20);
const FIRST_POWER_PAUSE: Duration = Duration::from_millis(2500);
const LONGEST_POWER_PAUSE: Duration = Duration::from_secs(320);
const BETWEEN_RESTARTS: Duration = Duration::from_secs(120);
/// How long a VM that no host has room for may keep another pool waiting.
const UNPLACED_LIMIT: Duration = Duration::from_secs(30);

pub(crate) fn unblock(view: &mut View, wanted: &[u32], draft: &mut Draft) {
    let now = view.now;
    // While a request is under way, its own VMs still look wanted.
    let has_no_request = draft.memory.open_requests() == 0;
    let waiting: Vec<_> = wanted.iter().map(|wanted| *wanted > 0 && has_no_request).collect();
    let any_waits = waiting.contains(&true);
    for (index, pool) in view.pools.iter_mut().enumerate() {
        mark_ready(pool, any_waits, now, draft);
        if waiting.iter().enumerate().any(|(other, waits)| *waits && other != index) {
            withdraw_unplaced(pool, now, draft);
        }
        let may_mend = pool.is_scaling() || (any_waits && !pool.orders.paused);
        if may_mend {
            power_on(pool, now, draft);
        }
        let restart = Restart { may_mend, is_urgent: any_waits, under_way: view.under_way, now };
        restart.start_one_vm(pool, draft);
    }
}

/// The pool's workers that this remedy is for, each by its place and with the provider's reason.
fn workers_needing(remedy: Remedy, pool: &PoolView) -> Vec<(usize, &'static str)> {
    let blockers = pool.role.blockers.iter().filter(|blocker| blocker.remedy == remedy);
    let reasons: std::collections::HashMap<_, _> = blockers.map(|blocker| (blocker.vm, blocker.reason)).collect();
    // A worker has no detail while its VM's record is older than its node.
    let current =
        pool.workers.iter().enumerate().filter(|(_, worker)| worker.detail.is_some() && worker.takes_actions());
    current.filter_map(|(index, worker)| Some((index, *reasons.get(&worker.id)?))).collect()
}

fn mark_ready(pool: &PoolView, any_waits: bool, now: Moment, draft: &mut Draft) {
    for (index, reason) in workers_needing(Remedy::MarkReady, pool) {
        let worker = &pool.workers[index];
        let action = Action::MarkReady { vm: worker.id };
        draft.still_wanted.insert(action.clone());
        let reason = match worker.phase {
            Phase::ServingLogins if worker.has_failed_to_install() => "it is kept without its software",
            Phase::Unjoined => "it has not joined in time, and is kept since its pool is scaled by hand",
            _ if any_waits => reason,
            _ => continue,
        };
        let marked_at = &mut draft.memory.vm(worker.id).marked_ready_at;
        if marked_at.is_none_or(|at| now.since(at) > TIME_TO_SHOW) {
            *marked_at = Some(now);
            draft.step(action, reason);
        }
    }
}

fn withdraw_unplaced(pool: &mut PoolView, now: Moment, draft: &mut Draft) {
    for (index, reason) in workers_needing(Remedy::Withdraw, pool) {
        let worker = &pool.workers[index];
        let remembered = draft.memory.vm(worker.id);
        let noticed = remembered.noticed;
        let overdue =
            pool.is_scaling() && worker.phase == Phase::Starting && remembered.stalled_for(now) > UNPLACED_LIMIT;
        let Some(note) = worker.detail.and_then(|detail| detail.note.as_ref()).filter(|_| overdue) else { continue };
        let cause = format!("VM {} was not placed on a host ({note})", worker.id);
        if decide_to_terminate(pool, index, &format!("it is not placed ({note}), and {reason}"), &mut draft.memory) {
            record_failure(&pool.name.clone().into(), &pool.settings, noticed, cause, &mut draft.memory, now);
        }
    }
}

/// Once the VM runs again it is a worker like any other, and goes when it is idle.
fn power_on(pool: &PoolView, now: Moment, draft: &mut Draft) {
    for (index, reason) in workers_needing(Remedy::PowerOn, pool) {
        let worker = &pool.workers[index];
        // The reaper must first have requeued its jobs.
        if worker.phase == Phase::Off && worker.node.is_none_or(|node| node.state.down) {
            let action = Action::PowerOn { vm: worker.id };
            draft.still_wanted.insert(action.clone());
            if claim_power_action(draft.memory.vm(worker.id), now) {
                draft.step(action, reason);
            }
        }
    }
}

/// Gives a provider the start of a VM that it needs: one VM is drained and powered off, and then powered on again.
struct Restart<'a> {
    may_mend: bool,
    /// Whether a request waits, so that even a busy node is drained for it.
    is_urgent: bool,
    under_way: &'a [Action],
    now: Moment,
}

impl Restart<'_> {
    fn start_one_vm(&self, pool: &mut PoolView, draft: &mut Draft) {
        let will_start = |state| matches!(state, Some(VmState::PoweredOff | VmState::Booting | VmState::ShuttingDown));
        let none_will_start = || {
            pool.workers.iter().all(|it| it.phase == Phase::Leaving || !will_start(it.state()))
                && pool.workers.iter().all(|it| it.phase == Phase::Gone || it.detail.is_some())
        };
        let need = pool.role.needs_start.as_ref().filter(|_| self.may_mend && none_will_start());
        let reason = need.map(|need| need.reason);

        let drained = pool.workers.iter().find(|it| it.phase == Phase::Draining && it.mark == Some(Mark::Restarting));
        if let Some((worker, node)) = drained.and_then(|worker| Some((worker, worker.node?))) {
            if pool.role.needs_start.is_none() && self.may_resume(worker, &draft.memory) {
                draft.step(Action::Resume { node: node.name.clone() }, "its VM need not be restarted after all");
            } else if let Some(reason) = reason.filter(|_| !worker.has_work() && !worker.is_on_a_lost_host()) {
                self.power_off(pool, worker.id, reason, draft);
            }
        } else if let Some(reason) = reason {
            self.choose_a_vm(pool, reason, draft);
        }
    }

    /// The node's mark is all that keeps jobs off a VM whose poweroff has been asked for.
    fn may_resume(&self, worker: &Worker, memory: &Memory) -> bool {
        let asked_at = memory.vms.get(&worker.id).and_then(|vm| vm.acted_at);
        worker.state() == Some(VmState::Running)
            && asked_at.is_none_or(|at| self.now.since(at) >= TIME_TO_SHOW)
            && !self.under_way.contains(&Action::PowerOff { vm: worker.id })
    }

    fn choose_a_vm(&self, pool: &mut PoolView, reason: &'static str, draft: &mut Draft) {
        let free = pool.workers.iter().filter(|it| it.phase == Phase::Usable && it.mark.is_none() && !it.is_held);
        let free = free.filter(|it| !it.is_on_a_lost_host());
        let least_busy = free.filter(|it| self.is_urgent || it.is_idle()).min_by_key(|it| it.load.jobs);
        let broken = pool.workers.iter().find(|it| is_broken(it, pool, &draft.memory, self.now));
        let Some(worker) = broken.or(least_busy) else { return };
        let pause = pool.settings.boot_timeout.min(BETWEEN_RESTARTS);
        let is_due = self.now.since(draft.memory.pool(&pool.name.clone().into()).restarted_vm_at) > pause;
        match (worker.node.is_some_and(|node| !node.state.drain), is_due) {
            (true, true) => pool.drain(worker.id, Mark::Restarting, reason, draft),
            (true, false) => {}
            (false, true) => self.power_off(pool, worker.id, reason, draft),
            (false, false) => drop(draft.still_wanted.insert(Action::PowerOff { vm: worker.id })),
        }
    }

    fn power_off(&self, pool: &PoolView, vm: VmId, reason: &str, draft: &mut Draft) {
        let action = Action::PowerOff { vm };
        draft.still_wanted.insert(action.clone());
        if !self.under_way.contains(&action) && claim_power_action(draft.memory.vm(vm), self.now) {
            draft.memory.pool(&pool.name.clone().into()).restarted_vm_at = self.now;
            draft.step(action, reason);
        }
    }
}

/// Whether the VM runs and is of no use, so that restarting it costs nothing.
fn is_broken(worker: &Worker, pool: &PoolView, memory: &Memory, now: Moment) -> bool {
    let is_overdue = memory.vms.get(&worker.id).is_some_and(|vm| vm.stalled_for(now) >= pool.settings.boot_timeout);
    let is_useless = worker.phase == Phase::SlurmDrained
        || worker.mark == Some(Mark::Outdated)
        || (is_overdue && matches!(worker.phase, Phase::Starting | Phase::Unjoined | Phase::NotResponding));
    is_useless && worker.state() == Some(VmState::Running) && !worker.has_work()
}

/// Paces the power actions on one VM, more slowly each time. Says whether one is due, and if so counts it.
fn claim_power_action(vm: &mut VmMemory, now: Moment) -> bool {
    let pause = doubling_pause(FIRST_POWER_PAUSE, vm.power_actions, LONGEST_POWER_PAUSE);
    let is_due = vm.acted_at.is_none_or(|at| now.since(at) > pause);
    if is_due {
        vm.acted_at = Some(now);
        vm.power_actions += 1;
    }
    is_due
}
