//! Shared file systems. The agent itself never looks inside a mount, since one whose server is gone would never answer.

use std::fmt;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use oneburst_cluster::Mount;
use serde::{Deserialize, Serialize};

use crate::RUN_DIR;
use crate::files::{self, PRIVATE};
use crate::guest::system::{self, SHORT};
use crate::guest::{Error, Result};

pub const HOME: &str = "/home";
pub const SCRATCH: &str = "/scratch";
/// `retry=0` gives up at once, for the agent to say why and try again. `hard` keeps jobs through a server's reboot.
const NFS_OPTIONS: &str = "hard,retry=0";
const OPTIONS: &str = "nosuid,nodev,_netdev";
const NOTE: &str = "mounted";
const SHARED_KINDS: [&str; 11] =
    ["nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "beegfs", "gpfs", "virtiofs", "9p", "fuse.glusterfs"];

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mounts {
    /// Whether the controller exports its own `/home`, to the workers that it has admitted.
    pub controller_home: bool,
    pub home: Option<Export>,
    pub scratch: Option<Export>,
    /// Those of `[[mounts]]`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<Mount>,
}

impl Mounts {
    /// Each comes after any that it lies within.
    pub fn all(&self) -> Vec<Mount> {
        let by_input = |(place, export): (&str, &Option<Export>)| {
            let source = export.as_ref()?.to_string();
            Some(Mount { path: place.into(), source, kind: "nfs4".to_owned(), options: Vec::new() })
        };
        let by_inputs = [(HOME, &self.home), (SCRATCH, &self.scratch)].into_iter().filter_map(by_input);
        let mut all: Vec<_> = by_inputs.chain(self.others.iter().cloned()).collect();
        all.sort_by(|one, other| one.path.cmp(&other.path));
        all
    }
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
    let place = place.replace('\\', r"\134").replace(' ', r"\040");
    let topmost = mountinfo.lines().rfind(|line| line.split(' ').nth(4) == Some(&place))?;
    topmost.split_once(" - ")?.1.split(' ').next()
}

/// The file that says what the agent has mounted at `place` since the VM booted.
fn note_of(place: &str) -> PathBuf {
    system::in_run(&format!("{NOTE}{}", place.replace('%', "%25").replace('-', "%2d").replace('/', "-")))
}

fn noted_places() -> Vec<String> {
    let names = std::fs::read_dir(RUN_DIR).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let place = |name: &str| Some(name.strip_prefix(NOTE)?.replace('-', "/").replace("%2d", "-").replace("%25", "%"));
    names.filter_map(|name| place(name.to_str()?)).collect()
}

pub fn is_shared(place: &str) -> bool {
    mounted_at(place).is_some_and(|kind| SHARED_KINDS.contains(&kind.as_str()))
}

/// Whether the image or its administrator has mounted a shared file system there, which is then left alone.
pub fn is_shared_by_other_means(place: &str) -> bool {
    is_shared(place) && !note_of(place).exists()
}

/// Mounts what is missing or has changed, and unmounts what `others` no longer has. One that fails holds up no other.
pub async fn mount_all(mounts: &Mounts) -> Result<()> {
    let (all, mut outcome) = (mounts.all(), Ok(()));
    let is_kept = |place: &str| [HOME, SCRATCH].contains(&place) || all.iter().any(|it| it.path == Path::new(place));
    for place in noted_places().into_iter().filter(|place| !is_kept(place)) {
        outcome = outcome.and(unmount(&place).await);
    }
    for wanted in &all {
        outcome = outcome.and(mount(wanted).await);
    }
    outcome
}

async fn unmount(place: &str) -> Result<()> {
    if mounted_at(place).is_some() {
        let mut umount = system::unconfined(system::find("umount", "mount")?).await;
        let umount = umount.args(["--lazy", "--no-canonicalize", "--internal-only", place]);
        system::run(&format!("unmount the earlier {place}"), umount, SHORT).await?;
    }
    system::remove(note_of(place))
}

/// A mount's place, as the kernel spells it.
pub fn place_of(mount: &Mount) -> String {
    mount.path.components().collect::<PathBuf>().display().to_string()
}

/// Whether the mount is there, or a shared file system that the administrator has mounted in its place.
pub fn is_in_place(mount: &Mount) -> bool {
    let place = place_of(mount);
    let is_of_its_kind = |kind: String| !mount.is_nfs() && (kind == mount.kind || note_of(&place).exists());
    is_shared(&place) || mounted_at(&place).is_some_and(is_of_its_kind)
}

async fn mount(wanted: &Mount) -> Result<()> {
    let (place, Mount { source, kind, .. }) = (place_of(wanted), wanted);
    let note = [std::slice::from_ref(source), &wanted.options].concat().join(" ");
    if is_in_place(wanted) {
        if !note_of(&place).exists() || system::read(note_of(&place)) == note {
            return Ok(());
        }
        unmount(&place).await?;
    }
    let doing = format!("mount {source} on {place}");
    if wanted.is_nfs() {
        system::find("mount.nfs4", "nfs-common").map_err(Error::failed(&doing))?;
    }
    // The last of two options that contradict each other holds.
    let own = wanted.is_nfs().then_some(NFS_OPTIONS).into_iter().chain([OPTIONS]);
    let options = own.chain(wanted.options.iter().map(String::as_str)).collect::<Vec<_>>().join(",");
    files::write(note_of(&place), note, PRIVATE)?;
    let mut mount = system::unconfined(system::find("mount", "mount")?).await;
    let options = format!("X-mount.mkdir,{options}");
    let mounted =
        system::run(&doing, mount.args(["-t", &kind.to_lowercase(), "-o", &options, source, &place]), SHORT).await;
    // systemd-run reports success for a program that fails while systemd reloads.
    let is_missing = || Error::failed(&doing)("mount has ended, and nothing is mounted there");
    if let Err(error) = mounted.and_then(|_| is_in_place(wanted).then_some(()).ok_or_else(is_missing)) {
        system::remove(note_of(&place))?;
        return Err(error);
    }
    tracing::info!("mounted {source} on {place}");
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
