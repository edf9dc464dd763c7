//! `oneburst status`.

use std::time::Duration;

use comfy_table::{Table, presets};
use serde::Serialize;

use super::Format;
use crate::plan::PoolSummary;
use crate::store::report::{Reading, Report};
use crate::time::{Time, roughly};

/// OneGate is read every second.
const OLDEST_LISTING: Duration = Duration::from_secs(6);
/// With a very long queue, the agent rests this long between turns.
const LONGEST_SILENCE: Duration = Duration::from_secs(40);
const MOST_PROBLEMS: usize = 8;

#[derive(Serialize)]
struct Status {
    #[serde(flatten)]
    report: Report,
    stale: bool,
    /// Why it is.
    staleness: Vec<String>,
}

pub fn show(format: Format) -> anyhow::Result<()> {
    let (mut report, now) = (Report::load()?, Time::now());
    let staleness = staleness(&report, now);
    report.summary.ready &= now.since(report.written_at_ms) < LONGEST_SILENCE;
    let status = Status { report, stale: !staleness.is_empty(), staleness };
    format.print(&status, || render(&status, now))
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
    let views = [("OneGate", onegate), ("Slurm", report.slurm.error.as_deref())];
    let stale = |(name, cause): (&str, Option<&str>)| {
        Some(format!("The view of {name} is stale, so nothing is removed: {}.", cause?))
    };
    views.into_iter().filter_map(stale).collect()
}

fn render(status: &Status, now: Time) -> String {
    let Status { report: Report { cluster, summary, onegate, slurm, .. }, staleness, .. } = status;
    let age = |reading: &Reading| {
        reading.read_at_ms.map_or("never".to_owned(), |at| format!("{} ago", roughly(now.since(at))))
    };
    let service =
        summary.service.zip(summary.service_state.as_ref()).map(|(id, state)| format!(", service {id} is {state}"));
    let mut lines = vec![
        format!(
            "Cluster {cluster} is {}{}.",
            if summary.ready { "ready" } else { "not ready" },
            service.unwrap_or_default()
        ),
        format!("OneGate was read {}, Slurm {}.", age(onegate), age(slurm)),
    ];
    lines.extend(staleness.iter().cloned());
    if !summary.pools.is_empty() {
        lines.extend([String::new(), pool_table(&summary.pools), String::new()]);
        lines.push(format!("Jobs: {} running, {} waiting.", summary.running_jobs, summary.pending_jobs));
        lines.extend(summary.waiting.iter().map(|(jobs, why)| format!("{jobs:>6}  {why}")));
    }
    if !summary.problems.is_empty() {
        lines.extend([String::new(), "Problems:".to_owned()]);
        lines.extend(summary.problems.iter().take(MOST_PROBLEMS).map(|problem| format!("  - {problem}")));
        let more = summary.problems.len().saturating_sub(MOST_PROBLEMS);
        lines.extend((more > 0).then(|| format!("  - and {more} more, which --json lists")));
    }
    lines.join("\n")
}

fn pool_table(pools: &[PoolSummary]) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.set_header(["POOL", "SIZE", "VMS", "BUSY", "IDLE", "BOOTING", "LEAVING", "OUT", "SHAPE", ""]);
    for pool in pools {
        let size = pool.max.map_or("by hand".to_owned(), |max| format!("{}-{max}", pool.min));
        let counts =
            [pool.vms, pool.busy, pool.idle, pool.booting, pool.leaving, pool.unavailable].map(|it| it.to_string());
        let flags = [(pool.paused, "paused"), (pool.refreshing, "refreshing"), (pool.backing_off, "backing off")];
        let flags: Vec<_> = flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)).collect();
        let shape = pool.shape.clone().unwrap_or_else(|| "unknown".to_owned());
        table.add_row([pool.name.to_string(), size].into_iter().chain(counts).chain([shape, flags.join(", ")]));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}
