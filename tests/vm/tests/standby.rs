//! A standby with real DRBD, IPsec, NFS, systemd and the kernel's watchdog. `make test-standby-vm` runs this.

use std::time::Instant;

use oneburst_emulator::VmInfo;
use oneburst_vm_tests::{Cloud, Login, Watched, wait_for};

const DEPLOY: &str =
    "deploy --yes --timeout=30m --image=oneburst --ssh-key=key.pub --controller-cpus=1 --controller-memory=1GiB";
/// The usual limits are for real CPUs.
const CLUSTER: &str = "slurm = { MessageTimeout = 60, BatchStartTimeout = 120, SlurmdTimeout = 900 }\n\
                       state = { home = '1GiB', size = '1GiB' }\n[clouds.home]\n\
                       [pools.worker]\nmin = 1\ncpus = 1\nmemory = '1GiB'\nboot_timeout = '30m'\nsilence_timeout = '10m'\n";
/// A line counts as acknowledged once `fsync` has returned, which the job notes on its own VM.
const WRITER: &str = "#!/bin/sh -e\nexec 3>>log; n=0\n\
                      until [ -e end ]; do n=$((n + 1)); echo $n >&3; sync log; echo $n >>/run/lock/acknowledged; sleep 0.1; done\n";
/// Leaves the VM only SSH, and submits jobs until one is held up. The lease is longer than the time allowed for that.
const CUT_AND_SUBMIT: &str = "nft 'add table ip cut; add chain ip cut out { type filter hook output priority 0; policy drop; }; \
                              add rule ip cut out oif lo accept; add rule ip cut out tcp sport 22 accept'; cd /tmp; \
                              timeout 10 sh -c 'while timeout 3 sbatch --hold --parsable -D /tmp -o /dev/null --wrap true; do :; done'";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Cut,
    Kill,
    /// It renews no lease, and the kernel resets its VM.
    HungKeeper,
}

/// Waits until the primary has a standby that is ready, and returns that.
fn ready_standby(cloud: &Cloud, primary: &Login) -> VmInfo {
    primary.until("oneburst status || true", |status| status.contains("is ready to take over"));
    cloud.controller()
}

/// Seconds for many small writes that are each synced, and for one large one.
fn time_writes(worker: &Login) -> [f64; 2] {
    ["bs=4k count=500 oflag=dsync", "bs=1M count=32 conv=fsync"].map(|how| {
        let began = Instant::now();
        worker.run(&format!("runuser -u grace -- dd if=/dev/zero of=/home/grace/timed status=none {how}"));
        began.elapsed().as_secs_f64()
    })
}

#[test]
fn every_line_that_a_job_has_synced_is_there_once_after_the_primary_and_then_its_successor_are_killed() {
    let Watched(cloud) = &Watched(Cloud::empty("standby", &["oneburst"]));
    cloud.workstation(DEPLOY, CLUSTER).unwrap();
    let first = cloud.controller();
    let primary = cloud.login(&first);
    primary.run("useradd --create-home grace");
    primary.until("runuser -l grace -c 'srun --immediate=60 true'", |_| true);
    let worker = cloud.login(&cloud.running("worker")[0]);
    let without = time_writes(&worker);
    let job = primary.feed("runuser -l grace -c 'sbatch --parsable'", WRITER.as_bytes());
    let acknowledged = || worker.until("wc -l </run/lock/acknowledged", |_| true).parse::<u32>().unwrap();
    let writes_go_on = || {
        let before = acknowledged();
        wait_for("more lines", || (acknowledged() > before + 5).then_some(()).ok_or_else(|| format!("{before} lines")));
    };
    writes_go_on();

    // The running cluster gains its standby, and its controller reboots for that.
    cloud.workstation(DEPLOY, &format!("controller.standby = true\n{CLUSTER}")).unwrap();
    let (mut current, mut primary) = (first.clone(), cloud.login(&first));
    for fault in [Fault::Cut, Fault::Kill, Fault::Kill, Fault::HungKeeper] {
        let standby = ready_standby(cloud, &primary);
        assert_eq!(primary.run("findmnt --noheadings --output SOURCE /home"), "/dev/drbd1");
        assert_eq!(
            primary.run("ip -s xfrm state | grep -cE '^\\s+[1-9][0-9]*\\(bytes\\)'"),
            "2",
            "the link goes by IPsec"
        );
        writes_go_on();
        if current.id == first.id {
            for ((what, with), without) in
                ["Small synced writes", "A large write"].iter().zip(time_writes(&worker)).zip(without)
            {
                println!(
                    "{what} to /home: {with:.1} s with the mirror, {without:.1} s without, {:.2}x",
                    with / without
                );
            }
        }
        let successor = cloud.login(&standby);
        let began = Instant::now();
        match fault {
            // Slurm takes jobs until it next saves its state, so it forgets no more of them than in a crash.
            Fault::Cut => {
                println!("a primary that was cut off took {} jobs", primary.run(CUT_AND_SUBMIT).lines().count())
            }
            Fault::Kill => cloud.kill(current.id),
            Fault::HungKeeper => drop(primary.run("pkill -STOP -x mirror-keeper")),
        }
        successor.until(&format!("squeue --noheader --jobs={job} --format=%T"), |state| state == "RUNNING");
        let answers_after = began.elapsed().as_secs();
        writes_go_on();
        println!("{fault:?}: Slurm answers after {answers_after} s, and /home after {} s", began.elapsed().as_secs());
        (current, primary) = (standby, successor);
    }

    primary.run("touch /home/grace/end");
    let shown = primary.until(&format!("scontrol show job {job}"), |shown| !shown.contains("JobState=RUNNING"));
    assert!(shown.contains("JobState=COMPLET") && shown.contains("Restarts=0"), "{shown}");
    primary.run(&format!("seq {} | cmp - /home/grace/log", acknowledged()));
    println!("all {} lines are there once", acknowledged());

    // Its disks are plain file systems, from which a controller without a standby starts.
    let lines = acknowledged();
    cloud.workstation("destroy --yes", CLUSTER).unwrap();
    cloud.workstation(DEPLOY, &CLUSTER.replace("min = 1", "max = 1")).unwrap();
    cloud.login(&cloud.controller()).run(&format!("seq {lines} | cmp - /home/grace/log; findmnt /dev/vdc"));
}
