//! A mixed stream of 200 jobs: under oneburst, under Slurm's own power saving, and in `oneburst simulate`.

use std::fmt::Write;
use std::process::Command;

use oneburst_tests::Lab;
use serde_json::Value;

use crate::{now, power_saving, report, sleep_until, vm_hours};

const JOBS: u32 = 200;

#[derive(Clone, Copy)]
struct Pool {
    max: u32,
    boot_seconds: u32,
    idle_seconds: u32,
}

/// The first shrinks in every lull. The second is the pool of the `array` benchmark, with the default idle time.
const POOLS: [Pool; 2] =
    [Pool { max: 16, boot_seconds: 20, idle_seconds: 30 }, Pool { max: 64, boot_seconds: 60, idle_seconds: 300 }];

struct Submission {
    /// Seconds from the start of the stream.
    at: u32,
    tasks: u32,
    nodes: u32,
    cpus: u32,
    seconds: u32,
    minutes: u32,
}

/// Four spells of work with a lull after each: small jobs, whole nodes, jobs of several nodes, and an array.
fn stream() -> Vec<Submission> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut at = 0;
    let submission = |number: u32| {
        at += if number.is_multiple_of(31) { 50 } else { random.u32(0..4) };
        let (tasks, nodes, cpus, seconds) = match random.u32(..100) {
            _ if number % 31 == 20 => (20, 1, 1, random.u32(3..9)),
            ..75 => (1, 1, 1, random.u32(5..30)),
            75..90 => (1, 1, 2, random.u32(10..40)),
            _ => (1, random.u32(2..5), 2, random.u32(10..30)),
        };
        Submission { at: at - 50, tasks, nodes, cpus, seconds, minutes: if random.bool() { 1 } else { 10 } }
    };
    (0..124).map(submission).collect()
}

/// Returns the mean wait, once every job has ended.
fn run(lab: &Lab) -> f64 {
    let mut script = "began=$(date +%s)\n".to_owned();
    for Submission { at, tasks, nodes, cpus, seconds, minutes } in stream() {
        let array = if tasks > 1 { format!("--array=1-{tasks}") } else { String::new() };
        let work = format!("echo $(date +%s.%N) \\$(date +%s.%N) >>waits; sleep {seconds}");
        writeln!(script, "while [ $(date +%s) -lt $((began + {at})) ]; do sleep 0.1; done").unwrap();
        writeln!(script, "sbatch -Q {array} -N{nodes} -c{cpus} --mem=100 -t{minutes} -o /dev/null --wrap \"{work}\"")
            .unwrap();
    }
    lab.user(&format!("cat >stream <<'END'\n{script}END\nsetsid sh stream >stream.log 2>&1 &"));
    let waits = || lab.user("cat waits 2>/dev/null || true");
    sleep_until("the jobs to end", || waits().lines().count() == JOBS as usize && lab.root("squeue -h").is_empty());
    let wait =
        |line: &str| line.split(' ').map(|time| time.parse::<f64>().unwrap()).reduce(|submit, start| start - submit);
    waits().lines().filter_map(wait).sum::<f64>() / f64::from(JOBS)
}

/// The mean wait and the VM-hours.
fn simulated(cluster_file: &str, boot_seconds: u32) -> (f64, f64) {
    let mut history = "JobID|Submit|ElapsedRaw|TimelimitRaw|NNodes|NCPUS\n".to_owned();
    for (id, Submission { at, tasks, nodes, cpus, seconds, minutes }) in stream().into_iter().enumerate() {
        for task in 1..=tasks {
            let id = if tasks > 1 { format!("{id}_{task}") } else { id.to_string() };
            writeln!(history, "{id}|{}|{seconds}|{minutes}|{nodes}|{}", 1_800_000_000 + at, nodes * cpus).unwrap();
        }
    }
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("cluster.toml"), cluster_file).unwrap();
    std::fs::write(dir.path().join("jobs"), history).unwrap();
    let words = format!("simulate cluster.toml jobs --json --boot-time {boot_seconds}s");
    let output =
        Command::new(Lab::programs().join("oneburst")).current_dir(&dir).args(words.split(' ')).output().unwrap();
    let run = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["runs"][0];
    (run["wait_seconds"]["mean"].as_f64().unwrap(), run["vm_hours"].as_f64().unwrap())
}

pub fn mixed_jobs() {
    POOLS.into_iter().for_each(compare);
}

fn compare(Pool { max, boot_seconds, idle_seconds }: Pool) {
    println!("With at most {max} VMs, a boot of {boot_seconds} s and an idle time of {idle_seconds} s:");
    let file = format!("[clouds.home]\n[pools.worker]\nmax = {max}\nidle_timeout = '{idle_seconds}s'\n");
    let ours = || {
        let lab = Lab::up_with(&file, &["--boot-delay", &boot_seconds.to_string()]);
        lab.wait_for_no_workers();
        let began = now();
        let wait = run(&lab);
        sleep_until("the VMs to go", || lab.workers().is_empty());
        (wait, vm_hours(&lab, began, now()))
    };
    // Side by side, since the jobs only sleep.
    let ((wait, hours), (their_wait, their_hours)) = std::thread::scope(|scope| {
        let ours = scope.spawn(ours);
        let lab = power_saving::lab(max, boot_seconds, idle_seconds);
        let theirs = (run(&lab), power_saving::vm_hours(&lab));
        (ours.join().unwrap(), theirs)
    });
    let target = "neither above 1x, and one at most 0.8x";
    report("Mean wait of 200 mixed jobs, against Slurm's power saving", wait, their_wait, "s", target);
    report("Their VM-hours", hours, their_hours, "h", target);
    let (simulated_wait, simulated_hours) = simulated(&file, boot_seconds);
    report("Their mean wait in `simulate`, against the lab", simulated_wait, wait, "s", "0.85x to 1.15x");
    report("Their VM-hours in `simulate`", simulated_hours, hours, "h", "0.85x to 1.15x");
}
