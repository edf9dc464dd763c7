//! The last day of each pool, minute by minute. It is safe to lose.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::time::Duration;

use oneburst_appliance::files::PRIVATE;
use oneburst_appliance::store::Store;
use oneburst_model::{PoolName, Time};
use oneburst_planner::Summary;
use serde::{Deserialize, Serialize};

const FILE: &str = "history.json";
const VERSION: u32 = 1;
pub const MINUTE_MS: u64 = 60_000;
const DAY_MS: u64 = 24 * 60 * MINUTE_MS;
/// After a longer silence nothing is known of the time between.
const LONGEST_GAP: Duration = Duration::from_secs(60);

/// A number of VMs, or with time counted in, VM-milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub demand: u64,
    pub vms: u64,
    pub busy: u64,
}

impl Usage {
    pub fn add(&mut self, level: Self, millis: u64) {
        self.demand += level.demand * millis;
        self.vms += level.vms * millis;
        self.busy += level.busy * millis;
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Minute {
    pub start_ms: u64,
    pub watched_ms: u64,
    pub pools: BTreeMap<PoolName, Usage>,
}

#[derive(Default)]
pub struct History {
    pub minutes: VecDeque<Minute>,
    /// Each pool's usage since the agent started.
    pub totals: BTreeMap<PoolName, Usage>,
    last: Option<(Time, BTreeMap<PoolName, Usage>)>,
}

#[derive(Serialize, Deserialize)]
struct HistoryFile {
    minutes: VecDeque<Minute>,
}

fn store(dir: &Path) -> Store<HistoryFile> {
    Store::new(dir.join(FILE), VERSION, PRIVATE)
}

impl History {
    pub fn load(dir: &Path) -> oneburst_appliance::Result<Self> {
        let minutes = store(dir).load_or_set_aside()?.map(|file| file.minutes).unwrap_or_default();
        Ok(Self { minutes, ..Self::default() })
    }

    pub fn save(&self, dir: &Path) -> oneburst_appliance::Result<()> {
        store(dir).save(&HistoryFile { minutes: self.minutes.clone() })
    }

    /// Counts the time since the last summary at that one's levels. Says whether a new minute has begun.
    pub fn note(&mut self, now: Time, summary: &Summary) -> bool {
        // A VM that no host has room for is demand that is not met.
        let levels = summary.pools.iter().map(|pool| {
            (
                pool.name.clone(),
                Usage {
                    demand: pool.demand.into(),
                    vms: pool.vms.saturating_sub(pool.unplaced).into(),
                    busy: pool.busy.into(),
                },
            )
        });
        let earlier = self.last.replace((now, levels.collect()));
        let Some((Time(mut from), levels)) = earlier.filter(|(at, _)| now.since(*at) <= LONGEST_GAP) else {
            return false;
        };
        let mut has_begun = false;
        while from < now.0 {
            let start_ms = from - from % MINUTE_MS;
            if self.minutes.back().is_none_or(|minute| minute.start_ms != start_ms) {
                // Later ones are there only if the clock was set back.
                self.minutes.retain(|minute| minute.start_ms < start_ms && minute.start_ms + DAY_MS > start_ms);
                self.minutes.push_back(Minute { start_ms, ..Minute::default() });
                has_begun = true;
            }
            let minute = self.minutes.back_mut().expect("just made");
            let millis = now.0.min(start_ms + MINUTE_MS) - from;
            minute.watched_ms += millis;
            for (pool, level) in &levels {
                minute.pools.entry(pool.clone()).or_default().add(*level, millis);
                self.totals.entry(pool.clone()).or_default().add(*level, millis);
            }
            from += millis;
        }
        has_begun
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(vms: u32, busy: u32) -> Summary {
        let pool = serde_json::json!({"name": "w", "min": 0, "vms": vms, "busy": busy, "demand": busy, "idle": 0,
            "booting": 0, "leaving": 0, "unavailable": 0, "wanted": 0, "paused": false, "refreshing": false,
            "backing_off": false});
        Summary { pools: vec![serde_json::from_value(pool).unwrap()], ..Summary::default() }
    }

    const VERSION_1: &str = r#"{"version":1,"minutes":[{"start_ms":0,"watched_ms":10000,"pools":{"w":{"demand":30000,"vms":40000,"busy":30000}}},{"start_ms":60000,"watched_ms":30000,"pools":{"w":{"demand":30000,"vms":80000,"busy":30000}}}]}"#;

    #[test]
    fn time_is_split_between_minutes_a_silence_counts_for_nothing_and_version_1_opens_whole() {
        let dir = tempfile::tempdir().unwrap();
        let mut history = History::default();
        for (second, vms, busy) in [(50, 4, 3), (70, 2, 0), (90, 9, 9), (500, 9, 9)] {
            history.note(Time::from_secs(second), &summary(vms, busy));
        }
        history.save(dir.path()).unwrap();
        assert_eq!(std::fs::read_to_string(dir.path().join(FILE)).unwrap(), VERSION_1);
        assert_eq!(History::load(dir.path()).unwrap().minutes, history.minutes);
    }

    #[test]
    fn only_a_day_is_kept_even_if_the_clock_is_set_back() {
        let mut history = History::default();
        for second in (0..200_000).chain(190_000..191_000).step_by(50) {
            history.note(Time::from_secs(second), &summary(1, 1));
            assert!(history.minutes.len() <= 24 * 60);
        }
        assert!(history.minutes.iter().is_sorted_by_key(|minute| minute.start_ms));
    }
}
