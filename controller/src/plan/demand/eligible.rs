//! Tells the jobs that more nodes would start from those that wait for something else.
//!
//! This goes by each job's fields. With no real node, the reason that Slurm gives cannot be trusted.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use oneburst_slurm::{Job, JobId, JobState, Partition, Request};

use super::Wait;
use crate::plan::jobs::is_in_requeue_delay;
use crate::plan::memory::Memory;
use crate::plan::view::{Phase, View};
use crate::time::Time;

/// How long a job that Slurm would not start on a free node asks for nothing.
pub(super) const SET_ASIDE_FOR: Duration = Duration::from_secs(30 * 60);
/// Slurm plans with this for a job that has no time limit.
const A_YEAR_IN_MINUTES: u64 = 365 * 24 * 60;

pub(super) struct Gatekeeper<'a> {
    view: &'a View<'a>,
    licences: HashMap<&'a str, u32>,
    /// How many tasks of each array run, or have been packed.
    array_tasks: HashMap<JobId, u32>,
    set_aside: BTreeMap<JobId, (Time, Arc<str>)>,
    has_nodes: bool,
}

impl<'a> Gatekeeper<'a> {
    pub fn new(view: &'a View<'a>, memory: &mut Memory) -> Self {
        let mut array_tasks = HashMap::new();
        for tasks in view.queue.jobs.iter().filter(|job| job.state != JobState::Pending).filter_map(|job| job.array) {
            *array_tasks.entry(tasks.array).or_default() += tasks.count;
        }
        Self {
            view,
            licences: view.queue.licences.iter().map(|licence| (licence.name.as_str(), licence.free)).collect(),
            array_tasks,
            set_aside: std::mem::take(&mut memory.set_aside),
            has_nodes: view.workers().any(|worker| worker.phase == Phase::Usable),
        }
    }

    /// What holds the whole job back, however many nodes there are.
    pub fn obstacle(&mut self, job: &Job, memory: &mut Memory) -> Option<Wait> {
        let now = self.view.now;
        if job.priority == 0 {
            Some(Wait::Held(Arc::clone(&job.reason)))
        } else if let Some(dependency) = &job.dependency {
            Some(Wait::Dependency(dependency.as_str().into()))
        } else if let Some(begin) = job.eligible.filter(|begin| *begin > now.secs() && !is_in_requeue_delay(job)) {
            Some(Wait::Begin(begin))
        } else if let Some(name) = &job.request.reservation {
            Some(Wait::Reservation(name.as_str().into()))
        } else {
            self.maintenance(&job.request).or_else(|| self.set_aside(job, memory))
        }
    }

    fn maintenance(&self, request: &Request) -> Option<Wait> {
        let now = self.view.now.secs();
        let end = now + request.minutes.unwrap_or(A_YEAR_IN_MINUTES) * 60;
        let in_the_way =
            self.view.queue.reservations.iter().find(|it| it.all_nodes && it.start < end && now < it.end)?;
        Some(Wait::Maintenance(in_the_way.name.as_str().into()))
    }

    /// A limit shows in Slurm's reason only while a node exists, so it is remembered after the last one has gone.
    fn set_aside(&mut self, job: &Job, memory: &mut Memory) -> Option<Wait> {
        let now = self.view.now;
        let entry = if is_limit(&job.reason) {
            (now + SET_ASIDE_FOR, Arc::clone(&job.reason))
        } else {
            self.set_aside
                .remove(&job.id)
                .filter(|(until, reason)| now < *until && !(is_limit(reason) && self.has_nodes))?
        };
        let wait = Wait::SetAside(Arc::clone(&entry.1));
        memory.set_aside.insert(job.id, entry);
        Some(wait)
    }

    /// What keeps one more run of the job from starting, given those packed before it.
    pub fn quota(&self, job: &Job) -> Option<Wait> {
        let started = |array| self.array_tasks.get(&array).copied().unwrap_or(0);
        let throttle = job.array.and_then(|tasks| tasks.throttle.filter(|most| started(tasks.array) >= *most));
        let is_short =
            |(name, count): &&(String, u32)| self.licences.get(name.as_str()).is_some_and(|free| free < count);
        let licence =
            || job.request.licences.iter().find(is_short).map(|(name, _)| Wait::Licence(name.as_str().into()));
        throttle.map(Wait::Throttled).or_else(licence)
    }

    pub fn admit(&mut self, job: &Job) {
        if let Some(tasks) = job.array {
            *self.array_tasks.entry(tasks.array).or_default() += 1;
        }
        for (name, count) in &job.request.licences {
            if let Some(free) = self.licences.get_mut(name.as_str()) {
                *free = free.saturating_sub(*count);
            }
        }
    }
}

/// The reasons that Slurm gives for the limits of its accounting database, and for burst buffers.
fn is_limit(reason: &str) -> bool {
    ["QOS", "Assoc", "Account", "InvalidAccount", "InvalidQOS", "Max", "BurstBuffer"]
        .iter()
        .any(|it| reason.starts_with(it))
}

/// Why the partition will never start this request as things stand.
pub(super) fn partition_refusal(partition: &Partition, request: &Request) -> Option<&'static str> {
    if !partition.up {
        Some("is down")
    } else if request.minutes.zip(partition.max_minutes).is_some_and(|(asked, most)| asked > most) {
        Some("has a shorter time limit than the job")
    } else if partition.max_nodes.is_some_and(|most| request.min_nodes > most) {
        Some("allows fewer nodes than the job needs")
    } else if request.max_nodes.is_some_and(|most| most < partition.min_nodes) {
        Some("takes only jobs of more nodes")
    } else {
        None
    }
}
