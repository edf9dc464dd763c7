//! Gets the service out of the states in which OneFlow takes no scale, where OneGate allows that.

use std::time::Duration;

use oneburst_appliance::Mark;
use oneburst_onegate::{ServiceState, VmState};

use super::failures::strike;
use super::grow::Wanted;
use super::memory::{Memory, VmMemory};
use super::terminate::condemn;
use super::view::{Phase, PoolView, View, Worker};
use super::{Action, Plan};
use crate::time::Time;

const REPEAT: Duration = Duration::from_secs(20);
/// How long a VM that the scheduler has turned down may keep another pool waiting.
const UNPLACED_LIMIT: Duration = Duration::from_secs(30);

pub(super) fn unblock(view: &mut View, wanted: &[Wanted], plan: &mut Plan) {
    let now = view.now;
    let scaling = matches!(view.cloud.state, ServiceState::Scaling | ServiceState::Deploying);
    // While a request is under way, its own VMs still look wanted.
    let waiting: Vec<_> = wanted.iter().map(|wanted| wanted.vms > 0 && plan.memory.request.is_none()).collect();
    let any_waits = waiting.contains(&true);
    for (index, pool) in view.pools.iter_mut().enumerate() {
        if scaling && any_waits {
            mark_running_vms_ready(pool, now, plan);
        }
        if scaling && waiting.iter().enumerate().any(|(other, waits)| *waits && other != index) {
            withdraw_unplaced(pool, now, plan);
        }
        let ours_to_mend = pool.is_scaling() || (any_waits && !pool.orders.paused);
        if ours_to_mend {
            power_on(pool, now, plan);
        }
        end_warning(pool, ours_to_mend, any_waits, now, plan);
    }
}

/// OneFlow stays in SCALING until every new VM is READY. A VM that does not run yet is never marked: if its boot
/// then failed, the service could be stuck in WARNING for good.
fn mark_running_vms_ready(pool: &PoolView, now: Time, plan: &mut Plan) {
    for worker in pool.workers.iter().filter(|worker| worker.phase != Phase::Gone) {
        let marked_at = &mut plan.memory.vm(worker.id).marked_ready_at;
        let unready = worker.detail.is_some_and(|detail| detail.state == VmState::Running && !detail.ready);
        if unready && marked_at.is_none_or(|at| now.since(at) > REPEAT) {
            *marked_at = Some(now);
            plan.step(Action::MarkReady { vm: worker.id }, "it runs, and another request waits for OneFlow");
        }
    }
}

fn withdraw_unplaced(pool: &mut PoolView, now: Time, plan: &mut Plan) {
    for index in 0..pool.workers.len() {
        let worker = &pool.workers[index];
        let turned_down = worker.detail.filter(|it| it.state == VmState::Pending).and_then(|it| it.note.as_ref());
        let noticed = plan.memory.vm(worker.id).noticed;
        let overdue = pool.is_scaling() && worker.phase == Phase::Coming && now.since(noticed) > UNPLACED_LIMIT;
        let Some(note) = turned_down.filter(|_| overdue) else { continue };
        let cause = format!("VM {} was not placed on a host ({note})", worker.id);
        if condemn(pool, index, &format!("it is not placed ({note}), and holds up another pool"), &mut plan.memory) {
            strike(pool.name, &pool.settings, noticed, cause, &mut plan.memory, now);
        }
    }
}

/// A powered-off VM holds the service in WARNING, and terminating it would not end that. Once it runs again it is a
/// worker like any other, and goes when it is idle.
fn power_on(pool: &PoolView, now: Time, plan: &mut Plan) {
    for worker in pool.workers.iter().filter(|it| it.phase == Phase::Off && it.state() == Some(VmState::PoweredOff)) {
        // The reaper must first have requeued its jobs.
        let reaped = worker.node.is_none_or(|node| node.state.down);
        if reaped && take_turn(plan.memory.vm(worker.id), now) {
            plan.step(Action::PowerOn { vm: worker.id }, "while it is powered off, OneFlow takes no scale");
        }
    }
}

/// A role leaves WARNING only when one of its VMs reaches RUNNING. So one is drained, and powered off and on.
fn end_warning(pool: &mut PoolView, ours_to_mend: bool, urgent: bool, now: Time, plan: &mut Plan) {
    let will_run = |state| matches!(state, Some(VmState::PoweredOff | VmState::Booting | VmState::ShuttingDown));
    let stuck = pool.role.state == ServiceState::Warning
        && ours_to_mend
        && pool.workers.iter().all(|it| it.phase == Phase::Leaving || !will_run(it.state()))
        && pool.workers.iter().all(|it| it.phase == Phase::Gone || it.detail.is_some());
    let reason = "OneFlow leaves WARNING only when a VM of this role starts";

    let chosen = pool.workers.iter().find(|it| it.phase == Phase::Draining && it.mark == Some(Mark::Restarting));
    if let Some((worker, node)) = chosen.and_then(|worker| Some((worker, worker.node?))) {
        // The node's mark is all that keeps jobs off a VM whose poweroff has been asked for.
        let asked = plan.memory.vm(worker.id).acted_at.is_some_and(|at| now.since(at) < REPEAT);
        if pool.role.state != ServiceState::Warning && !asked && worker.state() == Some(VmState::Running) {
            plan.step(Action::Resume { node: node.name.clone() }, "OneFlow has left WARNING");
        } else if stuck && !worker.has_work() && take_turn(plan.memory.vm(worker.id), now) {
            plan.memory.pool(pool.name).nudged_at = now;
            plan.step(Action::PowerOff { vm: worker.id }, reason);
        }
    } else if stuck && now.since(plan.memory.pool(pool.name).nudged_at) > pool.settings.boot_timeout.min(REPEAT * 6) {
        let free = pool.workers.iter().filter(|it| it.phase == Phase::Usable && it.mark.is_none() && !it.held);
        let least_busy = free.filter(|it| urgent || it.is_idle()).min_by_key(|it| it.jobs);
        let broken = pool.workers.iter().find(|it| is_broken(it, pool, &plan.memory, now));
        match broken.or(least_busy) {
            Some(worker) if worker.node.is_some_and(|node| !node.state.drain) => {
                pool.drain(worker.id, Mark::Restarting, reason, plan)
            }
            Some(worker) if take_turn(plan.memory.vm(worker.id), now) => {
                plan.memory.pool(pool.name).nudged_at = now;
                plan.step(Action::PowerOff { vm: worker.id }, reason);
            }
            _ => {}
        }
    }
}

/// It runs and is of no use, and has been spared only because it is its role's way out of WARNING.
fn is_broken(worker: &Worker, pool: &PoolView, memory: &Memory, now: Time) -> bool {
    let unusable_since = memory.vms.get(&worker.id).and_then(|memo| memo.unusable_since);
    let is_overdue = unusable_since.is_some_and(|at| now.since(at) >= pool.settings.boot_timeout);
    let is_useless =
        worker.phase == Phase::Faulted || (is_overdue && matches!(worker.phase, Phase::Coming | Phase::Silent));
    is_useless && worker.state() == Some(VmState::Running) && !worker.has_work()
}

/// Paces the power actions on one VM, more slowly each time.
fn take_turn(memo: &mut VmMemory, now: Time) -> bool {
    let due = memo.acted_at.is_none_or(|at| now.since(at) > REPEAT / 8 * (1 << memo.power_actions.min(7)));
    if due {
        (memo.acted_at, memo.power_actions) = (Some(now), memo.power_actions + 1);
    }
    due
}
