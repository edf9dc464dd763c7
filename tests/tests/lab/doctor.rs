//! For each fault of the lab that lasts, `doctor` names the cause. On a sound cluster it passes.

use oneburst_tests::{Lab, wait_for, wait_for_words, wait_until};
use test_tag::tag;

use crate::{elastic, fixed};

const CONTROLLER: &str = "controller";

/// The exit code, and the report.
fn doctor(lab: &Lab, vm: &str) -> (Option<i32>, String) {
    let program = if vm == CONTROLLER { "oneburst" } else { "oneburst-worker" };
    let output = lab.attempt(&["exec", vm, "--", program, "doctor"]);
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
fn names(lab: &Lab, vm: &str, cause: &str) {
    wait_for_words(cause, || {
        let (code, report) = doctor(lab, vm);
        let failures: Vec<_> = report.lines().filter(|line| line.starts_with("FAILED")).collect();
        assert_eq!(code, Some(if failures.is_empty() { 0 } else { 3 }), "{report}");
        failures.join("\n")
    });
}

#[track_caller]
fn passes(lab: &Lab, vm: &str) {
    let lines_that_are_not_ok = || {
        let (code, report) = doctor(lab, vm);
        format!("{code:?}{}", String::from_iter(report.lines().filter(|line| !line.starts_with("ok"))))
    };
    wait_for_words("Some(0)No check failed.", lines_that_are_not_ok);
}

/// Switches each fault on, and has the doctor of each VM name it. Afterwards both must pass.
fn diagnose(lab: Lab, cases: &[(&str, &str, &str)]) {
    let worker = lab.wait_for_idle(1).remove(0);
    for (fault, on_the_controller, on_the_worker) in cases {
        lab.fault(&format!("{fault} on"));
        for (vm, cause) in [(CONTROLLER, on_the_controller), (&worker, on_the_worker)] {
            if !cause.is_empty() {
                names(&lab, vm, cause);
            }
        }
        lab.fault(&format!("{fault} off"));
    }
    passes(&lab, CONTROLLER);
    passes(&lab, &worker);
}

#[test]
fn each_way_in_which_onegate_fails_is_named() {
    diagnose(
        Lab::on_oneflow(&fixed(1), &[]),
        &[
            ("gate-down", "503", "503"),
            ("flow-down", "OneFlow", "OneFlow"),
            ("gate-empty", "empty", "empty"),
            ("gate-cut", "before the reply was whole", "before the reply was whole"),
            ("gate-slow", "did not answer in time", "did not answer in time"),
        ],
    );
}

#[test]
fn trouble_with_a_port_a_network_a_disk_or_a_driver_is_named() {
    diagnose(
        Lab::up(&(fixed(1) + "gpus = 1\nsilence_timeout = '1h'\n")),
        &[
            ("port-closed", "", "cannot reach port 6817 of the controller"),
            ("--pool worker network-cut", "cannot reach port 6818 of VM", "no usable answer from"),
            // The disk "is full" only until the agent gives up its reserve, and then "has next to no room".
            ("disk-full", " disk ", ""),
            ("gpu-driver", "", "the NVIDIA driver is installed but fails"),
        ],
    );
}

#[test]
fn a_gpu_that_fails_is_named() {
    for (fault, cause) in [("gpu-lost", "lost"), ("gpu-ecc", "uncorrected")] {
        let lab = Lab::on_oneflow(&(fixed(1) + "gpus = 1\n"), &[]);
        lab.fault(&format!("{fault} on"));
        names(&lab, CONTROLLER, cause);
        names(&lab, &lab.workers()[0].hostname, cause);
    }
}

#[tag(not_in_ci)]
#[test]
fn a_cloud_that_gives_no_vm_is_named() {
    for (fault, cause) in [
        ("no-capacity", "no CPU capacity"),
        ("no-lease", "lease"),
        ("boot-failure", "failed to boot"),
        ("boot-hang", "did not join the cluster"),
    ] {
        let lab = Lab::up(&(elastic(1) + "boot_timeout = \"12s\"\n"));
        lab.fault(&format!("{fault} on"));
        lab.submit("");
        names(&lab, CONTROLLER, cause);
    }
}

#[test]
fn a_worker_that_booted_wrongly_is_named() {
    for (fault, cause) in
        [("clock-skew", "the clock of this VM"), ("no-token", "TOKEN"), ("boot-hang", "the agent is not running")]
    {
        let lab = Lab::up(&fixed(0));
        lab.fault(&format!("{fault} on"));
        lab.run(&["scale", "worker", "1"]);
        let vm = wait_for("the VM", || lab.workers().pop().filter(|vm| vm.state == "RUNNING"));
        names(&lab, &vm.id.to_string(), cause);
    }
}

#[test]
fn a_vm_that_is_off_lost_or_will_not_go_is_named() {
    let lab = Lab::up(&fixed(2));
    let nodes = lab.wait_for_idle(2);
    lab.act("poweroff --hard", &nodes[0]);
    names(&lab, CONTROLLER, "is powered off");
    lab.act("crash", &nodes[1]);
    names(&lab, CONTROLLER, "lost");

    let lab = Lab::up(&elastic(1));
    lab.fault("terminate-fails on");
    lab.user("srun true");
    names(&lab, CONTROLLER, "after several requests to terminate it");
}

#[test]
fn a_parked_vm_and_a_login_node_are_no_trouble() {
    let lab = Lab::up(&(elastic(1) + "parked = 1\n[login]\n[clouds.home]\n"));
    wait_for_words("1 parked", || lab.status_text());
    wait_for_words("2 VMs, and none in trouble", || doctor(&lab, CONTROLLER).1);
    passes(&lab, CONTROLLER);
    let login = lab.workers().into_iter().find(|vm| vm.role == "login").unwrap().id.to_string();
    assert!(lab.on(&login, "oneburst doctor 2>&1 || true").contains("run `oneburst-worker doctor` here"));
    passes(&lab, &login);
    drop(lab);

    let lab = Lab::on_oneflow(&(fixed(1) + "[login]\n"), &[]);
    wait_for_words("2 VMs, and none in trouble", || doctor(&lab, CONTROLLER).1);
    passes(&lab, CONTROLLER);
}

#[test]
fn a_controller_without_its_agent_is_named() {
    let lab = Lab::on_oneflow(&fixed(1), &["--fault", "controller-late", "--no-wait"]);
    names(&lab, CONTROLLER, "the agent is not running");
    let vm = wait_for("the VM", || lab.workers().pop().filter(|vm| vm.state == "RUNNING"));
    names(&lab, &vm.id.to_string(), "waiting for the controller");
}

#[test]
fn the_directory_is_checked_and_a_bundle_holds_no_secret() {
    let inputs = "[inputs]\nONEAPP_LDAP_ENABLE = \"YES\"\nONEAPP_LDAP_ADMIN_PASSWORD = \"correct horse\"\n";
    let lab = Lab::up(&(fixed(1) + inputs + "[dashboard]\ntoken = \"sixteen-letters-long\"\n"));
    let worker = lab.wait_for_idle(1).remove(0);
    let key = lab.munge_key();
    for (vm, program) in [(CONTROLLER, "oneburst"), (&worker, "oneburst-worker")] {
        passes(&lab, vm);
        let token = lab.token_of(vm);
        // As if a daemon had logged them.
        lab.on(vm, &format!("echo 'leaked {key} {token}' >>/var/log/oneburst/munged.log"));
        let unpack =
            format!("{program} doctor --bundle /root/b.tgz >/dev/null; stat -c %a /root/b.tgz; tar xzOf /root/b.tgz");
        let bundle = lab.on(vm, &unpack);
        assert!(bundle.starts_with("600") && bundle.contains("leaked [hidden] [hidden]"), "{bundle}");
        for secret in [&key, &token, "correct horse", "sixteen-letters-long"] {
            assert!(!bundle.contains(secret), "{secret} is in the bundle of {vm}");
        }
    }
    assert!(lab.root("oneburst doctor --bundle - | tar tz").contains("doctor.json"));
    assert!(lab.root("oneburst template - 2>&1 || true").contains("write ./-"));
    assert!(lab.user("oneburst doctor 2>&1 || true").contains("run the command as root"));
    lab.signal(CONTROLLER, "STOP", "slapd");
    wait_until("the directory to fail", || doctor(&lab, &worker).1.contains("FAILED   directory"));
    lab.signal(CONTROLLER, "CONT", "slapd");
}
