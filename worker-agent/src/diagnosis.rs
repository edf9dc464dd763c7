//! Finds out why slurmd does not start or register.

use oneburst_appliance::daemon::Daemon;
use oneburst_slurm::Version;

use crate::connection::dial;
use crate::membership::slurm;
use crate::obstacle::Obstacle;
use crate::shared::{Assigned, Shared};

pub async fn check_slurmctld_port(assigned: &Assigned) -> Result<(), Obstacle> {
    let address = assigned.slurmctld_address();
    dial::connect(address).await.map(drop).map_err(|cause| Obstacle::PortClosed { address, cause })
}

/// The causes that slurmd's own words would hide: slurmctld refuses a newer Slurm just as it does a wrong clock.
pub async fn known_cause(assigned: &Assigned, shared: &Shared) -> Option<Obstacle> {
    if let Err(closed) = check_slurmctld_port(assigned).await {
        return Some(closed);
    }
    if let Some(Err(skew)) = shared.controller_clock.get().map(|clock| clock.check_skew()) {
        return Some(skew);
    }
    newer_slurm(assigned).await
}

pub async fn newer_slurm(assigned: &Assigned) -> Option<Obstacle> {
    let own = own_release(Some(assigned)).await.ok()?;
    let (year, month) = assigned.settings.slurm_release;
    let controllers = Version::new(year, month);
    (own > controllers).then_some(Obstacle::NewerSlurm { own, controllers })
}

/// The release of this VM's Slurm. Without a site's slurm.conf here, `squeue -V` would ask slurmctld, which may refuse.
pub async fn own_release(assigned: Option<&Assigned>) -> oneburst_slurm::Result<Version> {
    if assigned.is_some_and(|assigned| assigned.settings.site_slurm.is_some()) {
        slurm().client_version().await
    } else {
        Version::installed("slurmd").await
    }
}

/// What a slurmd that has ended gave as the reason. If it logged none, it is run once more to see what it prints.
pub async fn why_it_ended(slurmd: &Daemon) -> String {
    match slurmd.last_complaint() {
        Some(complaint) => complaint,
        None => slurmd.complaint_in_the_foreground().await.unwrap_or_else(|| "it has ended with no error".to_owned()),
    }
}
