//! The scheduler: when a pending VM gets a host, and what it is told while it has none.

use oneburst_model::VmId;

use super::oned::Oned;
use super::vm::Phase;
use crate::Fault;

impl Oned {
    /// Hands a VM to the scheduler.
    pub(super) fn queue(&mut self, id: VmId) {
        let delay = self.settings.scheduler_delay;
        self.enter(id, Phase::Pending, Some(delay).filter(|delay| !delay.is_zero()));
        if delay.is_zero() {
            self.place(id);
        }
    }

    pub(super) fn place(&mut self, id: VmId) {
        let role = self.record(id).role.clone();
        // Of all that requirements can say, only this is understood.
        let requirements = self.record(id).attributes.text("SCHED_REQUIREMENTS").unwrap_or_default().to_owned();
        let host = (0..self.settings.hosts).find(|host| requirements != format!("ID != {host}"));
        let reason = if host.is_none() || !self.faults.has_room(Fault::NoCapacity, &role, id) {
            if self.record(id).attributes.contains("SCHED_REQUIREMENTS") {
                "Cannot dispatch VM: No host meets SCHED_REQUIREMENTS"
            } else {
                "[HOST] Not enough CPU on hosts: 0"
            }
        } else if self.being_deployed.is_some() {
            "[HOST] Dispatch limit reached on hosts: 0"
        } else {
            self.faults.admit(Fault::NoCapacity, &role, id);
            self.record(id).attributes.remove("SCHED_MESSAGE");
            self.record(id).host = host.unwrap_or_default();
            self.being_deployed = self.settings.is_scheduler_paced.then_some(id);
            return self.begin_prolog(id);
        };
        self.unplaced.insert(id);
        let attributes = &mut self.record(id).attributes;
        if !attributes.text("SCHED_MESSAGE").is_some_and(|message| message.ends_with(reason)) {
            attributes.set_dated("SCHED_MESSAGE", reason);
        }
    }

    /// Tries again to place the VMs that wait, oldest first.
    pub(super) fn schedule(&mut self) {
        for id in self.unplaced.clone() {
            self.place(id);
        }
    }

    /// A paced scheduler begins its next round when the VM of the last one runs, or has failed.
    pub(super) fn follow_deployment(&mut self, id: VmId, phase: Phase) {
        if self.being_deployed == Some(id) && !matches!(phase, Phase::Prolog(_) | Phase::Booting) {
            self.being_deployed = None;
            self.schedule();
        }
    }
}
