//! `[state]` on the controller: all that outlives its VM is on one disk, and `/home` on another.

mod copies;
mod disks;
mod folders;
mod identity;
mod logs;

use std::path::{Path, PathBuf};

use oneburst_appliance::LOG_DIR;
use oneburst_appliance::files::{self, PRIVATE_DIR, PUBLIC};
use oneburst_appliance::guest::room::Room;
use oneburst_appliance::guest::storage::mounted_at;
use oneburst_appliance::guest::system::{self, SHORT};
use oneburst_model::persistent_state::{STATE_MOUNT, Upgrade};
use oneburst_slurm::Version;

use crate::{Error, Result};

pub use self::disks::refuse_if_blank;

/// Each is mounted from the same path under the state's folder. The last holds the NFS server's list of clients, by
/// which their jobs get their open files back from its successor.
const KEPT: [&str; 7] = [
    "/etc/munge",
    "/etc/oneburst",
    "/etc/slurm",
    "/etc/sssd/conf.d",
    "/var/lib/oneburst",
    "/var/spool/slurmctld",
    "/var/lib/nfs/nfsdcld",
];
/// The logs may take the state disk's size divided by this.
const LOGS_SHARE: u64 = 10;
const RELEASE_FILE: &str = "slurm-release";
/// It is there from the first start of a later release until the pools have been told.
const NEW_RELEASE: &str = "new-release";

fn disk() -> &'static Path {
    Path::new(STATE_MOUNT)
}

fn current() -> PathBuf {
    disk().join(copies::CURRENT)
}

/// Whether any of the state has been mounted in its place in this boot.
pub fn is_in_use() -> bool {
    KEPT.iter().any(|place| mounted_at(place).is_some())
}

fn is_taken_up() -> bool {
    mounted_at(STATE_MOUNT).is_some() && KEPT.iter().all(|place| mounted_at(place).is_some())
}

/// Puts the state in its places, before anything reads them. `upgrade` is the one that this VM was made or told of.
pub async fn take_up(upgrade: Option<&Upgrade>) -> Result<()> {
    disks::mount().await?;
    if !is_in_use() {
        copies::settle(disk(), upgrade).await?;
        let installed = Version::installed("slurmctld").await.map_err(Error::failed("find Slurm's release"))?;
        let recorded = Version::at_end_of(&system::read(current().join(RELEASE_FILE))).unwrap_or(installed);
        check_step(recorded, installed, upgrade.is_some_and(|upgrade| !upgrade.is_committed))?;
        if recorded != installed {
            files::write(current().join(NEW_RELEASE), "", PUBLIC)?;
        }
        files::write(current().join(RELEASE_FILE), format!("{installed}\n"), PUBLIC)?;
    }
    for place in KEPT.into_iter().filter(|place| mounted_at(place).is_none()) {
        let kept = current().join(&place[1..]);
        std::fs::create_dir_all(place).map_err(Error::on("make", place))?;
        // The way to its place may be closed to others, so this second way to it is too.
        kept.parent().map(|parent| files::make_dir(parent, PRIVATE_DIR)).transpose()?;
        if !kept.exists() {
            copies::copy_whole(Path::new(place), &kept.with_extension("unfinished"), &kept).await?;
        }
        let mut mount = system::unconfined("mount").await;
        system::run(&format!("mount {place}"), mount.arg("--bind").arg(kept).arg(place), SHORT).await?;
    }
    folders::mount(disk()).await?;
    identity::restore(&current()).await
}

/// Slurm reads the state of its own release and of the three before, and converts it for good.
fn check_step(recorded: Version, installed: Version, has_a_copy: bool) -> Result<()> {
    let advice = match installed.accepts(recorded) {
        _ if recorded == installed => return Ok(()),
        true if has_a_copy => return Ok(()),
        true => "run `oneburst upgrade` with this image, which copies the state first",
        false if installed < recorded => "Slurm cannot go back to an earlier release",
        false => "Slurm goes three releases ahead at most, so upgrade to one in between first",
    };
    Err(Error::Refused(format!("the cluster's state is of Slurm {recorded}, and this image has {installed}: {advice}")))
}

/// Saves what is not mounted from the state disk, and follows the disks' sizes. Without `[state]` it does nothing.
pub(crate) async fn attend(sizes: &mut [u64; 2]) -> Result<()> {
    if is_taken_up() { identity::save(&current()).and(disks::grow(sizes).await) } else { Ok(()) }
}

/// Copies the journal to the state disk, and keeps the logs within their share of it. Without `[state]` it does nothing.
pub(crate) async fn keep_logs() -> Result<()> {
    if !is_taken_up() {
        return Ok(());
    }
    if let Some(room) = Room::at(STATE_MOUNT).await.filter(|room| room.bytes > 0) {
        logs::trim(Path::new(LOG_DIR), room.bytes / LOGS_SHARE)?;
    }
    logs::copy_journal().await
}

/// Saves what is otherwise saved only every few seconds. To be called as the agent ends, since its VM may be ending too.
pub async fn save_before_exit() -> Result<()> {
    if is_taken_up() { identity::save(&current()).and(logs::copy_journal().await) } else { Ok(()) }
}

/// Where the exports of `/home` are kept for the next controller. `None` without `[state]`.
pub(crate) fn copy_of_exports() -> Option<PathBuf> {
    is_taken_up().then(|| current().join("exports"))
}

/// Gives up the copy that the upgrade made, if that is still there.
pub fn commit(upgrade: &Upgrade) -> Result<()> {
    copies::commit(disk(), upgrade)
}

/// Whether an upgrade was committed, and [`note_refresh`] has not been called since.
pub fn is_refresh_due() -> bool {
    disk().join(copies::REFRESH_DUE).exists()
}

pub fn has_a_new_release() -> bool {
    current().join(NEW_RELEASE).exists()
}

pub fn note_refresh() -> Result<()> {
    system::remove(disk().join(copies::REFRESH_DUE))?;
    system::remove(current().join(NEW_RELEASE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_release_goes_only_ahead_by_three_at_most_and_only_with_a_copy() {
        let step = |to: (u32, u32), has_a_copy| check_step(Version::new(24, 11), Version::new(to.0, to.1), has_a_copy);
        assert!(step((24, 11), false).is_ok() && step((26, 5), true).is_ok());
        for (to, has_a_copy, cause) in
            [((26, 5), false, "upgrade"), ((26, 11), true, "in between"), ((24, 5), true, "back")]
        {
            assert!(step(to, has_a_copy).unwrap_err().to_string().contains(cause), "{to:?}");
        }
    }
}
