//! Whether jobs share a VM, which each release of Slurm prints in its own way.

use oneburst_tests::Lab;

const FOUR_CPUS: &str = "[pools.worker]\nmax = 8\ncpus = 4\nidle_timeout = \"2s\"\n";

/// How many VMs boot for jobs that are all queued before any is asked for, and that then run at once.
fn vms_for(lab: &Lab, options: &str, jobs: usize) -> usize {
    lab.wait_for_no_workers();
    lab.root("oneburst pool pause worker");
    lab.let_the_controller_look(1);
    let before = lab.workers_ever().len();
    let jobs: Vec<_> = (0..jobs).map(|_| lab.submit(options)).collect();
    lab.root("oneburst pool resume worker");
    jobs.iter().for_each(|job| drop(job.wait_for_start(1)));
    jobs.iter().for_each(|job| job.completes(1));
    lab.workers_ever().len() - before
}

#[test]
fn eight_one_cpu_jobs_boot_two_four_cpu_vms_and_exclusive_ones_get_one_each() {
    let lab = Lab::up(FOUR_CPUS);
    assert_eq!(vms_for(&lab, "", 8), 2);
    assert_eq!(vms_for(&lab, "--exclusive", 3), 3);
}

#[test]
fn jobs_in_an_exclusive_partition_get_a_vm_each() {
    let lab = Lab::up(&format!("{FOUR_CPUS}[partitions.whole]\npools = [\"worker\"]\nOverSubscribe = \"EXCLUSIVE\"\n"));
    assert_eq!(vms_for(&lab, "-p whole", 2), 2);
}
