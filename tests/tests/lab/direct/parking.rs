//! Idle VMs that are suspended or powered off, and woken for the next job.

use oneburst_tests::{Lab, wait_for, wait_for_words, wait_until};
use test_tag::tag;

use super::{one_cloud, two_clouds};

/// Waits until the workers are just that many, all parked in that state, and returns their ids.
#[track_caller]
fn wait_until_parked(lab: &Lab, vms: usize, state: &str) -> Vec<u32> {
    wait_for(&format!("{vms} {state} VMs"), || {
        let (workers, pool) = (lab.workers(), lab.status()["pools"][0].take());
        let are_parked = workers.len() == vms && workers.iter().all(|vm| vm.state == state);
        (are_parked && pool["parked"] == vms && pool["vms"] == vms).then(|| workers.iter().map(|vm| vm.id).collect())
    })
}

#[test]
fn a_suspended_vm_wakes_first_with_the_key_the_users_and_the_settings_of_now() {
    let lab = Lab::up(&(one_cloud(2) + "parked = 1\n"));
    lab.user("srun -N2 touch /run/lock/ran-here /tmp/left /var/tmp/left /dev/shm/left");
    let parked = wait_until_parked(&lab, 1, "SUSPENDED");
    assert_eq!((lab.nodes(), lab.problems()), (Vec::new(), String::new()));
    assert!(lab.status_text().contains("1 parked"));
    let hours = || lab.usage("")["total"]["vm_hours"].clone();
    wait_until("usage to stand still", || {
        let before = hours();
        lab.let_the_controller_look(2);
        hours() == before
    });

    lab.root("useradd --create-home grace");
    lab.replace_the_munge_key();
    lab.configure("[slurm]\nKillWait = 41\n");
    lab.root("oneburst config apply");
    lab.signal("controller", "KILL", "oneburst controller");
    lab.let_the_controller_look(3);
    assert_eq!(wait_until_parked(&lab, 1, "SUSPENDED"), parked);
    let requests = lab.requests_for_vms();
    let check = "ls /run/lock/ran-here; find /tmp /var/tmp /dev/shm -name left; id -un; \
                 grep -o KillWait=41 /run/slurm/conf/slurm.conf; touch ~/seen";
    // Under real servers the lab's hypervisor keeps no memory across a suspend.
    let in_memory = if Lab::has_real_servers() { "" } else { "/run/lock/ran-here\n" };
    assert_eq!(
        lab.root(&format!("su - grace -c \"srun sh -c '{check}'\"; ls /home/grace")),
        format!("{in_memory}grace\nKillWait=41\nseen")
    );
    assert_eq!(lab.requests_for_vms(), requests);

    assert_eq!(wait_until_parked(&lab, 1, "SUSPENDED"), parked);
    lab.user("srun -N2 true");
    assert_eq!(lab.requests_for_vms(), requests + 1, "a parked VM counts against max");
    wait_until_parked(&lab, 1, "SUSPENDED");
    assert!(lab.on_the_workstation("destroy --yes", &one_cloud(2)).status.success());
    assert!(lab.workers().is_empty());
}

#[tag(not_in_ci)]
#[test]
fn a_vm_with_a_gpu_is_powered_off_and_one_that_fails_to_wake_or_is_outdated_is_replaced() {
    let setup = "#!/bin/sh -e\nmkdir -p /scratch; mount -t tmpfs none /scratch; echo mounted >/scratch/proof";
    let lab = Lab::up(&(one_cloud(1) + &format!("parked = 1\ngpus = 1\nsetup = 's'\n[scripts.s]\ntext = {setup:?}\n")));
    let first = wait_until_parked(&lab, 1, "POWEROFF");
    assert_eq!(lab.user("srun --gpus=1 cat /scratch/proof"), "mounted");
    assert_eq!(wait_until_parked(&lab, 1, "POWEROFF"), first);

    lab.fault("boot-failure on");
    let job = lab.submit("");
    wait_for_words("it has failed to wake", || lab.root("oneburst events"));
    lab.fault("boot-failure off");
    job.completes(1);
    let second = wait_until_parked(&lab, 1, "POWEROFF");
    assert_ne!(second, first);

    lab.root("oneburst pool refresh worker");
    wait_until("another VM", || lab.workers().iter().any(|vm| vm.id > second[0]));
    wait_until_parked(&lab, 1, "POWEROFF");
    lab.configure("[pools.worker]\nparked = 0\n");
    lab.root("oneburst config apply");
    lab.wait_for_no_workers();
}

#[test]
fn a_parked_vm_gives_up_its_place_in_max_and_its_quota_to_a_waiting_job() {
    let other_pool = "[pools.z]\nmax = 1\nclouds = ['partner']\nidle_timeout = '2s'\n";
    let lab = Lab::up(&(two_clouds(2) + "parked = 1\n" + other_pool));
    let in_home = wait_until_parked(&lab, 1, "SUSPENDED");
    lab.submit("-p worker -N2 -C partner").completes(1);
    assert_ne!(wait_until_parked(&lab, 1, "SUSPENDED"), in_home);

    lab.fault("no-quota on --cloud partner");
    lab.submit("-p z").completes(1);
    assert!(lab.root("oneburst events").contains("its room in the cloud is needed for a VM of pool z"));
}
