//! The nodes that jobs can be packed onto: those that exist, those that boot, and those that could be asked for.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

use oneburst_appliance::record::node_features;
use oneburst_onegate::VmId;
use oneburst_slurm::{Node, Shape};

use super::share::Part;
use super::shelf::{Room, Shelf};
use crate::plan::bookings::Slot;
use crate::plan::view::{Phase, PoolView, View, Worker};

/// Nodes that differ only in how full they are.
struct Stock<'a> {
    pool: usize,
    shape: &'a Shape,
    features: Cow<'a, [String]>,
    shelf: Shelf,
    /// Which node each place on the shelf is. Empty for VMs that have none yet.
    nodes: Vec<(VmId, &'a Node)>,
    /// Places up to here are VMs that boot.
    booting: usize,
    /// Places up to here are VMs that boot or that an earlier job wants.
    opened: usize,
}

impl Stock<'_> {
    /// Bookings that are due take the first VMs to come. Later ones leave the last only to jobs that end in time.
    fn set_aside(&mut self, slots: &[Slot]) {
        let mut places = 0..self.shelf.len();
        for slot in slots {
            let Some(place) = (if slot.due { places.next() } else { places.next_back() }) else { return };
            self.shelf.set(place, Room { until: if slot.due { 0 } else { slot.start() }, ..self.shelf.get(place) });
            self.opened = self.opened.max(places.start);
        }
    }
}

/// In order of weight, which is the order in which Slurm fills nodes.
pub(super) struct Stocks<'a>(Vec<Stock<'a>>);

/// A job's share of one node.
#[derive(Clone, Copy)]
pub(super) struct Pick {
    stock: usize,
    pub place: usize,
    left: Room,
    pub pool: usize,
    pub source: Source,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Node(VmId),
    Booting,
    New,
}

impl<'a> Stocks<'a> {
    /// What there is now, and the `room` that each pool has for more.
    pub fn present(view: &'a View, room: impl Fn(&PoolView) -> u32) -> Self {
        let left = |worker: &Worker, node: &Node| {
            let free = node.shape.resources().less(node.allocated);
            // A suspended job gives up its CPUs only to a job that preempts it.
            let suspended = worker.jobs > 0 && node.allocated.cpus == 0 && !node.state.completing;
            let until = worker.reservations.iter().map(|it| it.start).min().unwrap_or(u64::MAX);
            if suspended { Room::default() } else { Room { free, whole: node.allocated.cpus == 0, until } }
        };
        let mut stocks = Self::new(view, left, room);
        for stock in stocks.0.iter_mut().filter(|stock| stock.nodes.is_empty()) {
            stock.set_aside(&view.pools[stock.pool].slots);
        }
        stocks
    }

    /// What there would be if every job ended and each pool grew by `room`.
    pub fn emptied(view: &'a View, room: impl Fn(&PoolView) -> u32) -> Self {
        Self::new(view, |_, node| Room { free: node.shape.resources(), whole: true, until: u64::MAX }, room)
    }

