//! Slurm's scheduler for a replay: jobs in order of arrival, with backfill around the first that has to wait.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use oneburst_model::{Time, VmId};
use oneburst_slurm::Resources;

use super::hardware::{Hardware, Need};
use super::tally::{Figures, Tally};
use crate::trace::TraceJob;

/// Slurm's `bf_max_job_test`.
const BACKFILL_DEPTH: usize = 500;
/// Slurm's `bf_window`. It keeps no nodes for a job that it expects to start later than this.
const BACKFILL_WINDOW: Duration = Duration::from_secs(24 * 3600);
/// What a job's launch and its end add to the time for which it holds its nodes.
const LAUNCH: Duration = Duration::from_millis(200);

/// A node's weight and its VM, which is the order in which nodes are filled.
type NodeKey = (u32, VmId);

pub(super) struct Node {
    pub pool: usize,
    pub size: Resources,
    pub free: Resources,
    pub jobs: u32,
    pub is_drained: bool,
    pub joined: Time,
    pub last_busy: Time,
}

pub(super) struct Run {
    /// Its place among the jobs.
    pub job: usize,
    pub started: Time,
    pub shares: Vec<(NodeKey, Resources)>,
}

/// What a call of [`Scheduler::advance_to`] has done.
#[derive(Default)]
pub(super) struct Changes {
    pub arrived_or_ended: bool,
    pub started: bool,
}

pub(super) struct Scheduler<'a> {
    hardware: &'a Hardware,
    jobs: &'a [TraceJob],
    arrived: usize,
    pub waiting: VecDeque<usize>,
    /// By the time at which each ends.
    pub running: BTreeMap<(Time, usize), Run>,
    pub nodes: BTreeMap<NodeKey, Node>,
    next_pass: Option<Time>,
    pub tally: Tally,
}

/// The start that is promised to the first job that has to wait.
struct Promise {
    at: Time,
    /// How many CPUs it will leave over then.
    spare_cpus: u64,
}

impl<'a> Scheduler<'a> {
    pub fn new(hardware: &'a Hardware, jobs: &'a [TraceJob]) -> Self {
        let tally = Tally::new(jobs.first().map(|job| job.arrives).unwrap_or_default());
        let (waiting, running, nodes) = Default::default();
        Self { hardware, jobs, arrived: 0, waiting, running, nodes, next_pass: None, tally }
    }

    pub fn began(&self) -> Time {
        self.tally.began
    }

