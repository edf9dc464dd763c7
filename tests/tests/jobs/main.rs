//! End-to-end scenarios of what a job finds on a worker, and of what it leaves there. Each has a lab of its own.

mod isolation;
mod launches;
mod results;
mod site;

use oneburst_tests::{Lab, wait_for};

/// Lists the files that [`LEAVE_FILES`] has made.
const FIND_FILES: &str = "find /tmp /var/tmp /dev/shm -name left-behind";
const LEAVE_FILES: &str = "touch /tmp/left-behind /var/tmp/left-behind /dev/shm/left-behind";

/// Waits for the end of a job, and returns what `scontrol` then shows of it.
#[track_caller]
fn record_at_the_end(lab: &Lab, job: &str) -> String {
    wait_for(&format!("job {job} to end"), || {
        let record = lab.root(&format!("scontrol show job {job}"));
        ["JobState=COMPLETED", "JobState=FAILED"].iter().any(|state| record.contains(state)).then_some(record)
    })
}

/// Requires that the job fails, and that Slurm's record of it has the cause.
#[track_caller]
fn assert_fails(lab: &Lab, job: &str, cause: &str) {
    let record = record_at_the_end(lab, job);
    assert!(
        record.contains("JobState=FAILED") && record.contains(&format!("AdminComment=oneburst: {cause}")),
        "{record}"
    );
}

/// What a command that the ordinary user runs on a worker by SSH prints, or why that is refused.
#[track_caller]
fn by_ssh(lab: &Lab, node: &str, command: &str) -> String {
    lab.user(&format!("ssh -o BatchMode=yes {} '{command}' 2>&1 || true", lab.vm_of(node).ip.unwrap()))
}

#[track_caller]
fn assert_ssh_is_refused(lab: &Lab, node: &str) {
    let said = oneburst_tests::wait_for_words("researcher has no job on this worker", || {
        by_ssh(lab, node, "echo $((6 * 7))x")
    });
    assert!(!said.contains("42x"), "{said}");
}
