//! Counts each worker's time from the request for it until it is gone, but for the time that it is parked. It does no I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use oneburst_cluster::{Config, Pool};
use oneburst_model::cloud::Listing;
use oneburst_model::{Moment, Now, PoolName, ServiceId, Time, VmId, VmState};
use oneburst_planner::{WorkerState, WorkerSummary};
use oneburst_slurm::Job;

use super::record::{OpenFile, OpenVm, QUARTER_MS, Row, Use};
use super::uses::NodeShares;

/// A longer gap between two readings is taken for a wrong clock.
const LONGEST_GAP: Duration = Duration::from_secs(92 * 24 * 3600);
/// A VM that appears this soon after its pool asked for some is taken to be one of them.
const REQUEST_SHOWS_WITHIN: Duration = Duration::from_secs(10);
/// What a VM that was being terminated is charged at most, if it went while nobody looked.
const UNSEEN_SHUTDOWN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Tally {
    service: Option<ServiceId>,
    listed_at: Option<Moment>,
    asked_at: BTreeMap<PoolName, Moment>,
    vms: BTreeMap<VmId, OpenVm<Moment>>,
    /// The seconds and the cost.
    rows: BTreeMap<(Time, PoolName, Use), (f64, f64)>,
    /// Whether a VM has been asked for, has come or has gone, since this was last cleared.
    pub has_news: bool,
}

pub fn price(config: &Config, pool: &PoolName) -> f64 {
    config.pool(pool.as_str()).map_or_else(|| Pool::default().price, |pool| pool.price)
}

impl Tally {
    pub fn from_file(file: &OpenFile, now: Now) -> Self {
        let moment = |time: Time| now.moment_of(time).min(now.steady);
        let row = |row: &Row| ((row.at, row.pool.clone(), row.used_for.clone()), (row.seconds, row.cost));
        Self {
            service: file.service,
            listed_at: file.listed_at.map(moment),
            asked_at: file.asked_at.iter().map(|(pool, at)| (pool.clone(), moment(*at))).collect(),
            vms: file.vms.iter().map(|(id, vm)| (*id, on_other_clock(vm, moment))).collect(),
            rows: file.rows.iter().map(row).collect(),
            has_news: false,
        }
    }

    pub fn to_file(&self, now: Now) -> OpenFile {
        let time = |moment| now.wall_time_of(moment);
        let row = |((at, pool, used_for), (seconds, cost))| Row { at, pool, used_for, seconds, cost };
        OpenFile {
            service: self.service,
            listed_at: self.listed_at.map(time),
            asked_at: self.asked_at.iter().map(|(pool, at)| (pool.clone(), time(*at))).collect(),
            vms: self.vms.iter().map(|(id, vm)| (*id, on_other_clock(vm, time))).collect(),
            rows: self.rows.clone().into_iter().map(row).collect(),
            ..OpenFile::default()
        }
    }

    pub fn forget_rows(&mut self) {
        self.rows.clear();
    }

    pub fn has_vms(&self) -> bool {
        !self.vms.is_empty()
    }

    pub fn cost_since(&self, since: Time) -> f64 {
        self.rows.iter().rev().take_while(|((at, ..), _)| *at >= since).fold(0.0, |sum, (_, (_, cost))| sum + cost)
    }

    pub fn cost_an_hour(&self, config: &Config) -> f64 {
        self.vms.values().fold(0.0, |sum, vm| sum + price(config, &vm.pool))
    }

    pub fn note_request(&mut self, pool: &PoolName, at: Moment) {
        self.asked_at.insert(pool.clone(), at);
        self.has_news = true;
    }

