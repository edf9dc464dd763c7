//! Finds the first of many nodes that has room, without looking at each.

use std::ops::Range;

use oneburst_slurm::Resources;

/// What is left of a node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Capacity {
    pub free: Resources,
    /// No job has any part of it.
    pub whole: bool,
    /// When a reservation takes it.
    pub until: u64,
}

impl Capacity {
    pub fn covers(self, need: Self) -> bool {
        self.free.covers(need.free) && (self.whole || !need.whole) && self.until >= need.until
    }
}

/// How many nodes share a leaf.
const LEAF: usize = 16;

/// Nodes under a binary tree in an array. Each branch holds the capacities below it that no other covers.
///
/// The most of each measure would not do: packing leaves nodes with only CPUs beside nodes with only memory, and
/// every search would look at them all.
pub(super) struct CapacityIndex {
    nodes: Vec<Capacity>,
    best: Vec<Vec<Capacity>>,
    /// Spares each change an allocation.
    scratch: Vec<Capacity>,
}

impl CapacityIndex {
    pub fn new(nodes: impl Iterator<Item = Capacity>) -> Self {
        let nodes: Vec<_> = nodes.collect();
        let best = vec![Vec::new(); 2 * nodes.len().div_ceil(LEAF).next_power_of_two()];
        let mut index = Self { nodes, best, scratch: Vec::new() };
        for branch in (1..index.best.len()).rev() {
            index.recompute(branch);
        }
        index
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn get(&self, index: usize) -> Capacity {
        self.nodes[index]
    }

    pub fn set(&mut self, index: usize, capacity: Capacity) {
        self.nodes[index] = capacity;
        let mut at = self.leaves() + index / LEAF;
        while at > 0 && self.recompute(at) {
            at /= 2;
        }
    }

    /// The first index from `from` on whose capacity covers `need`.
    pub fn find(&self, from: usize, need: Capacity) -> Option<usize> {
        let has_room = |branch: usize| self.best[branch].iter().any(|capacity| capacity.covers(need));
        let in_leaf = |leaf| self.places(leaf).find(|place| *place >= from && self.nodes[*place].covers(need));
        if from >= self.len() || !has_room(1) {
            return None;
        }
        let mut at = if from == 0 { 1 } else { self.leaves() + from / LEAF };
        loop {
            if has_room(at) {
                if at < self.leaves() {
                    at *= 2;
                    continue;
                } else if let Some(place) = in_leaf(at) {
                    return Some(place);
                }
            }
            // On to the largest subtree that begins where this one ends.
            at = (at + 1) >> at.trailing_ones();
            if at == 1 {
                return None;
            }
        }
    }

    fn leaves(&self) -> usize {
        self.best.len() / 2
    }

    fn places(&self, leaf: usize) -> Range<usize> {
        let first = (leaf - self.leaves()) * LEAF;
        first.min(self.len())..(first + LEAF).min(self.len())
    }

    /// Works a branch out anew from what is below it, and says whether it has changed.
    fn recompute(&mut self, branch: usize) -> bool {
        let mut best = std::mem::take(&mut self.scratch);
        best.clear();
        let below = match self.best.get(2 * branch..2 * branch + 2) {
            Some([left, right]) => [left.as_slice(), right],
            _ => [&self.nodes[self.places(branch)], &[]],
        };
        for capacity in below.into_iter().flatten() {
            if !best.iter().any(|other| other.covers(*capacity)) {
                best.retain(|other| !capacity.covers(*other));
                best.push(*capacity);
            }
        }
        let has_changed = best != self.best[branch];
        self.best[branch].clone_from(&best);
        self.scratch = best;
        has_changed
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn capacity() -> impl Strategy<Value = Capacity> {
        (0..5_u32, 0..5_u64, 0..2_u32, any::<bool>(), 0..3_u64).prop_map(|(cpus, memory_mib, gpus, whole, until)| {
            Capacity { free: Resources { cpus, memory_mib, gpus }, whole, until }
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn it_finds_what_a_look_at_each_would(
            mut nodes in prop::collection::vec(capacity(), 0..150), changed in capacity(), need in capacity(), from in 0..90_usize,
        ) {
            let mut tree = CapacityIndex::new(nodes.iter().copied());
            for place in (0..nodes.len()).filter(|place| place % 7 > 0 && *place < from * 2) {
                nodes[place] = changed;
                tree.set(place, changed);
            }
            prop_assert_eq!(tree.find(from, need), (from..nodes.len()).find(|index| nodes[*index].covers(need)));
        }
    }
}
