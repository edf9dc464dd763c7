//! Slurm's releases.

use std::fmt;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Slurm};

/// The `24.11` of 24.11.5. Daemons of one release always understand each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(u32, u32);

impl Version {
    pub const OLDEST: Self = Self(24, 11);

    /// From this release on, squeue's `OverSubscribe` no longer says whether a job has its nodes to itself.
    pub(crate) const WITH_EXCLUSIVE_COLUMN: Self = Self(26, 5);

    /// The release `year.month`.
    pub const fn new(year: u32, month: u32) -> Self {
        Self(year, month)
    }

    pub async fn installed(daemon: &'static str) -> Result<Self> {
        Self::ending(&Slurm::local().run(daemon, ["-V"]).await?)
    }

    /// From a line such as `slurm-wlm 24.11.5`.
    fn ending(line: &str) -> Result<Self> {
        let mut numbers = line.split_whitespace().last().unwrap_or_default().split('.').map(|it| it.parse().ok());
        let version = numbers.next().flatten().zip(numbers.next().flatten()).map(|(year, month)| Self(year, month));
        version.ok_or_else(|| Error::unreadable("Slurm's version", line.trim()))
    }
}

impl Slurm {
    /// The release of this machine's commands. It is asked for again now and then, as they may be upgraded.
    pub(crate) async fn client_version(&self) -> Result<Version> {
        static KNOWN: Mutex<Option<(Instant, Version)>> = Mutex::new(None);
        let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, version)) = known().filter(|(at, _)| at.elapsed() < Duration::from_secs(30)) {
            return Ok(version);
        }
        let version = Version::ending(&self.run("squeue", ["-V"]).await?)?;
        *known() = Some((Instant::now(), version));
        Ok(version)
    }

    /// Unlike a ping, this needs a credential that slurmctld accepts.
    pub async fn controller_version(&self) -> Result<Version> {
        let settings = self.run("scontrol", ["show", "config"]).await?;
        Version::ending(settings.lines().find(|line| line.starts_with("SLURM_VERSION")).unwrap_or_default())
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}", self.0, self.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_read_and_ordered_by_number() {
        let lines = ["slurm 23.11.10\n", "slurm-wlm 24.11.5\n", "SLURM_VERSION           = 26.05.0-0rc1"];
        let [old, oldest, new] = lines.map(|line| Version::ending(line).unwrap());
        assert!(old < oldest && oldest == Version::OLDEST && oldest < new && new.to_string() == "26.05");
        assert!(Version::ending("slurm").is_err());
    }
}
