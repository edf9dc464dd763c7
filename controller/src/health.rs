//! Judges the agent's last report: how current it is, and whether the cluster is sound.

use std::time::Duration;

use oneburst_model::{Time, roughly};
use oneburst_planner::OLDEST_LISTING;
use serde::Serialize;

use crate::store::report::Report;

/// With a very long queue, the agent rests this long between turns.
const LONGEST_SILENCE: Duration = Duration::from_secs(40);

#[derive(Clone, Serialize)]
pub struct Status {
    #[serde(flatten)]
    pub report: Report,
    /// The cluster is ready, its views are current, and it has no problem.
    pub healthy: bool,
    pub stale: bool,
    /// False while the counts of jobs and nodes are only the last that were known, or none ever were.
    pub queue_is_known: bool,
    /// Why the report is stale.
    pub staleness: Vec<String>,
}

impl Status {
    pub fn of(mut report: Report, now: Time) -> Self {
        let staleness = staleness(&report, now);
        report.summary.ready &= now.since(report.written_at_ms) <= LONGEST_SILENCE;
        let healthy = report.summary.ready && staleness.is_empty() && report.problems.is_empty();
        let is_current = |at: Time| now.since(at) <= LONGEST_SILENCE;
        let queue_is_known = report.slurm.error.is_none()
            && report.slurm.read_at_ms.is_some_and(is_current)
            && report.summary.service.is_some();
        Self { report, healthy, stale: !staleness.is_empty(), queue_is_known, staleness }
    }

    pub fn verdict(&self) -> &'static str {
        match (self.healthy, self.report.summary.ready) {
            (true, _) => "healthy",
            (_, true) => "degraded",
            _ => "not ready",
        }
    }
}

fn staleness(report: &Report, now: Time) -> Vec<String> {
    let silence = now.since(report.written_at_ms);
    if silence > LONGEST_SILENCE {
        return vec![format!(
            "This view is stale: the agent has not reported for {}. See whether it runs.",
            roughly(silence)
        )];
    }
    let is_slow = report.onegate.read_at_ms.is_some_and(|at| report.written_at_ms.since(at) > OLDEST_LISTING);
    let onegate = report.onegate.error.as_deref().or(is_slow.then_some("it is slow to answer"));
    let views = [(report.source.as_str(), onegate), ("Slurm", report.slurm.error.as_deref())];
    let stale = |(name, cause): (&str, Option<&str>)| {
        Some(format!("The view of {name} is stale, so nothing is removed: {}.", cause?))
    };
    views.into_iter().filter_map(stale).collect()
}
