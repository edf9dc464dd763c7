//! Changes that go through.

use std::time::Instant;

use oneburst_tests::{Lab, wait_for_words};

use crate::ONE_WORKER;

/// What the prolog has noted on the node that a new job gets.
fn noted_by_prolog(lab: &Lab, options: &str) -> String {
    lab.user(&format!("srun {options} sh -c 'cat /run/prolog-$SLURM_JOB_ID'"))
}

#[test]
fn a_partition_a_time_limit_and_a_prolog_reach_running_and_future_workers_while_a_job_runs() {
    let lab = Lab::up("[pools.worker]\nmin = 1\nmax = 2\n");
    let job = lab.submit("");
    let first = job.wait_for_start(1);
    lab.put("prolog", "#!/bin/sh\r\necho one >/run/prolog-$SLURM_JOB_ID\r\n");
    lab.put("limits.conf", "killwait = 17 # seconds\r\n");
    lab.put("cgroup.conf", "AllowedRAMSpace=97\n");
    lab.configure("[slurm]\nprolog = '/etc/oneburst/prolog'\nEpilog = 'absent'\nInclude = 'limits.conf'\n\
         SchedulerParameters = 'bf_continue'\n[partitions.debug]\nMaxTime = 30\n[partitions.all]\nmaxtime = '2:00:00'\n",
    );

    let check = lab.root("oneburst config check");
    for shown in ["+PartitionName=debug", "+echo one", "warning: Epilog /etc/oneburst/absent is missing"] {
        assert!(check.contains(shown), "{check}");
    }
    assert_eq!(lab.root("sinfo -h -p debug"), "", "a check changes nothing");
    let applied = lab.root("oneburst config apply");
    assert!(applied.ends_with(&format!("The controller and {first} run with it.")), "{applied}");

    assert_eq!(lab.root("sinfo -h -p all,debug -o '%R %l'"), "all 2:00:00\ndebug 30:00");
    assert!(lab.root("scontrol show config").contains("bf_continue,batch_sched_delay=0"));
    assert_eq!(noted_by_prolog(&lab, &format!("-p debug -w {first}")), "one");
    assert_eq!(noted_by_prolog(&lab, "-p debug --exclusive"), "one", "on a VM that boots for it");
    for vm in <[_; 2]>::try_from(lab.workers()).unwrap() {
        let served = lab.on(vm.id, "cd /var/spool/slurmd/conf-cache; cat slurm.conf cgroup.conf");
        assert!(served.contains("killwait=17") && served.contains("AllowedRAMSpace=97"), "{served}");
    }

    // A script alone is a change too, and one made before a reboot is taken up after it.
    lab.put("prolog", "#!/bin/sh\necho two >/run/prolog-$SLURM_JOB_ID\n");
    lab.reboot_controller("reboot");
    wait_for_words("two", || noted_by_prolog(&lab, &format!("-p debug -w {first}")));
    assert!(lab.root("oneburst config apply").ends_with("already in force."));
    job.completes(1);
}

#[test]
fn a_vm_that_is_killed_during_a_rollout_loses_its_node_before_the_rollout_ends() {
    const PLUGIN: &str = "acct_gather_filesystem_lustre.so";
    let lab = Lab::up("[pools.worker]\nmin = 2\n");
    let [survivor, victim] = <[_; 2]>::try_from(lab.wait_for_idle(2)).unwrap();
    // No worker can take the change without this plugin, so the rollout waits for one that does.
    for node in [&survivor, &victim] {
        lab.on(node, &format!("cd /usr/lib/*/slurm-wlm; mv {PLUGIN} hidden"));
    }
    lab.configure("slurm.AcctGatherFilesystemType = 'acct_gather_filesystem/lustre'");
    let victims_vm = lab.vm_of(&victim).id;

    std::thread::scope(|scope| {
        let rollout = scope.spawn(|| lab.root("oneburst config apply"));
        wait_for_words("acct_gather_filesystem/lustre", || lab.root("scontrol show config | grep AcctGatherFile"));
        let began = Instant::now();
        lab.act("kill", victims_vm);
        lab.root(&format!("while sinfo --noheader --Node --format=%N | grep -qx {victim}; do sleep 0.05; done"));
        println!("the node was deleted {:.2?} after its VM was killed", began.elapsed());
        assert!(!rollout.is_finished(), "the node went only after the rollout had ended");

        lab.on(&survivor, &format!("cd /usr/lib/*/slurm-wlm; mv hidden {PLUGIN}"));
        lab.root("scontrol reconfigure");
        let said = rollout.join().unwrap();
        assert!(said.ends_with(&format!("The controller and {survivor} run with it.")), "{said}");
    });
}

#[test]
fn a_setting_that_needs_a_restart_gets_one_and_a_pools_size_follows() {
    let lab = Lab::on_oneflow(ONE_WORKER, &[]);
    let job = lab.submit("");
    job.wait_for_start(1);
    lab.configure("slurm.CommunicationParameters = 'keepalivetime=30'\npools.worker = { min = 2, max = 2 }\n");
    let outcome: serde_json::Value = serde_json::from_str(&lab.root("oneburst config apply --json")).unwrap();
    assert_eq!(outcome["result"], "applied");
    assert_eq!(outcome["changes"], serde_json::json!(["pools.worker.max: unset -> 2", "pools.worker.min: 1 -> 2"]));
    assert!(lab.log("controller").contains("stopping slurmctld"));
    job.completes(1);
    lab.wait_for_idle(2);
}

#[test]
fn accounting_is_switched_on_under_a_running_job() {
    let lab = Lab::up(ONE_WORKER);
    let job = lab.submit("");
    job.wait_for_start(1);
    lab.configure("accounting = true");
    lab.root("oneburst config apply");
    lab.user("srun --job-name=counted true");
    wait_for_words("counted", || lab.root("sacct --allusers --noheader --format=jobname"));
    job.completes(1);
}

#[test]
fn a_hand_edit_is_saved_aside_and_reported_and_costs_no_shape() {
    let lab = Lab::up("[pools.worker]\nmin = 1\nmax = 2\n");
    let conf = wait_for_words("worker-spare-[1-2]", || lab.root("cat /etc/slurm/slurm.conf"));
    lab.signal("controller", "STOP", "oneburst controller");
    lab.root("sed -i '/^#/d; $ a KillWait=77' /etc/slurm/slurm.conf; scontrol reconfigure");
    lab.signal("controller", "KILL", "oneburst controller");

    wait_for_words("slurm.conf was edited by hand", || lab.status_text());
    assert!(lab.root("cat /var/lib/oneburst/hand-edit.slurm.conf.*").ends_with("KillWait=77"));
    assert_eq!(lab.root("cat /etc/slurm/slurm.conf"), conf);
    wait_for_words("30 sec", || lab.root("scontrol show config | grep KillWait"));
    lab.root("rm /var/lib/oneburst/hand-edit.*");
    wait_for_words("is healthy", || lab.status_text());
}
