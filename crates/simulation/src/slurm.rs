//! A model of Slurm. It starts jobs in order of arrival, with backfill around the first that has to wait. Its scheduler
//! shares no code with the planner's packer.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use oneburst_model::{Time, VmId};
use oneburst_slurm::{Job, JobId, JobState, Node, NodeName, Partition, Reservation, Resources, Shape};

/// Slurm's `bf_max_job_test`.
pub(crate) const BACKFILL_DEPTH: usize = 500;
/// Slurm's `bf_window`. It keeps no nodes for a job that it expects to start later than this.
const BACKFILL_WINDOW: Duration = Duration::from_secs(24 * 3600);
/// What a job's launch and its end add to the time for which it holds its nodes.
const LAUNCH: Duration = Duration::from_millis(200);
const REQUEUE_DELAY_SECONDS: u64 = 121;
/// The end of a job whose processes are gone, or stand still.
pub const NEVER: Time = Time(u64::MAX);
/// The address of a node that Slurm cannot reach until it registers again.
pub const NOWHERE: &str = "127.0.0.1";

/// A node's weight and a number that no other has, which is the order in which nodes are filled.
pub type NodeKey = (u32, u32);

/// What a job needs, as a number of equal parts.
#[derive(Clone, Copy)]
pub(crate) struct Need {
    pub part: Resources,
    pub parts: u32,
    /// Whether each part needs a node of its own.
    pub is_spread: bool,
}

impl Need {
    pub fn cpus(&self) -> u64 {
        u64::from(self.part.cpus) * u64::from(self.parts)
    }

    /// How many of its parts fit in that much of one node.
    pub fn parts_in(&self, free: Resources) -> u32 {
        if !free.covers(self.part) {
            0
        } else if self.is_spread {
            1
        } else {
            free.memory_mib.checked_div(self.part.memory_mib).unwrap_or(u64::MAX).min(free.cpus.into()) as u32
        }
    }
}

/// A job in the queue.
pub struct Queued {
    pub record: Job,
    need: Need,
    pub run_time: Duration,
    limit: Option<Duration>,
    pub started: Time,
    pub ends: Time,
    pub shares: Vec<(NodeKey, Resources)>,
    /// The nodes of its last run, if it has been requeued.
    pub earlier_nodes: Vec<String>,
    /// Whether the submit filter keeps it off the nodes that have GPUs.
    pub(crate) avoids_gpus: bool,
}

impl Queued {
    pub(crate) fn new(record: Job, need: Need, run_time: Duration, limit: Option<Duration>) -> Self {
        let started = Time::default();
        Self {
            record,
            need,
            run_time,
            limit,
            started,
            ends: NEVER,
            shares: Vec::new(),
            earlier_nodes: Vec::new(),
            avoids_gpus: false,
        }
    }

    /// Whether it can have no place where `other` has none.
    fn asks_for_no_less_than(&self, other: &Self) -> bool {
        let (request, others) = (&self.record.request, &other.record.request);
        self.need.part.covers(other.need.part)
            && self.need.parts >= other.need.parts
            && self.need.is_spread == other.need.is_spread
            && self.avoids_gpus == other.avoids_gpus
            && request.partitions == others.partitions
            && request.constraint == others.constraint
            && others.required_nodes.is_empty()
    }

    fn is_on(&self, node: NodeKey) -> bool {
        self.shares.iter().any(|(key, _)| *key == node)
    }
}

/// A node's record, and what is true of the machine behind it.
pub struct Host {
    pub record: Node,
    /// The NodeSet by which partitions have it.
    pub node_set: String,
    /// The VM whose slurmd has registered it, and when that VM booted.
    pub machine: Option<(VmId, Time)>,
    pub is_the_sites: bool,
    pub size: Resources,
    pub jobs: u32,
    pub idle_since: Time,
    /// The jobs that have steps on the machine.
    pub steps: BTreeSet<JobId>,
    /// A job that Slurm has forgotten, and until when its steps are there.
    pub stray: Option<(JobId, Time)>,
}

impl Host {
    pub fn new(record: Node, node_set: String, now: Time) -> Self {
        let size = record.shape.resources();
        let steps = BTreeSet::new();
        Self {
            record,
            node_set,
            machine: None,
            is_the_sites: false,
            size,
            jobs: 0,
            idle_since: now,
            steps,
            stray: None,
        }
    }

    pub(crate) fn free(&self) -> Resources {
        self.size.less(self.record.allocated)
    }

    /// As in Slurm, a suspended job does not show in its node's record, and keeps other jobs off it.
    fn takes_jobs(&self) -> bool {
        self.record.state == Default::default() && (self.jobs == 0 || self.record.allocated.cpus > 0)
    }
}

/// The record of a node that has just registered.
pub fn node(name: &str, extra: String, shape: Shape, now: u64) -> Node {
    Node {
        name: name.parse().expect("the model gives sound names"),
        address: String::new(),
        state: Default::default(),
        reason: String::new(),
        reason_by: "root".into(),
        features: Vec::new(),
        allocated: Resources::default(),
        last_busy: now,
        slurmd_started: now,
        extra,
        shape,
    }
}

