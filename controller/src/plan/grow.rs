//! Asks OneFlow for VMs: one right-sized request at a time, for the pool that has waited longest.

use std::time::Duration;

use oneburst_onegate::ServiceState;

use super::demand::Demand;
use super::failures::{BREAKER_ROUNDS, strike};
use super::memory::{Arrivals, Memory, ScaleRequest};
use super::view::{Phase, PoolView, View};
use super::{Action, Plan, count, refresh};
use crate::snapshot::{Answer, Outcome};

/// How long a request whose answer was lost may take to show in the listing.
const LOST_ANSWER_LIMIT: Duration = Duration::from_secs(10);
const QUIET_AFTER_ONE_JOB: Duration = Duration::from_millis(150);
const QUIET_AFTER_SEVERAL: Duration = Duration::from_secs(1);
const LONGEST_BURST: Duration = Duration::from_secs(10);

/// VMs that a pool should ask for now, if OneFlow would listen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Wanted {
    pub vms: u32,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Purpose {
    #[default]
    Jobs,
    Booking,
    Min,
    Shape,
    Refresh,
}

/// In the order of `view.pools`.
pub(super) fn wanted(view: &View, demand: &Demand, memory: &Memory) -> Vec<Wanted> {
    // Slurm shows a QOS or association limit only once a node exists. One VM is the most that this can waste.
    let limits_hidden = view.config.slurm.get("AccountingStorageEnforce").is_some()
        && view.workers().all(|worker| worker.phase != Phase::Usable);
    let mut probes = u32::from(view.workers().all(|worker| worker.phase != Phase::Coming));
    let wanted = |(pool, for_jobs): (&PoolView, &u32)| {
        let for_jobs = if limits_hidden && *for_jobs > 0 && !pool.slots.iter().any(|slot| slot.due) {
            std::mem::take(&mut probes)
        } else {
            *for_jobs
        };
        let wanted = unhindered(pool, for_jobs);
        Wanted { vms: wanted.vms.min(allowed(view, pool, memory)), ..wanted }
    };
    view.pools.iter().zip(&demand.new_vms).map(wanted).collect()
}

fn unhindered(pool: &PoolView, for_jobs: u32) -> Wanted {
    if !pool.is_autoscaled() {
        return Wanted { vms: refresh::owed(pool), purpose: Purpose::Refresh };
    }
    let running = pool.count(&[Phase::Coming, Phase::Usable, Phase::Kept, Phase::Silent, Phase::Draining]);
    let may_show_shape =
        pool.workers.iter().any(|it| matches!(it.phase, Phase::Coming | Phase::Usable | Phase::Draining));
    let needs = [
        (u32::from(pool.needs_shape() && !may_show_shape), Purpose::Shape),
        (pool.settings.min.saturating_sub(running), Purpose::Min),
        (for_jobs, Purpose::Jobs),
        (for_jobs.min(pool.slots.iter().filter(|slot| slot.due).count() as u32), Purpose::Booking),
    ];
    let (vms, purpose) = needs.into_iter().max_by_key(|(vms, _)| *vms).unwrap_or_default();
    Wanted { vms: vms.min(pool.room()), purpose }
}

fn allowed(view: &View, pool: &PoolView, memory: &Memory) -> u32 {
    match memory.failure(pool.name) {
        _ if pool.orders.paused || memory.is_backing_off(pool.name, view.now) => 0,
        Some(failure) if failure.rounds >= BREAKER_ROUNDS => u32::from(pool.count(&[Phase::Coming]) == 0),
        _ => u32::MAX,
    }
}

