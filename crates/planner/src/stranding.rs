//! Foresees which waiting jobs a change of the configuration would leave with nothing that could run them.

use std::collections::BTreeSet;

use oneburst_cluster::Config;
use oneburst_model::cloud::{Abilities, Intake, Listing, Role};
use oneburst_model::{Now, PoolName, ServiceId};
use oneburst_slurm::{Job, JobId, JobState, Partition};

use crate::demand::{self, Wait};
use crate::memory::Memory;
use crate::snapshot::{Queue, Shapes, Snapshot};
use crate::view::View;

/// The waiting jobs that only name partitions of the `removed` pools, or that the pools of `old` could run and those of
/// `new` could not. A pool whose shape is still unknown is taken to suit every job of its partitions.
pub fn jobs_stranded_by(
    old: &Config,
    new: &Config,
    removed: &[PoolName],
    queue: &Queue,
    shapes: &Shapes,
    now: Now,
) -> BTreeSet<JobId> {
    let waiting = || queue.jobs.iter().filter(|job| job.state == JobState::Pending);
    // A hold, a dependency or a limit passes, so each job is judged by its request alone.
    let bare = |job: &Job| Job { id: job.id, priority: 1, request: job.request.clone(), ..Job::default() };
    let impossible_under = |config: &Config| {
        let partitions = queue.partitions.iter().map(|partition| after_change(partition, old, config)).collect();
        let scheduling = queue.scheduling.clone();
        let queue = Queue { jobs: waiting().map(bare).collect(), partitions, scheduling, ..Queue::default() };
        impossible_jobs(config, queue, shapes, now)
    };
    let is_removed = |partition: &String| removed.iter().any(|pool| pool.as_str() == partition);
    let mut stranded = &impossible_under(new) - &impossible_under(old);
    stranded.extend(waiting().filter(|job| job.request.partitions.iter().all(is_removed)).map(|job| job.id));
    stranded
}

/// The partition, up, with the pools that `new` gives it.
fn after_change(partition: &Partition, old: &Config, new: &Config) -> Partition {
    let pools_in = |config: &Config| {
        let table = config.partitions.iter().find(|(name, _)| name.eq_ignore_ascii_case(&partition.name));
        table.map(|(_, table)| table.pools.clone()).unwrap_or_default()
    };
    let mut changed = Partition { up: true, ..partition.clone() };
    let pools = pools_in(new);
    if pools != pools_in(old) {
        changed.nodes.clear();
        changed.node_sets = pools.iter().flat_map(|pool| [pool.node_set(), pool.vm_set()]).collect();
        changed.node_sets.extend(pools.is_empty().then(|| "ALL".to_owned()));
    }
    changed
}

/// The jobs that a cluster with no VMs could not run even at `max`.
fn impossible_jobs(config: &Config, queue: Queue, shapes: &Shapes, now: Now) -> BTreeSet<JobId> {
    let pools: BTreeSet<_> = config.worker_pools().map(|(name, _)| name.clone()).collect();
    let listing = Listing {
        read_at: now.steady,
        service: ServiceId(0),
        source: "",
        complete: true,
        roles: pools.iter().map(|pool| (pool.to_string(), Role::default())).collect(),
        details: Default::default(),
        intake: Intake::Open { requests_at_once: usize::MAX },
        state_name: String::new(),
        clouds: Default::default(),
        abilities: Abilities::default(),
        leftovers: Vec::new(),
    };
    let snapshot = Snapshot { cloud: Some(listing), queue: Some(queue), shapes: shapes.clone(), ..Snapshot::default() };
    let mut memory = Memory::default();
    let Some(view) = View::new(&snapshot, &pools, config, &mut memory, now) else { return BTreeSet::new() };
    let waits = demand::measure(&view, &mut memory).waits;
    waits.into_iter().filter(|(_, wait)| *wait == Wait::Impossible).map(|(job, _)| job).collect()
}
