//! Follows the site's Munge key. A site replaces the file first and restarts munged later, and VMs must change with
//! munged.

use std::path::{Path, PathBuf};

use oneburst_appliance::RUN_DIR;
use oneburst_appliance::files::{self, PRIVATE};
use oneburst_appliance::munge::{self, MungeKey};

use super::site_conf::SiteConf;

/// Has this process reach munged as the site's Slurm does.
pub fn follow_socket(site: &SiteConf) {
    let mut options = site.get("AuthInfo").unwrap_or_default().split(',');
    let socket =
        options.find_map(|option| option.strip_prefix("socket=").or(option.starts_with('/').then_some(option)));
    socket.into_iter().for_each(munge::use_socket);
}

/// Copies that last until the host reboots, for an agent that starts between the two steps.
fn copies() -> [PathBuf; 2] {
    ["site.key", "site.proof"].map(|name| Path::new(RUN_DIR).join(name))
}

/// The key that munged runs with, and a credential that it has made with it.
pub async fn in_force(file: &Path, known: Option<(MungeKey, String)>) -> anyhow::Result<(MungeKey, String)> {
    let [key_copy, proof_copy] = copies();
    let key = MungeKey::from_file(file)?;
    let copied = || MungeKey::from_file(&key_copy).ok().zip(std::fs::read_to_string(&proof_copy).ok());
    if let Some((old, proof)) = known.or_else(copied)
        && (old == key || munge::shares_key(&proof).await?)
    {
        return Ok((old, proof));
    }
    let proof = munge::make_proof().await?;
    key.copy_to(&key_copy)?;
    files::write(proof_copy, &proof, PRIVATE)?;
    Ok((key, proof))
}

pub fn forget() {
    copies().iter().for_each(|path| drop(std::fs::remove_file(path)));
}