/// The start that is promised to the first job that has to wait.
struct Promise {
    at: Time,
    /// How many CPUs it will leave over then.
    spare_cpus: u64,
}

#[derive(Default)]
pub struct Slurm {
    pub hosts: BTreeMap<NodeKey, Host>,
    pub waiting: VecDeque<Queued>,
    /// The jobs that have nodes, in the order in which they were to end when they started.
    pub running: Vec<Queued>,
    pub reservations: Vec<Reservation>,
    pub partitions: Vec<Partition>,
    /// Whether a node has come into service since this was last cleared, which makes slurmctld schedule.
    pub(crate) has_new_capacity: bool,
    hosts_added: u32,
}

impl Slurm {
    /// Of the nodes of one weight, those of VMs come first, in the order of their numbers.
    pub fn add_host(&mut self, host: Host) {
        self.hosts_added += 1;
        let rank = host.machine.map_or(u32::MAX / 2 + self.hosts_added, |(vm, _)| vm.0);
        let weight = if host.is_the_sites { 0 } else { host.record.shape.weight() };
        self.hosts.insert((weight, rank), host);
    }

    pub fn key_of(&self, name: &str) -> Option<NodeKey> {
        self.hosts.iter().find(|(_, host)| host.record.name.as_str() == name).map(|(key, _)| *key)
    }

    pub fn host(&self, name: &str) -> Option<&Host> {
        self.hosts.values().find(|host| host.record.name.as_str() == name)
    }

