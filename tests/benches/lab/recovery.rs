//! How quickly a killed VM's job runs again.

use oneburst_tests::Lab;

use crate::{median, now, read_stamp, stagger, stamp};

const SAMPLES: usize = 15;

/// Seconds from each kill to the job's next start.
fn kill_under_a_job(clouds: &str, kills: usize, with_agent: bool) -> Vec<f64> {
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

/// Prints how long a killed VM's job takes to run again, and returns the median.
pub fn measure(provider: &str, clouds: &str) -> f64 {
    let samples = kill_under_a_job(clouds, SAMPLES, true);
    let longest = samples.iter().copied().fold(0.0, f64::max);
    let usual = median(samples);
    println!(
        "Killed VM to its job running elsewhere, with {provider}: {usual:.2} s, and at most {longest:.2} s (target: 3 s)"
    );
    usual
}

pub fn killed_vm(with_baseline: bool) {
    let ours = measure("OneFlow", "");
    if with_baseline {
        let slurm = kill_under_a_job("", 1, false)[0];
        println!("By Slurm's own timeouts it takes {slurm:.0} s, {:.0} times as long (target: 100)", slurm / ours);
    }
}
