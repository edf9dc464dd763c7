//! The nodes that jobs can be packed onto: those that exist, those that boot, and those that could be asked for.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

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
                let booting = pool.workers.iter().filter(|it| it.phase == Phase::Starting && !it.is_reserved()).count();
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
            let heavy_first = || fill(*part, suitable(choice).rev(), &taken);
            let is_limited = part.request.max_nodes > Some(1);
            picks.append(&mut fill(*part, suitable(choice), &taken).or_else(|| is_limited.then(heavy_first)?)?);
        }
        Some(picks)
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

/// Free nodes first, then VMs that boot or are wanted anyway, then new ones.
fn fill<'a>(
    mut part: Part,
    supply: impl Iterator<Item = (usize, &'a NodeGroup<'a>)> + Clone,
    taken: &HashSet<(usize, usize)>,
) -> Option<Vec<Pick>> {
    let real = supply.clone().filter(|(_, group)| !group.nodes.is_empty()).map(|it| (it, 0..it.1.capacity.len()));
    let future = supply.filter(|(_, group)| group.nodes.is_empty());
    let coming = future.clone().map(|it| (it, 0..it.1.opened));
    let new = future.map(|it| (it, it.1.opened..it.1.capacity.len()));
    let request = part.request;
    let mut picks = Vec::new();
    for ((index, group), mut places) in real.chain(coming).chain(new) {
        while !part.is_placed() && !places.is_empty() {
            let found = part.least(group.shape).and_then(|least| group.capacity.find(places.start, least));
            let Some(place) = found.filter(|place| places.contains(place)) else { break };
            places.start = place + 1;
            let source = match group.nodes.get(place) {
                _ if taken.contains(&(index, place)) => continue,
                Some((vm, node)) => {
                    let mut barred = request.excluded_nodes.iter().chain(&request.required_nodes);
                    if barred.any(|name| name == node.name.as_str()) {
                        continue;
                    }
                    Source::Node(*vm)
                }
                None if place < group.booting => Source::Booting,
                None => Source::New,
            };
            let left = part.take(group.shape, group.capacity.get(place));
            picks.push(Pick { group: index, place, left, pool: group.pool, source });
        }
    }
    part.is_placed().then_some(picks)
}
