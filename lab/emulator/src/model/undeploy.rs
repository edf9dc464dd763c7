//! Deleting a service: its roles go in the reverse of the order in which they came.

use oneburst_onegate::ServiceState::*;

use super::Service;
use super::oned::Oned;
use super::role::Goal;
use crate::{Refusal, VmAction};

impl Service {
    pub fn undeploy(&mut self, oned: &mut Oned, forced: bool) -> Result<(), Refusal> {
        if self.state == Done {
            return Err(Refusal::NoService(self.id));
        }
        if !forced && !matches!(self.state, Pending | Running | Warning | Undeploying | Hold) {
            return Err(Refusal::CannotUndeploy(self.state));
        }
        if forced {
            self.cancel_waits();
        }
        self.watched = false;
        // With no role left to start on, OneFlow drops its record at once, whatever still runs.
        self.state = if self.next_to_go().is_some() { Undeploying } else { Done };
        self.undeploy_next_roles(oned);
        Ok(())
    }

    pub(super) fn undeploy_next_roles(&mut self, oned: &mut Oned) {
        while let Some(index) = self.next_to_go() {
            let role = &mut self.roles[index];
            role.state = Undeploying;
            let listed = role.nodes.len();
            let cardinality = role.spec.cardinality as usize;
            // OneFlow ends the difference between the two, and counts a negative one from the end of its list. So a
            // role that failed halfway through a scale leaves VMs behind.
            let count =
                if listed > cardinality { listed - cardinality } else { (2 * listed).saturating_sub(cardinality) };
            let ending = role.terminate_oldest(oned, count);
            self.wait_for_end(oned, index, Goal::Undeploy, ending);
        }
        if self.roles.iter().all(|role| role.state == Done) {
            self.state = Done;
        }
    }

    /// OneFlow retries a VM that has failed. oned refuses that to an ordinary owner, so it then terminates the VM, which
    /// in that state deletes its disks.
    pub(super) fn recover_undeploy(&mut self, oned: &mut Oned, index: usize) {
        let role = &self.roles[index];
        let mut end =
            |id| (role.is_administrators() && oned.act(id, VmAction::Retry).is_ok()) || role.terminate(oned, id);
        let refused = role.ids().into_iter().filter(|id| !end(*id)).count();
        let ending = (refused == 0).then(|| role.ids());
        self.wait_for_end(oned, index, Goal::Undeploy, ending);
    }

    fn next_to_go(&self) -> Option<usize> {
        let is_needed = |name: &String| {
            self.straight && self.roles.iter().any(|child| child.state != Done && child.spec.parents.contains(name))
        };
        let has_begun = |state| matches!(state, Undeploying | FailedUndeploying | Done);
        self.roles.iter().position(|role| !has_begun(role.state) && !is_needed(&role.spec.name))
    }
}
