//! The differential test: the planner says which VMs a job needs, and real Slurm says whether it was right.
//!
//! Each seed draws a cluster, and starts a lab in which every pool is at its `max`. A copy of this program then runs on
//! the lab's controller, in place of the agent. It draws jobs, and gives Slurm nodes by opening them. Where the
//! cluster is attached to a site, each job finds some of the site's own nodes free.

mod cases;
mod cluster;
mod job;
mod judge;
mod planner;
mod policy;

use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use clap::Parser;
use oneburst_tests::{Lab, wait_until};

use cluster::{Cluster, SITE_NODES};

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
    /// How many of a site's two nodes each job finds free, in place of a drawn number
    #[arg(long, value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(..=2))]
    free_site_nodes: Option<usize>,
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

/// Returns when every pool is at its `max` and idle, and the agent has been stopped.
fn start_lab(cluster: &Cluster) -> Lab {
    let lab_options = cluster.lab_options();
    let lab_options: Vec<_> = lab_options.iter().map(String::as_str).collect();
    let mut nodes: usize = cluster.pools.iter().map(|pool| pool.max as usize).sum();
    let lab = if cluster.is_attached {
        nodes += SITE_NODES.len();
        let lab = Lab::site(&cluster.file(true), &cluster.site_lines(), &lab_options);
        lab.attach();
        lab
    } else {
        Lab::up_with(&cluster.file(true), &lab_options)
    };
    lab.wait_until_ready();
    let idle = "sinfo --all --noheader --Node --format='%N %T' | sort -u | grep -c ' idle$' || true";
    let wait_for_idle_nodes = || wait_until("every node to be idle", || lab.root(idle) == nodes.to_string());
    wait_for_idle_nodes();
    lab.signal("controller", "STOP", "oneburst controller");
    if cluster.is_attached {
        lab.root(&cluster.site_script());
        wait_for_idle_nodes();
    }
    lab.root(&cluster.policy.script());
    lab
}

/// Returns one verdict for each job.
fn run_in_a_lab(seed: u64, options: &Options) -> Vec<String> {
    let cluster = Cluster::draw(seed);
    let lab = start_lab(&cluster);
    let install = format!("cat >{ON_THE_CONTROLLER}; chmod +x {ON_THE_CONTROLLER}");
    lab.send("controller", &std::env::current_exe().unwrap(), &install);

    let mut args =
        vec![format!("--seed={seed}"), format!("--jobs={}", options.jobs), format!("--copies={}", options.copies)];
    args.extend(options.job.iter().map(|job| format!("--job={job}")).chain(options.blind.then(|| "--blind".into())));
    args.extend(options.free_site_nodes.map(|nodes| format!("--free-site-nodes={nodes}")));
    let command = ["exec", "controller", "--", ON_THE_CONTROLLER, "--inside"].into_iter();
    lab.run(&command.chain(args.iter().map(String::as_str)).collect::<Vec<_>>()).lines().map(str::to_owned).collect()
}
