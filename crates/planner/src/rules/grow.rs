//! Asks the provider for VMs: one right-sized request for each subpool, first for the one that has waited longest.

use std::time::Duration;

use oneburst_model::cloud::Intake;
use oneburst_model::{Subpool, count};

use super::failures::{BREAKER_ROUNDS, record_failure};
use super::refresh;
use crate::action::{Action, Outcome, subpool};
use crate::demand::Demand;
use crate::draft::Draft;
use crate::memory::{Arrivals, GrowRequest, Memory};
use crate::view::{Phase, PoolView, View, Worker};

/// How long a request whose answer was lost may take to show in the listing.
const LOST_ANSWER_LIMIT: Duration = Duration::from_secs(10);
const QUIET_AFTER_ONE_JOB: Duration = Duration::from_millis(150);
const QUIET_AFTER_SEVERAL: Duration = Duration::from_secs(1);
const LONGEST_BURST: Duration = Duration::from_secs(10);

/// VMs that a subpool should ask for now, if the provider would take the request.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Wanted {
    pub vms: u32,
    /// How many parked VMs it should wake, besides.
    pub wakes: u32,
    /// How many more it would ask for if the pool's `max` had room for them.
    pub past_max: u32,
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

impl Purpose {
    /// The reason to give for a step. `jobs` says how many wait for it, where that is known.
    pub fn in_words(self, pool: &PoolView, jobs: Option<u32>) -> String {
        match self {
            Self::Jobs => {
                format!("for {}", jobs.map_or("waiting jobs".to_owned(), |it| count(it.max(1), "waiting job")))
            }
            Self::Booking => "for a booking that is due".to_owned(),
            Self::Min => format!("it is under its min of {}", pool.settings.min),
            Self::Shape => "to learn its shape".to_owned(),
            Self::Refresh => "to replace outdated ones".to_owned(),
        }
    }
}

/// What each subpool wants, in the order of `view.pools` and of their subpools.
pub(crate) fn wanted(view: &View, demand: &Demand, memory: &Memory) -> Vec<Vec<Wanted>> {
    let wanted = |(pool, for_jobs): (&PoolView, &Vec<u32>)| {
        if !pool.is_autoscaled() {
            let vms = refresh::owed(pool).min(allowed(view, pool, 0, memory));
            vec![Wanted { vms, purpose: Purpose::Refresh, ..Wanted::default() }]
        } else {
            wanted_by_subpools(view, pool, for_jobs, memory)
        }
    };
    view.pools.iter().zip(&demand.new_vms).map(wanted).collect()
}

/// The VMs for the pool's `min`, and to learn a shape, come from the first cloud that gives any.
fn wanted_by_subpools(view: &View, pool: &PoolView, for_jobs: &[u32], memory: &Memory) -> Vec<Wanted> {
    let (mut room, mut short) = (pool.room(), short_of_min(pool));
    let due_slots = pool.slots.iter().filter(|slot| slot.due).count() as u32;
    let may_show_shape = |it: &Worker| matches!(it.phase, Phase::Starting | Phase::Usable | Phase::Draining);
    let mut all: Vec<Wanted> = Vec::new();
    for (index, subpool) in pool.subpools.iter().enumerate() {
        let will_show_shape = pool.workers_shaped_as(subpool).any(may_show_shape)
            || all.iter().zip(&pool.subpools).any(|(it, other)| it.vms > 0 && other.shape_name == subpool.shape_name);
        let parked = |index| pool.wakeable(index).count() as u32;
        let of_later_clouds = (index + 1..for_jobs.len()).map(|later| for_jobs[later].max(parked(later))).sum();
        let needs = [
            (u32::from(pool.needs_shape_in(subpool) && !will_show_shape), Purpose::Shape),
            (short.saturating_sub(of_later_clouds).max(short.min(parked(index))), Purpose::Min),
            (for_jobs[index], Purpose::Jobs),
            (for_jobs[index].min(due_slots), Purpose::Booking),
        ];
        let (vms, purpose) = needs.into_iter().max_by_key(|(vms, _)| *vms).unwrap_or_default();
        let wakes = vms.min(parked(index));
        let new = (vms - wakes).min(allowed(view, pool, index, memory));
        let vms = new.min(room);
        room -= vms;
        short = short.saturating_sub(vms + wakes);
        all.push(Wanted { vms, wakes, past_max: new - vms, purpose });
    }
    all
}

pub(crate) fn short_of_min(pool: &PoolView) -> u32 {
    use Phase::{AdministratorDrained, Draining, NotResponding, ServingLogins, Starting, Usable};
    let running = [Starting, Usable, ServingLogins, AdministratorDrained, NotResponding, Draining];
    pool.settings.min.saturating_sub(pool.count(&running))
}

fn allowed(view: &View, pool: &PoolView, index: usize, memory: &Memory) -> u32 {
    let subpool = &pool.subpools[index];
    let has_one_on_trial = || pool.workers.iter().any(|it| it.phase == Phase::Starting && it.subpool == Some(index));
    subpool.on_offer(memory, view.now).min(match memory.failure(&subpool.name) {
        _ if pool.orders.paused => 0,
        Some(failure) if failure.rounds >= BREAKER_ROUNDS => u32::from(!has_one_on_trial()),
        _ => u32::MAX,
    })
}

