//! What a login node has that a worker has not: the shared host key, and copies of the controller's files.
//!
//! The copies are what Slurm's commands, `status`, `why` and the greeting read. A report that is for one user on the
//! controller is for that user here.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use oneburst_appliance::files::{self, PRIVATE, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::guest::sshd::{self, HOST_KEY};
use oneburst_appliance::guest::system;
use oneburst_appliance::{GREETING_FILE, Result, clock, private_reports};
use oneburst_model::site_slurm::CONF_DIR;
use ssh_key::LineEnding;

const BOOT_FILE: &str = "boot.json";

/// A number for this boot, which an agent that restarts finds again: the time at which the first one started.
pub fn boot_id() -> Option<u64> {
    let path = system::in_run(BOOT_FILE);
    system::load(&path).or_else(|| {
        let id = clock::wall().0;
        system::save(&path, &id).ok().map(|()| id)
    })
}

/// Makes the key that the `seed` stands for this VM's only one.
pub async fn install_host_key(seed: &str) -> anyhow::Result<()> {
    let key = oneburst_cluster::key_of_seed(seed);
    files::write(format!("{HOST_KEY}.pub"), key.public_key().to_openssh()? + "\n", PUBLIC)?;
    let is_new = files::write(HOST_KEY, key.to_openssh(LineEnding::LF)?.as_bytes(), PRIVATE)?;
    sshd::configure("oneburst-host-key.conf", Some(&format!("HostKey {HOST_KEY}\n"))).await?;
    if is_new {
        sshd::reload().await?;
    }
    Ok(())
}

/// Brings this VM's copies up to date. A path that is none of the expected ones is skipped.
pub fn write_files(texts: &BTreeMap<PathBuf, String>) -> Result<()> {
    for (path, text) in texts.iter().filter(|(path, _)| is_public(path)) {
        if let Some(folder) = path.parent().filter(|folder| !folder.exists()) {
            files::make_dir(folder, PUBLIC_DIR)?;
        }
        files::write(path, text, PUBLIC)?;
    }
    for report in private_reports::NAMES {
        let by_user = texts.iter().filter_map(|(path, text)| Some((owner_of(path, report)?, text.clone())));
        private_reports::write(report, &by_user.collect())?;
    }
    Ok(())
}

fn is_public(path: &Path) -> bool {
    let reports = [system::in_run("status.json"), system::in_run("why.json"), GREETING_FILE.into()];
    let is_slurms = path.parent() == Some(Path::new(CONF_DIR)) && path.file_name().is_some();
    is_slurms || reports.iter().any(|report| report == path)
}

/// The user whose private `report` that path holds.
fn owner_of(path: &Path, report: &str) -> Option<u32> {
    let uid = path.file_name()?.to_str()?.split('.').next()?.parse().ok()?;
    (path == private_reports::path(report, uid)).then_some(uid)
}
