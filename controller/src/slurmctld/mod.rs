//! The controller's dealings with Slurm.
//!
//! Reading the queue and changing nodes, jobs and reservations works on any Slurm. Beside that, the agent writes the
//! configuration of a [`managed`] slurmctld and keeps it running, or adds one file to that of an [`attached`] one.

pub mod attached;
mod changes;
mod groups;
mod job_isolation;
pub mod managed;
pub mod probation;
mod queue;
mod reconfigure;
mod site_queue;
mod stranded;

use std::collections::BTreeSet;

use oneburst_model::{PoolName, Subpool};
use oneburst_planner::{self as planner, LearnedShape, Shapes};

use attached::AttachedSlurmctld;
pub use changes::{Change, apply_changes};
use managed::ManagedSlurmctld;
pub use queue::QueueObserver;
pub use stranded::free_stranded;

pub enum Slurmctld {
    Managed(Box<ManagedSlurmctld>),
    Attached(Box<AttachedSlurmctld>),
}

impl Slurmctld {
    pub fn attached(&self) -> Option<&AttachedSlurmctld> {
        if let Self::Attached(it) = self { Some(it) } else { None }
    }

    pub fn is_running(&self) -> bool {
        match self {
            Self::Managed(it) => it.is_running(),
            Self::Attached(it) => it.is_running(),
        }
    }

    pub fn status(&self) -> planner::Slurmctld {
        match self {
            Self::Managed(it) => it.status(),
            Self::Attached(it) => it.status(),
        }
    }

    /// `None` until a plan has first chosen them.
    pub fn pools(&self) -> Option<&BTreeSet<PoolName>> {
        match self {
            Self::Managed(it) => it.pools(),
            Self::Attached(it) => Some(it.pools()),
        }
    }

    /// The shapes that the planner may count as learned.
    pub fn shapes(&self) -> Shapes {
        match self {
            Self::Managed(it) => it.shapes_in_force().clone(),
            Self::Attached(it) => it.shapes(),
        }
    }

    /// The pools reach Slurm with the next configuration that is written.
    pub fn set_pools(&mut self, pools: BTreeSet<PoolName>) {
        match self {
            Self::Managed(it) => it.set_pools(pools),
            Self::Attached(it) => it.set_pools(pools),
        }
    }

    /// The shape reaches Slurm with the next configuration that is written.
    pub fn learn(&mut self, subpool: Subpool, learned: &LearnedShape) {
        match self {
            Self::Managed(it) => it.learn(subpool, learned),
            Self::Attached(it) => it.learn(subpool, learned),
        }
    }

    /// Says why something other than a new configuration may not reconfigure Slurm now.
    pub async fn check_reconfigure(&mut self) -> anyhow::Result<()> {
        match self {
            Self::Managed(_) => Ok(()),
            Self::Attached(it) => it.check_reconfigure().await,
        }
    }

    /// To be called after such a reconfigure.
    pub fn note_reconfigure(&mut self) {
        match self {
            Self::Managed(it) => it.note_reconfigure(),
            Self::Attached(it) => it.look_soon(),
        }
    }
}
