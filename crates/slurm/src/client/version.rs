//! Asks which release of Slurm is installed, and which one runs.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::Slurm;
use crate::{Result, Version};

impl Version {
    pub async fn installed(daemon: &'static str) -> Result<Self> {
        Self::at_end_of(&Slurm::local().run(daemon, ["-V"]).await?)
    }
}

impl Slurm {
    /// The release of this machine's commands. It is asked for again now and then, as they may be upgraded.
    pub async fn client_version(&self) -> Result<Version> {
        static KNOWN: Mutex<Option<(Instant, Version)>> = Mutex::new(None);
        let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, version)) = known().filter(|(at, _)| at.elapsed() < Duration::from_secs(30)) {
            return Ok(version);
        }
        let version = Version::at_end_of(&self.run("squeue", ["-V"]).await?)?;
        *known() = Some((Instant::now(), version));
        Ok(version)
    }

    /// Unlike a ping, this needs a credential that slurmctld accepts.
    pub async fn controller_version(&self) -> Result<Version> {
        let settings = self.run("scontrol", ["show", "config"]).await?;
        Version::at_end_of(settings.lines().find(|line| line.starts_with("SLURM_VERSION")).unwrap_or_default())
    }
}
