//! The ledger: every VM that the controller has asked for or found, under the number that it gave the request.
//!
//! A request is recorded before it is sent, and no number is given out twice. The clouds' listings are the truth, and
//! the ledger only bridges the time in which they cannot show a VM: before oned has made it, and while oned is down.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use oneburst_appliance::files::PRIVATE;
use oneburst_appliance::store::Store;
use oneburst_model::{CloudName, Moment, Now, PoolName, ServiceId, Subpool, VmId, VmState};
use oneburst_opennebula::Vm;
use oneburst_opennebula::direct::names;
use serde::{Deserialize, Serialize};

use super::Caller;

const FILE: &str = "ledger.json";
const VERSION: u32 = 1;
/// How long a request that was never answered counts as a VM. If oned makes the VM later still, it is adopted.
const LATEST_EXPECTED: Duration = Duration::from_secs(30);
/// A VM that a listing lacks is shown as terminated for this many, since one wrong listing must cost nothing.
const ABSENCES_TO_FORGET: u32 = 4;
/// oned answers a terminate before it changes the VM's state.
const TIME_TO_BEGIN: Duration = Duration::from_secs(3);
/// The start of 2026, in Unix time.
const EPOCH: u64 = 1_767_225_600;

#[derive(Serialize, Deserialize)]
pub struct Ledger {
    #[serde(skip)]
    path: PathBuf,
    next: VmId,
    pub vms: BTreeMap<VmId, Entry>,
    settings: BTreeMap<Subpool, RecipeDigest>,
}

/// What a subpool's VMs are made from, and since when.
#[derive(Serialize, Deserialize)]
struct RecipeDigest {
    digest: String,
    changed_after: Option<VmId>,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub pool: PoolName,
    pub cloud: CloudName,
    /// The cloud's own id for the VM, once that is known.
    pub id: Option<VmId>,
    pub fate: Fate,
    /// The controller's address in the VM's context, as far as is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub controller: Option<Ipv4Addr>,
    /// Whether the VM is to stay out of the cluster.
    #[serde(default, rename = "parked", skip_serializing_if = "std::ops::Not::not")]
    pub is_parked: bool,
    /// When the last request about the VM ended, or the agent started. `None` until the request for it has ended.
    #[serde(skip)]
    pub asked_at: Option<Moment>,
    /// When the request for it was sent.
    #[serde(skip)]
    pub sent_at: Option<Moment>,
    #[serde(skip)]
    pub seen: Option<Vm>,
    /// How many listings in a row have lacked it.
    #[serde(skip)]
    pub absences: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fate {
    Ordinary,
    /// It was on a lost host when it was last to be terminated.
    EndingOnLostHost,
    /// That failed. oned shows such a VM as running, and only the cloud's administrator can remove it.
    Abandoned,
}

/// What one listing has changed.
#[derive(Default)]
pub struct Changes {
    pub in_states: bool,
    /// The VMs that hold quota are others now, or something that the file keeps has changed.
    pub in_vms: bool,
    /// VMs that have the number of another. oned makes one if something between repeats a request.
    pub twins: Vec<VmId>,
    /// The other clouds whose VMs the listing shows, since their tables name the same account.
    pub aliases: Vec<CloudName>,
}

impl Entry {
    fn new(pool: &PoolName, cloud: &CloudName) -> Self {
        let (pool, cloud) = (pool.clone(), cloud.clone());
        Self {
            pool,
            cloud,
            id: None,
            fate: Fate::Ordinary,
            controller: None,
            is_parked: false,
            asked_at: None,
            sent_at: None,
            seen: None,
            absences: 0,
        }
    }

    /// Whether the planner is to see it.
    pub fn counts(&self) -> bool {
        self.fate != Fate::Abandoned
    }

    fn take_in(&mut self, vm: &Vm, read_at: Moment, changes: &mut Changes) {
        let earlier = self.seen.take();
        let has_begun = self.asked_at.is_some_and(|at| read_at > at + TIME_TO_BEGIN);
        let is_back = earlier.as_ref().is_some_and(|earlier| earlier.state == VmState::ShuttingDown) || has_begun;
        if self.fate == Fate::EndingOnLostHost && matches!(vm.state, VmState::Running | VmState::Lost) && is_back {
            self.fate = Fate::Abandoned;
            changes.in_vms = true;
        }
        changes.in_vms |= self.id.replace(vm.id).is_none() || earlier.is_none();
        changes.in_states |= self.absences > 0 || earlier.as_ref() != Some(vm);
        self.seen = Some(vm.clone());
        self.absences = 0;
    }

