//! Keeps new jobs off a node whose GPU has failed. Those that run there go on.

use oneburst_model::Mark;
use oneburst_slurm::{Node, NodeChange, Result};

use crate::hardware::GpuFault;
use crate::membership::slurm;

/// Drains the node, unless it is out of service for a reason that will last.
pub async fn quarantine(node: &Node, fault: &GpuFault) -> Result<()> {
    let is_out = node.state.drain || node.state.down;
    if is_out && !matches!(node.mark(), Some(Mark::Joining | Mark::Idle | Mark::RollCall | Mark::Clearing)) {
        return Ok(());
    }
    tracing::warn!("draining {}, because {fault}", node.name);
    // Slurm's own complaints about GPUs begin so, and the controller replaces a VM for those.
    let reason = format!("gres/gpu: {fault}");
    slurm().change(&[&node.name], NodeChange::Drain { reason: &reason }).await
}
