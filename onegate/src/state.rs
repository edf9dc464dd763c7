//! The states of services and VMs, and the numbers that stand for them on the wire.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The state of a OneFlow service, or of one of its roles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum ServiceState {
    Pending,
    Deploying,
    /// The only state in which OneFlow accepts a scale.
    Running,
    Undeploying,
    Warning,
    Done,
    FailedUndeploying,
    FailedDeploying,
    Scaling,
    FailedScaling,
    Cooldown,
    Hold,
    /// A state that has no name here, or -1 where the reply gave none.
    Other(i64),
}

impl ServiceState {
    const NAMED: [(Self, i64, &str); 12] = [
        (Self::Pending, 0, "PENDING"),
        (Self::Deploying, 1, "DEPLOYING"),
        (Self::Running, 2, "RUNNING"),
        (Self::Undeploying, 3, "UNDEPLOYING"),
        (Self::Warning, 4, "WARNING"),
        (Self::Done, 5, "DONE"),
        (Self::FailedUndeploying, 6, "FAILED_UNDEPLOYING"),
        (Self::FailedDeploying, 7, "FAILED_DEPLOYING"),
        (Self::Scaling, 8, "SCALING"),
        (Self::FailedScaling, 9, "FAILED_SCALING"),
        (Self::Cooldown, 10, "COOLDOWN"),
        (Self::Hold, 15, "HOLD"),
    ];

    pub fn from_code(code: i64) -> Self {
        Self::NAMED.iter().find(|row| row.1 == code).map_or(Self::Other(code), |row| row.0)
    }

    pub fn code(self) -> i64 {
        match self {
            Self::Other(code) => code,
            named => Self::NAMED.iter().find(|row| row.0 == named).map_or(-1, |row| row.1),
        }
    }
}

impl fmt::Display for ServiceState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Self::NAMED.iter().find(|row| row.0 == *self) {
            Some(row) => f.pad(row.2),
            None => f.pad(&format!("state {}", self.code())),
        }
    }
}

/// OpenNebula's eighty-odd VM states, grouped by what they mean for work on the VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum VmState {
    /// Not placed on a host yet.
    Pending,
    /// Its disks are being copied, or the hypervisor is starting it.
    Booting,
    /// Live, also while it migrates, is snapshotted or has a device plugged in.
    Running,
    /// On its way to being powered off, parked or done.
    ShuttingDown,
    BootFailure,
    /// Its host does not answer. The guest may still be running.
    Lost,
    PoweredOff,
    /// Stopped, suspended or undeployed.
    Parked,
    Done,
    Other,
}

impl VmState {
    /// Groups a VM's `STATE` and `LCM_STATE`.
    pub fn from_codes(state: i64, lcm_state: i64) -> Self {
        match (state, lcm_state) {
            (0..=2 | 10, _) => Self::Pending,
            (4 | 5 | 9, _) => Self::Parked,
            (6, _) => Self::Done,
            (8, _) => Self::PoweredOff,
            (11, _) => Self::BootFailure,
            (3, 1 | 2 | 9 | 19..=22 | 31 | 32 | 60) => Self::Booting,
            // A cold migration (7, 8, 35) pauses the guest, which then carries on with its jobs.
            (3, 3 | 4 | 7 | 8 | 17 | 24..=26 | 35 | 57 | 59 | 62 | 66 | 69) => Self::Running,
            (3, 5 | 6 | 10..=12 | 15 | 18 | 23 | 29 | 30 | 40..=42) => Self::ShuttingDown,
            (3, 36..=39 | 44 | 46..=50 | 61) => Self::BootFailure,
            (3, 16) => Self::Lost,
            // Work on the disks or NICs of a VM that is off, or parked, counts as ACTIVE too.
            (3, 27 | 33 | 34 | 43 | 51..=53 | 63 | 65 | 70 | 71) => Self::PoweredOff,
            (3, 28 | 45 | 54..=56 | 64 | 67 | 68) => Self::Parked,
            _ => Self::Other,
        }
    }
}

impl fmt::Display for VmState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pending => "pending",
            Self::Booting => "booting",
            Self::Running => "running",
            Self::ShuttingDown => "shutting down",
            Self::BootFailure => "failed to boot",
            Self::Lost => "lost",
            Self::PoweredOff => "powered off",
            Self::Parked => "parked",
            Self::Done => "terminated",
            Self::Other => "in an unknown state",
        })
    }
}
