//! The nodes of a site's own Slurm, and the jobs that they could run.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use oneburst_cluster::{Config, SlurmKind};
use oneburst_model::PoolName;
use oneburst_slurm::{Node, Partition, Request, hostlist};

use crate::snapshot::Queue;

/// Whether the VMs of a pool join a partition of a site's own Slurm.
pub fn takes_vms_of(partition: &Partition, pool: &PoolName) -> bool {
    let is_its_set = |set: &String| set == "ALL" || set == pool.as_str() || *set == pool.vm_set();
    // A NodeSet of the site's may go by a feature that the pool has.
    let has_placeholders = || partition.nodes.split(',').any(|names| names.starts_with(&pool.placeholder_prefix()));
    partition.node_sets.iter().any(is_its_set) || has_placeholders()
}

/// The names of a partition's nodes that are the site's own.
pub fn site_nodes_of<'p>(partition: &Partition, pools: impl Iterator<Item = &'p PoolName> + Clone) -> Vec<String> {
    let mut names = hostlist::expand(&partition.nodes).unwrap_or_default();
    names.retain(|name| !pools.clone().any(|pool| pool.names_node(name)));
    names
}

/// It is empty on a Slurm that oneburst runs.
#[derive(Default)]
pub(crate) struct SiteView<'a> {
    pub is_attached: bool,
    pub classes: Vec<NodeClass<'a>>,
    /// The partitions that have a node of the site's, whether or not the nodes have been read.
    partitions: BTreeSet<&'a str>,
}

/// The site's nodes that are in just the same partitions.
pub(crate) struct NodeClass<'a> {
    pub partitions: Vec<&'a str>,
    pub nodes: Vec<&'a Node>,
}

impl<'a> SiteView<'a> {
    pub fn new(queue: &'a Queue, config: &Config, pools: &BTreeSet<PoolName>) -> Self {
        if config.slurm_kind() != SlurmKind::Attached {
            return Self::default();
        }
        let mut memberships: HashMap<_, Vec<_>> = HashMap::new();
        let mut partitions = BTreeSet::new();
        for partition in &queue.partitions {
            for name in site_nodes_of(partition, pools.iter()) {
                memberships.entry(name).or_default().push(partition.name.as_str());
                partitions.insert(partition.name.as_str());
            }
        }
        let mut classes: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for node in &queue.site_nodes {
            if let Some(partitions) = memberships.remove(node.name.as_str()) {
                classes.entry(partitions).or_default().push(node);
            }
        }
        let classes = classes.into_iter().map(|(partitions, nodes)| NodeClass { partitions, nodes }).collect();
        Self { is_attached: true, classes, partitions }
    }

    /// Whether any partition of the request has a node of the site's.
    pub fn is_open_to(&self, request: &Request) -> bool {
        request.partitions.iter().any(|name| self.partitions.contains(name.as_str()))
    }
}
