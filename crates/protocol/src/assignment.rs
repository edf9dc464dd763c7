//! The message from the controller to a worker. It holds the Munge key and the bind password, so it has no `Debug`.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use oneburst_appliance::firewall::Rules;
use oneburst_appliance::guest::record::UsersAndMounts;
use oneburst_model::record::{PoolRecord, SlurmRelease, SlurmdPaths};
use oneburst_model::site_slurm::SiteSlurm;
use oneburst_model::standby::Controllers;
use oneburst_model::{CloudName, NodeTag, Time};
use oneburst_slurm::NodeName;
use serde::{Deserialize, Serialize};

use crate::Changes;

/// A VM's part in the cluster.
///
/// The large parts travel as differences from the last assignment of the same connection: `None` and empty [`Changes`]
/// mean "as before". Each connection starts from nothing.
#[derive(Clone, Serialize, Deserialize)]
pub struct Assignment {
    /// Counts from 1 on each connection.
    pub generation: u64,
    /// The controller's clock as it sent this. A VM's own stands still while it is suspended.
    pub time: Time,
    pub tag: NodeTag,
    pub cloud: Option<CloudName>,
    pub role: Role,
    /// The VM's host name, and its node's.
    pub name: NodeName,
    /// An order that is given once: start slurmd when the VM is prepared, or start it again if it runs.
    pub register: bool,
    /// Whether Slurm was last seen to have the node that this VM has registered.
    pub is_registered: bool,
    /// Whether the controller's `/home` is exported to this VM.
    pub may_mount_home: bool,
    /// In every assignment. `None` for a cluster with no firewall.
    pub firewall: Option<Rules>,
    /// In every assignment: the silent workers that this VM is to probe, as a witness for the controller.
    pub probe: BTreeSet<Ipv4Addr>,
    /// In every assignment of a controller that can have a standby.
    pub controllers: Option<Controllers>,
    /// Never sent to a parked VM, and sent again when it is woken.
    pub settings: Option<Settings>,
    /// Users, mounts and InfiniBand. They are withheld from a parked VM as `settings` are.
    pub services: Option<UsersAndMounts>,
    /// The names of all the cluster's VMs.
    pub hosts: Changes<NodeName, Ipv4Addr>,
    /// The addresses that the firewall lets in.
    pub members: Changes<IpAddr, ()>,
    /// For a login node: the controller's files that Slurm's commands, `status`, `why` and the greeting read.
    pub files: Changes<PathBuf, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Compute,
    Login,
    /// The VM is to stop slurmd and give up the key, since it is about to be suspended or powered off.
    Parked,
    /// The VM was taken for lost, and its jobs have been requeued. It is to reset itself, so that they do not run twice.
    Fenced,
}

/// What a VM needs in order to use the cluster's Slurm.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// In standard base64.
    pub munge_key: String,
    /// The controller's release. slurmctld refuses a newer worker in the same words as one whose clock is wrong.
    pub slurm_release: SlurmRelease,
    pub slurmd_paths: SlurmdPaths,
    /// Set if the controller is attached to a site's own Slurm.
    pub site_slurm: Option<SiteSlurm>,
    /// The settings of the VM's own pool.
    pub pool: PoolRecord,
    /// The clouds of all the pools.
    pub clouds: BTreeSet<CloudName>,
}
