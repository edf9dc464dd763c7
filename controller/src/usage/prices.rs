//! What each pool's VMs cost at each time. A pool that leaves the configuration keeps its last prices.

use std::collections::BTreeMap;

use oneburst_cluster::{Config, Pool};
use oneburst_model::{PoolName, Time};
use serde::{Deserialize, Serialize};

use super::history::History;
use super::rows::Rows;

/// What an hour of one VM costs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Rates {
    running: f64,
    parked: f64,
}

impl Rates {
    fn of(pool: &Pool) -> Self {
        Self { running: pool.price, parked: pool.parked_price }
    }
}

/// The keys are the pools' names in lower case, since context variables lose the case of a OneFlow role's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Prices(BTreeMap<String, History<Rates>>);

fn key(pool: &PoolName) -> String {
    pool.as_str().to_ascii_lowercase()
}

impl Prices {
    /// A record of version 1 has no prices. Its latest rows tell what they were.
    pub fn or_those_in(mut self, rows: &Rows) -> Self {
        if self.0.is_empty() {
            let mut items = Vec::from_iter(rows.items());
            items.sort_by_key(|(_, latest)| *latest);
            for (item, _) in items {
                let rates = Rates { running: item.price.0, parked: 0.0 };
                self.0.entry(key(&item.pool)).or_default().set(Time(0), rates);
            }
        }
        self
    }

    /// Takes the prices that are in force now. Returns whether any has changed.
    pub fn follow(&mut self, config: &Config, now: Time) -> bool {
        let mut has_changed = false;
        for (name, pool) in &config.pools {
            has_changed |= self.0.entry(key(name)).or_default().set(now, Rates::of(pool));
        }
        has_changed
    }

    pub fn at(&self, pool: &PoolName, is_parked: bool, time: Time) -> f64 {
        let known = self.0.get(&key(pool)).and_then(|history| history.at(time).copied());
        // A OneFlow role can be a pool without ever having been in the configuration.
        let rates = known.unwrap_or_else(|| Rates::of(&Pool::default()));
        if is_parked { rates.parked } else { rates.running }
    }

    pub fn next_change(&self, pool: &PoolName, time: Time) -> Option<Time> {
        self.0.get(&key(pool))?.next_change(time)
    }
}
