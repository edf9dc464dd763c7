//! `oneburst simulate`.

mod badges;
mod page;
mod report;
mod vary;

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use flate2::bufread::MultiGzDecoder;
use indicatif::{ProgressBar, ProgressStyle};
use oneburst_appliance::files::{self, PUBLIC};
use oneburst_cluster::{ClusterFile, Zone};
use oneburst_model::count;
use oneburst_opennebula::direct::WORKER_CPUS;
use oneburst_simulation::replay::{self, Delays, Hardware};
use oneburst_simulation::trace::Trace;

use super::Format;
use report::{Report, Run};
use vary::Variation;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const LONGEST_DELAY: Duration = Duration::from_secs(24 * 3600);

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  oneburst simulate cluster.toml jobs.txt --vary pools.worker.idle_timeout=1m,5m,15m"
)]
pub struct Args {
    /// The cluster file
    file: PathBuf,
    /// The job history: a cluster's jobs.log, what `sacct --parsable2` prints, or the Standard Workload Format. It
    /// may be gzipped
    trace: PathBuf,
    /// How long it takes from the request for a VM to a node that takes jobs
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = delay)]
    boot_time: Duration,
    /// The same for a suspended VM [default: a quarter of the boot time]
    #[arg(long, value_name = "TIME", value_parser = delay)]
    wake_time: Option<Duration>,
    /// Compare values of a pool's key. Given several times, it compares every combination
    #[arg(long, value_name = "KEY=A,B")]
    vary: Vec<Variation>,
    /// Also write a page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

fn delay(typed: &str) -> Result<Duration, String> {
    // In lower case, or `5M` would be five months.
    let delay = humantime::parse_duration(&typed.trim().to_lowercase()).ok().filter(|delay| *delay <= LONGEST_DELAY);
    delay.ok_or_else(|| "give a time of up to a day with its unit, such as 90s or 2m".to_owned())
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    if let Some(page) = &args.html {
        for (input, what) in [(&args.trace, "job history"), (&args.file, "cluster file")] {
            anyhow::ensure!(!is_same_file(page, input), "--html {} would overwrite the {what}", page.display());
        }
    }
    let file = ClusterFile::load(&args.file)?;
    let mut variants = Vec::new();
    for settings in vary::combinations(&args.vary, &file.config)? {
        let config = file.with_settings(&settings)?;
        variants.push((settings, Hardware::new(&config, WORKER_CPUS)?, config));
    }
    let mut fixed: Vec<&Hardware> = Vec::new();
    for (_, hardware, _) in &variants {
        anyhow::ensure!(hardware.most_vms() > 0, "{} has no pool with a `max` or a `min`", args.file.display());
        if !fixed.contains(&hardware) {
            fixed.push(hardware);
        }
    }
    let mut trace = read_trace(&args.trace, &file.config.time_zone)
        .with_context(|| format!("cannot read {}", args.trace.display()))?;
    anyhow::ensure!(
        !trace.jobs.is_empty(),
        "{} has no job in the Standard Workload Format, as `sacct --parsable2` prints it, or as jobs.log has it. {}",
        args.trace.display(),
        report::skipped_rows(&trace.skipped).join(" ")
    );
    let jobs_given_gpus = trace.assume_gpus(&file.config);

    let delays = Delays { boot: args.boot_time, wake: args.wake_time.unwrap_or(args.boot_time / 4) };
    let jobs = trace.jobs.len();
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left").expect("it is a valid template");
    let bar = ProgressBar::new((jobs * (variants.len() + fixed.len())) as u64).with_style(style);
    let progress = |run: usize, name: &str| {
        let bar = bar.clone();
        let total = variants.len() + fixed.len();
        if bar.is_hidden() {
            eprintln!("Replaying {} ({} of {total}): {name}", count(jobs, "job"), run + 1)
        } else {
            bar.set_message(name.to_owned())
        }
        move |started: usize| bar.set_position((run * jobs + started) as u64)
    };
    let mut runs = Vec::new();
    for (settings, hardware, config) in &variants {
        let name = vary::name(settings);
        let figures = replay::on_elastic_cluster(config, hardware, &trace.jobs, delays, progress(runs.len(), &name));
        runs.push(Run::new(name, settings, figures));
    }
    let mut fixed_runs = Vec::new();
    for hardware in &fixed {
        let (settings, ..) = variants.iter().find(|(_, own, _)| own == *hardware).expect("it is a variant's");
        let sizes: Vec<_> = settings.iter().copied().filter(|(key, _)| vary::describes_a_vm(key)).collect();
        let sized = if sizes.is_empty() { String::new() } else { format!(", {}", vary::name(&sizes)) };
        let name = format!("fixed, {}{sized}", count(hardware.most_vms(), "node"));
        let figures = replay::on_fixed_cluster(hardware, &trace.jobs, progress(runs.len() + fixed_runs.len(), &name));
        fixed_runs.push(Run::new(name, &sizes, figures));
    }
    bar.finish_and_clear();

    let report = Report::new(trace, jobs_given_gpus, delays, runs, fixed_runs);
    anyhow::ensure!(
        report.runs.iter().any(|run| report.has_most_jobs(run)),
        "most of the jobs in {} cannot be replayed, so figures for the rest would mislead.\n{}",
        args.trace.display(),
        report.remarks().join("\n")
    );
    args.format.print(&report, || report.text())?;
    if let Some(path) = &args.html {
        files::write(path, page::render(&report)?, PUBLIC)?;
    }
    Ok(())
}

/// Whether both exist and are one file, by whatever names and links.
fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(one).is_some_and(|file| Some(file) == identity(other))
}

fn read_trace(path: &Path, zone: &Zone) -> anyhow::Result<Trace> {
    let mut input = BufReader::new(File::open(path)?);
    Ok(if input.fill_buf()?.starts_with(&GZIP_MAGIC) {
        Trace::read(BufReader::new(MultiGzDecoder::new(input)), zone)
    } else {
        Trace::read(input, zone)
    }?)
}