/// Forgets each request once a listing has shown what came of it. Until then its subpool asks for nothing more.
pub(crate) fn settle_requests(view: &View, draft: &mut Draft) {
    let subpools = || view.pools.iter().flat_map(|pool| pool.subpools.iter().map(move |it| (pool, &it.name)));
    for (pool, name) in subpools() {
        let Some(request) = draft.memory.pools.get_mut(name).and_then(|it| it.request.take()) else { continue };
        let is_settled = is_settled(view, pool, name, &request);
        if let Some((Outcome::Failed(cause), _)) = request.answer.as_ref().filter(|_| is_settled) {
            let cause = match view.cloud.intake {
                Intake::Blocked { refusal: Some(explained), .. } => explained.to_owned(),
                _ => cause.clone(),
            };
            record_failure(name, &pool.settings, request.at, cause, &mut draft.memory, view.now);
        }
        draft.read_cloud_soon |= !is_settled && request.answer.is_some();
        draft.memory.pool(name).request = Some(request).filter(|_| !is_settled);
    }
    for (name, remembered) in &mut draft.memory.pools {
        remembered.request.take_if(|_| subpools().all(|(_, known)| known != name));
    }
}

fn is_settled(view: &View, pool: &PoolView, name: &Subpool, request: &GrowRequest) -> bool {
    let read_at = view.cloud.read_at;
    let shows = read_at > request.at && pool.role.vms.len() as u32 >= request.to;
    let is_awaited =
        |action: &Action| matches!(action, Action::Grow { pool, cloud, .. } if subpool(pool, cloud) == *name);
    let is_under_way = view.under_way.iter().any(is_awaited);
    match &request.answer {
        _ if view.cloud.abilities.numbers_vms => !is_under_way,
        Some((Outcome::Done | Outcome::Skipped(_) | Outcome::Failed(_), at)) => read_at > *at,
        Some((Outcome::Unknown(_), at)) => shows || read_at > *at + LOST_ANSWER_LIMIT,
        None if is_under_way => shows,
        // An earlier run of the agent made the request.
        None => shows || read_at > request.at + LOST_ANSWER_LIMIT,
    }
}

pub(crate) fn ask(view: &View, demand: &Demand, wanted: &[Vec<Wanted>], draft: &mut Draft) {
    let burst_goes_on = note_arrivals(view, demand.submissions_on_new_vms, &mut draft.memory.arrivals);
    let Intake::Open { requests_at_once } = view.cloud.intake else { return };
    let remembered = |(pool, index): (usize, usize)| draft.memory.pools.get(&view.pools[pool].subpools[index].name);
    let may_ask = |&(pool, index): &(usize, usize)| {
        let least = view.pools[pool].role.least_growth.as_ref().map_or(1, |least| least.vms);
        wanted[pool][index].vms >= least && remembered((pool, index)).is_none_or(|it| it.request.is_none())
    };
    let all = wanted.iter().enumerate().flat_map(|(pool, its)| (0..its.len()).map(move |index| (pool, index)));
    let mut asking: Vec<_> = all.filter(may_ask).collect();
    asking.sort_by_key(|it| remembered(*it).map(|subpool| subpool.asked_at));
    asking.truncate(requests_at_once.saturating_sub(draft.memory.open_requests()));
    // Dead VMs that are still listed count here, as they do for the provider.
    let mut sizes: Vec<_> = view.pools.iter().map(|pool| pool.role.vms.len() as u32).collect();
    for (place, index) in asking {
        let (pool, own) = (&view.pools[place], wanted[place][index]);
        let fills_the_pool = wanted[place].iter().map(|it| it.vms).sum::<u32>() >= pool.room();
        if burst_goes_on && own.purpose == Purpose::Jobs && !fills_the_pool {
            draft.read_queue_soon = true;
            continue;
        }
        let name = &pool.subpools[index].name;
        let reason = reason(pool, name, own.purpose, demand.jobs_on_new_vms[place], &draft.memory);
        let (from, to) = (sizes[place], sizes[place] + own.vms);
        sizes[place] = to;
        let remembered = draft.memory.pool(name);
        remembered.asked_at = view.now;
        remembered.learning_shape = own.purpose == Purpose::Shape;
        remembered.request = Some(GrowRequest { to, at: view.now, answer: None });
        draft.step(Action::Grow { pool: name.pool.clone(), cloud: name.cloud.clone(), from, to }, reason);
    }
}

fn reason(pool: &PoolView, name: &Subpool, purpose: Purpose, jobs: u32, memory: &Memory) -> String {
    let reason = purpose.in_words(pool, Some(jobs));
    match memory.failure(name) {
        Some(failure) => format!("{reason}; another try after {}", count(failure.rounds, "failed request")),
        None => reason,
    }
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
