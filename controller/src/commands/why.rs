//! `oneburst why`. It asks Slurm as the caller, so it tells nothing about a job that the caller may not see.

use std::time::Duration;

use anyhow::{Context, ensure};
use oneburst_appliance::clock;
use oneburst_model::{printable, roughly};
use oneburst_slurm::{Job, JobState};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::Format;
use crate::store::attachment;
use crate::store::report::{Report, load_explanations};

/// How long the agent may take to see a job that was just submitted.
const PATIENCE: Duration = Duration::from_secs(6);

pub async fn answer(typed: &str, format: Format) -> anyhow::Result<()> {
    // squeue shows the waiting tasks of an array as 42_[3-100].
    let id = typed.trim().split("_[").next().unwrap_or_default();
    let is_id = id.splitn(2, ['_', '+']).all(|number| number.parse::<u32>().is_ok());
    ensure!(is_id, "{typed:?} is not a job's id, such as 42, 42_7 or 42+1");
    let deadline = Instant::now() + PATIENCE;
    let (state, why) = loop {
        let jobs = attachment::slurm().jobs(Some(id)).await?;
        let job = jobs.iter().find(|job| job.state == JobState::Pending).or(jobs.first());
        let job = job.with_context(|| format!("job {id} is not in the queue: it has ended, or never was"))?;
        match explain(job)? {
            Some(answer) => break answer,
            None if Instant::now() < deadline => sleep(Duration::from_millis(200)).await,
            None => {
                let reason = printable(&job.reason);
                break (
                    "pending",
                    format!("Slurm says: {reason}. The controller has not looked at it; see `oneburst status`."),
                );
            }
        }
    };
    format.print(&json!({ "job": id, "state": state, "why": why }), || why.clone())
}

fn explain(job: &Job) -> anyhow::Result<Option<(&'static str, String)>> {
    let place = match job.nodes.as_slice() {
        [node] => printable(node),
        nodes => format!("{} nodes", nodes.len()),
    };
    Ok(match job.state {
        JobState::Running => Some(("running", format!("It is running on {place}."))),
        JobState::Suspended => Some(("suspended", format!("It is suspended on {place}."))),
        JobState::Passing => Some(("passing", "It is starting or has just ended.".to_owned())),
        JobState::Pending => {
            let report = Report::load()?;
            if report.partitions.is_some_and(|with_vms| !job.request.partitions.iter().any(|it| with_vms.contains(it)))
            {
                let why = format!(
                    "Waits for the site's own nodes ({}), and boots nothing: its partitions have no VMs.",
                    printable(&job.reason)
                );
                return Ok(Some(("pending", why)));
            }
            let age = clock::wall().since(report.written_at_ms);
            let caveat = if age > PATIENCE * 5 {
                format!(" That was {} ago; the agent is silent since.", roughly(age))
            } else {
                String::new()
            };
            load_explanations()?.of(job.id).map(|why| ("pending", format!("{why}{caveat}")))
        }
    })
}
