//! How quickly workers join.

use std::time::Duration;

use oneburst_tests::{Lab, wait_until};

use crate::{bare, cpu_seconds, median, now, poll_until, read_stamp, report, stagger, stamp};

const SAMPLES: usize = 45;
const CROWD: u32 = 200;
const CROWD_ROUNDS: usize = 3;
/// CPU time is counted for this long after the last node is idle, so that work which was put off counts too.
const AFTERMATH: Duration = Duration::from_secs(3);

fn submit(lab: &Lab, options: &str, file: &str) {
    lab.user(&format!("sbatch -Q {options} -o /dev/null --wrap '{}'", stamp(file)));
}

fn pause(lab: &Lab) {
    lab.root("oneburst pool pause worker");
    lab.let_the_controller_look(2);
}

pub fn one_worker() {
    let lab = bare::lab(1, true, false);
    pause(&lab);
    let sample = |pool: &str, number: usize| {
        submit(&lab, "", pool);
        stagger(number, SAMPLES, 1.0);
        lab.run(&["scale", pool, "1"]);
        let ran = read_stamp(&lab, pool, number + 1);
        let vm = lab.workers().remove(0);
        wait_until("the job to end", || lab.root("squeue -h").is_empty());
        lab.act("kill", vm.id);
        if pool == "bare" {
            lab.root(&format!("scontrol delete nodename={}", vm.hostname));
        }
        lab.wait_for_no_workers();
        ran - vm.started_ms.unwrap() as f64 / 1000.0
    };
    let (ours, bare) = (0..SAMPLES).map(|number| (sample("worker", number), sample("bare", number))).unzip();
    report("VM start to a queued job running", median(ours), median(bare), "s", "at most 1.1x");
}

/// Starts the workers, and returns the time at which every node is in service.
fn start_by_hand(lab: &Lab, pool: &str, is_direct: bool) -> f64 {
    if is_direct {
        lab.configure(&format!("[pools.{pool}]\nmin = {CROWD}\n"));
        lab.root("oneburst config apply");
    } else {
        lab.run(&["scale", pool, &CROWD.to_string()]);
    }
    poll_until("every node", Duration::from_millis(250), || {
        lab.root("sinfo -h -r -p all -t idle,alloc,mix,comp -N -o %T | grep -vc drain || true") == CROWD.to_string()
    });
    now()
}

fn first_request(lab: &Lab, pool: &str) -> f64 {
    lab.workers().iter().find(|vm| vm.role == pool).unwrap().created_ms as f64 / 1000.0
}

/// The CPU seconds and the seconds that it takes to bring a pool from no workers to all idle, in a new cluster.
fn until_idle(pool: &str, is_direct: bool) -> (f64, f64) {
    let lab = bare::lab(CROWD, false, is_direct);
    if is_direct {
        lab.let_the_controller_look(2);
    } else {
        pause(&lab);
    }
    let cpu_before = cpu_seconds();
    let all_idle = start_by_hand(&lab, pool, is_direct);
    std::thread::sleep(AFTERMATH);
    (cpu_seconds() - cpu_before, all_idle - first_request(&lab, pool))
}

/// The seconds from `sbatch` to a job running on every worker, from none.
fn until_a_job_runs(is_direct: bool) -> f64 {
    let lab = bare::lab(CROWD, false, is_direct);
    let submitted = now();
    submit(&lab, &format!("-N{CROWD}"), "ran");
    read_stamp(&lab, "ran", 1) - submitted
}

/// The same with the bare script, from the request for its first VM.
fn until_a_job_runs_on_bare_workers(is_direct: bool) -> f64 {
    let lab = bare::lab(CROWD, false, is_direct);
    pause(&lab);
    submit(&lab, &format!("-N{CROWD}"), "ran");
    start_by_hand(&lab, "bare", is_direct);
    lab.root("scontrol update nodename=$(sinfo -hN -p all -o %N | head -n 1) comment=new");
    read_stamp(&lab, "ran", 1) - first_request(&lab, "bare")
}

/// Samples of one figure, with oneburst's workers and with the bare script.
#[derive(Default)]
struct Samples {
    ours: Vec<f64>,
    bare: Vec<f64>,
}

impl Samples {
    fn add(&mut self, ours: f64, bare: f64) {
        self.ours.push(ours);
        self.bare.push(bare);
    }

    fn report(self, what: &str, target: &str) {
        let rounds = format!("  Each round: {:.1?} against {:.1?}", self.ours, self.bare);
        report(what, median(self.ours), median(self.bare), "s", target);
        println!("{rounds}");
    }
}

pub fn two_hundred_workers(is_direct: bool) {
    let mut cpu = Samples::default();
    let mut idle = Samples::default();
    let mut job = Samples::default();
    for _ in 0..CROWD_ROUNDS {
        let (bare_cpu, bare_idle) = until_idle("bare", is_direct);
        let (our_cpu, our_idle) = until_idle("worker", is_direct);
        cpu.add(our_cpu, bare_cpu);
        idle.add(our_idle, bare_idle);
        job.add(until_a_job_runs(is_direct), until_a_job_runs_on_bare_workers(is_direct));
    }
    println!("{CROWD} workers with {}:", if is_direct { "the direct provider" } else { "OneFlow" });
    cpu.report("CPU time to start them together", "at most 1.2x");
    idle.report("Time until all are idle", "none");
    job.report("Time from zero to a job running on all", "none");
}
