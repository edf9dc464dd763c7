//! The contents of the controller's two data disks. A lab's VMs have no block devices, so each volume is a folder.
//!
//! Every VM has the one folder `/home` mounted from its boot on, as if by NFS. So that folder cannot be exchanged.
//! It stands for one volume at a time, and takes over the contents of another when a controller boots with that.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result};
use oneburst_emulator::{Storage, VmSpec, Volume};
use oneburst_model::persistent_state::DISKS_VARIABLE;

use super::lock;
use crate::{files, process};

const COPY_LIMIT: Duration = Duration::from_secs(60);
/// A guest that runs may delete a file under a copy, which then begins again.
const ATTEMPTS: usize = 5;

pub struct DataDisks {
    parent: PathBuf,
    home: PathBuf,
    /// The volume whose contents are in `home`, and not in a folder of its own.
    at_home: Mutex<Option<Volume>>,
    mirrored: Mutex<Vec<Mirrored>>,
}

/// A standby's volume, which is given its contents only when it needs them.
struct Mirrored {
    /// The primary's volume. `None` once that has gone, and has left its contents here.
    source: Option<Volume>,
    target: Volume,
}

impl DataDisks {
    pub fn new(parent: PathBuf) -> Self {
        Self { home: parent.join("home"), parent, at_home: Mutex::default(), mirrored: Mutex::default() }
    }

    pub fn home(&self) -> PathBuf {
        self.home.clone()
    }

    pub fn folder(&self, volume: Volume) -> PathBuf {
        self.parent.join(match volume {
            Volume::Image(image) => format!("image-{image}"),
            Volume::OnHost { vm, image } => format!("image-{image}-of-vm-{vm}"),
            Volume::InBackup { backup, disk } => format!("backup-{backup}-disk-{disk}"),
        })
    }

    fn contents(&self, volume: Volume) -> PathBuf {
        if *lock(&self.at_home) == Some(volume) { self.home() } else { self.folder(volume) }
    }

    /// Makes `/home` show a volume, or for a controller that has none, no longer show the last one.
    pub fn show_at_home(&self, volume: Option<Volume>) -> Result<()> {
        let mut at_home = lock(&self.at_home);
        if *at_home != volume {
            at_home.iter().try_for_each(|shown| mirror(&self.home, &self.folder(*shown)))?;
            mirror(&volume.map_or_else(|| self.parent.join("blank"), |volume| self.folder(volume)), &self.home)?;
            *at_home = volume;
        }
        Ok(())
    }

    pub fn start_mirroring(&self, sources: [Volume; 2], targets: [Volume; 2]) {
        self.stop_mirroring(sources);
        let pairs = sources.into_iter().zip(targets);
        lock(&self.mirrored).extend(pairs.map(|(source, target)| Mirrored { source: Some(source), target }));
    }

    pub fn stop_mirroring(&self, sources: [Volume; 2]) {
        lock(&self.mirrored).retain(|pair| pair.source.is_none_or(|source| !sources.contains(&source)));
    }

    /// Gives a standby's volumes their contents. False if its primary has gone on without it.
    pub fn promote(&self, targets: [Volume; 2]) -> Result<bool> {
        let pairs: Vec<_> = lock(&self.mirrored).extract_if(.., |pair| targets.contains(&pair.target)).collect();
        pairs.iter().try_for_each(|pair| self.hand_over(pair))?;
        Ok(pairs.len() == targets.len())
    }

    /// For a volume that is about to go.
    fn leave_to_its_standby(&self, source: Volume) {
        for pair in lock(&self.mirrored).iter_mut().filter(|pair| pair.source == Some(source)) {
            self.hand_over(pair).unwrap_or_else(|error| eprintln!("{error:#}"));
            pair.source = None;
        }
    }

    fn hand_over(&self, &Mirrored { source, target }: &Mirrored) -> Result<()> {
        let Some(source) = source else { return Ok(()) };
        let mut at_home = lock(&self.at_home);
        if *at_home == Some(source) {
            *at_home = Some(target);
            mirror(&self.home, &self.folder(source))
        } else {
            mirror(&self.folder(source), &self.folder(target))
        }
    }

    /// The folder that has the latest contents of a VM's disk, also once that VM is gone.
    pub fn latest_folder(&self, volume: Volume) -> PathBuf {
        match volume {
            Volume::OnHost { image, .. } if !self.folder(volume).exists() => self.folder(Volume::Image(image)),
            _ => self.folder(volume),
        }
    }
}

