//! The agent as a process: its log, its lock, and its notices to systemd.

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use sd_notify::NotifyState;

use crate::files::{self, PRIVATE, PUBLIC_DIR};
use crate::{Error, LOG_DIR, RUN_DIR, Result};

/// Sends the log to standard error. `ONEBURST_LOG` may name a level, such as `debug`.
pub fn start_log() {
    let level = std::env::var("ONEBURST_LOG").ok().and_then(|level| level.trim().parse().ok());
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false);
    // Or a line that cannot be written, as on a full disk, would be a panic.
    let log = log.log_internal_errors(false);
    let log = log.with_max_level(level.unwrap_or(tracing::Level::INFO));
    // The journal adds the time itself.
    if std::env::var_os("JOURNAL_STREAM").is_some() { log.without_time().init() } else { log.init() }
}

/// Makes sure that this is the VM's only agent, for as long as the returned file is open.
pub fn become_the_agent() -> Result<File> {
    if !nix::unistd::geteuid().is_root() {
        return Err(Error::Unfit("the agent must run as root".to_owned()));
    }
    files::make_dir(RUN_DIR, PUBLIC_DIR)?;
    files::make_dir(LOG_DIR, PUBLIC_DIR)?;
    let path = lock_file();
    let lock = files::append(&path, PRIVATE)?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(Error::Unfit("another oneburst agent runs on this VM".to_owned())),
        Err(TryLockError::Error(cause)) => Err(Error::on("lock", path)(cause)),
    }
}

fn lock_file() -> PathBuf {
    Path::new(RUN_DIR).join("agent.lock")
}

pub fn agent_runs() -> bool {
    agent().is_some()
}

/// The process that holds the agent's lock. This only looks: taking the lock for a moment could turn a starting agent
/// away.
pub fn agent() -> Option<Pid> {
    let lock = lock_file().metadata().ok()?;
    let (major, minor) = (nix::sys::stat::major(lock.dev()), nix::sys::stat::minor(lock.dev()));
    let file = format!(" {major:02x}:{minor:02x}:{} ", lock.ino());
    let locks = std::fs::read_to_string("/proc/locks").ok()?;
    let (holder, _) = locks.lines().find_map(|line| line.split_once(&file))?;
    Some(Pid::from_raw(holder.rsplit(' ').next()?.parse().ok().filter(|pid| *pid > 0)?))
}

/// Tells systemd that the agent is up and its loop turns. Elsewhere it does nothing.
pub fn report_alive(status: &str) {
    sd_notify::notify(false, &[NotifyState::Ready, NotifyState::Watchdog, NotifyState::Status(status)]).ok();
}
