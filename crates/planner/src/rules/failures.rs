//! Withdraws VMs that will not become nodes, and makes their pool back off.

use std::time::Duration;

use oneburst_cluster::Pool;
use oneburst_model::cloud::Placement;
use oneburst_model::{Moment, Subpool, VmState, printable, roughly};

use super::doubling_pause;
use super::refresh::cause_of_removal;
use super::terminate::decide_to_terminate;
use crate::draft::Draft;
use crate::memory::{Failure, Memory, VmMemory};
use crate::view::{Phase, PoolView, SubpoolView, View, Worker};

pub(super) const FAILED_SETTINGS: &str = "it was made from settings that failed, and have changed";

/// After this many failed requests in a row, a pool tries with one VM at a time.
pub(crate) const BREAKER_ROUNDS: u32 = 3;
/// How long a VM may wait for a host while the scheduler's queue stands still. It can hold up every pool's
/// scaling, so it is not given the whole `boot_timeout`.
const PLACEMENT_LIMIT: Duration = Duration::from_secs(120);

pub(crate) fn withdraw(view: &mut View, draft: &mut Draft) {
    let (now, cloud) = (view.now, view.cloud);
    for pool in &mut view.pools {
        // All are judged first, since the first failure makes a subpool back off.
        let gives = |it: &SubpoolView| it.on_offer(&draft.memory, now) > 0;
        let giving: Vec<_> = (0..pool.subpools.len()).filter(|index| gives(&pool.subpools[*index])).collect();
        for index in 0..pool.workers.len() {
            let worker = &pool.workers[index];
            let subpool = worker.subpool.map(|index| pool.subpools[index].name.clone());
            if let Some(subpool) = &subpool
                && matches!(worker.phase, Phase::Usable | Phase::ServingLogins)
            {
                note_success(subpool, worker, &mut draft.memory, now);
            }
            let remembered = draft.memory.vm(worker.id);
            let noticed = remembered.noticed;
            let has_another_cloud = giving.iter().any(|other| Some(*other) != worker.subpool);
            let Some(fault) = fault(pool, worker, remembered, has_another_cloud, now) else { continue };
            let cause = format!("{} {fault}", cloud.name_of(worker.id));
            let blames_pool = remembered.is_new || worker.phase == Phase::SlurmDrained;
            if decide_to_terminate(pool, index, &format!("it {fault}"), &mut draft.memory)
                && let Some(subpool) = subpool.filter(|_| blames_pool)
            {
                record_failure(&subpool, &pool.settings, noticed, cause, &mut draft.memory, now);
            }
        }
        withdraw_unwanted(pool, draft);
    }
}

/// Ends the VMs that have yet to join and are no longer wanted: one that a cloud has made late, which takes the pool
/// past its `max`; those of a pool or a cloud that was removed; and those made from failing settings that were changed.
fn withdraw_unwanted(pool: &mut PoolView, draft: &mut Draft) {
    let staying = pool.live() - pool.count(&[Phase::Leaving]);
    let mut surplus = staying.saturating_sub(pool.settings.max.unwrap_or(u32::MAX));
    if pool.orders.paused {
        return;
    }
    for index in (0..pool.workers.len()).rev() {
        let worker = &pool.workers[index];
        let has_failed_settings = |subpool: usize| {
            let remembered = draft.memory.pools.get(&pool.subpools[subpool].name);
            remembered.is_some_and(|remembered| Some(worker.id) <= remembered.failed_settings_up_to)
        };
        let reason = match worker.subpool {
            // Some of the VMs that make the surplus may have ended unseen.
            _ if !worker.is_cloud_readable => continue,
            _ if worker.phase == Phase::ServingLogins && surplus > 0 => "there are too many login nodes",
            _ if worker.phase != Phase::Starting || worker.node.is_some() || worker.place.is_none() => continue,
            None => cause_of_removal(pool),
            Some(_) if surplus > 0 => "its pool is past its max",
            Some(subpool) if has_failed_settings(subpool) => FAILED_SETTINGS,
            Some(_) => continue,
        };
        decide_to_terminate(pool, index, reason, &mut draft.memory);
        surplus = surplus.saturating_sub(1);
    }
}

