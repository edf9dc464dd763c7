//! What the controller keeps on its disk, when that is full or damaged.

use oneburst_tests::{Lab, wait_for_words, wait_until};

use crate::fixed;

#[test]
fn a_job_that_completes_on_a_full_disk_does_not_run_again_after_a_reboot() {
    let lab = Lab::up(&fixed(1));
    let job = lab.submit("");
    job.wait_for_start(1);
    lab.let_slurm_save();
    lab.fault("disk-full on");
    wait_for_words("Slurm saves into a reserve", || lab.problems());
    job.completes(1);
    lab.root("touch /run/mark; sbatch --hold --output=/dev/null --wrap true");
    wait_until("Slurm to save", || lab.root("find /var/spool/slurmctld/job_state -newer /run/mark | wc -l") == "1");

    lab.reboot_controller("reboot --hard");
    lab.fault("disk-full off");
    lab.wait_for_idle(1);
    assert_eq!((job.state(), job.starts().len()), ("COMPLETED".to_owned(), 1));
    wait_until("the reserve to be made again", || lab.root("ls /var/lib/oneburst-reserve | wc -l") == "256");
}

#[test]
fn each_damaged_file_is_named_for_what_it_is() {
    let lab = Lab::up(&fixed(1));
    let job = lab.submit("");
    job.wait_for_start(1);
    let names = ["slurm-files.json", "accepted.json", "state.json", "history.json"];
    lab.signal("controller", "STOP", "oneburst controller");
    for name in names {
        lab.root(&format!("printf '{{\"version\": 1, \"on_d' >/var/lib/oneburst/{name}"));
    }
    lab.signal("controller", "KILL", "oneburst controller");
    for name in names {
        let status = wait_for_words(&format!("/var/lib/oneburst/{name} was damaged"), || lab.status_text());
        assert!(!status.contains("by hand and"), "{status}");
    }
    assert!(!lab.problems().contains("edit"), "{}", lab.problems());

    lab.root("rm /var/lib/oneburst/damaged.*");
    wait_for_words("is healthy", || lab.status_text());
    job.completes(1);
}

#[test]
fn a_file_from_a_later_release_stops_the_agent_and_is_left_as_it_is() {
    const FILE: &str = "/var/lib/oneburst/slurm-files.json";
    const LATER: &str = r#"{"version":2,"files":[]}"#;
    let lab = Lab::up(&fixed(1));
    let job = lab.submit("");
    job.wait_for_start(1);
    lab.signal("controller", "STOP", "oneburst controller");
    lab.root(&format!("cp {FILE} /root/kept; echo '{LATER}' >{FILE}"));
    lab.signal("controller", "KILL", "oneburst controller");
    wait_for_words(&format!("{FILE} is of version 2, from a later release"), || lab.problems());
    assert_eq!(lab.root(&format!("cat {FILE}")), LATER);

    lab.root(&format!("mv /root/kept {FILE}"));
    wait_for_words("is healthy", || lab.status_text());
    job.completes(1);
}

#[test]
fn a_job_that_ends_while_the_key_changes_leaves_the_queue() {
    let lab = Lab::on_oneflow(&fixed(1), &[]);
    let job = lab.submit("");
    let node = job.wait_for_start(1);
    // The worker keeps the old key until the job has ended under it.
    lab.signal(&node, "STOP", "oneburst-worker run");
    let proof = lab.run(&["attribute", "controller", "SLURM_MUNGE_KEY"]);
    lab.replace_the_munge_key();
    wait_until("the new key to be out", || lab.run(&["attribute", "controller", "SLURM_MUNGE_KEY"]) != proof);
    wait_until("Slurm to take it", || lab.root(&format!("scancel {} && echo done || true", job.id)) == "done");
    job.wait_for_state("COMPLETING");
    lab.signal(&node, "CONT", "oneburst-worker run");
    job.wait_for_state("CANCELLED");
    assert_eq!(lab.user("srun echo next"), "next");
}
