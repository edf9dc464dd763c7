//! A VM whose time is still being counted.

use std::collections::BTreeMap;
use std::time::Duration;

use oneburst_model::{Moment, PoolName};
use serde::{Deserialize, Serialize};

use super::rows::Use;
use crate::provider::CloudVm;

/// For this long, a VM's jobs are taken to have gone on while nobody looked.
const JOBS_TRUSTED_FOR: Duration = Duration::from_secs(5 * 60);

/// Each use with its share. The shares add up to one.
pub type Shares = Vec<(Use, f64)>;

/// `T` is the steady clock in memory, and the wall clock on disk.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpenVm<T> {
    pub pool: PoolName,
    /// The rows hold its time up to here.
    pub counted_until: T,
    /// What it was last seen to do.
    pub uses: Shares,
    pub is_leaving: bool,
    /// What Slurm has shown it to do in the seconds after `counted_until`, for which the cloud has yet to list it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub noted_seconds: Vec<(Use, f64)>,
    /// Set while the cloud has not been seen to have it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_requested: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_parked: bool,
    /// By this, its cloud can be asked when it began and ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub in_cloud: Option<CloudVm>,
}

impl<T: Copy> OpenVm<T> {
    pub fn on_other_clock<U>(&self, convert: impl Fn(T) -> U) -> OpenVm<U> {
        let Self { pool, counted_until, uses, is_leaving, noted_seconds, is_requested, is_parked, in_cloud } =
            self.clone();
        let counted_until = convert(counted_until);
        OpenVm { pool, counted_until, uses, is_leaving, noted_seconds, is_requested, is_parked, in_cloud }
    }
}

impl OpenVm<Moment> {
    pub fn requested(pool: PoolName, at: Moment) -> Self {
        Self {
            pool,
            counted_until: at,
            uses: vec![(Use::Boot, 1.0)],
            is_leaving: false,
            noted_seconds: Vec::new(),
            is_requested: true,
            is_parked: false,
            in_cloud: None,
        }
    }

    /// Leaves the time up to `moment` uncharged.
    pub fn skip_to(&mut self, moment: Moment) {
        if moment > self.counted_until {
            self.counted_until = moment;
            self.noted_seconds.clear();
        }
    }

    /// Whether it was last seen with jobs, and so long before `moment` that they may have ended since.
    pub fn has_doubtful_jobs(&self, moment: Moment) -> bool {
        self.unnoted_time(moment) > JOBS_TRUSTED_FOR && self.uses.iter().any(|(used_for, _)| used_for.uid().is_some())
    }

    /// Notes that it does `uses` from `moment` on, and has done the earlier ones until then. After a long time unseen,
    /// only those who still have jobs on it are charged for that time, and the rest of it counts as idle.
    pub fn note_uses(&mut self, uses: Shares, moment: Moment) {
        let is_doubtful = self.has_doubtful_jobs(moment);
        let seconds = self.unnoted_time(moment).as_secs_f64();
        let mut noted = BTreeMap::from_iter(std::mem::take(&mut self.noted_seconds));
        for (used_for, share) in std::mem::replace(&mut self.uses, uses) {
            let may_have_ended = is_doubtful && self.uses.iter().all(|(present, _)| *present != used_for);
            *noted.entry(if may_have_ended { Use::Idle } else { used_for }).or_default() += share * seconds;
        }
        self.noted_seconds = noted.into_iter().filter(|(_, seconds)| *seconds > 0.0).collect();
    }

    /// Moves its mark on to `moment`, and returns what the time up to there went to.
    pub fn count_until(&mut self, moment: Moment) -> Shares {
        self.note_uses(self.uses.clone(), moment);
        let all = self.noted_total();
        let shares = self.noted_seconds.iter().map(|(used_for, seconds)| (used_for.clone(), seconds / all)).collect();
        self.skip_to(moment);
        if self.is_parked { vec![(Use::Parked, 1.0)] } else { shares }
    }

    fn unnoted_time(&self, moment: Moment) -> Duration {
        let noted_ms = (self.noted_total() * 1000.0).round() as u64;
        moment.since(self.counted_until + Duration::from_millis(noted_ms))
    }

    fn noted_total(&self) -> f64 {
        self.noted_seconds.iter().map(|(_, seconds)| seconds).sum()
    }
}

/// A time in which a VM began or ended while nobody looked. It is charged once its cloud has said when.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gap<T> {
    /// The VM as it was before. The gap begins at its `counted_until`.
    pub vm: OpenVm<T>,
    pub until: T,
    /// Up to when it is charged if the cloud no longer knows it.
    pub guessed_end: T,
}

impl<T: Copy> Gap<T> {
    pub fn on_other_clock<U>(&self, convert: impl Fn(T) -> U) -> Gap<U> {
        Gap { vm: self.vm.on_other_clock(&convert), until: convert(self.until), guessed_end: convert(self.guessed_end) }
    }
}
