//! The life of a worker or a login node, from its boot to its shutdown.
//!
//! ```text
//!                             ┌──> Running ────────┐
//! Unassigned ──> Preparing ───┤                    ├──> Leaving
//!     ^                       └──> ServingLogins ──┘
//!     └── StandingBy <── any state, when the controller parks the VM
//! ```
//!
//! No state is left because the controller cannot be reached. An agent that restarts begins in `Running` if slurmd has
//! been started since the boot, and in `Unassigned` otherwise.

use std::fmt;

use oneburst_protocol::WorkerState;

use super::running::Node;
use crate::hardware::Hardware;
use crate::shared::Status;

pub enum State {
    /// The controller has not said yet what this VM is to be.
    Unassigned,
    /// The VM is getting its key, users, mounts and software. A compute node then waits for the order to register, which
    /// the controller holds back while Slurm has an old record under its name.
    Preparing {
        /// Kept between steps, since measuring GPUs can take many seconds.
        hardware: Option<Hardware>,
    },
    /// slurmd has been started. The agent keeps it and munged running, and restarts it when the controller orders that,
    /// or has a new key or address. Jobs run on through all of that. The controller opens and drains the node.
    Running(Node),
    /// People can work on this login node. It has no slurmd.
    ServingLogins,
    /// The VM is parked, or about to be. It has no slurmd and no membership, and joins like a new VM when it is woken.
    StandingBy,
    /// `oneburst-worker leave` has taken the node out of Slurm, as at shutdown. The agent starts nothing any more.
    Leaving,
}

impl State {
    /// Sets the fields of the status that follow from the state.
    pub fn describe(&self, status: &mut Status) {
        status.state = match self {
            Self::Unassigned | Self::Preparing { .. } => WorkerState::Preparing,
            Self::Running(_) => WorkerState::Running,
            Self::ServingLogins => WorkerState::ServingLogins,
            Self::StandingBy => WorkerState::StandingBy,
            Self::Leaving => WorkerState::Leaving,
        };
        match self {
            Self::Running(node) => {
                status.name = Some(node.member.node.clone());
                status.hardware = Some(node.member.shape.clone());
                status.is_ready |= node.is_confirmed();
            }
            Self::ServingLogins => status.is_ready = true,
            _ => {}
        }
    }
}

/// What `systemctl status` shows.
impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unassigned => f.write_str("waiting for the controller"),
            Self::Preparing { .. } => f.write_str("joining"),
            Self::Running(node) => write!(f, "in the cluster as {}", node.member.node),
            Self::ServingLogins => f.write_str("a login node"),
            Self::StandingBy => f.write_str("standing by, to be parked"),
            Self::Leaving => f.write_str("has left the cluster"),
        }
    }
}
