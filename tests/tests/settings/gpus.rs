//! GPUs that fail.

use oneburst_tests::{Lab, wait_for, wait_for_words, wait_until};

#[test]
fn a_lost_gpu_drains_its_node_and_the_next_gpu_job_runs_on_a_new_vm() {
    let lab = Lab::up("[pools.gpu]\nmin = 1\nmax = 1\ngpus = 2\nboot_timeout = \"100s\"\n");
    let running = lab.submit("--gres=gpu:1");
    let failing = lab.vm_of(&running.wait_for_start(1));
    let node = lab.root(&format!("scontrol show node {}", failing.hostname));
    assert!(node.contains("Gres=gpu:h100:2(S:0)"), "Slurm knows which socket the GPUs are near: {node}");

    lab.fault("gpu-lost on");
    lab.fault("gpu-lost off");
    wait_for_words("draining gres/gpu: GPU 0 is lost", || lab.state_and_reason(&failing.hostname));
    wait_for_words("GPU 0 is lost", || lab.status_text());
    let next = lab.submit("--gres=gpu:1");
    lab.let_the_controller_look(2);
    assert_eq!((running.state(), next.state()), ("RUNNING".into(), "PENDING".into()));

    running.completes(1);
    assert_ne!(lab.vm_of(&next.wait_for_start(1)).id, failing.id);
    next.completes(1);
    assert!(lab.workers().iter().all(|vm| vm.id != failing.id));
}

#[test]
fn a_memory_error_spares_an_administrators_drain_and_outlasts_it() {
    let lab = Lab::on_oneflow("[pools.gpu]\nmin = 2\ngpus = 1\n", &[]);
    let [held, other] = <[String; 2]>::try_from(lab.wait_for_idle(2)).unwrap();
    lab.root(&format!("scontrol update nodename={held} state=drain reason=mine"));
    lab.fault("gpu-ecc on");
    let drained = "drained gres/gpu: GPU 0 has uncorrected memory errors";
    wait_until("the other node to be drained", || lab.state_and_reason(&other) == drained);
    wait_for_words("uncorrected memory errors", || lab.log(&held));

    // A VM that boots with such a GPU never takes a job.
    lab.run(&["scale", "gpu", "3"]);
    let late = wait_for("the third VM", || lab.workers().get(2).map(|vm| vm.id));
    wait_for_words("so this VM takes no jobs", || lab.log(late));
    assert_eq!(lab.nodes().len(), 2);

    assert_eq!(lab.state_and_reason(&held), "drained mine");
    lab.root(&format!("scontrol update nodename={held} state=resume"));
    wait_for_words(drained, || lab.state_and_reason(&held));
}

#[test]
fn each_mig_instance_is_a_gpu_and_a_missing_fabric_manager_drains_the_node() {
    // The driver's files for two instances of the first GPU. The lab's /proc has no room for them but by a mount.
    let mig = "#!/bin/sh -e
        mount -t tmpfs driver /proc/driver; mkdir /dev/nvidia-caps; touch /run/nvidia-gpu-mig
        for minor in 1 2; do
            part=/proc/driver/nvidia/capabilities/gpu0/mig/gi$minor; mkdir -p $part/ci0
            echo \"DeviceFileMinor: ${minor}0\" >$part/access; echo \"DeviceFileMinor: ${minor}1\" >$part/ci0/access
            for file in 0 1; do mknod /dev/nvidia-caps/nvidia-cap$minor$file c 1 3; done
        done
        exec oneburst-worker run";
    let mut script = tempfile::NamedTempFile::new().unwrap();
    std::io::Write::write_all(&mut script, mig.as_bytes()).unwrap();
    let boot_script = format!("--boot-script=gpu={}", script.path().display());
    let lab = Lab::up_with("[pools.gpu]\nmin = 1\ngpus = 2\ncpus = 4\n", &[&boot_script]);
    let node = lab.wait_for_idle(1).remove(0);
    assert_eq!(lab.root("sinfo -h -p all -o %G"), "gpu:h100:1(S:0),gpu:h100_mig:2(S:0)");
    let jobs =
        [lab.submit("--gres=gpu:h100_mig:1"), lab.submit("--gres=gpu:h100_mig:1"), lab.submit("--gres=gpu:h100")];
    jobs.iter().for_each(|job| drop(job.wait_for_start(1)));

    lab.on(&node, "mkdir -p /proc/driver/nvidia-nvswitch/devices/0000:05:00.0");
    wait_for_words("nv-fabricmanager does not run", || lab.state_and_reason(&node));
}

#[test]
fn a_vm_whose_gpu_has_no_driver_stays_out_and_says_why() {
    let mut script = tempfile::NamedTempFile::new().unwrap();
    let without_the_driver = "#!/bin/sh -e\nrm /usr/lib/libnvidia-ml.so*\nexec oneburst-worker run\n";
    std::io::Write::write_all(&mut script, without_the_driver.as_bytes()).unwrap();
    let boot_script = format!("--boot-script=gpu={}", script.path().display());
    let lab = Lab::up_with("[pools.gpu]\nmin = 1\nmax = 1\ngpus = 1\n", &[&boot_script, "--no-wait"]);
    let status = || lab.attempt(&["exec", "controller", "--", "oneburst", "status"]).stdout;
    wait_for_words("has an NVIDIA GPU and no driver", || String::from_utf8_lossy(&status()).into_owned());
    assert_eq!(lab.nodes(), []);
}
