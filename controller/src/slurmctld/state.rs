//! What the agent's loop knows of slurmctld, whichever kind it is.

use std::collections::BTreeSet;
use std::path::PathBuf;

use oneburst_model::{PoolName, Problem};
use oneburst_planner::{self as planner, Shapes};
use oneburst_slurm::Slurm;

use super::{Identity, Offer};
use crate::config::slurm_files::SlurmFiles;

/// A plain value, so that the loop can read it while the [`Slurmctld`](super::Slurmctld) is busy.
#[derive(Clone)]
pub struct SlurmctldState {
    /// The way to reach it.
    pub slurm: Slurm,
    pub is_running: bool,
    /// Whether it has each pool's partition and placeholders, as far as the planner cannot see that.
    pub is_ready: bool,
    pub status: planner::Slurmctld,
    /// The pools for the next configuration. `None` until a plan has first chosen them.
    pub pools: Option<BTreeSet<PoolName>>,
    /// The shapes that the planner may count as learned.
    pub shapes: Shapes,
    pub cluster_name: String,
    /// Slurm's `PrivateData`. It hides everything for as long as the real value is not known.
    pub private_data: String,

    /// `None` until workers can be told how to join.
    pub identity: Option<Identity>,
    /// The files that slurmctld itself serves to workers, as they are in force. `None` where they get an `offer`.
    pub served_files: Option<SlurmFiles>,
    /// The configuration that the controller gives workers, where slurmctld serves them none.
    pub offer: Option<Offer>,

    /// Whether its files can be checked, written and put in force yet.
    pub can_configure: bool,
    /// Whether it must wait for the controller's directory and database, and takes settings from them.
    pub needs_services: bool,
    /// Whether it is known which hosts are Slurm's. Until then, a firewall would shut some out.
    pub knows_its_hosts: bool,
    /// Why no VM is to be asked for, as a clause with what to do about it.
    pub hold: Option<String>,
    /// What else is wrong.
    pub problems: Vec<Problem>,

    /// Its `StateSaveLocation`, if that is known.
    pub(super) state_dir: Option<PathBuf>,
}
