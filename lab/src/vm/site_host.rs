//! A host of a site's own cluster, from the inside: its files, and the services that it runs.

use std::net::Ipv4Addr;
use std::os::unix::fs::chown;
use std::path::Path;

use anyhow::{Context, Result};
use nix::unistd::User;
use serde::{Deserialize, Serialize};

use crate::files;

pub const HEAD_NODE: &str = "controller";
/// The role of the static nodes, which no pool can have. No fault affects them.
pub const STATIC_NODE: &str = "(static)";
const SERVICE: &str = "/usr/local/sbin/site-service";
const LOGS: &str = "/var/log/oneburst";

pub const AGENT: &[&str] = &[SERVICE, "agent"];

/// What a site's host is set up from. It holds secrets, so it has no `Debug`.
#[derive(Serialize, Deserialize)]
pub struct SiteHost {
    pub name: String,
    /// Every host of the site, the head node first.
    pub addresses: Vec<(String, Ipv4Addr)>,
    pub munge_key: Vec<u8>,
    /// Lines that are added to slurm.conf. Each takes the place of the lab's own with the same key.
    pub slurm_lines: String,
    /// The head node's files that only root reads, by path.
    pub private_files: Vec<(String, String)>,
}

impl SiteHost {
    pub fn is_head_node(&self) -> bool {
        self.name == HEAD_NODE
    }

    fn has_accounting(&self) -> bool {
        self.slurm_lines.contains("accounting_storage/slurmdbd")
    }

    fn uses_auth_slurm(&self) -> bool {
        self.slurm_lines.contains("auth/slurm")
    }

    pub fn daemons(&self) -> Vec<&'static [&'static str]> {
        let mut daemons: Vec<&[&str]> = if self.uses_auth_slurm() { Vec::new() } else { vec![&[SERVICE, "munged"]] };
        daemons.push(if self.is_head_node() { &[SERVICE, "slurmctld"] } else { &[SERVICE, "slurmd"] });
        if self.is_head_node() && self.has_accounting() {
            daemons.extend([&[SERVICE, "mariadbd"][..], &[SERVICE, "slurmdbd"]]);
        }
        daemons
    }

    pub fn install(&self) -> Result<()> {
        files::write(SERVICE, 0o755, include_str!("../../guest/site-service"))?;
        let hosts: String = self.addresses.iter().map(|(name, address)| format!("{address}\t{name}\n")).collect();
        files::write("/etc/hosts", 0o644, std::fs::read_to_string("/etc/hosts")? + &hosts)?;
        let (key_file, reader) =
            if self.uses_auth_slurm() { ("/etc/slurm/slurm.key", "slurm") } else { ("/etc/munge/munge.key", "munge") };
        files::write(key_file, 0o600, &self.munge_key)?;
        give(reader, key_file)?;
        for folder in ["/var/spool/slurmctld", LOGS] {
            files::make_dir(folder, 0o755)?;
            give("slurm", folder)?;
        }
        if self.is_head_node() || !self.slurm_lines.contains("enable_configless") {
            files::write("/etc/slurm/slurm.conf", 0o644, self.slurm_conf())?;
            files::write("/etc/slurm/cgroup.conf", 0o644, "CgroupPlugin=disabled\n")?;
        } else {
            files::write("/etc/default/slurm", 0o644, format!("export SLURM_CONF_SERVER={HEAD_NODE}\n"))?;
        }
        if self.is_head_node() && self.has_accounting() {
            let auth_type = if self.uses_auth_slurm() { "auth/slurm" } else { "auth/munge" };
            let conf = format!(
                "AuthType={auth_type}\nDbdHost={HEAD_NODE}\nSlurmUser=slurm\nLogFile={LOGS}/slurmdbd.log\nPidFile=/run/slurmdbd.pid\n\
                 StorageType=accounting_storage/mysql\nStorageHost=localhost\nStorageUser=slurm\n"
            );
            files::write("/etc/slurm/slurmdbd.conf", 0o600, conf)?;
            give("slurm", "/etc/slurm/slurmdbd.conf")?;
        }
        self.private_files.iter().try_for_each(|(path, text)| files::write(path, 0o600, text))
    }

    fn slurm_conf(&self) -> String {
        let nodes = format!("site[1-{}]", self.addresses.len() - 1);
        let own = format!(
            "ClusterName=campus\nSlurmctldHost={HEAD_NODE}\nSlurmUser=slurm\nStateSaveLocation=/var/spool/slurmctld\n\
             SlurmdSpoolDir=/var/spool/slurmd\nSlurmctldPidFile=/run/slurmctld.pid\nSlurmdPidFile=/run/slurmd.pid\n\
             SlurmctldLogFile={LOGS}/slurmctld.log\nSlurmdLogFile={LOGS}/slurmd.log\nMailProg=/usr/bin/true\n\
             ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nSelectType=select/cons_tres\n\
             SelectTypeParameters=CR_Core\nSchedulerParameters=batch_sched_delay=0,bf_interval=5\nReturnToService=2\n\
             NodeName={nodes} CPUs=2 RealMemory=1500\nPartitionName=batch Nodes={nodes} Default=YES"
        );
        let is_replaced = |line: &str| self.slurm_lines.lines().any(|given| key(given) == key(line));
        own.lines()
            .filter(|line| !is_replaced(line))
            .chain(self.slurm_lines.lines())
            .flat_map(|line| [line, "\n"])
            .collect()
    }
}

/// What a line of slurm.conf sets: a key, or a node or partition with its name.
fn key(line: &str) -> String {
    let first = line.split_whitespace().next().unwrap_or_default().to_lowercase();
    match first.split_once('=') {
        Some((key, _)) if !["nodename", "partitionname"].contains(&key) => key.to_owned(),
        _ => first,
    }
}

fn give(user: &str, path: impl AsRef<Path>) -> Result<()> {
    let user = User::from_name(user)?.with_context(|| format!("the root has no user {user}"))?;
    Ok(chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw()))?)
}
