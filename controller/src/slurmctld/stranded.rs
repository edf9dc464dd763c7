//! Frees jobs that Slurm would leave COMPLETING for ever.
//!
//! A requeued job completes on the nodes that it has left. If slurmctld restarts or is reconfigured meanwhile, it
//! counts the job's deleted nodes in again, and waits for them too. No command ends that wait. So those nodes are made
//! again for one reconfigure, and then set down, which Slurm takes for their answer. The next plan deletes them.

use oneburst_model::Mark;
use oneburst_planner::Outcome;
use oneburst_slurm::{JobId, NodeChange, Result, SlurmWriter};

/// Reconfigures Slurm, so it is slow.
pub async fn free_stranded(slurm: &SlurmWriter, jobs: &[JobId]) -> Outcome {
    super::changes::outcome(use_stand_ins(slurm, jobs).await, 1)
}

async fn use_stand_ins(slurm: &SlurmWriter, jobs: &[JobId]) -> Result<()> {
    let nodes = slurm.nodes_given_to(jobs).await?;
    for name in &nodes {
        if slurm.node(name).await?.is_none() {
            slurm.create_stand_in(name).await?;
        }
    }
    // A reconfigure that times out has mostly taken effect.
    let reconfigured = super::reconfigure::reconfigure(slurm).await;
    for name in &nodes {
        // A VM that was only powered off may have come back under that name.
        if slurm.node(name).await?.is_some_and(|node| node.state.future && node.is_abandoned()) {
            slurm.change(&[name], NodeChange::Abandon { reason: Mark::Missing.reason() }).await?;
        }
    }
    reconfigured
}
