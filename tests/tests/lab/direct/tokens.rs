//! The controller's tokens.

use oneburst_tests::{Lab, wait_for_words, wait_until};

use super::one_cloud;

fn token(lab: &Lab) -> String {
    lab.root("grep -o 'oneburst-[0-9]*-c-[0-9a-f]*' /var/lib/oneburst/direct/tokens.json")
}

fn logins(lab: &Lab) -> usize {
    lab.requests().iter().filter(|it| it["path"] == "one.user.login" && it["status"] == 200).count()
}

#[test]
fn a_token_that_will_expire_gets_a_successor_and_each_spent_one_is_revoked() {
    let lab = Lab::up_with(&one_cloud(1), &["--fault", "short-tokens"]);
    let first = token(&lab);
    wait_until("the token from the context to be revoked", || logins(&lab) >= 2);
    wait_until("a successor", || token(&lab) != first);
    wait_until("the first to be revoked", || logins(&lab) >= 4);
    lab.submit("").completes(1);
    assert!(!lab.log("controller").contains("cannot be read"));
}

#[test]
fn status_says_that_the_token_is_revoked_and_deploy_installs_another_unasked() {
    let file = one_cloud(2) + "min = 1\n";
    let lab = Lab::up(&file);
    let kept = lab.submit("--exclusive");
    kept.wait_for_start(1);
    wait_until("the token from the context to be revoked", || logins(&lab) >= 2);
    lab.fault("tokens-revoked on");
    wait_for_words("run `oneburst deploy` again", || lab.status_text());
    // With LDAP each call with a revoked token is a failed bind, and a few of those lock the account.
    let calls = lab.requests().len();
    lab.signal("controller", "KILL", "oneburst controller");
    lab.let_the_controller_look(3);
    assert_eq!(lab.requests().len(), calls);
    let job = lab.submit("--exclusive");
    assert!(lab.deploy("", &file).contains("gets a new token for cloud home"));
    job.completes(1);
    kept.completes(1);
    assert!(!lab.deploy("", &file).contains("token"));
}

#[test]
fn only_root_can_read_a_token_and_no_log_backup_or_bundle_has_one() {
    let lab = Lab::up(&(one_cloud(1) + "min = 1\n"));
    let node = lab.wait_for_idle(1).remove(0);
    let join_token = lab.on(&node, ". $ONEBURST_CONTEXT_DIR/context.sh; echo $CHANNEL_TOKEN");
    let given = lab.root(". $ONEBURST_CONTEXT_DIR/context.sh; echo $ONED_TOKENS");
    let secrets = [token(&lab), given, join_token];
    let snoop = "grep -rsha . /etc /run /var/lib/one* /var/log /var/spool /tmp /root /proc/[0-9]*/cmdline /proc/[0-9]*/environ -D skip || true";
    let found = |text: &str| secrets.iter().filter(|secret| text.contains(*secret)).count();
    assert_eq!(found(&(lab.root(snoop) + &lab.on(&node, snoop))), 3, "the search does find them");

    let as_user = |user| lab.run(&["exec", "--user", user, "controller", "--", "sh", "-c", snoop]);
    let in_a_job = lab.user(&format!("srun sh -c '{snoop}'"));
    let bundle = lab
        .root("cd /tmp; oneburst doctor --bundle b.tar.gz >/dev/null || true; zcat b.tar.gz; oneburst backup c; cat c");
    for text in [as_user("researcher"), as_user("slurm"), in_a_job, bundle, lab.log("controller"), lab.log(&node)] {
        assert!(text.len() > 100 && found(&text) == 0);
    }
}
