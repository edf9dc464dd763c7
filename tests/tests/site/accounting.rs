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
