//! Agents, daemons and the controller's VM restart under running jobs.

use oneburst_tests::{Lab, wait_for_words, wait_until};

use crate::fixed;

fn slurm_answers(lab: &Lab) -> bool {
    lab.attempt(&["exec", "controller", "--", "scontrol", "ping"]).status.success()
}

#[test]
fn killing_an_agent_or_a_daemon_disturbs_no_job() {
    let lab = Lab::up(&fixed(1));
    let job = lab.submit("");
    let node = job.wait_for_start(1);
    lab.let_slurm_save();
    let victims = [
        ("controller", "oneburst controller"),
        (&node, "oneburst-worker run"),
        ("controller", "slurmctld$"),
        (&node, "slurmd -Z"),
        ("controller", "munged"),
        (&node, "munged"),
    ];
    for (vm, process) in victims {
        let pids = || lab.on(vm, &format!("pgrep -f '^[a-z/]*{process}' || true"));
        let before = pids();
        lab.signal(vm, "KILL", process);
        wait_until(&format!("a new {process}"), || !["", &before].contains(&&*pids()));
        wait_until("a job to run", || {
            lab.attempt(&["exec", "controller", "--", "srun", "-I5", "true"]).status.success()
        });
    }
    job.completes(1);
}

#[test]
fn a_rebooted_controller_keeps_its_key_its_queue_and_its_workers() {
    let lab = Lab::up(&fixed(2));
    let (running, waiting) = (lab.submit("-N2 --exclusive"), lab.submit(""));
    running.wait_for_start(1);
    let (key, nodes) = (lab.root("sha256sum /etc/munge/munge.key"), lab.nodes());
    lab.let_slurm_save();
    for reboot in ["reboot", "reboot --hard"] {
        lab.act(reboot, "controller");
        wait_until("the same nodes", || slurm_answers(&lab) && lab.nodes() == nodes);
        assert_eq!(lab.root("sha256sum /etc/munge/munge.key"), key);
        assert_eq!([running.state(), waiting.state()], ["RUNNING", "PENDING"]);
    }
    running.completes(1);
    waiting.completes(1);
}

/// Kills slurmctld, and has it start from the state that it had saved before `meanwhile`.
fn crash_and_forget(lab: &Lab, meanwhile: impl FnOnce()) {
    lab.let_slurm_save();
    lab.root("cp -a /var/spool/slurmctld /root/saved");
    meanwhile();
    lab.signal("controller", "STOP", "oneburst controller");
    lab.signal("controller", "KILL", "slurmctld$");
    lab.root("cp -a /root/saved/. /var/spool/slurmctld");
    lab.signal("controller", "CONT", "oneburst controller");
    wait_until("Slurm to answer", || slurm_answers(lab));
}

#[test]
fn jobs_whose_end_or_start_a_crashed_slurmctld_forgot_run_again_and_complete() {
    let lab = Lab::up(&fixed(1));
    let ended = lab.submit("");
    let started = lab.submit(&format!("--dependency=afterok:{}", ended.id));
    ended.wait_for_start(1);
    crash_and_forget(&lab, || {
        ended.completes(1);
        started.wait_for_start(1);
    });
    ended.wait_for_start(2);
    started.completes(2);
}

#[test]
fn a_job_whose_launch_failed_tries_another_vm() {
    let lab = Lab::up(&(crate::elastic(1) + "min = 1\n"));
    let script = "printf '#!/bin/sh\\n[ -e /home/failed ] || { touch /home/failed; exit 1; }\\n' >/etc/oneburst/prolog";
    lab.root(&format!("mkdir -p /etc/oneburst; {script}; echo 'slurm.Prolog = \"prolog\"' >/etc/oneburst/config.toml"));
    lab.root("oneburst config apply");
    let first = lab.wait_for_idle(1).remove(0);
    let job = lab.submit("");
    assert_ne!(job.wait_for_start(1), first);
    job.completes(1);
}

#[test]
fn a_worker_joins_again_when_its_record_is_lost() {
    let lab = Lab::up(&fixed(1));
    let node = lab.wait_for_idle(1).remove(0);
    lab.root(&format!("scontrol delete nodename={node}"));
    assert_eq!(lab.wait_for_idle(1), [node]);
    assert_eq!(lab.user("srun echo back"), "back");
}

#[test]
fn a_worker_follows_the_controller_to_a_new_key_and_a_new_address() {
    let lab = Lab::up(&fixed(1));
    let job = lab.submit("");
    let node = job.wait_for_start(1);
    let joins = || lab.log(&node).matches("joined as").count();

    lab.root("cd /etc/munge; head -c 64 /dev/urandom >new; chown munge: new; chmod 600 new; mv new munge.key");
    wait_until("the worker to take the new key", || joins() == 2);
    assert_eq!(lab.on(&node, "sha256sum /etc/munge/munge.key"), lab.root("sha256sum /etc/munge/munge.key"));
    assert_eq!(lab.user("srun echo new key"), "new key");
    job.completes(1);

    lab.act("poweroff", "controller");
    lab.act("readdress", "controller");
    lab.act("resume", "controller");
    wait_for_words("10.77.0.4", || lab.on(&node, "getent hosts slurm-one-controller"));
    wait_until("the worker to join at the new address", || joins() == 3);
    lab.wait_for_idle(1);
    assert_eq!(lab.user("srun echo new address"), "new address");
}
