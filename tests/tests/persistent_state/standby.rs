//! `[controller] standby`. The lab stands for DRBD; `make test-standby-vm` has the real one, and NFS.

use std::thread::sleep;
use std::time::Duration;

use oneburst_tests::{Lab, wait_for_words, wait_until};
use test_tag::tag;

use crate::{DIRECT, OTHER_KEY, STATE, Site, WORKERS};

const STANDBY: &str = "[controller]\nstandby = true\n";

/// With the ids of the primary and of its standby.
fn with_a_standby(first_lines: &str, tables: &str) -> (Site, u32, u32) {
    let site = Site::with(&format!("{first_lines}{DIRECT}{STATE}{WORKERS}{STANDBY}{tables}"), &["--hosts=2"]);
    let primary = site.lab.primary().unwrap();
    let standby = site.lab.wait_for_a_standby_after(primary);
    (site, primary, standby)
}

#[track_caller]
fn wait_for_a_takeover(lab: &Lab, standby: u32) {
    wait_until("the standby to take over", || lab.primary() == Some(standby));
    lab.wait_until_ready();
}

/// Two controllers and their disks, a token for each, and the current epoch.
#[track_caller]
fn wait_until_nothing_is_left_over(site: &Site) {
    wait_for_words("2 [4, 2, 1]", || format!("{} {:?}", site.vms("controller").len(), site.lab.holdings()));
    assert_eq!(site.lab.wrong_promotions(), [""; 0]);
}

#[tag(slow)]
#[test]
fn jobs_users_and_logins_outlive_a_dead_host_and_then_a_frozen_one_that_comes_back() {
    let (site, first, second) = with_a_standby("accounting = true\ninputs.ONEAPP_LDAP_ENABLE = 'yes'\n", "[login]\n");
    let lab = &site.lab;
    assert!(lab.status_text().contains(&format!("The standby, VM {second}, is ready")));
    wait_for_words("this VM is the standby", || lab.on(second, "oneburst status || true"));
    let secrets =
        "grep -rlsE 'key_t[o]|-[cs]-[-0-9a-f]{64}' /run /var/lib/oneburst* /var/log /proc/[0-9]*/cmdline || true";
    assert_eq!(lab.user(secrets), "");
    site.deploy_with_key(OTHER_KEY);
    lab.root("oneburst user add ada");
    let (running, waiting) = (lab.submit(""), lab.submit("--hold"));
    let node = running.wait_for_start(1);
    let slurmd = lab.on(&node, "pgrep -x slurmd");
    lab.let_slurm_save();

    lab.fault("terminate-fails on --pool controller");
    lab.act("crash", first);
    wait_for_a_takeover(lab, second);
    assert!(lab.root("cat /root/.ssh/authorized_keys").contains(OTHER_KEY));
    let third = lab.wait_for_a_standby_after(second);
    assert!(site.run("deploy").contains(&format!("with VM {second} as its controller")));
    wait_for_words(&format!("`onevm recover --delete {first}`"), || lab.status_text());
    let login = site.vms("login")[0].id;
    assert_eq!(lab.on(login, "runuser -l ada -c 'srun id -un 2>/dev/null'"), "ada");
    let due_meanwhile = lab.submit("--begin=now+20");
    lab.let_slurm_save();

    // It wakes before the other VMs have heard from its successor.
    lab.act("freeze", second);
    wait_until("the standby to take over", || lab.primary() == Some(third));
    lab.signal(third, "STOP", "oneburst controller");
    lab.act("thaw", second);
    let submit = "runuser -l ada -c 'timeout 3 sbatch --hold --wrap true' || echo refused";
    assert_eq!(lab.on(login, submit), "refused");
    lab.signal(third, "CONT", "oneburst controller");
    lab.wait_until_ready();
    wait_until("the former primary to reset itself", || lab.log(second).matches("init: booted").count() == 2);
    due_meanwhile.completes(1);
    lab.root(&format!("scontrol release {}", waiting.id));
    waiting.wait_for_start(1);
    waiting.completes(1);
    assert_eq!(lab.on(second, "pgrep -x slurmctld || true"), "");
    assert_eq!(lab.on(&node, "pgrep -x slurmd"), slurmd);
    running.completes(1);
    wait_for_words("COMPLETED", || lab.root(&format!("sacct -nXP -j {} -o state", running.id)));

    lab.fault("terminate-fails off");
    wait_until_nothing_is_left_over(&site);
}

