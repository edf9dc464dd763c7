//! How quickly a job leads to a request for a VM.

use oneburst_tests::{Lab, wait_for};

use crate::upkeep::cpu_share;
use crate::{median, read_stamp, report, stagger, stamp};

const SAMPLES: usize = 9;

/// Submits a job that needs a node of its own, and returns when it did.
fn submit(lab: &Lab, number: usize, options: &str) -> f64 {
    // Far enough apart not to count as one burst of jobs.
    std::thread::sleep(std::time::Duration::from_secs(4));
    stagger(number, SAMPLES, 2.0);
    lab.user(&format!("date +%s.%N; sbatch -Q {options} --exclusive -o /dev/null --wrap 'sleep 1000'")).parse().unwrap()
}

fn time_to_request(lab: &Lab) -> f64 {
    let samples = (0..SAMPLES).map(|number| {
        let submitted = submit(lab, number, "-p worker");
        let times = || {
            lab.requests()
                .into_iter()
                .filter(|request| request["cardinality"].is_u64())
                .filter_map(|request| request["at_ms"].as_f64())
        };
        wait_for("the request", || times().map(|at| at / 1000.0).find(|at| *at > submitted)) - submitted
    });
    median(samples.collect())
}

pub fn in_a_long_queue() {
    let pools = format!("[pools.worker]\nmax = {}\n[pools.full]\nmin = 1\nmax = 1\n", SAMPLES * 3);
    let lab = Lab::up(&(pools + "[slurm]\nMaxJobCount = 100000\n"));
    lab.submit("-p full --exclusive").wait_for_start(1);
    let [short, long] = [5_000, 45_000].map(|jobs| {
        lab.fill_the_queue(jobs, "-p full");
        let waiting = lab.root("squeue -h -t pending | wc -l");
        let share = cpu_share(&lab, 60 + u64::from(jobs) / 250) * 100.0;
        println!("Controller CPU at rest with {waiting} jobs waiting: {share:.1}% of one core (target: at most 10%)");
        time_to_request(&lab)
    });
    report("sbatch to the VM request with 50,000 other jobs waiting, against 5,000", long, short, "s", "at most 3x");
}

pub fn sbatch_to_request() {
    let lab = Lab::up(&format!("[pools.worker]\nmax = {}\n", SAMPLES * 2));
    let ours = time_to_request(&lab);
    drop(lab);

    let lab = Lab::up("[pools.worker]\n");
    lab.signal("controller", "STOP", "oneburst controller");
    lab.root(&format!(
        "printf '#!/bin/sh\\n%s\\n' '{}' >/usr/bin/resume; chmod 755 /usr/bin/resume; chmod 777 /home/researcher\n\
         printf '%s\\n' ResumeProgram=/usr/bin/resume SuspendProgram=/bin/true SuspendTime=3600 ResumeTimeout=900 \
         'NodeName=cloud[1-{SAMPLES}] State=CLOUD CPUs=2 RealMemory=1920' >>/etc/slurm/slurm.conf\n\
         scontrol reconfigure",
        stamp("resumed")
    ));
    let theirs = (0..SAMPLES).map(|number| {
        let submitted = submit(&lab, number, "");
        read_stamp(&lab, "resumed", number + 1) - submitted
    });
    report("sbatch to the VM request, against Slurm's power saving", ours, median(theirs.collect()), "s", "at most 1x");
}
