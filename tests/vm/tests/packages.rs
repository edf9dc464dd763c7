//! The packages for head nodes and for Red Hat's systems. `make test-packages` runs this.

use std::path::Path;
use std::process::Command;

use oneburst_vm_tests::program::run;
use oneburst_vm_tests::{Cloud, Login, ONED_CREDENTIALS, built, wait_for};
use tempfile::TempDir;

const SITE: &str = "ClusterName=campus\nSlurmctldHost=head(192.0.2.2)\nSlurmUser=slurm\nMessageTimeout=60\n\
                    BatchStartTimeout=120\nStateSaveLocation=/var/lib/slurm/slurmctld\nSlurmdSpoolDir=/var/lib/slurm/slurmd\n\
                    SlurmctldPidFile=/run/slurmctld/pid\nTaskPlugin=task/cgroup\nPrologFlags=Contain\n\
                    Prolog=/usr/local/sbin/prolog\nNodeName=head NodeAddr=192.0.2.2\nPartitionName=batch Nodes=head Default=YES\n";
const CONFIG: &str = "[attach]\ncopy = ['/usr/local/sbin/prolog']\n[clouds.home]\nendpoint = 'http://192.0.2.1:2633/RPC2'\n\
                      [pools.cloud]\nmax = 1\ncpus = 1\nmemory = '1GiB'\nboot_timeout = '30m'\nidle_timeout = '10m'\n";

fn shell(script: &str, argument: &Path) -> String {
    run(Command::new("bash").args(["-ec", &format!("set -o pipefail; {script}")]).arg(argument))
}

/// Installs it with rpm itself, but for its dependencies and scripts.
fn installed(package: &str) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    let options = ["--install", "--nodeps", "--noscripts", "--root"];
    run(Command::new("rpm").args(options).arg(root.path()).arg(built(package, "packages")));
    root
}

#[test]
fn every_program_of_each_rpm_needs_glibc_2_28_at_most_and_runs_on_it() {
    let glibc = shell("echo \"${SYSROOT:-$(echo \"$0\"/glibc/*/sysroot)}/lib64\"", &built("portable", "packages"));
    // This machine's libgcc_s wants its own glibc.
    let libraries = format!("{glibc}:{}/glibc/lib", built("portable", "packages").display());
    for (package, programs) in [("rpm/oneburst.rpm", 3), ("rpm/oneburst-head.rpm", 1)] {
        let root = installed(package);
        let paths = shell("ls \"$0\"/usr/bin/*", root.path());
        assert_eq!(paths.lines().count(), programs);
        for program in paths.lines() {
            let newest =
                shell("objdump -T \"$0\" | grep -o 'GLIBC_2[0-9.]*' | sort -V | tail -n 1", Path::new(program));
            assert!(newest.split('.').nth(1).unwrap().parse::<u32>().unwrap() <= 28, "{program} needs {newest}");
            let on_that_glibc = format!("LD_BIND_NOW=1 {glibc}/ld-2.28.so --library-path {libraries} \"$0\" --version");
            assert!(shell(&on_that_glibc, Path::new(program)).starts_with("oneburst"));
        }
    }
}

#[test]
fn neither_package_for_a_head_node_names_slurm_or_has_anything_that_acts_at_boot() {
    let (deb, rpm) = (built("deb/oneburst-head.deb", "packages"), built("rpm/oneburst-head.rpm", "packages"));
    let of_the_deb = shell("dpkg-deb --field \"$0\" Depends Pre-Depends Recommends Suggests", &deb);
    let of_the_rpm = shell("for kind in requires recommends suggests; do rpm -qp --$kind \"$0\"; done", &rpm);
    for needs in [of_the_deb, of_the_rpm] {
        assert!(needs.contains("libc") && !needs.contains("slurm") && !needs.contains("munge"), "{needs}");
    }
    let from_the_deb = tempfile::tempdir().unwrap();
    run(Command::new("dpkg-deb").arg("--extract").arg(deb).arg(from_the_deb.path()));
    for root in [from_the_deb, installed("rpm/oneburst-head.rpm")] {
        let files = shell("cd \"$0\"; find etc usr -path usr/share -prune -o ! -type d -print | sort", root.path());
        assert_eq!(files, "usr/bin/oneburst\nusr/lib/systemd/system/oneburst-attached.service");
    }
}

