//! The shares of nodes that jobs will give back before a new VM could boot.
//!
//! A job's end is known from its time limit, or from what the finished tasks of its array took. Where neither is known,
//! its share stays taken.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use oneburst_slurm::{Job, JobState, Node, Resources};

use super::fit::Fit;
use super::node_group::{Pick, Place, Source};
use super::supply::Supply;
use crate::memory::{ArrayTimes, Memory};
use crate::view::{PoolView, View};

/// Slurm looks for jobs that are past their limits this often. One that stays longer has been given more time.
const LIMIT_CHECK: u64 = 30;

pub(super) struct Turnover {
    /// The usual boot of each subpool of each pool, where one has been seen.
    boot_times: Vec<Vec<Option<Duration>>>,
    /// No job waits longer than this for a share.
    longest_wait: Duration,
    /// The shares to come, by how long that takes and then in the order in which they were added.
    releases: BTreeMap<(Duration, usize), (Place, Resources)>,
    added: usize,
    /// For each place that has been given a share back, how long the last of them takes.
    free_in: HashMap<Place, Duration>,
}

/// An array whose tasks have been timed waits a third longer than the boot. Otherwise its last VMs would each run a task
/// or two, and then idle for minutes.
fn longest_useful_wait(boot_time: Duration, is_timed: bool) -> Duration {
    if is_timed { boot_time * 4 / 3 } else { boot_time }
}

impl Turnover {
    pub fn new(view: &View, supply: &Supply, memory: &Memory) -> Self {
        let of_pool = |pool: &PoolView| pool.subpools.iter().map(|it| memory.boot_time(&it.name)).collect();
        let boot_times: Vec<Vec<_>> = view.pools.iter().map(of_pool).collect();
        let longest_wait =
            longest_useful_wait(boot_times.iter().flatten().flatten().copied().max().unwrap_or_default(), true);
        let mut turnover =
            Self { boot_times, longest_wait, releases: BTreeMap::new(), added: 0, free_in: HashMap::new() };

        let running = || view.queue.jobs.iter().filter(|job| job.state == JobState::Running);
        let mut ending: HashMap<&str, Vec<(Duration, &Job)>> = HashMap::new();
        for (job, left) in running().filter_map(|job| Some((job, time_left(job, view, &memory.arrays)?))) {
            for node in job.nodes.iter().filter(|_| left < longest_wait) {
                ending.entry(node).or_default().push((left, job));
            }
        }
        if !ending.is_empty() {
            let free = view.workers().filter(|worker| !worker.is_reserved());
            let loads: HashMap<_, _> = free.map(|worker| (worker.id, worker.load.jobs as usize)).collect();
            for (place, vm, node) in supply.workers_nodes() {
                if let Some((jobs, load)) = ending.remove(node.name.as_str()).zip(loads.get(&vm)) {
                    turnover.add_node(view, place, node, jobs, *load);
                }
            }
        }
        turnover
    }

    /// `ending` are those of the node's `load` jobs that end soon.
    fn add_node(&mut self, view: &View, place: Place, node: &Node, mut ending: Vec<(Duration, &Job)>, load: usize) {
        ending.sort_by_key(|(left, _)| *left);
        let mut allocated = node.allocated;
        for (index, (left, job)) in ending.into_iter().enumerate() {
            let rest =
                if index + 1 == load { Resources::default() } else { allocated.less(least_share(view, job, node)) };
            self.add(left, place, allocated.less(rest));
            allocated = rest;
        }
    }

    fn add(&mut self, after: Duration, place: Place, share: Resources) {
        if after < self.longest_wait {
            self.releases.insert((after, self.added), (place, share));
            self.added += 1;
        }
    }

    pub fn boot_time(&self, pick: &Pick) -> Option<Duration> {
        *self.boot_times.get(pick.pool)?.get(pick.subpool)?
    }

    /// Gives the supply up to `most` of the next shares that a job would rather wait for than for the VM of `pick`.
    /// Says whether there were any.
    pub fn release_before(&mut self, pick: &Pick, is_timed: bool, most: usize, supply: &mut Supply) -> bool {
        let limit = self.boot_time(pick).map_or(Duration::ZERO, |boot_time| longest_useful_wait(boot_time, is_timed));
        let mut released = 0;
        while released < most
            && let Some(next) = self.releases.first_entry().filter(|next| next.key().0 < limit)
        {
            let ((after, _), (place, share)) = next.remove_entry();
            supply.give_back(place, share);
            let free_in = self.free_in.entry(place).or_default();
            *free_in = after.max(*free_in);
            released += 1;
        }
        released > 0
    }

    /// Whether a job with these picks has to wait for another to end.
    pub fn is_awaited_by(&self, picks: &[Pick]) -> bool {
        !self.free_in.is_empty() && picks.iter().any(|pick| self.free_in.contains_key(&(pick.group, pick.place)))
    }

    /// Notes that a job which takes `run_time` gives its shares back in turn. To be called before they are committed.
    pub fn note_run(&mut self, picks: &[Pick], run_time: Option<Duration>, supply: &Supply) {
        let Some(run_time) = run_time.filter(|time| *time < self.longest_wait) else { return };
        let ready_in = |pick: &Pick| {
            let boot = if matches!(pick.source, Source::Booting | Source::New) {
                self.boot_time(pick)?
            } else {
                Duration::ZERO
            };
            Some(self.free_in.get(&(pick.group, pick.place)).map_or(boot, |after| boot.max(*after)))
        };
        let Some(start) = picks.iter().try_fold(Duration::ZERO, |start, pick| Some(start.max(ready_in(pick)?))) else {
            return;
        };
        for pick in picks.iter().filter(|pick| pick.source != Source::Site) {
            self.add(start + run_time, (pick.group, pick.place), supply.taken_by(pick));
        }
    }

    /// For when a job that can get no VM may take whatever comes free.
    pub fn give_up(&mut self) {
        self.longest_wait = Duration::ZERO;
        self.releases.clear();
    }
}

fn time_left(job: &Job, view: &View, arrays: &ArrayTimes) -> Option<Duration> {
    let now = view.wall.secs();
    let ends = job.ends.filter(|ends| job.request.minutes.is_some() && now <= ends + LIMIT_CHECK);
    let by_limit = ends.map(|ends| Duration::from_secs(ends.saturating_sub(now)));
    by_limit.into_iter().chain(arrays.time_left(job, view.now)).min()
}

/// How long a waiting job will hold its nodes at most, or is expected to.
pub(super) fn run_time(job: &Job, arrays: &ArrayTimes) -> Option<Duration> {
    let limit = job.request.minutes.map(|minutes| Duration::from_secs(minutes.saturating_mul(60)));
    limit.into_iter().chain(arrays.task_time(job)).min()
}

/// What a running job is sure to have of a node. Slurm does not say how it has spread a job over several.
fn least_share(view: &View, job: &Job, node: &Node) -> Resources {
    let request = &job.request;
    let (tasks, gpus) = if job.nodes.len() == 1 { (request.tasks, request.gpus.per_job) } else { (1, 0) };
    let partition = view.queue.partitions.iter().find(|partition| request.partitions.contains(&partition.name));
    let cost = |partition| Fit::new(request, partition, &view.queue.scheduling).cost(&node.shape, tasks, gpus);
    partition.and_then(cost).unwrap_or_default()
}
