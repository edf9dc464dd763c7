//! A worker that cannot join says why, and joins once it can.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oneburst_tests::{Lab, wait_for, wait_for_words};

use crate::fixed;

/// Adds a worker to an empty pool, and returns its VM.
fn add_worker(lab: &Lab) -> u32 {
    lab.run(&["scale", "worker", "1"]);
    wait_for("the VM", || lab.workers().pop()).id
}

/// The worker logs the cause, and the controller's status passes it on.
fn is_reported(lab: &Lab, vm: u32, words: &str) {
    wait_for_words(words, || lab.log(vm));
    wait_for_words(words, || lab.status_text());
    assert_eq!(lab.nodes(), []);
}

#[test]
fn a_worker_that_starts_before_the_controller_waits_and_says_for_what() {
    let lab = Lab::on_oneflow(&fixed(1), &["--fault", "controller-late", "--no-wait"]);
    let vm = wait_for("the VM", || lab.workers().pop()).id;
    let controller = lab.controller_id();
    wait_for_words(&format!("waiting for the controller (VM {controller}) to publish the Munge key"), || lab.log(vm));
    lab.fault("controller-late off");
    wait_for_words("joined as", || lab.log(vm));
    lab.wait_for_idle(1);
}

#[test]
fn a_worker_takes_its_key_from_the_controller_and_not_from_an_attribute_that_was_overwritten() {
    let lab = Lab::on_oneflow(&fixed(0), &[]);
    lab.signal("controller", "STOP", "oneburst controller");
    lab.run(&["attribute", "controller", "SLURM_MUNGE_KEY", &STANDARD.encode([7; 48])]);
    let vm = add_worker(&lab);
    wait_for_words("no usable answer from the controller's agent", || lab.log(vm));
    lab.signal("controller", "CONT", "oneburst controller");
    lab.wait_for_idle(1);
    assert_eq!(lab.on(vm, "sha256sum /etc/munge/munge.key"), lab.root("sha256sum /etc/munge/munge.key"));
}

#[test]
fn a_skewed_clock_is_named() {
    let lab = Lab::up(&fixed(0));
    lab.fault("clock-skew on");
    is_reported(&lab, add_worker(&lab), "the clock of this VM differs from the controller's");
}

#[test]
fn a_closed_port_is_named() {
    let lab = Lab::up(&fixed(0));
    lab.fault("port-closed on");
    is_reported(&lab, add_worker(&lab), "cannot reach port 6817 of the controller");
    lab.fault("port-closed off");
    lab.wait_for_idle(1);
}

#[test]
fn a_missing_token_is_named() {
    let lab = Lab::on_oneflow(&fixed(0), &[]);
    lab.fault("no-token on");
    let vm = add_worker(&lab);
    wait_for_words("set TOKEN=YES", || lab.log(vm));
}

#[test]
fn a_driver_that_fails_is_an_error_and_not_zero_gpus() {
    let lab = Lab::up(&(fixed(0) + "gpus = 1\n"));
    lab.fault("gpu-driver on");
    is_reported(&lab, add_worker(&lab), "the NVIDIA driver is installed but fails");
}
