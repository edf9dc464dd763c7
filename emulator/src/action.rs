//! What can be done to a VM.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum VmAction {
    Terminate,
    TerminateHard,
    Poweroff,
    PoweroffHard,
    Reboot,
    RebootHard,
    Undeploy,
    UndeployHard,
    Suspend,
    Stop,
    Resume,
    /// `onevm recover --retry`, which OneGate lacks.
    Retry,
}

impl fmt::Display for VmAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Terminate => "terminate",
            Self::TerminateHard => "terminate-hard",
            Self::Poweroff => "poweroff",
            Self::PoweroffHard => "poweroff-hard",
            Self::Reboot => "reboot",
            Self::RebootHard => "reboot-hard",
            Self::Undeploy => "undeploy",
            Self::UndeployHard => "undeploy-hard",
            Self::Suspend => "suspend",
            Self::Stop => "stop",
            Self::Resume => "resume",
            Self::Retry => "retry",
        })
    }
}
