//! Lays the status out on one screen, however large the cluster. What does not fit is counted, and never cut off.

use comfy_table::{Table, presets};
use oneburst_model::standby::Standby;
use oneburst_model::{Time, count, roughly};
use oneburst_planner::{BookingSummary, PoolSummary};

use crate::health::Status;
use crate::store::report::{Reading, Report, Spending};

#[derive(Clone, Copy)]
pub struct Screen {
    columns: usize,
    rows: usize,
}

/// Lines of which only the first may be shown.
struct Section {
    head: Vec<String>,
    items: Vec<String>,
    shown: usize,
}

impl Section {
    fn lines(&self) -> impl Iterator<Item = String> {
        let more = self.items.len() - self.shown;
        let rest = (more > 0).then(|| format!("  and {more} more, which --json lists"));
        self.head.iter().chain(&self.items[..self.shown]).cloned().chain(rest)
    }
}

impl Screen {
    /// A pipe has no width, and most often ends on a screen of the classic height.
    pub fn of_output() -> Self {
        let size = terminal_size::terminal_size_of(std::io::stdout());
        size.map_or(Self { columns: usize::MAX, rows: 24 }, |(columns, rows)| Self {
            columns: columns.0.into(),
            rows: rows.0.into(),
        })
    }

    pub fn render(self, status: &Status, now: Time) -> String {
        let mut sections = sections(status, now);
        // Each section in turn gets one more line, the problems first. The last row is the prompt's.
        let mut has_grown = true;
        while std::mem::take(&mut has_grown) {
            for index in (0..sections.len()).rev() {
                let shown = sections[index].shown;
                sections[index].shown = sections[index].items.len().min(shown + 1);
                if self.rows_of(&sections) >= self.rows {
                    sections[index].shown = shown;
                }
                has_grown |= sections[index].shown > shown;
            }
        }
        sections.iter().flat_map(Section::lines).collect::<Vec<_>>().join("\n")
    }

    fn rows_of(self, sections: &[Section]) -> usize {
        sections.iter().flat_map(Section::lines).map(|line| line.chars().count().div_ceil(self.columns).max(1)).sum()
    }
}

fn sections(status: &Status, now: Time) -> Vec<Section> {
    let Report { cluster, summary, source, onegate, slurm, .. } = &status.report;
    let age = |reading: &Reading| {
        reading.read_at_ms.map_or("never".to_owned(), |at| format!("{} ago", roughly(now.since(at))))
    };
    let service = summary
        .service
        .zip(summary.service_state.as_ref())
        .filter(|_| status.report.has_a_service())
        .map(|(id, state)| format!(", service {id} is {state}"));
    // A standby, and an agent that cannot start, know no name.
    let subject = if cluster.is_empty() { "The cluster".to_owned() } else { format!("Cluster {cluster}") };
    let mut top = vec![
        format!("{subject} is {}{}.", status.verdict(), service.unwrap_or_default()),
        format!("{source} was read {}, Slurm {}.", age(onegate), age(slurm)),
    ];
    let login = status.report.summary.login.as_ref();
    top.extend(login.map(|login| {
        let outdated = match (login.outdated, login.refreshing) {
            (0, _) => String::new(),
            (vms, true) => format!("; {vms} outdated, to be replaced when nobody uses them"),
            (vms, false) => format!("; {vms} outdated, which `oneburst pool refresh {}` replaces", login.name),
        };
        format!("Login nodes: {} of {} running{outdated}.", login.idle, login.min)
    }));
    // In any other state it is among the problems.
    if let Some(Standby::Ready { vm }) = status.report.standby {
        top.push(format!("The standby, VM {vm}, is ready to take over."));
    }
    top.extend(status.report.data_copy.map(|copy| match copy.made_at_ms {
        Some(at) => format!("The data was last copied off the controller's host {} ago.", roughly(now.since(at))),
        None => "The data has not been copied off the controller's host yet.".to_owned(),
    }));
    let Spending { month_cost, monthly_budget, .. } = status.report.spending;
    top.extend(monthly_budget.map(|limit| format!("This month has cost {month_cost:.2}, of a budget of {limit}.")));
    let mut sections = vec![Section { head: top, items: Vec::new(), shown: 0 }];
    let mut add = |head: String, items| sections.push(Section { head: vec![String::new(), head], items, shown: 0 });
    if !summary.pools.is_empty() {
        let mut rows = pool_rows(&summary.pools, now);
        add(rows.remove(0), rows);
        let jobs = format!("Jobs: {} running, {} waiting.", summary.running_jobs, summary.pending_jobs);
        if status.queue_is_known {
            add(jobs, summary.waiting.iter().map(|(jobs, why)| format!("{jobs:>6}  {why}")).collect())
        } else {
            add("Jobs: unknown. The figures above are the last that were known.".to_owned(), Vec::new())
        }
    }
    if !summary.bookings.is_empty() {
        add("Bookings:".to_owned(), summary.bookings.iter().map(|booking| booking_line(booking, now)).collect());
    }
    let problems: Vec<_> =
        status.staleness.iter().chain(&status.report.problems).map(|problem| format!("  - {problem}")).collect();
    if !status.report.warnings.is_empty() {
        add("Warnings:".to_owned(), status.report.warnings.iter().map(|warning| format!("  - {warning}")).collect());
    }
    if !problems.is_empty() {
        add("Problems:".to_owned(), problems);
    }
    sections
}

