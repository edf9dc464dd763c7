//! Drains this node when one of its GPUs fails. The jobs that run here go on.
//!
//! This is one of the worker's two writes to Slurm. It does not go through the controller's agent, since every job that
//! started here while that was down would fail.

use std::convert::Infallible;
use std::time::Duration;

use oneburst_appliance::clock::next_tick;
use oneburst_model::Mark;
use oneburst_slurm::{NodeChange, Result, SlurmWriter};
use tokio::time::{sleep, sleep_until};

use crate::hardware::{GpuFault, GpuWatch};
use crate::membership::{Membership, slurm};
use crate::obstacle::ErrorLog;
use crate::shared::Shared;

const HEALTH_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// While a fault lasts the drain is checked this often, since someone may resume the node, or Slurm may lose it.
const DRAIN_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Does nothing until this VM is a node with GPUs.
pub async fn drain_on_fault(shared: &Shared) -> Infallible {
    let mut status = shared.status.subscribe();
    status.wait_for(|status| status.hardware.as_ref().is_some_and(|shape| shape.gpu_count(None) > 0)).await.ok();
    let gpus = GpuWatch::start(Membership::load().map_or(0, |member| member.physical_gpus()));
    let mut fault_log = ErrorLog::default();
    loop {
        let fault = gpus.fault();
        shared.update_status(|status| status.has_gpu_fault = fault.is_some());
        let Some(fault) = fault else {
            fault_log.clear();
            sleep_until(next_tick(HEALTH_POLL_INTERVAL)).await;
            continue;
        };
        fault_log.error(format!("{fault}; see what nvidia-smi says"));
        if let Err(error) = drain(&fault).await {
            tracing::warn!("cannot drain this node yet: {error}");
        }
        sleep(DRAIN_CHECK_INTERVAL).await;
    }
}

/// Drains the node, unless it is out of service for a reason that will last.
async fn drain(fault: &GpuFault) -> Result<()> {
    let Some(member) = Membership::load() else { return Ok(()) };
    let Some(node) = member.own_node().await? else { return Ok(()) };
    let is_out = node.state.drain || node.state.down;
    if is_out && !matches!(node.mark(), Some(Mark::Joining | Mark::Idle | Mark::RollCall | Mark::Clearing)) {
        return Ok(());
    }
    tracing::warn!("draining {}, because {fault}", node.name);
    // Slurm's own complaints about GPUs begin so, and the controller replaces a VM for those.
    let reason = format!("gres/gpu: {fault}");
    SlurmWriter::new(slurm()).change(&[&node.name], NodeChange::Drain { reason: &reason }).await
}
