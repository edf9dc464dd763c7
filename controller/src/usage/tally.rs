//! Counts each worker's time from the request for it until it is gone. It does no I/O.
//!
//! A VM is charged up to each listing that shows it. If it begins or ends between two listings that are far apart, that
//! time becomes a [`Gap`], and its cloud is asked. Where no cloud can say, little of such a time is charged.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use oneburst_model::cloud::{Leftover, Listing, Role};
use oneburst_model::{Moment, Now, PoolName, ServiceId, Time, VmId, VmState};
use oneburst_planner::{WorkerState, WorkerSummary};
use oneburst_slurm::Job;

use super::open_vm::{Gap, OpenVm};
use super::prices::Prices;
use super::record::OpenFile;
use super::rows::{Item, Price, QUARTER_MS, Rows, Use, start_of_quarter};
use super::uses::NodeShares;
use crate::provider::{CloudVm, Lifetime, Lifetimes};

/// A longer time between two readings is taken for a wrong clock.
const LONGEST_CHARGE: Duration = Duration::from_secs(92 * 24 * 3600);
/// A VM that appears this soon after its pool asked for some is taken to be one of them.
const REQUEST_SHOWS_WITHIN: Duration = Duration::from_secs(10);
/// For listings closer than this, the middle is as good as the cloud's own times, which are whole seconds.
const SHORTEST_GAP: Duration = Duration::from_secs(4);
/// The most that is charged on a guess of a time in which a VM was not seen.
const LONGEST_GUESS: Duration = Duration::from_secs(60);
/// The same for a VM that is known to have been on its way out.
const UNSEEN_SHUTDOWN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Tally {
    service: Option<ServiceId>,
    listed_at: Option<Moment>,
    asked_at: BTreeMap<PoolName, Moment>,
    vms: BTreeMap<VmId, OpenVm<Moment>>,
    gaps: Vec<Gap<Moment>>,
    pub prices: Prices,
    pub rows: Rows,
    /// The months before this are closed. Time of theirs that comes to light is charged to this quarter hour.
    pub closed_until: Time,
    /// Whether something has happened that should be saved at once, since this was last cleared.
    pub has_news: bool,
}

/// What a listing says of one VM.
struct Sighting {
    at: Moment,
    presence: Presence,
    in_cloud: Option<CloudVm>,
}

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    /// It has been asked for, and its cloud does not have it.
    Requested,
    /// Its cloud has yet to show its state.
    Unread,
    Running,
    Parked,
    Ended,
}

impl Sighting {
    /// A VM that `was_parked` stays so after it is told to wake, until its cloud shows that it has.
    fn in_role(listing: &Listing, role: &Role, vm: VmId, was_parked: bool) -> Self {
        let detail = listing.details.get(&vm);
        let place = listing.place_of(vm);
        let in_cloud =
            place.and_then(|place| Some(CloudVm { number: vm, cloud: place.cloud.clone(), id: VmId(place.id?) }));
        let presence = match detail.map(|detail| detail.state) {
            _ if place.is_some() && in_cloud.is_none() => Presence::Requested,
            Some(VmState::Other) if place.is_some() => Presence::Unread,
            Some(VmState::Done) => Presence::Ended,
            Some(VmState::Parked | VmState::PoweredOff) if was_parked || role.parked.contains(&vm) => Presence::Parked,
            _ => Presence::Running,
        };
        // Each of several clouds is read by itself.
        let at = detail.filter(|_| place.is_some()).map_or(listing.read_at, |detail| detail.read_at);
        Self { at, presence, in_cloud }
    }

    /// For a VM that no role has any more. The cloud still charges for one that was abandoned on a lost host.
    fn in_no_role(listing: &Listing, vm: &OpenVm<Moment>) -> Self {
        let presence = match &vm.in_cloud {
            Some(CloudVm { cloud, id, .. }) => {
                let is_this_vm = |leftover: &Leftover| leftover.cloud == *cloud && leftover.id == id.0;
                if listing.clouds.get(cloud).is_some_and(|cloud| cloud.error.is_some()) {
                    Presence::Unread
                } else if listing.leftovers.iter().any(is_this_vm) {
                    Presence::Running
                } else {
                    Presence::Ended
                }
            }
            None => Presence::Ended,
        };
        Self { at: listing.read_at, presence, in_cloud: None }
    }
}

/// How much of an unseen time is charged on a guess: half, but never much.
fn guess(unseen: Duration, is_leaving: bool) -> Duration {
    (unseen / 2).min(if is_leaving { UNSEEN_SHUTDOWN } else { LONGEST_GUESS })
}

/// When a VM is taken to have started, or been woken, that was off at `absent_at`.
fn guessed_start(absent_at: Moment, present_at: Moment) -> Moment {
    let unseen = present_at.since(absent_at);
    absent_at + (unseen - guess(unseen, false))
}

/// When a VM is taken to have ended, or been parked, that is off at `absent_at`.
fn guessed_end(vm: &OpenVm<Moment>, absent_at: Moment) -> Moment {
    vm.counted_until + guess(absent_at.since(vm.counted_until), vm.is_leaving)
}

