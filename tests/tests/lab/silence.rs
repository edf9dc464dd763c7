//! Workers that nothing reaches while their cloud shows them as running, and silences that are no death.

use std::time::{Duration, Instant};

use oneburst_tests::{Lab, wait_for_words, wait_until};
use test_tag::tag;

const SHORTEST_TIMEOUT: &str = "silence_timeout = '5s'\n";

/// Returns once the controller has watched for longer than it would take to give a worker up.
fn outlast_the_timeout(lab: &Lab) {
    let began = Instant::now();
    wait_until("the timeout to pass", || began.elapsed() > Duration::from_secs(12));
    lab.let_the_controller_look(2);
}

#[test]
fn a_silent_worker_is_fenced_before_its_job_is_requeued_and_its_vm_terminated() {
    let lab = Lab::up(&format!("[pools.worker]\nmin = 2\nmax = 2\n{SHORTEST_TIMEOUT}"));
    let job = lab.submit("");
    let node = job.wait_for_start(1);
    let vm = lab.vm_of(&node).id;
    lab.cut_off(vm);
    job.wait_for_start(2);
    wait_until("the VM to be ended", || lab.workers().iter().all(|other| other.id != vm));
    job.completes(2);
    let events = lab.user("oneburst events");
    let steps = ["fence VM", &format!("set node {node} down"), "terminate VM"].map(|step| events.find(step));
    assert!(steps[0].is_some() && steps.is_sorted(), "{events}");
    lab.wait_for_idle(2);
}

#[test]
fn a_lost_vm_that_comes_back_cannot_report_its_old_run_and_resets_itself() {
    let lab = Lab::up(&format!("[clouds.home]\n[pools.worker]\nmin = 1\n{SHORTEST_TIMEOUT}"));
    let job = lab.submit("");
    let node = job.wait_for_start(1);
    // So that it outlives its terminate, as it would on a host that is cut off.
    lab.fault("locked on");
    lab.cut_off(&node);
    job.wait_for_state("PENDING");

    lab.signal(&node, "STOP", "oneburst-worker run");
    lab.signal("controller", "KILL", "oneburst controller");
    lab.let_the_controller_look(2);
    lab.reconnect(&node);
    let old_run = "pgrep -u researcher -c || true";
    assert_ne!(lab.on(&node, old_run), "0");
    assert_eq!(lab.on(&node, "timeout 2 bash -c ': </dev/tcp/slurm-one-controller/6817' || echo $?"), "124");

    lab.signal(&node, "CONT", "oneburst-worker run");
    wait_for_words("it resets itself", || lab.log(&node));
    wait_until("the old run to end", || lab.attempt(&["exec", &node, "--", "sh", "-c", old_run]).stdout == b"0\n");
    lab.fault("locked off");
    job.wait_for_start(2);
    job.completes(2);
}

#[tag(slow)]
#[test]
fn a_worker_that_something_still_reaches_keeps_its_job_and_so_do_most_when_they_fall_silent_together() {
    let lab = Lab::up(&format!("[pools.worker]\nmin = 4\nmax = 4\n{SHORTEST_TIMEOUT}"));
    let jobs = [(); 4].map(|()| lab.submit("--exclusive"));
    let nodes = jobs.each_ref().map(|job| job.wait_for_start(1));

    // Only the first one's kernel answers, and only the controller cannot reach the second.
    ["oneburst-worker run", "slurmd -Z"].iter().for_each(|process| lab.signal(&nodes[0], "STOP", process));
    let drop_its_packets =
        format!("type filter hook input priority 0; ip saddr {} drop;", lab.vm_of(&nodes[1]).ip.unwrap());
    lab.root(&format!("nft 'table ip test {{ chain input {{ {drop_its_packets} }}; }}'"));
    outlast_the_timeout(&lab);
    lab.root("nft delete table ip test");
    ["oneburst-worker run", "slurmd -Z"].iter().for_each(|process| lab.signal(&nodes[0], "CONT", process));

    nodes[1..].iter().for_each(|node| lab.cut_off(node));
    wait_for_words("the controller cannot reach 3 workers", || lab.problems());
    lab.signal("controller", "KILL", "oneburst controller");
    outlast_the_timeout(&lab);
    nodes[1..].iter().for_each(|node| lab.reconnect(node));

    jobs.iter().for_each(|job| job.completes(1));
    assert!(!lab.user("oneburst events").contains("fallen silent"));
}

#[tag(slow)]
#[tag(needs_emulator)]
#[test]
fn a_clusters_only_worker_keeps_its_job_while_the_controller_is_cut_off_or_the_cloud_has_paused_it() {
    let lab = Lab::up(&format!("[clouds.home]\n[pools.worker]\nmin = 1\n{SHORTEST_TIMEOUT}"));
    let job = lab.submit("");
    let vm = lab.vm_of(&job.wait_for_start(1)).id;

    lab.fault("network-cut on --pool controller");
    outlast_the_timeout(&lab);
    lab.fault("network-cut off");
    wait_until("the cluster to be healthy", || lab.problems().is_empty());

    lab.fault("slow-copy on");
    lab.call_oned("one.vm.disksaveas", &[&vm.to_string(), "0", "copy", "", "-1"]);
    lab.cut_off(vm);
    outlast_the_timeout(&lab);
    lab.reconnect(vm);
    lab.fault("slow-copy off");

    job.completes(1);
    assert!(!lab.user("oneburst events").contains("fallen silent"));
}
