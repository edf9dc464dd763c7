//! The states of services, and the numbers that stand for them on the wire.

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
