//! Runs soaks side by side, and prints what the checker found.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use oneburst_tests::VmSeconds;
use oneburst_tests::soak::{Footprint, Outcome, Soak, Takeovers};

const LARGEST_USAGE_ERROR: f64 = 0.02;
const LARGEST_ERROR_OF_BILLS: f64 = 0.01;

/// Injects faults into running clusters, and checks that no job or VM is lost
#[derive(Parser)]
struct Options {
    /// Each gets a lab, all at once. The first spares the controller's agent, to follow its memory
    #[arg(long, value_delimiter = ',', default_value = "1,2,3,4,5")]
    seeds: Vec<u64>,
    /// For each seed
    #[arg(long, default_value_t = 100)]
    faults: usize,
    /// Use the direct provider over two clouds, in place of OneFlow
    #[arg(long)]
    direct: bool,
    /// The same, attached to a site's own cluster
    #[arg(long)]
    attached: bool,
    /// As --direct, and after each round reprice, rename and remove pools, and destroy and deploy the cluster
    #[arg(long, conflicts_with = "attached")]
    bills: bool,
    /// As --direct, with a standby controller. The faults are those of the two controllers, and only takeovers count
    #[arg(long, conflicts_with_all = ["attached", "bills"])]
    takeovers: bool,
    /// Where the logs of a seed with a violation go
    #[arg(long, default_value = "target/soak")]
    keep_in: PathBuf,
}

fn main() -> ExitCode {
    let Options { seeds, faults, direct, attached, bills, takeovers, keep_in } = Options::parse();
    let soak = |seed| Soak {
        seed,
        faults,
        is_direct: direct || attached || bills || takeovers,
        is_attached: attached,
        changes_bills: bills,
        spares_the_controller: seed == seeds[0] && seeds.len() > 1 && !bills,
        keep_in: &keep_in,
    };
    if takeovers {
        return report_takeovers(&side_by_side(&seeds, |seed| soak(seed).run_takeovers()));
    }
    let outcomes = side_by_side(&seeds, |seed| soak(seed).run());

    println!("\nSEED  FAULTS  JOBS  VMS  PARKED  FROM LOGIN  LOST WITH A VM  LOST BY SLURM  ADMINISTRATOR  VIOLATIONS");
    for (seed, outcome) in seeds.iter().zip(&outcomes) {
        let Outcome { faults, jobs, vms, parkings, jobs_from_the_login_node, judgement, interventions, .. } = outcome;
        println!(
            "{seed:<4}  {faults:<6}  {jobs:<4}  {vms:<3}  {parkings:<6}  {jobs_from_the_login_node:<10}  {:<14}  {:<13}  {:<13}  {}",
            judgement.lost_with_a_vm,
            judgement.lost_by_slurm,
            interventions.len(),
            judgement.violations.len()
        );
    }
    let mut causes = BTreeMap::<&str, usize>::new();
    for cause in outcomes.iter().flat_map(|outcome| &outcome.interventions) {
        *causes.entry(cause).or_default() += 1;
    }
    let rounds: usize = outcomes.iter().map(|outcome| outcome.rounds).sum();
    println!("\nStates that took an administrator, in {rounds} rounds: {causes:?}");
    let silenced: usize = outcomes.iter().map(|outcome| outcome.judgement.lost_to_silence).sum();
    println!("Of the runs that were lost with a VM, {silenced} were on one that only fell silent.");

    println!("\nHeap in KiB and open files, after each round:");
    if soak(seeds[0]).spares_the_controller {
        println!("  controller, seed {}: {}", seeds[0], series(&outcomes[0].controller));
    }
    for (seed, outcome) in seeds.iter().zip(&outcomes) {
        println!("  worker, seed {seed}: {}", series(&outcome.worker));
    }

    let allowed = if bills { LARGEST_ERROR_OF_BILLS } else { LARGEST_USAGE_ERROR };
    let times = Vec::from_iter(outcomes.iter().map(|outcome| outcome.vm_seconds));
    let mut is_close = compare("VM-seconds", &seeds, &times, allowed);
    if bills {
        let costs = Vec::from_iter(outcomes.iter().map(|outcome| outcome.cost));
        is_close &= compare("Cost, in VM-seconds at a price of 1,", &seeds, &costs, allowed);
    }
    let mut verdict = if is_close { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    for (seed, outcome) in seeds.iter().zip(&outcomes).filter(|(_, outcome)| !outcome.judgement.violations.is_empty()) {
        println!("\nSeed {seed} has violations; its logs are in {}/seed-{seed}.", keep_in.display());
        outcome.judgement.violations.iter().for_each(|violation| println!("  {violation}"));
        verdict = ExitCode::FAILURE;
    }
    verdict
}

fn side_by_side<T: Send>(seeds: &[u64], run: impl Fn(u64) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let runs: Vec<_> = seeds.iter().map(|seed| scope.spawn(|| run(*seed))).collect();
        runs.into_iter().map(|run| run.join().expect("the soak itself has failed")).collect()
    })
}

fn report_takeovers(outcomes: &[Takeovers]) -> ExitCode {
    let mut faults = BTreeMap::<&str, (usize, usize)>::new();
    for (name, (takeovers, dealt)) in outcomes.iter().flat_map(|outcome| &outcome.faults) {
        let sum = faults.entry(name).or_default();
        *sum = (sum.0 + takeovers, sum.1 + dealt);
    }
    println!("\nTAKEOVERS  DEALT  FAULT");
    faults.iter().for_each(|(name, (takeovers, dealt))| println!("{takeovers:<9}  {dealt:<5}  {name}"));
    let sum = |of: fn(&Takeovers) -> usize| outcomes.iter().map(of).sum::<usize>();
    println!("\n{} takeovers, under {} jobs", sum(Takeovers::count), sum(|outcome| outcome.jobs));
    let mut seconds: Vec<_> = outcomes.iter().flat_map(|outcome| outcome.seconds.iter().copied()).collect();
    seconds.sort_by(f64::total_cmp);
    if let Some(longest) = seconds.last() {
        println!(
            "With oned up, a new job had run after {:.0} s, and at most {longest:.0} s",
            seconds[seconds.len() / 2]
        );
    }
    outcomes.iter().flat_map(|outcome| &outcome.violations).for_each(|violation| println!("Violation: {violation}"));
    if sum(|outcome| outcome.violations.len()) == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Prints each seed's figures, and returns whether their sums differ by no more than the `allowed` share.
fn compare(what: &str, seeds: &[u64], figures: &[VmSeconds], allowed: f64) -> bool {
    println!("\n{what} by `oneburst usage`, and by the emulator:");
    for (seed, figure) in seeds.iter().zip(figures) {
        let VmSeconds { by_oneburst, by_the_cloud } = figure;
        println!("  seed {seed}: {by_oneburst:.0}, {by_the_cloud:.0} ({:+.2}%)", figure.excess() * 100.0);
    }
    let all = VmSeconds {
        by_oneburst: figures.iter().map(|figure| figure.by_oneburst).sum(),
        by_the_cloud: figures.iter().map(|figure| figure.by_the_cloud).sum(),
    };
    println!("  in all: {:+.2}%, where {}% is allowed", all.excess() * 100.0, allowed * 100.0);
    all.excess().abs() <= allowed
}

fn series(footprints: &[Footprint]) -> String {
    Vec::from_iter(footprints.iter().map(|footprint| format!("{}/{}", footprint.heap_kib, footprint.open_files)))
        .join("  ")
}
