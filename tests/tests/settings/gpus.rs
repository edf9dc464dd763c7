//! GPUs that fail.

use oneburst_tests::{Lab, wait_for, wait_for_words, wait_until};

fn state_and_reason(lab: &Lab, node: &str) -> String {
    lab.root(&format!("sinfo --noheader --partition=all --nodes={node} --format='%T %E'"))
}

#[test]
fn a_lost_gpu_drains_its_node_and_the_next_gpu_job_runs_on_a_new_vm() {
    let lab = Lab::up("[pools.gpu]\nmin = 1\nmax = 1\ngpus = 2\nboot_timeout = \"100s\"\n");
    let running = lab.submit("--gres=gpu:1");
    let failing = lab.vm_of(&running.wait_for_start(1));
    let node = lab.root(&format!("scontrol show node {}", failing.hostname));
    assert!(node.contains("Gres=gpu:h100:2(S:0)"), "Slurm knows which socket the GPUs are near: {node}");

    lab.fault("gpu-lost on");
    lab.fault("gpu-lost off");
    wait_for_words("draining gres/gpu: GPU 0 is lost", || state_and_reason(&lab, &failing.hostname));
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
    let lab = Lab::up("[pools.gpu]\nmin = 2\ngpus = 1\n");
    let [held, other] = <[String; 2]>::try_from(lab.wait_for_idle(2)).unwrap();
    lab.root(&format!("scontrol update nodename={held} state=drain reason=mine"));
    lab.fault("gpu-ecc on");
    let drained = "drained gres/gpu: GPU 0 has uncorrected memory errors";
    wait_until("the other node to be drained", || state_and_reason(&lab, &other) == drained);
    wait_for_words("uncorrected memory errors", || lab.log(&held));

    // A VM that boots with such a GPU never takes a job.
    lab.run(&["scale", "gpu", "3"]);
    let late = wait_for("the third VM", || lab.workers().get(2).map(|vm| vm.id));
    wait_for_words("so this VM takes no jobs", || lab.log(late));
    assert_eq!(lab.nodes().len(), 2);

    assert_eq!(state_and_reason(&lab, &held), "drained mine");
    lab.root(&format!("scontrol update nodename={held} state=resume"));
    wait_for_words(drained, || state_and_reason(&lab, &held));
}
