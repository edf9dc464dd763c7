//! A database that fails, and the limits that it holds.

use oneburst_tests::{Lab, wait_for_words, wait_until};
use test_tag::tag;

use crate::logins::feed;
use crate::{ACCOUNTING, ASSOCIATION, workers};

#[test]
fn jobs_run_while_the_database_is_down_and_are_on_record_afterwards() {
    let lab = Lab::up(&(workers(1) + ACCOUNTING));
    lab.user("srun -J before true");
    lab.root("chmod -x /usr/sbin/mariadbd");
    lab.signal("controller", "KILL", "mariadbd");
    lab.signal("controller", "KILL", "slurmdbd");
    wait_for_words("accounting is down", || lab.status_text());
    lab.user("srun -J during true");
    lab.let_the_controller_look(1);

    lab.root("chmod +x /usr/sbin/mariadbd");
    let expected = "before|researcher|COMPLETED\nduring|researcher|COMPLETED";
    let history = || feed(&lab, "sacct -anXP -o jobname,user,state", "");
    wait_until("sacct to show both jobs", || history().as_deref() == Ok(expected));
    assert!(
        lab.root("sreport -nP job sizesbyaccount start=now-1hour end=now+1hour; sreport cluster utilization")
            .contains("Cluster Utilization")
    );
}

#[test]
fn pools_grow_and_dead_vms_are_reaped_while_the_database_is_down() {
    let lab = Lab::up(&format!("pools.worker = {{ min = 1, max = 2, cpus = 2 }}\n{ACCOUNTING}"));
    lab.root("chmod -x /usr/sbin/slurmdbd");
    lab.signal("controller", "KILL", "slurmdbd");
    wait_for_words("accounting is down", || lab.status_text());

    // More tasks than nodes, so that the controller also looks the job up in full.
    let job = lab.submit("-N2 -n3");
    lab.act("kill", job.wait_for_start(1));
    job.wait_for_start(2);
    job.completes(2);
}

#[tag(not_in_ci)]
#[test]
fn a_frozen_daemon_is_named_and_the_pool_still_grows() {
    let lab = Lab::up(&format!("pools.worker = {{ min = 1, max = 3, cpus = 2 }}\n{ACCOUNTING}"));
    let isolation =
        "mariadb --no-defaults --skip-ssl --socket=/run/mysqld/mysqld.sock -Ne 'SELECT @@innodb_snapshot_isolation'";
    assert_eq!(lab.root(isolation), "0");
    for (daemon, options) in [("slurmdbd", "-N2 -n3"), ("mariadbd", "-N3 -n4")] {
        lab.signal("controller", "STOP", daemon);
        let job = lab.submit(options);
        wait_for_words(&format!("{daemon} runs but does not answer"), || lab.problems());
        job.wait_for_start(1);
        lab.signal("controller", "CONT", daemon);
        job.completes(1);
        wait_for_words("is healthy", || lab.status_text());
    }
}

#[tag(not_in_ci)]
#[test]
fn limits_from_an_included_file_cost_no_second_boot_and_no_vms_in_vain() {
    let lab = Lab::up(&format!("pools.worker = {{ max = 6, idle_timeout = '2s' }}\n{ACCOUNTING}"));
    lab.root(ASSOCIATION);
    lab.put("limits.conf", "AccountingStorageEnforce=limits\nPriorityWeightFairshare=1000\n");
    lab.configure("slurm.Include = 'limits.conf'");
    let applied = lab.root("oneburst config apply");
    assert!(!applied.contains("warning"), "{applied}");
    lab.root("sacctmgr -i modify user researcher set MaxNodes=3");

    let within_the_limit = || {
        let before = lab.scales().len();
        lab.user("srun -N3 true");
        assert_eq!(lab.scales()[before..], [("worker".to_owned(), 3)]);
    };
    assert_eq!(lab.booted_by(["worker"], within_the_limit), [3]);
    let beyond_it = || {
        let job = lab.submit("-N5");
        wait_for_words("outside the limit MaxTRESPJ=node=3 of its user", || job.why());
        lab.let_the_controller_look(2);
        lab.root(&format!("scancel {}", job.id));
    };
    assert_eq!(lab.booted_by(["worker"], beyond_it), [0]);

    lab.root("sacctmgr -i modify qos normal set MaxJobsPU=2");
    let six_tasks = || drop(lab.user("sbatch --wait --array=1-6 --exclusive --wrap 'sleep 1'"));
    lab.configure("slurm.Include = 'limits.conf'\npools.worker = { max = 6, idle_timeout = '8s' }");
    lab.root("oneburst config apply");
    assert_eq!(lab.booted_by(["worker"], six_tasks), [2]);
}
