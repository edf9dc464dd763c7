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
        let Some(node) = slurm.node(name).await? else { continue };
        if node.state.future && node.is_abandoned() {
            slurm.change(&[name], NodeChange::Abandon { reason: Mark::Missing.reason() }).await?;
        } else if node.state.down && node.tag().is_some() {
            // This one is counted in again too. Slurm ignores a change that leaves its state and reason as they are.
            for reason in [&format!("{} (again)", node.reason), &node.reason] {
                slurm.change(&[name], NodeChange::Down { reason }).await?;
            }
        }
    }
    reconfigured?;
    // A job whose nodes were all down has ended its wait in the reconfigure itself. Slurm then keeps those nodes, and
    // would give their addresses to the next run's srun, until it loads its state again.
    if slurm.any_has_kept_its_nodes(jobs).await? {
        super::reconfigure::reconfigure(slurm).await?;
    }
    Ok(())
}
