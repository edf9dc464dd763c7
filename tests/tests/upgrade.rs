//! A cluster of the released programs is upgraded under a running job. `make test-upgrade` builds those and runs this.

use std::path::PathBuf;

use oneburst_tests::{Lab, release, wait_for_words, wait_until};

fn released_programs() -> PathBuf {
    std::env::var_os("RELEASED_PROGRAMS").expect("`make test-upgrade` sets RELEASED_PROGRAMS").into()
}

/// Does what a newer package does: replaces the programs, and restarts the agent and nothing else.
fn upgrade(lab: &Lab, vm: &str, agent: &str) {
    for program in ["oneburst", "oneburst-worker"] {
        let install = format!("cat >/usr/bin/new; chmod 755 /usr/bin/new; mv /usr/bin/new /usr/bin/{program}");
        lab.send(vm, &Lab::programs().join(program), &install);
    }
    lab.signal(vm, "TERM", agent);
}

#[test]
fn a_job_outlives_the_upgrade_of_its_controller_and_then_of_its_worker_and_released_workers_still_join() {
    let lab = Lab::of_programs(released_programs()).start(release::CLUSTER, &[]);
    release::exercise(&lab);
    let job = lab.submit("-p worker --exclusive");
    let node = job.wait_for_start(1);
    let logged = || ["starting slurmctld", "reconfiguring Slurm"].map(|it| lab.log("controller").matches(it).count());
    let [starts, reconfigures] = logged();

    upgrade(&lab, "controller", "oneburst controller");
    wait_until("the new agent", || !lab.root("find /run/oneburst -name agent.sock").is_empty());
    lab.let_the_controller_look(3);
    wait_for_words("is healthy", || lab.status_text());
    assert_eq!(logged(), [starts, reconfigures + 1], "one reconfigure brings in the new settings");
    assert!(lab.root("scontrol show config | grep ^RebootProgram").ends_with("/reboot"));
    assert_eq!(lab.root("id -Gn ada; scontrol -o show reservation class | grep -c spare"), "ada physics\n1");

    // New VMs still boot the released programs.
    let second = lab.submit("-p spare --time=5");
    let released_worker = second.wait_for_start(1);
    assert!(!lab.on(&released_worker, "oneburst-worker --help").contains("network"));
    lab.act("kill", released_worker);
    second.wait_for_start(2);
    second.completes(2);

    upgrade(&lab, &node, "oneburst-worker run");
    wait_for_words("# a node of oneburst", || lab.on(&node, "cat /etc/hosts"));
    job.completes(1);
    wait_until("the spare pool to empty", || lab.workers().len() == 1);
    assert!(lab.root("sacct -anXP -o jobname,user,state").starts_with("released|ada|COMPLETED"));
}