impl Tally {
    pub fn from_file(file: &OpenFile, now: Now) -> Self {
        let moment = |time: Time| now.moment_of(time).min(now.steady);
        Self {
            service: file.service,
            listed_at: file.listed_at.map(moment),
            asked_at: file.asked_at.iter().map(|(pool, at)| (pool.clone(), moment(*at))).collect(),
            vms: file.vms.iter().map(|(id, vm)| (*id, vm.on_other_clock(moment))).collect(),
            gaps: file.gaps.iter().map(|gap| gap.on_other_clock(moment)).collect(),
            prices: file.prices.clone().or_those_in(&file.rows),
            rows: file.rows.clone(),
            closed_until: file.closed_until,
            has_news: false,
        }
    }

    pub fn to_file(&self, now: Now) -> OpenFile {
        let time = |moment| now.wall_time_of(moment);
        OpenFile {
            service: self.service,
            listed_at: self.listed_at.map(time),
            asked_at: self.asked_at.iter().map(|(pool, at)| (pool.clone(), time(*at))).collect(),
            vms: self.vms.iter().map(|(id, vm)| (*id, vm.on_other_clock(time))).collect(),
            gaps: self.gaps.iter().map(|gap| gap.on_other_clock(time)).collect(),
            prices: self.prices.clone(),
            rows: self.rows.clone(),
            closed_until: self.closed_until,
            ..OpenFile::default()
        }
    }

    pub fn has_vms(&self) -> bool {
        !self.vms.is_empty()
    }

    pub fn cost_an_hour(&self, now: Time) -> f64 {
        self.vms.values().fold(0.0, |sum, vm| sum + self.prices.at(&vm.pool, vm.is_parked, now))
    }

    pub fn note_request(&mut self, pool: &PoolName, at: Moment) {
        self.asked_at.insert(pool.clone(), at);
        self.has_news = true;
    }

    /// Counts the time up to a complete listing. A VM counts if its role is one of the `pools`, or was when it came.
    pub fn count(&mut self, listing: &Listing, pools: &BTreeSet<PoolName>, now: Now) {
        if self.service.replace(listing.service) != Some(listing.service) {
            self.end_earlier_cluster(now);
        }
        let listed_before = self.listed_at.replace(listing.read_at).unwrap_or(listing.read_at);
        let mut earlier = std::mem::take(&mut self.vms);
        for (name, role) in &listing.roles {
            let pool = pools.iter().find(|pool| pool.as_str() == name);
            for &id in &role.vms {
                let sighting = Sighting::in_role(listing, role, id, earlier.get(&id).is_some_and(|vm| vm.is_parked));
                let vm = match (earlier.remove(&id), pool) {
                    (Some(vm), _) => vm,
                    (None, Some(pool)) if sighting.presence != Presence::Ended => {
                        self.new_vm(pool, listed_before, listing)
                    }
                    (None, _) => continue,
                };
                self.follow(id, vm, sighting, now);
            }
        }
        for (id, vm) in earlier {
            let sighting = Sighting::in_no_role(listing, &vm);
            self.follow(id, vm, sighting, now);
        }
    }

    /// Notes what the VMs do now.
    pub fn note_uses(&mut self, workers: &[WorkerSummary], jobs: &[Job], now: Moment) {
        let shares = NodeShares::of(jobs);
        let workers: HashMap<_, _> = workers.iter().map(|worker| (worker.vm, worker)).collect();
        for (id, vm) in &mut self.vms {
            let worker = workers.get(id);
            vm.note_uses(worker.map_or_else(|| vec![(Use::Idle, 1.0)], |worker| shares.uses_of(worker)), now);
            let is_leaving = worker.map_or(vm.is_leaving, |worker| worker.state == WorkerState::Leaving);
            self.has_news |= is_leaving && !vm.is_leaving;
            vm.is_leaving = is_leaving;
        }
    }

    /// The VMs about which their clouds are to be asked.
    pub fn vms_with_gaps(&self) -> BTreeSet<CloudVm> {
        self.gaps.iter().filter_map(|gap| gap.vm.in_cloud.clone()).collect()
    }

    /// Charges the gaps that the clouds, which were asked at `asked_at`, have answered for.
    pub fn fill_gaps(&mut self, lifetimes: &Lifetimes, asked_at: Moment, now: Now) {
        for gap in std::mem::take(&mut self.gaps) {
            match gap.vm.in_cloud.as_ref().and_then(|vm| lifetimes.get(vm)) {
                Some(lifetime) if gap.until <= asked_at => self.fill(gap, *lifetime, now),
                _ => self.gaps.push(gap),
            }
        }
    }

    /// The record was kept by another cluster, such as a OneFlow service that has been destroyed. Its VMs went with it.
    fn end_earlier_cluster(&mut self, now: Now) {
        for gap in std::mem::take(&mut self.gaps) {
            self.fill(gap, None, now);
        }
        for mut vm in std::mem::take(&mut self.vms).into_values().filter(|vm| !vm.is_requested) {
            vm.is_leaving = true;
            let ended_at = guessed_end(&vm, now.steady);
            self.charge(&mut vm, ended_at, now);
        }
        self.listed_at = None;
    }

