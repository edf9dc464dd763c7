//! Takes a node out of Slurm so that its jobs are requeued.

use anyhow::Context;
use oneburst_model::Mark;
use oneburst_slurm::{Node, NodeChange, Result};

use crate::membership::{self, Membership, slurm};

const LEFT: &str = "has left the cluster";

/// Must run before anything signals the jobs: one that ends of a SIGTERM has FAILED, and is not requeued.
pub async fn leave() -> anyhow::Result<()> {
    let Some(member) = Membership::load() else {
        tracing::info!("this VM has not joined a cluster, so there is nothing to leave");
        return Ok(());
    };
    membership::mark_as_leaving()?;
    let gone = async {
        match slurm().node(&member.node).await? {
            Some(node) if node.state.rebooting => Ok("keeps its record, since Slurm has asked it to reboot"),
            Some(node) if node.tag().as_ref() == Some(&member.tag) => {
                evict(&node, true, Jobs::MayRun).await.map(|()| LEFT)
            }
            _ => Ok(LEFT),
        }
    };
    let outcome =
        gone.await.with_context(|| format!("cannot take {} out of Slurm; the controller will", member.node))?;
    tracing::info!("{} {outcome}", member.node);
    Ok(())
}

#[derive(Clone, Copy)]
pub enum Jobs {
    MayRun,
    /// The jobs ended with an earlier boot, or with another VM.
    Gone,
}

/// Sets a node down, which requeues its jobs, and deletes it if nothing is lost by that.
///
/// With `same_vm` an administrator's drain is kept, since it is about this very machine.
pub async fn evict(node: &Node, same_vm: bool, jobs: Jobs) -> Result<()> {
    let slurm = slurm();
    let keeps_drain = same_vm && node.set_by_administrator();
    let keeps_reason = keeps_drain || (same_vm && node.mark() == Some(Mark::Terminating));
    let reason = if keeps_reason { &node.reason } else { Mark::Left.reason() };
    // A node that is only down returns to service at the next word from its slurmd.
    slurm.change(&[&node.name], NodeChange::Drain { reason }).await?;
    let down = match jobs {
        Jobs::MayRun => NodeChange::Down { reason },
        Jobs::Gone => NodeChange::Abandon { reason },
    };
    slurm.change(&[&node.name], down).await?;
    // Slurm purges a reservation that loses its last node.
    if keeps_drain || slurm.reservations().await?.iter().any(|it| it.nodes.contains(node.name.as_str())) {
        return Ok(());
    }
    // A job that requires the node would fail without it. The controller sees to those before it terminates a VM.
    let is_unplanned_shutdown = matches!(jobs, Jobs::MayRun) && node.mark() != Some(Mark::Terminating);
    if is_unplanned_shutdown && slurm.is_required(&node.name).await? {
        return Ok(());
    }
    match slurm.change(&[&node.name], NodeChange::Delete).await {
        // The controller was quicker.
        Err(error) if error.says("Invalid node name") => Ok(()),
        deleted => deleted,
    }
}
