//! `scontrol reboot`, in each of its forms.

use oneburst_tests::{Lab, wait_for_words, wait_until};

const ONE_WORKER: &str = "[pools.worker]\nmin = 1\nmax = 1\n";

/// Runs `ask`, and returns when the node's VM has booted once more and its agent has joined.
fn reboots(lab: &Lab, node: &str, ask: impl FnOnce()) {
    let joins = || lab.log(node).matches("joined as").count();
    let before = joins();
    ask();
    wait_until("the VM to boot and join again", || joins() > before);
}

/// Requires that the pool still has its first VM, and has counted nothing against it.
fn assert_unharmed(lab: &Lab) {
    lab.let_the_controller_look(3);
    assert_eq!(lab.workers_ever().len(), 1);
    assert_eq!(lab.workers().len(), 1);
    assert_eq!(lab.status()["pools"][0]["backing_off"], false);
}

#[test]
fn a_node_reboots_when_its_job_has_ended_and_comes_back_on_the_same_vm() {
    let lab = Lab::up(ONE_WORKER);
    let node = lab.wait_for_idle(1).remove(0);
    for form in ["", "ASAP", "ASAP nextstate=RESUME reason=kernel"] {
        let job = lab.submit("");
        job.wait_for_start(1);
        reboots(&lab, &node, || {
            lab.root(&format!("scontrol reboot {form} {node}"));
            lab.let_the_controller_look(2);
            job.completes(1);
        });
        lab.wait_for_idle(1);
    }
    reboots(&lab, &node, || {
        assert_eq!(lab.root("sbatch -o /dev/null -Q --wait --reboot --wrap true; echo ran"), "ran")
    });
    assert_unharmed(&lab);
    wait_for_words("is healthy", || lab.status_text());
}

#[test]
fn a_node_that_was_to_stay_out_of_service_does_so_after_its_reboot() {
    let lab = Lab::up(ONE_WORKER);
    let node = lab.wait_for_idle(1).remove(0);
    for (commands, state) in [
        (format!("scontrol reboot nextstate=DOWN reason=firmware {node}"), "down firmware"),
        (format!("scontrol update nodename={node} state=drain reason=fan; scontrol reboot {node}"), "drained fan"),
    ] {
        reboots(&lab, &node, || drop(lab.root(&commands)));
        wait_for_words(state, || lab.state_and_reason(&node));
        assert_unharmed(&lab);
        assert!(lab.state_and_reason(&node).starts_with(state));
        lab.root(&format!("scontrol update nodename={node} state=resume"));
        lab.wait_for_idle(1);
    }
    assert_eq!(lab.user("srun echo back"), "back");
}

#[test]
fn a_reboot_can_be_called_off() {
    let lab = Lab::up(ONE_WORKER);
    let job = lab.submit("");
    let node = job.wait_for_start(1);
    lab.root(&format!("scontrol reboot ASAP {node}"));
    lab.let_the_controller_look(2);
    lab.root(&format!("scontrol cancel_reboot {node}"));
    job.completes(1);
    lab.wait_for_idle(1);
    assert_unharmed(&lab);
    assert_eq!(lab.log(&node).matches("init: booted").count(), 1);
}
