//! A VM's life cycle: which actions each state allows, and what the host's answers lead to.

use oneburst_model::VmId;

use super::oned::Oned;
use super::vm::{Phase, Rest};
use crate::{Fault, HostCommand, HostEvent, Refusal, VmAction};

/// The number of a delete in a VM's history.
const DELETE_ACTION: u8 = 13;

impl Oned {
    pub fn act(&mut self, id: VmId, action: VmAction) -> Result<(), Refusal> {
        use {Phase::*, VmAction::*};
        let graceful = matches!(action, Terminate | Poweroff | Reboot | Undeploy);
        match (action, self.vm(id)?.phase) {
            (Terminate | TerminateHard, Running | Unknown) | (TerminateHard, Entering(Rest::Done)) => {
                self.stop_guest(id, Rest::Done, graceful);
            }
            (Terminate | TerminateHard, At(rest)) if rest != Rest::Done && self.has_disks_to_copy_back(id) => {
                self.come_to_rest(id, Rest::Done);
            }
            (Terminate | TerminateHard, Hold | Pending | Phase::DONE) => return self.delete(id),
            (Terminate | TerminateHard, At(_)) => self.finish(id),
            (Terminate | TerminateHard, phase) if phase.is_a_failure() => return self.delete(id),
            (Poweroff | PoweroffHard, Running | Unknown) | (PoweroffHard, Entering(Rest::Poweroff)) => {
                self.stop_guest(id, Rest::Poweroff, graceful);
            }
            (Undeploy | UndeployHard, Running | Unknown) | (UndeployHard, Entering(Rest::Undeployed)) => {
                self.stop_guest(id, Rest::Undeployed, graceful);
            }
            (Undeploy | UndeployHard, At(Rest::Poweroff)) => self.come_to_rest(id, Rest::Undeployed),
            (Suspend, Running) => self.stop_guest(id, Rest::Suspended, false),
            (Stop, Running) => self.stop_guest(id, Rest::Stopped, false),
            (Stop, At(Rest::Suspended)) => self.come_to_rest(id, Rest::Stopped),
            (Reboot | RebootHard, Running) => {
                if !(graceful && self.affects(Fault::ShutdownIgnored, id)) {
                    self.record(id).rebooting = true;
                    self.command(if graceful { HostCommand::Shutdown(id) } else { HostCommand::Destroy(id) });
                }
            }
            (Resume, from @ (At(Rest::Poweroff | Rest::Suspended) | Unknown)) => {
                self.boot(id);
                self.record(id).resumed_from = Some(from);
            }
            (Retry, BootFailure) => self.boot(id),
            (Retry, PrologFailure(_)) => self.begin_prolog(id),
            (Retry, EpilogFailure(goal)) => self.come_to_rest(id, goal),
            (Resume, At(Rest::Stopped | Rest::Undeployed)) => self.queue(id),
            (_, phase) => return Err(Refusal::WrongState { vm: id, action, state: phase.on_the_wire().2 }),
        }
        if let Some(number) = action.number_in_history() {
            self.record(id).action = number;
        }
        Ok(())
    }

    /// Ends a VM without waiting for its host, and without copying its disks back. Only if it was ACTIVE do its images
    /// show that, by going to ERROR.
    pub fn delete(&mut self, id: VmId) -> Result<(), Refusal> {
        if self.vm(id)?.phase != Phase::DONE {
            if self.is_active(id) {
                self.spoil_disks_of(id);
                self.record(id).action = DELETE_ACTION;
            }
            self.cancel_copy(id);
            self.finish(id);
        }
        Ok(())
    }

    /// Makes a VM DONE, and has its host clear it away.
    pub(super) fn finish(&mut self, id: VmId) {
        self.enter(id, Phase::DONE, None);
        if self.record(id).deployed {
            self.command(HostCommand::Destroy(id));
        } else {
            self.free_leases(id);
            self.discard_host_copies(id);
        }
    }

