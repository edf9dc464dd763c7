//! Decides what a worker's silence means.
//!
//! At first it only has the cloud read, which soon shows a VM that was killed. But when a host dies, its VMs stay listed as
//! running for minutes. So a worker also counts as lost once nothing has reached it for its pool's `silence_timeout`,
//! provided that in all that time the fault could not have been the controller's, the link's or the cloud's.

use std::collections::BTreeMap;
use std::time::Duration;

use oneburst_cluster::Config;
use oneburst_model::cloud::Listing;
use oneburst_model::worker::WorkerState;
use oneburst_model::{CloudName, Mark, Moment, VmId, VmState};
use oneburst_slurm::Node;

use crate::draft::Draft;
use crate::memory::Silence;
use crate::snapshot::{Queue, Snapshot};
use crate::view::{Phase, View};
use crate::worker_report::{Reports, Testimony, Unreachable};

/// The cloud shows the end of a VM that it has killed within this time, and is read as often as it can bear till then.
const USUAL_DELAY: Duration = Duration::from_secs(3);
/// After that it is read at this interval, up to [`LONGEST_DELAY`].
const SLOW_INTERVAL: Duration = Duration::from_millis(1500);
const LONGEST_DELAY: Duration = Duration::from_secs(30);
/// For this long before a worker is due to count as lost, the loop does not rest.
const RUN_UP: Duration = Duration::from_secs(2);

pub(crate) fn prompt_reading(view: &View, draft: &mut Draft) {
    let is_listing_old = view.now.since(view.cloud.read_at) > SLOW_INTERVAL;
    let limit = if is_listing_old { LONGEST_DELAY } else { USUAL_DELAY };
    let mut expected = view.workers().filter(|worker| {
        worker.seen_dead_at.is_none()
            && !worker.is_told_to_park
            && !matches!(worker.phase, Phase::Leaving | Phase::Gone)
    });
    draft.read_cloud_soon |= expected.any(|worker| worker.silent_for(view.now).is_some_and(|silence| silence < limit));
}

/// Notes which of the workers that cannot be reached are lost. The view then shows those as dead.
pub(crate) fn judge(snapshot: &Snapshot, config: &Config, draft: &mut Draft, now: Moment) {
    let earlier = std::mem::take(&mut draft.memory.silences);
    let Some(reports) = snapshot.reports.as_ref().filter(|reports| !reports.unreachable.is_empty()) else { return };
    let census =
        snapshot.cloud.as_ref().zip(snapshot.queue.as_ref()).map(|(cloud, queue)| Census::new(cloud, queue, reports));
    let default_pool = Default::default();
    for (vm, unreachable) in &reports.unreachable {
        let mut silence = earlier.get(vm).copied().unwrap_or_default();
        let Some(census) = &census else {
            draft.memory.silences.insert(*vm, Silence { doubted_at: now, ..silence });
            continue;
        };
        let Some(pool) = census.pools.get(vm) else {
            // A lost VM stays so when its node has gone.
            draft.memory.silences.extend(silence.lost_at.map(|_| (*vm, silence)));
            continue;
        };
        let cloud = census.cloud_of(*vm);
        silence.is_shared = census.are_most_silent(cloud) || (silence.is_shared && !census.is_any_heard(cloud));
        let timeout = config.pool(pool).unwrap_or(&default_pool).silence_timeout;
        let seen_running_at = seen_running_at(snapshot, *vm, now);
        judge_one(&mut silence, unreachable, seen_running_at, timeout, draft, now);
        draft.memory.silences.insert(*vm, silence);
    }
}

fn judge_one(
    silence: &mut Silence,
    unreachable: &Unreachable,
    seen_running_at: Option<Moment>,
    timeout: Duration,
    draft: &mut Draft,
    now: Moment,
) {
    let was_lost = silence.lost_at.take().is_some();
    let is_excused = silence.is_shared || unreachable.testimony == Testimony::Reached;
    let Some(seen_running_at) = seen_running_at.filter(|_| !is_excused) else {
        silence.doubted_at = now;
        return;
    };
    draft.awaits_probes = true;
    draft.read_cloud_soon |= now.since(seen_running_at) > SLOW_INTERVAL;
    // Only the cloud's answers show that the controller's own network works.
    if now.since(seen_running_at) > timeout / 2 {
        silence.doubted_at = now;
        return;
    }
    let due = unreachable.since.max(silence.doubted_at) + timeout;
    draft.read_queue_soon |= now + RUN_UP >= due;
    let reading = unreachable.probed_at.min(seen_running_at);
    // A new witness, such as the VM that replaces this one, does not undo the verdict before it has answered.
    if reading >= due && (was_lost || unreachable.testimony == Testimony::NotReached) {
        silence.lost_at = Some(reading);
    }
}

