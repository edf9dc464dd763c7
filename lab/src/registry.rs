//! Where a lab is found. All that the host sees of one is a folder with a socket and a log: the VMs' disks are in
//! memory, on a mount that only the lab has, so they go with it however it ends.

use std::fmt;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{getsockopt, sockopt};
use serde::{Deserialize, Serialize};

use crate::channel::Channel;
use crate::files;
use crate::process::{Handle, poll_until};

const LABS: &str = "/run/oneburst-lab";
/// How long the daemon may take to answer, or to end.
pub const LIMIT: Duration = Duration::from_secs(120);

/// A lab, by its name. It need not be running.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lab(String);

impl FromStr for Lab {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        // The name goes into a socket's path, which is short, and into mount options.
        let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        if plain && (1..=64).contains(&name.len()) {
            Ok(Self(name.to_owned()))
        } else {
            Err("a lab's name is 1 to 64 letters, digits, `_` or `-`")
        }
    }
}

impl fmt::Display for Lab {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl Lab {
    fn dir(&self) -> PathBuf {
        Path::new(LABS).join(&self.0)
    }

    pub fn socket(&self) -> PathBuf {
        self.dir().join("control.sock")
    }

    pub fn log(&self) -> PathBuf {
        self.dir().join("lab.log")
    }

    /// What `ONE_AUTH` names. A lab that runs its own service on the emulator has none.
    pub fn credentials(&self) -> PathBuf {
        self.dir().join("one_auth")
    }

    /// The cluster file of a lab with clouds, with what the lab has filled in.
    pub fn cluster_file(&self) -> PathBuf {
        self.dir().join("cluster.toml")
    }

    /// The namespace that holds the bridge and OpenNebula.
    pub fn network(&self) -> Result<PathBuf> {
        Ok(PathBuf::from(format!("/proc/{}/ns/net", self.running()?.1)))
    }

    pub fn disks(&self) -> PathBuf {
        self.dir().join("disks")
    }

    /// A connection to the daemon and its process id, as the kernel gives it, or `None` if the lab is not running.
    fn connect(&self) -> Result<Option<(UnixStream, i32)>> {
        match UnixStream::connect(self.socket()) {
            Ok(stream) => {
                let pid = getsockopt(&stream, sockopt::PeerCredentials)?.pid();
                Ok(Some((stream, pid)))
            }
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot reach lab {self}")),
        }
    }

    fn running(&self) -> Result<(UnixStream, i32)> {
        self.connect()?.with_context(|| format!("lab {self} is not running: start it with `up`, or see `list`"))
    }

    pub fn daemon_pid(&self) -> Result<Option<i32>> {
        Ok(self.connect()?.map(|(_, pid)| pid))
    }

    pub fn channel(&self) -> Result<Channel> {
        Ok(Channel::new(self.running()?.0))
    }

    /// The host's path to a file that only the daemon has mounted.
    pub fn seen_from_host(&self, path: &Path) -> Result<PathBuf> {
        Ok(PathBuf::from(format!("/proc/{}/root{}", self.running()?.1, path.display())))
    }

    /// Ends the lab, and says whether it was running. Every VM is a descendant of the daemon's PID namespace, so the
    /// kernel reports the daemon's end only when all have gone.
    pub fn end(&self) -> Result<bool> {
        let Some(pid) = self.daemon_pid()? else { return Ok(false) };
        ensure!(pid > 0, "lab {self} was started outside this PID namespace: take it down from there");
        let daemon = Handle::open(pid);
        // Only if that id still listens is the handle known to be the daemon's.
        if self.daemon_pid()? == Some(pid) {
            let daemon = daemon.with_context(|| format!("cannot find the daemon of lab {self}"))?;
            daemon.kill()?;
            ensure!(daemon.ends_within(LIMIT), "lab {self} has not ended: is an `exec` of it suspended?");
            // Its parent is the host's init, which in a container may be slow to reap, or never do so.
            poll_until(Duration::from_secs(3), Duration::from_millis(10), || Ok(daemon.is_reaped().then_some(())))?;
        }
        Ok(true)
    }
}

/// The labs of this host, locked so that none is swept away while it starts.
pub struct Registry {
    _lock: File,
}

impl Registry {
    pub fn lock() -> Result<Self> {
        files::make_dir(LABS, 0o700)?;
        Ok(Self { _lock: files::lock(&Path::new(LABS).join(".lock"), LIMIT, || ())? })
    }

    /// Clears away what ended labs have left, and returns the running ones.
    pub fn sweep(&self) -> Result<Vec<Lab>> {
        let mut running = Vec::new();
        for entry in std::fs::read_dir(LABS)? {
            let Ok(lab) = entry?.file_name().to_string_lossy().parse::<Lab>() else { continue };
            match lab.daemon_pid()? {
                Some(_) => running.push(lab),
                None => files::remove_tree(&lab.dir())?,
            }
        }
        running.sort();
        Ok(running)
    }

    pub fn claim(&self, lab: &Lab) -> Result<()> {
        ensure!(!self.sweep()?.contains(lab), "lab {lab} is already running: take it `down`, or give another --name");
        files::make_dir(lab.dir(), 0o700)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_lead_out_of_the_folder_or_into_a_mount_option() {
        for name in ["", "..", "a/b", ".lock", "a,upperdir=x", "a:b", "a b"] {
            assert!(name.parse::<Lab>().is_err(), "{name}");
        }
    }

    #[test]
    fn the_longest_name_still_fits_a_socket_address() {
        let lab: Lab = "x".repeat(64).parse().unwrap();
        assert!(std::os::unix::net::SocketAddr::from_pathname(lab.socket()).is_ok());
        assert!("x".repeat(65).parse::<Lab>().is_err());
    }
}
