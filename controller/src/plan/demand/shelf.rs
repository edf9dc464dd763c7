//! Finds the first of many nodes that has room, without looking at each.

use oneburst_slurm::Resources;

/// What is left of a node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Room {
    pub free: Resources,
    /// No job has any part of it.
    pub whole: bool,
    /// When a reservation takes it.
    pub until: u64,
}

impl Room {
    pub fn covers(self, need: Self) -> bool {
        self.free.covers(need.free) && (self.whole || !need.whole) && self.until >= need.until
    }

    fn best_of(self, other: Self) -> Self {
        let free = Resources {
            cpus: self.free.cpus.max(other.free.cpus),
            memory_mib: self.free.memory_mib.max(other.free.memory_mib),
            gpus: self.free.gpus.max(other.free.gpus),
        };
        Self { free, whole: self.whole || other.whole, until: self.until.max(other.until) }
    }
}

/// A binary tree in an array. Its leaves are the nodes, and each branch holds the best of every measure below it.
pub(super) struct Shelf {
    tree: Vec<Room>,
    len: usize,
}

impl Shelf {
    pub fn new(rooms: impl ExactSizeIterator<Item = Room>) -> Self {
        let len = rooms.len();
        let leaves = len.next_power_of_two();
        let mut tree = vec![Room::default(); 2 * leaves];
        tree[leaves..].iter_mut().zip(rooms).for_each(|(leaf, room)| *leaf = room);
        for branch in (1..leaves).rev() {
            tree[branch] = tree[2 * branch].best_of(tree[2 * branch + 1]);
        }
        Self { tree, len }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, index: usize) -> Room {
        self.tree[self.tree.len() / 2 + index]
    }

    pub fn set(&mut self, index: usize, room: Room) {
        let mut at = self.tree.len() / 2 + index;
        self.tree[at] = room;
        while at > 1 {
            at /= 2;
            self.tree[at] = self.tree[2 * at].best_of(self.tree[2 * at + 1]);
        }
    }

    /// The first index from `from` on whose room covers `need`.
    pub fn find(&self, from: usize, need: Room) -> Option<usize> {
        let leaves = self.tree.len() / 2;
        if from >= self.len || !self.tree[1].covers(need) {
            return None;
        }
        let mut at = leaves + from;
        loop {
            if !self.tree[at].covers(need) {
                // On to the largest subtree that begins where this one ends.
                at = (at + 1) >> at.trailing_ones();
                if at == 1 {
                    return None;
                }
            } else if at < leaves {
                at *= 2;
            } else {
                return Some(at - leaves).filter(|index| *index < self.len);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn room() -> impl Strategy<Value = Room> {
        (0..5_u32, 0..5_u64, 0..2_u32, any::<bool>(), 0..3_u64).prop_map(|(cpus, memory_mib, gpus, whole, until)| {
            Room { free: Resources { cpus, memory_mib, gpus }, whole, until }
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn it_finds_what_a_look_at_each_would(
            mut rooms in prop::collection::vec(room(), 1..40), changed in room(), need in room(), from in 0..42_usize,
        ) {
            let mut shelf = Shelf::new(rooms.iter().copied());
            let middle = rooms.len() / 2;
            rooms[middle] = changed;
            shelf.set(middle, changed);
            prop_assert_eq!(shelf.find(from, need), (from..rooms.len()).find(|index| rooms[*index].covers(need)));
        }
    }
}
