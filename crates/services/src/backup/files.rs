//! Small files that a backup carries with their paths: the administrator's settings and scripts, and Slurm's record of usage.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oneburst_appliance::files::{self, Access, PUBLIC_DIR};
use oneburst_appliance::guest::system;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const MOST_BYTES: u64 = 64 << 20;

#[derive(Default, Serialize, Deserialize)]
pub struct SavedFiles(Vec<SavedFile>);

#[derive(Serialize, Deserialize)]
struct SavedFile {
    path: PathBuf,
    mode: u32,
    base64: String,
    /// The modes of the folders above it that keep others out. A backup of an earlier release has none.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    closed_folders: BTreeMap<PathBuf, u32>,
}

fn closed_folders_above(path: &Path) -> BTreeMap<PathBuf, u32> {
    let with_mode = |folder: &Path| Some((folder.to_owned(), folder.metadata().ok()?.mode() & 0o777));
    path.ancestors().skip(1).filter_map(with_mode).filter(|(_, mode)| mode & 0o001 == 0).collect()
}

/// The plain files in a folder and below it. A link counts as the file that it leads to.
pub fn within(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let below = |entry: std::fs::DirEntry| match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
        true => within(&entry.path()),
        false => Vec::from_iter(Some(entry.path()).filter(|path| path.is_file())),
    };
    entries.flat_map(below).collect()
}

impl SavedFiles {
    pub fn read(paths: impl IntoIterator<Item = PathBuf>) -> Result<Self> {
        let (mut saved, mut bytes) = (Vec::new(), 0);
        for path in paths {
            let about = path.metadata().map_err(Error::on("read", &path))?;
            bytes += about.len();
            if bytes > MOST_BYTES {
                let limit = MOST_BYTES >> 20;
                return Err(Error::Refused(format!(
                    "with {}, the administrator's files are over {limit} MiB",
                    path.display()
                )));
            }
            let base64 = STANDARD.encode(std::fs::read(&path).map_err(Error::on("read", &path))?);
            let closed_folders = closed_folders_above(&path);
            // A link comes back as a plain file, which the folders above its target no longer shield.
            let target = path.canonicalize().map_err(Error::on("read", &path))?;
            let loses_a_shield = closed_folders_above(&target).keys().any(|it| !closed_folders.contains_key(it));
            let mode = about.mode() & if loses_a_shield { 0o700 } else { 0o777 };
            saved.push(SavedFile { path, mode, base64, closed_folders });
        }
        Ok(Self(saved))
    }

    /// A backup of an earlier release has none.
    pub fn load(part: &Path) -> Result<Self> {
        let Ok(json) = std::fs::read(part) else { return Ok(Self::default()) };
        serde_json::from_slice(&json).map_err(Error::on("read", part))
    }

    pub fn save(&self, part: &Path) -> Result<()> {
        system::save(part, self)
    }

    /// Writes each file at its path from `root`. Whoever could not read it where it was saved cannot read it there.
    pub fn write_under(&self, root: &Path, owner: Option<&'static str>) -> Result<()> {
        for SavedFile { path, mode, base64, closed_folders } in &self.0 {
            let place = under(root, path);
            for (folder, mode) in closed_folders {
                close(&under(root, folder), *mode)?;
            }
            if let Some(folder) = place.parent().filter(|folder| !folder.exists()) {
                files::make_dir(folder, PUBLIC_DIR)?;
            }
            let content = STANDARD.decode(base64).map_err(Error::on("read", path))?;
            // A file that has this content already is not written, and may be more open than the saved one.
            if !files::write(&place, content, Access { mode: *mode, owner })? {
                narrow(&place, *mode)?;
            }
        }
        Ok(())
    }

    /// This machine's own files that would be replaced by others.
    pub fn replaced(&self) -> Result<Self> {
        let differs =
            |file: &&SavedFile| std::fs::read(&file.path).is_ok_and(|own| STANDARD.encode(own) != file.base64);
        Self::read(self.0.iter().filter(differs).map(|file| file.path.clone()))
    }
}

/// Makes a folder with that mode, or closes the one that is there to others. Its group may be a daemon's.
fn close(folder: &Path, mode: u32) -> Result<()> {
    if folder.exists() {
        narrow(folder, mode | 0o770)
    } else {
        Ok(files::make_dir(folder, Access { mode, owner: None })?)
    }
}

/// Takes away the permissions that `mode` lacks.
fn narrow(path: &Path, mode: u32) -> Result<()> {
    let present = path.metadata().map_err(Error::on("read", path))?.mode() & 0o7777;
    std::fs::set_permissions(path, Permissions::from_mode(present & (mode | 0o7000)))
        .map_err(Error::on("protect", path))
}

/// No `..` leads out of `root`.
fn under(root: &Path, path: &Path) -> PathBuf {
    let mut within = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => within.push(name),
            Component::ParentDir => drop(within.pop()),
            _ => {}
        }
    }
    root.join(within)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_others_could_not_read_does_not_come_back_open_to_them() {
        let [old, new] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let put = |path: &Path, mode| files::write(path, "secret", Access { mode, owner: None }).unwrap();
        let [closed, open] = [("closed", 0o700), ("open", 0o755)].map(|(name, mode)| {
            files::make_dir(old.path().join(name), Access { mode, owner: None }).unwrap();
            old.path().join(name)
        });
        let [shielded, link, private] = [closed.join("file"), open.join("link"), open.join("private")];
        put(&shielded, 0o644);
        put(&private, 0o600);
        std::os::unix::fs::symlink(&shielded, &link).unwrap();
        files::make_dir(under(new.path(), &open), PUBLIC_DIR).unwrap();
        put(&under(new.path(), &private), 0o644);

        let saved = SavedFiles::read([shielded, link.clone(), private.clone()]).unwrap();
        saved.write_under(new.path(), None).unwrap();
        let mode = |path: &PathBuf| under(new.path(), path).metadata().unwrap().mode() & 0o777;
        assert_eq!([&closed, &link, &private, &open].map(mode), [0o700, 0o600, 0o600, 0o755]);
    }
}
