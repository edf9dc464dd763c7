//! What a provider tells the planner: which VMs it has, and what it can take now. The planner reads no more of a cloud.
//!
//! Every text here is the provider's own wording, which the planner only quotes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::Serialize;

use crate::{CloudName, Moment, PoolName, ServiceId, VmId, VmState};

#[derive(Clone, Debug, PartialEq)]
pub struct Listing {
    /// When the request was sent. What the listing says held at some moment after that.
    pub read_at: Moment,
    /// The id that this cluster's nodes are tagged with.
    pub service: ServiceId,
    /// What is read, as messages name it.
    pub source: &'static str,
    /// False if an entry could not be read, so that a VM or a role may exist without being listed.
    pub complete: bool,
    /// Every role but the controller's, by name. The planner decides which of them are pools.
    pub roles: BTreeMap<String, Role>,
    /// The records of those VMs that have been read.
    pub details: BTreeMap<VmId, VmDetail>,
    pub intake: Intake,
    /// The provider's state, as `status` shows it.
    pub state_name: String,
    /// Empty with a provider that does not tell clouds apart.
    pub clouds: BTreeMap<CloudName, Cloud>,
    pub abilities: Abilities,
    pub leftovers: Vec<Leftover>,
}

/// What a provider does that not every provider can.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Abilities {
    /// It numbers the VMs itself. So it lists a VM from the moment at which that is asked for, the number names the
    /// VM's node, and the cloud knows the VM by another id.
    pub numbers_vms: bool,
    /// It makes a role of each pool in the cluster file, and has no other roles.
    pub makes_roles: bool,
}

/// A VM that the cluster has caused, and that is in no role: one that a repeated request has made, or an abandoned one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leftover {
    pub cloud: CloudName,
    /// The cloud's own id for the VM.
    pub id: u32,
    /// The reason to give for terminating it.
    pub reason: &'static str,
}

impl Listing {
    pub fn place_of(&self, vm: VmId) -> Option<&Place> {
        self.details.get(&vm)?.place.as_ref()
    }

    /// A VM as messages name it: by the id that OpenNebula's own commands take.
    pub fn name_of(&self, vm: VmId) -> String {
        match self.place_of(vm) {
            Some(Place { cloud, id: Some(id), .. }) => format!("VM {id} of cloud {cloud}"),
            _ if self.abilities.numbers_vms => format!("VM of worker number {vm}"),
            _ => format!("VM {vm}"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cloud {
    /// Why the cloud cannot be read now. Its VMs are then listed as they were last seen.
    pub error: Option<String>,
    pub offers: BTreeMap<PoolName, Offer>,
}

/// What a cloud has for one pool.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    /// `None` where no limit is known.
    pub allowance: Option<Allowance>,
    /// The pool's VMs up to this one were made from other settings than it has now.
    pub changed_after: Option<VmId>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Allowance {
    /// How many more VMs the cloud would give.
    pub vms: u32,
    /// What keeps it from giving more, as a clause.
    pub cause: String,
    /// The pools whose parked VMs would hold some of that.
    pub shared_with: Vec<PoolName>,
}

/// Whether the cause of a failed request is that the cloud has no host, address, quota or disk space left. It goes by
/// oned's words for those, and by the planner's for a VM that stayed pending.
pub fn is_lack_of_room(cause: &str) -> bool {
    let cause = cause.to_ascii_lowercase();
    ["not placed on a host", "ip/mac lease", "quota", "not enough space"].iter().any(|words| cause.contains(words))
}

/// Where a VM is, with a provider that numbers VMs itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Place {
    pub cloud: CloudName,
    /// The cloud's own id for the VM. `None` while the request for it is unanswered.
    #[serde(rename = "cloud_vm")]
    pub id: Option<u32>,
    /// Whether a lock keeps the VM from being terminated.
    #[serde(skip)]
    pub is_locked: bool,
}

/// A set of VMs that are made alike.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Role {
    pub vms: Vec<VmId>,
    /// Set if the provider cannot grow the role by only a few VMs.
    pub least_growth: Option<LeastGrowth>,
    /// The VMs that keep the provider from taking requests, for any role.
    pub blockers: Vec<Blocker>,
    /// Set if the provider takes no request until a VM of this role has started.
    pub needs_start: Option<StartNeeded>,
    /// The VMs that have been told to stay out of the cluster, since they are parked or about to be.
    pub parked: BTreeSet<VmId>,
    /// The VMs whose context or attributes in the cloud are not what the controller would write now.
    pub stale_records: BTreeSet<VmId>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LeastGrowth {
    pub vms: u32,
    pub explanation: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Blocker {
    pub vm: VmId,
    pub remedy: Remedy,
    /// What is the matter, as in "VM 7 ...".
    pub symptom: &'static str,
    /// The reason to give for the step that applies the remedy.
    pub reason: &'static str,
}

/// What would end a VM's hold on the provider. The planner applies it only where that is safe and worth while.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// Tell the provider to stop waiting for the VM, which is harmless to the VM.
    MarkReady,
    /// Terminate the VM, which no host has room for.
    Withdraw,
    PowerOn,
    /// Only a person can help.
    None,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StartNeeded {
    /// The reason to give for restarting a VM.
    pub reason: &'static str,
}

/// Whether the provider takes a request for more VMs now.
#[derive(Clone, Debug, PartialEq)]
pub enum Intake {
    /// It takes requests, for this many pools at a time.
    Open { requests_at_once: usize },
    /// It takes none for now, and that passes by itself. `wait` goes on from "Needs 2 VMs, and ...".
    Busy { wait: &'static str },
    /// It takes none until each role that [needs a start](Role::needs_start) has had one. `last_resort` is what a
    /// person must do where there is no VM to start.
    AwaitsStart { cause: &'static str, last_resort: &'static str },
    /// It takes none until a person follows `advice`. `refusal` explains the request that it refused last.
    Blocked { advice: String, refusal: Option<&'static str> },
    /// The cluster is being taken down, so VMs that go are not to be replaced.
    Closing { advice: String },
}

/// One VM's own record.
#[derive(Clone, Debug, PartialEq)]
pub struct VmDetail {
    pub read_at: Moment,
    pub state: VmState,
    /// Whether the VM, or anyone on its behalf, has told the provider that it is up.
    pub ready: bool,
    /// Whether our worker agent has ever reported from it.
    pub runs_worker_agent: bool,
    /// See [`VmState::is_in_an_operation`].
    pub is_in_an_operation: bool,
    /// The scheduler's message, or what else the cloud shows of the VM's trouble.
    pub note: Option<String>,
    /// What the scheduler's message means. It says nothing of a VM that is not pending.
    pub placement: Placement,
    pub place: Option<Place>,
    /// The addresses that the cloud has leased to it.
    pub addresses: Vec<IpAddr>,
}

/// Why a pending VM has no host yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// It waits for its turn: a host has room for it, or the scheduler has yet to look at it.
    Queued,
    /// The scheduler has passed it over, and does not say whether for want of room or of time.
    Unexplained,
    /// No host has room for it.
    TurnedDown,
}
