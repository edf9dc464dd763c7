//! Follows the site's key. A site replaces the file first, and has munged or slurmctld read it later. VMs must change
//! with the daemon, and not with the file.

use oneburst_appliance::files::{self, PRIVATE};
use oneburst_appliance::guest::slurm_key::{self, SlurmKey};
use oneburst_appliance::guest::system::in_run;
use oneburst_appliance::munge::{self, MungeKey};
use oneburst_cluster::Attach;

use super::finding::Finding;
use super::loaded::Loaded;
use super::site_conf::SiteConf;
use crate::slurmctld::identity::Key;

/// Copies that last until the host reboots, for the time between the site's two steps.
const MUNGE_KEY_COPY: &str = "site.key";
/// A credential that munged has made with that key.
const MUNGE_PROOF: &str = "site.proof";
const SLURM_KEY_COPY: &str = "site.slurm-key";

/// What the site's key is called in messages.
pub fn name(uses_auth_slurm: bool) -> &'static str {
    if uses_auth_slurm { "auth/slurm key" } else { "Munge key" }
}

/// Has this process reach munged as the site's Slurm does.
pub fn follow_socket(site: &SiteConf) {
    site.munge_socket().into_iter().for_each(munge::use_socket);
}

/// The key that munged runs with.
pub async fn of_munged(attach: &Attach) -> anyhow::Result<Key> {
    let key = MungeKey::from_file(&attach.munge_key)?;
    let copy = MungeKey::from_file(&in_run(MUNGE_KEY_COPY)).ok();
    if let Some((old, proof)) = copy.zip(std::fs::read_to_string(in_run(MUNGE_PROOF)).ok())
        && (old == key || munge::shares_key(&proof).await?)
    {
        return Ok(Key::Munge(old));
    }
    let proof = munge::make_proof().await?;
    key.copy_to(&in_run(MUNGE_KEY_COPY))?;
    files::write(in_run(MUNGE_PROOF), &proof, PRIVATE)?;
    Ok(Key::Munge(key))
}

/// The key of `auth/slurm` that slurmctld has read, at its start or its last reconfigure.
pub fn of_slurmctld(attach: &Attach, loaded: &Loaded) -> anyhow::Result<Key> {
    // Read before it is compared, so that a file which is replaced in between counts as edited.
    let on_disk = SlurmKey::beside(&attach.slurm_conf);
    let is_edited = slurm_key::FILES.iter().any(|name| loaded.is_edited(&attach.slurm_conf.with_file_name(name)));
    if is_edited && let Ok(old) = SlurmKey::from_file(&in_run(SLURM_KEY_COPY)) {
        return Ok(Key::Slurm(old));
    }
    let key = on_disk?;
    key.copy_to(&in_run(SLURM_KEY_COPY))?;
    Ok(Key::Slurm(key))
}

/// Why VMs could not be given the site's key.
pub async fn obstacle(attach: &Attach, site: &SiteConf) -> Option<Finding> {
    if site.uses_auth_slurm() {
        let finding = Finding::obstacle("authentication", SlurmKey::beside(&site.path).err()?);
        return Some(finding.advising("Put slurm.key or slurm.jwks beside slurm.conf. A link to it will do."));
    }
    follow_socket(site);
    if let Err(error) = MungeKey::from_file(&attach.munge_key) {
        return Some(Finding::obstacle("munge", error).advising("Name the site's Munge key in `munge_key`."));
    }
    let finding = Finding::obstacle("munge", munge::make_proof().await.err()?);
    Some(finding.advising("See that munged runs, and that `munge` and `unmunge` are in /usr/bin or /usr/local/bin."))
}

pub fn forget() {
    for name in [MUNGE_KEY_COPY, MUNGE_PROOF, SLURM_KEY_COPY] {
        std::fs::remove_file(in_run(name)).ok();
    }
}
