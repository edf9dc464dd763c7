//! The message from a worker to the controller.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use oneburst_slurm::{JobId, NodeName, Shape};
use serde::{Deserialize, Serialize};

use crate::WorkerState;

/// All that a worker has to say of itself. Each report replaces the last.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// The latest assignment of this connection whose hosts and firewall the VM has applied, or 0 before the first.
    /// Other VMs' joins wait for it, so it does not wait for users, mounts or software.
    pub generation: u64,
    pub state: WorkerState,
    /// The name that the VM has had since it booted, or else the one that its context asks for.
    pub name: Option<NodeName>,
    /// All of the VM's addresses, which the other VMs' firewalls are to let in.
    pub addresses: BTreeSet<IpAddr>,
    pub hardware: Option<Shape>,
    /// Why the agent cannot do its work.
    pub problem: Option<String>,
    /// False while a GPU has failed, or the hosts or the firewall cannot be applied. The node is then not opened.
    pub is_healthy: bool,
    pub jobs_with_steps: BTreeSet<JobId>,
    /// Those of them whose batch script does not run there.
    pub jobs_without_script: BTreeSet<JobId>,
    /// Whether slurmd is running a prolog or an epilog.
    pub runs_job_script: bool,
    /// Whether someone is logged in, or has left a program running. An outdated login node is kept meanwhile.
    pub is_in_use: bool,
    /// Differs from one boot to the next. The `srun` and `salloc` of a login node's earlier boot have ended.
    pub boot_id: Option<u64>,
    /// Whether the latest probe has reached each worker that the assignment names.
    pub probes: BTreeMap<Ipv4Addr, bool>,
}
