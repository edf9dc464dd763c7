//! The key with which Slurm on this VM makes and checks credentials: munged's, or slurmd's own under `auth/slurm`.

use oneburst_appliance::Result;
use oneburst_appliance::guest::slurm_key::{self, SlurmKey};
use oneburst_appliance::munge::{self, MungeKey};

use crate::shared::Assigned;

/// Puts the assigned key in place, and says whether that is a new one, so that a running slurmd must start again.
/// A site's key also opens the site's own nodes, and a cloud may keep a VM's disk, so that key stays in memory.
pub async fn install(assigned: &Assigned) -> Result<bool> {
    let key = &assigned.settings.munge_key;
    match &assigned.settings.site_slurm {
        None => MungeKey::from_attribute(key)?.install().await,
        Some(site) if site.uses_auth_slurm() => {
            munge::forget_key_in_memory().await?;
            SlurmKey::from_attribute(key)?.install_in_memory()
        }
        Some(_) => {
            slurm_key::forget()?;
            MungeKey::from_attribute(key)?.install_in_memory().await
        }
    }
}

/// Starts munged if it is needed and has ended.
pub async fn keep_usable() -> Result<()> {
    if slurm_key::is_in_memory() { Ok(()) } else { munge::keep_running().await }
}

/// Gives up a site's key.
pub async fn forget() -> Result<()> {
    slurm_key::forget()?;
    munge::forget_key_in_memory().await
}
