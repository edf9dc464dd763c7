//! The difference between two maps.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Changes<K, V> {
    pub removed: Vec<K>,
    /// The entries that are new, or have another value.
    pub added: Vec<(K, V)>,
}

impl<K, V> Default for Changes<K, V> {
    fn default() -> Self {
        Self { removed: Vec::new(), added: Vec::new() }
    }
}

impl<K: Clone + Ord, V: Clone + PartialEq> Changes<K, V> {
    pub fn between(old: &BTreeMap<K, V>, new: &BTreeMap<K, V>) -> Self {
        let removed = old.keys().filter(|key| !new.contains_key(key));
        let added = new.iter().filter(|(key, value)| old.get(key) != Some(value));
        Self {
            removed: removed.cloned().collect(),
            added: added.map(|(key, value)| (key.clone(), value.clone())).collect(),
        }
    }

    pub fn apply_to(self, map: &mut BTreeMap<K, V>) {
        for key in &self.removed {
            map.remove(key);
        }
        map.extend(self.added);
    }

    pub fn is_empty(&self) -> bool {
        self.removed.is_empty() && self.added.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::btree_map;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn changes_that_have_travelled_turn_any_map_into_any_other(
            mut old in btree_map(0..8u8, 0..3u8, 0..8),
            new in btree_map(0..8u8, 0..3u8, 0..8),
        ) {
            let json = serde_json::to_string(&Changes::between(&old, &new)).unwrap();
            let changes: Changes<u8, u8> = serde_json::from_str(&json).unwrap();
            prop_assert_eq!(changes.is_empty(), old == new);
            changes.apply_to(&mut old);
            prop_assert_eq!(old, new);
        }
    }
}
