//! Frees jobs that Slurm would leave COMPLETING for ever.
//!
//! A requeued job completes on the nodes that it has left. If slurmctld restarts or is reconfigured meanwhile, it counts
//! the job's deleted nodes in again, and waits for them too. No command ends that wait. So those nodes are made again
//! for one reconfigure, and then set down, which Slurm takes for their answer.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use oneburst_appliance::Mark;
use oneburst_slurm::{Job, JobId, JobState, NodeChange, NodeName, Result, Slurm};
use tokio::time::Instant;

use crate::snapshot::Queue;

/// A slow `EpilogSlurmctld` looks the same, so each try waits longer than the last.
const FIRST_PAUSE: Duration = Duration::from_secs(5);

/// When to try next for each job, and the pause before that.
#[derive(Default)]
pub struct Stranded(HashMap<JobId, (Instant, Duration)>);

impl Stranded {
    pub fn due(&mut self, queue: &Queue) -> Vec<JobId> {
        let (earlier, now, mut due) = (std::mem::take(&mut self.0), Instant::now(), Vec::new());
        for job in queue.jobs.iter().filter(|job| is_stranded(job, queue)) {
            let (mut at, mut pause) = earlier.get(&job.id).copied().unwrap_or((now + FIRST_PAUSE, FIRST_PAUSE));
            if at <= now {
                due.push(job.id);
                pause *= 4;
                at = now + pause;
            }
            self.0.insert(job.id, (at, pause));
        }
        due
    }
}

/// The queue has no FUTURE node, so this also finds a job that an interrupted try has left on its stand-ins.
fn is_stranded(job: &Job, queue: &Queue) -> bool {
    let exists = |name: &String| queue.nodes.iter().any(|node| node.name.as_str() == name);
    job.state == JobState::Passing && &*job.reason == "NodeDown" && !job.nodes.iter().any(exists)
}

pub async fn free(slurm: &Slurm, jobs: &[JobId]) -> Result<()> {
    jobs.iter().for_each(|job| tracing::info!("freeing job {job}: Slurm waits for it to end on a deleted node"));
    let given = slurm.nodes_given_to(jobs).await?;
    let known: HashSet<_> = slurm.nodes().await?.into_iter().map(|node| node.name).collect();
    let missing: Vec<_> = given.iter().filter(|name| !known.contains(*name)).collect();
    for name in &missing {
        if slurm.node(name).await?.is_none() {
            slurm.create_stand_in(name).await?;
        }
    }
    // One that times out has mostly taken effect.
    let reconfigured = slurm.reconfigure().await;
    for name in missing {
        remove_stand_in(slurm, name).await?;
    }
    reconfigured
}

async fn remove_stand_in(slurm: &Slurm, name: &NodeName) -> Result<()> {
    // A VM that was only powered off may have come back under that name.
    if slurm.node(name).await?.is_some_and(|node| node.state.future && node.is_abandoned()) {
        slurm.change(&[name], NodeChange::Abandon { reason: Mark::Missing.reason() }).await?;
        slurm.change(&[name], NodeChange::Delete).await?;
    }
    Ok(())
}