    /// Counts the time up to a complete listing. What happened between two listings is taken to have happened halfway.
    pub fn count<'a>(
        &mut self,
        listing: &Listing,
        pools: impl Iterator<Item = &'a PoolName>,
        config: &Config,
        now: Now,
    ) {
        if self.service.replace(listing.service) != Some(listing.service) {
            (self.vms, self.listed_at) = (BTreeMap::new(), None);
        }
        let before = self.listed_at.replace(listing.read_at).unwrap_or(listing.read_at);
        let mut earlier = std::mem::take(&mut self.vms);
        let roles = pools.filter_map(|pool| Some((pool, listing.roles.get(pool.as_str())?)));
        for (pool, role, id) in roles.flat_map(|(pool, role)| role.vms.iter().map(move |id| (pool, role, *id))) {
            let detail = listing.details.get(&id);
            let is_off = detail.is_some_and(|detail| matches!(detail.state, VmState::Parked | VmState::PoweredOff));
            if is_off && role.parked.contains(&id) {
                continue;
            }
            let place = detail.and_then(|detail| detail.place.as_ref());
            if detail.is_some_and(|detail| detail.state == VmState::Done)
                || place.is_some_and(|place| place.id.is_none())
            {
                continue;
            }
            // Each of several clouds is read by itself.
            let seen_at = detail.filter(|_| place.is_some()).map_or(listing.read_at, |detail| detail.read_at);
            let mut vm = earlier.remove(&id).unwrap_or_else(|| self.new_vm(pool, before, listing.read_at));
            self.charge(&mut vm, seen_at, config, now);
            self.vms.insert(id, vm);
        }
        for mut vm in earlier.into_values() {
            let longest = if vm.is_leaving { UNSEEN_SHUTDOWN } else { Duration::MAX };
            let ended_at = vm.counted_until + longest.min(listing.read_at.since(vm.counted_until) / 2);
            self.charge(&mut vm, ended_at, config, now);
            self.has_news = true;
        }
    }

    /// The VMs are charged to these uses until this is called again, however long that takes.
    pub fn note_uses(&mut self, workers: &[WorkerSummary], jobs: &[Job]) {
        let shares = NodeShares::of(jobs);
        for worker in workers {
            let Some(vm) = self.vms.get_mut(&worker.vm) else { continue };
            let is_leaving = worker.state == WorkerState::Leaving;
            self.has_news |= is_leaving && !vm.is_leaving;
            (vm.uses, vm.is_leaving) = (shares.uses_of(worker), is_leaving);
        }
    }

    fn new_vm(&mut self, pool: &PoolName, absent_at: Moment, present_at: Moment) -> OpenVm<Moment> {
        self.has_news = true;
        let counted_until = match self.asked_at.get(pool) {
            Some(asked_at) if absent_at.since(*asked_at) < REQUEST_SHOWS_WITHIN => absent_at.max(*asked_at),
            _ => absent_at + present_at.since(absent_at) / 2,
        };
        OpenVm { pool: pool.clone(), counted_until, uses: vec![(Use::Boot, 1.0)], is_leaving: false }
    }

    fn charge(&mut self, vm: &mut OpenVm<Moment>, until: Moment, config: &Config, now: Now) {
        let end = now.wall_time_of(until).0;
        let mut start = end.saturating_sub(until.since(vm.counted_until).min(LONGEST_GAP).as_millis() as u64);
        vm.counted_until = vm.counted_until.max(until);
        while start < end {
            let quarter = start - start % QUARTER_MS;
            let next = end.min(quarter + QUARTER_MS);
            for (used_for, share) in &vm.uses {
                let seconds = share * (next - start) as f64 / 1000.0;
                let row = self.rows.entry((Time(quarter), vm.pool.clone(), used_for.clone())).or_default();
                *row = (row.0 + seconds, row.1 + seconds / 3600.0 * price(config, &vm.pool));
            }
            start = next;
        }
    }
}

fn on_other_clock<A: Copy, B>(vm: &OpenVm<A>, convert: impl Fn(A) -> B) -> OpenVm<B> {
    let counted_until = convert(vm.counted_until);
    OpenVm { pool: vm.pool.clone(), counted_until, uses: vm.uses.clone(), is_leaving: vm.is_leaving }
}
