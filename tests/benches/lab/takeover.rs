//! How soon a new job runs after the controller's host has died: with a standby, and with Slurm's own backup controller.

use oneburst_tests::{Lab, wait_for_words, wait_until};

use crate::{median, now, poll_until, report};

const SAMPLES: usize = 5;
const POLL_INTERVAL: std::time::Duration = std::time::Duration::from_millis(500);

pub fn against_a_backup_slurmctld() {
    let lab = Lab::up("controller.standby = true\n[clouds.home]\n[login]\n[pools.worker]\nmin = 2\n");
    let login = lab.workers().into_iter().find(|vm| vm.role == "login").unwrap().hostname;
    let sample = |_| {
        let primary = lab.primary().unwrap();
        lab.wait_for_a_standby_after(primary);
        lab.wait_for_idle(2);
        until_a_job_has_run(&lab, &login, || lab.act("crash", primary))
    };
    let samples: Vec<_> = (0..SAMPLES).map(sample).collect();
    drop(lab);
    let column = |index: usize| samples.iter().map(|sample| sample[index]).collect::<Vec<_>>();
    let baseline = with_a_backup_slurmctld();
    for (index, what) in
        ["Dead controller to `sbatch` taking a job", "Dead controller to a new job having run"].iter().enumerate()
    {
        report(what, median(column(index)), baseline[index], "s", "60 s, and 0.5x");
        println!("  and at most {:.2} s", column(index).into_iter().fold(0.0, f64::max));
    }
}

/// Slurm's defaults, with the state in a folder that both hosts share.
fn with_a_backup_slurmctld() -> [f64; 2] {
    let lab = Lab::site("[pools.cloud]\nmax = 1\n", "", &[]);
    lab.add_a_backup_slurmctld();
    lab.on("site1", "setsid --fork slurmctld </dev/null >/dev/null 2>&1");
    wait_for_words("backup) at site1 is UP", || lab.root("scontrol ping || true"));
    wait_until("idle nodes", || lab.root("sinfo --noheader --format=%T") == "idle");
    until_a_job_has_run(&lab, "site2", || {
        lab.signal("controller", "STOP", "slurmctld");
        lab.cut_off("controller");
    })
}

/// The seconds from `harm` until `sbatch` on that host takes a job, and until the job has run.
fn until_a_job_has_run(lab: &Lab, host: &str, harm: impl Fn()) -> [f64; 2] {
    let succeeds =
        |script: &str| lab.attempt(&["exec", "--user", "researcher", host, "--", "sh", "-c", script]).status.success();
    let began = now();
    harm();
    // With a backup, each call spends some seconds on the dead controller first. So a new one begins twice a second.
    let sbatch =
        format!("cd; (sbatch --output=/dev/null --wrap 'touch ran-{began}' && touch taken-{began}) >/dev/null 2>&1 &");
    poll_until("a job to be taken", POLL_INTERVAL, || {
        succeeds(&format!("test -e ~/taken-{began} || {{ {sbatch} false; }}"))
    });
    let taken = now() - began;
    poll_until("the job to run", POLL_INTERVAL, || succeeds(&format!("test -e ~/ran-{began}")));
    [taken, now() - began]
}
