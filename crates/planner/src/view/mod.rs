//! Joins Slurm's nodes to the provider's VMs, pool by pool. Most rules read this, and not the snapshot.

mod pool;
pub(crate) mod site;
pub(crate) mod slots;
mod subpool;
mod worker;

use std::collections::{BTreeMap, BTreeSet};

use oneburst_cluster::Config;
use oneburst_model::cloud::{Listing, Role};
use oneburst_model::{Moment, NodeTag, Now, PoolName, Time, VmId, channel};
use oneburst_slurm::{Job, Node};
pub(crate) use pool::PoolView;
use site::SiteView;
pub(crate) use subpool::{Closure, SubpoolView};
use worker::WorkerBuilder;
pub(crate) use worker::{AgentStatus, Phase, Worker};

use crate::action::Action;
use crate::memory::Memory;
use crate::snapshot::{Queue, Snapshot};

pub(crate) struct View<'a> {
    /// For ordering readings and measuring waits.
    pub now: Moment,
    /// For comparing with the times that Slurm gives.
    pub wall: Time,
    pub cloud: &'a Listing,
    pub queue: &'a Queue,
    pub config: &'a Config,
    pub under_way: &'a [Action],
    /// The listing is recent and complete, and the cluster is not being taken down.
    pub listing_is_current: bool,
    pub is_roll_call_on: bool,
    pub pools: Vec<PoolView<'a>>,
    /// Nodes of this cluster that are no listed VM's present node.
    pub orphans: Vec<Worker<'a>>,
    /// Nodes whose tags claim a VM that is another node's. No rule touches them.
    pub impostors: Vec<&'a Node>,
    pub site: SiteView<'a>,
}

impl<'a> View<'a> {
    /// `None` unless both Slurm and the cloud have been read.
    pub fn new(
        snapshot: &'a Snapshot,
        pool_names: &'a BTreeSet<PoolName>,
        config: &'a Config,
        memory: &mut Memory,
        Now { wall, steady: now }: Now,
    ) -> Option<Self> {
        let cloud = snapshot.cloud.as_ref()?;
        let queue = snapshot.queue.as_ref()?;
        let listing_is_current = snapshot.current_listing(now).is_some();
        if listing_is_current {
            memory.skip_unwatched_time(now);
            memory.pools.retain(|name, _| pool_names.contains(&name.pool));
        }
        let earlier = std::mem::take(&mut memory.vms);
        let mut builder = WorkerBuilder::new(cloud, queue, snapshot, earlier, now);
        let TaggedNodes { by_vm: mut nodes, superseded, impostors } = TaggedNodes::new(cloud, queue);
        let mut pools = Vec::new();
        for name in pool_names {
            let Some(role) = cloud.roles.get(name.as_str()) else { continue };
            let mut pool = PoolView::without_workers(name, role, (cloud, queue), snapshot, config, memory, wall);
            for id in &role.vms {
                let mut worker = builder.worker(*id, true, nodes.remove(id), memory);
                let remembered = memory.vm(*id);
                worker.subpool = pool.subpools.iter().position(|subpool| subpool.name.cloud.as_ref() == worker.cloud);
                worker.is_held = worker.reservations.iter().any(|it| pool.keeps_vm_for(it));
                let stalled_for = remembered.stalled_for(now);
                worker.phase = pool.phase_of(&worker, stalled_for);
                worker.agent = builder.agent_status(&worker, remembered);
                if snapshot.reports.is_some() && pool.is_overdue_to_call(&worker, stalled_for) {
                    worker.note = Some(advice_on_no_call(config).into());
                }
                pool.workers.push(worker);
            }
            pools.push(pool);
        }
        // A VM of a role that is no pool is never touched, and neither is its node.
        for vm in cloud.roles.values().flat_map(|role| &role.vms) {
            nodes.remove(vm);
        }
        let mut orphans: Vec<_> =
            nodes.into_iter().map(|(id, node)| builder.worker(id, false, Some(node), memory)).collect();
        orphans.extend(superseded.into_iter().map(|(id, node)| builder.superseded(id, node)));
        let under_way = &snapshot.under_way;
        let is_roll_call_on = snapshot.slurmctld.is_some_and(|slurmctld| slurmctld.may_miss_jobs(now));
        let site = SiteView::new(queue, config, pool_names);
        Some(Self {
            now,
            wall,
            cloud,
            queue,
            config,
            under_way,
            listing_is_current,
            is_roll_call_on,
            pools,
            orphans,
            impostors,
            site,
        })
    }

