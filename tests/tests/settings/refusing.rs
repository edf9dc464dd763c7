//! Changes that are caught, and leave the cluster as it was.

use oneburst_tests::{Lab, wait_for_words};

use crate::ONE_WORKER;

/// The output of `oneburst config COMMAND`, which must fail.
#[track_caller]
fn failing(lab: &Lab, command: &str) -> String {
    lab.root(&format!("if oneburst config {command} 2>&1; then exit 1; fi"))
}

fn slurms_files(lab: &Lab) -> String {
    lab.root("cd /etc/slurm; ls; cat slurm.conf cgroup.conf")
}

/// A cluster whose files have stopped changing, as they do until its shape is known.
fn settled(cluster_file: &str) -> (Lab, String) {
    let lab = Lab::up(cluster_file);
    let files = wait_for_words("oneburst shape: worker", || slurms_files(&lab));
    (lab, files)
}

#[test]
fn mistakes_are_caught_and_change_nothing() {
    let (lab, files) = settled(&format!("{ONE_WORKER}[partitions.debug]\n"));
    let job = lab.submit("-p debug");
    job.wait_for_start(1);
    lab.put("node.conf", "NodeName=mine CPUs=1\n");
    for (mistake, cause) in [
        ("slurm.KilWait = 5", "no keyword KilWait in that place; the nearest is KillWait"),
        ("slurm.TaskPlugin = 'task/bogus'", "no plugin task/bogus"),
        ("slurm.KillWait = \"5\\nProlog=/bin/true\"", "holds a line break"),
        ("slurm.SchedulerParameters = 'bf_widnow=60'", "the nearest is bf_window"),
        ("slurm.Licenses = 'a:b'", "Invalid configured licenses"),
        ("slurm.SuspendTime = 60", "power saving"),
        ("slurm.Include = 'node.conf'", "NodeName cannot be set"),
        ("slurm.ProctrackType = 'proctrack/pgid'", "under running jobs"),
        ("partitions.debug.CpuBind = 'bogus'", "CpuBind='bogus' is invalid"),
        ("partitions.debug.MaxTme = 5", "MaxTme"),
        ("inputs.ONEAPP_LDAP_ENABLE = 'perhaps'", "YES or NO"),
        ("name = 'two'", "must stay one"),
    ] {
        lab.configure(mistake);
        for command in ["check", "apply"] {
            let said = failing(&lab, command);
            assert!(said.contains(cause), "{mistake}: {said}");
        }
    }
    lab.configure("");
    lab.put("cgroup.conf", "ConstrainCors=yes\n");
    assert!(failing(&lab, "apply").contains("ConstrainCors"));
    assert_eq!(slurms_files(&lab), files);
    job.completes(1);
}

#[test]
fn a_bad_file_at_boot_leaves_the_last_good_configuration_in_force() {
    let lab = Lab::up(ONE_WORKER);
    lab.configure("partitions.debug.MaxTime = 30");
    lab.root("oneburst config apply");
    lab.configure("[slurm\n");
    lab.reboot_controller("reboot");
    let status = wait_for_words("the last good one is in force", || lab.status_text());
    assert!(status.contains("/etc/oneburst/config.toml: line 1"), "{status}");

    let job = lab.submit("-p debug");
    job.wait_for_start(1);
    lab.configure("");
    assert!(failing(&lab, "apply").contains("removing partition debug would end its jobs"));
    job.completes(1);
    lab.wait_for_idle(1);
    lab.root("oneburst config apply");
    wait_for_words("is healthy", || lab.status_text());
}

#[test]
fn a_change_that_a_worker_cannot_take_is_rolled_back() {
    let (lab, files) = settled(ONE_WORKER);
    let job = lab.submit("");
    lab.on(job.wait_for_start(1), "rm /usr/lib/*/slurm-wlm/acct_gather_filesystem_lustre.so");
    lab.configure("slurm.AcctGatherFilesystemType = 'acct_gather_filesystem/lustre'");
    lab.root("oneburst config check");
    let said = failing(&lab, "apply");
    assert!(said.contains("Rolled back, because no worker took it") && !said.contains("earlier"), "{said}");
    assert_eq!(slurms_files(&lab), files);
    assert_eq!(lab.user("srun echo fine"), "fine");
    job.completes(1);
}

#[test]
fn a_change_that_the_controller_cannot_take_is_rolled_back() {
    let (lab, files) = settled(ONE_WORKER);
    let job = lab.submit("");
    job.wait_for_start(1);
    lab.configure("slurm.JobCompLoc = '/etc'");
    let said = failing(&lab, "apply");
    assert!(said.contains("Rolled back, because Slurm cannot be reconfigured") && !said.contains("earlier"), "{said}");
    assert_eq!(slurms_files(&lab), files);
    wait_for_words("the last good one is in force", || lab.status_text());
    job.completes(1);
}

#[test]
fn lowering_max_under_a_booking_is_refused() {
    let (lab, _) = settled("[pools.worker]\nmax = 3\n");
    let book = "scontrol create reservation=course users=root start=now+2hours duration=5 nodes=worker-spare-[1-2]";
    wait_for_words("worker-spare-3", || lab.root("sinfo --future --noheader --Node"));
    lab.root(book);
    lab.configure("pools.worker.max = 1");
    let said = failing(&lab, "apply");
    assert!(said.contains("pools.worker.max cannot be 1: reservation course"), "{said}");

    // Nor does a reboot slip it through.
    lab.root("scontrol reconfigure");
    lab.reboot_controller("reboot");
    wait_for_words("pools.worker.max cannot be 1", || lab.status_text());
    lab.configure("pools.worker.max = 2");
    lab.root("oneburst config apply");
    assert!(lab.root("scontrol show reservation course").contains("Nodes=worker-spare-[1-2]"));
}
