//! Slurm's `PrivateData` holds in all that oneburst shows and stores.

use oneburst_tests::{Lab, wait_for_words, wait_until};

const BASE: &str = "accounting = true\n[login]\n[pools.worker]\nmin = 1\nmax = 1\n";
/// All that a user can get out of oneburst and of Slurm's records.
const LOOK_AROUND: &str = "oneburst status; oneburst status --json; oneburst events -n 999; oneburst plan; \
                           oneburst usage --by user; sacct -aXP -o user,submitline; cat /var/log/oneburst/jobs.log; \
                           grep -rsh . /run/oneburst /run/motd.d /var/lib/oneburst /var/log/oneburst";

#[test]
fn a_user_sees_nothing_of_another_s_jobs_and_is_still_told_why_their_own_wait() {
    let lab = Lab::up(BASE);
    lab.root("useradd --create-home bob; sacctmgr -i add account lab; sacctmgr -i add user researcher,bob account=lab");
    let login = lab.workers().into_iter().find(|vm| vm.role == "login").unwrap().id.to_string();
    let as_user = |user: &str, vm: &str, script: &str| {
        lab.on(vm, &format!("runuser -l {user} -c '{script}' 2>&1 </dev/null || true"))
    };
    wait_for_words("uid=", || as_user("bob", &login, "id"));
    lab.user("srun --job-name=secret-early true");
    let waiting = lab.submit("--begin=2099-01-01");
    wait_until("bob to see the jobs while nothing is private", || {
        let seen = as_user("bob", "controller", LOOK_AROUND);
        ["srun --job-name=secret-early", "Name=secret-early", "Deferred until"].iter().all(|words| seen.contains(words))
    });

    lab.configure("slurm.PrivateData = 'jobs,usage,users'");
    lab.root("oneburst config apply");
    lab.user("srun --job-name=secret-late true");
    wait_for_words("Name=secret-late", || lab.root("cat /var/log/oneburst/jobs.log"));
    // slurmctld makes its job log readable by all whenever it opens it.
    lab.root("scontrol reconfigure");
    for vm in ["controller", &login] {
        wait_until("nothing of them to show", || {
            let seen = as_user("bob", vm, LOOK_AROUND);
            seen.contains("Cluster one is")
                && ["secret-", "Deferred", "researcher|"].iter().all(|words| !seen.contains(words))
        });
        let why = format!("oneburst why {}", waiting.id);
        for user in ["researcher", "root"] {
            wait_for_words("Deferred until 2099", || as_user(user, vm, &why));
        }
        assert!(as_user("bob", vm, &why).contains("not in the queue"));
        wait_for_words("Deferred until 2099", || lab.on(vm, "oneburst status || true"));
    }
    assert!(lab.root("cat /var/log/oneburst/jobs.log").contains("Name=secret-early"));
    wait_for_words("secret-late", || lab.user("sacct -XP -o jobname"));
    assert!(!lab.root("oneburst events").contains("No decisions"));
}