    /// Says whether the entry is to be kept.
    fn note_absence(&mut self, read_at: Moment, changes: &mut Changes) -> bool {
        // A listing that began before the request had ended says nothing.
        let is_kept = match (self.id, self.asked_at) {
            (None, Some(ended)) => read_at.since(ended) < LATEST_EXPECTED,
            (Some(_), ended) if self.seen.is_some() || ended.is_some_and(|at| read_at > at) => {
                self.absences += 1;
                changes.in_states = true;
                changes.in_vms |= self.absences == 1;
                self.absences < ABSENCES_TO_FORGET
            }
            _ => true,
        };
        changes.in_vms |= !is_kept;
        is_kept
    }
}

impl Ledger {
    /// With no file, the listings give all but the numbers that were used. Unless the cluster `is_new`, those then start
    /// from the clock, which outruns any cluster's count of VMs.
    pub fn load(dir: &Path, caller: Caller, is_new: bool, now: Now) -> oneburst_appliance::Result<Self> {
        let path = dir.join(FILE);
        let mut ledger = caller.load(&Store::new(&path, VERSION, PRIVATE))?.unwrap_or_else(|| {
            if !is_new {
                tracing::warn!("{} is missing, so the VMs are taken from the clouds' listings", path.display());
            }
            let next = VmId(if is_new { 1 } else { now.wall.secs().saturating_sub(EPOCH).max(1 << 24) as u32 });
            Self { path: PathBuf::new(), next, vms: BTreeMap::new(), settings: BTreeMap::new() }
        });
        ledger.vms.values_mut().for_each(|entry| entry.asked_at = Some(now.steady));
        Ok(Self { path, ..ledger })
    }

    pub fn save(&self) -> oneburst_appliance::Result<()> {
        Store::new(&self.path, VERSION, PRIVATE).save(self)
    }

    pub fn count(&self, pool: &PoolName) -> u32 {
        self.vms.values().filter(|entry| entry.pool == *pool && entry.counts()).count() as u32
    }

    pub fn has_vms_in(&self, cloud: &CloudName) -> bool {
        self.vms.values().any(|entry| entry.cloud == *cloud)
    }

    pub fn rename_cloud(&mut self, old: &CloudName, new: &CloudName) {
        self.vms.values_mut().filter(|entry| entry.cloud == *old).for_each(|entry| entry.cloud = new.clone());
    }

    /// Records requests for that many VMs, and returns their numbers. None may be sent if this fails.
    pub fn record(&mut self, pool: &PoolName, cloud: &CloudName, vms: u32) -> oneburst_appliance::Result<Vec<VmId>> {
        let numbers: Vec<_> = (self.next.0..self.next.0 + vms).map(VmId).collect();
        self.next.0 += vms;
        self.vms.extend(numbers.iter().map(|number| (*number, Entry::new(pool, cloud))));
        self.save().inspect_err(|_| self.strike_out(&numbers)).map(|()| numbers)
    }

    /// Forgets requests that were not sent, or were refused.
    pub fn strike_out(&mut self, numbers: &[VmId]) {
        numbers.iter().for_each(|number| drop(self.vms.remove(number)));
    }

    /// Notes what a subpool's VMs are made from now, and returns the last VM that was made from anything else.
    pub fn note_settings(&mut self, subpool: Subpool, digest: String) -> Option<VmId> {
        let settings = self
            .settings
            .entry(subpool)
            .or_insert_with(|| RecipeDigest { digest: digest.clone(), changed_after: None });
        if settings.digest != digest {
            *settings = RecipeDigest { digest, changed_after: Some(VmId(self.next.0 - 1)) };
        }
        settings.changed_after
    }

    /// Takes in one cloud's whole listing, with the names that the VMs were made with.
    pub fn reconcile(&mut self, cluster: ServiceId, cloud: &CloudName, listed: &[Vm], read_at: Moment) -> Changes {
        let (mut changes, mut present) = (Changes::default(), BTreeSet::new());
        for vm in listed {
            let Some((pool, number)) = names::parse_worker(cluster, &vm.name) else { continue };
            self.next = self.next.max(VmId(number.0.saturating_add(1)));
            let entry =
                self.vms.entry(number).or_insert_with(|| Entry { asked_at: Some(read_at), ..Entry::new(&pool, cloud) });
            if entry.cloud != *cloud {
                if entry.id == Some(vm.id) && !changes.aliases.contains(&entry.cloud) {
                    changes.aliases.push(entry.cloud.clone());
                }
            } else if entry.id.is_none_or(|id| id == vm.id) {
                entry.take_in(vm, read_at, &mut changes);
                present.insert(number);
            } else {
                changes.twins.push(vm.id);
            }
        }
        self.vms.retain(|number, entry| {
            entry.cloud != *cloud || present.contains(number) || entry.note_absence(read_at, &mut changes)
        });
        changes
    }
}

#[cfg(test)]
mod tests {
    use oneburst_model::Time;

    use super::*;

    const CLUSTER: ServiceId = ServiceId(123_456_789);

