//! What `oneburst simulate` has found, as JSON and as a table.

use std::collections::BTreeMap;
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use oneburst_model::{Time, count, roughly};
use oneburst_simulation::replay::{Delays, Figures};
use oneburst_simulation::trace::{Skipped, Trace};
use serde::Serialize;

/// The JSON has them all.
const MAX_LINES_NAMED: usize = 5;
pub const HEADINGS: [&str; 8] = ["", "Mean wait", "Median", "95%", "VM-hours", "Idle", "Boots", "Wakes"];

#[derive(Serialize)]
pub struct Report {
    jobs: usize,
    pub first_job_ms: Time,
    last_job_ms: Time,
    skipped: Vec<Skipped>,
    boot_seconds: f64,
    wake_seconds: f64,
    pub runs: Vec<Run>,
    pub fixed: Vec<Run>,
    pub no_waste_vm_hours: f64,
}

#[derive(Serialize)]
pub struct Run {
    pub name: String,
    settings: BTreeMap<String, String>,
    #[serde(flatten)]
    pub figures: Figures,
}

impl Run {
    pub fn new(name: String, settings: &[(&str, &str)], figures: Figures) -> Self {
        let settings = settings.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned())).collect();
        Self { name, settings, figures }
    }

    fn cells(&self) -> Vec<String> {
        let Figures { wait_seconds: waits, vm_hours, idle_share, boots, wakes, .. } = &self.figures;
        let waits = [waits.mean, waits.median, waits.p95].map(wait);
        let costs = [hours(*vm_hours), format!("{:.0}%", idle_share * 100.0), boots.to_string(), wakes.to_string()];
        [self.name.clone()].into_iter().chain(waits).chain(costs).collect()
    }
}

impl Report {
    pub fn new(trace: Trace, delays: Delays, runs: Vec<Run>, fixed: Vec<Run>) -> Self {
        let arrivals = || trace.jobs.iter().map(|job| job.arrives);
        let most_jobs = fixed.iter().map(|run| run.figures.jobs).max();
        let of_most_jobs = runs.iter().chain(&fixed).filter(|run| Some(run.figures.jobs) == most_jobs);
        Self {
            jobs: trace.jobs.len(),
            first_job_ms: arrivals().next().unwrap_or_default(),
            last_job_ms: arrivals().next_back().unwrap_or_default(),
            skipped: trace.skipped,
            boot_seconds: delays.boot.as_secs_f64(),
            wake_seconds: delays.wake.as_secs_f64(),
            no_waste_vm_hours: of_most_jobs.map(|run| run.figures.least_vm_hours).reduce(f64::min).unwrap_or(0.0),
            runs,
            fixed,
        }
    }

    pub fn headline(&self) -> String {
        let span = self.last_job_ms.since(self.first_job_ms);
        let boot = Duration::from_secs_f64(self.boot_seconds);
        format!(
            "{} over {}, with a boot of {}.",
            count(self.jobs, "job"),
            roughly(span),
            humantime::format_duration(boot)
        )
    }

    /// Under [`HEADINGS`].
    pub fn rows(&self) -> Vec<Vec<String>> {
        let bound = ["no waste", "", "", "", &hours(self.no_waste_vm_hours), "0%", "", ""].map(str::to_owned);
        self.runs.iter().chain(&self.fixed).map(Run::cells).chain([bound.to_vec()]).collect()
    }

    /// Names the rows and the jobs that the figures leave out.
    pub fn remarks(&self) -> Vec<String> {
        let mut too_large: BTreeMap<&[u32], Vec<&str>> = BTreeMap::new();
        for run in self.runs.iter().chain(&self.fixed).filter(|run| !run.figures.too_large.is_empty()) {
            too_large.entry(&run.figures.too_large).or_default().push(&run.name);
        }
        let remark = |(lines, names): (&[u32], Vec<&str>)| {
            let is_of_all = names.len() == self.runs.len() + self.fixed.len();
            let runs = if is_of_all { "every run".to_owned() } else { names.join("; ") };
            format!(
                "Left out {} that the pools are too small for at their max ({}), in {runs}.",
                count(lines.len(), "job"),
                named(lines)
            )
        };
        skipped_rows(&self.skipped).into_iter().chain(too_large.into_iter().map(remark)).collect()
    }

    pub fn text(&self) -> String {
        let mut table = Table::new();
        table.load_preset(presets::NOTHING).set_header(HEADINGS.map(str::to_uppercase)).add_rows(self.rows());
        for (index, column) in table.column_iter_mut().enumerate() {
            column.set_padding((0, 2));
            column.set_cell_alignment(if index == 0 { CellAlignment::Left } else { CellAlignment::Right });
        }
        format!("{}\n\n{}\n\n{}", self.headline(), table.trim_fmt(), self.remarks().join("\n"))
    }
}

pub fn skipped_rows(skipped: &[Skipped]) -> Vec<String> {
    let remark = |skipped: &Skipped| {
        format!("Skipped {} ({}): {}.", count(skipped.lines.len(), "row"), named(&skipped.lines), skipped.cause)
    };
    skipped.iter().map(remark).collect()
}

fn named(lines: &[u32]) -> String {
    let first: Vec<_> = lines.iter().take(MAX_LINES_NAMED).map(u32::to_string).collect();
    let more = if lines.len() > MAX_LINES_NAMED { " and more, which --json lists" } else { "" };
    format!("line{} {}{more}", if lines.len() > 1 { "s" } else { "" }, first.join(", "))
}

pub fn wait(seconds: f64) -> String {
    match seconds {
        ..10.0 => format!("{seconds:.1} s"),
        ..600.0 => format!("{seconds:.0} s"),
        ..36_000.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.0} h", seconds / 3600.0),
    }
}

pub fn hours(hours: f64) -> String {
    if hours < 100.0 { format!("{hours:.2}") } else { format!("{hours:.0}") }
}
