//! Workers go, in every way that they can, and their jobs run again.

use oneburst_tests::{Lab, wait_for_words, wait_until};

use crate::fixed;

fn gone(vm: u32) -> String {
    format!(
        "its VM {vm} {}",
        if Lab::runs_direct() { "of cloud home is terminated" } else { "is no longer in the service" }
    )
}

/// Does `action` to the VM under a job, and sees the job complete on the other worker.
fn job_survives(lab: &Lab, action: &str) -> u32 {
    let job = lab.submit("");
    let node = job.wait_for_start(1);
    let vm = lab.vm_of(&node).id;
    lab.act(action, vm);
    assert_ne!(job.wait_for_start(2), node);
    wait_until("the node to be deleted", || lab.nodes().iter().all(|it| it.name != node));
    job.completes(2);
    vm
}

#[test]
fn a_worker_that_shuts_down_leaves_by_itself_and_its_job_is_requeued() {
    let lab = Lab::up(&fixed(2));
    let job = lab.submit("");
    let node = job.wait_for_start(1);
    lab.signal("controller", "STOP", "oneburst controller");
    lab.act("terminate", &node);
    assert_eq!(lab.nodes().len(), 1);
    assert_eq!(job.state(), "PENDING");
    lab.signal("controller", "CONT", "oneburst controller");
    job.completes(2);
}

#[test]
fn a_killed_vms_job_runs_again_elsewhere() {
    let lab = Lab::up(&fixed(2));
    let vm = job_survives(&lab, "kill");
    assert!(lab.user("oneburst events").contains(&format!("{}; this requeues 1 job", gone(vm))));
}

#[test]
fn slurms_attempts_to_kill_a_job_on_a_dead_vm_spare_its_next_run_at_the_same_address() {
    let lab = Lab::up(&crate::elastic(1));
    let job = lab.submit("");
    let dead = lab.vm_of(&job.wait_for_start(1));
    lab.act("kill", dead.id);
    assert_eq!(lab.vm_of(&job.wait_for_start(2)).ip, dead.ip);
    lab.let_the_controller_look(7);
    job.completes(2);
}

#[test]
fn a_powered_off_vms_job_runs_again_elsewhere_and_the_vm_can_return() {
    let lab = Lab::on_oneflow(&fixed(2), &[]);
    let vm = job_survives(&lab, "poweroff --hard");
    wait_for_words(&format!("onevm resume {vm}"), || lab.status_text());
    lab.act("resume", vm);
    lab.wait_for_idle(2);
}

#[test]
fn a_crashed_hosts_job_runs_again_elsewhere() {
    job_survives(&Lab::up(&fixed(2)), "crash");
}

#[test]
fn a_job_of_two_nodes_that_loses_one_runs_again_at_once() {
    let lab = Lab::up(&fixed(3));
    let job = lab.submit("-N2");
    lab.act("kill", job.wait_for_start(1));
    job.wait_for_start(2);
    job.completes(2);
}

#[test]
fn the_last_workers_job_waits_for_a_new_one() {
    // With other nodes left, Slurm holds the job. With none, it only sets it aside.
    for (others, reason) in [(0, "PartitionConfig"), (1, "BadConstraints")] {
        let lab = Lab::on_oneflow(&(fixed(others) + "[pools.gpu]\nmin = 1\ngpus = 1\nfeatures = [\"rare\"]\n"), &[]);
        let job = lab.submit("--gres=gpu:h100:1 --constraint=rare");
        lab.act("kill", job.wait_for_start(1));
        wait_for_words(reason, || lab.root("squeue"));
        lab.run(&["scale", "gpu", "1"]);
        job.wait_for_start(2);
        job.completes(2);
    }
}

#[test]
fn a_rebooted_worker_comes_back_with_no_ghost_job_and_keeps_an_administrators_drain() {
    let lab = Lab::up(&fixed(1));
    let job = lab.submit("");
    let node = job.wait_for_start(1);
    lab.act("reboot --hard", &node);
    job.wait_for_start(2);
    lab.act("reboot", &node);
    job.wait_for_start(3);
    job.completes(3);

    lab.root(&format!("scontrol update nodename={node} state=drain reason='bad fan'"));
    lab.act("reboot", &node);
    wait_until("the fourth join", || lab.log(&node).matches("joined as").count() == 4);
    lab.let_the_controller_look(2);
    assert_eq!(lab.root("sinfo -hN -p all -o '%T %E'").replace('*', ""), "drained bad fan");
}

#[test]
fn a_dead_node_is_not_deleted_from_under_its_reservation() {
    let lab = Lab::up(&fixed(2));
    let nodes = lab.wait_for_idle(2);
    for (name, node) in ["a", "b"].iter().zip(&nodes) {
        lab.root(&format!("scontrol create reservation={name} nodes={node} users=root start=now+1hour duration=5"));
    }
    lab.root("oneburst pool pause worker");
    lab.let_the_controller_look(2);
    lab.act("kill", &nodes[0]);
    lab.act("terminate", &nodes[1]);
    wait_until("both to be reaped", || {
        lab.workers().is_empty() && lab.user("oneburst events").contains("down: its VM")
    });
    lab.let_the_controller_look(2);
    assert_eq!(lab.root("scontrol -o show reservations | grep -c Nodes=worker"), "2");
    lab.root("scontrol delete reservation=a; scontrol delete reservation=b");
    lab.wait_for_no_workers();
}

#[test]
fn plan_shows_the_reaping_and_changes_nothing() {
    let lab = Lab::up(&fixed(1));
    let node = lab.wait_for_idle(1).remove(0);
    lab.signal("controller", "STOP", "oneburst controller");
    let vm = lab.vm_of(&node).id;
    lab.act("kill", vm);
    wait_for_words(&format!("delete node {node}: {}", gone(vm)), || lab.root("oneburst plan"));
    assert_eq!(lab.wait_for_idle(1), [node]);
}
