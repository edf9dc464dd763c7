//! The VM time and the cost that `oneburst usage` gives, beside the emulator's own record of them.

use std::ops::Range;
use std::time::UNIX_EPOCH;

use serde_json::Value;

use crate::Lab;

#[derive(Clone, Copy, Debug)]
pub struct VmSeconds {
    pub by_oneburst: f64,
    pub by_the_cloud: f64,
}

impl VmSeconds {
    /// By what share of the cloud's figure oneburst's is above it.
    pub fn excess(&self) -> f64 {
        self.by_oneburst / self.by_the_cloud - 1.0
    }
}

/// A pool's prices from some time on. A pool that has none costs 1, and nothing while parked.
pub(crate) struct Prices {
    pub pool: String,
    pub since_ms: u64,
    pub running: f64,
    pub parked: f64,
}

/// A time in which a VM was parked, in Unix milliseconds.
pub(crate) struct ParkedSpell {
    pub vm: u32,
    pub time: Range<u64>,
}

impl Lab {
    #[track_caller]
    pub fn usage(&self, options: &str) -> Value {
        serde_json::from_str(&self.root(&format!("oneburst usage --since 1d --json {options}"))).unwrap()
    }

    /// The running time of all workers up to where the usage record ends, and their cost in seconds of a VM whose price
    /// is 1. Login nodes are in no figure. `prices` are in the order of time.
    #[track_caller]
    pub(crate) fn time_and_cost(&self, parked: &[ParkedSpell], prices: &[Prices]) -> [VmSeconds; 2] {
        let usage = self.usage("");
        let until_ms = end_of_usage_ms(&usage);
        let (mut seconds, mut cost) = (0.0, 0.0);
        for vm in self.workers_ever().into_iter().filter(|vm| vm.role != "login") {
            let life = vm.created_ms..vm.ended_ms.unwrap_or(until_ms).min(until_ms);
            let spells: Vec<_> = parked.iter().filter(|spell| spell.vm == vm.id).map(|spell| &spell.time).collect();
            let prices: Vec<_> = prices.iter().filter(|prices| prices.pool == vm.role).collect();
            let mut changes = vec![life.start, life.end];
            changes.extend(spells.iter().flat_map(|spell| [spell.start, spell.end]));
            changes.extend(prices.iter().map(|prices| prices.since_ms));
            changes.retain(|at| (life.start..=life.end).contains(at));
            changes.sort_unstable();
            for (start, end) in changes.iter().zip(changes.iter().skip(1)) {
                let length = (end - start) as f64 / 1000.0;
                let in_force = prices.iter().rfind(|prices| prices.since_ms <= *start).or(prices.first());
                if spells.iter().any(|spell| spell.contains(start)) {
                    cost += length * in_force.map_or(0.0, |prices| prices.parked);
                } else {
                    seconds += length;
                    cost += length * in_force.map_or(1.0, |prices| prices.running);
                }
            }
        }
        let total = |key: &str| usage["total"][key].as_f64().unwrap() * 3600.0;
        [
            VmSeconds { by_oneburst: total("vm_hours"), by_the_cloud: seconds },
            VmSeconds { by_oneburst: total("cost"), by_the_cloud: cost },
        ]
    }

    /// A pool's row of the usage, or null, and the time up to which it is counted, in Unix milliseconds.
    #[track_caller]
    pub fn usage_of_pool(&self, pool: &str) -> (Value, u64) {
        let usage = self.usage("");
        let row = usage["rows"].as_array().unwrap().iter().find(|row| row["name"] == pool);
        (row.cloned().unwrap_or_default(), end_of_usage_ms(&usage))
    }
}

/// `usage` rounds it down to the second.
fn end_of_usage_ms(usage: &Value) -> u64 {
    let until = humantime::parse_rfc3339(usage["until"].as_str().unwrap()).unwrap();
    until.duration_since(UNIX_EPOCH).unwrap().as_millis() as u64 + 500
}