#[tag(slow, not_in_ci)]
#[test]
fn with_oned_down_nobody_takes_over_and_a_primary_that_reaches_it_drops_a_standby_that_is_cut_off() {
    let (site, first, second) = with_a_standby("", "");
    let lab = &site.lab;
    let job = lab.submit("");
    job.wait_for_start(1);
    lab.fault("gate-down on");
    sleep(Duration::from_secs(15));
    assert_eq!(lab.log(first).matches("init: booted").count(), 1, "oned alone is no reason to reset");

    lab.run(&["cut", &first.to_string(), "peer"]);
    wait_for_words("the watchdog resets this VM", || lab.log(first));
    wait_for_words("cannot ask which controller is the primary", || lab.on(second, "oneburst status || true"));
    assert!([first, second].iter().all(|vm| lab.on(vm, "pgrep -x slurmctld || true").is_empty()));
    lab.act("poweroff --hard", first);
    lab.fault("gate-down off");
    wait_for_a_takeover(lab, second);

    let third = lab.wait_for_a_standby_after(second);
    lab.run(&["cut", &third.to_string(), "peer", "--way=out"]);
    lab.wait_for_a_standby_after(third);
    assert_eq!((lab.primary(), lab.log(second).matches("init: booted").count()), (Some(second), 1));
    job.completes(1);
    wait_until_nothing_is_left_over(&site);
}

#[tag(slow)]
#[test]
fn a_running_cluster_gains_and_drops_its_standby_under_a_job_and_a_stop_and_a_destroy_leave_no_spare() {
    let plain = format!("{DIRECT}{STATE}{WORKERS}");
    let site = Site::with(&plain, &["--hosts=2"]);
    let (lab, first) = (&site.lab, site.controller().id);
    let job = lab.submit("");
    job.wait_for_start(1);
    lab.let_slurm_save();
    site.write(&format!("{plain}{STANDBY}"));
    assert!(site.deploy().contains("The standby, VM"));
    let second = lab.wait_for_a_standby_after(first);

    site.write(&format!("{plain}{STANDBY}").replace("home = '2GiB'", "home = '3GiB'"));
    site.deploy();
    lab.wait_for_a_standby_after(second);
    site.write(&plain.replace("home = '2GiB'", "home = '3GiB'"));
    site.deploy();
    wait_for_words("1 [2, 1, 1]", || format!("{} {:?}", site.vms("controller").len(), lab.holdings()));
    assert!(lab.status()["standby"].is_null());
    job.completes(1);

    site.write(&format!("{plain}{STANDBY}").replace("home = '2GiB'", "home = '3GiB'"));
    site.deploy();
    lab.wait_for_a_standby_after(first);
    site.run("stop");
    wait_for_words("[2, 0, 1]", || format!("{:?}", lab.holdings()));
    site.run("start");
    assert_eq!(job.starts().len(), 1);
    site.run("destroy --yes --delete-data");
    assert_eq!((site.vms("controller").len(), lab.holdings()), (0, [0; 3]));
}

#[tag(slow, not_in_ci, needs_emulator)]
#[test]
fn an_upgrade_goes_by_the_standby_and_what_is_written_after_a_takeover_outlives_a_stop() {
    let (site, first, second) = with_a_standby("", "");
    let lab = &site.lab;
    let job = lab.submit("");
    job.wait_for_start(1);
    lab.let_slurm_save();
    lab.fault("copy-back-fails on");
    let said = site.run("upgrade --image oneburst-next");
    lab.fault("copy-back-fails off");
    assert!(said.contains("A standby with the new image") && said.contains("is committed"), "{said}");
    let new = lab.primary().unwrap();
    assert!(new > second && second > first);
    job.completes(1);

    let standby = lab.wait_for_a_standby_after(new);
    lab.act("kill", new);
    // The command is in time for the takeover, which it waits for.
    assert!(site.run("deploy").contains(&format!("with VM {standby} as its controller")));
    lab.root("echo newer >/etc/oneburst/mark; echo newer >/home/mark; oneburst backup /root/cluster.backup");
    site.run("stop");
    site.run("start");
    assert_eq!(lab.root("cat /etc/oneburst/mark /home/mark; test -s /root/cluster.backup"), "newer\nnewer");
    wait_until_nothing_is_left_over(&site);

    site.run("destroy --yes");
    site.write(&format!("{DIRECT}{STATE}{WORKERS}"));
    site.deploy();
    assert_eq!(lab.root("cat /home/mark; pgrep -x mirror-keeper || true"), "newer");
    assert_eq!(lab.log(site.controller().id).matches("init: booted").count(), 1);
}

#[test]
fn on_one_host_deploy_says_that_a_standby_would_protect_nothing_and_the_cluster_runs() {
    let site = Site::with(&format!("{DIRECT}{STATE}{WORKERS}"), &["--hosts=1"]);
    site.write(&format!("{DIRECT}{STATE}{WORKERS}{STANDBY}"));
    let said = site.attempt("deploy --yes --timeout=100s").unwrap_err();
    assert!(said.contains("the cluster runs, but") && said.contains("protects nothing"), "{said}");
    wait_for_words("protects nothing", || site.lab.problems());
    assert_eq!(site.lab.status()["standby"]["state"], "missing");
    let metrics =
        r"exec 3<>/dev/tcp/127.0.0.1/8817; printf 'GET /metrics HTTP/1.0\r\nHost: localhost\r\n\r\n' >&3; cat <&3";
    wait_for_words("\noneburst_standby_ready 0", || site.lab.root(&format!("bash -c \"{metrics}\"")));
    site.run("destroy --yes --delete-data");
    assert_eq!(site.lab.holdings(), [0; 3]);
}
