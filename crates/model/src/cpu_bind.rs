//! How a pool's nodes bind tasks to CPUs.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// What a node binds each task to, unless the job says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
pub enum CpuBind {
    None,
    Socket,
    Ldom,
    Core,
    Thread,
}

impl CpuBind {
    /// The word that Slurm takes.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Socket => "socket",
            Self::Ldom => "ldom",
            Self::Core => "core",
            Self::Thread => "thread",
        }
    }
}

impl FromStr for CpuBind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let all = [Self::None, Self::Socket, Self::Ldom, Self::Core, Self::Thread];
        let text = text.trim();
        let word = text.to_ascii_lowercase();
        all.into_iter()
            .find(|binding| binding.as_str() == word.strip_suffix('s').unwrap_or(&word))
            .ok_or_else(|| format!("{text:?} is not one of {}", all.map(Self::as_str).join(", ")))
    }
}

impl TryFrom<String> for CpuBind {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