fn reboot(cloud: &Cloud, login: Login) -> Login {
    let boot = |login: &Login| login.attempt("cat /proc/sys/kernel/random/boot_id").stdout;
    let earlier = boot(&login);
    login.attempt("systemctl reboot");
    let login = wait_for("the next boot", || {
        let login = cloud.login(&cloud.controller());
        let now = boot(&login);
        if now.is_empty() || now == earlier { Err(now) } else { Ok(login) }
    });
    login.until("scontrol ping", |said| said.contains("UP"));
    login
}

/// The head node is a VM of a OneFlow service, which the other package would take over.
#[test]
fn under_systemd_the_head_package_starts_nothing_until_attach_and_nothing_after_detach() {
    let cloud = Cloud::deploy("head", 0);
    let head = cloud.login(&cloud.controller());
    head.until("oneburst status --json || true", |status| status.contains("\"ready\": true"));
    head.feed("cat >/root/head.deb", &std::fs::read(built("deb/oneburst-head.deb", "packages")).unwrap());
    head.run(
        "cp /run/systemd/network/* /etc/systemd/network; dpkg --purge oneburst; systemctl stop oneburst-{slurmctld,munged}
         dpkg --install /root/head.deb; rm -rf /etc/slurm/* /etc/oneburst/*; echo head >/etc/hostname
         printf '#!/bin/sh\\ntouch /run/prolog-ran\\n' >/usr/local/sbin/prolog; chmod +x /usr/local/sbin/prolog
         systemctl enable munge slurmctld; mkdir -p /root/.one",
    );
    head.feed("cat >/etc/slurm/slurm.conf", SITE.as_bytes());
    head.feed("cat >/etc/oneburst/config.toml", CONFIG.as_bytes());
    head.feed("cat >/root/.one/one_auth", ONED_CREDENTIALS.join(":").as_bytes());
    let what_runs = "pgrep -l oneburst || true; systemctl is-enabled oneburst-attached || true";
    let head = reboot(&cloud, head);
    assert_eq!(head.run(what_runs), "disabled");

    // Two of the site's people have uids that the image gives to munge, and to a daemon that runs before the agent.
    let uids = head.run("id -u munge; id -u messagebus");
    for uid in uids.lines() {
        head.run(&format!("sed -i '1i person{uid}:x:{uid}:100::/:/bin/sh' /etc/passwd"));
    }
    head.run("oneburst attach --yes; echo Include oneburst.conf >>/etc/slurm/slurm.conf; scontrol reconfigure");
    head.until("oneburst status --json || true", |status| status.contains("\"ready\": true"));
    let head = reboot(&cloud, head);
    head.until("systemctl is-active oneburst-attached", |state| state == "active");
    let slurmctld = head.pid_of("slurmctld");
    let seen = head.run("srun --partition=cloud sh -c 'hostname; ls /run/prolog-ran; cat /proc/self/cgroup'");
    assert!(seen.starts_with("cloud-") && seen.contains("prolog-ran") && seen.contains("/job_"), "{seen}");
    let on_the_vm = |script: &str| head.run(&format!("srun --partition=cloud sh -c '{script}'"));
    let uid_list = uids.replace('\n', ",");
    let taken = format!("getent passwd {}; pgrep -l -U {uid_list}; ls /etc/munge", uids.replace('\n', " "));
    assert_eq!(on_the_vm(&taken), "");
    assert_eq!(on_the_vm("systemctl is-active dbus; stat -c %a /tmp"), "active\n700");
    head.run("dpkg --install /root/head.deb; systemctl is-active oneburst-attached");
    assert_eq!(head.pid_of("slurmctld"), slurmctld);

    head.run("oneburst detach");
    assert_eq!(head.run(what_runs), "disabled");
    head.run("dpkg --purge oneburst-head; scontrol ping");
}
