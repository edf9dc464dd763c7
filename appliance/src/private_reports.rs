//! The parts of the controller's reports that only one user may read, in files named `UID.NAME`.
//!
//! Root's are the whole of `status` and `why`, where the public files leave something out. Another user's has the
//! reasons for which that user's jobs wait. Login nodes keep copies.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::files::{self, Access};
use crate::{Error, RUN_DIR, Result};

/// Users can open their own files, and cannot list whose are there.
const UNLISTED_DIR: Access = Access { mode: 0o711, owner: None };

/// The reports that there are.
pub const NAMES: [&str; 3] = [STATUS, WHY, OWN_REASONS];
pub const STATUS: &str = "status.json";
pub const WHY: &str = "why.json";
/// One user's waiting jobs, under each reason to wait.
pub const OWN_REASONS: &str = "reasons.json";

/// The text of one report, for each user id.
pub type ByUser = BTreeMap<u32, String>;

pub fn dir() -> PathBuf {
    Path::new(RUN_DIR).join("private")
}

pub fn path(name: &str, uid: u32) -> PathBuf {
    dir().join(format!("{uid}.{name}"))
}

/// The users who have that report.
pub fn owners(name: &str) -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir(dir()).into_iter().flatten().flatten();
    entries.filter_map(move |entry| entry.file_name().to_str()?.strip_suffix(name)?.strip_suffix('.')?.parse().ok())
}

/// Gives each of these users that text, and takes the report away from all others.
pub fn write(name: &str, texts: &ByUser) -> Result<()> {
    for uid in owners(name).filter(|uid| !texts.contains_key(uid)) {
        std::fs::remove_file(path(name, uid)).map_err(Error::on("remove", path(name, uid)))?;
    }
    if !texts.is_empty() {
        files::make_dir(dir(), UNLISTED_DIR)?;
    }
    texts.iter().try_for_each(|(uid, text)| files::write_for_user(&path(name, *uid), text.as_bytes(), *uid).map(drop))
}
