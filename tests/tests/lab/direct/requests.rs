//! No request for a VM leaks one, wherever the controller is killed and however late oned is.

use oneburst_tests::{Lab, wait_for_words, wait_until};
use test_tag::tag;

use super::one_cloud;

fn recorded(lab: &Lab) -> usize {
    let ledger: serde_json::Value =
        serde_json::from_str(&lab.root("cat /var/lib/oneburst/direct/ledger.json")).unwrap();
    ledger["vms"].as_object().unwrap().len()
}

fn empty_cluster() -> Lab {
    let lab = Lab::up(&one_cloud(2));
    lab.wait_for_no_workers();
    wait_until("the ledger to be empty", || recorded(&lab) == 0);
    lab
}

#[track_caller]
fn assert_nothing_leaks(lab: &Lab) {
    lab.wait_for_no_workers();
    wait_until("the ledger to be empty", || recorded(lab) == 0);
    let mut names: Vec<_> = lab.workers_ever().into_iter().map(|vm| vm.hostname).collect();
    names.sort();
    assert!(names.windows(2).all(|pair| pair[0] != pair[1]), "a key was sent twice: {names:?}");
}

#[tag(not_in_ci)]
#[test]
fn killed_between_recording_and_sending() {
    let lab = empty_cluster();
    let sent = lab.requests_for_vms();
    // It reads the images after recording and before sending. Until it finds the cloud slow, it asks as usual.
    lab.user("sbatch -Q --hold -N2 --wrap true");
    lab.root("oneburst pool pause worker; scontrol release 1");
    lab.let_the_controller_look(2);
    lab.fault("gate-slow on");
    lab.root("oneburst pool resume worker");
    wait_until("the request to be recorded", || recorded(&lab) == 2);
    lab.signal("controller", "KILL", "oneburst controller");
    assert_eq!(lab.requests_for_vms(), sent);
    lab.fault("gate-slow off");
    wait_for_words("COMPLETED", || lab.root("squeue -t all -o %T"));
    assert_nothing_leaks(&lab);
    assert_eq!(lab.requests_for_vms(), sent + 2);
}

#[test]
fn killed_between_sending_and_hearing_the_answer() {
    let lab = empty_cluster();
    let sent = lab.requests_for_vms();
    lab.fault("scale-unanswered on");
    let job = lab.submit("-N2");
    wait_until("the VMs", || lab.workers().len() == 2);
    lab.signal("controller", "KILL", "oneburst controller");
    job.completes(1);
    assert_nothing_leaks(&lab);
    assert_eq!(lab.requests_for_vms(), sent + 2);
}

#[test]
fn a_request_that_is_carried_out_after_it_was_given_up() {
    let lab = empty_cluster();
    let ever = lab.workers_ever().len();
    lab.fault("request-late on");
    let job = lab.submit("");
    wait_for_words("oned has not answered", || lab.status_text());
    lab.user(&format!("scancel {}", job.id));
    lab.signal("controller", "KILL", "oneburst controller");
    wait_until("the request to be given up", || recorded(&lab) == 0);
    lab.fault("request-late off");
    wait_until("oned to make the VM", || lab.workers_ever().len() > ever);
    assert_nothing_leaks(&lab);
}

#[test]
fn destroy_needs_no_controller_and_spares_the_vms_of_others() {
    let file = super::two_clouds(4) + "min = 1\n[pools.far]\nmin = 1\nclouds = [\"partner\"]\n";
    let lab = Lab::up(&file);
    lab.fault("strangers on");
    lab.let_the_controller_look(3);
    lab.act("kill", "controller");
    let destroyed = lab.on_the_workstation("destroy --yes", &file);
    assert!(destroyed.status.success(), "{destroyed:?}");
    assert_eq!(lab.clouds(), [""; 0]);
    lab.fault("strangers off");
}
