//! Tells the jobs that more nodes would start from those that wait for something else.
//!
//! This goes by each job's fields. With no real node, the reason that Slurm gives cannot be trusted.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use oneburst_slurm::{Job, JobId, JobState, Request, Reservation};

use super::Wait;
use super::share::end_of;
use super::stalled_jobs::start_timeout;
use crate::memory::{Memory, SetAside};
use crate::view::{Phase, View};

/// How long a job that Slurm would not start on a free node asks for nothing.
pub(super) const SET_ASIDE_FOR: Duration = Duration::from_secs(30 * 60);

/// A job that keeps requeueing itself is left to Slurm's pace.
const MOST_RESTARTS: u32 = 10;

/// Whether the job only sits out the two minutes that Slurm makes a requeued job wait, and that wait may be cut.
pub(crate) fn is_in_requeue_delay(job: &Job) -> bool {
    let delay = job.eligible.and_then(|eligible| eligible.checked_sub(job.submitted));
    (1..=MOST_RESTARTS).contains(&job.restarts) && job.priority > 0 && matches!(delay, Some(119..=122))
}

pub(super) struct Eligibility<'a> {
    view: &'a View<'a>,
    /// For each licence, how many are free, and how many of those are reserved.
    licences: HashMap<&'a str, (u32, u32)>,
    /// Jobs that could preempt others for their licences, and that Slurm has not started all the same. They lack nodes
    /// too, so one run of each is packed as if it had its licences.
    reclaiming: BTreeSet<JobId>,
    /// How many tasks of each array run, or have been packed.
    array_tasks: HashMap<JobId, u32>,
    set_aside: BTreeMap<JobId, SetAside>,
    has_nodes: bool,
}

impl<'a> Eligibility<'a> {
    pub fn new(view: &'a View<'a>, memory: &mut Memory) -> Self {
        let mut array_tasks = HashMap::new();
        for tasks in view.queue.jobs.iter().filter(|job| job.state != JobState::Pending).filter_map(|job| job.array) {
            *array_tasks.entry(tasks.array).or_default() += tasks.count;
        }
        let has_nodes = view.workers().any(|worker| worker.phase == Phase::Usable);
        let overdue = memory.licence_claims.iter().filter(|(_, since)| view.now.since(**since) >= start_timeout(view));
        Self {
            view,
            reclaiming: overdue.map(|(job, _)| *job).collect(),
            licences: view
                .queue
                .licences
                .iter()
                .map(|licence| (licence.name.as_str(), (licence.free, licence.reserved)))
                .collect(),
            array_tasks,
            set_aside: std::mem::take(&mut memory.set_aside),
            has_nodes,
        }
    }

    /// What holds the whole job back, however many nodes there are.
    pub fn obstacle(&mut self, job: &Job, memory: &mut Memory) -> Option<Wait> {
        let now = self.view.wall;
        let is_hastened = || is_in_requeue_delay(job) && self.view.is_own_job(job, memory);
        if let Some(dependency) = job.dependency.as_ref().filter(|_| job.has_failed_dependency()) {
            Some(Wait::FailedDependency(dependency.as_str().into()))
        } else if job.priority == 0 {
            Some(Wait::Held(Arc::clone(&job.reason)))
        } else if let Some(dependency) = &job.dependency {
            Some(Wait::Dependency(dependency.as_str().into()))
        } else if let Some(begin) = job.eligible.filter(|begin| *begin > now.secs() && !is_hastened()) {
            Some(Wait::Begin(begin))
        } else {
            let everywhere = || blanket_in_the_way(self.view, &job.request, |it| it.has("ALL_NODES"));
            self.own_reservation(&job.request).or_else(everywhere).or_else(|| self.set_aside(job, memory))
        }
    }

    /// A job in a reservation asks for VMs only if it may run outside that one's nodes. A booking boots its own.
    fn own_reservation(&self, request: &Request) -> Option<Wait> {
        let (view, name) = (self.view, request.reservation.as_ref()?);
        let own = view.queue.reservations.iter().find(|it| it.name == *name);
        let has_begun = own.is_some_and(|own| own.start <= view.wall.secs());
        let is_own = |it: &&Reservation| it.name == *name;
        let is_being_filled = || {
            view.pools.iter().flat_map(|pool| &pool.slots).any(|slot| slot.due && slot.bookings.iter().any(is_own))
                || view.workers().any(|it| it.phase == Phase::Starting && it.reservations.iter().any(is_own))
        };
        let goes_outside =
            own.is_some_and(|own| if own.has("FLEX") { !is_being_filled() } else { own.nodes.is_empty() && has_begun });
        (!goes_outside)
            .then(|| Wait::Reservation(name.as_str().into(), own.filter(|_| !has_begun).map(|own| own.start)))
    }