/// Forgets the last request once a listing has shown what came of it. Sending it again blindly could scale to the
/// present cardinality, which switches off OneFlow's watchdog.
pub(super) fn settle_request(view: &View, answer: Option<&Answer>, plan: &mut Plan) {
    let Some(request) = plan.memory.request.take() else { return };
    let Some(pool) = view.pools.iter().find(|pool| *pool.name == request.pool) else { return };
    let read_at = view.cloud.read_at;
    let shows = read_at > request.at && pool.role.vms.len() as u32 >= request.to;
    let settled = match answer.filter(|answer| answer.at >= request.at).map(|answer| (&answer.outcome, answer.at)) {
        Some((Outcome::Awaited, _)) => shows,
        Some((Outcome::Refused(cause), at)) if read_at > at => {
            let cause = match view.cloud.state {
                ServiceState::FailedScaling => {
                    "OneFlow could not make the VMs, for want of a lease or of quota".to_owned()
                }
                _ => cause.clone(),
            };
            strike(pool.name, &pool.settings, request.at, cause, &mut plan.memory, view.now);
            true
        }
        Some((Outcome::Accepted | Outcome::NotSent | Outcome::Refused(_), at)) => read_at > at,
        Some((Outcome::Unknown, at)) => shows || read_at > at + LOST_ANSWER_LIMIT,
        None => shows || read_at > request.at + LOST_ANSWER_LIMIT,
    };
    plan.memory.request = Some(request).filter(|_| !settled);
}

pub(super) fn ask(view: &View, demand: &Demand, wanted: &[Wanted], plan: &mut Plan) {
    let burst_goes_on = note_arrivals(view, demand.jobs_on_new_vms.iter().sum(), &mut plan.memory.arrivals);
    if plan.memory.request.is_some() || view.cloud.state != ServiceState::Running {
        return;
    }
    let asking = view.pools.iter().zip(wanted).enumerate().filter(|(_, (pool, wanted))| {
        wanted.vms > 0 && pool.role.vms.len() as u32 + wanted.vms > pool.role.cardinality
    });
    let longest_wait = asking.min_by_key(|(_, (pool, _))| plan.memory.pools.get(pool.name).map(|it| it.asked_at));
    let Some((index, (pool, wanted))) = longest_wait else { return };
    if burst_goes_on && wanted.purpose == Purpose::Jobs && wanted.vms < pool.room() {
        plan.read_queue_soon = true;
        return;
    }
    let mut reason = match wanted.purpose {
        Purpose::Jobs => format!("for {}", count(demand.jobs_on_new_vms[index].max(1), "waiting job")),
        Purpose::Booking => "for a booking that is due".to_owned(),
        Purpose::Min => format!("it is under its min of {}", pool.settings.min),
        Purpose::Shape => "to learn its shape".to_owned(),
        Purpose::Refresh => "to replace outdated ones".to_owned(),
    };
    if let Some(failure) = plan.memory.failure(pool.name) {
        reason += &format!("; another try after {}", count(failure.rounds, "failed request"));
    }
    // OneFlow makes as many VMs as the new cardinality exceeds its list by, dead ones counted.
    let from = pool.role.vms.len() as u32;
    let to = from + wanted.vms;
    let memo = plan.memory.pool(pool.name);
    (memo.asked_at, memo.scouting) = (view.now, wanted.purpose == Purpose::Shape);
    plan.memory.request = Some(ScaleRequest { pool: pool.name.clone(), to, at: view.now });
    plan.step(Action::Grow { pool: pool.name.clone(), from, to }, reason);
}

/// Says whether more jobs are likely to follow at once, as from a loop around sbatch.
fn note_arrivals(view: &View, waiting: u32, arrivals: &mut Arrivals) -> bool {
    let read_at = view.queue.read_at;
    let is_quiet = |arrivals: &Arrivals| {
        read_at.since(arrivals.last_at) >= if arrivals.jobs > 1 { QUIET_AFTER_SEVERAL } else { QUIET_AFTER_ONE_JOB }
    };
    let new = waiting.saturating_sub(std::mem::replace(&mut arrivals.waiting, waiting));
    if new > 0 {
        if read_at.since(arrivals.last_at) >= QUIET_AFTER_SEVERAL * 3 {
            (arrivals.first_at, arrivals.jobs) = (read_at, 0);
        }
        (arrivals.last_at, arrivals.jobs) = (read_at, arrivals.jobs.saturating_add(new));
    }
    !is_quiet(arrivals) && read_at.since(arrivals.first_at) < LONGEST_BURST
}
