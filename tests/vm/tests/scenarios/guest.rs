//! The image as an OpenNebula guest.

use std::collections::BTreeSet;

use oneburst_vm_tests::Cluster;

pub fn every_vm_follows_its_context(cluster: &mut Cluster) {
    for (name, login) in cluster.logins() {
        login.until("systemctl is-system-running || true", |state| state != "starting");
        assert_eq!(login.run("systemctl --failed --no-legend"), "", "on {name}");
        login.until("cat /sys/fs/cgroup/system.slice/*/cpu.weight | sort -u", |weights| weights == "100");
        assert_eq!(login.run("systemctl is-active cloud-init.target || true"), "inactive", "on {name}");
        assert_eq!(login.run("which login; sysctl -n fs.protected_symlinks"), "/usr/bin/login\n1", "on {name}");
        assert_eq!(login.run("hostname; cat /etc/hostname"), format!("{name}\n{name}"));
        assert!(login.run("getent ahostsv4 $(hostname)").starts_with(&format!("{} ", login.address())));
        let size: u32 = login.run("df -BG --output=size / | tail -n 1 | tr -dc 0-9").parse().unwrap();
        assert!(size >= 15, "the root of {name} has {size} GiB of its disk's 16");
    }
}

/// A press that comes earlier is lost, and the VM would run on.
pub fn the_power_button_works_before_a_worker_has_joined(cluster: &mut Cluster) {
    for worker in &cluster.workers {
        let first = worker.login.run("journalctl -b -o cat --grep '^Watching .*Power Button|joined as' | sed -n 1p");
        assert!(first.contains("Power Button"), "on {}: {first}", worker.node);
    }
}

pub fn each_vm_runs_its_own_roles_daemons_and_no_others(cluster: &mut Cluster) {
    let script = "systemctl list-units --state=active --type=service --plain --no-legend \
                  'oneburst-*' 'munge*' 'slurm*' 'slapd*' 'sssd*' 'mariadb*' 'nfs-server*' 'rpcbind*' \
                  | cut -d. -f1 | sort | xargs";
    assert_eq!(
        cluster.controller.run(script),
        "nfs-server oneburst-access oneburst-controller oneburst-munged oneburst-network oneburst-nfs-id oneburst-reserve \
         oneburst-slurmctld"
    );
    for worker in &cluster.workers {
        assert_eq!(
            worker.login.run(script),
            "oneburst-access oneburst-leave oneburst-munged oneburst-network oneburst-nfs-id oneburst-slurmd oneburst-worker"
        );
    }
    // An upgrade of Debian's Munge package does this.
    let worker = &cluster.workers[0].login;
    assert_eq!(
        worker.run("systemctl start munge slurmd; systemctl is-active munge slurmd || true"),
        "inactive\ninactive"
    );
}

pub fn no_two_vms_share_an_identity(cluster: &mut Cluster) {
    for file in ["/etc/machine-id", "/etc/ssh/ssh_host_ed25519_key.pub"] {
        let read = format!("cut -d' ' -f2 {file}");
        let distinct: BTreeSet<_> = cluster.logins().map(|(_, login)| login.run(&read)).collect();
        assert_eq!(distinct.len(), 3, "{file}: {distinct:?}");
    }
}

pub fn a_new_context_disk_reaches_the_running_controller(cluster: &mut Cluster) {
    let setting = [("ONEBURST_SLURM_KILLWAIT".to_owned(), "41".to_owned())];
    assert!(cluster.cloud.emulator.merge_context(cluster.cloud.controller().id, setting.into()));
    cluster.controller.until("scontrol show config | grep ^KillWait || true", |line| line.contains("41"));
    assert_eq!(cluster.controller.run("stat -L -c %a:%G /dev/disk/by-label/CONTEXT"), "600:root");
}
