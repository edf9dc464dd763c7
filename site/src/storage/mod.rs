//! Shared file systems. Nothing here ever looks inside a mount, since one whose server is gone would never answer.

mod export;

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

pub use export::{Exporter, forbid_set_id_programs};
use oneburst_appliance::files::{self, PRIVATE};
use serde::{Deserialize, Serialize};

use crate::system::{self, SHORT};
use crate::{Error, Result};

pub const HOME: &str = "/home";
pub const SCRATCH: &str = "/scratch";
/// `retry=0` gives up at once, for the agent to say why and try again. `hard` keeps jobs through a server's reboot.
const OPTIONS: &str = "hard,retry=0,nosuid,nodev,_netdev";
const SHARED_KINDS: [&str; 11] =
    ["nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "beegfs", "gpfs", "virtiofs", "9p", "fuse.glusterfs"];

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mounts {
    /// Whether the controller exports its own `/home`, to the workers that it has admitted.
    pub controller_home: bool,
    pub home: Option<Export>,
    pub scratch: Option<Export>,
}

/// `host:/path`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Export(String);

impl Export {
    pub fn home_of(controller: Ipv4Addr) -> Self {
        Self(format!("{controller}:{HOME}"))
    }
}

impl FromStr for Export {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_host = |host: &str| {
            host.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[')
                && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._[]:".contains(c))
        };
        match text.split_once(":/") {
            Some((host, path)) if is_host(host) && !path.starts_with('/') && !path.contains(char::is_control) => {
                Ok(Self(text.to_owned()))
            }
            _ => Err(format!("is {text:?}: give an NFS export as host:/path")),
        }
    }
}

impl TryFrom<String> for Export {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The type of the file system that is mounted at just that place.
pub fn mounted_at(place: &str) -> Option<String> {
    kind_at(&system::read("/proc/self/mountinfo"), place).map(str::to_owned)
}

fn kind_at<'a>(mountinfo: &'a str, place: &str) -> Option<&'a str> {
    let topmost = mountinfo.lines().rfind(|line| line.split(' ').nth(4) == Some(place))?;
    topmost.split_once(" - ")?.1.split(' ').next()
}

/// Names what the agent has mounted at `place` since the VM booted.
fn note_of(place: &str) -> std::path::PathBuf {
    system::in_run(&format!("mounted{}", place.replace('/', "-")))
}

pub fn is_shared(place: &str) -> bool {
    mounted_at(place).is_some_and(|kind| SHARED_KINDS.contains(&kind.as_str()))
}

/// Whether the image or its administrator has mounted a shared file system there, which is then left alone.
pub fn is_shared_by_the_site(place: &str) -> bool {
    is_shared(place) && !note_of(place).exists()
}

pub async fn mount_all(mounts: &Mounts) -> Result<()> {
    let (home, scratch) = tokio::join!(mount(mounts.home.as_ref(), HOME), mount(mounts.scratch.as_ref(), SCRATCH));
    home.and(scratch)
}

async fn mount(export: Option<&Export>, place: &str) -> Result<()> {
    let Some(export) = export else { return Ok(()) };
    if is_shared(place) {
        if is_shared_by_the_site(place) || system::read(note_of(place)) == export.0 {
            return Ok(());
        }
        let mut umount = system::unconfined(system::find("umount", "mount")?);
        let umount = umount.args(["--lazy", "--no-canonicalize", "--internal-only", place]);
        system::run(&format!("unmount the earlier {place}"), umount, SHORT).await?;
    }
    let doing = format!("mount {export} on {place}");
    system::find("mount.nfs4", "nfs-common").map_err(Error::failed(&doing))?;
    files::write(note_of(place), &export.0, PRIVATE)?;
    let mut mount = system::unconfined(system::find("mount", "mount")?);
    system::run(&doing, mount.args(["--mkdir", "-t", "nfs4", "-o", OPTIONS, &export.0, place]), SHORT).await?;
    // systemd-run reports success for a program that fails while systemd reloads.
    if !is_shared(place) {
        return Err(Error::failed(&doing)("mount has ended, and nothing is mounted there"));
    }
    tracing::info!("mounted {export} on {place}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_export_has_a_host_and_a_path_and_is_no_option() {
        for good in ["nas:/", "10.0.0.9:/srv/our homes", "[fd00::9]:/home"] {
            assert!(good.parse::<Export>().is_ok(), "{good}");
        }
        for bad in ["nas", ":/home", "nas:home", "-o:/x", "nfs://nas/home", "a b:/home", "nas:/a\nb"] {
            assert!(bad.parse::<Export>().is_err(), "{bad}");
        }
    }

    #[test]
    fn the_topmost_mount_counts() {
        let mountinfo = "30 1 8:1 /home /srv rw - ext4 /dev/sda1 rw\n\
                         31 1 8:2 / /home rw shared:1 - xfs /dev/sdb rw\n\
                         32 31 0:50 / /home rw shared:2 master:3 - nfs4 nas:/home rw\n";
        assert_eq!((kind_at(mountinfo, "/home"), kind_at(mountinfo, "/scratch")), (Some("nfs4"), None));
    }
}
