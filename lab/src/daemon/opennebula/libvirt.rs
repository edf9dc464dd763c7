//! The host for OpenNebula's own QEMU driver: a libvirtd of the lab's, which sees no cgroups and so changes none.

use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::servers::{START_LIMIT, Servers};
use crate::files;
use crate::vm::mounts::Mounts;

/// The programs that the drivers run, and their Debian packages.
const NEEDS: [(&str, &str); 9] = [
    ("libvirtd", "libvirt-daemon libvirt-daemon-driver-qemu"),
    ("virsh", "libvirt-clients"),
    ("qemu-system-x86_64", "qemu-system-x86 ovmf"),
    ("qemu-img", "qemu-utils"),
    ("xorriso", "xorriso"),
    ("ssh", "openssh-client"),
    ("rsync", "rsync"),
    ("sudo", "sudo"),
    ("tini", "tini"),
];
const OWN_FOLDERS: [&str; 7] = [
    "/etc/libvirt",
    "/run/libvirt",
    "/var/cache/libvirt",
    "/var/lib/libvirt",
    "/var/log/libvirt",
    "/var/lib/one",
    "/var/tmp/one",
];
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

pub fn check_programs() -> Result<()> {
    let absent = NEEDS.iter().filter(|(program, _)| which::which(program).is_err());
    let absent: Vec<_> = absent.map(|(_, packages)| *packages).collect();
    ensure!(absent.is_empty(), "--qemu needs more programs: run `apt-get install {}`", absent.join(" "));
    Ok(())
}

pub async fn start(servers: &Servers, mounts: &Mounts) -> Result<()> {
    // A new sysfs shows the lab's network interfaces, and has nothing mounted in it.
    mounts.remove("/sys")?;
    mounts.fresh("sysfs", "/sys", "")?;
    if let Some(cgroups) = procfs::mounts()?.iter().find(|mount| mount.fs_vfstype.starts_with("cgroup")) {
        bail!("--qemu: libvirt would change the cgroups of {}", cgroups.fs_file);
    }
    // With the host's D-Bus, libvirt would have systemd make cgroups for it.
    let host_bus = ["/run/dbus"].into_iter().filter(|folder| Path::new(folder).exists());
    OWN_FOLDERS.into_iter().chain(host_bus).try_for_each(|folder| mounts.fresh("tmpfs", folder, "mode=755"))?;
    // The scheduler wants room for each disk at its full size. Only what the guests write takes memory.
    mounts.fresh("tmpfs", servers.root.join("var/datastores"), "size=1t,mode=700")?;
    // The `local` driver of 7.4 allocates all that it adds to a sparse boot disk, which would be 10 GiB for each VM.
    let resizer = servers.root.join("var/remotes/tm/lib/tm_action.rb");
    files::write(&resizer, 0o644, std::fs::read_to_string(&resizer)?.replace("--preallocation=falloc", ""))?;
    files::write("/etc/libvirt/qemu.conf", 0o644, QEMU_SETTINGS)?;
    files::write("/etc/libvirt/libvirtd.conf", 0o644, "auth_unix_rw = \"none\"\nauth_unix_ro = \"none\"\n")?;
    // libvirt looks its default account up before it reads that it is to use root. Its system package would add one.
    for (file, account) in
        [("/etc/passwd", "libvirt-qemu:x:64055:64055::/:/bin/false"), ("/etc/group", "libvirt-qemu:x:64055:")]
    {
        let copy = servers.root.join(&file[1..]);
        files::write(&copy, 0o644, format!("{}{account}\n", std::fs::read_to_string(file)?))?;
        mounts.bind(copy, file)?;
    }
    // The scripts for backups look for each other where OpenNebula's packages put them.
    for place in ["/var/tmp/one", "/var/lib/one/remotes"] {
        files::make_dir(place, 0o755)?;
        mounts.bind(servers.root.join("var/remotes"), place)?;
    }
    // The drivers put /usr/bin first in their PATH, so the stand-in goes there, in the lab's own view of the files.
    let local_ssh = servers.root.join("local-ssh");
    files::write(&local_ssh, 0o755, LOCAL_SSH)?;
    mounts.bind(local_ssh, "/usr/bin/ssh")?;

    // QEMU detaches from libvirtd, which then waits for its process to go. tini adopts it, and reaps it when it ends.
    let mut libvirtd =
        servers.spawn("libvirtd", "tini", &["-s", "--", "libvirtd", "--pid-file=/run/libvirt/libvirtd.pid"])?;
    let answers = || async {
        let Ok(mut virsh) = servers.spawn("virsh", "virsh", &["--connect=qemu:///system", "version"]) else {
            return false;
        };
        tokio::time::timeout(START_LIMIT, virsh.wait())
            .await
            .is_ok_and(|ended| ended.is_ok_and(|status| status.success()))
    };
    servers.await_start("libvirtd", &mut libvirtd, answers).await
}
