//! The agent as a process: its log, its lock, and its notices to systemd.

use std::fs::{File, TryLockError};
use std::path::Path;

use sd_notify::NotifyState;

use crate::files::{self, PRIVATE, PUBLIC_DIR};
use crate::{Error, LOG_DIR, RUN_DIR, Result};

/// Sends the log to standard error. `ONEBURST_LOG` may name a level, such as `debug`.
pub fn start_log() {
    let level = std::env::var("ONEBURST_LOG").ok().and_then(|level| level.trim().parse().ok());
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false);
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
    let path = Path::new(RUN_DIR).join("agent.lock");
    let lock = files::append(&path, PRIVATE)?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(Error::Unfit("another oneburst agent runs on this VM".to_owned())),
        Err(TryLockError::Error(cause)) => Err(Error::on("lock", path)(cause)),
    }
}

/// Tells systemd that the agent is up and its loop turns. Elsewhere it does nothing.
pub fn report_alive(status: &str) {
    sd_notify::notify(false, &[NotifyState::Ready, NotifyState::Watchdog, NotifyState::Status(status)]).ok();
}
