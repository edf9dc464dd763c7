//! Puts [`ISOLATION`] in force on a cluster that began without it, at a moment when no job runs.
//!
//! A job that started before has no extern step and no mount namespace, so each later step of it would fail.

use std::time::Duration;

use oneburst_slurm::{Slurm, SlurmWriter};
use tokio::time::Instant;

use crate::config::job_settings::{ISOLATION, has_isolation};
use crate::config::slurm_files::SlurmFiles;

const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// Keeps jobs from starting during the change. It ends by itself, so an agent that dies leaves nothing closed.
const RESERVATION: &str = "oneburst-job-isolation";
const RESERVATION_MINUTES: &str = "1";
/// How long workers get to take the new files once slurmctld has.
const WORKERS_DELAY: Duration = Duration::from_secs(3);

pub enum JobIsolation {
    /// Jobs may be running that started without it.
    Deferred {
        checked_at: Option<Instant>,
    },
    /// It is in the configuration, and the reservation holds jobs back until workers have that.
    Changing {
        in_force_since: Option<Instant>,
    },
    On,
}

impl JobIsolation {
    /// `on_disk` are the files that were last written. A new cluster has none, and no job.
    pub fn new(on_disk: &SlurmFiles) -> Self {
        if !on_disk.has_main() || has_isolation(on_disk) { Self::On } else { Self::Deferred { checked_at: None } }
    }

    /// What is to go into slurm.conf.
    pub fn settings(&self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Deferred { .. } => &[],
            Self::Changing { .. } | Self::On => &ISOLATION,
        }
    }

    /// Takes the next step, if it is due. `in_force` are the files that slurmctld runs with.
    pub async fn advance(&mut self, slurm: &SlurmWriter, in_force: &SlurmFiles) {
        match self {
            Self::Deferred { checked_at } if checked_at.is_none_or(|at| at.elapsed() > CHECK_INTERVAL) => {
                if checked_at.replace(Instant::now()).is_none() {
                    tracing::info!("each job will have its own /tmp from the first moment at which no job runs");
                }
                if hold_jobs_back(slurm).await {
                    tracing::info!("no job runs, so from now on each job has its own /tmp and adopts its SSH sessions");
                    *self = Self::Changing { in_force_since: None };
                }
            }
            Self::Changing { in_force_since } if has_isolation(in_force) => {
                let since = *in_force_since.get_or_insert_with(Instant::now);
                if since.elapsed() > WORKERS_DELAY {
                    release_jobs(slurm).await;
                    *self = Self::On;
                }
            }
            _ => {}
        }
    }
}

async fn no_job_runs(slurm: &Slurm) -> bool {
    slurm.has_started_jobs().await.is_ok_and(|has_any| !has_any)
}

/// Says whether no job runs, and none can start.
async fn hold_jobs_back(slurm: &SlurmWriter) -> bool {
    if !no_job_runs(slurm).await {
        return false;
    }
    let reservation = [
        ("ReservationName", RESERVATION),
        ("Nodes", "ALL"),
        ("Users", "root"),
        ("StartTime", "now"),
        ("Duration", RESERVATION_MINUTES),
        ("Flags", "MAINT,IGNORE_JOBS"),
    ];
    if slurm.reserve(&reservation).await.is_err() {
        // Slurm refuses it if there is no node, and then no job can start either.
        return slurm.nodes().await.is_ok_and(|nodes| nodes.is_empty());
    }
    let is_idle = no_job_runs(slurm).await;
    if !is_idle {
        release_jobs(slurm).await;
    }
    is_idle
}

async fn release_jobs(slurm: &SlurmWriter) {
    // If this fails, the reservation was never made, or ends within a minute.
    slurm.cancel_reservation(RESERVATION).await.ok();
}
