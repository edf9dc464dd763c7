//! The host for OpenNebula's own QEMU driver: a libvirtd of the lab's, which sees no cgroups and so changes none.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::servers::Servers;
use crate::vm::mounts::Mounts;
use crate::{files, host};

/// The programs that the drivers run, and their Debian packages.
const NEEDS: [(&str, &str); 6] = [
    ("libvirtd", "libvirt-daemon libvirt-daemon-driver-qemu"),
    ("virsh", "libvirt-clients"),
    ("qemu-system-x86_64", "qemu-system-x86 ovmf"),
    ("qemu-img", "qemu-utils"),
    ("xorriso", "xorriso"),
    ("sudo", "sudo"),
];
const OWN_FOLDERS: [&str; 5] =
    ["/etc/libvirt", "/run/libvirt", "/var/cache/libvirt", "/var/lib/libvirt", "/var/log/libvirt"];
const QEMU_SETTINGS: &str = "user = \"root\"\ngroup = \"root\"\nsecurity_driver = \"none\"\ncgroup_controllers = []\n\
                             namespaces = []\nstdio_handler = \"file\"\nremember_owner = 0\ndynamic_ownership = 0\n";
/// The drivers reach every host by SSH, and the lab's one host is the front-end itself.
const LOCAL_SSH: &str = r#"#!/bin/sh
while :; do
    case $1 in
        -[oilpF]) shift 2 ;;
        -n) exec </dev/null && shift ;;
        -*) shift ;;
        *) break ;;
    esac
done
shift
exec bash -c "$*"
"#;

pub async fn start(servers: &Servers, mounts: &Mounts) -> Result<()> {
    let absent = NEEDS.iter().filter(|(program, _)| host::on_path(program).is_none());
    let absent: Vec<_> = absent.map(|(_, packages)| *packages).collect();
    ensure!(absent.is_empty(), "--qemu needs more programs: run `apt-get install {}`", absent.join(" "));

    // A new sysfs shows the lab's network interfaces, and has nothing mounted in it.
    mounts.remove("/sys")?;
    mounts.fresh("sysfs", "/sys", "")?;
    let table = std::fs::read_to_string("/proc/mounts")?;
    let cgroups = table.lines().find(|mount| mount.split(' ').nth(2).is_some_and(|kind| kind.starts_with("cgroup")));
    ensure!(cgroups.is_none(), "--qemu: libvirt would change the cgroups of {}", cgroups.unwrap_or_default());
    // With the host's D-Bus, libvirt would have systemd make cgroups for it.
    let host_bus = ["/run/dbus"].into_iter().filter(|folder| Path::new(folder).exists());
    OWN_FOLDERS.into_iter().chain(host_bus).try_for_each(|folder| mounts.fresh("tmpfs", folder, "mode=755"))?;
    files::write("/etc/libvirt/qemu.conf", 0o644, QEMU_SETTINGS)?;
    files::write("/etc/libvirt/libvirtd.conf", 0o644, "auth_unix_rw = \"none\"\nauth_unix_ro = \"none\"\n")?;
    files::write(servers.own_programs().join("ssh"), 0o755, LOCAL_SSH)?;

    let mut libvirtd = servers.spawn("libvirtd", host::on_path("libvirtd").context("libvirtd has gone")?, &[])?;
    servers.await_start("libvirtd", &mut libvirtd, || async { Path::new("/run/libvirt/libvirt-sock").exists() }).await
}
