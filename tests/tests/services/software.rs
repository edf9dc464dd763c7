//! `packages`, `setup`, and the image's `seff`. apt installs from a folder that the VMs are given.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use oneburst_tests::{Lab, wait_for_words, wait_until};
use tempfile::TempDir;
use test_tag::tag;

use crate::{ACCOUNTING, workers};

/// A layer whose only apt source has the package `greeter`.
fn repository() -> TempDir {
    let layer = tempfile::tempdir().unwrap();
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("vm/local-apt-source");
    assert!(Command::new(script).arg(layer.path()).status().unwrap().success());
    std::fs::set_permissions(&layer, Permissions::from_mode(0o755)).unwrap();
    layer
}

#[test]
fn each_vm_installs_its_software_once_before_it_takes_a_job_and_is_replaced_when_that_changes() {
    let (layer, script) = (repository(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&script, "#!/bin/sh\r\nsleep 3; greet >>/etc/setup-ran; test -d /home/researcher\r\n").unwrap();
    let software = format!("packages = ['greeter']\nsetup = {:?}\n", script.path());
    let file = format!("[controller]\n{software}[pools.worker]\nmin = 1\nmax = 2\n{software}");
    let lab = Lab::up_with(&file, &["--layer", layer.path().to_str().unwrap()]);
    assert_eq!(lab.user("srun -N2 cat /etc/setup-ran 2>/dev/null"), "greetings\ngreetings");
    wait_for_words("greetings", || lab.root("cat /etc/setup-ran || true"));

    let worker = lab.workers()[0].id;
    lab.act("reboot", worker);
    lab.reboot_controller("reboot");
    assert_eq!(
        lab.user("srun -N2 cat /etc/setup-ran 2>/dev/null; cat /etc/setup-ran"),
        "greetings\ngreetings\ngreetings"
    );
    assert!(lab.on(worker, "oneburst-worker doctor || true").contains("its setup has run"));

    let job = lab.submit("");
    job.wait_for_start(1);
    lab.put("new.sh", "#!/bin/sh -e\nmkdir -p /scratch; mount -t tmpfs none /scratch; echo new >/scratch/proof");
    lab.configure("pools.worker.setup = 'new.sh'");
    lab.root("oneburst config apply");
    wait_for_words("1 outdated", || lab.status_text());
    let spanning = lab.submit_doing("-N2", "srun cat /scratch/proof >~/proofs");
    job.completes(1);
    spanning.completes(1);
    assert_eq!(lab.user("cat ~/proofs"), "new\nnew");
    lab.act("reboot", lab.workers()[0].id);
    assert_eq!(lab.user("srun -N2 cat /scratch/proof 2>/dev/null"), "new\nnew");
}

#[test]
fn software_that_fails_keeps_the_node_out_and_shows_its_last_words_until_it_is_mended() {
    let layer = repository();
    let lab = Lab::up_with(
        "pools.worker = { max = 1, idle_timeout = '2s', boot_timeout = '40s' }",
        &["--layer", layer.path().to_str().unwrap()],
    );
    lab.wait_for_no_workers();
    let apply = |keys: &str, script: &str| {
        lab.put("setup.sh", script);
        lab.configure(&format!("[pools.worker]\n{keys}"));
        lab.root("oneburst config apply");
    };
    apply("packages = ['greeter', 'no-such-package']", "");
    let job = lab.submit("");
    let for_root = || lab.root("oneburst status || [ $? = 3 ]");
    let said = wait_for_words("failed to boot", for_root);
    assert!(said.contains("Unable to locate package no-such-package"), "{said}");
    let for_a_user = lab.user(&format!(
        "oneburst status || true; oneburst events; oneburst why {}; cat /run/oneburst/status.json /run/oneburst/why.json",
        job.id
    ));
    assert!(
        for_a_user.contains("Root sees its last output") && !for_a_user.contains("Unable to locate"),
        "{for_a_user}"
    );
    wait_for_words("no-such-package", || lab.root("oneburst doctor || true"));
    assert!(lab.root("oneburst pool retry worker").contains("has forgotten its failures"));
    wait_for_words("end the back-off of pool worker", || lab.root("oneburst events"));

    apply("setup = 'setup.sh'\nsetup_timeout = '2s'", "#!/bin/sh\necho about to hang; sleep 999");
    wait_for_words("setup_timeout of 2 s, after: about to hang", for_root);
    assert_eq!(job.starts(), [""; 0]);
    apply("setup = 'setup.sh'", "#!/bin/sh\ntrue");
    job.completes(1);

    lab.configure("controller.packages = 'nor-this-one'");
    lab.root("oneburst config apply");
    wait_for_words("cannot set the controller up", || lab.problems());
}

#[tag(not_in_ci)]
#[test]
fn seff_says_what_a_job_has_used() {
    let lab = Lab::up(&(workers(1) + ACCOUNTING + "slurm.JobAcctGatherFrequency = 'task=1'\n"));
    let seff = Path::new(env!("CARGO_MANIFEST_DIR")).join("../appliance/image/files/usr/local/bin/seff");
    lab.send("controller", &seff, "install /dev/stdin /usr/local/bin/seff");
    let work = "perl -e \"\\$x = q(a) x 50e6; 1 while (times)[0] < 2; sleep 2\"";
    let job = lab.submit_doing("-c2 --mem=1G", work);
    job.completes(1);
    wait_until("the record", || lab.user(&format!("seff {} 2>&1 || true", job.id)).contains("COMPLETED"));
    let said = lab.user(&format!("seff {}", job.id));
    let figure =
        |label| said.split_once(label).unwrap().1.split(' ').next().unwrap().replace(':', "").parse::<f64>().unwrap();
    assert!(
        said.contains("Cores: 2") && said.contains("of 1024 MiB") && said.contains("CPU Utilized: 00:00:0"),
        "{said}"
    );
    assert!((45.0..200.0).contains(&figure("Memory Utilized: ")) && !said.contains("CPU Utilized: 00:00:00"), "{said}");
}
