//! The files that a VM has when its agent starts, and the faults that change them.

use std::os::unix::fs::chown;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use super::{CONTEXT_DIR, Conditions, Guest, LAB_KEY, RESEARCHER, RESEARCHER_ID, WORKER_HOST_KEY, Workload};
use crate::{files, net, process};

pub const BOOT_SCRIPT: &str = "/usr/local/sbin/boot-script";

const NVML: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/nvml.so"));
const MEMORY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/memory.so"));
const DRBD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/drbd"));
/// The host's kernel may have no IPsec, and the lab's mirror sends no packet to protect.
const IP_WITHOUT_IPSEC: &str = "#!/bin/sh\nif [ \"$*\" = '-batch -' ]; then grep -v '^xfrm ' | /usr/bin/ip \"$@\"; else exec /usr/bin/ip \"$@\"; fi\n";
/// `guest/nvml.c` looks for these files.
const BROKEN_DRIVER: &str = "/run/nvidia-driver-broken";
const LOST_GPU: &str = "/run/nvidia-gpu-lost";
const GPU_ERRORS: &str = "/run/nvidia-gpu-ecc";
const REBOOT: &str = "/usr/sbin/reboot";
const HOST_KEY: &str = "/etc/ssh/ssh_host_ed25519_key";
const KNOWN_HOSTS: &str = "/etc/ssh/ssh_known_hosts";
const SSHD_SETTINGS: &str = "/etc/ssh/sshd_config.d/lab.conf";
const LIMIT: Duration = Duration::from_secs(30);

pub fn provision(guest: &Guest) -> Result<()> {
    // Later boots keep what the agents, or a test, have made of these files.
    let done = Path::new("/var/lib/oneburst-lab-provisioned");
    if !done.exists() {
        first_boot(guest)?;
        files::write(done, 0o644, "")?;
    }
    files::make_dir("/run/sshd", 0o755)?;
    if let Workload::SiteHost(host) = &guest.workload {
        return Ok(nix::unistd::sethostname(&host.name)?);
    }
    let context = Path::new(CONTEXT_DIR);
    files::make_dir(context, 0o700)?;
    write_context(&guest.context)?;
    match &guest.token {
        Some(token) => files::write(context.join("token.txt"), 0o600, token)?,
        None => files::remove(context.join("token.txt"))?,
    }
    if let Some(keys) = oneburst_onegate::Context::parse(&guest.context)?.get("SSH_PUBLIC_KEY") {
        // As one-context does.
        files::make_dir("/root/.ssh", 0o700)?;
        files::write("/root/.ssh/authorized_keys", 0o600, format!("{keys}\n"))?;
    }
    Ok(())
}

pub fn write_context(text: &str) -> Result<()> {
    files::write(Path::new(CONTEXT_DIR).join("context.sh"), 0o600, text)
}

fn first_boot(guest: &Guest) -> Result<()> {
    files::write("/etc/hosts", 0o644, "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n")?;
    files::write("/etc/nsswitch.conf", 0o644, without_dns(&std::fs::read_to_string("/etc/nsswitch.conf")?))?;
    files::write("/usr/lib/oneburst-lab-memory.so", 0o644, MEMORY)?;
    files::write("/etc/ld.so.preload", 0o644, "/usr/lib/oneburst-lab-memory.so\n")?;
    // A link to systemctl may be there, which must not be written through.
    files::remove(REBOOT)?;
    files::write(REBOOT, 0o755, "#!/bin/sh\nif [ \"$1\" = --force ]; then kill -QUIT 1; else kill -INT 1; fi\n")?;
    if guest.hardware.size.gpus > 0 {
        files::write("/usr/lib/libnvidia-ml.so.1", 0o644, NVML)?;
        files::write("/usr/lib/libnvidia-ml.so", 0o644, NVML)?;
    }
    match &guest.workload {
        Workload::Controller => mirror_tools().and_then(|()| logins()),
        Workload::Login => logins(),
        Workload::SiteHost(host) if host.is_head_node() => host.install().and_then(|()| logins()),
        Workload::SiteHost(host) => host.install(),
        Workload::Worker => worker_sshd(),
        Workload::Script(text) => files::write(BOOT_SCRIPT, 0o700, text).and_then(|()| worker_sshd()),
    }
}

fn mirror_tools() -> Result<()> {
    let folder = Path::new("/usr/local/sbin");
    files::write(folder.join("ip"), 0o755, IP_WITHOUT_IPSEC)?;
    ["drbdsetup", "drbdmeta", "losetup", "modprobe"]
        .iter()
        .try_for_each(|name| files::write(folder.join(name), 0o755, DRBD))
}