    /// Whether a node of this name is or was oneburst's, and not a site's own.
    pub fn is_own_name(&self, node: &str) -> bool {
        !self.site.is_attached || self.pools.iter().any(|pool| pool.name.names_node(node))
    }

    /// Whether oneburst may change the job: only VMs can run it, or its last run was on one.
    pub fn is_own_job(&self, job: &Job, memory: &Memory) -> bool {
        let has_a_pool = || {
            let mut partitions = self.queue.partitions.iter().filter(|it| job.request.partitions.contains(&it.name));
            partitions.any(|partition| self.pools.iter().any(|pool| pool.is_in(partition)))
        };
        let was_on_a_vm = || memory.runs_on_vms.get(&job.id).is_some_and(|restarts| job.restarts <= restarts + 1);
        !self.site.is_attached || (!self.site.is_open_to(&job.request) && has_a_pool()) || was_on_a_vm()
    }

    pub fn workers(&self) -> impl Iterator<Item = &Worker<'a>> {
        self.pools.iter().flat_map(|pool| &pool.workers)
    }

    /// The VMs whose own records are worth reading. Only its record shows that a VM of a misnamed role is a worker.
    pub fn vms_to_inspect(&self) -> BTreeSet<VmId> {
        let workers = self.workers().filter(|worker| worker.is_worth_inspecting()).map(|worker| worker.id);
        let misnamed = self.other_roles().filter(|(name, _)| name.parse::<PoolName>().is_err());
        let is_in_doubt = |vm: &VmId| self.cloud.details.get(vm).is_none_or(|it| !it.ready && !it.runs_worker_agent);
        workers.chain(misnamed.flat_map(|(_, role)| role.vms.iter().copied()).filter(is_in_doubt)).collect()
    }

    /// The roles that are not pools, such as a site's own `login`.
    pub fn other_roles(&self) -> impl Iterator<Item = (&'a String, &'a Role)> {
        self.cloud.roles.iter().filter(|(name, _)| self.pools.iter().all(|pool| pool.name.as_str() != *name))
    }
}

fn advice_on_no_call(config: &Config) -> String {
    let port = config.attach.as_ref().map_or(channel::PORT, |attach| attach.port);
    format!(
        "it runs and has not called the controller; its network must reach port {port} there, and its image be \
         oneburst's, of this release; run `oneburst-worker doctor` there"
    )
}

/// The nodes whose tags name a VM of this cluster.
#[derive(Default)]
struct TaggedNodes<'a> {
    by_vm: BTreeMap<VmId, &'a Node>,
    /// The records that a VM has left behind under an earlier name.
    superseded: Vec<(VmId, &'a Node)>,
    impostors: Vec<&'a Node>,
}

impl<'a> TaggedNodes<'a> {
    fn new(cloud: &Listing, queue: &'a Queue) -> Self {
        let roles = cloud.roles.iter().flat_map(|(name, role)| role.vms.iter().map(move |vm| (*vm, name.as_str())));
        let roles: BTreeMap<_, _> = roles.collect();
        let mut tagged = Self::default();
        for node in &queue.nodes {
            let Some(tag) = node.tag().filter(|tag| tag.service == cloud.service) else { continue };
            if roles.get(&tag.vm).is_some_and(|role| !tag_matches_listing(&tag, node, role, cloud)) {
                tagged.impostors.push(node);
                continue;
            }
            let present = tagged.by_vm.entry(tag.vm).or_insert(node);
            if present.name != node.name {
                let is_newer = node.slurmd_started > present.slurmd_started;
                tagged.superseded.push((tag.vm, if is_newer { std::mem::replace(present, node) } else { node }));
            }
        }
        tagged
    }
}

/// A worker writes its node's tag itself. A provider that numbers the VMs also names their nodes.
fn tag_matches_listing(tag: &NodeTag, node: &Node, role: &str, cloud: &Listing) -> bool {
    tag.pool.as_str() == role && (!cloud.abilities.numbers_vms || tag.pool.node_name(tag.vm) == node.name.as_str())
}
