//! From one controller to another.

use oneburst_tests::{Lab, wait_until};
use test_tag::tag;

use crate::logins::{by_password, feed, refusal};
use crate::{ACCOUNTING, ASSOCIATION, DIRECTORY, PASSWORD, input, workers};

#[test]
fn a_fresh_controller_gets_the_users_their_passwords_and_the_job_history() {
    let history = |lab: &Lab| feed(lab, "sacct -anXP -o jobid,jobname,user,account,state", "").unwrap_or_default();
    let run =
        |lab: &Lab, name| lab.run(&["exec", "--user", "ada", "controller", "--", "srun", "-D/", "-J", name, "true"]);
    let key = |lab: &Lab| lab.munge_key();
    let settings = "name = 'north'\nslurm.MaxArraySize = 77\n".to_owned() + &input("LDAP_DOMAIN", "north.example");
    let old = Lab::up(&(workers(1) + DIRECTORY + ACCOUNTING + &settings));
    old.root("oneburst user add ada --group physics; oneburst user add gone; oneburst user remove gone");
    feed(&old, "oneburst user passwd ada", PASSWORD).unwrap();
    run(&old, "old");
    wait_until("the job to be on record", || history(&old) == "1|old|ada|users|COMPLETED");
    let logs = old.root("cd /var/log/oneburst; cat slurmctld.log slurmdbd.log");
    assert!(logs.contains("slurmctld version") && logs.contains("slurmdbd version"), "{logs}");
    assert!(!logs.contains("chdir") && !logs.contains("MailProg"), "{logs}");
    assert_eq!(old.root("oneburst backup /root/saved >&2; stat -c %a /root/saved"), "600");
    assert_eq!(old.root("cd /root; oneburst backup - >piped; test ! -e -; stat -c %a piped"), "600");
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

#[test]
fn a_restore_gives_back_the_sites_files_its_local_users_and_fair_share_or_changes_nothing() {
    let usage = |lab: &Lab| lab.root("sshare -nP -U -u researcher -o RawUsage").parse::<u64>().unwrap_or(0);
    let old = Lab::up(&(workers(1) + ACCOUNTING));
    // Where limits are enforced a job's usage counts as it ends, and not only minutes later.
    old.put("limits.conf", "KillWait=17\nAccountingStorageEnforce=limits\n");
    old.root(ASSOCIATION);
    old.root(
        "mkdir /opt/site; printf '#!/bin/sh\\ntouch /run/prolog-ran\\n' >/opt/site/prolog; chmod +x /opt/site/prolog",
    );
    old.configure("slurm = { Include = 'limits.conf', Prolog = '/opt/site/prolog' }");
    old.root("oneburst config apply; useradd --uid 1500 grace");
    wait_until("a job to count", || old.user("srun -c2 sleep 2").is_empty() && usage(&old) > 0);
    old.root("oneburst backup /root/saved");
    // A backup of files that have been spoilt since they were applied.
    old.put("limits.conf", "KilWait=17\n");
    assert!(old.root("oneburst backup /root/spoilt 2>&1").contains("changes that are not in force"));
    let (used, files) = (usage(&old), old.root("tar -cC /root saved spoilt | base64"));
    drop(old);

    let new = Lab::up(&(workers(1) + ACCOUNTING));
    feed(&new, "base64 -d | tar -xC /root", &files).unwrap();
    let job = new.submit("");
    job.wait_for_start(1);
    let said = refusal(&new, "oneburst restore --force /root/spoilt");
    assert!(said.contains("nothing was changed") && said.contains("KilWait"), "{said}");
    new.root("useradd --uid 1500 other");
    assert!(refusal(&new, "oneburst restore --force /root/saved").contains("this controller has other with 1500"));
    new.root("userdel other; test ! -e /etc/oneburst/limits.conf");
    job.completes(1);

    new.root("oneburst restore --force /root/saved");
    assert_eq!(new.root("id -u grace; scontrol show config | grep ^KillWait | tr -dc 0-9"), "1500\n17");
    assert!(usage(&new).abs_diff(used) <= 1, "{used} became {}", usage(&new));
    // It has returned only now that the cluster takes jobs.
    new.user("srun test -e /run/prolog-ran");
}

#[tag(not_in_ci)]
#[test]
fn without_accounting_a_restore_goes_on_with_job_ids_usage_and_only_the_settings_that_differ() {
    let file = "[clouds.home]\n[pools.worker]\nmin = 1\nmax = 2\n";
    let seconds_of_jobs = |lab: &Lab| {
        let rows = lab.root("cat /var/lib/oneburst/usage/open.json");
        let rows = serde_json::from_str::<serde_json::Value>(&rows).unwrap()["usage"]["rows"].take();
        let of_jobs = rows.as_array().unwrap().iter().filter(|row| row["use"].get("job").is_some());
        of_jobs.map(|row| row["seconds"].as_f64().unwrap()).sum::<f64>()
    };
    let old = Lab::up(&format!("{file}parked = 1\n"));
    let job = old.submit("");
    wait_until("the job to be charged", || seconds_of_jobs(&old) > 0.0);
    job.completes(1);
    let used = seconds_of_jobs(&old);
    old.root("mkdir -p /etc/oneburst; chmod 700 /etc/oneburst; echo secret >/etc/oneburst/note");
    let backup = old.root("oneburst backup - | base64");
    drop(old);

    let new = Lab::up(file);
    feed(&new, "base64 -d >/root/saved; cat /root/saved | oneburst restore -", &backup).unwrap();
    assert_eq!(new.submit("--hold").id, 2);
    assert!(seconds_of_jobs(&new) >= used);
    assert_eq!(new.user("cat /etc/oneburst/note || echo closed"), "closed");
    let restored = new.root("cat /etc/oneburst/config.toml");
    assert!(restored.contains("parked = 1") && !restored.contains("max"), "{restored}");

    // A job that ran after the backup was taken has left its output.
    new.user("touch slurm-40.out");
    new.root("oneburst restore --force /root/saved");
    assert_eq!(new.submit("--hold").id, 41);
}
