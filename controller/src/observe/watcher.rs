//! Keeps a picture of the service current, apart from the main loop so that a slow OneGate never holds that up.
//!
//! A settled cluster costs one cheap listing a second and one VM's record every two, whatever its size. Other records
//! are read only for VMs in flux, or while the service's state hints at trouble.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use oneburst_onegate::{ServiceState, VmId, VmState};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::CloudReader;
use crate::snapshot::{Cloud, Detail};
use crate::time::Time;

const LISTING_EVERY: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const SWEEP_EVERY: Duration = Duration::from_secs(2);
/// A failed boot must be seen within 30 s, or the service ends in FAILED_SCALING.
const SLOWEST_WHILE_SCALING: Duration = Duration::from_secs(4);
const SLOWEST_OTHERWISE: Duration = Duration::from_secs(10);
/// For more VMs than this, one extended view is cheaper than a read of each.
const MOST_SINGLE_READS: usize = 8;

/// What OneGate last said.
#[derive(Clone, Default)]
pub struct Sighting {
    pub cloud: Option<Arc<Cloud>>,
    /// Why the latest reading failed.
    pub error: Option<String>,
}

#[derive(Default)]
pub struct CloudWatch {
    sighting: RefCell<Sighting>,
    inspect: RefCell<BTreeSet<VmId>>,
    /// Something has changed, or a reading that was waited for has come.
    news: Cell<bool>,
    awaited: Cell<bool>,
    hurry_listing: Notify,
    hurry_details: Notify,
}

impl CloudWatch {
    pub fn latest(&self) -> Sighting {
        self.news.set(false);
        self.sighting.borrow().clone()
    }

    pub fn has_news(&self) -> bool {
        self.news.get()
    }

    pub fn inspect(&self, vms: &BTreeSet<VmId>) {
        if !vms.is_subset(&self.inspect.replace(vms.clone())) {
            self.hurry_details.notify_one();
        }
    }

    /// Asks for the next reading as soon as is decent.
    pub fn hurry(&self) {
        self.awaited.set(true);
        self.hurry_listing.notify_one();
        self.hurry_details.notify_one();
    }

    /// Never returns.
    pub async fn run(&self, reader: CloudReader) {
        tokio::join!(self.follow_listing(&reader), self.follow_details(&reader), self.sweep(&reader));
    }

    async fn follow_listing(&self, reader: &CloudReader) {
        loop {
            match reader.listing().await {
                Ok(cloud) => self.take_listing(cloud),
                Err(error) => {
                    let was_sound = self.sighting.borrow_mut().error.replace(error.to_string()).is_none();
                    self.news.set(self.news.get() || was_sound);
                }
            }
            sleep(SHORTEST_PAUSE).await;
            timeout(LISTING_EVERY - SHORTEST_PAUSE, self.hurry_listing.notified()).await.ok();
        }
    }

    fn take_listing(&self, mut cloud: Cloud) {
        let Sighting { cloud: earlier, error } = self.sighting.take();
        let changed = earlier.as_ref().is_none_or(|it| (it.state, &it.roles) != (cloud.state, &cloud.roles));
        let listed: HashSet<_> = cloud.roles.values().flat_map(|role| &role.vms).collect();
        let mut details = earlier.map(|it| Arc::unwrap_or_clone(it).details).unwrap_or_default();
        details.retain(|id, _| listed.contains(id));
        cloud.details = details;
        self.sighting.replace(Sighting { cloud: Some(cloud.into()), error: None });
        if changed {
            self.hurry_details.notify_one();
        }
        if changed || error.is_some() || self.awaited.take() {
            self.news.set(true);
        }
    }

    /// Says whether any of them differs from what was known.
    fn take_details(&self, details: impl IntoIterator<Item = (VmId, Detail)>) -> bool {
        let mut sighting = self.sighting.borrow_mut();
        let Some(cloud) = sighting.cloud.as_mut().map(Arc::make_mut) else { return false };
        let mut changed = false;
        for (id, mut detail) in details {
            let earlier = cloud.details.get(&id);
            if earlier.is_some_and(|earlier| earlier.read_at > detail.read_at) {
                continue;
            }
            // Only the extended view has the scheduler's message.
            let still_pending = earlier.filter(|it| it.state == VmState::Pending && detail.state == VmState::Pending);
            detail.note = detail.note.or_else(|| still_pending?.note.clone());
            let is_same = |earlier: &Detail| Detail { read_at: detail.read_at, ..earlier.clone() } == detail;
            changed |= earlier.map_or(detail.state != VmState::Running, |earlier| !is_same(earlier));
            cloud.details.insert(id, detail);
        }
        self.news.set(self.news.get() || changed);
        changed
    }

    async fn follow_details(&self, reader: &CloudReader) {
        let mut pause = LISTING_EVERY;
        loop {
            let (started, inspect) = (Instant::now(), self.inspect.borrow().clone());
            let (state, has_pending) =
                self.sighting.borrow().cloud.as_ref().map_or((ServiceState::Running, false), |cloud| {
                    (cloud.state, cloud.details.values().any(|detail| detail.state == VmState::Pending))
                });
            let reads_all = state != ServiceState::Running || has_pending || inspect.len() > MOST_SINGLE_READS;
            let changed = if self.sighting.borrow().error.is_some() {
                false
            } else if reads_all {
                self.take_details(reader.everything().await.map(|cloud| cloud.details).unwrap_or_default())
            } else {
                self.take_details(join_all(inspect.iter().map(|id| reader.detail(*id))).await.into_iter().flatten())
            };
            let is_scaling = matches!(state, ServiceState::Scaling | ServiceState::Deploying);
            let slowest = if is_scaling { SLOWEST_WHILE_SCALING } else { SLOWEST_OTHERWISE };
            pause = if changed { LISTING_EVERY } else { pause.mul_f32(1.5).min(slowest) };
            // The extended view keeps OneGate busy for as long as it takes, so it gets a third of its time at most.
            let rest = if reads_all {
                (started.elapsed() * 2).clamp(LISTING_EVERY / 2, SLOWEST_OTHERWISE)
            } else {
                SHORTEST_PAUSE
            };
            sleep(rest).await;
            if timeout(pause.saturating_sub(rest), self.hurry_details.notified()).await.is_ok() {
                pause = LISTING_EVERY;
            }
        }
    }

    /// Finds what no listing shows: a suspended VM, or a dead one while OneFlow's watchdog is off.
    async fn sweep(&self, reader: &CloudReader) {
        let mut last = None;
        loop {
            sleep(SWEEP_EVERY).await;
            let Sighting { cloud: Some(cloud), error: None } = self.sighting.borrow().clone() else { continue };
            let is_due = |id: &VmId| cloud.details.get(id).is_none_or(|it| Time::now().since(it.read_at) > SWEEP_EVERY);
            let vms = cloud.roles.values().flat_map(|role| &role.vms).copied().filter(is_due);
            last = vms.clone().filter(|id| Some(*id) > last).min().or_else(|| vms.min());
            drop(cloud);
            if let Some(id) = last {
                self.take_details(reader.detail(id).await);
            }
        }
    }
}
