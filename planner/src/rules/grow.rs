//! Asks the provider for VMs: one right-sized request for each pool, first for the pool that has waited longest.

use std::time::Duration;

use oneburst_model::{Moment, count};

use super::failures::{BREAKER_ROUNDS, record_failure};
use super::refresh;
use crate::action::{Action, Outcome};
use crate::cloud::Intake;
use crate::demand::Demand;
use crate::draft::Draft;
use crate::memory::{Arrivals, GrowRequest, Memory};
use crate::view::{Phase, PoolView, View};

/// How long a request whose answer was lost may take to show in the listing.
const LOST_ANSWER_LIMIT: Duration = Duration::from_secs(10);
const QUIET_AFTER_ONE_JOB: Duration = Duration::from_millis(150);
const QUIET_AFTER_SEVERAL: Duration = Duration::from_secs(1);
const LONGEST_BURST: Duration = Duration::from_secs(10);

/// VMs that a pool should ask for now, if the provider would take the request.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Wanted {
    pub vms: u32,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Purpose {
    #[default]
    Jobs,
    Booking,
    Min,
    Shape,
    Refresh,
}

/// What each pool wants, in the order of `view.pools`.
pub(crate) fn wanted(view: &View, demand: &Demand, memory: &Memory) -> Vec<Wanted> {
    let wanted = |(pool, for_jobs): (&PoolView, &u32)| {
        let wanted = needed(pool, *for_jobs);
        Wanted { vms: wanted.vms.min(allowed(view, pool, memory)), ..wanted }
    };
    view.pools.iter().zip(&demand.new_vms).map(wanted).collect()
}

fn needed(pool: &PoolView, for_jobs: u32) -> Wanted {
    if !pool.is_autoscaled() {
        return Wanted { vms: refresh::owed(pool), purpose: Purpose::Refresh };
    }
    let running = pool.count(&[
        Phase::Starting,
        Phase::Usable,
        Phase::AdministratorDrained,
        Phase::NotResponding,
        Phase::Draining,
    ]);
    let may_show_shape =
        pool.workers.iter().any(|it| matches!(it.phase, Phase::Starting | Phase::Usable | Phase::Draining));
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
        Some(failure) if failure.rounds >= BREAKER_ROUNDS => u32::from(pool.count(&[Phase::Starting]) == 0),
        _ => u32::MAX,
    }
}

/// Forgets each request once a listing has shown what came of it. Until then its pool asks for nothing more.
pub(crate) fn settle_requests(view: &View, draft: &mut Draft) {
    for pool in &view.pools {
        let Some(request) = draft.memory.pools.get_mut(pool.name).and_then(|it| it.request.take()) else { continue };
        let read_at = view.cloud.read_at;
        let shows = read_at > request.at && pool.role.vms.len() as u32 >= request.to;
        let is_awaited = |action: &Action| matches!(action, Action::Grow { pool: name, .. } if name == pool.name);
        let is_settled = match &request.answer {
            Some((Outcome::Failed(cause), at)) if read_at > *at => {
                let cause = match view.cloud.intake {
                    Intake::Blocked { refusal: Some(explained), .. } => explained.to_owned(),
                    _ => cause.clone(),
                };
                record_failure(pool.name, &pool.settings, request.at, cause, &mut draft.memory, view.now);
                true
            }
            Some((Outcome::Done | Outcome::Skipped(_) | Outcome::Failed(_), at)) => read_at > *at,
            Some((Outcome::Unknown(_), at)) => shows || read_at > *at + LOST_ANSWER_LIMIT,
            None if view.under_way.iter().any(is_awaited) => shows,
            // An earlier run of the agent made the request.
            None => shows || read_at > request.at + LOST_ANSWER_LIMIT,
        };
        draft.memory.pool(pool.name).request = Some(request).filter(|_| !is_settled);
    }
    for (name, remembered) in &mut draft.memory.pools {
        remembered.request.take_if(|_| view.pools.iter().all(|pool| pool.name != name));
    }
}

pub(crate) fn ask(view: &View, demand: &Demand, wanted: &[Wanted], draft: &mut Draft) {
    let burst_goes_on = note_arrivals(view, demand.jobs_on_new_vms.iter().sum(), &mut draft.memory.arrivals);
    let Intake::Open { requests_at_once } = view.cloud.intake else { return };
    let remembered = |index: usize| draft.memory.pools.get(view.pools[index].name);
    let may_ask = |index: &usize| {
        let least = view.pools[*index].role.least_growth.as_ref().map_or(1, |least| least.vms);
        wanted[*index].vms >= least && remembered(*index).is_none_or(|pool| pool.request.is_none())
    };
    let mut asking: Vec<_> = (0..view.pools.len()).filter(may_ask).collect();
    asking.sort_by_key(|index| remembered(*index).map(|pool| pool.asked_at));
    asking.truncate(requests_at_once.saturating_sub(draft.memory.open_requests()));
    for index in asking {
        let (pool, wanted) = (&view.pools[index], wanted[index]);
        if burst_goes_on && wanted.purpose == Purpose::Jobs && wanted.vms < pool.room() {
            draft.read_queue_soon = true;
        } else {
            request_vms(pool, wanted, demand.jobs_on_new_vms[index], view.now, draft);
        }
    }
}

fn request_vms(pool: &PoolView, wanted: Wanted, jobs: u32, now: Moment, draft: &mut Draft) {
    let mut reason = match wanted.purpose {
        Purpose::Jobs => format!("for {}", count(jobs.max(1), "waiting job")),
        Purpose::Booking => "for a booking that is due".to_owned(),
        Purpose::Min => format!("it is under its min of {}", pool.settings.min),
        Purpose::Shape => "to learn its shape".to_owned(),
        Purpose::Refresh => "to replace outdated ones".to_owned(),
    };
    if let Some(failure) = draft.memory.failure(pool.name) {
        reason += &format!("; another try after {}", count(failure.rounds, "failed request"));
    }
    // Dead VMs that are still listed count here, as they do for the provider.
    let from = pool.role.vms.len() as u32;
    let to = from + wanted.vms;
    let remembered = draft.memory.pool(pool.name);
    remembered.asked_at = now;
    remembered.learning_shape = wanted.purpose == Purpose::Shape;
    remembered.request = Some(GrowRequest { to, at: now, answer: None });
    draft.step(Action::Grow { pool: pool.name.clone(), from, to }, reason);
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
