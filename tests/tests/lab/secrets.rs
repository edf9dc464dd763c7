//! What a job's owner cannot read, and what a worker cannot make the controller do.

use oneburst_tests::{Lab, wait_for_words};

use crate::fixed;

#[test]
fn a_jobs_owner_finds_neither_the_key_nor_the_token_nor_the_context() {
    let lab = Lab::up(&(fixed(1) + "[inputs]\nONEAPP_LDAP_BIND_PASSWORD = \"an-input-to-keep\"\n"));
    let node = lab.wait_for_idle(1).remove(0);
    let key = lab.munge_key();
    let key_sum = lab.root("md5sum </etc/munge/munge.key | cut -c -32");
    // It prints all that its user can read of the files that were not on the image, and of every process.
    lab.user(
        "cat >snoop <<'END'\n\
         find /etc /run /var /tmp /root -type f -newer /etc/passwd 2>/dev/null | while read -r file; do\n\
         md5sum \"$file\"; cat \"$file\"; done 2>/dev/null\n\
         cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ 2>/dev/null; true\nEND",
    );
    for (vm, snoop) in [("controller", "sh snoop"), (&node, "srun sh snoop")] {
        let secrets = [&key, &key_sum, &lab.token_of(vm), "an-input-to-keep"];
        let as_root = lab.on(vm, "sh ~researcher/snoop");
        // With the direct provider, no VM has such an input in clear.
        let in_clear = &secrets[1..if Lab::runs_direct() { 3 } else { 4 }];
        assert!(in_clear.iter().all(|secret| as_root.contains(*secret)), "the search does find secrets");
        let seen = lab.user(snoop) + &lab.log(vm);
        assert!(seen.contains("slurm-one-controller"));
        assert_eq!(secrets.iter().position(|secret| seen.contains(*secret)), None, "on {vm}");
    }
}

#[test]
fn what_a_worker_publishes_stays_text() {
    let lab = Lab::on_oneflow(&fixed(1), &[]);
    let conf = lab.root("cat /etc/slurm/slurm.conf");
    lab.fault("boot-hang on");
    lab.run(&["scale", "worker", "2"]);
    // A real oned cannot store an escape, but it can store the one character that terminals take for `ESC [`.
    let escape = if Lab::has_real_servers() { "\u{9b}" } else { "\u{1b}[" };
    let odd = &format!("x$(touch /tmp/ran)`touch /tmp/ran`;ALL\nProlog=/tmp/ran{escape}2J");
    for vm in lab.workers() {
        for key in ["SLURM_NODENAME", "ONEBURST_HARDWARE", "ONEBURST_PROBLEM"] {
            lab.run(&["attribute", &vm.id.to_string(), key, odd]);
        }
    }
    let status = wait_for_words("has not joined: x$(touch /tmp/ran)", || lab.status_text());
    assert!(!status.contains(['\u{1b}', '\u{9b}']) && !status.contains("\nProlog"));

    // The first worker's agent writes this only when its own problem changes, so `doctor` would go on showing it.
    lab.run(&["attribute", &lab.workers()[0].id.to_string(), "ONEBURST_PROBLEM", ""]);

    // A name in the context is filtered, and a killed VM costs only its own node.
    lab.fault("boot-hang off");
    lab.act("kill", lab.workers()[1].id);
    // A real oned makes no VM whose context has a `$` that begins no variable.
    let name = if Lab::has_real_servers() { "a,ALL ;`id`" } else { "a,ALL $(id)" };
    lab.run(&["resize", "worker", "--vm-name", name]);
    lab.run(&["scale", "worker", "2"]);
    assert_eq!(lab.wait_for_idle(2)[0], "a-ALL---id");
    lab.act("kill", "a-ALL---id");
    lab.wait_for_idle(1);
    assert_eq!(lab.root("cat /etc/slurm/slurm.conf; ls /tmp/ran 2>/dev/null || true"), conf);
}
