//! The folders of people's own files and of logs that outlive the controller's VM.
//!
//! They lie beside the state and not within it: an upgrade need not copy them, and one that is taken back keeps its logs.

use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{UnlinkatFlags, unlinkat};
use oneburst_appliance::LOG_DIR;
use oneburst_appliance::files::{self, PRIVATE_DIR, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::guest::system::{self, SHORT};

use crate::backup::daily;
use crate::{Error, Result};

/// Each is mounted from the same path under [`FOLDER`]. Administrators have their homes in `/var/local`.
const KEPT: [&str; 4] = ["/root", "/var/local", LOG_DIR, daily::FOLDER];
const FOLDER: &str = "files";
const SCRATCH: &str = "unfinished";
/// On the VM's own disk, once what that had in these places has been added to the kept folders.
const MERGED: &str = "/var/lib/oneburst-folders-merged";

pub async fn mount(disk: &Path) -> Result<()> {
    let folder = disk.join(FOLDER);
    // Each is reached through its mount, with the permissions that the way to that place has.
    files::make_dir(&folder, PRIVATE_DIR)?;
    let is_new_vm = !Path::new(MERGED).exists();
    for place in KEPT.map(Path::new) {
        let kept = folder.join(place.strip_prefix("/").unwrap_or(place));
        if !place.exists() {
            files::make_dir(place, if place == Path::new(daily::FOLDER) { PRIVATE_DIR } else { PUBLIC_DIR })?;
        }
        if is_same_folder(place, &kept) {
            continue;
        }
        if !kept.exists() {
            make_like(place, &folder.join(SCRATCH), &kept)?;
        }
        if is_new_vm {
            add_missing(place, &folder.join(SCRATCH), &kept).await?;
        }
        let hidden_ssh_folder = std::fs::File::open(place.join(".ssh")).ok();
        let mut mount = system::unconfined("mount").await;
        system::run(&format!("mount {}", place.display()), mount.arg("--bind").arg(kept).arg(place), SHORT).await?;
        hidden_ssh_folder.map(forget_keys).transpose()?;
    }
    Ok(files::write(MERGED, "", PUBLIC).map(drop)?)
}

/// The VM's own `authorized_keys` shows again at each boot, until the mount is back. By then a key in it may have been
/// withdrawn, so it goes. The boot adds the keys that the context then has.
fn forget_keys(hidden_ssh_folder: std::fs::File) -> Result<()> {
    match unlinkat(&hidden_ssh_folder, "authorized_keys", UnlinkatFlags::NoRemoveDir) {
        Ok(()) | Err(Errno::ENOENT) => Ok(()),
        Err(error) => Err(Error::failed("remove the VM's own copy of root's authorized_keys")(error)),
    }
}

fn is_same_folder(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|about| (about.dev(), about.ino()));
    identity(one).is_some() && identity(one) == identity(other)
}

/// Makes an empty folder that has the owner and the mode of `model` from the moment that it appears.
fn make_like(model: &Path, scratch: &Path, new: &Path) -> Result<()> {
    system::remove(scratch)?;
    let make = || {
        let about = model.metadata()?;
        std::fs::create_dir(scratch)?;
        chown(scratch, Some(about.uid()), Some(about.gid()))?;
        std::fs::set_permissions(scratch, about.permissions())?;
        new.parent().map_or(Ok(()), std::fs::create_dir_all)
    };
    make().map_err(Error::on("make", new))?;
    system::rename(scratch, new)
}

/// What the image or a start script has put there stays in sight, unless the kept folder has its own of that name.
async fn add_missing(place: &Path, scratch: &Path, kept: &Path) -> Result<()> {
    for entry in std::fs::read_dir(place).map_err(Error::on("read", place))?.flatten() {
        let copy = kept.join(entry.file_name());
        if copy.symlink_metadata().is_err() {
            system::remove(scratch)?;
            files::make_dir(scratch, PRIVATE_DIR)?;
            let mut cp = oneburst_model::program::command("cp");
            cp.arg("--archive").arg(entry.path()).arg(scratch);
            system::run(&format!("copy {}", entry.path().display()), &mut cp, system::LONG).await?;
            let synced = std::fs::File::open(scratch).and_then(|folder| Ok(nix::unistd::syncfs(folder)?));
            synced.map_err(Error::on("write", scratch))?;
            system::rename(scratch.join(entry.file_name()), copy)?;
        }
    }
    system::remove(scratch)
}
