//! OneFlow's rules: when it takes a scale, what keeps it from that, and what ends each such state.
//!
//! [`Service::listing`] says that in the planner's neutral terms. Nothing here does I/O, so that the controller's
//! provider and the simulation share it.
//!
//! A pool shrinks by terminating chosen VMs. Its cardinality is never lowered, because OneFlow would end the oldest
//! VMs, jobs and all.

use std::collections::BTreeMap;

use oneburst_model::cloud::{self, Blocker, Intake, LeastGrowth, Listing, Placement, Remedy, StartNeeded, VmDetail};
use oneburst_model::{Moment, ServiceId, VmId, VmState, count};

use crate::ServiceState;

/// A service as OneGate showed it.
#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    /// When the request was sent.
    pub read_at: Moment,
    pub id: ServiceId,
    pub state: ServiceState,
    /// False if an entry could not be read.
    pub complete: bool,
    /// Every role but the controller's.
    pub roles: BTreeMap<String, Role>,
    pub details: BTreeMap<VmId, VmDetail>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Role {
    pub state: ServiceState,
    /// What OneFlow was last asked for. A failed scale or a dead VM makes it differ from the number of `vms`.
    pub cardinality: u32,
    pub vms: Vec<VmId>,
}

impl Service {
    pub fn listing(&self) -> Listing {
        Listing {
            read_at: self.read_at,
            service: self.id,
            source: "OneGate",
            complete: self.complete,
            roles: self.roles.iter().map(|(name, role)| (name.clone(), self.describe(name, role))).collect(),
            details: self.details.clone(),
            intake: self.intake(),
            abilities: Default::default(),
            leftovers: Vec::new(),
            state_name: self.state.to_string(),
            clouds: BTreeMap::new(),
        }
    }

    /// Whether OneFlow waits for new VMs to report READY.
    pub fn is_scaling(&self) -> bool {
        matches!(self.state, ServiceState::Scaling | ServiceState::Deploying)
    }

    /// Whether a scale of `role` to `to` would add just the VMs that were planned when it listed `from`.
    ///
    /// A scale names a total. After someone else's it could be a smaller one, and OneFlow would end the oldest VMs. And
    /// one to the present cardinality switches OneFlow's watchdog off.
    pub fn takes_scale(&self, role: &str, from: u32, to: u32) -> bool {
        let is_as_planned = |role: &Role| role.vms.len() == from as usize && role.cardinality < to;
        self.complete && self.state == ServiceState::Running && self.roles.get(role).is_some_and(is_as_planned)
    }

    /// The service's owner may run `oneflow recover`, but OneFlow recovers a service in WARNING for no one.
    fn intake(&self) -> Intake {
        let Self { id, state, .. } = *self;
        let look = || format!("OneFlow is in {state} and takes no scale; see `oneflow show {id}`");
        match state {
            ServiceState::Running => Intake::Open { requests_at_once: 1 },
            ServiceState::Scaling | ServiceState::Deploying => {
                Intake::Busy { wait: "waits for OneFlow to finish another request" }
            }
            ServiceState::Cooldown => Intake::Busy { wait: "waits out OneFlow's cooldown, which is best set to 0" },
            ServiceState::Warning => Intake::AwaitsStart {
                cause: "OneFlow is in WARNING and takes no scale",
                last_resort: "the cloud's administrator must run `systemctl restart opennebula-flow` on the front-end",
            },
            ServiceState::FailedScaling | ServiceState::FailedDeploying => Intake::Blocked {
                advice: format!(
                    "OneFlow is in {state} and takes no scale: it had no free lease or quota for a VM, or a boot \
                     failed. An administrator must make room and run `oneflow recover {id}`, which the service's \
                     owner may; only more quota or addresses take the cloud's administrator"
                ),
                refusal: (state == ServiceState::FailedScaling)
                    .then_some("OneFlow could not make the VMs, for want of a lease or of quota"),
            },
            ServiceState::Undeploying | ServiceState::FailedUndeploying | ServiceState::Done => {
                Intake::Closing { advice: look() }
            }
            ServiceState::Pending | ServiceState::Hold | ServiceState::Other(_) => {
                Intake::Blocked { advice: look(), refusal: None }
            }
        }
    }

    fn describe(&self, name: &str, role: &Role) -> cloud::Role {
        let listed = role.vms.len() as u32;
        // OneFlow makes as many VMs as a new cardinality exceeds its list by, and that must be above the present one.
        let least_growth = (self.state == ServiceState::Running && role.cardinality > listed).then(|| LeastGrowth {
            vms: role.cardinality - listed + 1,
            explanation: format!(
                "role {name} has {} but a cardinality of {}, so it grows only past that",
                count(listed, "VM"),
                role.cardinality
            ),
        });
        let start = StartNeeded { reason: "OneFlow leaves WARNING only when a VM of this role starts" };
        cloud::Role {
            vms: role.vms.clone(),
            least_growth,
            blockers: role.vms.iter().filter_map(|vm| self.blocker(*vm)).collect(),
            needs_start: (role.state == ServiceState::Warning).then_some(start),
            ..cloud::Role::default()
        }
    }

    fn blocker(&self, vm: VmId) -> Option<Blocker> {
        let detail = self.details.get(&vm)?;
        let blocker = |remedy, symptom, reason| Some(Blocker { vm, remedy, symptom, reason });
        match detail.state {
            // OneFlow stays in SCALING until every new VM is READY. A VM that does not run yet is never marked: if its
            // boot then failed, the service could be stuck in WARNING for good.
            VmState::Running if self.is_scaling() && !detail.ready => {
                blocker(Remedy::MarkReady, "has not reported READY", "it runs, and another request waits for OneFlow")
            }
            VmState::Pending if self.is_scaling() && detail.placement == Placement::TurnedDown => {
                blocker(Remedy::Withdraw, "is not placed on a host", "holds up another pool")
            }
            // It holds the service in WARNING, and terminating it would not end that.
            VmState::PoweredOff => {
                blocker(Remedy::PowerOn, "is powered off", "while it is powered off, OneFlow takes no scale")
            }
            VmState::BootFailure => blocker(Remedy::None, "failed to boot", ""),
            VmState::Lost => blocker(Remedy::None, "is on a host that was lost", ""),
            _ => None,
        }
    }
}
