//! Writes oneburst.conf: the placeholders, and NodeSets and a partition for each pool. It repeats no key of the site's.

pub mod access;
mod defaults;

use std::collections::BTreeSet;

use oneburst_cluster::{Config, Pool};
use oneburst_model::PoolName;
use oneburst_planner::Shapes;
use oneburst_slurm::ConfLine;

use super::site_conf::SiteConf;
use crate::config::Setup;
use crate::config::slurm_conf::{Entry, Place, Sources, room_for_nodes};
use crate::config::slurm_files::{HEADER, MAIN_FILE, SlurmFiles};
use access::AccessLimits;
use defaults::Inherited;

const DETACHED_HEADER: &str = "# Written by oneburst, which has been detached. This file adds no node, and is safe to include.\n\
                               # To be rid of it, put these lines in place of the Include. Jobs and partitions may still name them.\n";
/// What a placeholder would take from the site's `NodeName=DEFAULT`, and the value that undoes each.
const NOT_INHERITED: [(&str, &str); 4] =
    [("Gres", ""), ("TmpDisk", "0"), ("MemSpecLimit", "0"), ("CoreSpecCount", "0")];
const MEMORY_KEYS: [&str; 4] = ["DefMemPerCPU", "DefMemPerNode", "MaxMemPerCPU", "MaxMemPerNode"];

/// The text of the file.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct OwnFile(pub String);

impl OwnFile {
    /// `earlier` is the file that this one replaces.
    pub fn new(
        setup: &Setup,
        pools: &BTreeSet<PoolName>,
        shapes: &Shapes,
        site: &SiteConf,
        earlier: &Self,
    ) -> anyhow::Result<Self> {
        let sources = Sources::new(setup, pools, shapes, &[]);
        let inherited = site.defaults("PartitionName").map(|(key, value)| (key.as_str(), value.as_str()));
        let of_memory = site.settings().map(|(key, value, _)| (key, value)).chain(inherited);
        let of_memory = of_memory.filter(|(key, _)| MEMORY_KEYS.iter().any(|known| known.eq_ignore_ascii_case(key)));
        let mut entries: Vec<_> = of_memory.map(|(key, value)| Entry { place: Place::SlurmConf, key, value }).collect();
        entries.extend_from_slice(sources.entries());
        let sources = sources.with_entries(entries);

        let mut lines: Vec<_> = settings(&setup.config, site).iter().map(ConfLine::to_string).collect();
        for pool in pools {
            lines.push(String::new());
            lines.extend(sources.placeholder_lines(pool).into_iter().map(|line| with_nothing_inherited(line, site)));
            lines.extend(node_sets(pool));
        }
        // slurmctld will not start with a partition that names a NodeSet which is not there.
        let named: BTreeSet<_> = site.records("PartitionName").iter().flat_map(|line| line.hosts("Nodes")).collect();
        let is_named = |pool: &&PoolName| named.contains(pool.as_str()) || named.contains(&pool.vm_set());
        lines.extend(earlier.node_sets().difference(pools).filter(is_named).flat_map(node_sets));
        lines.push(String::new());
        let limits = AccessLimits::of_site(site).unwrap_or_default();
        for line in sources.partitions()? {
            let name = line.get("PartitionName").unwrap_or_default().to_owned();
            let is_member =
                |pool: &PoolName| line.get("Nodes").unwrap_or_default().split(',').any(|set| set == pool.as_str());
            let members = shapes.iter().filter(|(subpool, _)| is_member(&subpool.pool));
            let members: Vec<_> = members.map(|(_, learned)| &learned.shape).collect();
            let line = Inherited { partition: &name, config: &setup.config, site }.fitted(line, &members);
            let line = limits.added_to(line, &name, &setup.config);
            let line = if has_power_saving(site) { line.with("SuspendTime", "INFINITE") } else { line };
            lines.push(line.to_string());
        }
        Ok(Self(format!("{HEADER}\n{}\n", lines.join("\n").trim())))
    }

    /// What `detach` leaves. Slurm would end the waiting jobs of a partition that went, so each stays, and takes no more.
    pub fn detached(&self) -> Self {
        let kept = |line: &str| match line.split_once('=')?.0 {
            "PartitionName" => Some(format!("PartitionName={} State=INACTIVE\n", line.split(['=', ' ']).nth(1)?)),
            "MaxNodeCount" | "GresTypes" | "NodeSet" => Some(format!("{line}\n")),
            _ => None,
        };
        let with_nodes = |line: String| line.replace(" State=", " Nodes=\"\" Default=NO State=");
        Self(format!("{DETACHED_HEADER}\n{}", self.0.lines().filter_map(kept).map(with_nodes).collect::<String>()))
    }

    /// The file as a slurm.conf of oneburst's, for what can be read back from one.
    pub fn as_files(&self) -> SlurmFiles {
        SlurmFiles([(MAIN_FILE.to_owned(), self.0.clone())].into())
    }

    pub fn shapes(&self) -> Shapes {
        self.as_files().shapes()
    }

    pub fn partitions(&self) -> Vec<String> {
        self.as_files().values_of("PartitionName")
    }

    /// The pools that have a partition.
    pub fn pools(&self) -> BTreeSet<PoolName> {
        let partitions = self.partitions();
        self.node_sets().into_iter().filter(|pool| partitions.iter().any(|name| name == pool.as_str())).collect()
    }

    fn node_sets(&self) -> BTreeSet<PoolName> {
        self.as_files().values_of("NodeSet").iter().filter_map(|name| name.parse().ok()).collect()
    }
}

fn node_sets(pool: &PoolName) -> [String; 2] {
    [pool.to_string(), pool.vm_set()].map(|name| ConfLine::new("NodeSet", &name).with("Feature", &name).to_string())
}

fn with_nothing_inherited(line: String, site: &SiteConf) -> String {
    let is_inherited = |(key, _): &(&str, &str)| {
        line.starts_with("NodeName=")
            && !line.contains(&format!(" {key}="))
            && site.defaults("NodeName").any(|(known, _)| known.eq_ignore_ascii_case(key))
    };
    let resets = NOT_INHERITED.into_iter().filter(is_inherited);
    resets.fold(line.clone(), |line, (key, value)| format!("{line} {}", ConfLine::new(key, value)))
}

/// The settings that VMs need, and that the site has left unset.
pub fn settings(config: &Config, site: &SiteConf) -> Vec<ConfLine> {
    let own = [
        ("MaxNodeCount", Some(room_for_nodes(nodes_needed(config, site)).to_string())),
        ("GresTypes", may_have_gpus(config).then(|| "gpu".to_owned())),
    ];
    let unset = own.into_iter().filter(|(key, _)| site.get(key).is_none());
    unset.filter_map(|(key, value)| Some(ConfLine::new(key, value?))).collect()
}

/// How many nodes Slurm has with every pool at its `max`.
pub fn nodes_needed(config: &Config, site: &SiteConf) -> u64 {
    site.node_names().len() as u64 + config.pools.values().map(Pool::most_nodes).sum::<u64>()
}

/// A template may pass GPUs through, whatever the pool says.
pub fn may_have_gpus(config: &Config) -> bool {
    let mut vms = config.pools.values().flat_map(|pool| pool.clouds.iter().map(|cloud| pool.vms_in(cloud)));
    vms.any(|vm| vm.gpus > Some(0) || vm.template.is_some())
}

pub fn has_power_saving(site: &SiteConf) -> bool {
    site.get("SuspendProgram").is_some()
}
