//! What a VM is doing.

use std::fmt;

use serde::{Deserialize, Serialize};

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

    /// Whether the codes are those of a live VM that is being migrated, snapshotted, copied or given a device. Its guest
    /// may stand still for minutes meanwhile.
    pub fn is_in_an_operation(state: i64, lcm_state: i64) -> bool {
        Self::from_codes(state, lcm_state) == Self::Running && lcm_state != 3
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_live_migration_is_an_operation_and_plain_running_or_a_lost_host_is_not() {
        let [running, migrating, lost] = [3, 4, 16].map(|lcm_state| VmState::is_in_an_operation(3, lcm_state));
        assert_eq!((running, migrating, lost), (false, true, false));
    }
}
