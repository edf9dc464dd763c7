//! The nodes that jobs can be packed onto: those that exist, those that boot, and those that could be asked for.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use oneburst_model::{VmId, node_features};
use oneburst_slurm::{Node, Shape};

use super::capacity_index::{Capacity, CapacityIndex};
use super::share::Part;
use crate::view::slots::Slot;
use crate::view::{Phase, PoolView, View, Worker};

/// Nodes that differ only in how full they are.
struct NodeGroup<'a> {
    pool: usize,
    shape: &'a Shape,
    features: Cow<'a, [String]>,
    capacity: CapacityIndex,
    /// Which node each place in `capacity` is. Empty for VMs that have none yet.
    nodes: Vec<(VmId, &'a Node)>,
    /// Places up to here are VMs that boot.
    booting: usize,
    /// Places up to here are VMs that boot or that an earlier job wants.
    opened: usize,
}

impl NodeGroup<'_> {
    fn source(&self, place: usize) -> Source {
        match self.nodes.get(place) {
            Some((vm, _)) => Source::Node(*vm),
            None if place < self.booting => Source::Booting,
            None => Source::New,
        }
    }

    /// Bookings that are due take the first VMs to come. Later ones leave the last only to jobs that end in time.
    fn keep_for_bookings(&mut self, slots: &[Slot]) {
        let mut places = 0..self.capacity.len();
        for slot in slots {
            let Some(place) = (if slot.due { places.next() } else { places.next_back() }) else { return };
            self.capacity
                .set(place, Capacity { until: if slot.due { 0 } else { slot.start() }, ..self.capacity.get(place) });
            self.opened = self.opened.max(places.start);
        }
    }
}

/// Every group of nodes, in order of weight, which is the order in which Slurm fills nodes.
pub(super) struct Supply<'a>(Vec<NodeGroup<'a>>);

/// A job's share of one node.
#[derive(Clone, Copy)]
pub(super) struct Pick {
    group: usize,
    pub place: usize,
    left: Capacity,
    pub pool: usize,
    pub source: Source,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Node(VmId),
    Booting,
    New,
}

impl<'a> Supply<'a> {
    /// What there is now, and the `room` that each pool has for more.
    pub fn present(view: &'a View, room: impl Fn(&PoolView) -> u32) -> Self {
        let left = |worker: &Worker, node: &Node| {
            let free = node.shape.resources().less(node.allocated);
            // A suspended job gives up its CPUs only to a job that preempts it.
            let suspended = worker.load.jobs > 0 && node.allocated.cpus == 0 && !node.state.completing;
            let until = worker.reservations.iter().map(|it| it.start).min().unwrap_or(u64::MAX);
            if suspended { Capacity::default() } else { Capacity { free, whole: node.allocated.cpus == 0, until } }
        };
        let mut supply = Self::new(view, left, room);
        for group in supply.0.iter_mut().filter(|group| group.nodes.is_empty()) {
            group.keep_for_bookings(&view.pools[group.pool].slots);
        }
        supply
    }

    /// What there would be if every job ended and each pool grew by `room`.
    pub fn emptied(view: &'a View, room: impl Fn(&PoolView) -> u32) -> Self {
        Self::new(view, |_, node| Capacity { free: node.shape.resources(), whole: true, until: u64::MAX }, room)
    }

    fn new(view: &'a View, left: impl Fn(&Worker, &Node) -> Capacity, room: impl Fn(&PoolView) -> u32) -> Self {
        let mut supply = Vec::new();
        for (index, pool) in view.pools.iter().enumerate() {
            let mut kinds: BTreeMap<_, Vec<_>> = BTreeMap::new();
            for (worker, node) in
                pool.workers.iter().filter(|it| it.phase == Phase::Usable).filter_map(|it| Some((it, it.node?)))
            {
                kinds.entry((&node.shape, node.features.as_slice())).or_default().push((worker, node));
            }
            for ((shape, features), mut nodes) in kinds {
                // Busy nodes are filled first and drained ones last, so that the others can stay idle and go.
                nodes.sort_by_key(|(worker, _)| (worker.mark.is_some(), worker.is_idle()));
                let capacity = CapacityIndex::new(nodes.iter().map(|(worker, node)| left(worker, node)));
                let (nodes, opened) = (nodes.iter().map(|(worker, node)| (worker.id, *node)).collect(), capacity.len());
                supply.push(NodeGroup {
                    pool: index,
                    shape,
                    features: features.into(),
                    capacity,
                    nodes,
                    booting: 0,
                    opened,
                });
            }
            if let Some(shape) = pool.learned.map(|learned| &learned.shape) {
                let will_be_free = |it: &&Worker| it.phase == Phase::Starting && !it.is_reserved() && !it.has_work();
                let booting = pool.workers.iter().filter(will_be_free).count();
                let empty = Capacity { free: shape.resources(), whole: true, until: u64::MAX };
                let capacity = CapacityIndex::new(std::iter::repeat_n(empty, booting + room(pool) as usize));
                let features = node_features(pool.name, &pool.settings.features).into();
                supply.push(NodeGroup {
                    pool: index,
                    shape,
                    features,
                    capacity,
                    nodes: Vec::new(),
                    booting,
                    opened: booting,
                });
            }
        }
        supply.sort_by_key(|group| group.shape.weight());
        Self(supply)
    }

