//! Keeps new jobs off this node while it has steps of a job that a crashed slurmctld has forgotten.
//!
//! slurmd kills every step of such a job until none is left, and a step that ended while slurmctld was down lingers for
//! a minute. If the job started here again meanwhile, it would be killed too, and have FAILED.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use oneburst_slurm::{JobId, NodeName, Result};
use tokio::time::Instant;

use crate::membership::slurm;

/// slurmd looks for steps every ten seconds, and stops at the first look that finds none.
const LAST_LOOK: Duration = Duration::from_secs(11);

#[derive(Default)]
pub struct Strays {
    seen_at: Option<Instant>,
}

impl Strays {
    pub async fn are_gone(&mut self, node: &NodeName) -> Result<bool> {
        let here = jobs_with_steps();
        if !here.is_empty() && !here.is_subset(&slurm().jobs_on(node).await?) {
            self.seen_at = Some(Instant::now());
        }
        Ok(self.seen_at.is_none_or(|at| at.elapsed() > LAST_LOOK))
    }
}

/// The jobs that have steps here, by titles such as `slurmstepd: [12.batch]`. Users' own processes can have any title.
pub fn jobs_with_steps() -> BTreeSet<JobId> {
    let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let of_root = processes.filter(|process| process.metadata().is_ok_and(|it| it.uid() == 0));
    let titles = of_root.filter_map(|process| std::fs::read_to_string(process.path().join("cmdline")).ok());
    titles.filter_map(|title| title.strip_prefix("slurmstepd: [")?.split_once('.')?.0.parse().ok()).map(JobId).collect()
}
