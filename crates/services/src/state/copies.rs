//! The copy of the state that an upgrade makes first, and that is put back unless the upgrade is committed.
//!
//! The state is the folder `current`. A whole copy is named for its upgrade, and every other step is one rename, so the
//! power may fail at any moment.

use std::path::{Path, PathBuf};

use oneburst_appliance::files::{self, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::guest::system::{self, LONG};
use oneburst_model::persistent_state::Upgrade;

use crate::{Error, Result};

pub const CURRENT: &str = "current";
const COPY: &str = "before-upgrade-";
const SCRATCH: &str = "unfinished";
/// It is there from a commit until the pools have been told.
pub const REFRESH_DUE: &str = "refresh-due";

/// Leaves `current` as this controller is to find it. Nothing may be using it.
pub async fn settle(disk: &Path, upgrade: Option<&Upgrade>) -> Result<()> {
    let (current, scratch) = (disk.join(CURRENT), disk.join(SCRATCH));
    let own = upgrade.map(|upgrade| copy_for(disk, upgrade));
    system::remove(&scratch)?;
    let entries = std::fs::read_dir(disk).map_err(Error::on("read", disk))?.flatten();
    let mut copies = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(COPY)).map(|it| it.path());
    if let Some(copy) = copies.find(|copy| Some(copy) != own.as_ref()) {
        tracing::warn!("an upgrade was not committed, so the state is put back as it was before");
        if current.exists() {
            system::rename(&current, &scratch)?;
        }
        system::rename(copy, &current)?;
        system::remove(&scratch)?;
    }
    files::make_dir(&current, PUBLIC_DIR)?;
    match upgrade.zip(own) {
        Some((upgrade, _)) if upgrade.is_committed => commit(disk, upgrade),
        Some((_, copy)) if !copy.exists() => {
            tracing::info!("copying the state, before this image changes it");
            copy_whole(&current, &scratch, &copy).await
        }
        _ => Ok(()),
    }
}

fn copy_for(disk: &Path, upgrade: &Upgrade) -> PathBuf {
    disk.join(format!("{COPY}{}", upgrade.id.replace(|c: char| !c.is_ascii_alphanumeric(), "")))
}

/// `to` appears only once it is whole and on the disk.
pub async fn copy_whole(from: &Path, scratch: &Path, to: &Path) -> Result<()> {
    system::remove(scratch)?;
    let mut cp = oneburst_model::program::command("cp");
    let copied =
        system::run(&format!("copy {}", from.display()), cp.arg("--archive").arg(from).arg(scratch), LONG).await;
    copied.inspect_err(|_| _ = system::remove(scratch))?;
    let synced = std::fs::File::open(scratch).and_then(|folder| Ok(nix::unistd::syncfs(folder)?));
    synced.map_err(Error::on("write", scratch)).and_then(|()| system::rename(scratch, to))
}

/// Gives the copy up. It is safe to call again.
pub fn commit(disk: &Path, upgrade: &Upgrade) -> Result<()> {
    let copy = copy_for(disk, upgrade);
    if copy.exists() {
        files::write(disk.join(REFRESH_DUE), "", PUBLIC)?;
        system::rename(copy, disk.join(SCRATCH))?;
        system::remove(disk.join(SCRATCH))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_committed_upgrade_keeps_what_it_did_to_the_state() {
        let disk = tempfile::tempdir().unwrap();
        let file = disk.path().join(CURRENT).join("queue");
        let boot = async |id: Option<(&str, bool)>, writes: &str| {
            let upgrade = id.map(|(id, is_committed)| Upgrade { id: id.to_owned(), is_committed });
            settle(disk.path(), upgrade.as_ref()).await.unwrap();
            let found = system::read(&file);
            std::fs::write(&file, writes).unwrap();
            found
        };
        boot(None, "old").await;
        assert_eq!(boot(Some(("a", false)), "half converted").await, "old");
        assert_eq!(boot(Some(("a", false)), "converted").await, "half converted", "a reboot goes on");
        assert_eq!(boot(Some(("b", false)), "converted").await, "old", "another try starts afresh");
        // The power fails between the two renames of a rollback.
        system::rename(disk.path().join(CURRENT), disk.path().join(SCRATCH)).unwrap();
        assert_eq!(boot(None, "old").await, "old");
        boot(Some(("c", false)), "new").await;
        assert_eq!(boot(Some(("c", true)), "newer").await, "new");
        boot(Some(("d", false)), "failed").await;
        assert_eq!(boot(Some(("c", true)), "").await, "newer");
        assert_eq!(std::fs::read_dir(disk.path()).unwrap().count(), [CURRENT, REFRESH_DUE].len());
    }
}
