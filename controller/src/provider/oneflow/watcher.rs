//! Keeps a picture of the service current, apart from the main loop so that a slow OneGate never holds that up.
//!
//! A settled cluster costs one cheap listing a second and one VM's record every two, whatever its size. Other records
//! are read only for VMs in flux, or while the service's state hints at trouble.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use futures_util::future::join_all;
use oneburst_appliance::clock;
use oneburst_model::cloud::VmDetail;
use oneburst_model::{VmId, VmState};
use oneburst_onegate::ServiceState;
use oneburst_onegate::oneflow::Service;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::reader::Reader;
use crate::provider::CloudReading;

const LISTING_EVERY: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const SWEEP_EVERY: Duration = Duration::from_secs(2);
/// A failed boot must be seen within 30 s, or the service ends in FAILED_SCALING.
const SLOWEST_WHILE_SCALING: Duration = Duration::from_secs(4);
const SLOWEST_OTHERWISE: Duration = Duration::from_secs(10);
/// For more VMs than this, one extended view is cheaper than a read of each.
const MOST_SINGLE_READS: usize = 8;

#[derive(Default)]
pub struct Watcher {
    /// The last listing that OneGate gave, with the latest record of each VM.
    service: RefCell<Option<Service>>,
    /// Why the latest attempt to list it failed.
    error: RefCell<Option<String>>,
    inspect: RefCell<BTreeSet<VmId>>,
    /// Something has changed, or a reading that was waited for has come.
    news: Cell<bool>,
    awaited: Cell<bool>,
    hurry_listing: Notify,
    hurry_details: Notify,
}

impl Watcher {
    pub fn latest(&self) -> CloudReading {
        self.news.set(false);
        CloudReading {
            listing: self.service.borrow().as_ref().map(Service::listing),
            error: self.error.borrow().clone(),
            problems: Vec::new(),
        }
    }

    pub fn has_news(&self) -> bool {
        self.news.get()
    }

    pub fn inspect(&self, vms: &BTreeSet<VmId>) {
        if !vms.is_subset(&self.inspect.replace(vms.clone())) {
            self.hurry_details.notify_one();
        }
    }

    pub fn hurry(&self) {
        self.awaited.set(true);
        self.hurry_listing.notify_one();
        self.hurry_details.notify_one();
    }

    /// Never returns.
    pub async fn run(&self, reader: &Reader) {
        tokio::join!(self.follow_listing(reader), self.follow_details(reader), self.sweep(reader));
    }

    async fn follow_listing(&self, reader: &Reader) {
        loop {
            match reader.service().await {
                Ok(service) => self.take_listing(service),
                Err(error) => {
                    let was_sound = self.error.replace(Some(error.to_string())).is_none();
                    self.news.set(self.news.get() || was_sound);
                }
            }
            sleep(SHORTEST_PAUSE).await;
            timeout(LISTING_EVERY - SHORTEST_PAUSE, self.hurry_listing.notified()).await.ok();
        }
    }

    fn take_listing(&self, mut service: Service) {
        let earlier = self.service.take();
        let error = self.error.take();
        let changed = earlier.as_ref().is_none_or(|it| (it.state, &it.roles) != (service.state, &service.roles));
        let listed: HashSet<_> = service.roles.values().flat_map(|role| &role.vms).collect();
        let mut details = earlier.map(|earlier| earlier.details).unwrap_or_default();
        details.retain(|id, _| listed.contains(id));
        service.details = details;
        self.service.replace(Some(service));
        if changed {
            self.hurry_details.notify_one();
        }
        if changed || error.is_some() || self.awaited.take() {
            self.news.set(true);
        }
    }

    /// Says whether any of the records differs from what was known.
    fn take_details(&self, details: impl IntoIterator<Item = (VmId, VmDetail)>) -> bool {
        let mut service = self.service.borrow_mut();
        let Some(service) = service.as_mut() else { return false };
        let mut changed = false;
        for (id, mut detail) in details {
            let earlier = service.details.get(&id);
            if earlier.is_some_and(|earlier| earlier.read_at > detail.read_at) {
                continue;
            }
            // Only the extended view has the scheduler's message.
            let still_pending = earlier.filter(|it| it.state == VmState::Pending && detail.state == VmState::Pending);
            if let Some(earlier) = still_pending.filter(|_| detail.note.is_none()) {
                detail.note.clone_from(&earlier.note);
                detail.placement = earlier.placement;
            }
            let is_same = |earlier: &VmDetail| VmDetail { read_at: detail.read_at, ..earlier.clone() } == detail;
            changed |= earlier.map_or(detail.state != VmState::Running, |earlier| !is_same(earlier));
            service.details.insert(id, detail);
        }
        self.news.set(self.news.get() || changed);
        changed
    }

    async fn follow_details(&self, reader: &Reader) {
        let mut pause = LISTING_EVERY;
        loop {
            let started = Instant::now();
            let inspect = self.inspect.borrow().clone();
            let (state, has_pending) =
                self.service.borrow().as_ref().map_or((ServiceState::Running, false), |service| {
                    (service.state, service.details.values().any(|detail| detail.state == VmState::Pending))
                });
            let reads_all = state != ServiceState::Running || has_pending || inspect.len() > MOST_SINGLE_READS;
            let changed = if self.error.borrow().is_some() {
                false
            } else if reads_all {
                self.take_details(
                    reader.service_with_details().await.map(|service| service.details).unwrap_or_default(),
                )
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
    async fn sweep(&self, reader: &Reader) {
        let mut last = None;
        loop {
            sleep(SWEEP_EVERY).await;
            last = self.next_to_sweep(last);
            if let Some(id) = last {
                self.take_details(reader.detail(id).await);
            }
        }
    }

    /// Goes round the VMs that have not been read lately, in order of id.
    fn next_to_sweep(&self, last: Option<VmId>) -> Option<VmId> {
        let service = self.service.borrow();
        let service = service.as_ref().filter(|_| self.error.borrow().is_none())?;
        let now = clock::steady();
        let is_due = |id: &VmId| service.details.get(id).is_none_or(|detail| now.since(detail.read_at) > SWEEP_EVERY);
        let due = service.roles.values().flat_map(|role| &role.vms).copied().filter(is_due);
        due.clone().filter(|id| Some(*id) > last).min().or_else(|| due.min())
    }
}
