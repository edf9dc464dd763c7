//! The nodes that jobs can be packed onto: those that exist, those that boot, and those that could be asked for.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use oneburst_model::{CloudName, VmId};
use oneburst_slurm::{Node, NodeState, Resources};

use super::capacity_index::Capacity;
use super::node_group::{NodeGroup, Pick, Place, Source};
use super::route::room_at_max;
use super::share::Part;
use crate::view::slots::Slot;
use crate::view::{Phase, PoolView, View, Worker};

pub(super) struct Supply<'a> {
    /// In order of weight, which is the order in which Slurm fills nodes, and then in each pool's order of clouds.
    groups: Vec<NodeGroup<'a>>,
    /// How many more new VMs each pool may have, in all its clouds together.
    room: Vec<usize>,
}

impl<'a> Supply<'a> {
    /// What there is now, and the new VMs that are `on_offer` to each subpool of each pool.
    pub fn present(view: &'a View, on_offer: &[Vec<u32>]) -> Self {
        let left = |worker: &Worker, node: &Node| {
            let free = node.shape.resources().less(node.allocated);
            // A suspended job gives up its CPUs only to a job that preempts it.
            let suspended = worker.load.jobs > 0 && node.allocated.cpus == 0 && !node.state.completing;
            let until = worker.reservations.iter().map(|it| it.start).min().unwrap_or(u64::MAX);
            if suspended { Capacity::default() } else { Capacity { free, whole: node.allocated.cpus == 0, until } }
        };
        let mut reserved_from: HashMap<&str, u64> = HashMap::new();
        for reservation in view.queue.reservations.iter().filter(|_| !view.site.classes.is_empty()) {
            for node in &reservation.nodes {
                let start = reserved_from.entry(node).or_insert(u64::MAX);
                *start = reservation.start.min(*start);
            }
        }
        let left_on_the_site = |node: &Node| {
            let NodeState { down, drain, silent, invalid, planned, .. } = node.state;
            let until = reserved_from.get(node.name.as_str()).copied().unwrap_or(u64::MAX);
            let left =
                Capacity { free: node.shape.resources().less(node.allocated), whole: node.allocated.cpus == 0, until };
            if down || drain || silent || invalid || planned { Capacity::default() } else { left }
        };
        let mut supply =
            Self::new(view, left, left_on_the_site, |pool| pool.headroom(), |pool, subpool| on_offer[pool][subpool]);
        for (index, pool) in view.pools.iter().enumerate().filter(|(_, pool)| !pool.slots.is_empty()) {
            supply.keep_for_bookings(index, &pool.slots);
        }
        supply
    }

    /// What there would be if every job ended and each pool grew by `room`.
    pub fn emptied(view: &'a View, room: impl Fn(&PoolView) -> u32) -> Self {
        let empty = |node: &Node| Capacity { free: node.shape.resources(), whole: true, until: u64::MAX };
        Self::new(view, |_, node| empty(node), empty, &room, |pool, _| room(&view.pools[pool]))
    }

    /// What there would be if every job ended, and each pool had new VMs in place of its usable ones too.
    pub fn renewed(view: &'a View) -> Self {
        let room = |pool: &PoolView| room_at_max(pool) + pool.count(&[Phase::Usable]);
        Self::new(view, |_, _| Capacity::default(), |_| Capacity::default(), room, |pool, _| room(&view.pools[pool]))
    }

    fn new(
        view: &'a View,
        left: impl Fn(&Worker, &Node) -> Capacity,
        left_on_the_site: impl Fn(&Node) -> Capacity,
        room: impl Fn(&PoolView) -> u32,
        on_offer: impl Fn(usize, usize) -> u32,
    ) -> Self {
        let mut groups = Vec::new();
        for (class, index) in view.site.classes.iter().zip(view.pools.len()..) {
            groups.extend(NodeGroup::of_the_site(index, class, &left_on_the_site).map(|group| (0, group)));
        }
        for (index, pool) in view.pools.iter().enumerate() {
            groups.extend(NodeGroup::of_nodes(index, pool, &left).map(|group| (group.shape.weight(), group)));
            // A pool's clouds are tried in their order, even where a later one has lighter VMs. Parked VMs come first.
            let weight = pool.shapes().next().map_or(0, |learned| learned.shape.weight());
            let future = NodeGroup::all_to_come(index, pool, |subpool| on_offer(index, subpool));
            groups.extend(future.into_iter().map(|group| (weight, group)));
        }
        groups.sort_by_key(|(weight, _)| *weight);
        let groups = groups.into_iter().map(|(_, group)| group).collect();
        let room = view.pools.iter().map(|pool| room(pool) as usize).chain(view.site.classes.iter().map(|_| 0));
        Self { groups, room: room.collect() }
    }