fn without_dns(nsswitch: &str) -> String {
    nsswitch.lines().flat_map(|line| [if line.starts_with("hosts:") { "hosts: files" } else { line }, "\n"]).collect()
}

fn worker_public_key() -> Result<String> {
    Ok(std::fs::read_to_string(format!("{WORKER_HOST_KEY}.pub"))?)
}

/// Workers know each other's host key, so that a job can use ssh between its nodes.
fn worker_sshd() -> Result<()> {
    files::write(KNOWN_HOSTS, 0o644, format!("* {}", worker_public_key()?))?;
    files::write(SSHD_SETTINGS, 0o644, format!("HostKey {WORKER_HOST_KEY}\n"))
}

fn logins() -> Result<()> {
    make_key(Path::new(LAB_KEY))?;
    let host_key = make_key(Path::new(HOST_KEY))?;
    files::write(KNOWN_HOSTS, 0o644, format!("* {host_key}* {}", worker_public_key()?))?;
    let settings = format!("HostKey {HOST_KEY}\nAuthorizedKeysFile .ssh/authorized_keys {LAB_KEY}.pub\n");
    let settings = format!("{settings}SetEnv ONEBURST_CONTEXT_DIR={CONTEXT_DIR}\n");
    files::write(SSHD_SETTINGS, 0o644, settings)?;

    // The homes are shared, so this serves every VM.
    let home = Path::new("/home").join(RESEARCHER);
    let ssh = home.join(".ssh");
    files::make_dir(&ssh, 0o700)?;
    files::write(ssh.join("authorized_keys"), 0o600, make_key(&ssh.join("id_ed25519"))?)?;
    let keys = ["authorized_keys", "id_ed25519", "id_ed25519.pub"].map(|name| ssh.join(name));
    for path in [home, ssh].iter().chain(&keys) {
        chown(path, Some(RESEARCHER_ID), Some(RESEARCHER_ID))?;
    }
    Ok(())
}

/// Makes a key unless there is one, and returns its public half.
fn make_key(path: &Path) -> Result<String> {
    if !path.exists() {
        let options = ["-q", "-t", "ed25519", "-N", "", "-C", "oneburst-lab", "-f"];
        process::run(Command::new("/usr/bin/ssh-keygen").args(options).arg(path), LIMIT)?;
    }
    Ok(std::fs::read_to_string(path.with_extension("pub"))?)
}

/// Brings the VM from one set of faults to another.
pub fn apply(from: Conditions, to: Conditions) -> Result<()> {
    if to.driver_broken { files::write(BROKEN_DRIVER, 0o644, "") } else { files::remove(BROKEN_DRIVER) }?;
    // A GPU does not mend when the fault ends.
    for (_, file) in [(to.gpu_lost, LOST_GPU), (to.gpu_ecc, GPU_ERRORS)].into_iter().filter(|(is_on, _)| *is_on) {
        files::write(file, 0o644, "")?;
    }
    let nic = net::NIC;
    if from.port_closed != to.port_closed {
        let refuse = format!("iifname {nic} tcp dport 6817 reject with tcp reset");
        nft(
            "ip port",
            to.port_closed.then(|| format!("chain input {{ type filter hook input priority 0; {refuse}; }};")),
        )?;
    }
    if from.network_cut != to.network_cut {
        let drop = |(hook, side)| format!("chain {hook} {{ type filter hook {hook} priority 0; {side} {nic} drop; }};");
        nft("ip cut", to.network_cut.then(|| [("input", "iifname"), ("output", "oifname")].map(drop).concat()))?;
    }
    if from.cut != to.cut {
        from.cut.map(|_| nft("ip partial-cut", None)).transpose()?;
        to.cut.map(|cut| nft("ip partial-cut", Some(cut.chains()))).transpose()?;
    }
    Ok(())
}

/// Makes a table with these chains, or deletes it.
fn nft(table: &str, chains: Option<String>) -> Result<()> {
    let rules =
        chains.map_or_else(|| format!("delete table {table}"), |chains| format!("table {table} {{ {chains} }}"));
    process::run(Command::new("/usr/sbin/nft").arg(rules), LIMIT).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_host_names_lose_their_other_sources() {
        assert_eq!(without_dns("passwd: files sss\nhosts:   files dns\n"), "passwd: files sss\nhosts: files\n");
    }
}
