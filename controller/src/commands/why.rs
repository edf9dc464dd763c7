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
use crate::store::report::{Report, load_reason};

/// How long the agent may take to see a job that was just submitted.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(6);

pub async fn answer(typed: &str, format: Format) -> anyhow::Result<()> {
    // squeue shows the waiting tasks of an array as 42_[3-100].
    let id = typed.trim().split("_[").next().unwrap_or_default();
    let is_id = id.splitn(2, ['_', '+']).all(|number| number.parse::<u32>().is_ok());
    ensure!(is_id, "{typed:?} is not a job's id, such as 42, 42_7 or 42+1");
    let slurm = attachment::slurm()?;
    let deadline = Instant::now() + ANSWER_TIMEOUT;
    let (state, why) = loop {
        let jobs = slurm.jobs(Some(id)).await?;
        let job = jobs.iter().find(|job| job.state == JobState::Pending).or(jobs.first());
        let Some(job) = job else {
            let cause = slurm.cause_of_failure(id).await;
            let cause = cause.with_context(|| format!("job {id} is not in the queue: it has ended, or never was"))?;
            break ("failed", format!("It has failed before it began: {}.", printable(&cause)));
        };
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
            if report
                .partitions
                .is_some_and(|with_vms| !job.request.partitions.iter().any(|name| with_vms.contains(name)))
            {
                let why = format!(
                    "Waits for the site's own nodes ({}), and boots nothing: its partitions have no VMs.",
                    printable(&job.reason)
                );
                return Ok(Some(("pending", why)));
            }
            let age = clock::wall().since(report.written_at_ms);
            let caveat = if age > ANSWER_TIMEOUT * 5 {
                format!(" That was {} ago; the agent is silent since.", roughly(age))
            } else {
                String::new()
            };
            let caller = nix::unistd::geteuid();
            let is_anothers = !caller.is_root() && caller.as_raw() != job.request.owner.uid;
            let why = load_reason(job.id)?.map(|why| format!("{why}{caveat}"));
            let of_slurm = || format!("Slurm says: {}. Only its owner and root are told more.", printable(&job.reason));
            why.or_else(|| (is_anothers && report.private.hides_reasons()).then(of_slurm)).map(|why| ("pending", why))
        }
    })
}
