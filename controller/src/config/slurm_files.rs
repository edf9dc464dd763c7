//! The texts of Slurm's configuration files, and what can be read back from them.

use std::collections::{BTreeMap, BTreeSet};

use oneburst_model::PoolName;
use oneburst_planner::{LearnedShape, Shapes};
use serde::{Deserialize, Serialize};

use super::conf_file::{self, Pair};

pub const SLURM_DIR: &str = "/etc/slurm";
pub const MAIN_FILE: &str = "slurm.conf";
pub const SLURM_CONF: &str = "/etc/slurm/slurm.conf";
pub const STATE_DIR: &str = "/var/spool/slurmctld";
pub const HEADER: &str = "# Written by oneburst, and written again whenever it changes.\n\
                      # Make changes in /etc/oneburst, and run `oneburst config apply`.\n";
/// Begins the comment in slurm.conf that holds a pool's learned shape.
pub const SHAPE: &str = "# oneburst shape: ";

/// Texts, by their names in Slurm's folder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SlurmFiles(pub BTreeMap<String, String>);

impl SlurmFiles {
    /// Empty for a file that is not among them.
    pub fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub fn has_main(&self) -> bool {
        self.0.contains_key(MAIN_FILE)
    }

    /// What each line of slurm.conf that begins with `key` gives it.
    pub fn values_of(&self, key: &str) -> Vec<String> {
        let lines = conf_file::parse(self.text(MAIN_FILE)).unwrap_or_default();
        let first_pairs = lines.into_iter().filter_map(|pairs| pairs.into_iter().next());
        first_pairs.filter(|(known, _)| known.eq_ignore_ascii_case(key)).map(|(_, value)| value).collect()
    }

    /// The partitions whose jobs a higher tier cancels or requeues, each with its `PreemptMode`.
    pub fn preempt_modes(&self) -> BTreeMap<String, String> {
        let last = |key| self.values_of(key).pop().unwrap_or_default().to_ascii_lowercase();
        let clusters_mode = last("PreemptMode");
        if !last("PreemptType").ends_with("partition_prio") || clusters_mode.contains("gang") {
            return BTreeMap::new();
        }
        let value =
            |line: &[Pair], key: &str| Some(line.iter().find(|pair| pair.0.eq_ignore_ascii_case(key))?.1.clone());
        let tier = |line: &[Pair]| value(line, "PriorityTier").and_then(|tier| tier.parse().ok()).unwrap_or(1_u32);
        let mut partitions = conf_file::parse(self.text(MAIN_FILE)).unwrap_or_default();
        partitions.retain(|line| value(line, "PartitionName").is_some());
        let highest = partitions.iter().map(|line| tier(line)).max();
        let victim = |line: &Vec<Pair>| {
            let mode = value(line, "PreemptMode").unwrap_or_else(|| clusters_mode.clone()).to_ascii_lowercase();
            let ends_jobs = ["cancel", "requeue"].contains(&mode.as_str()) && Some(tier(line)) < highest;
            value(line, "PartitionName").zip(ends_jobs.then_some(mode))
        };
        partitions.iter().filter_map(victim).collect()
    }

    pub fn shapes(&self) -> Shapes {
        read_shapes(self.text(MAIN_FILE))
    }

    /// The pools that have a NodeSet. `None` before there is a slurm.conf.
    pub fn pools(&self) -> Option<BTreeSet<PoolName>> {
        let pool = |set: &String| set.split_once('.')?.1.parse().ok();
        self.has_main().then(|| self.values_of("NodeSet").iter().filter_map(pool).collect())
    }
}

pub fn is_ours(slurm_conf: &str) -> bool {
    slurm_conf.starts_with("# Written by oneburst")
}

fn read_shapes(slurm_conf: &str) -> Shapes {
    let shape = |line: &str| {
        let (pool, rest) = line.strip_prefix(SHAPE)?.split_once(" from VM ")?;
        let (from, shape) = rest.split_once(' ')?;
        Some((pool.parse().ok()?, LearnedShape { from: from.parse().ok()?, shape: shape.parse().ok()? }))
    };
    slurm_conf.lines().filter_map(shape).collect()
}