    /// A limit shows in Slurm's reason only while a node exists, so it is remembered after the last one has gone.
    fn set_aside(&mut self, job: &Job, memory: &mut Memory) -> Option<Wait> {
        let now = self.view.now;
        if memory.unused_vms.has_had_enough(job) {
            // The entry is for `status`, and lasts no longer than its cause.
            memory.set_aside.insert(job.id, SetAside { until: now, reason: Arc::clone(&job.reason) });
            return Some(Wait::GivenUp(Arc::clone(&job.reason)));
        }
        let limits_show = self.has_nodes || self.view.site.is_open_to(&job.request);
        let entry = if is_unforeseen_limit(&job.reason) {
            SetAside { until: now + SET_ASIDE_FOR, reason: Arc::clone(&job.reason) }
        } else {
            let is_lifted = |reason: &str| limits_show && is_limit(reason) && !is_limit(&job.reason);
            self.set_aside.remove(&job.id).filter(|SetAside { until, reason }| now < *until && !is_lifted(reason))?
        };
        let wait = Wait::SetAside(Arc::clone(&entry.reason));
        memory.set_aside.insert(job.id, entry);
        Some(wait)
    }

    /// What keeps one more run of the job from starting, given those packed before it.
    pub fn quota(&self, job: &Job) -> Option<Wait> {
        let started = |array| self.array_tasks.get(&array).copied().unwrap_or(0);
        let throttle = job.array.and_then(|tasks| tasks.throttle.filter(|most| started(tasks.array) >= *most));
        let licence = || {
            let (name, _) = self.licences_for(job).find(|licence| self.is_short(job, licence))?;
            Some(Wait::Licence(name.as_str().into()))
        };
        throttle.map(Wait::Throttled).or_else(licence)
    }

    fn is_short(&self, job: &Job, (name, count): &(String, u32)) -> bool {
        let open_to_it = |(free, reserved): &(u32, u32)| {
            free.saturating_sub(if job.request.reservation.is_some() { 0 } else { *reserved })
        };
        !self.reclaiming.contains(&job.id) && self.licences.get(name.as_str()).is_some_and(|it| open_to_it(it) < *count)
    }

    /// The licences that the job would take. Of alternatives that is the first that is free, or else the first.
    fn licences_for<'j>(&self, job: &'j Job) -> std::slice::Iter<'j, (String, u32)> {
        let all = &job.request.licences;
        let chosen = || all.iter().find(|licence| !self.is_short(job, licence)).or(all.first());
        job.request.any_licence.then(chosen).flatten().map_or(all.as_slice(), std::slice::from_ref).iter()
    }

    pub fn admit(&mut self, job: &Job) {
        if let Some(tasks) = job.array {
            *self.array_tasks.entry(tasks.array).or_default() += 1;
        }
        for (name, count) in self.licences_for(job) {
            if let Some((free, _)) = self.licences.get_mut(name.as_str()) {
                *free = free.saturating_sub(*count);
            }
        }
        self.reclaiming.remove(&job.id);
    }
}

/// A reservation of every node, among those that `applies` picks, which the job would run into.
pub(super) fn blanket_in_the_way(
    view: &View,
    request: &Request,
    applies: impl Fn(&Reservation) -> bool,
) -> Option<Wait> {
    let overlaps =
        |it: &&Reservation| applies(it) && it.start < end_of(request, view.wall) && view.wall.secs() < it.end;
    Some(Wait::Maintenance(view.queue.reservations.iter().find(overlaps)?.name.as_str().into()))
}

/// The reasons that Slurm gives for the limits of its accounting database, for burst buffers, and for a user, an account
/// or a QOS that a partition does not allow.
pub(crate) fn is_limit(reason: &str) -> bool {
    let beginnings = ["QOS", "Assoc", "Account", "InvalidAccount", "InvalidQOS", "Max", "BurstBuffer"];
    beginnings.iter().any(|it| reason.starts_with(it)) || reason.contains("permitted")
}

/// Those of these reasons that the packer has no rule for, so that it must take Slurm's word.
fn is_unforeseen_limit(reason: &str) -> bool {
    let words = ["Invalid", "BurstBuffer", "UsageThreshold", "MaxMemPerLimit", "Energy", "BB", "Unknown"];
    is_limit(reason) && words.iter().any(|word| reason.contains(word))
}
