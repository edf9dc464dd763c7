//! Several clouds.

use oneburst_tests::{Lab, wait_for_words, wait_until};

use super::two_clouds;

#[test]
fn what_the_first_cloud_cannot_give_comes_from_the_next_and_goes_back_first() {
    let lab = Lab::up(&(two_clouds(4) + "min = 1\n"));
    lab.fault("no-quota on --cloud home --room 1");
    let jobs = [(); 3].map(|()| lab.submit("--exclusive"));
    let nodes = jobs.each_ref().map(|job| job.wait_for_start(1));
    let mut clouds = lab.clouds();
    clouds.sort();
    assert_eq!(clouds, ["home", "home", "partner"], "{nodes:?}");
    wait_for_words("2 in home, 1 in partner", || lab.status_text());
    wait_for_words("No check failed", || lab.root("oneburst doctor || true"));

    lab.user("scancel --me");
    wait_until("the pool to be at its min", || lab.workers().len() == 1);
    assert_eq!(lab.clouds(), ["home"]);
}

#[test]
fn a_job_gets_its_vms_from_one_cloud_and_a_constraint_chooses_it_from_zero_workers() {
    let lab = Lab::up(&two_clouds(4));
    lab.wait_for_no_workers();
    lab.fault("no-quota on --cloud home --room 2");
    for (options, clouds) in
        [("-N3", &["partner"; 3][..]), ("-N2", &["home"; 2]), ("--constraint=partner", &["partner"])]
    {
        wait_until("the controller to see none", || lab.status()["pools"][0]["vms"] == 0);
        let job = lab.submit(options);
        job.wait_for_start(1);
        assert_eq!(lab.clouds(), clouds, "{options}");
        job.completes(1);
        lab.wait_for_no_workers();
    }
    let job = lab.submit("-N3 --constraint=home");
    wait_for_words("has a quota of 3 for VMS", || job.why());
    assert!(!lab.clouds().contains(&"partner".to_owned()));
}

#[test]
fn a_cloud_that_cannot_be_read_loses_no_node_and_holds_up_no_other() {
    let lab = Lab::up(&(two_clouds(3) + "min = 1\nclouds = [\"partner\", \"home\"]\n"));
    let kept = lab.submit("--exclusive");
    let node = kept.wait_for_start(1);
    for fault in ["gate-down", "gate-slow", "gate-cut"] {
        lab.fault(&format!("{fault} on --cloud partner"));
        wait_for_words("cloud partner cannot be read", || lab.problems());
        let job = lab.submit("--exclusive");
        assert_eq!(lab.vm_of(&job.wait_for_start(1)).cloud.unwrap(), "home");
        job.completes(1);
        wait_until("that VM to go", || lab.workers().len() == 1);
        lab.fault(&format!("{fault} off"));
        wait_until("the cloud to be read", || lab.problems().is_empty());
    }
    kept.completes(1);
    assert_eq!(lab.wait_for_idle(1), [node]);
}

#[test]
fn a_cloud_with_no_host_free_is_passed_over_and_a_pool_has_another_shape_in_each() {
    let lab = Lab::up(&(two_clouds(2) + "cpus = 1\n[pools.worker.in.partner]\ncpus = 2\n"));
    lab.wait_for_no_workers();
    assert_eq!(lab.user("srun -c2 printenv SLURM_CPUS_ON_NODE 2>/dev/null"), "2");
    lab.wait_for_no_workers();
    lab.fault("no-capacity on --cloud home");
    let job = lab.submit("");
    assert_eq!(lab.vm_of(&job.wait_for_start(1)).cloud.unwrap(), "partner");
    job.completes(1);
    lab.wait_for_no_workers();
}
