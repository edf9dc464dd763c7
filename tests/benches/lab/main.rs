//! Benchmarks on the lab. Each figure is measured beside its baseline, in the same run.
//!
//! Arguments pick benchmarks by name. `--slurm-timeouts` adds the baseline that takes nine minutes.

mod array;
mod bare;
mod direct;
mod power_saving;
mod recovery;
mod requests;
mod simulate;
mod site;
mod starting;
mod stream;
mod takeover;
mod upkeep;

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use oneburst_tests::Lab;
use procfs::{CurrentSI, KernelStats};

fn main() {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let names: Vec<_> = args.iter().filter(|arg| !arg.starts_with("--")).collect();
    let slow = args.iter().any(|arg| arg == "--slurm-timeouts");
    let all: [(&str, &dyn Fn()); 19] = [
        ("join", &starting::one_worker),
        ("crowd", &|| starting::two_hundred_workers(false)),
        ("direct-crowd", &|| starting::two_hundred_workers(true)),
        ("long-queue", &requests::in_a_long_queue),
        ("array", &array::short_tasks),
        ("stream", &stream::mixed_jobs),
        ("simulate", &simulate::whole_against_a_tenth),
        ("request", &requests::sbatch_to_request),
        ("rest", &upkeep::at_rest),
        ("memory", &upkeep::worker_memory),
        ("cpu", &upkeep::controller_cpu),
        ("recovery", &|| recovery::killed_vm(slow)),
        ("silence", &|| recovery::silent_vm(slow)),
        ("wide-recovery", &recovery::killed_under_a_wide_job),
        ("takeover", &takeover::against_a_backup_slurmctld),
        ("pools", &direct::four_pools),
        ("calls", &direct::calls),
        ("direct-recovery", &direct::killed_vm),
        ("site", &site::large_site),
    ];
    if let Some(unknown) = names.iter().find(|picked| all.iter().all(|(name, _)| picked != &name)) {
        panic!("there is no benchmark {unknown}; there are {}", all.map(|(name, _)| name).join(", "));
    }
    for (_, run) in all.iter().filter(|(name, _)| names.is_empty() || names.iter().any(|picked| picked == name)) {
        run();
    }
}

fn report(what: &str, ours: f64, baseline: f64, unit: &str, target: &str) {
    println!("{what}: {ours:.2} {unit} against {baseline:.2} {unit}, {:.2}x (target: {target})", ours / baseline);
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// The CPU seconds that the whole machine has used. A VM's cost includes kernel threads and processes that have ended,
/// which only this counts, so nothing else may run meanwhile.
fn cpu_seconds() -> f64 {
    let time = KernelStats::current().unwrap().total;
    let interrupts = time.irq_duration().unwrap_or_default() + time.softirq_duration().unwrap_or_default();
    (time.user_duration() + time.nice_duration() + time.system_duration() + interrupts).as_secs_f64()
}

/// Unix time in seconds. The VMs share this clock.
fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

/// A shell line that adds the time to a file in /home.
fn stamp(file: &str) -> String {
    format!("date +%s.%N >>/home/researcher/{file}")
}

/// Waits for the `nth` time in such a file.
fn read_stamp(lab: &Lab, file: &str, nth: usize) -> f64 {
    let deadline = Instant::now() + Duration::from_secs(900);
    loop {
        if let Ok(time) = lab.root(&format!("sed -n {nth}p /home/researcher/{file} 2>/dev/null || true")).parse() {
            return time;
        }
        assert!(Instant::now() < deadline, "no stamp {nth} in {file}");
        std::thread::sleep(Duration::from_millis(400));
    }
}

/// Slurm and the agent both work by ticks. This spreads the samples evenly over one of `seconds`.
/// It goes by the clock, since a plain pause would keep whatever phase the last sample ended in.
fn stagger(sample: usize, of: usize, seconds: f64) {
    let phase = seconds * sample as f64 / of as f64;
    std::thread::sleep(Duration::from_secs_f64((phase - now()).rem_euclid(seconds)));
}

/// The workers' time between two moments, from the request for each to its end.
fn vm_hours(lab: &Lab, from: f64, until: f64) -> f64 {
    let seconds = |millis: u64| (millis as f64 / 1000.0).clamp(from, until);
    let lives = lab.workers_ever().into_iter().map(|vm| vm.ended_ms.map_or(until, seconds) - seconds(vm.created_ms));
    lives.sum::<f64>() / 3600.0
}

/// For waits of many minutes.
fn sleep_until(what: &str, holds: impl FnMut() -> bool) {
    poll_until(what, Duration::from_secs(3), holds);
}

/// Looks at a steady interval, so that the time at which it returns is late by no more than that.
fn poll_until(what: &str, interval: Duration, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(1800);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(interval);
    }
}
