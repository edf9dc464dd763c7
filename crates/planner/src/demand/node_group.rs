//! Nodes and VMs that are alike, as the packer sees them.

use std::borrow::Cow;
use std::collections::BTreeMap;

use oneburst_model::{CloudName, VmId};
use oneburst_slurm::{Node, Resources, Shape};

use super::capacity_index::{Capacity, CapacityIndex};
use crate::view::site::NodeClass;
use crate::view::slots::Slot;
use crate::view::{Phase, PoolView, SubpoolView, Worker};

/// Nodes that differ only in how full they are.
pub(super) struct NodeGroup<'a> {
    /// A place in `view.pools`. The classes of a site's own nodes are numbered on from the last pool.
    pub pool: usize,
    pub subpool: usize,
    pub cloud: Option<&'a CloudName>,
    pub shape: &'a Shape,
    pub features: Cow<'a, [String]>,
    pub capacity: CapacityIndex,
    /// Which node each place in `capacity` is. Empty for VMs that have none yet.
    pub nodes: Vec<(Source, &'a Node)>,
    /// Places up to here are VMs that boot.
    pub booting: usize,
    /// Which VM each of those is.
    pub booting_vms: Vec<VmId>,
    /// So many of the next places are parked VMs.
    pub parked: usize,
    /// Places up to here are VMs that boot or that an earlier job wants.
    pub opened: usize,
}

impl<'a> NodeGroup<'a> {
    /// The usable nodes of the pool that has this place in the view. `left` says what each has free.
    pub fn of_nodes(
        index: usize,
        pool: &'a PoolView,
        left: &impl Fn(&Worker, &Node) -> Capacity,
    ) -> impl Iterator<Item = Self> {
        let mut kinds: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for worker in pool.workers.iter().filter(|worker| worker.phase == Phase::Usable) {
            let (Some(node), Some(subpool)) = (worker.node, worker.subpool) else { continue };
            kinds.entry((subpool, &node.shape, node.features.as_slice())).or_default().push((worker, node));
        }
        kinds.into_iter().map(move |((subpool, shape, features), mut nodes)| {
            // Busy nodes are filled first and drained ones last, so that the others can stay idle and go.
            nodes.sort_by_key(|(worker, _)| (worker.mark.is_some(), worker.is_idle()));
            Self {
                pool: index,
                subpool,
                cloud: pool.subpools[subpool].name.cloud.as_ref(),
                shape,
                features: features.into(),
                capacity: CapacityIndex::new(nodes.iter().map(|(worker, node)| left(worker, node))),
                booting: 0,
                booting_vms: Vec::new(),
                parked: 0,
                opened: nodes.len(),
                nodes: nodes.iter().map(|(worker, node)| (Source::Node(worker.id), *node)).collect(),
            }
        })
    }

    /// The site's nodes of one class.
    pub fn of_the_site(
        index: usize,
        class: &'a NodeClass,
        left: &impl Fn(&Node) -> Capacity,
    ) -> impl Iterator<Item = Self> {
        let mut kinds: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for node in &class.nodes {
            kinds.entry((&node.shape, node.features.as_slice())).or_default().push(*node);
        }
        kinds.into_iter().map(move |((shape, features), nodes)| Self {
            pool: index,
            subpool: 0,
            cloud: None,
            shape,
            features: features.into(),
            capacity: CapacityIndex::new(nodes.iter().map(|node| left(node))),
            booting: 0,
            booting_vms: Vec::new(),
            parked: 0,
            opened: nodes.len(),
            nodes: nodes.into_iter().map(|node| (Source::Site, node)).collect(),
        })
    }

