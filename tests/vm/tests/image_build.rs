//! `oneburst image build`, with a stand-in for the stock Debian and a mirror on the guests' network.
//! `make test-image-build` runs this.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use oneburst_model::VmState;
use oneburst_vm_tests::{Cloud, MIRROR, Watched, checkout, program};

const CLUSTER: &str = "scripts.s.text = \"#!/bin/sh\\ndate >/etc/built # a-licence-key\"\n[clouds.home]\n\
                       [pools.worker]\npackages = 'hello'\nsetup = 's'\n";

fn build_from(image: &str) -> String {
    format!("image build --from {image} --mirror {MIRROR} --snapshot --timeout 4h")
}

#[track_caller]
fn assert_leaves(cloud: &Cloud, images: &[&str]) {
    assert!(cloud.emulator.vms().iter().all(|vm| vm.state == VmState::Done));
    assert_eq!(cloud.front_end.template_names(), Vec::<String>::new());
    assert_eq!(cloud.front_end.image_names(), images);
}

#[test]
fn a_build_that_is_interrupted_or_killed_leaves_nothing_and_the_next_makes_an_image_without_secrets() {
    let Watched(cloud) = &Watched(Cloud::empty("image-build", &["stock"]));
    cloud.serve_mirror();
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let mut build = cloud.command(&build_from("stock"), CLUSTER).stderr(Stdio::piped()).spawn().unwrap();
        let mut said = BufReader::new(build.stderr.take().unwrap()).lines();
        assert!(said.any(|line| line.unwrap().contains("waiting for SSH")));
        kill(Pid::from_raw(build.id() as i32), signal).unwrap();
        assert!(!build.wait().unwrap().success());
        if signal == Signal::SIGINT {
            assert_leaves(cloud, &["stock"]);
        }
    }
    assert!(cloud.command(&build_from("stock"), CLUSTER).status().unwrap().success());
    assert_leaves(cloud, &["stock", "oneburst"]);

    let disk = cloud.file_of(*cloud.emulator.vms().last().unwrap().images.first().unwrap());
    let inspect = |request: &str| {
        program::run(std::process::Command::new("debugfs").args(["-R", request]).arg(format!(
            "{}?offset={}",
            disk.display(),
            64 << 20
        )))
    };
    assert!(inspect("ls /usr/bin").contains("hello") && inspect("cat /etc/built").contains("UTC"));
    assert!(!inspect("ls /etc/ssh").contains("ssh_host") && !inspect("ls /root/.ssh").contains("authorized_keys"));
    let digest = inspect("cat /var/lib/oneburst-software/setup.in-image");
    assert!(digest.len() == 64 && !digest.contains("licence"), "{digest}");
    let kept = checkout().join("target/image/built-in-a-vm.qcow2");
    program::run(std::process::Command::new("qemu-img").args(["convert", "-O", "qcow2"]).arg(&disk).arg(kept));
}