/// The heading first, then pools in trouble, then the largest.
fn pool_rows(pools: &[PoolSummary], now: Time) -> Vec<String> {
    let mut pools: Vec<_> = pools.iter().collect();
    pools.sort_by_key(|pool| std::cmp::Reverse((pool.backing_off || pool.unavailable > 0, pool.vms)));
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.set_header(["POOL", "SIZE", "VMS", "BUSY", "IDLE", "BOOTING", "LEAVING", "OUT", "SHAPE", ""]);
    for pool in pools {
        let size = pool.max.map_or("by hand".to_owned(), |max| format!("{}-{max}", pool.min));
        let counts = [pool.vms, pool.busy, pool.idle, pool.booting, pool.leaving, pool.unavailable]
            .map(|number| number.to_string());
        let shape = pool.shape.clone().unwrap_or_else(|| "unknown".to_owned());
        table.add_row([pool.name.to_string(), size].into_iter().chain(counts).chain([shape, pool.remarks(now)]));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt().lines().map(str::to_owned).collect()
}

fn booking_line(booking: &BookingSummary, now: Time) -> String {
    let BookingSummary { name, nodes, ready, .. } = booking;
    format!("  {name}: {}, {ready} there; it {}", count(*nodes, "node"), booking.outlook(now))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::store::privacy::Privacy;
    use crate::store::report::Spending;

    fn status(pools: usize, others: usize) -> Status {
        let pool = |number: usize| {
            json!({"name": format!("p{number}"), "min": 0, "max": 900, "shape": "4 CPUs, 7.6 GiB", "vms": number,
                   "idle": 0, "busy": number, "booting": 0, "leaving": 0, "unavailable": 0, "wanted": 0, "demand": 0,
                   "paused": false, "refreshing": false, "backing_off": number == 3,
                   "retry_at_ms": (number == 3).then_some(31_000)})
        };
        let booking = json!({"name": "class", "start_ms": 601_000, "end_ms": 901_000, "nodes": 2, "ready": 0});
        let report = json!({
            "cluster": "one", "written_at_ms": 1000, "onegate": {"read_at_ms": 1000}, "slurm": {"read_at_ms": 1000},
            "source": "OneGate", "spending": Spending::default(), "private": Privacy::default(), "warnings": [],
            "service": 1, "ready": true, "pools": (0..pools).map(pool).collect::<Vec<_>>(), "running_jobs": 5, "pending_jobs": 9,
            "waiting": vec![(1, "why ".repeat(30)); others.min(4)], "bookings": vec![booking; others],
            "problems": vec!["trouble ".repeat(25) + "and the fix"; others],
        });
        Status::of(serde_json::from_value(report).unwrap(), Time(1000))
    }

    #[test]
    fn a_large_cluster_in_trouble_fits_a_small_screen_and_shows_something_of_each_kind() {
        let text = Screen { columns: 80, rows: 24 }.render(&status(60, 50), Time(1000));
        assert!(text.lines().map(|line| line.len().div_ceil(80).max(1)).sum::<usize>() < 24, "{text}");
        for words in ["is degraded", "backs off 30 s", "why why", "starts in 10 min", "and the fix", "49 more"] {
            assert!(text.contains(words), "no {words:?} in:\n{text}");
        }
    }

    #[test]
    fn a_small_cluster_is_shown_whole() {
        let text = Screen { columns: 80, rows: 24 }.render(&status(3, 0), Time(1000));
        assert!(text.contains("is healthy") && !text.contains("more"), "{text}");
    }
}