    fn new(view: &'a View, left: impl Fn(&Worker, &Node) -> Room, room: impl Fn(&PoolView) -> u32) -> Self {
        let mut stocks = Vec::new();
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
                let shelf = Shelf::new(nodes.iter().map(|(worker, node)| left(worker, node)));
                let (nodes, opened) = (nodes.iter().map(|(worker, node)| (worker.id, *node)).collect(), shelf.len());
                stocks.push(Stock { pool: index, shape, features: features.into(), shelf, nodes, booting: 0, opened });
            }
            if let Some(shape) = pool.learned.map(|learned| &learned.shape) {
                let booting = pool.workers.iter().filter(|it| it.phase == Phase::Coming && !it.is_reserved()).count();
                let empty = Room { free: shape.resources(), whole: true, until: u64::MAX };
                let shelf = Shelf::new(std::iter::repeat_n(empty, booting + room(pool) as usize));
                let features = node_features(pool.name, &pool.settings.features).into();
                stocks.push(Stock { pool: index, shape, features, shelf, nodes: Vec::new(), booting, opened: booting });
            }
        }
        stocks.sort_by_key(|stock| stock.shape.weight());
        Self(stocks)
    }

    /// Distinct nodes for all the parts, each from the pools that go with it.
    pub fn find<'p>(&self, parts: &[(Part<'p>, &'p [usize])]) -> Option<Vec<Pick>> {
        let suitable = |(part, pools): &(Part<'p>, &'p [usize])| {
            let (part, pools) = (*part, *pools);
            self.0
                .iter()
                .enumerate()
                .filter(move |(_, stock)| pools.contains(&stock.pool) && part.suits(stock.shape, &stock.features))
        };
        // The choosiest part goes first, or another could take the only node that suits it.
        let mut parts: Vec<_> = parts.iter().collect();
        parts.sort_by_cached_key(|part| suitable(part).map(|(_, stock)| stock.pool).collect::<HashSet<_>>().len());
        let (mut picks, mut taken) = (Vec::new(), HashSet::new());
        for choice @ (part, _) in parts {
            taken.extend(picks[taken.len()..].iter().map(|pick: &Pick| (pick.stock, pick.place)));
            // With a limit on its nodes, a job may fit only if the large ones take more than their even share.
            let heavy_first = || fill(*part, suitable(choice).rev(), &taken);
            let is_limited = part.request.max_nodes > Some(1);
            picks.append(&mut fill(*part, suitable(choice), &taken).or_else(|| is_limited.then(heavy_first)?)?);
        }
        Some(picks)
    }

    pub fn commit(&mut self, picks: &[Pick]) {
        for pick in picks {
            let stock = &mut self.0[pick.stock];
            stock.shelf.set(pick.place, pick.left);
            stock.opened = stock.opened.max(pick.place + 1);
        }
    }

    /// How many VMs the jobs packed so far want from a pool.
    pub fn new_vms(&self, pool: usize) -> u32 {
        let unborn = self.0.iter().filter(|stock| stock.pool == pool && stock.nodes.is_empty());
        unborn.map(|stock| (stock.opened - stock.booting) as u32).sum()
    }
}

/// Free nodes first, then VMs that boot or are wanted anyway, then new ones.
fn fill<'a>(
    mut part: Part,
    stocks: impl Iterator<Item = (usize, &'a Stock<'a>)> + Clone,
    taken: &HashSet<(usize, usize)>,
) -> Option<Vec<Pick>> {
    let real = stocks.clone().filter(|(_, stock)| !stock.nodes.is_empty()).map(|it| (it, 0..it.1.shelf.len()));
    let unborn = stocks.filter(|(_, stock)| stock.nodes.is_empty());
    let coming = unborn.clone().map(|it| (it, 0..it.1.opened));
    let new = unborn.map(|it| (it, it.1.opened..it.1.shelf.len()));
    let request = part.request;
    let mut picks = Vec::new();
    for ((index, stock), mut places) in real.chain(coming).chain(new) {
        while !part.is_placed() && !places.is_empty() {
            let found = part.least(stock.shape).and_then(|least| stock.shelf.find(places.start, least));
            let Some(place) = found.filter(|place| places.contains(place)) else { break };
            places.start = place + 1;
            let source = match stock.nodes.get(place) {
                _ if taken.contains(&(index, place)) => continue,
                Some((vm, node)) => {
                    let mut barred = request.excluded_nodes.iter().chain(&request.required_nodes);
                    if barred.any(|name| name == node.name.as_str()) {
                        continue;
                    }
                    Source::Node(*vm)
                }
                None if place < stock.booting => Source::Booting,
                None => Source::New,
            };
            let left = part.take(stock.shape, stock.shelf.get(place));
            picks.push(Pick { stock: index, place, left, pool: stock.pool, source });
        }
    }
    part.is_placed().then_some(picks)
}
