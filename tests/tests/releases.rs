//! Clusters whose VMs have different releases of Slurm, as in the middle of an upgrade. `make test-releases` runs this.

use oneburst_tests::attached::{ACCOUNTING, CLOUD_POOL, CONFIGLESS, burst_and_detach};
use oneburst_tests::{Lab, wait_for, wait_for_words};

const POOLS: &str = "[pools.old]\nmax = 2\nidle_timeout = \"2s\"\n[pools.new]\nmax = 2\nidle_timeout = \"2s\"\n";

#[test]
fn a_newer_controller_grows_reaps_and_shrinks_pools_of_both_releases() {
    let lab = Lab::up_with(POOLS, &["--suite", "forky", "--pool-suite", "old=trixie"]);
    lab.wait_for_no_workers();
    for (pool, release) in [("old", "24.11"), ("new", "26.05")] {
        let job = lab.submit(&format!("-p {pool}"));
        let node = job.wait_for_start(1);
        assert!(lab.root(&format!("scontrol show node {node}")).contains(&format!("Version={release}")));
        let versions = format!("slurmctld 26.05 accepts this VM's credentials; slurmd is {release}");
        wait_for_words(&versions, || lab.on(&node, "oneburst-worker doctor || true"));
        lab.act("kill", node);
        job.wait_for_start(2);
        job.completes(2);
    }
    lab.wait_for_no_workers();
}

#[test]
fn a_job_that_takes_either_of_two_licences_gets_a_vm_while_one_is_free() {
    let cluster = "[pools.worker]\nmax = 3\ncpus = 1\nidle_timeout = \"2s\"\n[slurm]\nLicenses = \"a:1,b:1\"\n";
    let lab = Lab::up_with(cluster, &["--suite", "forky"]);
    lab.wait_for_no_workers();
    let jobs = ["-L 'a|b'"; 3].map(|options| lab.submit(options));
    jobs[..2].iter().for_each(|job| drop(job.wait_for_start(1)));
    wait_for_words("Waits for the licence", || jobs[2].why());
    lab.let_the_controller_look(2);
    assert_eq!(lab.workers().len(), 2);
}

#[test]
fn a_worker_that_is_newer_than_its_controller_says_so() {
    let lab = Lab::up_with("[pools.new]\n", &["--suite", "trixie", "--pool-suite", "new=forky"]);
    lab.run(&["scale", "new", "1"]);
    let vm = wait_for("the VM", || lab.workers().pop()).id;
    let problem =
        || String::from_utf8(lab.attempt(&["attribute", &vm.to_string(), "ONEBURST_PROBLEM"]).stdout).unwrap();
    wait_for_words("Slurm 26.05", problem);
    wait_for_words("upgrade the controller first", || lab.on(vm, "oneburst-worker doctor || true"));
}

#[test]
fn a_newer_site_bursts_to_older_vms_and_is_left_as_it_was() {
    for slurm_lines in ["".to_owned(), format!("{CONFIGLESS}{ACCOUNTING}")] {
        let lab = Lab::site(CLOUD_POOL, &slurm_lines, &["--suite", "forky", "--pool-suite", "cloud=trixie"]);
        assert!(lab.root("scontrol show config").contains("= 26.05"));
        assert!(lab.root("oneburst attach check 2>&1").contains("may fail to start tasks there"));
        lab.root("echo EnableExtraControllers=all >>/etc/slurm/cgroup.conf; scontrol reconfigure");
        burst_and_detach(&lab);
        assert!(lab.run(&["logs", &lab.workers_ever()[0].id.to_string()]).contains("sets EnableExtraControllers"));
        assert!(lab.run(&["logs", &lab.workers_ever()[0].id.to_string(), "--daemons"]).contains("version 24.11"));
    }
}
