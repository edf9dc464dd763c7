//! Workers go, in every way that they can, and their jobs run again.

use oneburst_tests::{Lab, wait_for_words, wait_until};
use test_tag::tag;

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
fn a_requeued_jobs_earlier_output_is_kept_and_a_vm_that_was_suspended_under_it_is_ended() {
    let lab = Lab::up(&(crate::elastic(2) + "[clouds.home]\n"));
    let say_run = "echo out-${SLURM_RESTART_COUNT:-0}; echo err-${SLURM_RESTART_COUNT:-0} >&2";
    let job = lab.submit_doing("-o same.out -e %x-%j.err -J name", say_run);
    let wait_for_run = |run: usize| {
        let node = job.wait_for_start(run + 1);
        wait_for_words(&format!("err-{run}"), || lab.user("cat *.err"));
        lab.vm_of(&node).id
    };
    lab.act("kill", wait_for_run(0));
    let suspended = wait_for_run(1);
    lab.call_oned("one.vm.action", &["suspend", &suspended.to_string()]);
    wait_for_run(2);
    wait_until("the suspended VM to be ended", || lab.workers().iter().all(|vm| vm.id != suspended));
    job.completes(3);
    assert_eq!(lab.user("cat same.out.run1 same.out.run2 same.out | xargs"), "out-0 out-1 out-2");
    assert_eq!(lab.user("cat *.err.run1 *.err.run2 *.err | xargs"), "err-0 err-1 err-2");

    // Another job still starts that file afresh. The tasks of this array requeue themselves twice, and append.
    lab.user("sbatch --wait -o same.out --wrap 'echo another'");
    assert_eq!(lab.user("cat same.out"), "another");
    let task = "echo run-${SLURM_RESTART_COUNT:-0}; [ \"$SLURM_RESTART_COUNT\" = 2 ] || \
                { scontrol requeue ${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; sleep 99; }";
    lab.user(&format!("sbatch --wait --array=1-2 --open-mode=append -o task-%a --wrap '{task}'"));
    assert_eq!(lab.user("echo task-*"), "task-1 task-1.run2 task-2 task-2.run2");
    assert_eq!(lab.user("grep -h ^run- task-2.run2 task-2 | xargs"), "run-0 run-1 run-0 run-1 run-2");
}

#[tag(needs_emulator)]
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
    assert!(!lab.root("oneburst events").contains("its launch failed"));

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