    fn new_vm(&mut self, pool: &PoolName, absent_at: Moment, listing: &Listing) -> OpenVm<Moment> {
        self.has_news = true;
        let can_ask_the_cloud = listing.abilities.numbers_vms && listing.read_at.since(absent_at) > SHORTEST_GAP;
        let since = match self.asked_at.get(pool) {
            Some(asked_at) if absent_at.since(*asked_at) < REQUEST_SHOWS_WITHIN => absent_at.max(*asked_at),
            _ if can_ask_the_cloud => absent_at,
            _ => guessed_start(absent_at, listing.read_at),
        };
        OpenVm::requested(pool.clone(), since)
    }

    /// Charges a VM up to a sighting, and keeps it unless it has ended.
    fn follow(&mut self, id: VmId, mut vm: OpenVm<Moment>, sighting: Sighting, now: Now) {
        let Sighting { at, presence, in_cloud } = sighting;
        vm.in_cloud = in_cloud.or(vm.in_cloud.take());
        match presence {
            Presence::Ended => return self.end(vm, at, now),
            Presence::Requested => vm.skip_to(at),
            Presence::Unread => {}
            Presence::Running | Presence::Parked => self.advance(&mut vm, presence == Presence::Parked, at, now),
        }
        self.vms.insert(id, vm);
    }

    fn advance(&mut self, vm: &mut OpenVm<Moment>, is_parked: bool, seen_at: Moment, now: Now) {
        if vm.is_requested {
            vm.is_parked = is_parked;
            if can_be_asked_about(vm, seen_at) {
                self.gaps.push(Gap { vm: vm.clone(), until: seen_at, guessed_end: seen_at });
                vm.skip_to(seen_at);
            }
            vm.is_requested = false;
        }
        if vm.is_parked != is_parked {
            let changed_at =
                if is_parked { guessed_end(vm, seen_at) } else { guessed_start(vm.counted_until, seen_at) };
            self.charge(vm, changed_at, now);
            vm.is_parked = is_parked;
            vm.uses = vec![(Use::Boot, 1.0)];
            self.has_news = true;
        }
        // The next reading of Slurm tells whose jobs have lasted.
        if !vm.has_doubtful_jobs(seen_at) {
            self.charge(vm, seen_at, now);
        }
    }

    fn end(&mut self, mut vm: OpenVm<Moment>, absent_at: Moment, now: Now) {
        self.has_news = true;
        let guessed_end = guessed_end(&vm, absent_at);
        let was_never_made = vm.is_requested && vm.in_cloud.is_none();
        if can_be_asked_about(&vm, absent_at) {
            self.gaps.push(Gap { vm, until: absent_at, guessed_end });
        } else if !was_never_made {
            self.charge(&mut vm, guessed_end, now);
        }
    }

    /// The cloud's times count only within the gap, since its clock may be wrong.
    fn fill(&mut self, gap: Gap<Moment>, lifetime: Option<Lifetime>, now: Now) {
        let Gap { mut vm, until, guessed_end } = gap;
        let mut end = guessed_end;
        if let Some(Lifetime { made_at, ended_at }) = lifetime {
            if vm.is_requested {
                vm.skip_to(now.moment_of(made_at));
            }
            end = ended_at.map_or(until, |ended_at| now.moment_of(ended_at).min(until));
        }
        vm.note_uses(vec![(Use::Idle, 1.0)], end);
        self.charge(&mut vm, end, now);
        self.has_news = true;
    }

    /// Adds the VM's time up to `until` to the rows, each part at the price of its own time.
    fn charge(&mut self, vm: &mut OpenVm<Moment>, until: Moment, now: Now) {
        let length = until.since(vm.counted_until).min(LONGEST_CHARGE);
        let shares = vm.count_until(until);
        let end = now.wall_time_of(until);
        let mut start = Time(end.0.saturating_sub(length.as_millis() as u64));
        while start < end {
            let quarter = start_of_quarter(start);
            let next_price = self.prices.next_change(&vm.pool, start).unwrap_or(end);
            let next = end.min(next_price).min(Time(quarter.0 + QUARTER_MS));
            let price = Price(self.prices.at(&vm.pool, vm.is_parked, start));
            for (used_for, share) in &shares {
                let item = Item { pool: vm.pool.clone(), used_for: used_for.clone(), price };
                self.rows.add(item, quarter.max(self.closed_until), share * next.since(start).as_secs_f64());
            }
            start = next;
        }
    }
}

/// Whether it is possible, and worth while, to ask the VM's cloud what became of it before `seen_at`.
fn can_be_asked_about(vm: &OpenVm<Moment>, seen_at: Moment) -> bool {
    vm.in_cloud.is_some() && seen_at.since(vm.counted_until) > SHORTEST_GAP
}