/// Why the VM is given up on, if it is.
fn fault(
    pool: &PoolView,
    worker: &Worker,
    remembered: &VmMemory,
    has_another_cloud: bool,
    now: Moment,
) -> Option<String> {
    let unusable_for = remembered.stalled_for(now);
    let limit = pool.settings.boot_timeout;
    // Other users' VMs may be ahead in the scheduler's queue, and a new request would only go to its end.
    let is_worth_waiting = worker.placement() == Some(Placement::Queued) && !has_another_cloud;
    let placement_limit = if pool.is_autoscaled() && !is_worth_waiting { limit.min(PLACEMENT_LIMIT) } else { limit };
    let is_reaped = worker.node.is_none() || remembered.gone_at.is_some_and(|first| Some(first) < worker.seen_dead_at);
    let note = || worker.note.as_ref().map(|note| format!(" ({note})")).unwrap_or_default();
    match (worker.phase, worker.state()) {
        _ if !worker.is_cloud_readable => None,
        // At once, even in a paused pool: a provider may fail the whole request over it.
        (Phase::Off, Some(VmState::BootFailure)) if worker.node.is_none() => Some(format!("failed to boot{}", note())),
        // In any pool too: if it were resumed, the old runs would go on beside the new ones.
        (Phase::Off, Some(VmState::Parked)) if remembered.may_run_jobs && is_reaped => {
            Some("was suspended, stopped or undeployed under its jobs, which are requeued".to_owned())
        }
        (Phase::Off, Some(VmState::Lost))
            if remembered.may_run_jobs && worker.node.is_none() && pool.is_autoscaled() =>
        {
            Some("is on a host that was lost".to_owned())
        }
        // It may be running them still, and writing elsewhere than to `/home`.
        (Phase::Off, Some(VmState::Running)) if remembered.may_run_jobs && is_reaped && worker.is_lost => {
            Some("has fallen silent under its jobs, which are requeued".to_owned())
        }
        _ if pool.orders.paused || worker.has_work() => None,
        (Phase::Off, Some(VmState::Running)) if is_reaped && pool.is_autoscaled() => {
            Some("has fallen silent".to_owned())
        }
        (Phase::Starting, Some(VmState::Pending)) if unusable_for >= placement_limit => {
            Some(format!("was not placed on a host within {}{}", roughly(placement_limit), note()))
        }
        _ if has_another_cloud && worker.placement() == Some(Placement::TurnedDown) => {
            Some(format!("was not placed on a host{}", note()))
        }
        (Phase::Unjoined, _) if pool.is_outdated(worker.id) => Some("is outdated, and has not joined".to_owned()),
        (Phase::NotResponding, Some(VmState::Running)) if !pool.is_autoscaled() && !pool.is_outdated(worker.id) => None,
        (Phase::Starting, Some(_)) if pool.is_autoscaled() && worker.has_failed_to_install() => {
            Some(format!("failed to boot{}", note()))
        }
        (Phase::Starting, Some(_)) if unusable_for >= pool.settings.time_to_join() => {
            Some(format!("did not join the cluster within {}{}", roughly(pool.settings.time_to_join()), note()))
        }
        (Phase::NotResponding, Some(_)) if unusable_for >= limit => {
            Some(format!("has not answered Slurm for {}", roughly(limit)))
        }
        (Phase::Off, Some(VmState::Lost)) if worker.node.is_none() && (pool.is_autoscaled() || !worker.is_ready()) => {
            Some("is on a host that was lost".to_owned())
        }
        _ if !pool.is_autoscaled() => None,
        (Phase::Usable, _) if worker.is_movable() && remembered.has_unkillable_steps(now) => {
            Some("has steps of a forgotten job that do not end".to_owned())
        }
        (Phase::SlurmDrained, _) if worker.is_movable() => {
            Some(format!("was drained by Slurm ({})", printable(worker.node.map_or("", |node| &node.reason))))
        }
        (Phase::Off, Some(state)) if unusable_for >= limit => Some(format!("has been {state} for {}", roughly(limit))),
        _ => None,
    }
}

fn note_success(pool: &Subpool, worker: &Worker, memory: &mut Memory, now: Moment) {
    let remembered = memory.vm(worker.id);
    remembered.power_actions = 0;
    let (noticed, was_new) = (remembered.noticed, std::mem::take(&mut remembered.is_new));
    let pool = memory.pool(pool);
    if was_new {
        let took = now.since(noticed).as_millis() as u64;
        pool.boot_millis = Some(pool.boot_millis.map_or(took, |mean| (3 * mean + took) / 4));
    }
    // A VM of the request that failed says nothing about the next one.
    pool.failure.take_if(|failure| noticed > failure.at && (was_new || noticed > failure.retry_at));
}

/// Counts a failure of something that began at `began`. VMs that fail together count once.
pub(crate) fn record_failure(
    pool: &Subpool,
    settings: &Pool,
    began: Moment,
    cause: String,
    memory: &mut Memory,
    now: Moment,
) {
    let remembered = memory.pool(pool);
    if began < remembered.retried_at {
        return;
    }
    let failure = &mut remembered.failure;
    let rounds = failure.as_ref().map_or(1, |earlier| earlier.rounds.saturating_add((began > earlier.at).into()));
    *failure = Some(Failure { rounds, at: now, retry_at: now + back_off(settings, rounds), cause });
}

/// A twentieth of `boot_timeout` at first, doubling up to three times that timeout.
fn back_off(settings: &Pool, rounds: u32) -> Duration {
    let first = (settings.boot_timeout / 20).max(Duration::from_secs(2));
    doubling_pause(first, rounds - 1, settings.boot_timeout * 3).max(first)
}