    /// The slots that are due take booting VMs of any cloud, and then new ones in the order of the clouds.
    fn keep_for_bookings(&mut self, pool: usize, slots: &[Slot]) {
        let mut groups: Vec<_> = self.groups.iter_mut().filter(|it| it.pool == pool && it.nodes.is_empty()).collect();
        let mut due = slots.iter().filter(|slot| slot.due).count();
        let mut lacking = due.saturating_sub(groups.iter().map(|group| group.booting).sum()).min(self.room[pool]);
        for group in &mut groups {
            let (booting, new) = (due.min(group.booting), lacking.min(group.capacity.len() - group.booting));
            group.keep_for_bookings(booting + new, slots);
            due -= booting;
            lacking -= new;
            self.room[pool] -= new;
        }
    }

    /// Distinct nodes for all the parts, each from the pools that go with it. Their new VMs are all of one cloud, if
    /// any has room for that.
    pub fn find<'p>(&self, parts: &[(Part<'p>, &'p [usize])]) -> Option<Vec<Pick>> {
        self.find_but_not_new_in(&[], parts)
    }

    /// The same, with no new VM of the `closed` pools.
    pub fn find_but_not_new_in<'p>(&self, closed: &[usize], parts: &[(Part<'p>, &'p [usize])]) -> Option<Vec<Pick>> {
        let picks = self.find_with_new_vms_of(None, closed, parts)?;
        let mut clouds = picks.iter().filter(|pick| pick.source == Source::New).map(|it| self.groups[it.group].cloud);
        if clouds.next().is_none_or(|first| clouds.all(|cloud| cloud == first)) {
            return Some(picks);
        }
        let pool = picks.iter().find(|pick| pick.source != Source::Site).map(|pick| pick.pool);
        let mut tried = HashSet::new();
        let mut groups: Vec<_> = self.groups.iter().filter(|it| Some(it.pool) == pool && it.nodes.is_empty()).collect();
        groups.sort_by_key(|group| group.subpool);
        let mut clouds = groups.into_iter().map(|group| group.cloud).filter(|cloud| tried.insert(*cloud));
        clouds.find_map(|cloud| self.find_with_new_vms_of(cloud, closed, parts)).or(Some(picks))
    }

    /// `None` stands for any cloud.
    fn find_with_new_vms_of<'p>(
        &self,
        cloud: Option<&CloudName>,
        closed: &[usize],
        parts: &[(Part<'p>, &'p [usize])],
    ) -> Option<Vec<Pick>> {
        let suitable = |(part, pools): &(Part<'p>, &'p [usize])| {
            let (part, pools) = (*part, *pools);
            let groups = self.groups.iter().enumerate();
            groups.filter(move |(_, group)| pools.contains(&group.pool) && part.suits(group.shape, &group.features))
        };
        let offer = |(index, group): (usize, _)| -> Offer {
            let group: &NodeGroup = group;
            let is_barred =
                group.nodes.is_empty() && ((cloud.is_some() && group.cloud != cloud) || closed.contains(&group.pool));
            (index, group, if is_barred { group.booting } else { group.capacity.len() })
        };
        // The choosiest part goes first, or another could take the only node that suits it.
        let mut parts: Vec<_> = parts.iter().collect();
        parts.sort_by_cached_key(|part| {
            suitable(part).map(|(_, it)| (it.pool, it.subpool)).collect::<HashSet<_>>().len()
        });
        let (mut picks, mut taken) = (Vec::new(), HashSet::new());
        for choice @ (part, _) in parts {
            taken.extend(picks[taken.len()..].iter().map(|pick: &Pick| (pick.group, pick.place)));
            // With a limit on its nodes, a job may fit only if the large ones take more than their even share.
            let heavy_first = || self.fill(*part, suitable(choice).rev().map(offer), &taken);
            let light_first = self.fill(*part, suitable(choice).map(offer), &taken);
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
            let mut groups: Vec<_> =
                ends.into_iter().rev().map(|(index, end)| (index, &self.groups[index], end)).collect();
            groups.sort_by_key(|(index, ..)| *index == last);
            if let Some(fewer) = self.fill(part, groups.into_iter(), taken).filter(|fewer| fewer.len() < picks.len()) {
                picks = fewer;
            }
        }
        picks
    }

    /// One node of a pool that no job has any part of: a free one, else one that boots, else a new one.
    pub fn find_whole(&self, pool: usize, until: u64) -> Option<Pick> {
        let whole = |(index, group): (usize, &NodeGroup)| {
            let place = group.capacity.find(0, Capacity { whole: true, until, ..Capacity::default() })?;
            (place < group.opened || self.room[pool] > 0)
                .then(|| group.pick(index, place, Capacity::default(), Resources::default()))
        };
        let picks = self.groups.iter().enumerate().filter(|(_, group)| group.pool == pool).filter_map(whole);
        picks.min_by_key(|pick| (!matches!(pick.source, Source::Node(_)), pick.source == Source::New))
    }

    pub fn commit(&mut self, picks: &[Pick]) {
        for pick in picks {
            let group = &mut self.groups[pick.group];
            let opened = (pick.place + 1).saturating_sub(group.opened);
            group.capacity.set(pick.place, pick.left);
            group.opened += opened;
            self.room[pick.pool] = self.room[pick.pool].saturating_sub(opened);
        }
    }

    /// The nodes that VMs have now.
    pub fn workers_nodes(&self) -> impl Iterator<Item = (Place, VmId, &'a Node)> {
        self.groups.iter().enumerate().flat_map(|(index, group)| {
            group.nodes.iter().enumerate().filter_map(move |(place, (source, node))| match source {
                Source::Node(vm) => Some(((index, place), *vm, *node)),
                Source::Site | Source::Booting | Source::New => None,
            })
        })
    }

    /// The place of each node, whether a VM's or the site's.
    pub fn places_by_node(&self) -> impl Iterator<Item = (&'a str, Place)> {
        self.groups.iter().enumerate().flat_map(|(index, group)| {
            group.nodes.iter().enumerate().map(move |(place, &(_, node))| (node.name.as_str(), (index, place)))
        })
    }

    /// The VM that the pick is on, if that one is booting.
    pub fn booting_vm(&self, pick: &Pick) -> Option<VmId> {
        self.groups[pick.group].booting_vms.get(pick.place).copied()
    }

    /// Whether the pick is the first on a VM that would have to be made for it.
    pub fn needs_a_boot(&self, pick: &Pick) -> bool {
        let group = &self.groups[pick.group];
        pick.source == Source::New && pick.place >= group.opened.max(group.booting + group.parked)
    }

    /// What a pick that has yet to be committed takes from its node.
    pub fn taken_by(&self, pick: &Pick) -> Resources {
        self.groups[pick.group].capacity.get(pick.place).free.less(pick.left.free)
    }

    pub fn give_back(&mut self, (group, place): Place, share: Resources) {
        let group = &mut self.groups[group];
        let before = group.capacity.get(place);
        let free = before.free.plus(share);
        group.capacity.set(place, Capacity { free, whole: free.covers(group.shape.resources()), ..before });
    }

    /// How many VMs the jobs packed so far want from a subpool.
    pub fn new_vms(&self, pool: usize, subpool: usize) -> u32 {
        self.groups.iter().filter(|it| (it.pool, it.subpool) == (pool, subpool)).map(NodeGroup::new_vms).sum::<usize>()
            as u32
    }

    /// Free nodes first, then VMs that boot or are wanted anyway, then new ones.
    fn fill<'g>(
        &self,
        mut part: Part,
        offers: impl Iterator<Item = Offer<'g>> + Clone,
        taken: &HashSet<(usize, usize)>,
    ) -> Option<Vec<Pick>> {
        let real = offers.clone().filter(|(_, it, _)| !it.nodes.is_empty()).map(|(index, it, end)| (index, it, 0..end));
        let future = offers.filter(|(_, it, _)| it.nodes.is_empty());
        let coming = future.clone().map(|(index, it, end)| (index, it, 0..it.opened.min(end)));
        let new = future.map(|(index, it, end)| (index, it, it.opened..end));
        let request = part.fit.request;
        let is_barred = |(_, node): &(Source, &Node)| {
            request.excluded_nodes.iter().chain(&request.required_nodes).any(|name| name == node.name.as_str())
        };
        let mut picks: Vec<Pick> = Vec::new();
        for (index, group, mut places) in real.chain(coming).chain(new) {
            if places.start >= group.opened && !places.is_empty() && !part.is_placed() {
                let others = picks.iter().map(|pick| (pick.group, pick.place)).chain(taken.iter().copied());
                places.end = places.end.min(group.opened + self.room_beside(index, others));
            }
            while !part.is_placed() && !places.is_empty() {
                let found = part.least(group.shape).and_then(|least| group.capacity.find(places.start, least));
                let Some(place) = found.filter(|place| places.contains(place)) else { break };
                places.start = place + 1;
                if !taken.contains(&(index, place)) && !group.nodes.get(place).is_some_and(is_barred) {
                    let (left, charge) = part.take(group.shape, group.capacity.get(place));
                    picks.push(group.pick(index, place, left, charge));
                }
            }
        }
        part.is_placed().then_some(picks)
    }

    /// The room that a group's pool has left, once the places in its other groups have been taken.
    fn room_beside(&self, group: usize, places: impl Iterator<Item = (usize, usize)>) -> usize {
        let pool = self.groups[group].pool;
        let takes_room = |(other, place): &(usize, usize)| {
            *other != group && self.groups[*other].pool == pool && *place >= self.groups[*other].opened
        };
        self.room[pool].saturating_sub(places.filter(takes_room).count())
    }
}

/// A group by its index, and how many of its places may be used.
type Offer<'a> = (usize, &'a NodeGroup<'a>, usize);
