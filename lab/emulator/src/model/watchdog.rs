//! What OneFlow does unasked: its watchdog, its autoscaler, and catching up after a restart.

use std::time::Duration;

use oneburst_model::VmId;
use oneburst_onegate::ServiceState::*;

use super::Service;
use super::oned::Oned;
use super::vm::{Phase, Rest};

impl Service {
    /// Starts watching, and goes through every VM as if it had just entered its state.
    pub(super) fn watch(&mut self, oned: &Oned) {
        self.watched = true;
        for index in 0..self.roles.len() {
            for id in self.roles[index].ids() {
                self.judge(index, id, oned.phase(id));
            }
        }
    }

    pub(super) fn watchdog_hears(&mut self, oned: &Oned, id: VmId, phase: Phase) {
        if self.watched
            && let Ok(vm) = oned.vm(id)
            && vm.service == Some(self.id)
            // OneFlow joins every ROLE_NAME in the event, and so looks for a role such as `workerworker`.
            && vm.variables.get("ROLE_NAME").is_none_or(String::is_empty)
            && let Ok(index) = self.find_role(&vm.role)
        {
            self.judge(index, id, phase);
        }
    }

    /// The latest event decides the state of a role, whatever its other VMs do. A VM that ends leaves it as it is.
    fn judge(&mut self, index: usize, id: VmId, phase: Phase) {
        let role = &mut self.roles[index];
        match phase {
            Phase::At(Rest::Poweroff) | Phase::Unknown => self.set_state(index, Warning),
            _ if phase.is_a_failure() => self.set_state(index, Warning),
            Phase::Running => self.clear_warning(index),
            Phase::DONE if role.nodes.iter().any(|node| node.id == id) => {
                role.nodes.retain(|node| node.id != id);
                role.spec.cardinality = role.spec.cardinality.saturating_sub(1);
            }
            _ => {}
        }
    }

    fn clear_warning(&mut self, index: usize) {
        self.roles[index].state = Running;
        if self.all_roles_run() {
            self.state = Running;
        }
    }

    /// What a freshly started oneflow-server does.
    pub(super) fn catch_up(&mut self, oned: &mut Oned) {
        if matches!(self.state, Deploying | Scaling | Cooldown) {
            // These states can always be recovered.
            let _ = self.recover(oned);
        }
        if matches!(self.state, Running | Warning) && !self.is_locked() {
            // An empty role is judged nowhere else, which is why only a restart ends its WARNING.
            for index in 0..self.roles.len() {
                if self.roles[index].nodes.is_empty() {
                    self.clear_warning(index);
                }
            }
            self.watch(oned);
        }
    }

    pub(super) fn restore_minimums(&mut self, oned: &mut Oned) {
        for index in 0..self.roles.len() {
            let spec = &mut self.roles[index].spec;
            if let Some(min) = spec.min_vms.filter(|min| spec.cardinality < *min && self.state == Running) {
                // OneFlow stores the cooldown of this scale in the role, for good.
                spec.cooldown = Duration::ZERO;
                let name = spec.name.clone();
                // If another role got there first, this one has its turn in the next round.
                let _ = self.scale(oned, &name, min.into());
            }
        }
    }
}
