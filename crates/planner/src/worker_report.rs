//! What the workers have told the controller.

use core::net::Ipv4Addr;
use std::collections::{BTreeMap, BTreeSet};

use oneburst_model::worker::WorkerState;
use oneburst_model::{Moment, PoolName, VmId};
use oneburst_slurm::{JobId, NodeName, Shape};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reports {
    /// Since when workers have been able to connect.
    pub listening_since: Moment,
    /// The latest report of each VM that has connected since then, but for those that are fenced.
    pub vms: BTreeMap<VmId, WorkerReport>,
    /// The workers whose agents are silent, and that the controller's probes do not reach either.
    pub unreachable: BTreeMap<VmId, Unreachable>,
    /// The VMs that have been fenced, and have not booted since. They are not probed.
    pub fenced: BTreeSet<VmId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unreachable {
    /// When the first of the unanswered probes in a row was sent.
    pub since: Moment,
    /// When the latest of them was given up.
    pub probed_at: Moment,
    pub testimony: Testimony,
}

/// What other VMs have found by probing a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Testimony {
    Awaited,
    /// At least one reaches it.
    Reached,
    /// None does, or there is none to ask.
    NotReached,
}

/// One VM's latest report, with what the controller knows of its connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerReport {
    /// The pool that the VM's credential belongs to.
    pub pool: PoolName,
    /// The node name that the VM has been assigned.
    pub name: Option<NodeName>,
    /// The address that it connects from.
    pub address: Ipv4Addr,
    pub state: WorkerState,
    /// When `state` last changed, the VM connected, or it was told to register.
    pub state_since: Moment,
    /// When its connection closed or its heartbeats stopped. The other fields are then out of date.
    pub silent_since: Option<Moment>,
    /// Whether it has been told to register, so that a node under its name is from this boot.
    pub may_register: bool,
    /// Whether it runs slurmd and is healthy, has the other VMs' names, and they have its name.
    pub may_open: bool,
    pub hardware: Option<Shape>,
    /// Why its agent cannot do its work, as one printable line.
    pub problem: Option<String>,
    pub jobs_with_steps: BTreeSet<JobId>,
    /// Those of them whose batch script does not run there.
    pub jobs_without_script: BTreeSet<JobId>,
    /// Whether its slurmd is running a prolog or an epilog.
    pub runs_job_script: bool,
    /// Whether someone is logged in to it, or has left a program running there.
    pub is_in_use: bool,
    /// Differs from one boot of the VM to the next.
    pub boot_id: Option<u64>,
}
