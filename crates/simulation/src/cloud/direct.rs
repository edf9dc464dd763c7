//! A model of the direct provider, which lists each cloud at every turn.

use std::collections::{BTreeMap, BTreeSet};

use oneburst_cluster::Config;
use oneburst_model::cloud::{
    self, Abilities, Allowance, Blocker, Intake, Leftover, Listing, Offer, Place, Remedy, Role,
};
use oneburst_model::{CloudName, Moment, PoolName, Time, VmId, VmState};
use oneburst_planner::{Action, Outcome, Snapshot};

use super::{Cloud, Fault, Provider, SERVICE};

/// oned's ids are not the controller's numbers.
const ID_OFFSET: u32 = 1000;

pub struct Direct {
    pub leftovers: Vec<Leftover>,
    /// For each pool whose settings have changed, the last VM that was made before that.
    pub changed_after: BTreeMap<PoolName, VmId>,
    /// How many VMs, parked or not, the account may have in each cloud.
    pub quota: Option<u32>,
    leftovers_made: u32,
    pools: Vec<PoolName>,
    clouds: BTreeSet<CloudName>,
}

impl Direct {
    pub fn new(config: &Config) -> Self {
        Self {
            leftovers: Vec::new(),
            changed_after: BTreeMap::new(),
            quota: None,
            leftovers_made: 0,
            pools: config.pools.keys().cloned().collect(),
            clouds: config.pools.values().flat_map(|pool| pool.clouds.iter().cloned()).collect(),
        }
    }

    fn add_leftover(&mut self, cloud: &CloudName, reason: &'static str) {
        self.leftovers_made += 1;
        self.leftovers.push(Leftover { cloud: cloud.clone(), id: self.leftovers_made, reason });
    }

    fn allowance(&self, truth: &Cloud, cloud: &Option<CloudName>) -> Option<Allowance> {
        let (vms, shared_with) = if truth.has_in(cloud, Fault::NoQuota) {
            (0, Vec::new())
        } else {
            let used = || truth.vms.values().filter(|vm| vm.cloud == *cloud && vm.state != VmState::Done).count();
            (self.quota?.saturating_sub(used() as u32), self.pools.clone())
        };
        Some(Allowance { vms, cause: "its quota is used up".to_owned(), shared_with })
    }

    fn empty_listing(&self) -> Listing {
        let offers = self.pools.iter().map(|pool| (pool.clone(), Offer::default())).collect();
        let cloud = cloud::Cloud { error: None, offers };
        Listing {
            read_at: Moment::default(),
            service: SERVICE,
            source: "OpenNebula",
            complete: true,
            roles: self.pools.iter().map(|pool| (pool.to_string(), Role::default())).collect(),
            details: BTreeMap::new(),
            intake: Intake::Open { requests_at_once: usize::MAX },
            state_name: "RUNNING".to_owned(),
            clouds: self.clouds.iter().map(|name| (name.clone(), cloud.clone())).collect(),
            abilities: Abilities { numbers_vms: true, makes_roles: true },
            leftovers: Vec::new(),
        }
    }
}

impl Provider for Direct {
    fn follow(&mut self, cloud: &mut Cloud, now: Time) {
        let mut vms = std::mem::take(&mut cloud.vms);
        vms.retain(|_, vm| {
            vm.state != VmState::Done || now < vm.since + 3 * cloud.timing.step || cloud.is_down(&vm.cloud)
        });
        cloud.vms = vms;
    }

    /// The VMs of a cloud that cannot be read are listed as they were last seen.
    fn read(&mut self, truth: &Cloud, snapshot: &mut Snapshot, now: Time) {
        let listing = snapshot.cloud.get_or_insert_with(|| self.empty_listing());
        for (name, cloud) in &mut listing.clouds {
            let name = Some(name.clone());
            cloud.error = truth.is_down(&name).then(|| "oned does not answer".to_owned());
            for (pool, offer) in &mut cloud.offers {
                offer.allowance = self.allowance(truth, &name);
                offer.changed_after = self.changed_after.get(pool).copied();
            }
        }
        snapshot.cloud_failed = listing.clouds.values().all(|cloud| cloud.error.is_some());
        if !snapshot.cloud_failed {
            listing.read_at = Moment(now.0);
        }
        listing.leftovers.clone_from(&self.leftovers);
        listing.details.retain(|id, _| truth.vms.contains_key(id));
        listing.roles.values_mut().for_each(|role| *role = Role::default());
        for (id, vm) in &truth.vms {
            let known = listing.details.entry(*id).or_insert_with(|| {
                let place = vm.cloud.clone().map(|cloud| Place { cloud, id: Some(id.0 + ID_OFFSET), is_locked: false });
                cloud::VmDetail { state: VmState::Other, place, ..truth.detail(vm, now) }
            });
            if !truth.is_down(&vm.cloud) {
                *known = cloud::VmDetail { place: known.place.take(), ..truth.detail(vm, now) };
            }
            known.ready = true;
            known.runs_worker_agent = true;
            let role = listing.roles.get_mut(vm.pool.as_str()).expect("each pool has a role");
            role.vms.push(*id);
            role.stale_records.extend(vm.has_stale_record.then_some(*id));
            if vm.is_parked {
                role.parked.insert(*id);
            } else if known.state == VmState::PoweredOff {
                let reason = "it is powered off, and counts against its pool's max";
                role.blockers.push(Blocker { vm: *id, remedy: Remedy::PowerOn, symptom: "is powered off", reason });
            }
        }
    }

    fn send(&mut self, truth: &mut Cloud, action: &Action, now: Time) -> Outcome {
        match action {
            Action::Grow { pool, cloud, from, to } => {
                let outcome = truth.grow(pool, cloud, to - from, now);
                if let (Outcome::Unknown(_), Some(cloud)) = (&outcome, cloud) {
                    self.add_leftover(cloud, "another VM has its number");
                }
                outcome
            }
            Action::Discard { cloud, .. }
                if truth.is_down(&Some(cloud.clone())) || truth.has(Fault::ShutdownIgnored) =>
            {
                Outcome::Failed("its host does not answer".into())
            }
            Action::Discard { id, .. } => {
                self.leftovers.retain(|leftover| leftover.id != *id);
                Outcome::Done
            }
            // oned cannot terminate a VM whose host is lost.
            Action::Terminate { vm, .. } if truth.vms.get(vm).is_some_and(|vm| vm.state == VmState::Lost) => {
                if let Some(cloud) = truth.vms.remove(vm).and_then(|vm| vm.cloud) {
                    self.add_leftover(&cloud, "it was abandoned on a lost host");
                }
                Outcome::Done
            }
            _ => truth.act(action, now),
        }
    }
}
