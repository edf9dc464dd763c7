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
    /// `onevm recover --retry`: the boot, prolog or epilog that has failed begins again.
    Retry,
}

impl VmAction {
    /// Its number in a VM's history, for those that stop the guest.
    pub(crate) fn number_in_history(self) -> Option<u8> {
        Some(match self {
            Self::Undeploy => 5,
            Self::UndeployHard => 6,
            Self::Stop => 9,
            Self::Suspend => 10,
            Self::Poweroff => 19,
            Self::PoweroffHard => 20,
            Self::Terminate => 27,
            Self::TerminateHard => 28,
            Self::Reboot | Self::RebootHard | Self::Resume | Self::Retry => return None,
        })
    }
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
