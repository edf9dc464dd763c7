//! End-to-end scenarios of site configuration, CPU binding and GPU health. Each has a lab of its own.

mod binding;
mod changing;
mod gpus;
mod refusing;

use oneburst_tests::{Lab, wait_for_words};

const ONE_WORKER: &str = "[pools.worker]\nmin = 1\n";

/// Writes a file in the controller's /etc/oneburst.
fn put(lab: &Lab, name: &str, text: &str) {
    let write = "mkdir -p /etc/oneburst; printf %s \"$1\" >\"/etc/oneburst/$0\"";
    lab.run(&["exec", "controller", "--", "sh", "-ec", write, name, text]);
}

fn configure(lab: &Lab, text: &str) {
    put(lab, "config.toml", text);
}

fn reboot_controller(lab: &Lab) {
    lab.act("reboot", "controller");
    wait_for_words("\"ready\": true", || lab.root("oneburst status --json || true"));
}
