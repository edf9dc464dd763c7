//! Everything that the planner knows of the world.

use std::collections::BTreeMap;
use std::sync::Arc;

use oneburst_cluster::PoolName;
use oneburst_onegate::{ServiceId, ServiceState, VmId, VmState};
use oneburst_slurm::{Job, Licence, Node, Partition, Reservation, Shape};
use serde::{Deserialize, Serialize};

use crate::time::Time;

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// The last listing that OneGate gave, however old.
    pub cloud: Option<Arc<Cloud>>,
    /// Whether the latest attempt to read it failed.
    pub cloud_failed: bool,
    /// `None` unless Slurm has just been read, and wholly.
    pub queue: Option<Queue>,
    /// As in the configuration that slurmctld runs with.
    pub shapes: Shapes,
    pub orders: BTreeMap<PoolName, Orders>,
    /// What became of the latest scale that this process sent.
    pub answer: Option<Answer>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cloud {
    /// When the request was sent. What it says held at some moment after that.
    pub read_at: Time,
    pub service: ServiceId,
    pub state: ServiceState,
    /// False if an entry could not be read, so that a VM may exist without being listed.
    pub complete: bool,
    pub roles: BTreeMap<PoolName, Role>,
    /// Why each of the other roles cannot be a pool.
    pub unfit_roles: Vec<String>,
    pub details: BTreeMap<VmId, Detail>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Role {
    pub state: ServiceState,
    pub cardinality: u32,
    pub vms: Vec<VmId>,
}

/// One VM's own record.
#[derive(Clone, Debug, PartialEq)]
pub struct Detail {
    pub read_at: Time,
    pub state: VmState,
    pub ready: bool,
    /// For a VM that OpenNebula has lost sight of: whether its slurmd still takes connections.
    pub guest_answers: bool,
    /// The scheduler's message, or the worker's own account of its trouble.
    pub note: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Queue {
    /// When the reading began.
    pub read_at: Time,
    pub nodes: Vec<Node>,
    /// Read after the nodes, so a node that shows as drained has no job that is missing here.
    pub jobs: Vec<Job>,
    pub reservations: Vec<Reservation>,
    pub partitions: Vec<Partition>,
    pub licences: Vec<Licence>,
}

pub type Shapes = BTreeMap<PoolName, Learned>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Learned {
    pub shape: Shape,
    pub from: VmId,
}

/// What the administrator has told one pool to do.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Orders {
    pub paused: bool,
    pub refresh: Option<Refresh>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refresh {
    /// VMs up to this id are outdated.
    pub up_to: VmId,
    /// How many VMs the pool had. One that is scaled by hand is brought back to that.
    pub size: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub at: Time,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Awaited,
    Accepted,
    /// The service had changed since the plan was made, or could not be read.
    NotSent,
    Refused(String),
    Unknown,
}
