//! Joins Slurm's nodes to the provider's VMs, pool by pool. Most rules read this, and not the snapshot.

pub(crate) mod site;
pub(crate) mod slots;
mod subpool;
mod worker;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use oneburst_cluster::{Config, Pool};
use oneburst_model::cloud::{Listing, Role};
use oneburst_model::{Mark, Moment, NodeTag, Now, PoolName, Time, VmId, VmState};
use oneburst_slurm::{Job, Node, Partition, Reservation};

use crate::action::{Action, LearnedShape};
use crate::draft::Draft;
use crate::memory::Memory;
use crate::snapshot::{Orders, Queue, Snapshot};
use site::SiteView;
use slots::Slot;
use worker::WorkerBuilder;

pub(crate) use subpool::{Closure, SubpoolView};
pub(crate) use worker::{Phase, Worker};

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
    pub pools: Vec<PoolView<'a>>,
    /// Nodes of this cluster that are no listed VM's present node.
    pub orphans: Vec<Worker<'a>>,
    /// Nodes whose tags claim a VM that is another node's. No rule touches them.
    pub impostors: Vec<&'a Node>,
    pub site: SiteView<'a>,
}

pub(crate) struct PoolView<'a> {
    pub name: &'a PoolName,
    pub settings: Pool,
    pub role: &'a Role,
    /// The preferred one first. A pool that has been removed has none.
    pub subpools: Vec<SubpoolView<'a>>,
    pub orders: Orders,
    /// With one, every VM goes when its jobs end, and none is asked for.
    pub closure: Option<Closure>,
    pub workers: Vec<Worker<'a>>,
    /// What the pool's bookings still lack.
    pub slots: Vec<Slot<'a>>,
    is_attached: bool,
}

