//! VM time by quarter hour, and by what it went to.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use oneburst_model::{PoolName, Time};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Every time zone's midnight falls on a quarter hour.
pub const QUARTER_MS: u64 = 15 * 60 * 1000;

pub fn start_of_quarter(time: Time) -> Time {
    Time(time.0 - time.0 % QUARTER_MS)
}

/// What a VM's time went to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Use {
    Job { uid: u32, account: String },
    Idle,
    Boot,
    Parked,
}

impl Use {
    pub fn uid(&self) -> Option<u32> {
        if let Self::Job { uid, .. } = self { Some(*uid) } else { None }
    }
}

/// What an hour costs.
#[derive(Clone, Copy, Debug)]
pub struct Price(pub f64);

impl Ord for Price {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.total_cmp(&other.0)
    }
}

impl PartialOrd for Price {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Price {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Price {}

/// One line of a bill. It has the price of its time, so that no later setting can change what it cost.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Item {
    pub pool: PoolName,
    pub used_for: Use,
    pub price: Price,
}

impl Item {
    pub fn cost_of(&self, seconds: f64) -> f64 {
        seconds / 3600.0 * self.price.0
    }
}

/// Each item's seconds, by the start of the quarter hour. No item is without any.
#[derive(Clone, Debug, Default)]
pub struct Rows(BTreeMap<Item, BTreeMap<Time, f64>>);

impl Rows {
    pub fn add(&mut self, item: Item, quarter: Time, seconds: f64) {
        *self.0.entry(item).or_default().entry(quarter).or_default() += seconds;
    }

    /// How many pairs of an item and a quarter hour there are.
    pub fn count(&self) -> usize {
        self.0.values().map(BTreeMap::len).sum()
    }

    pub fn earliest(&self) -> Option<Time> {
        self.0.values().filter_map(|quarters| quarters.keys().next().copied()).min()
    }

    pub fn latest(&self) -> Option<Time> {
        self.items().map(|(_, latest)| latest).max()
    }

    /// Each item, with its latest quarter hour.
    pub fn items(&self) -> impl Iterator<Item = (&Item, Time)> {
        self.0.iter().filter_map(|(item, quarters)| Some((item, *quarters.keys().next_back()?)))
    }

    /// Each item, with its seconds in each quarter hour from `since` on.
    pub fn since(&self, since: Time) -> impl Iterator<Item = (&Item, impl Iterator<Item = (&Time, &f64)>)> {
        self.0.iter().map(move |(item, quarters)| (item, quarters.range(since..)))
    }

    pub fn cost_since(&self, since: Time) -> f64 {
        let costs = self.since(since).map(|(item, quarters)| item.cost_of(quarters.map(|(_, seconds)| seconds).sum()));
        // An empty `sum` is minus zero.
        costs.fold(0.0, |sum, cost| sum + cost)
    }

    /// Takes out the rows of the quarter hours before `time`.
    pub fn take_before(&mut self, time: Time) -> Self {
        let mut earlier = BTreeMap::new();
        self.0.retain(|item, quarters| {
            let later = quarters.split_off(&time);
            let taken = std::mem::replace(quarters, later);
            if !taken.is_empty() {
                earlier.insert(item.clone(), taken);
            }
            !quarters.is_empty()
        });
        Self(earlier)
    }
}

/// How one item's rows are stored. The item is named once, which makes a further quarter hour take about ten bytes.
#[derive(Serialize, Deserialize)]
struct Series {
    /// The first quarter hour.
    at: Time,
    pool: PoolName,
    #[serde(rename = "use")]
    used_for: Use,
    /// Version 1 has the `cost` of the seconds instead, and a series for each quarter hour.
    price: Option<f64>,
    #[serde(default, skip_serializing)]
    cost: f64,
    seconds: f64,
    /// The further quarter hours, counted from the first, each with its seconds.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    later: Vec<(u64, f64)>,
}

impl Series {
    fn of(item: &Item, quarters: &BTreeMap<Time, f64>) -> Option<Self> {
        let to_milliseconds = |seconds: &f64| (seconds * 1000.0).round() / 1000.0;
        let (at, seconds) = quarters.first_key_value()?;
        let later =
            quarters.iter().skip(1).map(|(time, seconds)| ((time.0 - at.0) / QUARTER_MS, to_milliseconds(seconds)));
        Some(Self {
            at: *at,
            pool: item.pool.clone(),
            used_for: item.used_for.clone(),
            price: Some(item.price.0),
            cost: 0.0,
            seconds: to_milliseconds(seconds),
            later: later.collect(),
        })
    }
}

impl Serialize for Rows {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_seq(self.0.iter().filter_map(|(item, quarters)| Series::of(item, quarters)))
    }
}

impl<'de> Deserialize<'de> for Rows {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let mut rows = Self::default();
        for Series { at, pool, used_for, price, cost, seconds, later } in Vec::<Series>::deserialize(input)? {
            let price = Price(price.unwrap_or(if seconds > 0.0 { cost * 3600.0 / seconds } else { 0.0 }));
            let quarters = rows.0.entry(Item { pool, used_for, price }).or_default();
            for (number, seconds) in [(0, seconds)].into_iter().chain(later) {
                *quarters.entry(Time(at.0.saturating_add(number.saturating_mul(QUARTER_MS)))).or_default() += seconds;
            }
        }
        Ok(rows)
    }
}