    pub(super) fn boot(&mut self, id: VmId) {
        if self.affects(Fault::BootFailure, id) {
            self.enter(id, Phase::Booting, Some(self.settings.failure_delay));
        } else {
            self.enter(id, Phase::Booting, None);
            self.start_guest(id);
        }
    }

    fn start_guest(&mut self, id: VmId) {
        self.record(id).deployed = true;
        if let Ok(vm) = self.vm(id) {
            self.command(HostCommand::Boot(vm.spec(&self.settings)));
        }
    }

    fn stop_guest(&mut self, id: VmId, goal: Rest, graceful: bool) {
        let ignored = graceful && self.affects(Fault::ShutdownIgnored, id);
        let (limit, command) = if ignored || (goal == Rest::Done && self.affects(Fault::TerminateFails, id)) {
            (Some(self.settings.failure_delay), None)
        } else if graceful {
            (Some(self.settings.shutdown_timeout), Some(HostCommand::Shutdown(id)))
        } else if goal == Rest::Suspended {
            (None, Some(HostCommand::Suspend(id)))
        } else {
            (None, Some(HostCommand::Destroy(id)))
        };
        self.enter(id, Phase::Entering(goal), limit);
        if let Some(command) = command {
            self.command(command);
        }
    }

    pub fn report(&mut self, id: VmId, event: HostEvent) {
        use Phase::*;
        if event != HostEvent::Running && matches!(self.phase(id), SavingDisk(None) | BackingUp(None)) {
            self.cancel_copy(id);
        }
        let Ok(phase) = self.vm(id).map(|vm| vm.phase) else { return };
        self.record(id).lost = event == HostEvent::Lost;
        match (event, phase) {
            (HostEvent::Running, Booting | Unknown) => self.enter(id, Running, None),
            (HostEvent::BootFailed | HostEvent::Lost, Booting) => self.fail_boot(id),
            (HostEvent::Stopped, Running) if self.record(id).rebooting => {
                self.record(id).rebooting = false;
                self.start_guest(id);
            }
            // A guest that does not come back from a reboot has, as far as oned can tell, switched itself off.
            (HostEvent::Stopped | HostEvent::BootFailed, Running | Unknown) => self.enter(id, At(Rest::Poweroff), None),
            (HostEvent::Stopped, Entering(goal)) => self.come_to_rest(id, goal),
            (HostEvent::Lost, Running) => self.enter(id, Unknown, None),
            (HostEvent::Lost, Entering(_)) => self.fail_stop(id),
            _ => {}
        }
        if event == HostEvent::Stopped {
            self.free_leases(id);
            if self.phase(id) == Phase::DONE {
                self.discard_host_copies(id);
            }
        }
    }

    /// The time that a VM had in its phase is over.
    pub(super) fn run_out(&mut self, id: VmId) {
        match self.phase(id) {
            Phase::Pending => self.place(id),
            Phase::Booting => self.fail_boot(id),
            Phase::Entering(_) => self.fail_stop(id),
            Phase::Running if self.record(id).lost => self.enter(id, Phase::Unknown, None),
            _ => {}
        }
    }

    fn fail_boot(&mut self, id: VmId) {
        self.record(id).attributes.set_dated("ERROR", "DEPLOY: the hypervisor could not start the VM");
        let next = self.record(id).resumed_from.unwrap_or(Phase::BootFailure);
        self.enter(id, next, None);
    }

    /// oned takes a VM that it could not stop for a running one, even on a lost host, until monitoring says otherwise.
    fn fail_stop(&mut self, id: VmId) {
        let lost = self.record(id).lost;
        if lost {
            self.record(id).attributes.set_dated("ERROR", "CANCEL: the host does not answer");
        }
        self.enter(id, Phase::Running, lost.then_some(self.settings.failure_delay));
    }

    pub(super) fn affects(&self, fault: Fault, id: VmId) -> bool {
        self.vm(id).is_ok_and(|vm| self.faults.affects(fault, &vm.role))
    }
}
