//! Reads as little of a site's own Slurm as bears on the VMs, since it may have thousands of nodes and jobs.

use std::collections::BTreeSet;

use oneburst_model::PoolName;
use oneburst_planner::{Queue, site_nodes_of, takes_vms_of};
use oneburst_slurm::{Job, JobState, Partition, QueueReader, Result, Slurm, hostlist};

#[derive(Default)]
pub struct SiteQueue {
    pub pools: BTreeSet<PoolName>,
    /// The partitions that have VMs, or would get them.
    pub with_vms: BTreeSet<String>,
    /// The partitions with nodes of the site's that waiting jobs have named beside those.
    shared: BTreeSet<String>,
}

impl SiteQueue {
    /// Reads the nodes, the jobs, the reservations and the partitions.
    pub async fn read(&mut self, slurm: &Slurm, reader: &mut QueueReader) -> Result<Queue> {
        let is_own = |node: &str| self.pools.iter().any(|pool| pool.names_node(node));
        let nodes = slurm.own_nodes(is_own).await?;
        let partitions = slurm.partitions().await?;
        let has_a_vm = |partition: &Partition| {
            !nodes.is_empty() && hostlist::expand(&partition.nodes).iter().flatten().any(|node| is_own(node))
        };
        let with_vms = partitions
            .iter()
            .filter(|partition| self.pools.iter().any(|pool| takes_vms_of(partition, pool)) || has_a_vm(partition));
        self.with_vms = with_vms.map(|partition| partition.name.clone()).collect();
        let matters = |job: &Job| job.request.partitions.iter().any(|name| self.with_vms.contains(name));

        // The site's nodes come before the jobs, or a job that has just started there would seem to have no room.
        let (site_nodes, jobs) = loop {
            let mut site_nodes = if self.shared.is_empty() { Vec::new() } else { slurm.nodes().await? };
            site_nodes.retain(|node| !is_own(node.name.as_str()) && node.tag().is_none());
            let jobs = slurm.jobs_in(&(&self.with_vms | &self.shared)).await?;
            let waiting = jobs.iter().filter(|job| job.state == JobState::Pending && matters(job));
            let named: BTreeSet<_> = waiting.flat_map(|job| &job.request.partitions).collect();
            let is_shared = |partition: &&Partition| {
                named.contains(&partition.name) && !site_nodes_of(partition, self.pools.iter()).is_empty()
            };
            let shared: BTreeSet<_> =
                partitions.iter().filter(is_shared).map(|partition| partition.name.clone()).collect();
            if shared.is_subset(&self.shared) {
                self.shared = shared;
                break (site_nodes, jobs);
            }
            self.shared.extend(shared);
        };
        let jobs = reader.complete(slurm, jobs, matters).await?;
        let reservations = if slurm.has_reservations().await? { slurm.reservations().await? } else { Vec::new() };
        Ok(Queue { nodes, site_nodes, jobs, reservations, partitions, ..Queue::default() })
    }
}
