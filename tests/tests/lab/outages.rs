//! Unknown is not empty: nothing is lost while OpenNebula gives no answer, or a bad one.

use oneburst_tests::{Lab, wait_for_words, wait_until};
use test_tag::tag;

use crate::fixed;

#[tag(not_in_ci)]
#[test]
fn no_node_or_job_is_lost_while_onegate_fails_and_status_says_that_it_is_stale() {
    let lab = Lab::up(&fixed(2));
    let job = lab.submit("");
    job.wait_for_start(1);
    let nodes = lab.nodes();
    let faults = ["flow-down", "gate-down", "gate-empty", "gate-cut", "gate-slow"];
    for fault in &faults[usize::from(Lab::runs_direct())..] {
        lab.fault(&format!("{fault} on"));
        wait_for_words(
            &format!("The view of {} is stale", if Lab::runs_direct() { "OpenNebula" } else { "OneGate" }),
            || lab.status_text(),
        );
        lab.let_the_controller_look(3);
        assert_eq!(lab.nodes(), nodes, "{fault}");
        assert_eq!(lab.user("srun -N2 echo"), "", "{fault}");
        lab.fault(&format!("{fault} off"));
        wait_until("a fresh view", || lab.status()["stale"] == false);
    }
    job.completes(1);
    let events = lab.user("oneburst events");
    assert!(events.lines().all(|event| !event.contains("node") || event.contains("open node")), "{events}");
}

#[test]
fn a_vm_that_dies_during_an_outage_is_reaped_after_it() {
    let lab = Lab::up(&fixed(2));
    let job = lab.submit("");
    let node = job.wait_for_start(1);
    lab.fault("gate-down on");
    lab.act("kill", &node);
    lab.let_the_controller_look(3);
    assert_eq!(lab.nodes().len(), 2);
    lab.fault("gate-down off");
    job.wait_for_start(2);
    job.completes(2);
}

#[test]
fn a_controller_that_reboots_while_onegate_is_down_serves_its_cluster() {
    let lab = Lab::up(&fixed(1));
    lab.let_slurm_save();
    lab.fault("gate-down on");
    lab.act("reboot", "controller");
    wait_until("slurmctld", || lab.attempt(&["exec", "controller", "--", "scontrol", "ping"]).status.success());
    assert_eq!(lab.user("srun echo here"), "here");
}

#[test]
fn a_settled_cluster_asks_onegate_once_in_ten_seconds_and_its_workers_nothing() {
    let lab = Lab::on_oneflow(&fixed(3), &[]);
    wait_until("the deployment to end", || lab.service_state() == "RUNNING");
    let before = lab.requests().len();
    wait_until("four requests in a row that are ten seconds apart", || {
        let times: Vec<_> = lab.requests()[before..].iter().map(|request| request["at_ms"].as_u64().unwrap()).collect();
        times.windows(4).any(|four| four.windows(2).all(|pair| pair[1] >= pair[0] + 10_000))
    });
    let later = lab.requests().split_off(before);
    let controller = lab.controller_id();
    assert!(later.iter().all(|request| request["vm"] == controller && request["method"] == "GET"), "{later:?}");
}
