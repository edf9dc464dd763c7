//! The reasons that oneburst gives for taking a node out of service.
//!
//! They live in Slurm, so an agent that has lost all its own state still knows how far it had got.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mark {
    /// The node has registered, and its worker has not opened it for jobs yet.
    Joining,
    /// The node has joined a pool that has a booking, and the controller is to open it.
    Booking,
    /// The node is about to be removed. It is resumed if a job needs it after all.
    Idle,
    /// slurmctld has just started, and may not know what runs on the node.
    RollCall,
    /// The node has steps of a job that slurmctld has forgotten.
    Clearing,
    /// The node's VM is to be replaced when its jobs end.
    Outdated,
    /// The node's VM is to be powered off and on.
    Restarting,
    /// The node's VM may already be shutting down, so the node is never resumed.
    Terminating,
    /// The node's VM seems to be gone.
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

    pub fn from_reason(reason: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|mark| mark.reason() == reason)
    }
}