impl<'a> PoolView<'a> {
    /// The VMs that wait for a host.
    pub fn unplaced(&self) -> impl Iterator<Item = &Worker<'_>> {
        self.workers.iter().filter(|it| it.phase == Phase::Starting && it.state() == Some(VmState::Pending))
    }

    pub fn count(&self, phases: &[Phase]) -> u32 {
        self.workers.iter().filter(|worker| phases.contains(&worker.phase)).count() as u32
    }

    /// The VMs that count against `max`.
    pub fn live(&self) -> u32 {
        self.workers.len() as u32 - self.count(&[Phase::Gone])
    }

    pub fn is_in(&self, partition: &Partition) -> bool {
        match self.is_attached {
            _ if self.settings.is_login => false,
            true => site::takes_vms_of(partition, self.name),
            false => partition.node_sets.iter().any(|set| set == "ALL" || *set == self.name.node_set()),
        }
    }

    pub fn is_autoscaled(&self) -> bool {
        self.settings.max.is_some()
    }

    /// Whether the pool grows and shrinks by itself at the moment.
    pub fn is_scaling(&self) -> bool {
        self.is_autoscaled() && !self.orders.paused
    }

    /// How many more VMs `max` allows.
    pub fn room(&self) -> u32 {
        self.settings.max.map_or(0, |max| max.saturating_sub(self.live()))
    }

    /// The parked VMs that a subpool can have back, those that are quickest to wake first.
    pub fn wakeable(&self, subpool: usize) -> impl Iterator<Item = &Worker<'a>> {
        let has_any = self.is_scaling() && !self.role.parked.is_empty();
        let workers = if has_any { self.workers.as_slice() } else { &[] };
        let is_sound = move |it: &&Worker| {
            it.subpool == Some(subpool) && it.takes_actions() && !self.must_replace(it) && !self.has_old_settings(it)
        };
        let in_state = move |state| workers.iter().filter(move |it| it.is_parked() && it.state() == Some(state));
        let states = [VmState::Running, VmState::Parked, VmState::PoweredOff, VmState::ShuttingDown];
        states.into_iter().flat_map(in_state).filter(is_sound)
    }

    /// How many more VMs the pool can put in service: new ones, and parked ones.
    pub fn headroom(&self) -> u32 {
        self.room() + (0..self.subpools.len()).flat_map(|subpool| self.wakeable(subpool)).count() as u32
    }

    /// Drains a usable node for another purpose than idleness, so that later rules no longer count on it.
    pub fn drain(&mut self, vm: VmId, mark: Mark, reason: &str, draft: &mut Draft) {
        for worker in self.workers.iter_mut().filter(|worker| worker.id == vm) {
            worker.phase = Phase::Draining;
            if let Some(node) = worker.node {
                draft.step(Action::Drain { node: node.name.clone(), mark }, reason);
            }
        }
    }

    /// Whether a refresh is to replace the VM.
    pub fn is_outdated(&self, vm: VmId) -> bool {
        self.orders.refresh.is_some_and(|refresh| vm <= refresh.up_to)
    }

    /// Whether the VM must go as soon as its jobs end: for a refresh, or since it is unwanted.
    pub fn must_replace(&self, worker: &Worker) -> bool {
        self.is_unwanted(worker) || self.is_outdated(worker.id)
    }

    /// Whether the VM's pool or its cloud was removed, or the pool is closed.
    pub fn is_unwanted(&self, worker: &Worker) -> bool {
        worker.subpool.is_none() || self.closure.is_some()
    }

    /// Whether the VM was made from other settings than its subpool has now.
    pub fn has_old_settings(&self, worker: &Worker) -> bool {
        worker.subpool.is_some_and(|index| Some(worker.id) <= self.subpools[index].changed_after)
    }

    /// Whether a VM must be seen before a subpool's shape can be trusted.
    pub fn needs_shape_in(&self, subpool: &SubpoolView) -> bool {
        let is_stale = |it: &LearnedShape| self.is_outdated(it.from) || Some(it.from) <= subpool.shape_changed_after;
        !self.settings.is_login && self.settings.max.is_some_and(|max| max > 0) && subpool.learned.is_none_or(is_stale)
    }

    pub fn needs_shape(&self) -> bool {
        self.subpools.iter().any(|subpool| self.needs_shape_in(subpool))
    }

    /// The workers that are like those which a subpool gets now.
    pub fn workers_shaped_as(&self, subpool: &SubpoolView) -> impl Iterator<Item = &Worker<'a>> {
        self.workers.iter().filter(|worker| {
            worker.subpool.is_some_and(|index| self.subpools[index].shape_name == subpool.shape_name)
                && Some(worker.id) > subpool.shape_changed_after
        })
    }

    /// The shapes that are known, that of the preferred cloud first.
    pub fn shapes(&self) -> impl Iterator<Item = &'a LearnedShape> {
        self.subpools.iter().filter_map(|subpool| subpool.learned)
    }

    /// Whether the last request in any of the pool's clouds has failed.
    pub fn has_failure(&self, memory: &Memory) -> bool {
        self.subpools.iter().any(|subpool| memory.failure(&subpool.name).is_some())
    }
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
        let mut builder = WorkerBuilder::new(cloud, queue, std::mem::take(&mut memory.vms), now);
        let tagged =
            queue.nodes.iter().filter_map(|node| Some((node.tag().filter(|it| it.service == cloud.service)?, node)));
        let (believed, impostors): (Vec<_>, Vec<_>) = {
            let roles = cloud.roles.iter().flat_map(|(name, role)| role.vms.iter().map(move |vm| (*vm, name.as_str())));
            let roles: HashMap<_, _> = roles.collect();
            tagged.partition(|(tag, node)| roles.get(&tag.vm).is_none_or(|role| is_borne_out(tag, node, role, cloud)))
        };
        let (mut nodes, superseded) = nodes_by_vm(believed);
        let mut pools = Vec::new();
        for name in pool_names {
            let Some(role) = cloud.roles.get(name.as_str()) else { continue };
            let closures = [(snapshot.is_stopping, Closure::Stop), (snapshot.over_budget, Closure::Budget)];
            let closure =
                closures.into_iter().find(|(holds, _)| *holds && !config.is_login(name.as_str())).map(|it| it.1);
            let mut orders = snapshot.orders.get(name).copied().unwrap_or_default();
            orders.paused &= closure.is_none();
            let (mut settings, mut subpools) = match config.pool(name.as_str()).filter(|_| !orders.retiring) {
                None if !cloud.clouds.is_empty() => (Pool { max: Some(0), ..Pool::default() }, Vec::new()),
                settings => {
                    let settings = settings.cloned().unwrap_or_default();
                    let subpools = SubpoolView::all_of(name, &settings, cloud, &snapshot.shapes);
                    (settings, subpools)
                }
            };
            let lead_time = slots::lead_time(memory, subpools.iter().map(|subpool| &subpool.name));
            settings.min = settings.min_at(wall, lead_time, &config.time_zone);
            let mut slots = slots::slots(&queue.reservations, name, &settings, wall + lead_time);
            if let Some(closure) = closure {
                settings.min = 0;
                subpools.iter_mut().for_each(|subpool| subpool.close(closure));
                slots.iter_mut().for_each(|slot| slot.due = false);
            }
            let mut workers: Vec<_> =
                role.vms.iter().map(|id| builder.worker(*id, true, nodes.remove(id), memory)).collect();
            for worker in &mut workers {
                worker.subpool = subpools.iter().position(|subpool| subpool.name.cloud.as_ref() == worker.cloud);
                // Twice the lead time, or a quicker boot than usual would let a VM go that was just booted for it.
                let keeps = |it: &&Reservation| {
                    let is_near = slots::begins_by(it, wall + lead_time * 2);
                    closure != Some(Closure::Stop)
                        && (settings.max.is_none() || !it.is_movable() || (is_near && closure.is_none()))
                };
                worker.held = worker.reservations.iter().any(keeps);
                if is_kept_unjoined(worker, &settings, memory, now) {
                    worker.phase = Phase::Unjoined;
                }
            }
            pools.push(PoolView {
                name,
                role,
                workers,
                slots,
                subpools,
                orders,
                closure,
                is_attached: config.attach.is_some(),
                settings,
            });
        }
        // A VM of a role that is no pool is never touched, and neither is its node.
        for vm in cloud.roles.values().flat_map(|role| &role.vms) {
            nodes.remove(vm);
        }
        let mut orphans: Vec<_> =
            nodes.into_iter().map(|(id, node)| builder.worker(id, false, Some(node), memory)).collect();
        orphans.extend(superseded.into_iter().map(|(id, node)| builder.superseded(id, node)));
        let under_way = &snapshot.under_way;
        let impostors = impostors.into_iter().map(|(_, node)| node).collect();
        let site = SiteView::new(queue, config, pool_names);
        Some(Self { now, wall, cloud, queue, config, under_way, listing_is_current, pools, orphans, impostors, site })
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

    /// The roles that are not pools, such as a site's own `login`.
    pub fn other_roles(&self) -> impl Iterator<Item = (&'a String, &'a Role)> {
        self.cloud.roles.iter().filter(|(name, _)| self.pools.iter().all(|pool| pool.name.as_str() != *name))
    }
}

