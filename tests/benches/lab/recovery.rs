//! How quickly the job of a killed or silent VM runs again.

use oneburst_tests::Lab;

use crate::{median, now, read_stamp, stagger, stamp};

const SAMPLES: usize = 15;
const SLOW_SAMPLES: usize = 5;

/// Seconds from each kill to the job's next start.
fn kill_under_a_job(clouds: &str, kills: usize, with_agent: bool) -> Vec<f64> {
    let lab = Lab::up(&format!("{clouds}[pools.worker]\nmin = {}\n", kills + 1));
    if !with_agent {
        lab.signal("controller", "STOP", "oneburst controller");
    }
    lose_under_a_job(&lab, kills, "", "", |vm| lab.act("kill", vm))
}

/// Prints how long a killed VM's job takes to run again, and returns the median.
pub fn measure(provider: &str, clouds: &str) -> f64 {
    let what = format!("Killed VM to its job running elsewhere, with {provider}");
    summarise(&what, kill_under_a_job(clouds, SAMPLES, true), 3)
}

pub fn killed_vm(with_baseline: bool) {
    let ours = measure("OneFlow", "");
    if with_baseline {
        compare_with_slurms_timeouts(ours, kill_under_a_job("", 1, false)[0]);
    }
}

/// Seconds from each `harm` to the VM that has a job's script until the job's next start.
fn lose_under_a_job(lab: &Lab, samples: usize, options: &str, work: &str, harm: impl Fn(u32)) -> Vec<f64> {
    // Each gets a new job, since one that was requeued ten times is left to Slurm's pace.
    let sample = |number| {
        lab.user(&format!(
            "scancel --me; sbatch -Q {options} -o /dev/null --wrap '{}; {work} sleep 9999'",
            stamp("ran")
        ));
        read_stamp(lab, "ran", 2 * number + 1);
        let vm = lab.vm_of(&lab.root("squeue -h -t running -o %B")).id;
        stagger(number + samples, samples, 2.0);
        let lost = now();
        harm(vm);
        read_stamp(lab, "ran", 2 * number + 2) - lost
    };
    (0..samples).map(sample).collect()
}

pub fn silent_vm(with_baseline: bool) {
    const POOL: &str = "[pools.worker]\nmin = 3\nmax = 4\n";
    let cut_off = |lab: &Lab, samples, options| lose_under_a_job(lab, samples, options, "", |vm| lab.cut_off(vm));
    let with = |what: &str, samples| summarise(&format!("Silent VM to its job running elsewhere, {what}"), samples, 20);
    let ours = with("with OneFlow", cut_off(&Lab::up(POOL), SLOW_SAMPLES, ""));
    with("with the direct provider", cut_off(&Lab::up(&format!("[clouds.home]\n{POOL}")), SLOW_SAMPLES, ""));
    with("attached", cut_off(&Lab::attached(POOL, ""), SLOW_SAMPLES, "--partition=worker"));
    if with_baseline {
        let lab = Lab::up(POOL);
        lab.signal("controller", "STOP", "oneburst controller");
        compare_with_slurms_timeouts(ours, cut_off(&lab, 1, "")[0]);
    }
}

pub fn killed_under_a_wide_job() {
    let workers = 3 + SLOW_SAMPLES;
    let lab = Lab::up(&format!("[clouds.home]\n[pools.worker]\nmin = {workers}\nmax = {workers}\n"));
    // In the lab a new VM would have the dead one's address at once, and its refusals would end the survivors' tries.
    lab.root("oneburst pool pause worker");
    let samples = lose_under_a_job(&lab, SLOW_SAMPLES, "-N3", "srun", |vm| lab.act("kill", vm));
    summarise("Killed VM with the srun of a job of three nodes, to that job running again", samples, 5);
}

/// Prints the median and the longest, and returns the median.
fn summarise(what: &str, samples: Vec<f64>, target: u32) -> f64 {
    let longest = samples.iter().copied().fold(0.0, f64::max);
    let usual = median(samples);
    println!("{what}: {usual:.2} s, and at most {longest:.2} s (target: {target} s)");
    usual
}

fn compare_with_slurms_timeouts(ours: f64, slurm: f64) {
    println!("By Slurm's own timeouts it takes {slurm:.0} s, {:.0} times as long", slurm / ours);
}
