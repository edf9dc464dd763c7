//! Finds jobs that have ended on this node, and that a slurmctld which crashed still takes for running.
//!
//! Slurm notices when the node registers. The roll call makes each node do that by resuming it, but not one that is
//! drained for a reason of its own, which would keep its VM and the job for up to half an hour.

use std::time::Duration;

use oneburst_model::Mark;
use oneburst_slurm::{Node, Result};
use tokio::time::Instant;

use crate::membership::slurm;
use crate::strays::jobs_with_steps;

/// Longer than the roll call, and than a job's end takes to reach slurmctld.
const FIRST_PATIENCE: Duration = Duration::from_secs(25);

#[derive(Default)]
pub struct Ghosts {
    seen_since: Option<Instant>,
    registrations: u32,
}

impl Ghosts {
    /// Says yes less and less often while that does not help.
    pub async fn call_for_a_registration(&mut self, node: &Node) -> Result<bool> {
        let may_have_one = node.state.drain && node.allocated.cpus > 0 && node.mark() != Some(Mark::RollCall);
        if !may_have_one || slurm().scripts_on(&node.name).await?.is_subset(&jobs_with_steps()) {
            *self = Self::default();
            return Ok(false);
        }
        let is_due = self.seen_since.get_or_insert_with(Instant::now).elapsed()
            > FIRST_PATIENCE * (1 << self.registrations.min(6));
        self.registrations += u32::from(is_due);
        Ok(is_due)
    }
}
