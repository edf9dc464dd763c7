//! The differential test: the planner says which VMs a job needs, and real Slurm says whether it was right.
//!
//! Each seed draws a cluster, and starts a lab in which every pool is at its `max`. A copy of this program then runs on
//! the lab's controller, in place of the agent. It draws jobs, and gives Slurm nodes by opening them.

mod cases;
mod cluster;
mod job;
mod judge;
mod planner;

use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use clap::Parser;
use oneburst_tests::{Lab, wait_until};

use cluster::Cluster;

const ON_THE_CONTROLLER: &str = "/run/oneburst-differential";

#[derive(Parser)]
struct Options {
    /// The first seed
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many clusters to draw, each from the next seed
    #[arg(long, default_value_t = 40)]
    clusters: u64,
    /// How many jobs that sbatch accepts to try on each
    #[arg(long, default_value_t = 50)]
    jobs: usize,
    /// Try a job with these options of sbatch, in place of the drawn ones
    #[arg(long, allow_hyphen_values = true)]
    job: Option<String>,
    /// How many of that job are submitted together
    #[arg(long, default_value_t = 1)]
    copies: usize,
    /// Hide from the planner what jobs ask of sockets, cores and threads, and see that its fallback still starts them
    #[arg(long)]
    blind: bool,
    /// How many labs run at once
    #[arg(long, default_value_t = 3)]
    labs: usize,
    #[arg(long, hide = true)]
    inside: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    if options.inside {
        cases::run(&options);
        return ExitCode::SUCCESS;
    }
    let next_seed = AtomicU64::new(options.seed);
    let [started, waiting, started_in_the_end, reported, wrong] = [0; 5].map(AtomicUsize::new);
    let take_seed =
        || Some(next_seed.fetch_add(1, Ordering::Relaxed)).filter(|it| *it < options.seed + options.clusters);
    std::thread::scope(|scope| {
        for _ in 0..options.labs {
            scope.spawn(|| {
                for verdict in std::iter::from_fn(take_seed).flat_map(|seed| run_in_a_lab(seed, &options)) {
                    let count = match verdict.as_str() {
                        cases::STARTS => &started,
                        cases::WAITS => &waiting,
                        cases::UNPREDICTABLE_STARTS => &started_in_the_end,
                        cases::UNPREDICTABLE_IS_REPORTED => &reported,
                        disagreement => {
                            println!("{disagreement}");
                            &wrong
                        }
                    };
                    count.fetch_add(1, Ordering::Relaxed);
                }
            });
        }
    });
    let [started, waiting, started_in_the_end, reported, wrong] =
        [started, waiting, started_in_the_end, reported, wrong].map(AtomicUsize::into_inner);
    println!(
        "{started} jobs start on the planner's VMs, and {waiting} rightly get none. Of those that Slurm treats \
         unpredictably, {started_in_the_end} start and {reported} are reported. {wrong} are misjudged"
    );
    if wrong == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Returns one verdict for each job.
fn run_in_a_lab(seed: u64, options: &Options) -> Vec<String> {
    let cluster = Cluster::draw(seed);
    let lab = Lab::up_with(&cluster.file(true), &cluster.lab_options().iter().map(String::as_str).collect::<Vec<_>>());
    wait_until("every shape to be known", || lab.status()["ready"] == true);
    lab.wait_for_idle(cluster.pools.iter().map(|pool| pool.max as usize).sum());
    lab.signal("controller", "STOP", "oneburst controller");
    let install = format!("cat >{ON_THE_CONTROLLER}; chmod +x {ON_THE_CONTROLLER}");
    lab.send("controller", &std::env::current_exe().unwrap(), &install);

    let mut args =
        vec![format!("--seed={seed}"), format!("--jobs={}", options.jobs), format!("--copies={}", options.copies)];
    args.extend(options.job.iter().map(|job| format!("--job={job}")).chain(options.blind.then(|| "--blind".into())));
    let command = ["exec", "controller", "--", ON_THE_CONTROLLER, "--inside"].into_iter();
    lab.run(&command.chain(args.iter().map(String::as_str)).collect::<Vec<_>>()).lines().map(str::to_owned).collect()
}
