//! Adds up what a replay costs, and how long its jobs wait.

use std::time::Duration;

use oneburst_model::Time;
use serde::Serialize;

/// A timeline has from half as many intervals to this many.
const MOST_INTERVALS: usize = 400;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Figures {
    /// How many jobs ran.
    pub jobs: usize,
    /// The lines of the jobs that did not, since they need more than the pools have at their `max`.
    pub too_large: Vec<u32>,
    pub wait_seconds: Waits,
    /// From the request for each VM to its end, without the time for which it was parked.
    pub vm_hours: f64,
    /// The share of those in which the VM had no job.
    pub idle_share: f64,
    /// The VM-hours that the jobs would take if every VM were full whenever it ran.
    #[serde(skip)]
    pub least_vm_hours: f64,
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

pub(super) struct Tally {
    began: Time,
    counted_until: Time,
    vms: u32,
    busy: u32,
    interval_ms: u64,
    /// The milliseconds of VMs and of busy VMs in each interval.
    intervals: Vec<[f64; 2]>,
    waits: Vec<f64>,
    used_vm_seconds: f64,
    pub too_large: Vec<u32>,
    pub boots: u64,
    pub wakes: u64,
}

impl Tally {
    pub fn new(began: Time) -> Self {
        Self {
            began,
            counted_until: began,
            vms: 0,
            busy: 0,
            interval_ms: 1000,
            intervals: Vec::new(),
            waits: Vec::new(),
            used_vm_seconds: 0.0,
            too_large: Vec::new(),
            boots: 0,
            wakes: 0,
        }
    }

    /// How many jobs have started, or been given up on.
    pub fn started(&self) -> usize {
        self.waits.len() + self.too_large.len()
    }

    /// Notes how many VMs there are from now on, and how many of them have a job.
    pub fn count_vms(&mut self, now: Time, vms: u32, busy: u32) {
        if (vms, busy) != (self.vms, self.busy) {
            self.count_until(now);
            self.vms = vms;
            self.busy = busy;
        }
    }

    pub fn count_start(&mut self, wait: Duration, vm_seconds: f64) {
        self.waits.push(wait.as_secs_f64());
        self.used_vm_seconds += vm_seconds;
    }

    fn count_until(&mut self, now: Time) {
        let (mut from, to) = (self.counted_until.0 - self.began.0, now.0 - self.began.0);
        self.counted_until = now;
        while to > self.interval_ms * MOST_INTERVALS as u64 {
            let merge = |pair: &[[f64; 2]]| [0, 1].map(|kind| pair.iter().map(|interval| interval[kind]).sum());
            self.intervals = self.intervals.chunks(2).map(merge).collect();
            self.interval_ms *= 2;
        }
        while from < to {
            let index = from / self.interval_ms;
            let next = to.min((index + 1) * self.interval_ms);
            self.intervals.resize(index as usize + 1, [0.0; 2]);
            for (sum, count) in self.intervals[index as usize].iter_mut().zip([self.vms, self.busy]) {
                *sum += f64::from(count) * (next - from) as f64;
            }
            from = next;
        }
    }

    pub fn finish(mut self) -> Figures {
        self.waits.sort_by(f64::total_cmp);
        self.too_large.sort();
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
            too_large: self.too_large,
        }
    }
}
