//! Adds up what a replay costs, and how long its jobs wait.

use std::collections::BTreeMap;
use std::time::Duration;

use oneburst_model::Time;
use serde::Serialize;

use crate::trace::Skipped;

/// A timeline has from half as many intervals to this many.
const MOST_INTERVALS: usize = 400;
/// The one cause for leaving a job out other than its size.
pub(super) const NEVER_STARTED: &str = "the pools are large enough for it, but it was never given the VMs";

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Figures {
    /// How many jobs ran.
    pub jobs: usize,
    /// The jobs that did not, by cause.
    pub left_out: Vec<Skipped>,
    /// The lines of those of them that need more than the pools have at their `max`.
    pub too_large: Vec<u32>,
    pub wait_seconds: Waits,
    /// From the request for each VM to its end, without the time for which it was parked.
    pub vm_hours: f64,
    /// Those hours at each pool's `price`, and the parked ones at its `parked_price`.
    pub cost: f64,
    /// The share of the hours in which the VM had no job.
    pub idle_share: f64,
    /// The VM-hours that the jobs would take if every VM were full whenever it ran.
    #[serde(skip)]
    pub least_vm_hours: f64,
    /// What they would cost.
    #[serde(skip)]
    pub least_cost: f64,
    pub boots: u64,
    pub wakes: u64,
    #[serde(skip)]
    pub timeline: Timeline,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Waits {
    pub mean: f64,
    pub median: f64,
    pub p95: f64,
    /// The wait at each percentile from 0 to 100.
    #[serde(skip)]
    pub percentiles: Vec<f64>,
}

/// The mean number of VMs, and of those with a job, in each of a run of equal intervals.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timeline {
    pub interval: Duration,
    pub vms: Vec<f64>,
    pub busy: Vec<f64>,
}

/// The VMs that run at one moment, and what an hour costs then.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Fleet {
    pub vms: u32,
    pub price: f64,
}

pub(super) struct Tally {
    began: Time,
    counted_until: Time,
    fleet: Fleet,
    busy: u32,
    interval_ms: u64,
    /// The milliseconds of VMs and of busy VMs in each interval.
    intervals: Vec<[f64; 2]>,
    waits: Vec<f64>,
    used_vm_seconds: f64,
    cost: f64,
    least_cost: f64,
    left_out: BTreeMap<&'static str, Vec<u32>>,
    pub boots: u64,
    pub wakes: u64,
}

impl Tally {
    pub fn new(began: Time) -> Self {
        Self {
            began,
            counted_until: began,
            fleet: Fleet::default(),
            busy: 0,
            interval_ms: 1000,
            intervals: Vec::new(),
            waits: Vec::new(),
            used_vm_seconds: 0.0,
            cost: 0.0,
            least_cost: 0.0,
            left_out: BTreeMap::new(),
            boots: 0,
            wakes: 0,
        }
    }

    /// How many jobs have started, or been given up on.
    pub fn started(&self) -> usize {
        self.waits.len() + self.left_out.values().map(Vec::len).sum::<usize>()
    }

    /// Notes how many VMs there are from now on, and how many of them have a job.
    pub fn count_vms(&mut self, now: Time, fleet: Fleet, busy: u32) {
        if (fleet, busy) != (self.fleet, self.busy) {
            self.count_until(now);
            self.fleet = fleet;
            self.busy = busy;
        }
    }

    pub fn count_start(&mut self, wait: Duration) {
        self.waits.push(wait.as_secs_f64());
    }

    /// Notes what a job uses of a VM that costs `price` an hour.
    pub fn count_work(&mut self, vm_seconds: f64, price: f64) {
        self.used_vm_seconds += vm_seconds;
        self.least_cost += price * vm_seconds / 3600.0;
    }

    pub fn leave_out(&mut self, line: u32, cause: &'static str) {
        self.left_out.entry(cause).or_default().push(line);
    }

    fn count_until(&mut self, now: Time) {
        let (mut from, to) = (self.counted_until.0 - self.began.0, now.0 - self.began.0);
        self.counted_until = now;
        self.cost += self.fleet.price * (to - from) as f64 / 3.6e6;
        while to > self.interval_ms * MOST_INTERVALS as u64 {
            let merge = |pair: &[[f64; 2]]| [0, 1].map(|kind| pair.iter().map(|interval| interval[kind]).sum());
            self.intervals = self.intervals.chunks(2).map(merge).collect();
            self.interval_ms *= 2;
        }
        while from < to {
            let index = from / self.interval_ms;
            let next = to.min((index + 1) * self.interval_ms);
            self.intervals.resize(index as usize + 1, [0.0; 2]);
            for (sum, count) in self.intervals[index as usize].iter_mut().zip([self.fleet.vms, self.busy]) {
                *sum += f64::from(count) * (next - from) as f64;
            }
            from = next;
        }
    }

    pub fn finish(mut self) -> Figures {
        self.waits.sort_by(f64::total_cmp);
        let left_out = Skipped::list(self.left_out);
        let too_large = left_out.iter().filter(|jobs| jobs.cause != NEVER_STARTED).flat_map(|jobs| &jobs.lines);
        let mut too_large: Vec<_> = too_large.copied().collect();
        too_large.sort();
        let jobs = self.waits.len();
        let percentile =
            |percent: usize| self.waits.get((jobs * percent).div_ceil(100).max(1) - 1).copied().unwrap_or(0.0);
        let hours = |kind: usize| self.intervals.iter().fold(0.0, |sum, interval| sum + interval[kind]) / 3.6e6;
        let means =
            |kind: usize| self.intervals.iter().map(|interval| interval[kind] / self.interval_ms as f64).collect();
        Figures {
            jobs,
            wait_seconds: Waits {
                mean: self.waits.iter().fold(0.0, |sum, wait| sum + wait) / jobs.max(1) as f64,
                median: percentile(50),
                p95: percentile(95),
                percentiles: (0..=100).map(percentile).collect(),
            },
            vm_hours: hours(0),
            idle_share: if hours(0) > 0.0 { 1.0 - hours(1) / hours(0) } else { 0.0 },
            least_vm_hours: self.used_vm_seconds / 3600.0,
            boots: self.boots,
            wakes: self.wakes,
            timeline: Timeline { interval: Duration::from_millis(self.interval_ms), vms: means(0), busy: means(1) },
            cost: self.cost,
            least_cost: self.least_cost,
            left_out,
            too_large,
        }
    }
}
