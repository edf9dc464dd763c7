//! What a worker agent says of itself.

use serde::{Deserialize, Serialize};

/// How far a VM's worker agent has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WorkerState {
    /// It has started no slurmd since it booted or woke. It is setting the VM up, or waits for the order to register.
    #[default]
    Preparing,
    /// It has set the VM up and started slurmd, which registers drained.
    Running,
    /// It is a login node that people can use.
    ServingLogins,
    /// It has stopped slurmd and given up the key, so that its VM can be parked.
    StandingBy,
    /// Its VM is shutting down.
    Leaving,
}
