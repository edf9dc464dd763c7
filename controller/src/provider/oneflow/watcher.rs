//! Keeps a picture of the service current, apart from the main loop so that a slow OneGate never holds that up.
//!
//! The service is listed every second while anything happens, and in turns of the [`RestPace`] otherwise. VMs' records
//! are read only for those that the planner names, or while the service's state hints at trouble. A worker that dies
//! falls silent, and the planner then asks for a reading.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use futures_util::future::join_all;
use oneburst_model::cloud::VmDetail;
use oneburst_model::{VmId, VmState};
use oneburst_onegate::ServiceState;
use oneburst_onegate::oneflow::Service;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::reader::Reader;
use super::rest_pace::RestPace;
use crate::provider::CloudReading;

const LISTING_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
/// How long listings stay frequent after a change, or after the planner has asked for one.
const ACTIVE_PERIOD: Duration = Duration::from_secs(10);
/// The interval of listings while a trouble lasts, and nothing about it changes.
const LISTING_INTERVAL_IN_TROUBLE: Duration = Duration::from_secs(4);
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
    active_until: Cell<Option<Instant>>,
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
            self.stay_active();
            self.hurry_listing.notify_one();
            self.hurry_details.notify_one();
        }
    }

    pub fn hurry(&self) {
        self.stay_active();
        self.awaited.set(true);
        self.hurry_listing.notify_one();
        self.hurry_details.notify_one();
    }

    /// Never returns.
    pub async fn run(&self, reader: &Reader, rest_pace: &RestPace) {
        tokio::join!(self.follow_listing(reader, rest_pace), self.follow_details(reader));
    }

    async fn follow_listing(&self, reader: &Reader, rest_pace: &RestPace) {
        loop {
            match reader.service().await {
                Ok(service) => self.take_listing(service),
                Err(error) => {
                    let was_sound = self.error.replace(Some(error.to_string())).is_none();
                    self.news.set(self.news.get() || was_sound);
                }
            }
            sleep(SHORTEST_PAUSE).await;
            let is_due = async {
                match self.listing_interval() {
                    Some(interval) => sleep(interval - SHORTEST_PAUSE).await,
                    None => rest_pace.wait_for_turn().await,
                }
            };
            tokio::select! {
                () = is_due => {}
                () = self.hurry_listing.notified() => {}
            }
        }
    }

    /// The time from one listing to the next, or `None` if the cluster is at rest.
    fn listing_interval(&self) -> Option<Duration> {
        let state = self.service.borrow().as_ref().map(|service| service.state);
        let is_active = self.active_until.get().is_some_and(|end| Instant::now() < end);
        match state {
            _ if is_active || self.error.borrow().is_some() => Some(LISTING_INTERVAL),
            Some(ServiceState::Running) if self.inspect.borrow().is_empty() => None,
            Some(ServiceState::Deploying | ServiceState::Scaling | ServiceState::Cooldown) => Some(LISTING_INTERVAL),
            _ => Some(LISTING_INTERVAL_IN_TROUBLE),
        }
    }

    fn stay_active(&self) {
        self.active_until.set(Some(Instant::now() + ACTIVE_PERIOD));
    }

    fn take_listing(&self, mut service: Service) {
        let earlier = self.service.take();
        let error = self.error.take();
        let changed =
            earlier.as_ref().is_none_or(|earlier| (earlier.state, &earlier.roles) != (service.state, &service.roles));
        let listed: HashSet<_> = service.roles.values().flat_map(|role| &role.vms).collect();
        let mut details = earlier.map(|earlier| earlier.details).unwrap_or_default();
        details.retain(|id, _| listed.contains(id));
        service.details = details;
        self.service.replace(Some(service));
        if changed {
            self.stay_active();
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
            let still_pending =
                earlier.filter(|earlier| earlier.state == VmState::Pending && detail.state == VmState::Pending);
            if detail.note.is_none()
                && let Some(earlier) = still_pending
            {
                detail.note.clone_from(&earlier.note);
                detail.placement = earlier.placement;
            }
            let is_same = |earlier: &VmDetail| VmDetail { read_at: detail.read_at, ..earlier.clone() } == detail;
            changed |= earlier.map_or(detail.state != VmState::Running, |earlier| !is_same(earlier));
            service.details.insert(id, detail);
        }
        if changed {
            self.stay_active();
            self.news.set(true);
        }
        changed
    }

    async fn follow_details(&self, reader: &Reader) {
        let mut pause = LISTING_INTERVAL;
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
            pause = if changed { LISTING_INTERVAL } else { pause.mul_f32(1.5).min(slowest) };
            // The extended view keeps OneGate busy for as long as it takes, so it gets a third of its time at most.
            let rest = if reads_all {
                (started.elapsed() * 2).clamp(LISTING_INTERVAL / 2, SLOWEST_OTHERWISE)
            } else {
                SHORTEST_PAUSE
            };
            sleep(rest).await;
            if timeout(pause.saturating_sub(rest), self.hurry_details.notified()).await.is_ok() {
                pause = LISTING_INTERVAL;
            }
        }
    }
}
