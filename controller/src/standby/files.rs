//! The files by which the agent and the keeper talk. None is on a data disk, which may be frozen.

use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use oneburst_appliance::files::{self, PRIVATE, PRIVATE_DIR};
use oneburst_appliance::guest::system;
use oneburst_appliance::store::Store;
use oneburst_model::VmId;
use oneburst_opennebula::direct::CloudAccess;
use serde::{Deserialize, Serialize};

use super::{Link, Peer};

/// On the VM's own disk.
const FOLDER: &str = "/var/lib/oneburst-mirror";
const STATUS: &str = "mirror.json";

pub(super) fn in_folder(name: &str) -> PathBuf {
    Path::new(FOLDER).join(name)
}

pub(super) fn make_folder() -> oneburst_appliance::Result<()> {
    files::make_dir(FOLDER, PRIVATE_DIR)
}

/// The kernel's monotonic clock, which unlike an `Instant` means the same to both processes.
pub(super) fn uptime() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::MAX, Duration::from)
}

/// From the primary's agent. It holds a token, so it has no `Debug`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Orders {
    /// How to reach the witness. It outlasts a reboot, after which the agent's own tokens cannot be read yet.
    pub access: CloudAccess,
    pub token: String,
    pub standby: Option<(VmId, Peer)>,
}

impl Orders {
    pub fn store() -> Store<Self> {
        Store::new(in_folder("orders.json"), 1, PRIVATE)
    }
}

/// From the keeper.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeeperStatus {
    pub is_primary: bool,
    /// What a VM that is not the primary does instead, as a sentence for `status`.
    pub waiting: String,
    /// The standby that the primary has connected to.
    pub peer: Option<VmId>,
    /// The latest standby that it has given up. It takes none up to this id again.
    pub given_up: Option<VmId>,
    pub link: Link,
    pub percent: u8,
    /// When the lease ends, by [`uptime`]. `None` while it needs none.
    pub(super) lease_ends: Option<Duration>,
    /// Why its latest step has failed.
    pub trouble: Option<String>,
}

impl KeeperStatus {
    /// `None` unless the keeper has run in this boot, and so the disks are under DRBD.
    pub fn load() -> Option<Self> {
        system::load(system::in_run(STATUS))
    }

    pub(super) fn save(&self) -> oneburst_appliance::guest::Result<()> {
        system::save(system::in_run(STATUS), self)
    }

    pub fn needs_a_lease(&self) -> bool {
        self.lease_ends.is_some()
    }

    /// Whether no other VM can be the primary now.
    pub fn may_act(&self) -> bool {
        self.is_primary && self.lease_ends.is_none_or(|end| uptime() < end)
    }
}
