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
const HEADINGS: [&str; 10] = ["", "Mean wait", "Median", "95%", "VM-hours", COST, "Idle", "Boots", "Wakes", LEFT_OUT];
const COST: &str = "Cost";
const LEFT_OUT: &str = "Left out";

#[derive(Serialize)]
pub struct Report {
    jobs: usize,
    pub first_job_ms: Time,
    last_job_ms: Time,
    skipped: Vec<Skipped>,
    /// How many of the skipped rows may be jobs that have run.
    #[serde(skip)]
    jobs_lost: usize,
    /// How many jobs are taken to have had GPUs, since they ran in a pool with them.
    jobs_given_gpus: usize,
    boot_seconds: f64,
    wake_seconds: f64,
    pub runs: Vec<Run>,
    pub fixed: Vec<Run>,
    no_waste_vm_hours: f64,
    pub no_waste_cost: f64,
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

    /// How many jobs of the history it has not run.
    pub fn left_out(&self) -> usize {
        self.figures.left_out.iter().map(|jobs| jobs.lines.len()).sum()
    }
}

impl Report {
    pub fn new(trace: Trace, jobs_given_gpus: usize, delays: Delays, runs: Vec<Run>, fixed: Vec<Run>) -> Self {
        let arrivals = || trace.jobs.iter().map(|job| job.arrives);
        let most_jobs = fixed.iter().map(|run| run.figures.jobs).max();
        let of_most_jobs = runs.iter().chain(&fixed).filter(|run| Some(run.figures.jobs) == most_jobs);
        let least = |figure: fn(&Figures) -> f64| {
            of_most_jobs.clone().map(|run| figure(&run.figures)).reduce(f64::min).unwrap_or(0.0)
        };
        Self {
            jobs: trace.jobs.len(),
            first_job_ms: arrivals().next().unwrap_or_default(),
            last_job_ms: arrivals().next_back().unwrap_or_default(),
            jobs_lost: trace.jobs_lost(),
            jobs_given_gpus,
            skipped: trace.skipped,
            boot_seconds: delays.boot.as_secs_f64(),
            wake_seconds: delays.wake.as_secs_f64(),
            no_waste_vm_hours: least(|figures| figures.least_vm_hours),
            no_waste_cost: least(|figures| figures.least_cost),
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

    pub fn all_runs(&self) -> impl Iterator<Item = &Run> + Clone {
        self.runs.iter().chain(&self.fixed)
    }

    /// A run that has not run at least half of the jobs is given no figures.
    pub fn has_most_jobs(&self, run: &Run) -> bool {
        run.figures.jobs >= run.left_out() + self.jobs_lost
    }

    /// At the default price, a run's cost is its VM-hours.
    pub fn has_prices(&self) -> bool {
        self.all_runs().any(|Run { figures, .. }| (figures.cost - figures.vm_hours).abs() > 1e-6 * figures.vm_hours)
    }

    /// Leaves out the cells of the columns that would say nothing.
    fn shown<T>(&self, cells: [T; HEADINGS.len()]) -> Vec<T> {
        let is_shown = |heading: &str| match heading {
            COST => self.has_prices(),
            LEFT_OUT => self.all_runs().any(|run| run.left_out() > 0),
            _ => true,
        };
        cells.into_iter().zip(HEADINGS).filter(|(_, heading)| is_shown(heading)).map(|(cell, _)| cell).collect()
    }

    pub fn headings(&self) -> Vec<&'static str> {
        self.shown(HEADINGS)
    }

    /// One for each run, and then the bound.
    pub fn rows(&self) -> Vec<Vec<String>> {
        let row = |run: &Run| {
            let Figures { wait_seconds: waits, vm_hours, cost, idle_share, boots, wakes, .. } = &run.figures;
            let figure = |text: String| if self.has_most_jobs(run) { text } else { "-".to_owned() };
            self.shown([
                run.name.clone(),
                figure(wait(waits.mean)),
                figure(wait(waits.median)),
                figure(wait(waits.p95)),
                figure(amount(*vm_hours)),
                figure(amount(*cost)),
                figure(format!("{:.0}%", idle_share * 100.0)),
                figure(boots.to_string()),
                figure(wakes.to_string()),
                count(run.left_out(), "job"),
            ])
        };
        let [vm_hours, cost] = [self.no_waste_vm_hours, self.no_waste_cost].map(amount);
        let bound = ["no waste", "", "", "", &vm_hours, &cost, "0%", "", "", ""].map(str::to_owned);
        self.all_runs().map(row).chain([self.shown(bound)]).collect()
    }

    /// Names the rows and the jobs that the figures leave out, and what is assumed of the others.
    pub fn remarks(&self) -> Vec<String> {
        let mut left_out: BTreeMap<(&str, &[u32]), Vec<&str>> = BTreeMap::new();
        for run in self.all_runs() {
            for jobs in &run.figures.left_out {
                left_out.entry((jobs.cause, &jobs.lines)).or_default().push(&run.name);
            }
        }
        let mut remarks = skipped_rows(&self.skipped);
        for ((cause, lines), names) in left_out {
            let runs = if names.len() == self.all_runs().count() { "every run".to_owned() } else { names.join("; ") };
            remarks.push(format!("Left out {} ({}) in {runs}: {cause}.", count(lines.len(), "job"), named(lines)));
        }
        if self.jobs_given_gpus > 0 {
            remarks.push(format!(
                "The log records no GPUs, so one for each node is assumed for the {} that ran in pools with GPUs.",
                count(self.jobs_given_gpus, "job")
            ));
        }
        remarks
    }

    pub fn text(&self) -> String {
        let mut table = Table::new();
        let headings = self.headings().into_iter().map(str::to_uppercase);
        table.load_preset(presets::NOTHING).set_header(headings).add_rows(self.rows());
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
    let more =
        if lines.len() > first.len() { format!(" and {} more", lines.len() - first.len()) } else { String::new() };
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

/// Hours, or money.
pub fn amount(amount: f64) -> String {
    if amount < 100.0 { format!("{amount:.2}") } else { format!("{amount:.0}") }
}
