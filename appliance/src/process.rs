//! The agent as a process: its log, its lock, its notices to systemd, and where it finds other programs.

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::stat::makedev;
use nix::unistd::Pid;
use sd_notify::NotifyState;

use crate::files::{self, PRIVATE, PUBLIC_DIR};
use crate::{Error, LOG_DIR, RUN_DIR, Result};

const PROGRAM_DIRS: [&str; 4] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin"];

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
    let is_the_lock =
        |held: &procfs::Lock| makedev(held.devmaj.into(), held.devmin.into()) == lock.dev() && held.inode == lock.ino();
    let holder = procfs::locks().ok()?.into_iter().find(is_the_lock)?.pid?;
    (holder > 0).then(|| Pid::from_raw(holder))
}

/// Looks for a program in `preferred_dir`, and then in the system's folders. The caller's `PATH` has no say.
pub fn find_program(name: &str, preferred_dir: Option<&Path>) -> Option<PathBuf> {
    let dirs = preferred_dir.into_iter().chain(PROGRAM_DIRS.map(Path::new));
    which::which_in(name, Some(std::env::join_paths(dirs).ok()?), "/").ok()
}

/// Tells systemd that the agent is up and its loop turns. Elsewhere it does nothing.
pub fn report_alive(status: &str) {
    sd_notify::notify(false, &[NotifyState::Ready, NotifyState::Watchdog, NotifyState::Status(status)]).ok();
}
