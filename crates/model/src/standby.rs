//! What a cluster's two controllers, its other VMs and the workstation's commands tell each other about the standby.

use std::net::Ipv4Addr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::VmId;

/// The context of a controller whose disks can be mirrored has this. It holds the VM's own id.
pub const OWN_ID_VARIABLE: &str = "STATE_DISKS_MIRRORED_ON";
/// The context of a controller that was made as a standby has this. It tells how to reach that standby's primary.
pub const PRIMARY_VARIABLE: &str = "STATE_DISKS_MIRRORED_FROM";
/// In the primary's context while `oneburst upgrade` waits for a standby with a new image: that standby's deployment.
pub const SUCCESSOR_VARIABLE: &str = "ONED_SUCCESSOR";
/// The attribute of the primary's VM that holds its [`StandbyAnswer`], encoded.
pub const ANSWER: &str = "ONEBURST_STANDBY";

/// The kernel's software watchdog, under the name that the package's udev rule gives it.
pub const WATCHDOG: &str = "/dev/oneburst-watchdog";
/// DRBD gives a peer up after a second of silence and a ping that has had no answer for three. Data that has arrived
/// during an earlier ping can add three more.
pub const LONGEST_DETECTION: Duration = Duration::from_secs(7);
/// A primary that has a standby is reset this long after it has last renewed its lease.
pub const LEASE: Duration = Duration::from_secs(10);

/// Who may serve the cluster. oned keeps the latest, and each next one is won by a test-and-set.
///
/// Every write that has been acknowledged is on the disks of the primary, and on those of the standby if there is one.
/// A standby is made after its primary, so a later primary always has a higher id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Epoch {
    pub number: u64,
    pub primary: VmId,
    /// The one VM besides the primary that may claim the next epoch.
    pub standby: Option<VmId>,
    /// The workstation is about to end the primary, which is to give its standby up and make no other.
    pub is_closed: bool,
}

impl Epoch {
    /// Of a cluster that has never had a standby.
    pub const NONE: Self = Self { number: 0, primary: VmId(0), standby: None, is_closed: false };

    /// A controller that the workstation has made since is not bound by an earlier one's closing.
    pub fn is_closed_for(self, vm: VmId) -> bool {
        self.is_closed && (self.primary == vm || self.standby == Some(vm))
    }

    pub fn next(self, primary: VmId, standby: Option<VmId>) -> Self {
        Self { number: self.number + 1, primary, standby, is_closed: self.is_closed_for(primary) }
    }
}

/// How the standby stands, as `status --json` shows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "kebab-case")]
pub enum Standby {
    /// `step` is a clause that says what is awaited.
    Starting {
        step: String,
    },
    /// It is being given a copy of the disks, and cannot take over yet.
    Filling {
        vm: VmId,
        percent: u8,
    },
    Ready {
        vm: VmId,
    },
    /// None comes until the `cause`, a clause, is mended.
    Missing {
        cause: String,
    },
}

impl Standby {
    pub fn is_ready(&self) -> bool {
        matches!(self, Self::Ready { .. })
    }

    /// As a sentence with neither a capital nor a full stop.
    pub fn describe(&self) -> String {
        match self {
            Self::Starting { step } => format!("the controller has no standby yet: {step}"),
            Self::Filling { vm, percent } => {
                format!("the standby, VM {vm}, has {percent}% of the data, and cannot take over yet")
            }
            Self::Ready { vm } => format!("the standby, VM {vm}, is ready to take over"),
            Self::Missing { cause } => format!("the controller has no standby: {cause}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StandbyAnswer {
    /// The latest change to the primary's context that any standby has been given too.
    pub change: String,
    /// `None` once a cluster that is to have no standby has none.
    pub standby: Option<Standby>,
}

/// What the other VMs are told of a controller whose disks can be mirrored.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Controllers {
    /// The sender. A VM that has heard from a primary with a higher id takes no orders from this one.
    pub primary: VmId,
    /// The standby's address, at which to call if the primary falls silent.
    pub standby: Option<Ipv4Addr>,
}
