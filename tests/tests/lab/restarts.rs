//! Agents, daemons and the controller's VM restart under running jobs.

use oneburst_tests::{Job, Lab, wait_for_words, wait_until};
use test_tag::tag;

use crate::fixed;

fn slurm_answers(lab: &Lab) -> bool {
    lab.attempt(&["exec", "controller", "--", "scontrol", "ping"]).status.success()
}

#[test]
fn killing_an_agent_or_a_daemon_disturbs_no_job() {
    let lab = Lab::up(&fixed(1));
    let job = lab.submit("");
    let node = job.wait_for_start(1);
    let victims = [
        ("controller", "oneburst controller"),
        (&node, "oneburst-worker run"),
        ("controller", "slurmctld$"),
        (&node, "slurmd -Z"),
        ("controller", "munged"),
        (&node, "munged"),
    ];
    for (vm, process) in victims {
        if process == "slurmctld$" {
            // Slurm would forget that the job has started, or that the last srun has ended.
            lab.let_slurm_save();
        }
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

#[test]
fn a_start_that_follows_no_other_change_is_saved_in_seconds_and_outlives_a_crash() {
    let lab = Lab::up(&fixed(1));
    let job = lab.submit("--begin=now+7");
    job.wait_for_start(1);
    let saved_since = format!("find /var/spool/slurmctld/job_state -newer /home/researcher/starts-{}", job.id);
    wait_until("Slurm to save the start", || !lab.root(&saved_since).is_empty());
    lab.signal("controller", "KILL", "slurmctld$");
    wait_for_words("the roll call is over", || lab.log("controller"));
    job.completes(1);
}

/// Kills slurmctld, and has it start from the state that it had saved before `meanwhile`.
fn crash_and_forget(lab: &Lab, meanwhile: impl FnOnce(), while_down: impl FnOnce()) {
    lab.let_slurm_save();
    lab.root("cp -a /var/spool/slurmctld /root/saved");
    meanwhile();
    lab.signal("controller", "STOP", "oneburst controller");
    lab.signal("controller", "KILL", "slurmctld$");
    while_down();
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
    let meanwhile = || {
        ended.completes(1);
        started.wait_for_start(1);
    };
    crash_and_forget(&lab, meanwhile, || ());
    ended.wait_for_start(2);
    started.completes(2);
}

#[test]
fn so_does_one_on_a_node_that_an_administrator_had_drained() {
    let lab = Lab::up(&fixed(2));
    let job = lab.submit("");
    let node = job.wait_for_start(1);
    lab.root(&format!("scontrol update nodename={node} state=drain reason=mine"));
    crash_and_forget(&lab, || job.completes(1), || ());
    assert_ne!(job.wait_for_start(2), node);
    job.completes(2);
    wait_for_words("drained mine", || lab.state_and_reason(&node));
}

#[tag(slow, not_in_ci)]
#[test]
fn so_do_jobs_whose_epilogs_end_after_the_crash_whether_their_vms_live_or_die() {
    let lab = Lab::up(&fixed(2));
    lab.put("epilog", "#!/bin/sh\nuntil [ -e /home/back ]; do sleep 0.2; done\n");
    lab.configure("slurm.Epilog = 'epilog'");
    lab.root("oneburst config apply");
    let jobs = [lab.submit("--exclusive"), lab.submit("--exclusive")];
    let nodes = jobs.each_ref().map(|job| job.wait_for_start(1));
    let end_both = || {
        lab.user(&format!("touch end-{} end-{}", jobs[0].id, jobs[1].id));
        wait_until("both epilogs", || jobs.iter().all(|job| job.state() == "COMPLETING"));
    };
    crash_and_forget(&lab, end_both, || ());
    lab.root("touch /home/back");
    wait_for_words("the roll call is over", || lab.root("oneburst events"));
    assert_eq!(jobs.each_ref().map(|job| job.state()), ["RUNNING"; 2]);
    lab.act("kill", &nodes[0]);
    for (job, reason) in jobs.iter().zip(["is gone, and Slurm has not noticed", "it has no step on node"]) {
        wait_for_words(reason, || lab.root("oneburst events"));
        job.wait_for_start(2);
        job.completes(2);
    }
}

/// A job's start is forgotten, and its step ends while slurmctld is down. `meanwhile` is forgotten too.
fn a_lingering_step_spares_the_next_run(lab: &Lab, meanwhile: impl FnOnce()) {
    let job = lab.submit_doing("--hold", r#"srun sh -c "touch began; until [ -e go ]; do sleep 0.2; done""#);
    let release = || drop(lab.user(&format!("scontrol release {}", job.id)));
    let slurmds_log = || lab.run(&["logs", &job.starts()[0], "--daemons"]);
    let start = || {
        meanwhile();
        release();
        wait_for_words("began", || lab.user("ls"));
    };
    crash_and_forget(lab, start, || {
        lab.user("touch go");
        wait_for_words("directly to slurmctld, retrying", slurmds_log);
    });
    release();
    job.wait_for_start(2);
    assert!(slurmds_log().contains("sent step completion message directly to slurmctld"));
    job.completes(2);
}

#[test]
fn a_forgotten_job_does_not_start_again_beside_its_own_lingering_step() {
    a_lingering_step_spares_the_next_run(&Lab::up(&fixed(1)), || ());
}

#[tag(not_in_ci)]
#[test]
fn nor_does_it_on_a_node_that_was_forgotten_too() {
    let lab = Lab::up(&fixed(1));
    let first = lab.wait_for_idle(1).remove(0);
    lab.root(&format!("scontrol update nodename={first} state=drain reason=spare"));
    a_lingering_step_spares_the_next_run(&lab, || drop(lab.run(&["scale", "worker", "2"])));
}

/// Reconfigures Slurm while a job that has lost its first node by `how` completes on its second. Returns both.
fn reconfigure_while_completing(lab: &Lab, job: &Job, how: &str) -> (String, String) {
    lab.root("oneburst pool pause worker");
    let first = job.wait_for_start(1);
    let second = lab.root(&format!("scontrol show hostnames $(squeue -h -o %N) | grep -vx {first}"));
    lab.signal(&second, "STOP", "slurmd ");
    lab.act(how, &first);
    wait_until("the node to be deleted", || lab.nodes().len() == 3);
    lab.root("scontrol reconfigure || true");
    wait_until("Slurm to answer", || slurm_answers(lab));
    (first, second)
}

#[test]
fn a_requeued_job_that_a_reconfigure_catches_completing_is_not_stranded() {
    let lab = Lab::up(&fixed(4));
    let job = lab.submit("-N2");
    let (_, second) = reconfigure_while_completing(&lab, &job, "kill");
    lab.act("kill", &second);
    job.wait_for_start(2);
    job.completes(2);
    assert!(lab.root("oneburst events").contains("free job 1"));
    assert_eq!(lab.root("scontrol --future -o show nodes | grep -c ^NodeName=worker-[0-9]"), "2");
}

#[test]
fn nor_is_it_stranded_on_a_node_that_is_down() {
    let lab = Lab::up(&fixed(4));
    let job = lab.submit("-N2");
    let (_, second) = reconfigure_while_completing(&lab, &job, "kill");
    lab.root(&format!("scontrol update nodename={second} state=down reason=mine"));
    job.wait_for_start(2);
    job.completes(2);
    assert_eq!(lab.state_and_reason(&second).replace('*', ""), "down mine");
}

#[test]
fn a_stranded_job_whose_deleted_node_has_come_back_reaches_the_nodes_of_its_next_run() {
    let lab = Lab::up(&fixed(4));
    let job = lab.submit("-N2");
    let (first, second) = reconfigure_while_completing(&lab, &job, "poweroff --hard");
    lab.act("resume", &first);
    wait_for_words("idle", || lab.state_and_reason(&first));
    lab.root(&format!("scontrol update nodename={second} state=down reason=mine"));
    job.wait_for_start(2);
    let nodes = wait_for_words("worker", || lab.root("scontrol show hostnames $(squeue -h -o %N) | sort || true"));
    wait_for_words(&nodes, || lab.user(&format!("timeout 5 srun --jobid={} --overlap -N2 hostname | sort", job.id)));
    job.completes(2);
}

#[test]
fn a_stand_in_or_a_node_that_a_leaving_slurmd_made_again_is_deleted_and_an_administrators_node_is_not() {
    let lab = Lab::up(&fixed(1));
    let make = |name: &str, reason: &str| {
        lab.root(&format!("scontrol create nodename={name} nodeaddr=127.0.0.1 cpus=1 state=future"));
        lab.root(&format!("scontrol update nodename={name} state=down reason='{reason}'"));
    };
    make("own", "not built yet");
    make("left", "oneburst: VM is gone");
    make("again", "oneburst: joining : Not responding");
    let untagged = || lab.root("sinfo -h -N -p all -o %N | grep -v ^worker");
    wait_until("those two alone to be deleted", || untagged() == "own");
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

    lab.replace_the_munge_key();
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

#[test]
fn a_job_outlives_a_failed_gpu_that_meets_a_new_key_and_a_new_address() {
    let lab = Lab::up(&(fixed(1) + "gpus = 1\n"));
    let job = lab.submit("");
    let node = job.wait_for_start(1);
    lab.fault("gpu-ecc on");
    wait_for_words("uncorrected", || lab.root("sinfo -h -o %E"));

    lab.replace_the_munge_key();
    let key = "sha256sum /etc/munge/munge.key";
    wait_until("the worker to take the new key", || lab.on(&node, key) == lab.root(key));

    lab.let_slurm_save();
    lab.act("poweroff", "controller");
    lab.act("readdress", "controller");
    lab.act("resume", "controller");
    wait_for_words("10.77.0.4", || lab.on(&node, "getent hosts slurm-one-controller"));
    job.completes(1);
}

#[test]
fn a_restarted_worker_agent_needs_neither_onegate_nor_the_controllers_agent_to_keep_its_daemons_running() {
    let lab = Lab::on_oneflow(&fixed(1), &[]);
    let job = lab.submit("");
    let node = job.wait_for_start(1);
    lab.fault("gate-down on");
    lab.signal("controller", "STOP", "oneburst controller");
    for process in ["oneburst-worker run", "slurmd -Z", "munged"] {
        lab.signal(&node, "KILL", process);
    }
    wait_until("slurmd to be started", || lab.log(&node).matches("starting slurmd").count() == 2);
    job.completes(1);

    // It calls the controller that it knew, though OneGate is still down.
    lab.signal("controller", "CONT", "oneburst controller");
    lab.root("useradd grace");
    wait_for_words("grace", || lab.on(&node, "cat /etc/passwd"));
}