    /// The VMs that a pool can get, in the order in which they are taken. `on_offer` says how many each subpool can.
    pub fn all_to_come(index: usize, pool: &'a PoolView, on_offer: impl Fn(usize) -> u32) -> Vec<Self> {
        let subpools = 0..pool.subpools.len();
        if subpools.clone().skip(1).all(|subpool| pool.wakeable(subpool).next().is_none()) {
            return subpools.filter_map(|subpool| Self::to_come(index, pool, subpool, on_offer(subpool))).collect();
        }
        // A later cloud's parked VMs come before an earlier one's new VMs, and its new VMs after them.
        let parked_in = |subpool| (pool.wakeable(subpool).count() as u32).min(on_offer(subpool));
        let parked = subpools.clone().filter_map(|subpool| {
            let group = Self::to_come(index, pool, subpool, 0)?;
            let empty = Capacity { free: group.shape.resources(), whole: true, until: u64::MAX };
            let capacity = CapacityIndex::new(std::iter::repeat_n(empty, parked_in(subpool) as usize));
            Some(Self { capacity, booting: 0, booting_vms: Vec::new(), opened: 0, ..group })
        });
        let new = subpools.filter_map(|subpool| {
            Some(Self { parked: 0, ..Self::to_come(index, pool, subpool, on_offer(subpool) - parked_in(subpool))? })
        });
        parked.chain(new).collect()
    }

    /// The VMs of a subpool that boot, and `new` more. `None` while its shape is unknown.
    fn to_come(index: usize, pool: &'a PoolView, subpool: usize, new: u32) -> Option<Self> {
        let SubpoolView { name, learned, .. } = &pool.subpools[subpool];
        let shape = &learned.as_ref()?.shape;
        let will_be_free = |it: &&Worker| it.phase == Phase::Starting && !it.is_reserved() && !it.has_work();
        let own = pool.workers.iter().filter(|worker| worker.subpool == Some(subpool) && worker.is_cloud_readable);
        let booting_vms: Vec<_> = own.filter(will_be_free).map(|worker| worker.id).collect();
        let booting = booting_vms.len();
        let empty = Capacity { free: shape.resources(), whole: true, until: u64::MAX };
        Some(Self {
            pool: index,
            subpool,
            cloud: name.cloud.as_ref(),
            shape,
            features: name.features(&pool.settings.features).into(),
            capacity: CapacityIndex::new(std::iter::repeat_n(empty, booting + new as usize)),
            nodes: Vec::new(),
            booting,
            booting_vms,
            parked: pool.wakeable(subpool).count(),
            opened: booting,
        })
    }

    /// `index` is the group's own place in the supply.
    pub fn pick(&self, index: usize, place: usize, left: Capacity, charge: Resources) -> Pick {
        Pick { group: index, place, left, charge, pool: self.pool, subpool: self.subpool, source: self.source(place) }
    }

    fn source(&self, place: usize) -> Source {
        match self.nodes.get(place) {
            Some((source, _)) => *source,
            None if place < self.booting => Source::Booting,
            None => Source::New,
        }
    }

    /// How many of its VMs the jobs packed so far want, beyond those that boot.
    pub fn new_vms(&self) -> usize {
        if self.nodes.is_empty() { self.opened - self.booting } else { 0 }
    }

    /// Bookings that are `due` take the first VMs to come. Later ones leave the last only to jobs that end in time.
    pub fn keep_for_bookings(&mut self, due: usize, slots: &[Slot]) {
        let mut places = 0..self.capacity.len();
        let mut keep = |place, until| self.capacity.set(place, Capacity { until, ..self.capacity.get(place) });
        places.by_ref().take(due).for_each(|place| keep(place, 0));
        places.rev().zip(slots.iter().filter(|slot| !slot.due)).for_each(|(place, slot)| keep(place, slot.start()));
        self.opened = self.opened.max(due);
    }
}

/// A node or a VM to come, by its group in the supply and its place there.
pub(super) type Place = (usize, usize);

/// A job's share of one node.
#[derive(Clone, Copy)]
pub(super) struct Pick {
    pub group: usize,
    pub place: usize,
    pub left: Capacity,
    /// What counts against the job's accounting limits.
    pub charge: Resources,
    pub pool: usize,
    pub subpool: usize,
    pub source: Source,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Node(VmId),
    /// A node of the site's own.
    Site,
    Booting,
    New,
}