    fn at(second: u64) -> Now {
        Now { wall: Time::from_secs(1_800_000_000 + second), steady: Moment(second * 1000) }
    }

    fn vm(id: u32, number: u32, state: VmState) -> Vm {
        let name = format!("oneburst-{CLUSTER}-worker-{number}");
        Vm {
            id: VmId(id),
            name,
            state,
            is_in_an_operation: false,
            address: None,
            ready: false,
            trouble: None,
            is_locked: false,
        }
    }

    fn load(dir: &Path, is_new: bool, second: u64) -> Ledger {
        Ledger::load(dir, Caller::Agent, is_new, at(second)).unwrap()
    }

    fn list(ledger: &mut Ledger, vms: &[Vm], second: u64) -> Changes {
        ledger.reconcile(CLUSTER, &"home".parse().unwrap(), vms, at(second).steady)
    }

    fn record_one(ledger: &mut Ledger) -> VmId {
        ledger.record(&"worker".parse().unwrap(), &"home".parse().unwrap(), 1).unwrap()[0]
    }

    #[test]
    fn a_request_that_was_recorded_counts_for_a_while_after_a_restart_and_its_number_never_comes_again() {
        let dir = tempfile::tempdir().unwrap();
        assert_eq!(record_one(&mut load(dir.path(), true, 0)), VmId(1));
        let mut ledger = load(dir.path(), false, 10);
        list(&mut ledger, &[], 39);
        assert_eq!(ledger.vms.len(), 1);
        list(&mut ledger, &[], 40);
        assert_eq!((ledger.vms.len(), record_one(&mut ledger)), (0, VmId(2)));

        list(&mut ledger, &[vm(70, 1, VmState::Pending)], 99);
        assert_eq!(ledger.vms[&VmId(1)].id, Some(VmId(70)), "a VM that comes later still is adopted");
    }

    #[test]
    fn a_second_vm_of_one_number_is_a_twin_and_one_of_another_name_is_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let mut ledger = load(dir.path(), true, 0);
        let other = Vm { name: "worker-1".to_owned(), ..vm(9, 1, VmState::Running) };
        let changes = list(&mut ledger, &[vm(7, 1, VmState::Running), vm(8, 1, VmState::Running), other], 1);
        assert_eq!((changes.twins, ledger.vms.len()), (vec![VmId(8)], 1));
    }

    #[test]
    fn a_vm_that_a_second_table_for_its_account_lists_is_no_twin_and_stays_in_its_cloud() {
        let dir = tempfile::tempdir().unwrap();
        let mut ledger = load(dir.path(), true, 0);
        let listed = [vm(7, 1, VmState::Running)];
        list(&mut ledger, &listed, 1);
        let changes = ledger.reconcile(CLUSTER, &"renamed".parse().unwrap(), &listed, at(2).steady);
        assert_eq!((changes.twins, changes.aliases), (vec![], vec!["home".parse().unwrap()]));
        assert_eq!(ledger.vms[&VmId(1)].cloud.as_str(), "home");
    }

    #[test]
    fn a_lost_vm_that_outlives_its_terminate_is_abandoned_across_a_restart() {
        let dir = tempfile::tempdir().unwrap();
        let mut ledger = load(dir.path(), true, 0);
        list(&mut ledger, &[vm(7, 1, VmState::Lost)], 1);
        ledger.vms.get_mut(&VmId(1)).unwrap().fate = Fate::EndingOnLostHost;
        ledger.save().unwrap();
        let mut ledger = load(dir.path(), false, 2);
        for (state, second, counts) in
            [(VmState::Lost, 3, true), (VmState::ShuttingDown, 9, true), (VmState::Running, 10, false)]
        {
            list(&mut ledger, &[vm(7, 1, state)], second);
            assert_eq!(ledger.vms[&VmId(1)].counts(), counts, "{state}");
        }
    }

    #[test]
    fn a_ledger_that_is_lost_gives_no_number_that_was_used() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join(FILE), "{\"version\":1,\"ne").unwrap();
        assert!(record_one(&mut load(dir.path(), false, 0)) > VmId(10_000_000));
    }

    #[test]
    fn version_1_opens_whole() {
        let dir = tempfile::tempdir().unwrap();
        let json = r#"{"version":1,"next":9,"vms":{"8":{"pool":"gpu","cloud":"home","id":70,"fate":"abandoned"}},"settings":{"gpu@home":{"digest":"d","changed_after":3}}}"#;
        std::fs::write(dir.path().join(FILE), json).unwrap();
        let ledger = load(dir.path(), false, 0);
        std::fs::remove_file(dir.path().join(FILE)).unwrap();
        ledger.save().unwrap();
        assert_eq!(std::fs::read_to_string(dir.path().join(FILE)).unwrap(), json);
    }
}