    /// Distinct nodes for all the parts, each from the pools that go with it.
    pub fn find<'p>(&self, parts: &[(Part<'p>, &'p [usize])]) -> Option<Vec<Pick>> {
        let suitable = |(part, pools): &(Part<'p>, &'p [usize])| {
            let (part, pools) = (*part, *pools);
            self.0
                .iter()
                .enumerate()
                .filter(move |(_, group)| pools.contains(&group.pool) && part.suits(group.shape, &group.features))
        };
        // The choosiest part goes first, or another could take the only node that suits it.
        let mut parts: Vec<_> = parts.iter().collect();
        parts.sort_by_cached_key(|part| suitable(part).map(|(_, group)| group.pool).collect::<HashSet<_>>().len());
        let (mut picks, mut taken) = (Vec::new(), HashSet::new());
        for choice @ (part, _) in parts {
            taken.extend(picks[taken.len()..].iter().map(|pick: &Pick| (pick.group, pick.place)));
            // With a limit on its nodes, a job may fit only if the large ones take more than their even share.
            let heavy_first = || fill(*part, suitable(choice).rev().map(with_all_places), &taken);
            let light_first = fill(*part, suitable(choice).map(with_all_places), &taken);
            let found = light_first.or_else(|| part.has_a_node_limit().then(heavy_first)?)?;
            picks.append(&mut self.without_spare_vms(*part, found, &taken));
        }
        Some(picks)
    }

    /// A job that spills over onto large VMs may no longer need all the small ones. So each pool in turn is filled last.
    fn without_spare_vms(&self, part: Part, mut picks: Vec<Pick>, taken: &HashSet<(usize, usize)>) -> Vec<Pick> {
        if picks.iter().all(|pick| pick.group == picks[0].group) {
            return picks;
        }
        let growing: BTreeSet<_> = picks.iter().filter(|it| it.source == Source::New).map(|it| it.group).collect();
        for last in growing {
            let ends: BTreeMap<_, _> = picks.iter().map(|pick| (pick.group, pick.place + 1)).collect();
            let mut groups: Vec<_> = ends.into_iter().rev().map(|(index, end)| (index, &self.0[index], end)).collect();
            groups.sort_by_key(|(index, ..)| *index == last);
            if let Some(fewer) = fill(part, groups.into_iter(), taken).filter(|fewer| fewer.len() < picks.len()) {
                picks = fewer;
            }
        }
        picks
    }

    /// One node of a pool that no job has any part of: a free one, else one that boots, else a new one.
    pub fn find_whole(&self, pool: usize, until: u64) -> Option<Pick> {
        let mut groups: Vec<_> = self.0.iter().enumerate().filter(|(_, group)| group.pool == pool).collect();
        groups.sort_by_key(|(_, group)| group.nodes.is_empty());
        groups.into_iter().find_map(|(index, group)| {
            let place = group.capacity.find(0, Capacity { whole: true, until, ..Capacity::default() })?;
            Some(Pick { group: index, place, left: Capacity::default(), pool, source: group.source(place) })
        })
    }

    pub fn commit(&mut self, picks: &[Pick]) {
        for pick in picks {
            let group = &mut self.0[pick.group];
            group.capacity.set(pick.place, pick.left);
            group.opened = group.opened.max(pick.place + 1);
        }
    }

    /// How many VMs the jobs packed so far want from a pool.
    pub fn new_vms(&self, pool: usize) -> u32 {
        let future = self.0.iter().filter(|group| group.pool == pool && group.nodes.is_empty());
        future.map(|group| (group.opened - group.booting) as u32).sum()
    }
}

/// A group by its index, and how many of its places may be used.
type Offer<'a> = (usize, &'a NodeGroup<'a>, usize);

fn with_all_places<'a>((index, group): (usize, &'a NodeGroup<'a>)) -> Offer<'a> {
    (index, group, group.capacity.len())
}

/// Free nodes first, then VMs that boot or are wanted anyway, then new ones.
fn fill<'a>(
    mut part: Part,
    offers: impl Iterator<Item = Offer<'a>> + Clone,
    taken: &HashSet<(usize, usize)>,
) -> Option<Vec<Pick>> {
    let real = offers.clone().filter(|(_, it, _)| !it.nodes.is_empty()).map(|(index, it, end)| (index, it, 0..end));
    let future = offers.filter(|(_, it, _)| it.nodes.is_empty());
    let coming = future.clone().map(|(index, it, end)| (index, it, 0..it.opened.min(end)));
    let new = future.map(|(index, it, end)| (index, it, it.opened..end));
    let request = part.fit.request;
    let is_barred = |(_, node): &(VmId, &Node)| {
        request.excluded_nodes.iter().chain(&request.required_nodes).any(|name| name == node.name.as_str())
    };
    let mut picks = Vec::new();
    for (index, group, mut places) in real.chain(coming).chain(new) {
        while !part.is_placed() && !places.is_empty() {
            let found = part.least(group.shape).and_then(|least| group.capacity.find(places.start, least));
            let Some(place) = found.filter(|place| places.contains(place)) else { break };
            places.start = place + 1;
            if !taken.contains(&(index, place)) && !group.nodes.get(place).is_some_and(is_barred) {
                let left = part.take(group.shape, group.capacity.get(place));
                picks.push(Pick { group: index, place, left, pool: group.pool, source: group.source(place) });
            }
        }
    }
    part.is_placed().then_some(picks)
}
