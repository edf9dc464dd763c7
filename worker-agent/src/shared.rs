//! What the agent's tasks tell each other: the controller's orders, and this VM's status.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use oneburst_appliance::guest::record::UsersAndMounts;
use oneburst_model::{CONTROLLER_HOST, CloudName, NodeTag};
use oneburst_protocol::{Role, Settings, WorkerState};
use oneburst_slurm::{CONTROLLER_PORT, NodeName, Shape, WORKER_PORT};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::clock::ControllerClock;
use crate::jobs::LocalJobs;

/// The tasks all run on one thread, and each borrows this.
#[derive(Default)]
pub struct Shared {
    /// Written by the connection.
    pub orders: watch::Sender<Orders>,
    /// Each task writes its own fields, and the connection reports them.
    pub status: watch::Sender<Status>,
    /// As the context names it.
    pub scratch_disk: Option<String>,
    /// As of the latest assignment.
    pub controller_clock: Cell<Option<ControllerClock>>,
}

impl Shared {
    /// Wakes the other tasks only if `change` makes a difference.
    pub fn update_orders(&self, change: impl FnOnce(&mut Orders)) {
        update(&self.orders, change);
    }

    /// Wakes the other tasks only if `change` makes a difference.
    pub fn update_status(&self, change: impl FnOnce(&mut Status)) {
        update(&self.status, change);
    }

    pub fn assigned(&self) -> Option<Arc<Assigned>> {
        self.orders.borrow().assigned.clone()
    }
}

fn update<T: Clone + PartialEq>(sender: &watch::Sender<T>, change: impl FnOnce(&mut T)) {
    sender.send_if_modified(|value| {
        let before = value.clone();
        change(value);
        *value != before
    });
}

/// What the controller last asked of this VM. It stays in force while the controller cannot be reached.
#[derive(Clone, Default, PartialEq)]
pub struct Orders {
    pub is_connected: bool,
    /// `None` until the first assignment.
    pub role: Option<Role>,
    /// `None` until the first assignment, and while parked, so that a suspended VM's memory holds no secret.
    pub assigned: Option<Arc<Assigned>>,
    /// Set until slurmd has been started, or restarted, as the controller ordered.
    pub must_register: bool,
    /// Whether Slurm has this VM's node.
    pub is_registered: bool,
    /// Whether the controller exports its `/home` to this VM.
    pub may_mount_home: bool,
    /// The silent workers that this VM is to probe.
    pub probe: BTreeSet<Ipv4Addr>,
}

/// This VM's place in the cluster: the parts of the assignments so far that seldom change.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Assigned {
    pub role: Role,
    pub tag: NodeTag,
    pub cloud: Option<CloudName>,
    pub name: NodeName,
    pub route: Route,
    pub settings: Settings,
    pub services: UsersAndMounts,
}

/// The addresses at the two ends of the connection to the controller.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub own_address: Ipv4Addr,
    pub controller: Ipv4Addr,
}

impl Assigned {
    pub fn slurmctld_host(&self) -> &str {
        self.settings.site_slurm.as_ref().map_or(CONTROLLER_HOST, |site| &site.head)
    }

    pub fn slurmctld_address(&self) -> SocketAddrV4 {
        let port = self.settings.site_slurm.as_ref().map_or(CONTROLLER_PORT, |site| site.slurmctld_port);
        SocketAddrV4::new(self.route.controller, port)
    }

    pub fn slurmd_port(&self) -> u16 {
        self.settings.site_slurm.as_ref().map_or(WORKER_PORT, |site| site.slurmd_port)
    }
}

/// How far this VM has got, and what is wrong with it.
#[derive(Clone, Default, PartialEq)]
pub struct Status {
    pub state: WorkerState,
    /// Whether this VM is a node that Slurm has, or a login node that people can work on.
    pub is_ready: bool,
    /// The name that it has joined under, or else the one that its context asks for.
    pub name: Option<NodeName>,
    pub hardware: Option<Shape>,
    pub addresses: BTreeSet<IpAddr>,
    pub boot_id: Option<u64>,
    pub jobs: LocalJobs,
    pub has_gpu_fault: bool,
    /// Whether the latest probe has reached each of those workers.
    pub probes: BTreeMap<Ipv4Addr, bool>,
    /// What keeps the agent from its next state, unless that is an ordinary wait.
    pub obstacle: Option<String>,
    /// Why the controller cannot be reached, unless that is an ordinary wait.
    pub connection_error: Option<String>,
    /// How many assignments, over all connections, have had their hosts and firewall applied.
    pub applied_assignments: u64,
    pub network: Progress,
    pub users_and_mounts: Progress,
}

impl Status {
    pub fn problem(&self) -> Option<String> {
        let network_error = match &self.network {
            Progress::Failed(error) => {
                Some(format!("this VM takes no jobs until it has its hosts and firewall: {error}"))
            }
            Progress::Pending | Progress::Done => None,
        };
        self.obstacle.clone().or(network_error)
    }
}

/// The outcome of a task's latest attempt.
#[derive(Clone, Default, PartialEq)]
pub enum Progress {
    #[default]
    Pending,
    Failed(String),
    Done,
}

impl<E: ToString> From<Result<(), E>> for Progress {
    fn from(outcome: Result<(), E>) -> Self {
        outcome.map_or_else(|error| Self::Failed(error.to_string()), |()| Self::Done)
    }
}
