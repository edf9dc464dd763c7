//! Room that is set aside on the controller's disks, and given up when one is full, so that Slurm can still save.
//!
//! A slurmctld that cannot save runs completed jobs again after a reboot. Users cannot fill an ext4 disk to the end,
//! since the package keeps its reserved blocks for the daemons. This is for all that they do not cover: other file
//! systems, root's own files, and inodes.

use std::path::Path;

use nix::sys::statvfs::{Statvfs, statvfs};
use oneburst_appliance::files::{self, PRIVATE, PRIVATE_DIR};
use oneburst_model::persistent_state::STATE_MOUNT;

const DIR: &str = "/var/lib/oneburst-reserve";
const BYTES: u64 = 32 << 20;
const FILES: u64 = 256;

/// Keeps the reserves, or gives them up. Says what is wrong with the controller's own disk, if anything is.
pub fn maintain() -> Option<String> {
    // The controller's services report a state disk that fills, and far earlier.
    if Path::new(STATE_MOUNT).join("current").exists() {
        maintain_in(&Path::new(STATE_MOUNT).join("reserve"));
    }
    maintain_in(Path::new(DIR)).map(|what| {
        format!(
            "the controller's disk has next to no {what} left, and Slurm saves into a reserve: delete files, or grow it"
        )
    })
}

/// Keeps or gives up one reserve, and returns what its disk lacks.
fn maintain_in(reserve: &Path) -> Option<&'static str> {
    let disk = statvfs(reserve.parent()?).ok()?;
    if lack(&disk, BYTES / 4, FILES / 4).is_some() {
        std::fs::remove_dir_all(reserve).ok();
    }
    let lack = lack(&disk, 4 * BYTES, 4 * FILES);
    if lack.is_none()
        && !reserve.exists()
        && let Err(error) = set_aside(reserve)
    {
        tracing::warn!("cannot set room aside in {}: {error:#}", reserve.display());
    }
    let for_users = (disk.blocks_available() * disk.fragment_size() < BYTES).then_some("room");
    lack.or(for_users)
}

/// What the disk has less of than that, for those who may use all of it.
fn lack(disk: &Statvfs, bytes: u64, files: u64) -> Option<&'static str> {
    // Some file systems have no fixed number of inodes, and report none.
    let lacks_inodes = disk.files() > 0 && disk.files_free() < files;
    (disk.blocks_free() * disk.fragment_size() < bytes).then_some("room").or(lacks_inodes.then_some("inodes"))
}

fn set_aside(reserve: &Path) -> anyhow::Result<()> {
    files::make_dir(reserve, PRIVATE_DIR)?;
    for number in 1..FILES {
        std::fs::File::create(reserve.join(number.to_string()))?;
    }
    let room = files::append(reserve.join("room"), PRIVATE)?;
    Ok(nix::fcntl::posix_fallocate(&room, 0, BYTES as i64)?)
}
