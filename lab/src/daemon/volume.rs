//! The controller's disk and `/home`. Each is a file system of its own, so that it can be full while the rest is not.

use std::path::Path;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sys::statvfs::statvfs;

use crate::files;

const ROOMY: &str = "size=50%";

fn mount_with(volume: &Path, flags: MsFlags, options: &str) -> nix::Result<()> {
    mount(Some("tmpfs"), volume, Some("tmpfs"), flags, Some(options))
}

/// Does nothing at a later boot. Only the daemon may call this: its mounts are private.
pub fn make(volume: &Path, mode: u32) -> Result<()> {
    if volume.exists() {
        return Ok(());
    }
    files::make_dir(volume, mode)?;
    let options = format!("{ROOMY},mode={mode:o}");
    mount_with(volume, MsFlags::empty(), &options).with_context(|| format!("cannot mount {}", volume.display()))
}

/// Shrinks the disk to what it holds, or gives it room again. As on a real one, what is deleted can be used anew.
pub fn set_full(volume: &Path, is_full: bool) -> Result<()> {
    let resize = || {
        let usage = statvfs(volume)?;
        let held = (usage.blocks() - usage.blocks_free()).max(1) * usage.fragment_size();
        mount_with(volume, MsFlags::MS_REMOUNT, &if is_full { format!("size={held}") } else { ROOMY.to_owned() })
    };
    // The kernel refuses if something was written meanwhile.
    let outcome = (0..100).map(|_| resize()).find(|outcome| *outcome != Err(Errno::EINVAL));
    outcome.unwrap_or(Err(Errno::EINVAL)).with_context(|| format!("cannot resize {}", volume.display()))
}
