//! Keeps new jobs off the nodes until a slurmctld that has just started knows what runs there.
//!
//! slurmctld saves its state every five seconds, so after a crash it has forgotten some starts and ends. It would start
//! such a job again on a node that has just killed its first run, which makes it FAIL. And it would take a job that has
//! ended for a running one until the node next registers, half an hour later.

use std::time::Duration;

use oneburst_appliance::{Mark, NodeTag};
use oneburst_slurm::{Node, NodeChange, Result, Slurm};

use crate::config::written::SlurmFiles;

const LONGEST: Duration = Duration::from_secs(120);

pub async fn begin(slurm: &Slurm) -> Result<()> {
    let nodes = slurm.nodes().await?;
    let in_service = |node: &&Node| NodeTag::of(node).is_some() && !node.state.drain && !node.state.down;
    let names: Vec<_> = nodes.iter().filter(in_service).map(|node| &node.name).collect();
    if !names.is_empty() {
        tracing::info!("slurmctld has started, so no job starts until the nodes have said what they run");
    }
    slurm.change(&names, NodeChange::Drain { reason: Mark::RollCall.reason() }).await
}

/// Slurm misses no job until `BatchStartTimeout` and ten seconds have passed since it loaded its state.
pub fn duration(files: &SlurmFiles) -> Duration {
    let timeout = files.values_of("BatchStartTimeout").last().and_then(|seconds| seconds.parse::<u16>().ok());
    Duration::from_secs(u64::from(timeout.unwrap_or(10)) + 12).min(LONGEST)
}

/// A resume makes each node register, and Slurm then requeues the jobs that are not there.
pub async fn end(slurm: &Slurm, nodes: &[Node]) -> Result<()> {
    let called = nodes.iter().filter(|node| Mark::of(node) == Some(Mark::RollCall));
    slurm.change(&called.map(|node| &node.name).collect::<Vec<_>>(), NodeChange::Resume).await
}
