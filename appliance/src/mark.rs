//! The reasons that oneburst gives for taking a node out of service.
//!
//! They live in Slurm, so an agent that has lost all its own state still knows how far it had got.

use oneburst_slurm::Node;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mark {
    /// The worker has not released it yet.
    Joining,
    /// It has joined a pool that has a booking, and the controller is to release it.
    Booking,
    /// About to be let go. It is given back if a job needs it after all.
    Idle,
    /// slurmctld has just started, and may not know what runs there.
    RollCall,
    /// It has steps of a job that slurmctld has forgotten.
    Clearing,
    /// To be replaced when its jobs end.
    Outdated,
    /// Its VM is to be powered off and on.
    Restarting,
    /// Its VM may already be shutting down, so it is never given back.
    Terminating,
    /// Its VM seems to be gone.
    Missing,
    /// The worker itself is shutting down, or has just rebooted.
    Left,
}

impl Mark {
    const ALL: [Self; 10] = [
        Self::Joining,
        Self::Booking,
        Self::Idle,
        Self::RollCall,
        Self::Clearing,
        Self::Outdated,
        Self::Restarting,
        Self::Terminating,
        Self::Missing,
        Self::Left,
    ];

    pub fn reason(self) -> &'static str {
        match self {
            Self::Joining => "oneburst: joining",
            Self::Booking => "oneburst: joining a booked pool",
            Self::Idle => "oneburst: idle",
            Self::RollCall => "oneburst: slurmctld has just started",
            Self::Clearing => "oneburst: a forgotten job is ending",
            Self::Outdated => "oneburst: to be replaced",
            Self::Restarting => "oneburst: restarting",
            Self::Terminating => "oneburst: terminating",
            Self::Missing => "oneburst: VM is gone",
            Self::Left => "oneburst: VM shut down",
        }
    }

    /// The mark on a node that is down or drained.
    pub fn of(node: &Node) -> Option<Self> {
        Self::ALL.into_iter().find(|mark| (node.state.drain || node.state.down) && node.reason == mark.reason())
    }

    /// Whether a person took the node out of service. Nothing in oneburst undoes that.
    pub fn set_by_administrator(node: &Node) -> bool {
        (node.state.drain || node.state.down) && Self::of(node).is_none() && !node.faulted_by_slurm()
    }
}

/// Text from a worker, a user or another program, made fit for one line of a log or a terminal.
pub fn printable(text: &str) -> String {
    text.trim().chars().map(|c| if c.is_control() { ' ' } else { c }).take(400).collect()
}
