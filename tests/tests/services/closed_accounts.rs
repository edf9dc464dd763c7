//! Users who are locked, have expired or have left a group.

use oneburst_tests::{Lab, wait_until};

use crate::logins::{feed, make_key};
use crate::{DIRECTORY, workers};

const SSH: &str = "ssh -F none -o LogLevel=ERROR -o BatchMode=yes -o StrictHostKeyChecking=no \
                   -o UserKnownHostsFile=/dev/null -o GlobalKnownHostsFile=/dev/null -i /root/key";

/// As from a login that is still open.
fn as_user(lab: &Lab, user: &str, line: &str) -> Result<String, String> {
    feed(lab, &format!("cd /home/{user}; setpriv --reuid {user} --regid {user} --init-groups {line}"), "")
}

fn change_entry(lab: &Lab, user: &str, changes: &str) {
    let ldif = format!("dn: uid={user},ou=People,dc=slurm,dc=local\nchangetype: modify\n{changes}\n");
    feed(lab, "ldapmodify -Y EXTERNAL -H ldapi:///", &ldif).unwrap();
}

#[test]
fn they_neither_log_in_to_any_vm_nor_submit_and_a_group_that_was_left_leaves_their_jobs() {
    let lab = Lab::up(&format!("{DIRECTORY}{}pools.worker.cpus = 6\n[login]\n", workers(1)));
    make_key(&lab);
    lab.root("oneburst user add ada --ssh-key /root/key.pub --group physics");
    assert_eq!(as_user(&lab, "ada", "srun id -Gn").unwrap(), "ada physics");
    lab.root("oneburst user modify ada --remove-group physics");

    lab.root(
        "for user in locked keyed expired; do
             useradd --create-home $user; install -D -o $user /root/key.pub /home/$user/.ssh/authorized_keys
         done
         echo locked:plum-Kettle-93 | chpasswd
         for user in lapsed barred; do oneburst user add $user --ssh-key /root/key.pub; done",
    );
    let users = ["locked", "keyed", "expired", "lapsed", "barred"];
    // With login nodes, the controller admits only administrators.
    lab.root(&format!("groupadd --users {} wheel", users.join(",")));
    // The controller, the login node and the worker, which admits only those who have a job there.
    let hosts: Vec<_> = lab.workers().into_iter().filter_map(|vm| vm.ip).chain(["localhost".to_owned()]).collect();
    assert_eq!(hosts.len(), 3);
    let logins =
        |user: &str| hosts.iter().filter(|host| feed(&lab, &format!("{SSH} {user}@{host} true"), "").is_ok()).count();
    for user in users {
        wait_until("the worker to know the user", || as_user(&lab, user, "srun true").is_ok());
        as_user(&lab, user, "sbatch --mem=50 --wrap 'sleep 999'").unwrap();
        wait_until(&format!("{user} to log in everywhere"), || logins(user) == 3);
    }

    lab.root("usermod --lock locked; passwd --lock keyed; chage --expiredate 2001-01-01 expired");
    lab.root("oneburst user modify barred --lock");
    change_entry(&lab, "lapsed", "add: objectClass\nobjectClass: shadowAccount\n-\nadd: shadowExpire\nshadowExpire: 9");
    for user in users {
        wait_until(&format!("{user} to be shut out"), || logins(user) == 0);
        wait_until(&format!("the jobs of {user} to be refused"), || {
            as_user(&lab, user, "sbatch --hold --wrap true").is_err_and(|said| said.contains("locked or has expired"))
        });
    }
    // Installing a package may do this.
    lab.root("DEBIAN_FRONTEND=noninteractive pam-auth-update --package");
    assert_eq!(logins("keyed"), 0);

    lab.root("usermod --unlock keyed");
    change_entry(&lab, "lapsed", "delete: shadowExpire");
    for user in ["keyed", "lapsed"] {
        wait_until(&format!("{user} to be let in again"), || {
            logins(user) == 3 && as_user(&lab, user, "sbatch --hold --wrap true").is_ok()
        });
    }
    // The wait gives up after the manual's two minutes.
    wait_until("the group to leave jobs", || as_user(&lab, "ada", "srun id -Gn").unwrap() == "ada");
}
