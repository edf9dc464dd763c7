//! How quickly a job leads to a request for a VM.

use oneburst_tests::{Lab, wait_for};

use crate::{median, read_stamp, report, stagger, stamp};

const SAMPLES: usize = 9;

/// Submits a job that needs a node of its own, and returns when it did.
fn submit(lab: &Lab, number: usize) -> f64 {
    // Far enough apart not to count as one burst of jobs.
    std::thread::sleep(std::time::Duration::from_secs(4));
    stagger(number, SAMPLES, 2.0);
    lab.user("date +%s.%N; sbatch -Q --exclusive -o /dev/null --wrap 'sleep 1000'").parse().unwrap()
}

pub fn sbatch_to_request() {
    let lab = Lab::up(&format!("[pools.worker]\nmax = {}\n", SAMPLES * 2));
    let ours = (0..SAMPLES).map(|number| {
        let submitted = submit(&lab, number);
        let times =
            || lab.requests().into_iter().filter(|it| it["cardinality"].is_u64()).filter_map(|it| it["at_ms"].as_f64());
        wait_for("the request", || times().map(|at| at / 1000.0).find(|at| *at > submitted)) - submitted
    });
    let ours = median(ours.collect());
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
        let submitted = submit(&lab, number);
        read_stamp(&lab, "resumed", number + 1) - submitted
    });
    report("sbatch to the VM request, against Slurm's power saving", ours, median(theirs.collect()), "s", "at most 1x");
}
