//! What keeps a job from waiting longer, or from costing more, than it must.

use oneburst_tests::{Lab, wait_for_words, wait_until};

#[test]
fn a_job_waits_for_a_node_that_is_about_to_be_free_and_boots_nothing() {
    let lab = Lab::up_with("[pools.worker]\nmin = 1\nmax = 4\n", &["--boot-delay", "25"]);
    let running = lab.submit("--exclusive --time=10");
    running.wait_for_start(1);
    lab.root(&format!("scontrol update jobid={} endtime=now+20", running.id));
    let next = lab.submit("--exclusive");
    wait_for_words("about to be free", || next.why());
    lab.user(&format!("touch end-{}", running.id));
    next.completes(1);
    assert_eq!(lab.workers_ever().len(), 1);
}

#[test]
fn in_a_long_queue_a_new_job_a_task_a_dependant_and_a_cancellation_are_all_seen() {
    let lab = Lab::up("[pools.worker]\nmax = 4\nidle_timeout = '2s'\n");
    lab.fill_the_queue(3000, "--hold");
    wait_until("the queue to be counted", || lab.status()["pending_jobs"] == 3000);
    let first = lab.submit("--exclusive");
    let dependant = lab.submit(&format!("-N2 --dependency=afterok:{}", first.id));
    first.wait_for_start(1);
    wait_for_words("Waits for other jobs", || dependant.why());
    first.completes(1);
    dependant.completes(1);

    let array = lab.submit("--exclusive --array=1-6");
    let counted = || ["running_jobs", "pending_jobs"].map(|key| lab.status()[key].as_u64().unwrap());
    wait_until("four tasks to run", || counted() == [4, 3002]);
    lab.root(&format!("scancel {}", array.id));
    wait_until("the array to be gone", || counted() == [0, 3000]);
    lab.wait_for_no_workers();
}
