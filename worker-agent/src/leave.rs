//! `oneburst-worker leave`: takes this node out of Slurm at shutdown, so that its jobs are requeued.
//!
//! This is one of the worker's two writes to Slurm. It does not go through the controller's agent, since it must be
//! done before anything signals the jobs: one that ends of a SIGTERM has FAILED, and is not requeued.

use anyhow::Context;
use oneburst_model::Mark;
use oneburst_slurm::{Node, NodeChange, Result, SlurmWriter};

use crate::membership::{self, Membership, slurm};

pub async fn leave() -> anyhow::Result<()> {
    let Some(member) = Membership::load() else {
        tracing::info!("this VM has not joined a cluster, so there is nothing to leave");
        return Ok(());
    };
    membership::mark_as_leaving()?;
    let failure = || format!("cannot take {} out of Slurm; the controller will", member.node);
    match member.own_node().await.with_context(failure)? {
        Some(node) if node.state.rebooting => {
            tracing::info!("{} keeps its record, since Slurm has asked it to reboot", member.node);
            return Ok(());
        }
        Some(node) => remove(&node).await.with_context(failure)?,
        None => {}
    }
    tracing::info!("{} has left the cluster", member.node);
    Ok(())
}

/// Sets the node down, which requeues its jobs, and deletes it if nothing is lost by that.
async fn remove(node: &Node) -> Result<()> {
    let slurm = SlurmWriter::new(slurm());
    let is_terminating = node.mark() == Some(Mark::Terminating);
    let reason = if is_terminating || node.set_by_administrator() { &node.reason } else { Mark::Left.reason() };
    // A node that is only down returns to service at the next word from its slurmd.
    slurm.change(&[&node.name], NodeChange::Drain { reason }).await?;
    slurm.change(&[&node.name], NodeChange::Down { reason }).await?;
    // An administrator's drain is about this very machine, so it is kept for the next boot.
    if node.set_by_administrator() {
        return Ok(());
    }
    // Slurm purges a reservation that loses its last node.
    if slurm.reservations().await?.iter().any(|reservation| reservation.nodes.contains(node.name.as_str())) {
        return Ok(());
    }
    // A job that requires the node would fail without it. The controller sees to those before it terminates a VM.
    if !is_terminating && slurm.is_required(&node.name).await? {
        return Ok(());
    }
    match slurm.change(&[&node.name], NodeChange::Delete).await {
        // The controller was quicker.
        Err(error) if error.says("Invalid node name") => Ok(()),
        deleted => deleted,
    }
}
