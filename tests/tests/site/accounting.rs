//! A database that fails.

use oneburst_tests::{Lab, wait_for_words, wait_until};

use crate::logins::feed;
use crate::{ACCOUNTING, workers};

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