/// When the VM's record was read, unless the cloud cannot be read now, or is doing something that could pause the guest.
fn seen_running_at(snapshot: &Snapshot, vm: VmId, now: Moment) -> Option<Moment> {
    let listing = snapshot.current_listing(now)?;
    let has_failed = |cloud| listing.clouds.iter().any(|(name, state)| name == cloud && state.error.is_some());
    if listing.place_of(vm).is_some_and(|place| has_failed(&place.cloud)) {
        return None;
    }
    match listing.details.get(&vm) {
        Some(detail) => (!detail.is_in_an_operation).then_some(detail.read_at),
        None => Some(Moment::default()),
    }
}

/// The workers that should answer: they have a node, and neither Slurm, the cloud nor their agent has them rebooting or
/// leaving.
struct Census<'a> {
    listing: &'a Listing,
    /// The pool of each.
    pools: BTreeMap<VmId, &'a str>,
    clouds: BTreeMap<Option<&'a CloudName>, Count>,
}

#[derive(Clone, Copy, Default)]
struct Count {
    workers: usize,
    unreachable: usize,
    /// Whether any VM there is, be it a login node or one that has yet to join.
    is_any_heard: bool,
}

impl<'a> Census<'a> {
    fn new(listing: &'a Listing, queue: &Queue, reports: &Reports) -> Self {
        let roles = listing.roles.iter().flat_map(|(name, role)| role.vms.iter().map(move |vm| (*vm, name.as_str())));
        let listed: BTreeMap<_, _> = roles.collect();
        let tags = queue.nodes.iter().filter(|node| should_answer(node)).filter_map(Node::tag);
        let is_staying = |vm: &VmId| {
            listing.details.get(vm).is_none_or(|detail| detail.state == VmState::Running)
                && reports.vms.get(vm).is_none_or(|report| report.state != WorkerState::Leaving)
                && !reports.fenced.contains(vm)
        };
        let vms = tags.filter(|tag| tag.service == listing.service).map(|tag| tag.vm).filter(is_staying);
        let pools = vms.filter_map(|vm| Some((vm, *listed.get(&vm)?))).collect();

        let mut census = Self { listing, pools, clouds: BTreeMap::new() };
        for vm in listed.keys() {
            let count = census.clouds.entry(census.cloud_of(*vm)).or_default();
            count.is_any_heard |= reports.vms.get(vm).is_some_and(|report| report.silent_since.is_none());
            if census.pools.contains_key(vm) {
                count.workers += 1;
                count.unreachable += usize::from(reports.unreachable.contains_key(vm));
            }
        }
        census
    }

    fn cloud_of(&self, vm: VmId) -> Option<&'a CloudName> {
        self.listing.place_of(vm).map(|place| &place.cloud)
    }

    /// In that cloud, or in the whole cluster. A worker that is the only one is not "most".
    fn are_most_silent(&self, cloud: Option<&'a CloudName>) -> bool {
        let is_most = |unreachable: usize, workers: usize| unreachable > 1 && 2 * unreachable > workers;
        let total = |of: fn(&Count) -> usize| self.clouds.values().map(of).sum();
        let own = self.clouds[&cloud];
        is_most(own.unreachable, own.workers) || is_most(total(|count| count.unreachable), total(|count| count.workers))
    }

    fn is_any_heard(&self, cloud: Option<&'a CloudName>) -> bool {
        self.clouds[&cloud].is_any_heard
    }
}

/// False for the node of a guest that Slurm has asked to reboot, that has shut down, or that has been given up already.
pub(super) fn should_answer(node: &Node) -> bool {
    // A node that was resumed stays summoned until it answers, which it never will if its VM has died under its jobs.
    let may_be_booting = node.state.summoned && node.allocated.cpus == 0;
    !node.state.rebooting && !may_be_booting && !node.is_abandoned() && node.mark() != Some(Mark::Left)
}
