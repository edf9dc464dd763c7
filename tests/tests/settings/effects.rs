//! A setting takes effect, is refused, or is said to be ignored.

use oneburst_tests::{Lab, wait_for_words};

use crate::ONE_WORKER;

#[test]
fn slurms_folders_may_be_anywhere_from_the_start_or_later() {
    let paths = |top: &str| {
        format!(
            "[slurm]\nSlurmdSpoolDir = '/var/spool/{top}/%n/node'\nSlurmdLogFile = '/var/log/{top}/slurmd.log'\n\
             SlurmdPidFile = '/run/{top}/slurmd.pid'\nSlurmctldLogFile = '/var/log/{top}/slurmctld.log'\n"
        )
    };
    let lab = Lab::up(&(ONE_WORKER.to_owned() + &paths("site")));
    let node = lab.wait_for_idle(1).remove(0);
    lab.user("sbatch --wait --wrap true");
    lab.on(&node, &format!("test -s /var/log/site/slurmd.log; test -e /var/spool/site/{node}/node/cred_state"));
    lab.root("test -s /var/log/site/slurmctld.log");

    lab.configure(&paths("other"));
    lab.root("oneburst config apply");
    lab.wait_for_idle(1);
    lab.user("sbatch --wait --wrap true");
    lab.on(&node, "test -s /var/log/other/slurmd.log");
}

#[test]
fn a_slurmd_that_cannot_start_is_quoted() {
    let lab = Lab::up("[pools.worker]\nmin = 0\n[slurm]\nSlurmdSpoolDir = '/etc/passwd'\n");
    lab.run(&["scale", "worker", "1"]);
    let problems = wait_for_words("has not joined", || lab.problems());
    assert!(problems.contains("/etc/passwd") && !problems.contains("MaxNodeCount"), "{problems}");
}

#[test]
fn what_has_no_effect_is_named_and_still_accepted() {
    let lab = Lab::on_oneflow(&format!("inputs.ONEAPP_SLURM_ACCOUNTING_ENABLE = 'YES'\n{ONE_WORKER}"), &[]);
    let status = wait_for_words("the input ONEAPP_SLURM_ACCOUNTING_ENABLE is ignored", || lab.status_text());
    assert!(status.contains("`accounting = true`"), "{status}");

    lab.configure("pools.worker = { cpus = 8, memory = '9GiB' }");
    let applied = lab.root("oneburst config apply");
    for words in ["warning: pools.worker.cpus is ignored", "warning: pools.worker.memory is ignored"] {
        assert!(applied.contains(words), "{applied}");
    }
    let status = wait_for_words("pools.worker.cpus is ignored", || lab.status_text());
    assert!(status.contains("is healthy"), "{status}");

    lab.configure("slurm.PriorityWeightFairshare = 1000");
    assert!(lab.root("oneburst config check").contains("PriorityWeightFairshare"), "it needs accounting");
}

#[test]
fn partitions_take_any_name_that_slurm_does_and_share_defaults() {
    let partitions = "[partitions.DEFAULT]\nMaxTime = 45\nDefMemPerNode = 300\n\
                      [partitions.\"long.q\"]\nMaxTime = '2-0'\nDefMemPerCPU = 100\n";
    let lab = Lab::up(&format!("{ONE_WORKER}{partitions}"));
    assert_eq!(lab.root("sinfo -h -o '%R %l' | sort"), "all 45:00\nlong.q 2-00:00:00\nworker 45:00");
    let memory = |options| lab.user(&format!("srun -c2 {options} sh -c 'squeue -hj $SLURM_JOB_ID -O tres-alloc:99'"));
    assert!(memory("-p long.q").contains("mem=200M") && memory("").contains("mem=300M"));
}

#[test]
fn every_objection_comes_at_once_and_its_hint_works() {
    let lab = Lab::up(ONE_WORKER);
    let mistaken = "partitions.debug = { MaxTme = 5, KillWait = 3 }\n\
                    [slurm]\nKilWait = 5\nMinJobAg = 60\nNothingLikeIt = 1\nLicenses = 'a:b'\n";
    lab.configure(mistaken);
    let said = lab.root("if oneburst config check 2>&1; then exit 1; fi");
    for objection in [
        "partition debug: Slurm has no keyword MaxTme in that place; the nearest is MaxTime\n",
        "partition debug: Slurm has no keyword KillWait in that place\n",
        "no keyword KilWait in that place; the nearest is KillWait\n",
        "no keyword MinJobAg in that place; the nearest is MinJobAge\n",
        "no keyword NothingLikeIt in that place\n",
        "Slurm rejects Licenses",
    ] {
        assert!(format!("{said}\n").contains(objection), "no {objection:?} in: {said}");
    }
    lab.configure("partitions.debug.MaxTime = 5\n[slurm]\nKillWait = 5\nMinJobAge = 60\n");
    lab.root("oneburst config check");
}
