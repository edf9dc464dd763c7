//! Writes Slurm's configuration, and reads the learned shapes back from it.

use std::collections::BTreeSet;

use oneburst_appliance::record::node_features;
use oneburst_appliance::{CONTROLLER_HOST, LOCAL_GRES_FILE, LOG_DIR};
use oneburst_cluster::{Config, Partition, Pool, PoolName};
use oneburst_slurm::ConfLine;

use crate::snapshot::{Learned, Shapes};

pub const STATE_DIR: &str = "/var/spool/slurmctld";
const HEADER: &str = "# Written by oneburst, and written again whenever it changes.\n\
                      # Put settings under [slurm] in /etc/oneburst/config.toml.\n";
const SHAPE: &str = "# oneburst shape: ";

/// Lists to which a site's value is added.
const MERGED: [&str; 4] = ["SlurmctldParameters", "SchedulerParameters", "GresTypes", "AccountingStorageTRES"];

/// Keys that a site cannot set, and why.
const FIXED: [(&[&str], &str); 6] = [
    (&["ClusterName"], "set `name` instead"),
    (
        &["SlurmctldHost", "ControlMachine", "ControlAddr", "SlurmctldPort", "SlurmdPort"],
        "workers find the controller by it",
    ),
    (&["AuthType", "CredType", "SlurmUser", "SlurmdUser", "StateSaveLocation"], "the agents set the daemons up for it"),
    (
        &["NodeName", "NodeSet", "PartitionName", "DownNodes", "Include"],
        "nodes and partitions come from pools and [partitions]",
    ),
    (&["SuspendProgram", "ResumeProgram", "SuspendTime"], "Slurm's power saving would work against oneburst's scaling"),
    (&["SelectType"], "dynamic nodes need select/cons_tres"),
];

#[derive(Debug, thiserror::Error)]
pub enum ConfError {
    #[error("{key} cannot be set under [slurm]: {why}")]
    Fixed { key: String, why: &'static str },
    #[error("partition {0} cannot set Nodes, since nodes come and go: list its `pools`")]
    Nodes(String),
    #[error("partition {partition} names the pool {pool}, and the service has no such role")]
    NoSuchPool { partition: String, pool: PoolName },
}

/// Everything that the configuration is made from.
pub struct Sources<'a> {
    pub config: &'a Config,
    pub pools: &'a BTreeSet<PoolName>,
    pub shapes: &'a Shapes,
    /// Whether the VMs have cgroup v2, by which Slurm confines jobs.
    pub cgroups: bool,
    /// What accounting and InfiniBand need.
    pub site: &'a [(&'static str, &'static str)],
}

pub fn node_set(pool: &PoolName) -> String {
    format!("pool.{pool}")
}

pub fn is_placeholder(pool: &PoolName, settings: &Pool, node: &str) -> bool {
    let number = node.strip_prefix(pool.as_str()).and_then(|rest| rest.strip_prefix("-spare-")?.parse::<u32>().ok());
    number.is_some_and(|number| Some(number) <= settings.max)
}

pub fn is_ours(slurm_conf: &str) -> bool {
    slurm_conf.starts_with("# Written by oneburst")
}

pub fn read_shapes(slurm_conf: &str) -> Shapes {
    let shape = |line: &str| {
        let (pool, rest) = line.strip_prefix(SHAPE)?.split_once(" from VM ")?;
        let (from, shape) = rest.split_once(' ')?;
        Some((pool.parse().ok()?, Learned { from: from.parse().ok()?, shape: shape.parse().ok()? }))
    };
    slurm_conf.lines().filter_map(shape).collect()
}

