//! Files and folders with the right owner and mode, written whole or not at all.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt as _, PermissionsExt, chown, fchown};
use std::path::Path;

use atomic_write_file::{AtomicWriteFile, unix::OpenOptionsExt as _};
use nix::fcntl::OFlag;
use nix::unistd::User;

use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct Access {
    pub mode: u32,
    /// `None` leaves it to whoever writes.
    pub owner: Option<&'static str>,
}

pub const PUBLIC: Access = Access { mode: 0o644, owner: None };
pub const PUBLIC_DIR: Access = Access { mode: 0o755, owner: None };
pub const PRIVATE: Access = Access { mode: 0o600, owner: None };
pub const PRIVATE_DIR: Access = Access { mode: 0o700, owner: None };

impl Access {
    pub const fn owned_by(self, user: &'static str) -> Self {
        Self { owner: Some(user), ..self }
    }

    fn ids(self) -> Result<(Option<u32>, Option<u32>)> {
        Ok(self.owner.map(user).transpose()?.map(|user| (user.uid.as_raw(), user.gid.as_raw())).unzip())
    }
}

pub fn user(name: &str) -> Result<User> {
    let found = User::from_name(name).map_err(Error::on("look up the user", name))?;
    found.ok_or_else(|| {
        Error::Unfit(format!("there is no user {name}: install the package of the daemon that runs as it"))
    })
}

/// Replaces a file unless it already holds `content`, and says whether it did. Either way, the file ends up no more
/// open than `access` says.
pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>, access: Access) -> Result<bool> {
    let (path, content) = (path.as_ref(), content.as_ref());
    if holds(path, content) {
        let is_too_open = path.metadata().is_ok_and(|file| file.mode() & 0o077 & !access.mode != 0);
        if is_too_open {
            replace(path, content, access.mode, access.ids()?)?;
        }
        return Ok(false);
    }
    replace(path, content, access.mode, access.ids()?)
}

/// Like [`write`], for a file that only the user with this id, and root, can read.
pub fn write_for_user(path: &Path, content: &[u8], uid: u32) -> Result<bool> {
    if holds(path, content) { Ok(false) } else { replace(path, content, 0o400, (Some(uid), None)) }
}

fn holds(path: &Path, content: &[u8]) -> bool {
    // The length comes first, since a file's owner can make it larger than the memory.
    path.metadata().is_ok_and(|file| file.len() == content.len() as u64)
        && fs::read(path).is_ok_and(|old| old == content)
}

fn replace(path: &Path, content: &[u8], mode: u32, (uid, gid): (Option<u32>, Option<u32>)) -> Result<bool> {
    let write = || {
        let mut file = AtomicWriteFile::options().preserve_mode(false).mode(0o600).open(path)?;
        fchown(file.as_file(), uid, gid)?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.write_all(content)?;
        file.commit()
    };
    write().map(|()| true).map_err(Error::on("write", path))
}

pub fn make_dir(path: impl AsRef<Path>, access: Access) -> Result<()> {
    let path = path.as_ref();
    let (uid, gid) = access.ids()?;
    fs::create_dir_all(path)
        .and_then(|()| chown(path, uid, gid))
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(access.mode)))
        .map_err(Error::on("make the folder", path))
}

/// Opens a file to add to its end, making it if need be. Its owner may be able to write to its folder, and must not
/// get another file by a link.
pub fn append(path: impl AsRef<Path>, access: Access) -> Result<fs::File> {
    let (uid, gid) = access.ids()?;
    let flags =
        if access.owner.is_some() && !is_in_roots_folder(path.as_ref()) { OFlag::O_NOFOLLOW } else { OFlag::empty() };
    let file = fs::File::options().create(true).append(true).mode(access.mode).custom_flags(flags.bits()).open(&path);
    file.and_then(|file| fchown(&file, uid, gid).map(|()| file)).map_err(Error::on("open", path))
}

fn is_in_roots_folder(path: &Path) -> bool {
    path.parent()
        .and_then(|folder| folder.metadata().ok())
        .is_some_and(|folder| folder.uid() == 0 && folder.mode() & 0o022 == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_that_is_there_already_is_closed_to_others_and_a_closed_file_is_not_opened() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mode = || file.path().metadata().unwrap().mode() & 0o777;
        assert!(write(&file, "key", PUBLIC).unwrap() && mode() == 0o644);
        assert!(!write(&file, "key", PRIVATE).unwrap() && mode() == 0o600);
        assert!(!write(&file, "key", PUBLIC).unwrap() && mode() == 0o600);
    }
}
