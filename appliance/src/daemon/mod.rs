//! The daemons of a VM. Each is described once, and runs under systemd where there is one.
//!
//! Either way a daemon is not the agent's child, so an agent that ends or is upgraded disturbs no job.

mod direct;
mod processes;
mod systemd;

use std::path::{Path, PathBuf};

use crate::files::{self, PRIVATE};
use crate::{Error, LOG_DIR, Result, printable};

#[derive(Clone, Debug)]
pub struct Daemon {
    name: &'static str,
    user: &'static str,
    args: Vec<String>,
    /// Slurm's daemons change their process id at every reconfigure, and tell systemd if given `--systemd`.
    notifies: bool,
}

impl Daemon {
    pub fn munged() -> Self {
        Self { name: "munged", user: "munge", args: vec!["--num-threads=4".to_owned()], notifies: false }
    }

    pub fn slurmctld() -> Self {
        Self { name: "slurmctld", user: "slurm", args: Vec::new(), notifies: true }
    }

    pub fn slurmd(args: Vec<String>) -> Self {
        Self { name: "slurmd", user: "root", args, notifies: true }
    }

    pub fn log_file(&self) -> PathBuf {
        Path::new(LOG_DIR).join(format!("{}.log", self.name))
    }

    pub fn is_running(&self) -> bool {
        processes::find(self).is_some()
    }

    /// Returns once the daemon has put itself in the background. It may still fail after that.
    pub async fn start(&self) -> Result<()> {
        tracing::info!("starting {}", self.name);
        let log = files::append(self.log_file(), PRIVATE.owned_by(self.user))?;
        let started = if systemd::is_present() { systemd::start(self).await } else { direct::start(self, log).await };
        started.map_err(|error| match (error, self.last_complaint()) {
            (Error::Program { .. }, Some(said)) => Error::Program { program: self.name.to_owned(), said },
            (error, _) => error,
        })
    }

    pub async fn stop(&self) -> Result<()> {
        if !self.is_running() {
            return Ok(());
        }
        tracing::info!("stopping {}", self.name);
        if systemd::is_present() { systemd::stop(self).await } else { direct::stop(self).await }
    }

    /// The last error near the end of its log.
    pub fn last_complaint(&self) -> Option<String> {
        use std::io::{Read, Seek, SeekFrom};
        let mut log = std::fs::File::open(self.log_file()).ok()?;
        log.seek(SeekFrom::Start(log.metadata().ok()?.len().saturating_sub(2048))).ok()?;
        let mut tail = Vec::new();
        log.take(4096).read_to_end(&mut tail).ok()?;
        let tail = String::from_utf8_lossy(&tail);
        let complaint = |line: &&str| ["fatal", "error", "Error"].iter().any(|word| line.contains(word));
        tail.lines().rev().find(complaint).map(printable)
    }

    fn program(&self) -> PathBuf {
        let installed = ["/usr/local/sbin", "/usr/sbin"].map(|dir| Path::new(dir).join(self.name));
        installed.into_iter().find(|path| path.exists()).unwrap_or_else(|| self.name.into())
    }
}
