//! Which VMs belong to the cluster.
//!
//! The cloud's listings decide that. The roster is also saved, so that a controller which starts while the cloud is down
//! still lets its VMs connect, and takes none of them out of the others' hosts or firewalls.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use oneburst_appliance::firewall::Members;
use oneburst_model::cloud::Listing;
use oneburst_model::{CloudName, Moment, PoolName, ServiceId, VmId, VmState};
use oneburst_slurm::NodeName;
use serde::{Deserialize, Serialize};

use super::Table;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    /// `None` until the cloud has been listed once. Until then the members are unknown.
    pub(super) service: Option<ServiceId>,
    pub(super) members: BTreeMap<VmId, Member>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Member {
    pub pool: PoolName,
    pub cloud: Option<CloudName>,
    pub is_parked: bool,
    /// Whether the cloud says that the VM is powered off or suspended.
    pub is_off: bool,
    /// Set from when its jobs were to be requeued although it might still run them, until it has booted again.
    #[serde(default)]
    pub is_fenced: bool,
    /// Its line in the hosts files. No two members share a name or an address.
    pub host: Option<Host>,
    /// All of its addresses, as it has reported them.
    pub addresses: Members,
    /// Set for a VM that was there before the roster was, until it connects. Its agent may be from a release that cannot,
    /// so its addresses are taken from the cloud.
    pub is_inherited: bool,
    /// The SHA-256 of its OneGate token, once OneGate has accepted that.
    token_digest: Option<String>,
    /// When OneGate accepted the token. A listing from before then may lack the VM.
    #[serde(skip)]
    admitted_at: Option<Moment>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Host {
    pub name: NodeName,
    pub address: Ipv4Addr,
}

impl Member {
    fn new(pool: PoolName, is_inherited: bool) -> Self {
        Self {
            pool,
            cloud: None,
            is_parked: false,
            is_off: false,
            is_fenced: false,
            host: None,
            addresses: Members::new(),
            is_inherited,
            token_digest: None,
            admitted_at: None,
        }
    }
}

impl Table {
    /// `None` while it is unknown.
    pub fn roster(&self) -> Option<&Roster> {
        self.roster.service.map(|_| &self.roster)
    }

    pub fn service(&self) -> Option<ServiceId> {
        self.roster.service
    }

    pub fn is_member(&self, vm: VmId) -> bool {
        self.roster.members.contains_key(&vm)
    }

    pub fn knows_token(&self, vm: VmId, digest: &str) -> bool {
        self.roster.members.get(&vm).is_some_and(|member| member.token_digest.as_deref() == Some(digest))
    }

    /// Takes a VM that OneGate has just shown to be in the service.
    pub fn admit(&mut self, vm: VmId, pool: PoolName, token_digest: String, now: Moment) {
        self.news.cloud |= !self.is_member(vm);
        let member = self.roster.members.entry(vm).or_insert_with(|| Member::new(pool, false));
        member.token_digest = Some(token_digest);
        member.admitted_at = Some(now);
    }

    pub fn fence(&mut self, vm: VmId) {
        if let Some(member) = self.roster.members.get_mut(&vm) {
            member.is_fenced = true;
            self.is_revision_due = true;
            self.wake(vm);
        }
    }

    pub(super) fn is_fenced(&self, vm: VmId) -> bool {
        self.roster.members.get(&vm).is_some_and(|member| member.is_fenced)
    }

    pub fn fenced_addresses(&self) -> BTreeSet<Ipv4Addr> {
        let fenced = self.roster.members.values().filter(|member| member.is_fenced);
        fenced.filter_map(|member| Some(member.host.as_ref()?.address)).collect()
    }

    pub fn follow_cloud(&mut self, listing: &Listing) {
        let is_first = self.roster.service.is_none();
        let mut unlisted = std::mem::take(&mut self.roster.members);
        if self.roster.service.replace(listing.service) != Some(listing.service) {
            // A new deployment on the same disks, whose VMs may have the same numbers.
            unlisted.clear();
        }
        for (name, role) in &listing.roles {
            let Ok(pool) = name.parse::<PoolName>() else { continue };
            for vm in &role.vms {
                let detail = listing.details.get(vm);
                let state = detail.map(|detail| detail.state);
                if state == Some(VmState::Done) {
                    continue;
                }
                let mut member = unlisted.remove(vm).unwrap_or_else(|| Member::new(pool.clone(), is_first));
                member.cloud = listing.place_of(*vm).map(|place| place.cloud.clone());
                member.is_off = matches!(state, Some(VmState::PoweredOff | VmState::Parked));
                member.is_fenced &= state != Some(VmState::PoweredOff);
                if member.is_parked != role.parked.contains(vm) {
                    member.is_parked = !member.is_parked;
                    self.note_parking_changed(*vm);
                }
                if member.is_inherited
                    && let Some(detail) = detail.filter(|detail| detail.state == VmState::Running)
                {
                    member.addresses = detail.addresses.iter().copied().collect();
                }
                self.roster.members.insert(*vm, member);
            }
        }
        unlisted.retain(|_, member| member.admitted_at.is_some_and(|admitted_at| admitted_at >= listing.read_at));
        self.roster.members.append(&mut unlisted);

        let members = &self.roster.members;
        self.callers.retain(|vm, _| members.contains_key(vm));
        self.suspects.retain(|vm, _| members.contains_key(vm));
        self.lagging.retain(|vm| members.contains_key(vm));
        for (vm, connection) in &self.connections {
            if !members.contains_key(vm) {
                connection.wake();
            }
        }
        self.is_revision_due = true;
        self.note_new_reading();
    }
}
