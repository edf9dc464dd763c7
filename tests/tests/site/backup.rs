//! From one controller to another.

use oneburst_tests::{Lab, wait_until};

use crate::logins::{by_password, feed, refusal};
use crate::{ACCOUNTING, DIRECTORY, PASSWORD, input, workers};

#[test]
fn a_fresh_controller_gets_the_users_their_passwords_and_the_job_history() {
    let history = |lab: &Lab| feed(lab, "sacct -anXP -o jobid,jobname,user,account,state", "").unwrap_or_default();
    let run =
        |lab: &Lab, name| lab.run(&["exec", "--user", "ada", "controller", "--", "srun", "-D/", "-J", name, "true"]);
    let key = |lab: &Lab| lab.run(&["attribute", "controller", "SLURM_MUNGE_KEY"]);
    let settings = "name = 'north'\nslurm.MaxArraySize = 77\n".to_owned() + &input("LDAP_DOMAIN", "north.example");
    let old = Lab::up(&(workers(1) + DIRECTORY + ACCOUNTING + &settings));
    old.root("oneburst user add ada --group physics; oneburst user add gone; oneburst user remove gone");
    feed(&old, "oneburst user passwd ada", PASSWORD).unwrap();
    run(&old, "old");
    wait_until("the job to be on record", || history(&old) == "1|old|ada|users|COMPLETED");
    assert_eq!(old.root("oneburst backup /root/saved >&2; stat -c %a /root/saved"), "600");
    assert!(refusal(&old, "oneburst restore /root/saved").contains("this controller has users"));
    let (file, old_key) = (old.root("base64 /root/saved"), key(&old));
    drop(old);

    let new = Lab::up(&(workers(1) + DIRECTORY + ACCOUNTING));
    feed(&new, "base64 -d >/root/saved; head -c 30000 /root/saved >/root/cut", &file).unwrap();
    assert!(refusal(&new, "oneburst restore /root/cut").contains("cut short"));
    new.root("oneburst restore /root/saved");
    assert_eq!(by_password(&new, "ada", PASSWORD).unwrap(), "ada");
    assert_eq!(new.root("id -Gn ada; scontrol show config | grep MaxArraySize | tr -dc 0-9"), "ada physics\n77");
    assert!(new.root("oneburst user add bob").contains("uid 10003"));

    new.wait_for_idle(1);
    run(&new, "new");
    wait_until("both jobs to be on record", || history(&new) == "1|old|ada|users|COMPLETED\n2|new|ada|users|COMPLETED");
    assert_eq!(key(&new), old_key);
}
