//! How quickly a killed VM's job runs again.

use oneburst_tests::Lab;

use crate::{median, now, read_stamp, stagger, stamp};

const SAMPLES: usize = 7;

/// Seconds from each kill to the job's next start.
pub fn kill_under_a_job(clouds: &str, kills: usize, with_agent: bool) -> Vec<f64> {
    let lab = Lab::up(&format!("{clouds}[pools.worker]\nmin = {}\n", kills + 1));
    if !with_agent {
        lab.signal("controller", "STOP", "oneburst controller");
    }
    // Each kill gets a new job, since one that was requeued ten times is left to Slurm's pace.
    let sample = |number| {
        lab.user(&format!("scancel --me; sbatch -Q -o /dev/null --wrap '{}; sleep 9999'", stamp("ran")));
        read_stamp(&lab, "ran", 2 * number + 1);
        let vm = lab.vm_of(&lab.root("squeue -h -t running -o %N")).id;
        stagger(number + kills, kills, 2.0);
        let killed = now();
        lab.act("kill", vm);
        read_stamp(&lab, "ran", 2 * number + 2) - killed
    };
    (0..kills).map(sample).collect()
}

pub fn killed_vm(with_baseline: bool) {
    let (what, ours) = ("Killed VM to its job running elsewhere", median(kill_under_a_job("", SAMPLES, true)));
    if with_baseline {
        let slurm = kill_under_a_job("", 1, false)[0];
        println!("{what}: {ours:.2} s against {slurm:.0} s, {:.0} times faster (target: 100)", slurm / ours);
    } else {
        println!("{what}: {ours:.2} s (target: about 5 s; --slurm-timeouts measures the baseline)");
    }
}
