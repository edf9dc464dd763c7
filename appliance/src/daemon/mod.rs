//! The daemons of a VM. Each is described once, and runs under systemd where there is one.
//!
//! Either way a daemon is not the agent's child, so an agent that ends or is upgraded disturbs no job.

pub mod crashes;
mod direct;
mod processes;
pub mod systemd;

use std::path::{Path, PathBuf};
use std::time::Duration;

use oneburst_model::printable;

use crate::files::{self, PRIVATE, PRIVATE_DIR};
use crate::{ContextSource, Error, LOG_DIR, Result};

/// The Munge key on a VM of an attached site, which must not be on the VM's disk.
pub const KEY_IN_MEMORY: &str = "/run/oneburst/munge.key";
pub const MIRROR_KEEPER: &str = "mirror-keeper";
/// Holds the links of [`Daemon::log_link`], and any core dump of those daemons.
const LOG_LINKS: &str = "/var/lib/oneburst/slurm-logs";
const FOREGROUND_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Daemon {
    name: &'static str,
    /// The program that starts it, which is most often its own.
    starter: &'static str,
    /// The account that the daemon is started as.
    user: &'static str,
    runs_as: &'static str,
    args: Vec<String>,
    /// Slurm's daemons change their process id at every reconfigure, and tell systemd if given `--systemd`.
    notifies: bool,
    /// Where the site has it log, once it has read its configuration.
    site_log: Option<PathBuf>,
    /// A folder to look for its program in first.
    folder: Option<PathBuf>,
}

impl Daemon {
    fn new(name: &'static str, user: &'static str, args: &[&str]) -> Self {
        let args = args.iter().map(ToString::to_string).collect();
        Self { name, starter: name, user, runs_as: user, args, notifies: false, site_log: None, folder: None }
    }

    /// Where the key is kept in memory, munged runs as root, so that no other uid has access to it.
    pub fn munged() -> Self {
        if !Path::new(KEY_IN_MEMORY).exists() {
            return Self::new("munged", "munge", &["--num-threads=4"]);
        }
        let key = format!("--key-file={KEY_IN_MEMORY}");
        Self::new("munged", "root", &["--num-threads=4", &key, "--seed-file=/run/munge/munged.seed", "--syslog"])
    }

    pub fn slurmctld() -> Self {
        Self { notifies: true, ..Self::new("slurmctld", "slurm", &[]) }
    }

    pub fn slurmd(args: Vec<String>) -> Self {
        Self { args, notifies: true, ..Self::new("slurmd", "root", &[]) }
    }

    pub fn slurmdbd() -> Self {
        Self::new("slurmdbd", "slurm", &[])
    }

    pub fn sssd() -> Self {
        Self::new("sssd", "root", &["--daemon", "--logger=files"])
    }

    /// slapd starts as root, and changes its user once it has opened its ports.
    pub fn slapd(conf: &str) -> Self {
        let args = ["-f", conf, "-h", "ldap:/// ldaps:/// ldapi:///", "-u", "openldap", "-g", "openldap"];
        Self { runs_as: "openldap", ..Self::new("slapd", "root", &args) }
    }

    /// mariadbd cannot put itself in the background, so `setsid` starts it.
    pub fn mariadbd(conf: &str) -> Self {
        let args = ["--fork", "/usr/sbin/mariadbd", &format!("--defaults-file={conf}")];
        Self { starter: "setsid", ..Self::new("mariadbd", "mysql", &args) }
    }

    /// The controller's own program, which then takes the name [`MIRROR_KEEPER`].
    pub fn mirror_keeper(source: &ContextSource) -> Self {
        let context = source.context_dir.as_ref().map(|dir| format!("--context-dir={}", dir.display()));
        let args: Vec<_> = ["--fork", "oneburst", "keep-mirror"].into_iter().chain(context.as_deref()).collect();
        Self { starter: "setsid", ..Self::new(MIRROR_KEEPER, "root", &args) }
    }

    /// NVIDIA's, which its own unit starts. Linux keeps 15 letters of a process's name.
    pub fn fabric_manager() -> Self {
        Self::new("nv-fabricmanage", "root", &[])
    }

    pub fn logging_to(self, site_log: Option<impl Into<PathBuf>>) -> Self {
        Self { site_log: site_log.map(Into::into), ..self }
    }

