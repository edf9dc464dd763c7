//! Faults in the copies that OpenNebula's own storage drivers make, under `--qemu`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use oneburst_emulator::Fault;

use super::inventory::IMAGE_DATASTORE;
use crate::files;

pub const FAULTS: [Fault; 3] = [Fault::CopyFails, Fault::CopyBackFails, Fault::SlowCopy];

/// The drivers' scripts that copy a disk to a host, to a new image or to a backup.
const COPIERS: [&str; 6] = [
    "tm/local/ln",
    "tm/local/clone",
    "tm/local/cpds",
    "datastore/fs/clone",
    "datastore/fs/cp",
    "datastore/rsync/backup",
];
const COPY_BACK: &str = "tm/local/mvds";

fn switch(root: &Path, fault: Fault) -> PathBuf {
    root.join("var").join(fault.name())
}

/// Puts a script before each that copies, which looks for the faults' switches. `root` is `ONE_LOCATION`.
pub fn install(root: &Path) -> Result<()> {
    let [slow, fails] = [Fault::SlowCopy, Fault::CopyFails].map(|fault| switch(root, fault));
    let wait = format!("while [ -e '{}' ]; do sleep 0.1; done\n", slow.display());
    let fail = format!("[ ! -e '{}' ] || {{ echo 'No space left on device' >&2; exit 1; }}\n", fails.display());
    for name in COPIERS.into_iter().chain([COPY_BACK]) {
        let script = root.join("var/remotes").join(name);
        std::fs::rename(&script, script.with_extension("stock")).with_context(|| format!("cannot find {name}"))?;
        let fail = if name == COPY_BACK { "" } else { &fail };
        files::write(script, 0o755, format!("#!/bin/sh\n{wait}{fail}exec \"$0.stock\" \"$@\"\n"))?;
    }
    Ok(())
}

pub fn set(root: &Path, fault: Fault, is_on: bool) -> Result<()> {
    let switch = switch(root, fault);
    if switch.exists() == is_on {
        return Ok(());
    }
    if fault == Fault::CopyBackFails {
        set_read_only(&root.join(format!("var/datastores/{IMAGE_DATASTORE}")), is_on)?;
    }
    if is_on { files::write(switch, 0o644, "") } else { files::remove(switch) }
}

/// The stock script then fails by itself. Only the daemon may call this: its mounts are private.
fn set_read_only(folder: &Path, is_read_only: bool) -> Result<()> {
    let bind = |flags| mount(Some(folder), folder, None::<&str>, MsFlags::MS_BIND | flags, None::<&str>);
    let outcome = if is_read_only {
        bind(MsFlags::empty()).and_then(|()| bind(MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY))
    } else {
        umount2(folder, MntFlags::MNT_DETACH)
    };
    outcome.with_context(|| format!("cannot remount {}", folder.display()))
}
