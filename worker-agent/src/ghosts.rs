//! Finds batch jobs that Slurm takes for running on this node, and that are not here.
//!
//! A slurmctld that crashed forgets a job's end, and a launch can be lost while the Munge key changes. Slurm notices when
//! the node next registers, which can be half an hour later. Until then the job waits, and keeps its VM.

use std::collections::BTreeSet;
use std::time::Duration;

use oneburst_model::Mark;
use oneburst_slurm::{JobId, Node, Result};
use tokio::time::Instant;

use crate::membership::slurm;
use crate::strays::jobs_with_steps;

/// Longer than a job's launch or its end takes to arrive.
const FIRST_PAUSE: Duration = Duration::from_secs(15);
const MOST_DOUBLINGS: u32 = 5;

#[derive(Default)]
pub struct Ghosts {
    looked_at: Option<Instant>,
    looks: u32,
    /// The jobs that were missing at the last look.
    suspects: BTreeSet<JobId>,
}

impl Ghosts {
    /// Whether a job has been missing at two looks in a row. A node that is busy with its jobs asks Slurm nothing, and
    /// one that only has a share in others' asks less and less often.
    pub async fn call_for_a_registration(&mut self, node: &Node) -> Result<bool> {
        let could_use_one = node.allocated.cpus > 0 && node.mark() != Some(Mark::RollCall);
        if !could_use_one || !(node.state.drain || jobs_with_steps().is_empty()) {
            *self = Self::default();
            return Ok(false);
        }
        let pause = FIRST_PAUSE * if self.suspects.is_empty() { 1 << self.looks.min(MOST_DOUBLINGS) } else { 1 };
        if self.looked_at.get_or_insert_with(Instant::now).elapsed() < pause {
            return Ok(false);
        }
        let missing = &slurm().scripts_on(&node.name).await? - &jobs_with_steps();
        let is_certain = !missing.is_disjoint(&self.suspects);
        let suspects = if is_certain { BTreeSet::new() } else { missing };
        *self = Self { looked_at: Some(Instant::now()), looks: self.looks + 1, suspects };
        Ok(is_certain)
    }
}
