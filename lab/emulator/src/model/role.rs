//! A role of a OneFlow service, and its wait for VMs to come or go.

use std::collections::BTreeSet;

use oneburst_model::VmId;
use oneburst_onegate::ServiceState;
use tokio::time::Instant;

use super::MIN_INTERVAL;
use super::oned::{Event, Oned};
use super::vm::Phase;
use crate::{NodeInfo, RoleSpec, VmAction};

pub struct Role {
    /// The role's template, with the current cardinality.
    pub spec: RoleSpec,
    pub state: ServiceState,
    pub nodes: Vec<NodeInfo>,
    /// Counts on through every VM that the role ever tried to create.
    pub next_number: u32,
    /// What `recover` would take up again.
    pub goal: Goal,
    pub wait: Option<Wait>,
    pub cooldown_ends: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    Deploy,
    Grow,
    Shrink,
    Undeploy,
}

impl Role {
    pub fn new(spec: RoleSpec) -> Self {
        let state = ServiceState::Pending;
        Self { spec, state, nodes: Vec::new(), next_number: 0, goal: Goal::Deploy, wait: None, cooldown_ends: None }
    }

    pub fn ids(&self) -> Vec<VmId> {
        self.nodes.iter().map(|node| node.id).collect()
    }

    /// Terminates the oldest VMs down to the cardinality, whether or not others are dead already.
    pub fn terminate_surplus(&self, oned: &mut Oned) -> Option<Vec<VmId>> {
        self.terminate_oldest(oned, self.nodes.len().saturating_sub(self.spec.cardinality as usize))
    }

    /// Returns the VMs to wait for, or `None` if oned has refused to end one of them.
    pub fn terminate_oldest(&self, oned: &mut Oned, count: usize) -> Option<Vec<VmId>> {
        let mut oldest = self.ids();
        oldest.truncate(count);
        let refused = oldest.iter().filter(|id| !self.terminate(oned, **id)).count();
        (refused == 0).then_some(oldest)
    }

    /// OneFlow acts as the service's owner. It falls back on a delete, which works in every state and loses the disks,
    /// and which oned allows only to an administrator.
    pub fn terminate(&self, oned: &mut Oned, id: VmId) -> bool {
        oned.act(id, VmAction::Terminate).is_ok()
            || oned.act(id, VmAction::TerminateHard).is_ok()
            || (self.is_administrators() && oned.delete(id).is_ok())
    }

    pub fn is_administrators(&self) -> bool {
        self.spec.owner == 0
    }
}

/// What ends the wait for one VM, besides its coming to rest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sign {
    Ready,
    Running,
    Nothing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Success,
    Failure,
}

/// OneFlow listens for good news, and looks for failures only at the start and after each silence.
pub struct Wait {
    /// Every VM that it is about.
    pub vms: Vec<VmId>,
    sign: Sign,
    open: BTreeSet<VmId>,
    failed: bool,
    pub deadline: Instant,
}

impl Wait {
    pub fn new(vms: Vec<VmId>, sign: Sign, oned: &Oned) -> Self {
        let mut wait = Self { open: vms.iter().copied().collect(), vms, sign, failed: false, deadline: oned.now };
        wait.look(oned);
        wait
    }

    /// A failure seen at the start is forgiven if the other VMs come up before the first silence.
    pub fn is_over(&self) -> bool {
        self.open.is_empty()
    }

    pub fn hear(&mut self, oned: &Oned, event: &Event) {
        let heard = match *event {
            // A write to any VM of the cloud counts as news, so a busy one puts off the verdict for ever.
            Event::Updated { vm, ready } if self.sign == Sign::Ready => {
                if ready {
                    self.open.remove(&vm);
                }
                true
            }
            Event::Entered(vm, Phase::At(_)) => self.open.remove(&vm),
            Event::Entered(vm, Phase::Running) if self.sign == Sign::Running => self.open.remove(&vm),
            _ => false,
        };
        if heard {
            self.listen(oned);
        }
    }

    /// The verdict after a silence, unless it is to wait on.
    pub fn time_out(&mut self, oned: &Oned) -> Option<Outcome> {
        self.look(oned);
        if self.failed { Some(Outcome::Failure) } else { self.is_over().then_some(Outcome::Success) }
    }

    fn look(&mut self, oned: &Oned) {
        let is_ready = |id| oned.vm(id).is_ok_and(|vm| vm.attributes.text("READY") == Some("YES"));
        self.open.retain(|&id| match oned.phase(id) {
            Phase::At(_) => false,
            _ if self.sign == Sign::Ready && is_ready(id) => false,
            Phase::Running => self.sign != Sign::Running,
            phase if phase.is_a_failure() => {
                self.failed = true;
                false
            }
            _ => true,
        });
        self.listen(oned);
    }

    fn listen(&mut self, oned: &Oned) {
        self.deadline = oned.now + oned.settings.wait_timeout.max(MIN_INTERVAL);
    }
}
