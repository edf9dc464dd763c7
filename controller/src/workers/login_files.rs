//! The controller's files of which login nodes keep copies: what Slurm's commands, `status`, `why` and the greeting read.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use oneburst_appliance::{GREETING_FILE, RUN_DIR, private_reports};
use oneburst_model::site_slurm::CONF_DIR;

/// Enough for the reasons of some 500,000 waiting jobs. The owner of a private report can make it grow.
const MAX_FILE_BYTES: u64 = 8 << 20;

pub(super) type LoginFiles = BTreeMap<PathBuf, String>;

/// Reads the files that every user may read, and the private reports, which a login node gives to their owners alone.
pub(super) fn read() -> LoginFiles {
    let slurm_files = std::fs::read_dir(CONF_DIR).into_iter().flatten().flatten().map(|entry| entry.path());
    let reports = [private_reports::STATUS, private_reports::WHY].map(|name| Path::new(RUN_DIR).join(name));
    let public = slurm_files.chain(reports).chain([GREETING_FILE.into()]).filter(|path| is_public(path));
    let private = private_reports::NAMES
        .into_iter()
        .flat_map(|name| private_reports::owners(name).map(move |uid| private_reports::path(name, uid)));
    public.chain(private).filter_map(|path| Some((path.clone(), read_text(&path)?))).collect()
}

fn is_public(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_file() && metadata.mode() & 0o004 != 0)
}

/// `None` for a file that has gone since it was listed, or is not text.
fn read_text(path: &Path) -> Option<String> {
    let mut text = String::new();
    File::open(path).ok()?.take(MAX_FILE_BYTES).read_to_string(&mut text).ok()?;
    Some(text)
}
