//! Compares the partitions that slurmctld has with those that its files make. A reconfigure would undo any difference.

use std::collections::BTreeSet;
use std::rc::Rc;

use anyhow::Context;
use oneburst_model::PoolName;
use oneburst_slurm::{LiveConfig, hostlist};

use super::reading::{Reading, SiteFiles};
use super::rehearsal;
use super::site_conf::SiteConf;
use crate::config::is_one_of;
use crate::store::attachment::Attachment;

/// What slurmctld works out from the nodes that a partition has at the moment.
const KEYS_OF_NODES: [&str; 4] = ["Nodes", "TotalCPUs", "TotalNodes", "TRES"];

/// The partitions that the files make, as a trial slurmctld has read them.
pub struct Written {
    files: Rc<SiteFiles>,
    own_text: String,
    partitions: Vec<LiveConfig>,
}

impl Written {
    /// `own_text` is that of oneburst's file as slurmctld read it.
    pub async fn of(reading: &Reading, own_text: &str, attachment: &Attachment) -> anyhow::Result<Self> {
        let partitions = rehearsal::partitions(reading.conf(), own_text, attachment)
            .await
            .context("a trial slurmctld cannot tell whether partitions have been changed with scontrol")?;
        Ok(Self { files: Rc::clone(&reading.files), own_text: own_text.to_owned(), partitions })
    }

    pub fn is_of(&self, reading: &Reading, own_text: &str) -> bool {
        Rc::ptr_eq(&self.files, &reading.files) && self.own_text == own_text
    }

    /// Each as a clause. `closed` are the partitions that `detach` has closed to new jobs.
    pub fn differences(&self, live: &[LiveConfig], pools: &BTreeSet<PoolName>, closed: &[String]) -> Vec<String> {
        Comparison::new(&self.files.conf, pools, closed).differences(&self.partitions, live)
    }
}

struct Comparison<'a> {
    pools: &'a BTreeSet<PoolName>,
    closed: &'a [String],
    /// The site's NodeSets that nodes can join while slurmctld runs, by registering or by reporting a feature.
    open_sets: BTreeSet<String>,
}

impl<'a> Comparison<'a> {
    fn new(site: &SiteConf, pools: &'a BTreeSet<PoolName>, closed: &'a [String]) -> Self {
        let sets = site.records("NodeSet");
        let by_feature = sets.iter().filter(|set| set.get("Feature").is_some()).map(|set| set.name());
        Self { pools, closed, open_sets: by_feature.chain(["ALL"]).map(str::to_owned).collect() }
    }

    fn differences(&self, written: &[LiveConfig], live: &[LiveConfig]) -> Vec<String> {
        let mut differences = Vec::new();
        for partition in live {
            let name = name_of(partition);
            match written.iter().find(|written| name_of(written) == name) {
                Some(written) => differences.extend(self.first_difference(written, partition)),
                None => differences.push(format!("partition {name} was made with scontrol, and is in no file")),
            }
        }
        let gone = written.iter().map(name_of).filter(|name| live.iter().all(|live| name_of(live) != *name));
        differences.extend(gone.map(|name| format!("partition {name} is only in the files")));
        differences
    }

    fn first_difference(&self, written: &LiveConfig, live: &LiveConfig) -> Option<String> {
        let name = name_of(live);
        if !self.has_the_same_nodes(written, live) {
            return Some(format!("partition {name} has other Nodes than its files give it"));
        }
        let is_closed = self.closed.iter().any(|closed| closed == name);
        let is_expected = |key: &str| is_one_of(key, &KEYS_OF_NODES) || (is_closed && key == "State");
        let key =
            live.keys().chain(written.keys()).find(|key| !is_expected(key) && live.get(key) != written.get(key))?;
        let shown = |partition: &LiveConfig| match partition.get(key) {
            Some(value) => format!("{key}={value}"),
            None => format!("no {key}"),
        };
        Some(format!("partition {name} has {} where its files give it {}", shown(live), shown(written)))
    }

    fn has_the_same_nodes(&self, written: &LiveConfig, live: &LiveConfig) -> bool {
        let site_nodes = |partition: &LiveConfig| -> BTreeSet<String> {
            let nodes = hostlist::expand(partition.get("Nodes").unwrap_or_default()).into_iter().flatten();
            nodes.filter(|node| !self.pools.iter().any(|pool| pool.names_node(node))).collect()
        };
        let mut sets = written.get("NodeSets").unwrap_or_default().split(',');
        if sets.any(|set| self.open_sets.contains(set)) {
            site_nodes(live).is_superset(&site_nodes(written))
        } else {
            site_nodes(live) == site_nodes(written)
        }
    }
}

fn name_of(partition: &LiveConfig) -> &str {
    partition.get("PartitionName").unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::super::site_conf::tests::read;
    use super::*;

    const WRITTEN: &str = "PartitionName=p AllowQos=ALL MaxTime=1-12:00:00 NodeSets=cloud Nodes=n[1-2] State=UP \
                           TotalNodes=2 JobDefaults=(null)";

    fn differences(written: &str, live: &[&str], closed: &[String]) -> String {
        let site = read(&[("slurm.conf", "NodeSet=fast Feature=fast")]).1.unwrap();
        let pools = ["cloud".parse().unwrap()].into();
        let live: Vec<_> = live.iter().map(|line| LiveConfig::of_partition(line)).collect();
        Comparison::new(&site, &pools, closed).differences(&[LiveConfig::of_partition(written)], &live).concat()
    }

    #[test]
    fn each_change_by_scontrol_is_named_with_both_values() {
        for (from, to, words) in [
            ("State=UP", "State=DOWN", "has State=DOWN where its files give it State=UP"),
            ("n[1-2]", "n[1-3]", "other Nodes"),
            ("NodeSets=cloud ", "", "has no NodeSets"),
            ("AllowQos=ALL", "DenyQos=low", "has DenyQos=low where its files give it no DenyQos"),
            ("(null)", "DefCpuPerGPU=2", "JobDefaults=DefCpuPerGPU=2"),
        ] {
            let found = differences(WRITTEN, &[&WRITTEN.replace(from, to)], &[]);
            assert!(found.contains(words), "{found}");
        }
        assert!(differences(WRITTEN, &[WRITTEN, "PartitionName=q"], &[]).contains("q was made with scontrol"));
        assert!(differences(WRITTEN, &[], &[]).contains("only in the files"));
    }

    #[test]
    fn vms_nodes_that_have_joined_by_a_feature_and_the_closing_for_detach_are_no_change() {
        let with_a_vm = WRITTEN.replace("n[1-2]", "n[1-2],cloud-7").replace("TotalNodes=2", "TotalNodes=3");
        assert_eq!(differences(WRITTEN, &[&with_a_vm], &[]), "");
        let by_feature = WRITTEN.replace("=cloud", "=cloud,fast");
        assert_eq!(differences(&by_feature, &[&by_feature.replace("n[1-2]", "n[1-3]")], &[]), "");
        assert_eq!(differences(WRITTEN, &[&WRITTEN.replace("=UP", "=DRAIN")], &["p".to_owned()]), "");
    }
}
