//! Frees jobs that Slurm would leave COMPLETING for ever.
//!
//! A requeued job completes on the nodes that it has left. If slurmctld restarts or is reconfigured meanwhile, it
//! counts the job's deleted nodes in again, and waits for them too. No command ends that wait. So those nodes are made
//! again for one reconfigure, and then set down, which Slurm takes for their answer. The next plan deletes them.

use oneburst_model::Mark;
use oneburst_planner::Outcome;
use oneburst_slurm::{JobId, Node, NodeChange, Result, Slurm};

/// Reconfigures Slurm, so it is slow. `nodes` are those that exist.
pub async fn free_stranded(slurm: &Slurm, jobs: &[JobId], nodes: &[Node]) -> Outcome {
    super::changes::outcome(use_stand_ins(slurm, jobs, nodes).await, 1)
}

async fn use_stand_ins(slurm: &Slurm, jobs: &[JobId], nodes: &[Node]) -> Result<()> {
    let mut missing = slurm.nodes_given_to(jobs).await?;
    for node in nodes {
        missing.remove(&node.name);
    }
    for name in &missing {
        if slurm.node(name).await?.is_none() {
            slurm.create_stand_in(name).await?;
        }
    }
    // One that times out has mostly taken effect.
    let reconfigured = super::reconfigure::reconfigure(slurm).await;
    for name in &missing {
        // A VM that was only powered off may have come back under that name.
        if slurm.node(name).await?.is_some_and(|node| node.state.future && node.is_abandoned()) {
            slurm.change(&[name], NodeChange::Abandon { reason: Mark::Missing.reason() }).await?;
        }
    }
    reconfigured
}