    pub fn installed_in(self, folder: Option<PathBuf>) -> Self {
        Self { folder, ..self }
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    pub fn log_file(&self) -> PathBuf {
        Path::new(LOG_DIR).join(format!("{}.log", self.name))
    }

    /// The path by which slurmctld and slurmdbd are told of their logs.
    ///
    /// Each works in its log's folder, and logs an error unless it may write there. They may not write to [`LOG_DIR`],
    /// since root keeps files there, so they get a link in a folder of their own.
    pub fn log_link(&self) -> PathBuf {
        Path::new(LOG_LINKS).join(format!("{}.log", self.name))
    }

    pub fn make_log_link(&self) -> Result<()> {
        let link = self.log_link();
        if link.is_symlink() {
            return Ok(());
        }
        files::make_dir(LOG_LINKS, PRIVATE_DIR.owned_by(self.runs_as))?;
        // A daemon that finds no link makes a file in its place.
        std::fs::remove_file(&link).ok();
        std::os::unix::fs::symlink(self.log_file(), &link).map_err(Error::on("make the link", link))
    }

    pub fn is_running(&self) -> bool {
        processes::find(self).is_some()
    }

    /// The CPU time that it has used, in hundredths of a second.
    pub fn cpu_ticks(&self) -> Option<u64> {
        let stat = procfs::process::Process::new(processes::find(self)?.as_raw()).ok()?.stat().ok()?;
        Some(stat.utime + stat.stime)
    }

    /// Returns once the daemon has put itself in the background. It may still fail after that.
    pub async fn start(&self) -> Result<()> {
        crashes::note_starting(self);
        tracing::info!("starting {}", self.name);
        let log = files::append(self.log_file(), PRIVATE.owned_by(self.runs_as))?;
        let started = if systemd::is_present() { systemd::start(self).await } else { direct::start(self, log).await };
        if started.is_ok() {
            crashes::note_started(self);
        }
        started.map_err(|error| match (error, self.last_complaint()) {
            (Error::Program { .. }, Some(said)) => Error::Program { program: self.name.to_owned(), said },
            (Error::Program { said, .. }, None) if said.is_empty() => {
                let said = format!("it logged no error; see {}", self.log_file().display());
                Error::Program { program: self.name.to_owned(), said }
            }
            (error, _) => error,
        })
    }

    pub async fn stop(&self) -> Result<()> {
        if !self.is_running() {
            return Ok(());
        }
        crashes::note_stopping(self);
        tracing::info!("stopping {}", self.name);
        if systemd::is_present() { systemd::stop(self).await } else { direct::stop(self).await }
    }

    /// The last error near the end of its log.
    pub fn last_complaint(&self) -> Option<String> {
        self.site_log.iter().chain([&self.log_file()]).find_map(|log| last_complaint_in(log))
    }

    /// Why one of Slurm's daemons ends before it has opened its log. In the background it tells only syslog.
    pub async fn complaint_in_the_foreground(&self) -> Option<String> {
        let mut daemon = oneburst_model::program::command(self.program());
        match oneburst_model::program::run(daemon.arg("-D").args(&self.args), FOREGROUND_LIMIT).await {
            Err(oneburst_model::program::Error::Failed { complaint, .. }) => {
                complaint.lines().find(is_complaint).map(printable)
            }
            _ => None,
        }
    }

    fn program(&self) -> PathBuf {
        crate::process::find_program(self.starter, self.folder.as_deref()).unwrap_or_else(|| self.starter.into())
    }
}

fn last_complaint_in(log: &Path) -> Option<String> {
    use std::io::{Read, Seek, SeekFrom};
    let mut log = std::fs::File::open(log).ok()?;
    log.seek(SeekFrom::Start(log.metadata().ok()?.len().saturating_sub(2048))).ok()?;
    let mut tail = Vec::new();
    log.take(4096).read_to_end(&mut tail).ok()?;
    let tail = String::from_utf8_lossy(&tail);
    tail.lines().rev().find(is_complaint).map(printable)
}

fn is_complaint(line: &&str) -> bool {
    ["fatal", "error", "Error", "ERROR"].iter().any(|word| line.contains(word))
}
