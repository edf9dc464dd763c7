//! Small files that a backup carries with their paths: the site's settings and scripts, and Slurm's record of usage.

use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oneburst_appliance::files::{self, Access, PUBLIC_DIR};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, system};

const MOST_BYTES: u64 = 64 << 20;

#[derive(Default, Serialize, Deserialize)]
pub struct SavedFiles(Vec<SavedFile>);

#[derive(Serialize, Deserialize)]
struct SavedFile {
    path: PathBuf,
    mode: u32,
    base64: String,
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
                return Err(Error::Refused(format!("with {}, the site's files are over {limit} MiB", path.display())));
            }
            let base64 = STANDARD.encode(std::fs::read(&path).map_err(Error::on("read", &path))?);
            saved.push(SavedFile { path, mode: about.permissions().mode() & 0o777, base64 });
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

    /// Writes each file at its path from `root`.
    pub fn write_under(&self, root: &Path, owner: Option<&'static str>) -> Result<()> {
        for SavedFile { path, mode, base64 } in &self.0 {
            let place = under(root, path);
            if let Some(folder) = place.parent().filter(|folder| !folder.exists()) {
                files::make_dir(folder, PUBLIC_DIR)?;
            }
            files::write(
                &place,
                STANDARD.decode(base64).map_err(Error::on("read", path))?,
                Access { mode: *mode, owner },
            )?;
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
