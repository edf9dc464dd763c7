//! `oneburst upgrade`. Both of a lab's images have one release of Slurm.

use std::io::{BufRead, BufReader};

use oneburst_tests::{wait_for, wait_for_words, wait_until};
use test_tag::tag;

use crate::{DIRECT, STATE, Site, WORKERS, outcome};

fn deployed(more: &str) -> Site {
    let site = Site::new(&format!("accounting = true\n{DIRECT}{STATE}{WORKERS}{more}"));
    site.deploy();
    site
}

#[tag(not_in_ci)]
#[test]
fn an_upgrade_that_is_cut_off_at_each_step_is_finished_by_the_next_and_no_job_notices() {
    let site = deployed("[login]\n");
    let lab = &site.lab;
    let (old, job, waiting) = (site.controller(), lab.submit("-N2"), lab.submit("-N2"));
    job.wait_for_start(1);
    let old_workers: Vec<_> = lab.workers().iter().map(|vm| vm.id).collect();
    for step in ["ending the controller", "Started the controller", "trying the new image", "is committed"] {
        let mut upgrade = site.begin("upgrade --image oneburst-next", "");
        let lines = BufReader::new(upgrade.stderr.take().unwrap()).lines();
        lines.map(Result::unwrap).inspect(|line| println!("{line}")).find(|line| line.contains(step));
        upgrade.kill().and_then(|()| upgrade.wait()).unwrap();
        if step == "Started the controller" {
            assert!(site.attempt("deploy").unwrap_err().contains("run `oneburst upgrade` again"));
        }
    }
    site.run("upgrade --image oneburst-next");
    let new = site.controller();
    assert!(new.id != old.id && new.ip == old.ip);
    site.run("upgrade --image oneburst-next");
    assert_eq!(site.controller().id, new.id);

    wait_for_words("refreshing", || lab.status_text());
    job.completes(1);
    waiting.completes(1);
    wait_until("the pool to be refreshed", || lab.workers().iter().all(|vm| !old_workers.contains(&vm.id)));
    wait_until("a new login node", || site.vms("login").iter().any(|vm| vm.id > new.id));
    assert_eq!(lab.root("ls /srv/oneburst | xargs"), "current files reserve");
    wait_for_words("COMPLETED", || lab.root(&format!("sacct -nXP -j {} -o state", job.id)));
}

#[test]
fn a_trial_takes_no_job_and_when_it_fails_the_state_is_as_before() {
    let site = deployed("");
    let lab = &site.lab;
    let (old, job, waiting) = (site.controller(), lab.submit(""), lab.submit("--hold"));
    job.wait_for_start(1);
    let mut upgrade = site.begin("upgrade --image oneburst-next", "");
    BufReader::new(upgrade.stderr.take().unwrap()).lines().find(|line| line.as_ref().unwrap().contains("Started the"));
    upgrade.kill().and_then(|()| upgrade.wait()).unwrap();
    let new = wait_for("the new controller", || {
        site.vms("controller").pop().filter(|vm| vm.id != old.id && vm.state == "RUNNING")
    });
    wait_for_words("an upgrade is under way", || lab.on(new.id, "oneburst status 2>&1 || true"));
    lab.root("! timeout 3 sbatch -D /home -o /dev/null --wrap true; touch /etc/oneburst/converted");

    lab.fault("boot-hang on --pool controller");
    lab.act("poweroff --hard", new.id);
    let failing = site.begin("upgrade --image oneburst-next --timeout=12s", "");
    let hung =
        wait_for("another try", || site.vms("controller").pop().filter(|vm| vm.id != new.id && vm.state == "RUNNING"));
    lab.fault("boot-hang off");
    lab.act("poweroff --hard", hung.id);
    let said = outcome(failing).unwrap_err();
    assert!(said.contains("so the old one is brought back"), "{said}");
    site.deploy();
    assert_eq!(
        lab.root("ls /etc/oneburst /srv/oneburst | xargs"),
        "/etc/oneburst: /srv/oneburst: current files reserve"
    );
    job.completes(1);
    assert_eq!(waiting.state(), "PENDING");

    // The state then seems to be of a release that is too far back.
    lab.root("echo 22.05 >/srv/oneburst/current/slurm-release");
    let said = site.attempt("upgrade --image oneburst-next").unwrap_err();
    assert!(said.contains("upgrade to one in between"), "{said}");
}
