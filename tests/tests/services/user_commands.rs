//! `oneburst user` when it runs side by side, is killed, or meets the files of earlier users.

use oneburst_tests::{Lab, wait_for_words, wait_until};
use test_tag::tag;

use crate::logins::{by_password, feed, refusal};
use crate::{ACCOUNTING, DIRECTORY, workers};

/// Runs `oneburst` with those words, and kills it as it calls `program` with `argument` among its arguments.
#[track_caller]
fn kill_at(lab: &Lab, program: &str, argument: &str, words: &str) {
    let trap = format!(
        "#!/bin/sh\ncase \"$*\" in *'{argument}'*) kill -KILL $PPID; exit 1;; esac\nexec /usr/bin/{program} \"$@\"\n"
    );
    let place = format!("/usr/local/bin/{program}");
    feed(lab, &format!("cat >{place}.new; chmod +x {place}.new; mv {place}.new {place}"), &trap).unwrap();
    assert_eq!(lab.root(&format!("oneburst {words} >&2 || echo $?; rm {place}")), "137");
}

#[test]
fn adds_side_by_side_leave_slapd_running_and_a_daemon_that_dies_is_reported() {
    let lab = Lab::up(&(workers(0) + DIRECTORY));
    let slapd = lab.root("pgrep -x slapd");
    let add = "for n in $(seq 40); do oneburst user add $loop$n --group team,all$loop; done";
    assert_eq!(lab.root(&format!("for loop in a b; do {add} & done; wait")).matches("Added").count(), 80);
    assert_eq!(lab.root("pgrep -x slapd"), slapd);
    assert!(!lab.status_text().contains("crashed"));

    lab.signal("controller", "SEGV", "slapd");
    wait_for_words("slapd has crashed or was killed 1 time", || lab.status()["warnings"].to_string());
    assert!(lab.root("oneburst doctor || true").contains("slapd has crashed"));
    wait_until("slapd to be back", || feed(&lab, "oneburst user list", "").is_ok());
}

#[tag(not_in_ci)]
#[test]
fn a_command_that_is_killed_is_finished_by_running_it_again() {
    let lab = Lab::up(&(workers(0) + DIRECTORY + ACCOUNTING));
    let rows: String = (0..110).map(|number| format!("s{number},class,\n")).collect();
    feed(&lab, "cat >/root/class", &format!("user,groups,password\n{rows}last,class,plum-Kettle-93\n")).unwrap();
    let import = "user import /root/class";
    lab.root(&format!("oneburst {import} & until id s3; do :; done >/dev/null 2>&1; kill -KILL $!"));
    kill_at(&lab, "chown", "/home/s7", import);
    kill_at(&lab, "sacctmgr", "name=s100,", import);
    // Somebody else of the same name does not get the half-made account.
    assert!(refusal(&lab, "oneburst user add s7").contains("there already is a user s7"));

    let slow_mkdir = "#!/bin/sh\n[ \"$4\" != /home/s50 ] || sleep 1\nexec /usr/bin/mkdir \"$@\"\n";
    feed(&lab, "mkdir /root/bin; cat >/root/bin/mkdir; chmod +x /root/bin/mkdir", slow_mkdir).unwrap();
    let said = lab.root(&format!("PATH=/root/bin:$PATH oneburst {import} 2>&1"));
    assert!(said.contains("Making homes: ") && said.contains("Added 111 users."), "{said}");
    let counts = "find /home -mindepth 2 -maxdepth 2 -name .bashrc -uid +9999 -printf '%h %u %g\\n' | \
                  grep -cE '^/home/(.*) \\1 \\1$'; sacctmgr -nP list association account=users format=user | grep -c .";
    assert_eq!(lab.root(counts), "111\n111");
    wait_until("the group to be whole", || lab.root("getent group class | tr , '\\n' | wc -l") == "111");
    assert_eq!(by_password(&lab, "last", "plum-Kettle-93").unwrap(), "last");
    assert!(lab.root(&format!("oneburst {import}")).contains("nothing was left to do"));

    kill_at(&lab, "mkdir", "/home/ada", "user add ada --group gpu");
    assert!(lab.root("oneburst user add ada --group gpu; ls /home/ada/.bashrc").starts_with("Added ada"));
    kill_at(&lab, "sacctmgr", "name=ada", "user remove ada --delete-home");
    kill_at(&lab, "rm", "/home/ada", "user remove ada --delete-home");
    assert_eq!(lab.root("oneburst user remove ada --delete-home"), "Removed ada. /home/ada is deleted.");
    assert_eq!(lab.root("test ! -e /home/ada; sacctmgr -nP list user ada"), "");
}

#[test]
fn nobody_gets_the_id_of_an_earlier_user_after_a_restore_or_on_an_old_home() {
    let lab = Lab::up(&(workers(0) + DIRECTORY));
    lab.root("oneburst user add ada; oneburst backup /root/saved");
    lab.root("oneburst user add bo; oneburst user add cy --group team; oneburst user remove cy --delete-home");
    lab.root("install -d -o 1500 -g 1500 /home/of-a-local-user; oneburst restore --force /root/saved");
    assert!(lab.root("oneburst user add di").contains("uid 10004"));
    assert!(refusal(&lab, "oneburst user add ed --uid 10001").contains("the id 10001 owns /home/bo"));
    lab.root("rm /home/.oneburst-last-id; install -d -o 10020 /home/physics/old");
    assert!(lab.root("oneburst user add ed").contains("uid 10021"));

    let first_local_id = || lab.root("sed -n 's/^UID_MIN\\s*//p' /etc/login.defs");
    wait_until("the old home to count", || first_local_id() == "1501");
    assert_eq!(lab.root("useradd fay; id -u fay"), "1501");
    wait_until("the new user to count", || first_local_id() == "1502");
    assert_eq!(lab.root("userdel fay; adduser --disabled-password --comment '' gil >&2; id -u gil"), "1502");
    assert!(lab.root("useradd --system service; id -u service").parse::<u32>().unwrap() < 1000);
}
