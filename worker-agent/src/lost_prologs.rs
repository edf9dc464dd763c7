//! Frees jobs that wait for a prolog which this node was never sent.
//!
//! With `PrologFlags=Contain`, slurmctld sends each node a job's prolog once, as it starts the job. If slurmctld crashes
//! or is reconfigured at that moment, the job stays RUNNING with the reason `Prolog`, and Slurm never notices.

use std::collections::BTreeSet;
use std::time::Duration;

use oneburst_model::job_hooks;
use oneburst_slurm::{JobId, Node, Result};
use tokio::time::Instant;

use crate::membership::slurm;
use crate::strays::jobs_with_steps;

/// Longer than a prolog takes to arrive.
const CHECK_INTERVAL: Duration = Duration::from_secs(15);
/// A node that runs other jobs asks Slurm this seldom.
const BUSY_CHECK_INTERVAL: Duration = Duration::from_secs(60);
const NOTICE: &str = "slurmctld restarted as it started this job, and the launch was lost. Submit the job again";

#[derive(Default)]
pub struct LostPrologs {
    checked_at: Option<Instant>,
    /// The jobs that waited in vain at the last check.
    suspects: BTreeSet<JobId>,
}

impl LostPrologs {
    /// Requeues each job that has waited in vain at two checks in a row, or cancels it if it cannot be requeued.
    pub async fn free_jobs(&mut self, node: &Node) -> Result<()> {
        if node.allocated.cpus == 0 {
            *self = Self::default();
            return Ok(());
        }
        let elapsed = self.checked_at.get_or_insert_with(Instant::now).elapsed();
        if elapsed < CHECK_INTERVAL
            || (elapsed < BUSY_CHECK_INTERVAL && self.suspects.is_empty() && !jobs_with_steps().is_empty())
        {
            return Ok(());
        }
        self.checked_at = Some(Instant::now());
        let waiting = slurm().jobs_awaiting_prolog(&node.name).await?;
        // A prolog that has ended leaves an extern step, so the steps are listed last.
        let missing = if slurmd_runs_a_script() { BTreeSet::new() } else { &waiting - &jobs_with_steps() };
        let lost = &missing & &self.suspects;
        self.suspects = &missing - &lost;
        if lost.is_empty() || !slurm().settings().await?.get("PrologFlags").is_some_and(job_hooks::contains_jobs) {
            return Ok(());
        }
        for job in lost {
            tracing::warn!("the launch of job {job} has not reached this node, so the job is requeued or cancelled");
            slurm().requeue_or_cancel(job, &node.name, NOTICE).await?;
        }
        Ok(())
    }
}

/// Prologs and epilogs are slurmd's only children: its steps detach from it.
fn slurmd_runs_a_script() -> bool {
    let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let statuses: Vec<_> = processes.filter_map(|it| std::fs::read_to_string(it.path().join("status")).ok()).collect();
    let field = |status: &str, key: &str| {
        status.lines().find_map(|line| Some(line.strip_prefix(key)?.split_whitespace().next()?.to_owned()))
    };
    let is_slurmd = |status: &&String| {
        field(status, "Name:").as_deref() == Some("slurmd") && field(status, "Uid:").as_deref() == Some("0")
    };
    let slurmd: Vec<_> = statuses.iter().filter(is_slurmd).map(|status| field(status, "Pid:")).collect();
    statuses.iter().any(|status| slurmd.contains(&field(status, "PPid:")))
}
