//! The machine under the services: its programs, and its small state files.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt as _};
use std::path::{Path, PathBuf};
use std::time::Duration;

use atomic_write_file::AtomicWriteFile;
use atomic_write_file::unix::OpenOptionsExt as _;
use oneburst_model::printable;
use oneburst_model::program::{Command, command};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::daemon::systemd;
use crate::files::{self, PRIVATE};
use crate::guest::{Error, Result};

pub const SHORT: Duration = oneburst_model::program::USUAL_LIMIT;
/// For work that grows with the cluster's data.
pub const LONG: Duration = Duration::from_secs(3600);

pub fn has_systemd() -> bool {
    systemd::is_present()
}

pub fn find(program: &'static str, package: &'static str) -> Result<PathBuf> {
    crate::process::find_program(program, None).ok_or(Error::NotInstalled { program, package })
}

/// A program that changes the machine. Under systemd the agent has a mount namespace of its own and few capabilities,
/// so such a program runs as a unit.
pub async fn unconfined(program: impl AsRef<OsStr>) -> Command {
    if !has_systemd() {
        return command(program);
    }
    let mut command =
        systemd::run_command(["--quiet", "--collect", "--wait", "--pipe", "--expand-environment=no"]).await;
    command.args(["--property=RuntimeMaxSec=60", "--property=TimeoutStopSec=5"]).arg(program);
    command
}

/// Runs a program, and words its failure as "cannot `doing`".
pub async fn run(doing: &str, command: &mut Command, limit: Duration) -> Result<String> {
    oneburst_model::program::run(command, limit).await.map_err(|error| match error {
        oneburst_model::program::Error::Failed { complaint, .. } if !complaint.trim().is_empty() => {
            Error::failed(doing)(printable(&complaint))
        }
        error => Error::failed(doing)(error),
    })
}

/// Reboots the VM at once, with no shutdown and no sync.
pub async fn reset() -> Result<()> {
    run("reset this VM", unconfined("/usr/sbin/reboot").await.args(["--force", "--no-sync"]), SHORT).await.map(drop)
}

pub async fn within<T>(doing: &str, limit: Duration, work: impl Future<Output = T>) -> Result<T> {
    let late = |_| Error::failed(doing)(format!("no answer in {} s", limit.as_secs()));
    tokio::time::timeout(limit, work).await.map_err(late)
}

pub fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

pub fn load<T: DeserializeOwned>(path: impl AsRef<Path>) -> Option<T> {
    let loaded = serde_json::from_slice(&std::fs::read(&path).ok()?).ok();
    if loaded.is_none() {
        tracing::warn!("{} is damaged, and counts as missing", path.as_ref().display());
    }
    loaded
}

/// Writes JSON that only root can read.
pub fn save(path: impl AsRef<Path>, content: &impl Serialize) -> Result<()> {
    let json = serde_json::to_vec(content).map_err(Error::on("write", &path))?;
    Ok(files::write(path, json, PRIVATE).map(drop)?)
}

/// Replaces the text of one of the system's files. Its group and mode stay, so nobody can read it who could not before.
pub fn rewrite(path: &Path, text: &str) -> Result<()> {
    let rewrite = || {
        let mut file = AtomicWriteFile::options().preserve_mode(false).mode(0o600).open(path)?;
        let about = path.metadata()?;
        std::os::unix::fs::fchown(file.as_file(), Some(about.uid()), Some(about.gid()))?;
        file.as_file().set_permissions(about.permissions())?;
        file.write_all(text.as_bytes())?;
        file.commit()
    };
    rewrite().map_err(Error::on("write", path))
}

/// Removes a file or a folder, if it is there.
pub fn remove(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    match if path.is_dir() { std::fs::remove_dir_all(path) } else { std::fs::remove_file(path) } {
        Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => Err(Error::on("remove", path)(cause)),
        _ => Ok(()),
    }
}

pub fn rename(from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
    std::fs::rename(from, &to).map_err(Error::on("make", &to))
}

pub fn in_state(name: &str) -> PathBuf {
    Path::new(crate::guest::STATE_DIR).join(name)
}

pub fn in_run(name: &str) -> PathBuf {
    Path::new(crate::RUN_DIR).join(name)
}
