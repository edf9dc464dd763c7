//! VMs go when they are idle, and never from under a job.

use oneburst_tests::{Lab, wait_for_words, wait_until};

use crate::{elastic, fixed};

#[test]
fn shrinking_spares_a_running_job_on_the_oldest_vm_and_a_suspended_one() {
    let lab = Lab::up(&elastic(3));
    let jobs = [(); 3].map(|()| {
        let job = lab.submit("--exclusive");
        let node = job.wait_for_start(1);
        (job, node)
    });
    let [(running, oldest), (short, _), (suspended, its_node)] = &jobs;
    assert_eq!(lab.workers()[0].hostname, *oldest);
    lab.root(&format!("scontrol suspend {}", suspended.id));
    short.completes(1);

    wait_until("the idle VM to go", || lab.workers().len() == 2);
    lab.let_the_controller_look(3);
    assert_eq!(lab.workers().iter().map(|vm| &vm.hostname).collect::<Vec<_>>(), [oldest, its_node]);
    lab.root(&format!("scontrol resume {}", suspended.id));
    running.completes(1);
    suspended.completes(1);
    lab.wait_for_no_workers();
}

/// Puts a script between the controller's agent and scontrol, which runs `before` once ahead of the first command
/// that holds `words`, and `after` behind it.
fn intercept(lab: &Lab, words: &str, before: &str, after: &str) {
    lab.root(&format!(
        "mv /usr/bin/scontrol /usr/bin/real-scontrol; cat >/usr/bin/scontrol <<'END'\n#!/bin/sh\n\
         case \"$*\" in *'{words}'*) mkdir /run/intercepted 2>/dev/null && first=yes;; esac\n\
         [ -z \"$first\" ] || {{ {before}; }} >/dev/null\n\
         real-scontrol \"$@\" || exit\n\
         [ -z \"$first\" ] || {{ {after}; }}\nEND\nchmod 755 /usr/bin/scontrol"
    ));
}

#[test]
fn a_job_that_starts_in_the_instant_before_the_drain_keeps_its_node() {
    let lab = Lab::up(&elastic(1));
    let (first, late) = (lab.submit(""), lab.submit("--hold"));
    let node = first.wait_for_start(1);
    let start = format!("real-scontrol release {0}; until [ -e ~researcher/starts-{0} ]; do sleep 0.1; done", late.id);
    intercept(&lab, "oneburst: idle", &start, "true");
    first.completes(1);

    wait_for_words(&format!("resume node {node}: a job started there before the drain"), || {
        lab.user("oneburst events")
    });
    lab.let_the_controller_look(2);
    assert_eq!(lab.workers().len(), 1);
    late.completes(1);
    lab.wait_for_no_workers();
}

#[test]
fn a_controller_killed_between_drain_and_terminate_finishes_the_work() {
    for mark in ["oneburst: idle", "oneburst: terminating"] {
        let lab = Lab::up(&elastic(2));
        let ever = lab.workers_ever().len();
        intercept(&lab, mark, "true", "kill -KILL $PPID; rm /var/lib/oneburst/state.json");
        lab.user("srun true");
        lab.wait_for_no_workers();
        assert!(lab.log("controller").contains("SIGKILL"), "{mark}");
        assert_eq!(lab.workers_ever().len(), ever + 1, "{mark}");
    }
}

#[test]
fn a_terminate_is_repeated_until_the_vm_is_gone() {
    let lab = Lab::up(&elastic(1));
    lab.fault("shutdown-ignored on");
    lab.user("srun true");
    lab.wait_for_no_workers();
    assert!(lab.user("oneburst events").contains("hard: it has been idle for 2 s; it is still there"));
}

#[test]
fn min_is_restored_after_a_loss_and_an_administrators_drain_is_kept() {
    let lab = Lab::up(&(elastic(3) + "min = 2\n"));
    let nodes = lab.wait_for_idle(2);
    lab.act("kill", &nodes[0]);
    wait_until("a replacement", || lab.workers_ever().len() == 3);
    lab.wait_for_idle(2);

    lab.root(&format!("scontrol update nodename={} state=drain reason=mine", nodes[1]));
    lab.user("srun -N2 true");
    lab.let_the_controller_look(4);
    assert_eq!(lab.workers().len(), 3);
    assert_eq!(lab.root(&format!("sinfo -h -p all -n {} -o '%T %E'", nodes[1])), "drained mine");
}

#[test]
fn a_paused_pool_neither_grows_nor_shrinks() {
    let lab = Lab::up(&elastic(3));
    let first = lab.submit("");
    first.wait_for_start(1);
    lab.root("oneburst pool pause worker");
    lab.let_the_controller_look(2);
    first.completes(1);
    lab.let_the_controller_look(4);
    let wide = lab.submit("-N2");
    wait_for_words("pool worker is paused", || wide.why());
    assert_eq!(lab.workers().len(), 1);
    lab.root("oneburst pool resume worker");
    wide.completes(1);
    lab.wait_for_no_workers();
}

#[test]
fn a_pool_that_is_scaled_by_hand_is_left_alone() {
    let lab = Lab::on_oneflow(&(fixed(1) + "idle_timeout = \"1s\"\n"), &[]);
    lab.run(&["scale", "worker", "2"]);
    lab.wait_for_idle(2);
    lab.let_the_controller_look(3);
    let (busy, waiting) = (lab.submit("-N2 --exclusive"), lab.submit(""));
    wait_for_words("pool worker is scaled by hand", || waiting.why());
    busy.completes(1);
    assert_eq!((lab.workers_ever().len(), lab.scales()), (2, Vec::new()));
}

#[test]
fn a_refresh_replaces_every_vm_under_a_running_queue() {
    for file in [elastic(2) + "min = 2\n", fixed(2)] {
        let lab = Lab::up(&file);
        let job = lab.submit("");
        let busy = job.wait_for_start(1);
        lab.run(&["resize", "worker", "--memory", "4GiB"]);
        lab.root("oneburst pool refresh worker");
        wait_for_words(&format!("drain node {busy}: its pool is being refreshed"), || lab.user("oneburst events"));
        assert_eq!(lab.user("srun --mem=3G echo new"), "new");
        job.completes(1);
        wait_for_words("end the refresh", || lab.user("oneburst events"));
        lab.wait_for_idle(2);
        assert_eq!(lab.root("sinfo -h -p all -o '%D %m'"), "2 3888");
    }
}
