//! Replays a job history: on an elastic cluster that the real planner scales, and on a fixed one.
//!
//! It goes from event to event, so months take seconds. Nothing fails here, and a cloud always has room.

mod elastic;
mod hardware;
mod scheduler;
mod tally;

use std::time::Duration;

use oneburst_cluster::Config;
use oneburst_model::VmId;

use crate::trace::TraceJob;
pub use hardware::{Hardware, UnknownSize};
use scheduler::Scheduler;
pub use tally::{Figures, Timeline, Waits};

/// How long the cloud takes from a request to a node that takes jobs.
#[derive(Clone, Copy, Debug)]
pub struct Delays {
    pub boot: Duration,
    /// For a suspended VM. One that is powered off boots.
    pub wake: Duration,
}

/// `jobs` are in order of arrival. `progress` is told how many have started.
pub fn on_elastic_cluster(
    config: &Config,
    hardware: &Hardware,
    jobs: &[TraceJob],
    delays: Delays,
    progress: impl FnMut(usize),
) -> Figures {
    elastic::Cluster::new(config, hardware, jobs, delays).run(progress)
}

/// Every pool has its `max` from the first job's arrival to the last one's end.
pub fn on_fixed_cluster(hardware: &Hardware, jobs: &[TraceJob], mut progress: impl FnMut(usize)) -> Figures {
    let mut slurm = Scheduler::new(hardware, jobs);
    let pools = hardware.pools.iter().enumerate().flat_map(|(index, pool)| (0..pool.most_vms).map(move |_| index));
    for (vm, pool) in (1..).zip(pools) {
        slurm.add_node(VmId(vm), pool, slurm.began());
        slurm.tally.count_vm(slurm.began(), true);
    }
    while let Some(now) = slurm.next_event() {
        slurm.advance_to(now);
        progress(slurm.tally.started());
    }
    slurm.finish()
}
