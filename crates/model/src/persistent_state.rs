//! What the workstation's commands and a controller tell each other about a cluster that outlives its VMs.

use serde::{Deserialize, Serialize};

/// The controller's context has this if the VM has the two disks of `[state]`.
pub const DISKS_VARIABLE: &str = "STATE_DISKS";
/// The controller's context has this if the disks have held data, and so must not be blank.
pub const IN_USE_VARIABLE: &str = "STATE_DISKS_IN_USE";
/// The disks' names in the VM. The boot disk is `vda`.
pub const STATE_TARGET: &str = "vdb";
pub const HOME_TARGET: &str = "vdc";
/// The same two disks, as the mirror gives them to a controller that can have a standby.
pub const STATE_MIRROR: &str = "drbd0";
pub const HOME_MIRROR: &str = "drbd1";
/// Where the state disk is mounted.
pub const STATE_MOUNT: &str = "/srv/oneburst";

/// In a login node's context: the seed of its SSH host key, in hexadecimal.
pub const HOST_KEY_VARIABLE: &str = "LOGIN_HOST_KEY";

/// In the controller's context while `oneburst stop` waits for the jobs.
pub const STOP_VARIABLE: &str = "ONED_STOP";
/// The attribute of the controller's VM that holds its [`Answer`], encoded.
pub const ANSWER: &str = "ONEBURST_ANSWER";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    /// The controller cannot work with its disks, and will not unless a person does something.
    Refused(String),
    /// The new image has taken the state up, and Slurm waits for the upgrade to be committed.
    TrialPassed,
    TrialFailed(String),
    /// `order` is the value of [`STOP_VARIABLE`].
    Stopping {
        order: String,
        running_jobs: usize,
        workers: u32,
    },
    Working,
}

/// The last upgrade that the controller's VM knows of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Upgrade {
    pub id: String,
    pub is_committed: bool,
}
