//! Which jobs get VMs, and when.

use oneburst_tests::attached::{ACCOUNTING, CLOUD_POOL, CONFIGLESS, burst_and_detach};
use oneburst_tests::{Lab, wait_for_words};
use test_tag::tag;

use crate::SLURM_CONF;

#[tag(not_in_ci)]
#[test]
fn a_site_with_a_file_on_each_node_bursts_and_is_left_as_it_was() {
    burst_and_detach(&Lab::site(CLOUD_POOL, "", &[]));
}

#[test]
fn a_configless_site_with_accounting_bursts_and_is_left_as_it_was() {
    let lab = Lab::site(CLOUD_POOL, &format!("{CONFIGLESS}{ACCOUNTING}AccountingStorageEnforce=associations\n"), &[]);
    lab.root("sacctmgr -i add account physics; sacctmgr -i add user researcher account=physics");
    wait_for_words("researcher", || lab.root("scontrol show assoc_mgr flags=users"));
    burst_and_detach(&lab);
    wait_for_words("cloud|physics|COMPLETED", || lab.root("sacct -aXPn -S now-1hours -o partition,account,state"));
}

#[test]
fn a_job_that_the_sites_limits_or_rules_of_access_keep_from_vms_boots_none() {
    let lab = Lab::site(CLOUD_POOL, &format!("{ACCOUNTING}AccountingStorageEnforce=limits\n"), &[]);
    lab.root("sacctmgr -i add account physics,biology; sacctmgr -i add qos high");
    lab.root("sacctmgr -i add user researcher account=physics MaxJobs=1");
    lab.attach();
    lab.wait_for_no_vms();
    let booted = lab.workers_ever().len();
    let whole_site = "sbatch --parsable --nodes=2 --exclusive --output=/dev/null --wrap 'sleep 600'";
    let id = lab.root(whole_site);
    wait_for_words("RUNNING", || lab.root(&format!("squeue -h -j {id} -o %T")));

    for (rule, lifted, cause) in [
        ("AllowAccounts=biology", "AllowAccounts=ALL", "does not admit its account"),
        ("AllowQos=high", "AllowQos=ALL", "does not admit its QOS"),
        ("AllowGroups=root", "AllowGroups=ALL", "is for other groups"),
    ] {
        lab.root(&format!("scontrol update partitionname=cloud {rule}"));
        let job = lab.submit("--partition=batch,cloud");
        wait_for_words(&format!("Waits for the site's own nodes, and boots nothing: partition cloud {cause}"), || {
            job.why()
        });
        lab.root(&format!("scancel {}", job.id));
        lab.let_the_controller_look(1);
        lab.root(&format!("scontrol update partitionname=cloud {lifted}"));
    }
    assert_eq!(lab.workers_ever().len(), booted);

    let jobs = [(); 3].map(|()| lab.submit("--partition=batch,cloud --exclusive"));
    assert!(jobs[0].wait_for_start(1).starts_with("cloud-"));
    wait_for_words("too little of MaxJobs=1", || jobs[2].why());
    lab.let_the_controller_look(2);
    assert_eq!(lab.workers_ever().len(), booted + 1);
}

#[test]
fn a_job_in_a_partition_of_the_sites_waits_for_its_nodes_until_burst_after() {
    let file = |delay| format!("{CLOUD_POOL}burst_after = '{delay}'\n[clouds.home]\n[attach]\n");
    let lab = Lab::attached(&file("1h"), "");
    lab.root(&format!("sed -i '/^PartitionName=batch/d' {SLURM_CONF}"));
    lab.root(&format!(
        "echo 'PartitionName=batch Nodes=site[1-2],cloud Default=YES' >>{SLURM_CONF}; scontrol reconfigure"
    ));
    lab.wait_for_no_vms();
    let booted = lab.workers_ever().len();
    let running = lab.submit("--nodes=2 --exclusive");
    running.wait_for_start(1);
    let waiting = lab.submit("");
    wait_for_words("burst_after", || waiting.why());
    assert_eq!(lab.workers_ever().len(), booted);

    // The site's nodes could never run this one, so it has nothing to wait for.
    let large = lab.submit("--mem=3000M");
    assert!(large.wait_for_start(1).starts_with("cloud-"));
    large.completes(1);

    let later = lab.submit("--exclusive --nodes=2");
    wait_for_words("burst_after", || later.why());
    lab.configure(&file("1s"));
    lab.root("oneburst config apply");
    assert!(later.wait_for_start(1).starts_with("cloud-"));
    [waiting, later, running].iter().for_each(|job| job.completes(1));
}

#[test]
fn the_sites_types_of_job_and_gpu_pools_work_together() {
    let pools = format!("{CLOUD_POOL}[pools.gpu]\nmax = 1\ngpus = 2\nidle_timeout = '2s'\n");
    let lab = Lab::attached(&pools, "SelectTypeParameters=CR_Core_Memory\nDefMemPerCPU=500\n");
    lab.wait_for_no_vms();
    assert_eq!(lab.user("srun --partition=batch,gpu --gpus=2 printenv CUDA_VISIBLE_DEVICES"), "0,1");
    assert_eq!(lab.user("srun --partition=cloud sh -c 'squeue -h -j $SLURM_JOB_ID -o %m'"), "500M");
    let hosts = lab.user("srun --partition=batch hostname : --partition=cloud hostname 2>/dev/null | sort | cut -c1-4");
    assert_eq!(hosts, "clou\nsite");
}
