//! The state machines of oned and OneFlow. They know nothing of HTTP, and are told the time.

mod attributes;
mod backups;
mod copying;
mod disk_record;
mod holdings;
mod image;
mod oned;
mod power;
mod role;
mod scheduler;
mod service;
mod task;
mod undeploy;
mod vm;
mod watchdog;

use std::collections::BTreeMap;

use tokio::{sync::mpsc, time::Instant};

pub(super) use self::{
    attributes::{Attribute, Attributes},
    image::{Condition, StoredImage},
    oned::{Oned, Reservation},
    service::{Entry, Service},
    vm::Vm,
};
use oneburst_model::ServiceId;

use super::{Fault, FaultScope, HostCommand, Refusal, RoleSpec, ServiceSpec, Settings};

pub(super) struct Model {
    pub oned: Oned,
    services: BTreeMap<ServiceId, Service>,
    next_autoscale: Instant,
}

impl Model {
    pub fn new(settings: Settings, host: mpsc::UnboundedSender<HostCommand>, now: Instant) -> Self {
        let next_autoscale = now + settings.autoscaler_interval;
        Self { oned: Oned::new(settings, host, now), services: BTreeMap::new(), next_autoscale }
    }

    pub fn flow_is_down(&self) -> bool {
        self.oned.faults.affects(Fault::FlowDown, "")
    }

    pub fn service(&self, id: ServiceId) -> Result<&Service, Refusal> {
        self.services.get(&id).ok_or(Refusal::NoService(id))
    }

    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.services.values()
    }

    /// Runs a request to OneFlow about one service.
    pub fn in_flow<T>(
        &mut self,
        id: ServiceId,
        request: impl FnOnce(&mut Service, &mut Oned) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        if self.flow_is_down() {
            return Err(Refusal::FlowDown);
        }
        request(self.services.get_mut(&id).ok_or(Refusal::NoService(id))?, &mut self.oned)
    }

    pub fn instantiate(&mut self, spec: ServiceSpec) -> Result<ServiceId, Refusal> {
        if self.flow_is_down() {
            return Err(Refusal::FlowDown);
        }
        spec.validate()?;
        let id = self.services.keys().last().map_or(self.oned.settings.first_service_id, |last| ServiceId(last.0 + 1));
        self.services.insert(id, Service::deploy(id, spec, &mut self.oned));
        Ok(id)
    }

    pub fn edit_role(&mut self, id: ServiceId, role: &str, edit: impl FnOnce(&mut RoleSpec)) -> Result<(), Refusal> {
        let service = self.services.get_mut(&id).ok_or(Refusal::NoService(id))?;
        let index = service.find_role(role)?;
        let spec = &mut service.roles[index].spec;
        let kept = (spec.name.clone(), spec.cardinality);
        edit(spec);
        (spec.name, spec.cardinality) = kept;
        Ok(())
    }

    pub fn restart_flow(&mut self) {
        self.oned.faults.end(Fault::FlowDown);
        for service in self.services.values_mut() {
            service.catch_up(&mut self.oned);
        }
        self.next_autoscale = self.oned.now;
    }

    pub fn start_fault(&mut self, fault: Fault, scope: FaultScope) -> Result<(), Refusal> {
        if scope.room > 0 && !matches!(fault, Fault::NoCapacity | Fault::NoLease) {
            return Err(Refusal::BadScope { fault, what: "room" });
        }
        if let Some(role) = &scope.role {
            if matches!(fault, Fault::FlowDown | Fault::Election) {
                return Err(Refusal::BadScope { fault, what: "role" });
            }
            // Before the first service there is nothing to hold a name against.
            if !self.services.is_empty() && self.services.values().all(|service| service.find_role(role).is_err()) {
                return Err(Refusal::NoRole(role.clone()));
            }
        }
        self.oned.faults.start(fault, scope);
        self.oned.schedule();
        Ok(())
    }

    pub fn end_fault(&mut self, fault: Fault) {
        if self.oned.faults.end(fault) && fault == Fault::FlowDown {
            self.restart_flow();
        }
        self.oned.schedule();
    }

    pub fn next_deadline(&self) -> Instant {
        let flow_is_up = !self.flow_is_down();
        let services = self.services.values().filter_map(|service| service.next_deadline(flow_is_up));
        services.chain(self.oned.next_deadline()).fold(self.next_autoscale, Instant::min)
    }

    /// Fires every timer up to `now`, each at its own time, so that a late wake-up changes no outcome.
    pub fn advance(&mut self, now: Instant) {
        while let Some(due) = Some(self.next_deadline()).filter(|due| *due <= now) {
            self.oned.now = self.oned.now.max(due);
            self.oned.fire_timers();
            self.settle();
            let flow_is_up = !self.flow_is_down();
            let autoscale = self.next_autoscale <= due;
            for service in self.services.values_mut() {
                service.fire_timers(&mut self.oned, flow_is_up);
                if autoscale && flow_is_up {
                    service.restore_minimums(&mut self.oned);
                }
            }
            if autoscale {
                self.next_autoscale = due + self.oned.settings.autoscaler_interval.max(MIN_INTERVAL);
            }
            self.settle();
        }
        self.oned.now = now;
    }

    /// Hands oned's events to OneFlow until neither has more to do. While OneFlow is down they are lost.
    pub fn settle(&mut self) {
        while let Some(event) = self.oned.events.pop_front() {
            if !self.flow_is_down() {
                for service in self.services.values_mut() {
                    service.hear(&mut self.oned, &event);
                }
            }
        }
        self.services.values_mut().for_each(Service::log_state);
    }
}

/// Keeps a periodic timer that is set to zero from firing for ever at one instant.
const MIN_INTERVAL: std::time::Duration = std::time::Duration::from_millis(10);