impl Sources<'_> {
    pub fn slurm_conf(&self) -> Result<String, ConfError> {
        let mut lines: Vec<_> =
            self.settings()?.iter().map(|(key, value)| ConfLine::new(key, value).to_string()).collect();
        for pool in self.pools {
            lines.push(String::new());
            lines.extend(self.pool_lines(pool));
        }
        lines.push(String::new());
        lines.extend(self.partitions()?.iter().map(ConfLine::to_string));
        Ok(format!("{HEADER}\n{}\n", lines.join("\n")))
    }

    pub fn cgroup_conf(&self) -> String {
        let settings = match self.cgroups {
            true => "ConstrainCores=yes\nConstrainDevices=yes\nConstrainRAMSpace=yes\nConstrainSwapSpace=yes\n",
            false => "CgroupPlugin=disabled\n",
        };
        format!("{HEADER}{settings}")
    }

    /// Each worker reads the included file from its own disk.
    pub fn gres_conf(&self) -> String {
        format!("{HEADER}Include {LOCAL_GRES_FILE}\n")
    }

    fn settings(&self) -> Result<Vec<(String, String)>, ConfError> {
        let most = |pool: &PoolName| self.config.pool(pool.as_str()).map_or(0, |it| it.max.unwrap_or(it.min));
        // Room for a placeholder beside each worker, and for pools that are scaled by hand.
        let node_count = (2 * self.pools.iter().map(most).sum::<u32>() + 2048).next_multiple_of(4096).min(65_536);
        let (proctrack, task) = if self.cgroups {
            ("proctrack/cgroup", "task/cgroup,task/affinity")
        } else {
            ("proctrack/linuxproc", "task/affinity")
        };
        let own = [
            ("ClusterName", self.config.name.to_lowercase()),
            ("SlurmctldHost", CONTROLLER_HOST.into()),
            ("SlurmUser", "slurm".into()),
            ("AuthType", "auth/munge".into()),
            ("StateSaveLocation", STATE_DIR.into()),
            ("SlurmdSpoolDir", "/var/spool/slurmd".into()),
            ("SlurmctldPidFile", "/run/slurmctld/slurmctld.pid".into()),
            ("SlurmdPidFile", "/run/slurmd.pid".into()),
            ("SlurmctldLogFile", format!("{LOG_DIR}/slurmctld.log")),
            ("SlurmdLogFile", format!("{LOG_DIR}/slurmd.log")),
            ("JobCompType", "jobcomp/filetxt".into()),
            ("JobCompLoc", format!("{LOG_DIR}/jobs.log")),
            ("SlurmctldParameters", "enable_configless".into()),
            ("MaxNodeCount", node_count.to_string()),
            ("ReturnToService", "2".into()),
            ("ProctrackType", proctrack.into()),
            ("TaskPlugin", task.into()),
            ("SelectType", "select/cons_tres".into()),
            ("SelectTypeParameters", "CR_Core_Memory".into()),
            ("SchedulerType", "sched/backfill".into()),
            // A job that waits for VMs holds up those behind it until backfill runs.
            ("SchedulerParameters", "batch_sched_delay=0,bf_interval=5".into()),
            ("GresTypes", "gpu".into()),
        ];
        let own = own.into_iter().chain(self.site.iter().map(|(key, value)| (*key, value.to_string())));
        let mut settings: Vec<_> = own.map(|(key, value)| (key.to_owned(), value)).collect();
        for (key, value) in self.config.slurm.iter() {
            let is_key = |known: &&str| known.eq_ignore_ascii_case(key);
            if let Some((_, why)) = FIXED.iter().find(|(keys, _)| keys.iter().any(is_key)) {
                return Err(ConfError::Fixed { key: key.to_owned(), why });
            }
            match settings.iter_mut().find(|(known, _)| is_key(&known.as_str())) {
                Some((_, own)) if MERGED.iter().any(is_key) => *own = merged(value, own),
                Some((_, own)) => value.clone_into(own),
                None => settings.push((key.to_owned(), value.to_owned())),
            }
        }
        Ok(settings)
    }

    fn pool_lines(&self, pool: &PoolName) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(Learned { shape, from }) = self.shapes.get(pool) {
            lines.push(format!("{SHAPE}{pool} from VM {from} {shape}"));
            if let Some(Pool { max: Some(max @ 1..), features, .. }) = self.config.pool(pool.as_str()) {
                let (features, weight) = (node_features(pool, features).join(","), shape.weight());
                lines.push(format!(
                    "NodeName={pool}-spare-[1-{max}] State=FUTURE {shape} Features={features} Weight={weight}"
                ));
            }
        }
        lines.push(ConfLine::new("NodeSet", node_set(pool)).with("Feature", pool).to_string());
        lines
    }

    fn partitions(&self) -> Result<Vec<ConfLine>, ConfError> {
        let configured = &self.config.partitions;
        let built_in = || ["all"].into_iter().chain(self.pools.iter().map(PoolName::as_str));
        let extra =
            configured.keys().map(String::as_str).filter(|name| !built_in().any(|it| it.eq_ignore_ascii_case(name)));
        let has_default = configured.values().any(|partition| partition.settings.get("Default").is_some_and(is_yes));
        let none = Partition::default();
        let line = |name: &str| {
            let site =
                configured.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map_or(&none, |(_, it)| it);
            let line = self.partition(name, site)?;
            Ok(if name == "all" && !has_default { line.with("Default", "YES") } else { line })
        };
        built_in().chain(extra).map(line).collect()
    }

    fn partition(&self, name: &str, site: &Partition) -> Result<ConfLine, ConfError> {
        if site.settings.get("Nodes").is_some() {
            return Err(ConfError::Nodes(name.to_owned()));
        }
        let role = |name: &str| self.pools.iter().find(|role| role.as_str().eq_ignore_ascii_case(name));
        let unknown = |pool: &PoolName| ConfError::NoSuchPool { partition: name.to_owned(), pool: pool.clone() };
        let mut pools = site
            .pools
            .iter()
            .map(|pool| role(pool.as_str()).ok_or_else(|| unknown(pool)))
            .collect::<Result<Vec<_>, _>>()?;
        pools.extend(role(name).filter(|_| site.pools.is_empty()));
        let sets: Vec<_> = pools.iter().copied().map(node_set).collect();
        let mut line = ConfLine::new("PartitionName", name)
            .with("Nodes", if sets.is_empty() { "ALL".into() } else { sets.join(",") });

        // With no default, a job that names no memory takes a whole node's.
        let has_default = |key| site.settings.get(key).or(self.config.slurm.get(key)).is_some();
        if !has_default("DefMemPerCPU") && !has_default("DefMemPerNode") {
            let shapes = self
                .shapes
                .iter()
                .filter(|(pool, _)| pools.contains(pool) || (pools.is_empty() && self.pools.contains(pool)));
            let per_cpu = shapes.map(|(_, it)| it.shape.memory_mib / u64::from(it.shape.cpus())).min();
            line = line.with("DefMemPerCPU", per_cpu.unwrap_or(128).max(1));
        }
        Ok(site.settings.iter().fold(line, |line, (key, value)| line.with(key, value)))
    }
}

fn is_yes(value: &str) -> bool {
    ["yes", "true", "1"].iter().any(|yes| value.eq_ignore_ascii_case(yes))
}

/// The site's options, and those of ours that it does not give another value.
fn merged(site: &str, own: &str) -> String {
    let name = |option: &str| option.split('=').next().unwrap_or_default().to_ascii_lowercase();
    let site: Vec<_> = site.split(',').map(str::trim).filter(|option| !option.is_empty()).collect();
    let own = own.split(',').filter(|option| !site.iter().any(|theirs| name(theirs) == name(option)));
    site.iter().copied().chain(own).collect::<Vec<_>>().join(",")
}
