//! What the agents cost while nothing happens.

use std::thread::sleep;
use std::time::Duration;

use oneburst_tests::{Lab, wait_until};
use serde_json::Value;

use crate::{now, report};

/// How much `counter` grows in a second, once the cluster has had time to settle.
fn rate(seconds: u64, counter: impl Fn() -> f64) -> f64 {
    sleep(Duration::from_secs(10));
    let began = now();
    let before = counter();
    sleep(Duration::from_secs(seconds));
    (counter() - before) / (now() - began)
}

/// Requests a second to OneGate, or with the direct provider to oned.
pub fn request_rate(lab: &Lab) -> f64 {
    wait_until("OneFlow to settle", || lab.service_state() == "RUNNING");
    rate(120, || lab.json::<Value>(&["requests"])["total"].as_f64().unwrap())
}

/// What a settled cluster asks of OneGate, and what its workers start.
pub fn at_rest() {
    for workers in [3, 200] {
        let lab = Lab::up_with(&format!("[pools.worker]\nmin = {workers}\n[login]\n"), &["--timeout", "600"]);
        let requests = 10.0 * request_rate(&lab);
        println!(
            "OneGate requests in 10 s, with {workers} workers and a login node: {requests:.2} (target: at most 1)"
        );
        if workers == 3 {
            forks_at_rest(&lab);
        }
    }
}

/// The VM's last process id counts every new process and thread there, those of Slurm and Munge too. The page faults
/// of the children that the agent has waited for tell whether any process was its own.
fn forks_at_rest(lab: &Lab) {
    let script = "stat=/proc/$(pgrep -x oneburst-worker)/stat
        read -r _ _ _ _ _ _ _ _ _ _ faults_before _ <$stat; read -r _ _ _ _ id_before </proc/loadavg
        sleep 90
        read -r _ _ _ _ _ _ _ _ _ _ faults_after _ <$stat; read -r _ _ _ _ id_after </proc/loadavg
        echo $((faults_after - faults_before)) $((id_after - id_before - 1))";
    let counts = lab.on(lab.wait_for_idle(3).remove(0), script);
    let (faults, ids) = counts.split_once(' ').unwrap();
    let forks = if faults == "0" { "nothing" } else { "at least once" };
    println!(
        "A worker at rest for 90 s: its agent forks {forks} (target: nothing); the VM starts {ids} processes and threads"
    );
}

pub fn worker_memory() {
    let lab = Lab::up("[pools.worker]\nmin = 1\n");
    lab.user("srun true");
    sleep(Duration::from_secs(20));
    let node = lab.wait_for_idle(1).remove(0);
    let resident = |name: &str| lab.on(&node, &format!("ps -o rss= -C {name}")).trim().parse::<f64>().unwrap() / 1024.0;
    report(
        "Resident memory of a worker agent, against slurmd",
        resident("oneburst-worker"),
        resident("slurmd"),
        "MiB",
        "at most 1.5x",
    );
}

pub fn controller_cpu() {
    let lab = Lab::up("[pools.worker]\nmin = 4\nmax = 4\n[slurm]\nMaxJobCount = 20000\n");
    for _ in 0..10 {
        // A tenth of the jobs have several tasks, and they come in a hundred sizes.
        lab.user(
            "for i in $(seq 1001); do echo -n$((i % 10 ? 1 : 3)) --mem=$((100 + i % 100)); done |\n\
             xargs -P2 -L1 sbatch -Q -o /dev/null --wrap 'sleep 9999'",
        );
    }
    assert!(lab.root("squeue -h -t pending | wc -l").parse::<u32>().unwrap() >= 10_000);
    let share = cpu_share(&lab, 60) * 100.0;
    println!("Controller CPU with 10,000 jobs waiting at max: {share:.1}% of one core (target: under 10%)");
}

/// The controller agent's share of a core, with that of the commands that it has waited for.
pub fn cpu_share(lab: &Lab, seconds: u64) -> f64 {
    let script =
        "awk -v hz=$(getconf CLK_TCK) '{ print ($14 + $15 + $16 + $17) / hz }' /proc/$(pgrep -x oneburst)/stat";
    rate(seconds, || lab.root(script).parse().unwrap())
}
