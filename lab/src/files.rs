//! Writing, locking and removing files, with the path in every error.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use atomic_write_file::AtomicWriteFile;

use crate::process::poll_until;

/// Replaces a file in one step, and makes the folders above it.
pub fn write(path: impl AsRef<Path>, mode: u32, content: impl AsRef<[u8]>) -> Result<()> {
    let path = path.as_ref();
    let write = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = AtomicWriteFile::options().mode(mode).open(path)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.write_all(content.as_ref())?;
        file.commit()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Copies a file to a new one, and makes the folders above it.
pub fn copy(from: &Path, to: &Path, mode: u32) -> Result<()> {
    let copy = || {
        to.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::copy(from, to)?;
        fs::set_permissions(to, Permissions::from_mode(mode))
    };
    copy().with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))
}

pub fn make_dir(path: impl AsRef<Path>, mode: u32) -> Result<()> {
    let path = path.as_ref();
    fs::create_dir_all(path)
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        .with_context(|| format!("cannot make the folder {}", path.display()))
}

pub fn append(path: impl AsRef<Path>) -> Result<File> {
    let path = path.as_ref();
    let file = File::options().create(true).append(true).mode(0o600).open(path);
    file.with_context(|| format!("cannot write {}", path.display()))
}

/// Removes a file, if it is there.
pub fn remove(path: impl AsRef<Path>) -> Result<()> {
    match fs::remove_file(&path) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot remove {}", path.as_ref().display()))
        }
        _ => Ok(()),
    }
}

/// Removes a tree, if it is there, unless something is mounted in it: that would be somebody else's files.
pub fn remove_tree(path: &Path) -> Result<()> {
    let path = match path.canonicalize() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        path => path?,
    };
    let table = fs::read("/proc/self/mountinfo").context("cannot read the table of mounts")?;
    if let Some(mount) = mount_points(&String::from_utf8_lossy(&table)).find(|mount| mount.starts_with(&path)) {
        bail!("cannot remove {}: unmount {} first", path.display(), mount.display());
    }
    fs::remove_dir_all(&path).with_context(|| format!("cannot remove {}", path.display()))
}

/// The full path of a folder that is to be a layer of an overlay.
pub fn overlay_layer(folder: &Path) -> Result<PathBuf> {
    let path = folder.canonicalize().with_context(|| format!("cannot open {}", folder.display()))?;
    ensure!(path.is_dir(), "{} is not a folder", path.display());
    ensure!(
        !path.to_string_lossy().contains([',', ':', '\\']),
        "an overlay takes no `,`, `:` or `\\` in {}",
        path.display()
    );
    Ok(path)
}

/// The procfs crate leaves a space in a mount point escaped, and refuses a table that is not UTF-8.
fn mount_points(mountinfo: &str) -> impl Iterator<Item = PathBuf> {
    let escapes = [(r"\040", " "), (r"\011", "\t"), (r"\012", "\n"), (r"\134", "\\")];
    let unescape = move |field: &str| escapes.iter().fold(field.to_owned(), |text, (from, to)| text.replace(from, to));
    mountinfo.lines().filter_map(|line| line.split(' ').nth(4)).map(unescape).map(PathBuf::from)
}

/// Takes a lock that lasts until the file is dropped. `waiting` is called while another process has it.
pub fn lock(path: &Path, limit: Duration, mut waiting: impl FnMut()) -> Result<File> {
    let file = append(path)?;
    let taken = poll_until(limit, Duration::from_millis(20), || match file.try_lock() {
        Ok(()) => Ok(Some(())),
        Err(TryLockError::WouldBlock) => {
            waiting();
            Ok(None)
        }
        Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
    })?;
    taken.with_context(|| format!("another oneburst-lab has held {} for {} s", path.display(), limit.as_secs()))?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_with_a_space_in_its_name_is_recognised() {
        let table = "21 1 8:1 / / rw - ext4 /dev/a rw\n22 21 0:5 / /srv/my\\040lab/dev rw - tmpfs none rw\n";
        assert_eq!(mount_points(table).collect::<Vec<_>>(), [Path::new("/"), Path::new("/srv/my lab/dev")]);
    }

    #[test]
    fn a_secret_does_not_inherit_the_mode_of_the_file_it_replaces() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("new/token.txt");
        write(&path, 0o644, "old").unwrap();
        write(&path, 0o600, "new").unwrap();
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(fs::read_to_string(&path).unwrap(), "new");
    }

    #[test]
    fn a_lock_is_free_again_once_it_is_dropped() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("lock");
        let held = lock(&path, Duration::ZERO, || ()).unwrap();
        assert!(lock(&path, Duration::ZERO, || ()).is_err());
        drop(held);
        lock(&path, Duration::from_secs(30), || ()).unwrap();
    }
}