/// Nothing would replace a VM of a pool that is scaled by hand, so one that runs is kept for its owner to look at. A login
/// node never joins.
fn is_kept_unjoined(worker: &Worker, settings: &Pool, memory: &Memory, now: Moment) -> bool {
    (settings.max.is_none() || settings.is_login)
        && worker.phase == Phase::Starting
        && worker.mark != Some(Mark::Booking)
        && worker.state() == Some(VmState::Running)
        && (settings.is_login
            || worker.has_failed_to_install()
            || memory.vms.get(&worker.id).is_some_and(|vm| vm.stalled_for(now) >= settings.time_to_join()))
}

/// A worker writes its node's tag itself. A provider that numbers the VMs also names their nodes.
fn is_borne_out(tag: &NodeTag, node: &Node, role: &str, cloud: &Listing) -> bool {
    tag.pool.as_str() == role && (cloud.clouds.is_empty() || tag.pool.node_name(tag.vm) == node.name.as_str())
}

/// Each VM's node, and the records that a VM has left behind under an earlier name.
fn nodes_by_vm(tagged: Vec<(NodeTag, &Node)>) -> (BTreeMap<VmId, &Node>, Vec<(VmId, &Node)>) {
    let (mut nodes, mut superseded) = (BTreeMap::new(), Vec::new());
    for (tag, node) in tagged {
        let present: &mut &Node = nodes.entry(tag.vm).or_insert(node);
        if present.name != node.name {
            let is_newer = node.slurmd_started > present.slurmd_started;
            superseded.push((tag.vm, if is_newer { std::mem::replace(present, node) } else { node }));
        }
    }
    (nodes, superseded)
}
