//! The inside of a VM, and what the lab tells its first process.

pub mod hardware;
pub mod init;
pub mod isolation;
pub mod mounts;
mod namespace_order;
mod provision;
pub mod site_host;
mod watchdog;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cut::Cut;
use hardware::Hardware;
use site_host::SiteHost;

pub const RESEARCHER: &str = "researcher";
pub const RESEARCHER_ID: u32 = 1000;
pub const CONTEXT_DIR: &str = "/var/lib/one-context";
/// The key that `oneburst-lab ssh` logs in with. Only root on the controller can read it.
pub const LAB_KEY: &str = "/etc/ssh/lab_key";
/// Where `guest/drbd.c` finds the lab.
const DRBD_SOCKET: &str = "var/lib/oneburst-lab-drbd";
/// The SSH host key of every worker. It is made with the root, so that a worker's boot does not wait for one.
pub const WORKER_HOST_KEY: &str = "/etc/ssh/lab_worker_key";

pub type Environment = BTreeMap<String, String>;

/// Everything that one boot needs. It holds the token, so it travels over a socket and has no `Debug`.
#[derive(Serialize, Deserialize)]
pub struct Guest {
    pub disk: Disk,
    /// The read-only layers under the disk, topmost first.
    pub layers: Vec<PathBuf>,
    pub home: PathBuf,
    /// Stands for the first disk of `[state]`, since a VM has no block devices. The second is `home`.
    pub state: Option<PathBuf>,
    pub hardware: Hardware,
    pub context: String,
    pub token: Option<String>,
    pub workload: Workload,
    /// Stands for the time that an operating system takes to boot.
    pub delay: Duration,
    pub environment: Environment,
    pub conditions: Conditions,
}

/// What a VM boots to run.
#[derive(Serialize, Deserialize)]
pub enum Workload {
    Controller,
    Worker,
    /// The worker agent, and sshd.
    Login,
    Script(String),
    SiteHost(SiteHost),
}

/// The faults that act inside a VM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conditions {
    pub agent_held: bool,
    pub port_closed: bool,
    pub network_cut: bool,
    pub cut: Option<Cut>,
    pub driver_broken: bool,
    pub gpu_lost: bool,
    pub gpu_ecc: bool,
}

/// What a running VM can be told.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Apply(Conditions),
    /// The text of another `context.sh`.
    ChangeContext(String),
    /// Stops every other process of the VM, or lets them go on.
    SetHalted(bool),
    ShutDown,
}

/// The folder that outlives a VM's boots.
#[derive(Clone, Serialize, Deserialize)]
pub struct Disk(pub PathBuf);

impl Disk {
    /// All that the VM itself writes to.
    pub fn volume(&self) -> PathBuf {
        self.0.join("volume")
    }

    /// The overlay's own folders, which go when the VM does.
    pub fn overlay(&self) -> PathBuf {
        self.volume().join("overlay")
    }

    /// Only a controller has one.
    pub fn drbd_socket(&self) -> PathBuf {
        self.0.join("drbd")
    }

    pub fn agent_log(&self) -> PathBuf {
        self.0.join("agent.log")
    }

    /// The VM's `/var/log/oneburst`. It is apart from the overlay so that a dead VM's logs can still be read.
    pub fn daemon_logs(&self) -> PathBuf {
        self.volume().join("daemons")
    }
}