    pub fn is_done(&self) -> bool {
        self.arrived == self.jobs.len() && self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn key(&self, vm: VmId, pool: usize) -> NodeKey {
        (self.hardware.pools[pool].shape.weight(), vm)
    }

    pub fn add_node(&mut self, vm: VmId, pool: usize, now: Time) {
        let size = self.hardware.pools[pool].shape.resources();
        let node = Node { pool, size, free: size, jobs: 0, is_drained: false, joined: now, last_busy: now };
        self.nodes.insert(self.key(vm, pool), node);
        self.ask_for_a_pass(now);
    }

    /// slurmctld schedules on the next full second after a change.
    pub fn ask_for_a_pass(&mut self, now: Time) {
        self.next_pass.get_or_insert(Time::from_secs(now.secs() + 1));
    }

    pub fn next_event(&self) -> Option<Time> {
        let arrival = self.jobs.get(self.arrived).map(|job| job.arrives);
        [arrival, self.running.keys().next().map(|(end, _)| *end), self.next_pass].into_iter().flatten().min()
    }

    pub fn advance_to(&mut self, now: Time) -> Changes {
        let mut changes = Changes::default();
        while let Some(run) = self.running.first_entry().filter(|run| run.key().0 <= now) {
            for (key, share) in run.remove().shares {
                let node = self.nodes.get_mut(&key).expect("the planner ends no node that has a job");
                (node.free, node.jobs, node.last_busy) = (node.free.plus(share), node.jobs - 1, now);
                if node.jobs == 0 {
                    self.tally.count_busy(now, false);
                }
            }
            changes.arrived_or_ended = true;
        }
        if self.next_pass.take_if(|at| *at <= now).is_some() {
            changes.started = self.start_what_fits(now);
        }
        while let Some(job) = self.jobs.get(self.arrived).filter(|job| job.arrives <= now) {
            match self.hardware.can_run(job) {
                true => self.waiting.push_back(self.arrived),
                false => self.tally.too_large.push(job.line),
            }
            self.arrived += 1;
            changes.arrived_or_ended = true;
        }
        if changes.arrived_or_ended && !self.waiting.is_empty() {
            self.ask_for_a_pass(now);
        }
        changes
    }

    /// Says whether any job has started.
    fn start_what_fits(&mut self, now: Time) -> bool {
        let waited = self.waiting.len();
        let mut free_cpus: u64 = self.open_nodes().map(|(_, node)| u64::from(node.free.cpus)).sum();
        let mut promise: Option<Option<Promise>> = None;
        let mut passed_over = 0;
        while let Some(&index) = self.waiting.get(passed_over).filter(|_| passed_over < BACKFILL_DEPTH && free_cpus > 0)
        {
            let job = &self.jobs[index];
            let need = self.hardware.need(job);
            let delayed = promise.iter_mut().flatten().find(|it| job.limit.is_none_or(|limit| now + limit > it.at));
            let may_start = need.cpus() <= delayed.as_ref().map_or(free_cpus, |it| it.spare_cpus.min(free_cpus));
            if let Some(shares) = may_start.then(|| self.place(&need)).flatten() {
                delayed.into_iter().for_each(|promise| promise.spare_cpus -= need.cpus());
                free_cpus -= need.cpus();
                self.waiting.remove(passed_over);
                self.start(index, shares, now);
            } else {
                promise.get_or_insert_with(|| self.promise_to(&need, free_cpus, now));
                passed_over += 1;
            }
        }
        self.waiting.len() < waited
    }

    fn open_nodes(&self) -> impl Iterator<Item = (&NodeKey, &Node)> {
        self.nodes.iter().filter(|(_, node)| !node.is_drained)
    }

    fn place(&self, need: &Need) -> Option<Vec<(NodeKey, Resources)>> {
        let (mut shares, mut left) = (Vec::new(), need.parts);
        for (key, node) in self.open_nodes().filter(|(_, node)| need.pools.contains(&node.pool)) {
            let parts = need.parts_in(node.free).min(left);
            if parts > 0 {
                let Resources { cpus, memory_mib, gpus } = need.part;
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
    fn promise_to(&self, need: &Need, mut free_cpus: u64, now: Time) -> Option<Promise> {
        let release = |run: &Run| {
            let cpus: u64 = run.shares.iter().map(|(_, share)| u64::from(share.cpus)).sum();
            Some((run.started + self.jobs[run.job].limit?, cpus))
        };
        let mut releases: Vec<_> = self.running.values().filter_map(release).collect();
        releases.sort();
        let (at, _) = releases.into_iter().find(|(_, cpus)| {
            free_cpus += cpus;
            free_cpus >= need.cpus()
        })?;
        (at <= now + BACKFILL_WINDOW).then(|| Promise { at, spare_cpus: free_cpus - need.cpus() })
    }

    fn start(&mut self, index: usize, shares: Vec<(NodeKey, Resources)>, now: Time) {
        let job = &self.jobs[index];
        let mut nodes_used = 0.0;
        for (key, share) in &shares {
            let node = self.nodes.get_mut(key).expect("it was just chosen");
            (node.free, node.jobs) = (node.free.less(*share), node.jobs + 1);
            nodes_used += largest_fraction(*share, node.size);
            if node.jobs == 1 {
                self.tally.count_busy(now, true);
            }
        }
        self.tally.count_start(now.since(job.arrives), job.run_time.as_secs_f64() * nodes_used);
        self.running.insert((now + job.run_time + LAUNCH, index), Run { job: index, started: now, shares });
    }

    /// For a job that no change to the cluster has started.
    pub fn give_up_on_first(&mut self) {
        self.tally.too_large.extend(self.waiting.pop_front().map(|index| self.jobs[index].line));
    }

    pub fn finish(mut self) -> Figures {
        while !self.waiting.is_empty() {
            self.give_up_on_first();
        }
        self.tally.finish()
    }
}

fn largest_fraction(share: Resources, node: Resources) -> f64 {
    let fraction = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
    let (cpus, gpus) = (fraction(share.cpus.into(), node.cpus.into()), fraction(share.gpus.into(), node.gpus.into()));
    cpus.max(gpus).max(fraction(share.memory_mib, node.memory_mib))
}