    pub fn host_mut(&mut self, name: &str) -> Option<&mut Host> {
        self.hosts.values_mut().find(|host| host.record.name.as_str() == name)
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Queued> {
        self.running.iter().chain(&self.waiting)
    }

    pub fn is_reserved(&self, node: &NodeName) -> bool {
        self.reservations.iter().any(|it| it.nodes.contains(node.as_str()))
    }

    pub fn is_required(&self, node: &NodeName) -> bool {
        self.jobs().any(|job| job.record.request.required_nodes.iter().any(|name| name == node.as_str()))
    }

    pub(crate) fn next_end(&self) -> Option<Time> {
        self.running.iter().map(|job| job.ends).min().filter(|ends| *ends != NEVER)
    }

    /// Says whether any job has ended.
    pub(crate) fn end_jobs(&mut self, now: Time) -> bool {
        let ended: Vec<_> = self.running.extract_if(.., |job| job.ends <= now).collect();
        ended.iter().for_each(|job| self.release_nodes(job, now));
        !ended.is_empty()
    }

    fn release_nodes(&mut self, job: &Queued, now: Time) {
        for (key, share) in &job.shares {
            let Some(host) = self.hosts.get_mut(key) else { continue };
            if job.record.state != JobState::Suspended {
                host.record.allocated = host.record.allocated.less(*share);
            }
            host.jobs -= 1;
            host.steps.remove(&job.record.id);
            host.idle_since = now;
            host.record.last_busy = now.secs();
        }
    }

    /// Puts the running jobs that `is_hit` picks back in the queue, where Slurm makes them wait two minutes.
    pub fn requeue(&mut self, is_hit: impl Fn(&Queued) -> bool, now: Time) {
        for mut job in self.running.extract_if(.., |job| is_hit(job)).collect::<Vec<_>>() {
            self.release_nodes(&job, now);
            job.shares.clear();
            job.earlier_nodes = std::mem::take(&mut job.record.nodes);
            job.record.state = JobState::Pending;
            job.record.script_host = None;
            job.record.reason = "BeginTime".into();
            job.record.restarts += 1;
            job.record.submitted = now.secs();
            job.record.eligible = Some(now.secs() + REQUEUE_DELAY_SECONDS);
            let place = self.waiting.partition_point(|other| other.record.id < job.record.id);
            self.waiting.insert(place, job);
        }
    }

    /// The node's machine has died or rebooted, so its jobs will never end by themselves.
    pub(crate) fn lose_steps(&mut self, node: NodeKey) {
        self.running.iter_mut().filter(|job| job.is_on(node)).for_each(|job| job.ends = NEVER);
        self.hosts.entry(node).and_modify(|host| host.steps.clear());
    }

    /// As slurmd registers, Slurm requeues the jobs that it does not have. It overlooks one that waits for its prolog.
    pub(crate) fn requeue_missing_jobs(&mut self, node: NodeKey, now: Time) {
        let steps = self.hosts[&node].steps.clone();
        self.requeue(|job| job.is_on(node) && !steps.contains(&job.record.id) && &*job.record.reason != "Prolog", now);
    }

    pub fn drain(&mut self, name: &str, reason: &str) {
        if let Some(host) = self.host_mut(name) {
            host.record.state.drain = true;
            host.record.reason = reason.to_owned();
        }
    }

    pub fn set_down(&mut self, name: &str, reason: &str, now: Time) {
        let Some(key) = self.key_of(name) else { return };
        self.requeue(|job| job.is_on(key), now);
        self.hosts.entry(key).and_modify(|host| {
            host.record.state.down = true;
            host.record.reason = reason.to_owned();
        });
    }

    pub fn delete(&mut self, name: &str) {
        self.hosts.retain(|_, host| host.record.name.as_str() != name);
    }

    /// Starts what fits, and shows each job that starts to `note_start`.
    pub fn schedule(&mut self, now: Time, mut note_start: impl FnMut(&Self, &Queued)) {
        if self.waiting.is_empty() {
            return;
        }
        let mut free_cpus: u64 = self.open_hosts().map(|(_, host)| u64::from(host.free().cpus)).sum();
        let mut promise: Option<Option<Promise>> = None;
        let mut passed_over = 0;
        // The places in the queue of jobs that no nodes were found for. They spare a search for each job like them.
        let mut unplaced: Vec<usize> = Vec::new();
        while let Some(job) = self.waiting.get(passed_over).filter(|_| passed_over < BACKFILL_DEPTH && free_cpus > 0) {
            let record = &job.record;
            if record.state != JobState::Pending || record.priority == 0 || record.eligible > Some(now.secs()) {
                passed_over += 1;
                continue;
            }
            let cpus = job.need.cpus();
            let delayed = promise.iter_mut().flatten().find(|it| job.limit.is_none_or(|limit| now + limit > it.at));
            let may_start = cpus <= delayed.as_ref().map_or(free_cpus, |it| it.spare_cpus.min(free_cpus))
                && !unplaced.iter().any(|place| job.asks_for_no_less_than(&self.waiting[*place]));
            if let Some(shares) = may_start.then(|| self.place(job)).flatten() {
                delayed.into_iter().for_each(|promise| promise.spare_cpus -= cpus);
                free_cpus -= cpus;
                let mut job = self.waiting.remove(passed_over).expect("it was just read");
                self.start(&mut job, shares, now);
                note_start(self, &job);
                let place = self.running.partition_point(|it| (it.ends, it.record.id) < (job.ends, job.record.id));
                self.running.insert(place, job);
            } else {
                unplaced.extend(may_start.then_some(passed_over));
                promise.get_or_insert_with(|| self.promise_to(cpus, free_cpus, now));
                passed_over += 1;
            }
        }
    }

    /// No job here ends before a reservation begins, so a reserved node takes none.
    fn open_hosts(&self) -> impl Iterator<Item = (&NodeKey, &Host)> {
        self.hosts.iter().filter(|(_, host)| host.takes_jobs() && !self.is_reserved(&host.record.name))
    }

    fn place(&self, job: &Queued) -> Option<Vec<(NodeKey, Resources)>> {
        let request = &job.record.request;
        let is_allowed = |host: &Host| {
            let mut partitions = self.partitions.iter().filter(|it| request.partitions.contains(&it.name));
            partitions.any(|it| it.node_sets.iter().any(|set| *set == host.node_set || set == "ALL"))
                && !(job.avoids_gpus && host.size.gpus > 0)
                && request.required_nodes.iter().all(|name| name == host.record.name.as_str())
                && request.constraint.as_ref().is_none_or(|constraint| constraint.allows(&host.record.features))
        };
        let mut shares = Vec::new();
        let mut left = job.need.parts;
        for (key, host) in self.open_hosts() {
            let parts = job.need.parts_in(host.free()).min(left);
            if parts > 0 && is_allowed(host) {
                let Resources { cpus, memory_mib, gpus } = job.need.part;
                shares.push((*key, Resources { cpus: cpus * parts, memory_mib: memory_mib * u64::from(parts), gpus }));
                left -= parts;
            }
            if left == 0 {
                return Some(shares);
            }
        }
        None
    }

    /// Goes by CPUs alone. `None` if the time limits do not show enough of them coming free within the window.
    fn promise_to(&self, cpus: u64, mut free_cpus: u64, now: Time) -> Option<Promise> {
        let release = |job: &Queued| Some((job.started + job.limit?, job.need.cpus()));
        let mut releases: Vec<_> = self.running.iter().filter_map(release).collect();
        releases.sort();
        let (at, _) = releases.into_iter().find(|(_, released)| {
            free_cpus += released;
            free_cpus >= cpus
        })?;
        (at <= now + BACKFILL_WINDOW).then(|| Promise { at, spare_cpus: free_cpus - cpus })
    }

    fn start(&mut self, job: &mut Queued, shares: Vec<(NodeKey, Resources)>, now: Time) {
        for (key, share) in &shares {
            let host = self.hosts.get_mut(key).expect("it was just chosen");
            host.record.allocated = host.record.allocated.plus(*share);
            host.jobs += 1;
            host.steps.insert(job.record.id);
            job.record.nodes.push(host.record.name.to_string());
        }
        job.record.script_host = job.record.nodes.first().cloned();
        job.record.state = JobState::Running;
        job.record.ends = job.record.request.minutes.map(|minutes| now.secs() + minutes * 60);
        job.started = now;
        job.ends = now + job.run_time + LAUNCH;
        job.shares = shares;
    }
}