/// The volumes of the state and of `/home`, if the VM has them. They are its last two disks.
pub fn of(spec: &VmSpec) -> Option<[Volume; 2]> {
    spec.context.get(DISKS_VARIABLE)?;
    Some(spec.disks.last_chunk()?.map(|disk| disk.volume(spec.id)))
}

impl Storage for DataDisks {
    fn copy(&self, from: Volume, to: Volume) -> Result<(), String> {
        let mut at_home = lock(&self.at_home);
        let (source, target) = if *at_home == Some(from) && matches!(to, Volume::OnHost { .. }) {
            // Workers that have outlived a controller go on writing to `/home`, where real ones would wait for the next
            // one. So `/home` stays as it is, and the image gets the copy.
            *at_home = Some(to);
            drop(at_home);
            (self.home(), self.folder(from))
        } else {
            drop(at_home);
            (self.contents(from), self.contents(to))
        };
        mirror(&source, &target).map_err(|error| format!("{error:#}"))
    }

    fn discard(&self, volume: Volume) {
        self.leave_to_its_standby(volume);
        lock(&self.at_home).take_if(|shown| *shown == volume);
        if let Err(error) = files::remove_tree(&self.folder(volume)) {
            eprintln!("{error:#}");
        }
    }

    fn transfer(&self, from: Volume, to: Volume) -> Result<(), String> {
        self.leave_to_its_standby(from);
        if *lock(&self.at_home) == Some(from) {
            *lock(&self.at_home) = Some(to);
        } else {
            self.copy(from, to)?;
        }
        self.discard(from);
        Ok(())
    }
}

/// Gives `target` the contents of `source`, which is blank if it does not exist. What both have keeps its inode, so
/// that a job keeps its working folder and its open files.
fn mirror(source: &Path, target: &Path) -> Result<()> {
    [source, target].iter().filter(|folder| !folder.exists()).try_for_each(|folder| files::make_dir(folder, 0o755))?;
    let attempt = || {
        remove_surplus(source, target)?;
        process::run(Command::new("cp").args(["--archive", "--no-target-directory"]).args([source, target]), COPY_LIMIT)
    };
    let outcome = (1..ATTEMPTS).find_map(|_| attempt().ok()).map_or_else(attempt, Ok);
    outcome.map(drop).with_context(|| format!("cannot copy {}", source.display()))
}

/// Removes from `target` all but the folders and plain files that `source` has too. It follows no link.
fn remove_surplus(source: &Path, target: &Path) -> Result<()> {
    for entry in std::fs::read_dir(target)? {
        let entry = entry?;
        let kind = entry.file_type()?;
        let original = source.join(entry.file_name());
        let is_in_both = original.symlink_metadata().is_ok_and(|original| original.file_type() == kind);
        match (kind.is_dir(), is_in_both) {
            (true, true) => remove_surplus(&original, &entry.path())?,
            (true, false) => std::fs::remove_dir_all(entry.path())?,
            (false, true) if kind.is_file() => {}
            (false, _) => std::fs::remove_file(entry.path())?,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use oneburst_model::VmId;

    use super::*;

    #[test]
    fn home_outlives_a_copy_back_and_falls_back_to_its_image_after_a_delete() {
        let parent = tempfile::tempdir().unwrap();
        let disks = DataDisks::new(parent.path().to_owned());
        let (image, on_host) = (Volume::Image(7), |vm| Volume::OnHost { vm: VmId(vm), image: 7 });
        let boot = |vm| {
            disks.copy(image, on_host(vm)).unwrap();
            disks.show_at_home(Some(on_host(vm))).unwrap();
        };
        let write = |name: &str| files::write(disks.home().join(name), 0o644, "").unwrap();
        let has = |name: &str| disks.home().join(name).exists();

        boot(1);
        write("ada/saved");
        disks.transfer(on_host(1), image).unwrap();
        boot(2);
        write("ada/backed-up");
        disks.copy(on_host(2), Volume::Image(8)).unwrap();
        write("ada/lost");
        disks.discard(on_host(2));
        boot(3);
        assert_eq!(["ada/saved", "ada/backed-up", "ada/lost"].map(has), [true, false, false]);
        disks.show_at_home(Some(Volume::Image(8))).unwrap();
        assert_eq!(["ada/saved", "ada/backed-up", "ada/lost"].map(has), [true, true, false]);
        disks.show_at_home(None).unwrap();
        assert!(!has("ada"));
    }
}
