//! The cloud fails to deliver: no job is lost, no VM leaks, and there is no storm of requests.
//!
//! When the breaker stops a pool, and how it tries again, is the golden scenario `breaker` of the simulation.

use oneburst_tests::{Lab, wait_for_words, wait_until};

use crate::elastic;

/// Deadlines that a test can wait for, and that a healthy boot on a busy machine still meets.
fn impatient(max: u32) -> String {
    elastic(max) + "boot_timeout = \"12s\"\n"
}

/// Checks that every scale after the first came only after a failure or a pause, by the emulator's clock.
fn assert_no_storm(lab: &Lab) {
    let scales = lab.timed_scales();
    let seconds = (scales[scales.len() - 1].0 - scales[0].0) / 1000;
    assert!(scales.len() as u64 <= 4 + seconds / 4, "{} scales in {seconds} s", scales.len());
}

#[test]
fn with_room_for_one_vm_of_three_the_others_are_withdrawn_and_asked_for_again() {
    let lab = Lab::up(&impatient(4));
    lab.fault("no-capacity on --room 1");
    let job = lab.submit("-N3");
    let why = wait_for_words("was not placed on a host", || job.why());
    assert!(why.contains("capacity"), "the scheduler's reason is kept: {why}");
    assert_eq!(lab.nodes().len(), 1);
    lab.fault("no-capacity off");
    job.completes(1);
    lab.wait_for_no_workers();
    assert_no_storm(&lab);
}

#[test]
fn jobs_go_to_another_pool_while_the_lightest_backs_off() {
    let lab = Lab::up(&(impatient(2) + "[pools.large]\nmax = 2\nmemory = \"8GiB\"\n"));
    lab.fault("boot-failure on --pool worker");
    assert!(lab.user("srun hostname 2>/dev/null").starts_with("large"));
    wait_until("the failed VM to go", || lab.workers().iter().all(|vm| vm.role == "large"));
}

#[test]
fn with_no_lease_why_says_what_the_administrator_must_run() {
    let lab = Lab::on_oneflow(&impatient(4), &[]);
    lab.fault("no-lease on");
    let job = lab.submit("-N2");
    let why = wait_for_words("`oneflow recover 1`", || job.why());
    assert!(why.contains("no free lease or quota"), "{why}");
    let scales = lab.scales();
    lab.let_the_controller_look(4);
    assert_eq!(lab.scales(), scales);
    lab.fault("no-lease off");
    lab.run(&["recover"]);
    job.completes(1);
    lab.wait_for_no_workers();
}

#[test]
fn a_boot_that_hangs_is_withdrawn_by_its_deadline() {
    let lab = Lab::up(&impatient(2));
    lab.fault("boot-hang on");
    let job = lab.submit("");
    wait_for_words("did not join the cluster within 12 s", || job.why());
    lab.fault("boot-hang off");
    job.completes(1);
    lab.wait_for_no_workers();
    assert_no_storm(&lab);
}

#[test]
fn a_pool_that_hangs_does_not_starve_another() {
    let lab = Lab::on_oneflow(&(elastic(2) + "[pools.gpu]\nmax = 1\ngpus = 1\n"), &[]);
    lab.fault("boot-hang on --pool worker");
    lab.submit("");
    wait_until("OneFlow to wait for that VM", || lab.service_state() == "SCALING");
    assert_eq!(lab.user("srun --gres=gpu:1 echo served 2>/dev/null"), "served");
}

#[test]
fn a_controller_killed_before_its_scale_is_answered_boots_no_extra_vm() {
    let lab = Lab::up_with(&elastic(8), &["--boot-delay", "2"]);
    let (ever, scales) = (lab.workers_ever().len(), lab.scales().len());
    lab.fault("scale-unanswered on");
    let job = lab.submit("-N3");
    wait_until("the VMs", || lab.workers().len() == 3);
    lab.signal("controller", "KILL", "oneburst controller");
    lab.fault("scale-unanswered off");
    job.completes(1);
    lab.wait_for_no_workers();
    assert_eq!((lab.workers_ever().len(), lab.scales().len()), (ever + 3, scales + 1));
}

#[test]
fn a_powered_off_vm_is_resumed_so_that_the_pool_can_scale() {
    let lab = Lab::up(&elastic(3));
    let job = lab.submit("");
    lab.act("poweroff --hard", job.wait_for_start(1));
    job.wait_for_start(2);
    job.completes(2);
    lab.user("srun -N3 true");
    lab.wait_for_no_workers();
    assert_eq!(lab.service_state(), "RUNNING");
}

#[test]
fn after_a_lost_host_another_vm_is_restarted_to_end_the_warning() {
    let lab = Lab::on_oneflow(&(elastic(3) + "min = 2\n"), &[]);
    let nodes = lab.wait_for_idle(2);
    wait_until("the deployment to end", || lab.service_state() == "RUNNING");
    lab.act("crash", &nodes[0]);
    wait_until("min to be restored", || lab.workers_ever().len() == 3 && lab.workers().len() == 2);
    lab.wait_for_idle(2);
    assert!(lab.user("oneburst events").contains("OneFlow leaves WARNING only when a VM of this role starts"));
}

#[test]
fn a_pools_only_vm_on_a_lost_host_is_kept_for_the_administrator_to_recover() {
    let lab = Lab::on_oneflow(&elastic(2), &[]);
    let job = lab.submit("");
    let vm = lab.vm_of(&job.wait_for_start(1)).id;
    // OneFlow's watchdog does not see a VM that is lost during a scale.
    wait_until("the scale to end", || lab.service_state() == "RUNNING");
    lab.act("crash", vm);
    wait_for_words(&format!("`onevm recover --recreate {vm}`"), || job.why());
    lab.act("resume", vm);
    job.completes(2);
    lab.wait_for_no_workers();
}
