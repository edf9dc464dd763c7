//! Everything that the planner knows of the world.

use core::net::Ipv4Addr;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use oneburst_model::cloud::{Intake, Listing};
use oneburst_model::{Moment, PoolName, Subpool, VmId};
use oneburst_slurm::{AccountingLimits, Job, Licence, Node, Partition, Reservation, Scheduling};
use serde::{Deserialize, Serialize};

use crate::action::{Action, LearnedShape, StepResult};
use crate::worker_report::{Reports, WorkerReport};

/// A listing older than this is no ground for action.
pub const OLDEST_LISTING: Duration = Duration::from_secs(25);

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// The last listing that the provider gave, however old.
    pub cloud: Option<Listing>,
    /// Whether the latest attempt to list the cloud failed.
    pub cloud_failed: bool,
    /// `None` unless Slurm has just been read, and wholly.
    pub queue: Option<Queue>,
    /// `None` for a slurmctld that the agent does not start itself.
    pub slurmctld: Option<Slurmctld>,
    /// The pools that Slurm is configured with. `None` until a plan has first chosen them.
    pub pools: Option<BTreeSet<PoolName>>,
    /// The shapes in the configuration that slurmctld runs with.
    pub shapes: Shapes,
    /// The partitions whose jobs that configuration lets a higher tier cancel or requeue, each with its `PreemptMode`.
    pub preemptible: BTreeMap<String, String>,
    /// `None` while workers cannot connect, when their silence means nothing.
    pub reports: Option<Reports>,
    /// The VMs that may mount the controller's `/home`, each with the address that it may do so from.
    pub exports: BTreeMap<VmId, Ipv4Addr>,
    /// Whether the controller serves its `/home` to the other VMs.
    pub exports_home: bool,
    pub orders: BTreeMap<PoolName, Orders>,
    /// Whether the month's budget has run out.
    pub over_budget: bool,
    /// Whether the cluster is being stopped. Workers then go as they do past the budget.
    pub is_stopping: bool,
    /// The steps that have ended since the last plan.
    pub results: Vec<StepResult>,
    /// The steps that have not ended yet: they wait their turn, or an answer.
    pub under_way: Vec<Action>,
}

impl Snapshot {
    /// The reports of the workers that are connected.
    pub(crate) fn current_reports(&self) -> impl Iterator<Item = (VmId, &WorkerReport)> {
        let reports = self.reports.iter().flat_map(|reports| &reports.vms);
        reports.filter(|(_, report)| report.silent_since.is_none()).map(|(vm, report)| (*vm, report))
    }

    /// The listing, if it is recent and complete and the cluster is not being taken down.
    pub(crate) fn current_listing(&self, now: Moment) -> Option<&Listing> {
        let cloud = self.cloud.as_ref().filter(|_| !self.cloud_failed)?;
        let is_closing = matches!(cloud.intake, Intake::Closing { .. });
        (now.since(cloud.read_at) < OLDEST_LISTING && cloud.complete && !is_closing).then_some(cloud)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Queue {
    /// When the reading began.
    pub read_at: Moment,
    /// On a site's own Slurm, only those of oneburst's.
    pub nodes: Vec<Node>,
    /// The site's own nodes, which no rule touches. They are read only while a waiting job could use both kinds.
    pub site_nodes: Vec<Node>,
    /// Read after the nodes, so a node that shows as drained has no job that is missing here.
    pub jobs: Vec<Job>,
    pub reservations: Vec<Reservation>,
    pub partitions: Vec<Partition>,
    pub licences: Vec<Licence>,
    pub scheduling: Scheduling,
    /// The groups of those users whose waiting jobs name a partition with `AllowGroups`, as far as they are known.
    pub groups: BTreeMap<u32, Vec<String>>,
    /// The limits of the waiting jobs' associations and QOS, and how much of each is in use. Read after the jobs.
    pub accounting_limits: AccountingLimits,
}

/// What the agent knows of a slurmctld that it runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slurmctld {
    /// When the agent last found it ended, and started it.
    pub recovered_at: Option<Moment>,
    /// When it last loaded its state, at the latest. A reconfigure loads it too.
    pub loaded_at: Moment,
    /// The `BatchStartTimeout` that slurmctld runs with.
    pub batch_start_timeout: Duration,
}

impl Slurmctld {
    /// Whether it could still overlook that a node lacks a job. It notices none until `BatchStartTimeout` and ten seconds
    /// have passed since it loaded its state, so a roll call lasts that long.
    pub(crate) fn may_miss_jobs(self, now: Moment) -> bool {
        const MARGIN: Duration = Duration::from_secs(12);
        const LONGEST: Duration = Duration::from_secs(120);
        now.since(self.loaded_at) <= (self.batch_start_timeout + MARGIN).min(LONGEST)
    }
}

/// A key names a cloud only where the pool's VMs can differ from one cloud to the next.
pub type Shapes = BTreeMap<Subpool, LearnedShape>;

/// What the administrator has told one pool to do.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Orders {
    pub paused: bool,
    pub refresh: Option<Refresh>,
    /// Its failures are to be forgotten, since their cause has been mended.
    pub retry: bool,
    /// oneburst is being detached, so every VM goes when its jobs end.
    pub retiring: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refresh {
    /// VMs up to this id are outdated.
    pub up_to: VmId,
    /// How many VMs the pool had. A pool that is scaled by hand is brought back to that.
    pub size: u32,
    /// All outdated nodes are drained together, so that no job gets both old and new ones. Login nodes go even while
    /// people use them.
    #[serde(default)]
    pub at_once: bool,
}
