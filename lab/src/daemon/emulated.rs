//! The emulator as a lab's cloud.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use oneburst_emulator::{
    Account, Datastore, Emulator, Fault, FaultScope, FrontEnd, HostCommand, HostEvent, Image, Inventory, Journal,
    Settings, VmAction, VmInfo,
};
use oneburst_model::{ServiceId, VmId, VmState};
use tokio::net::TcpListener;
use tokio::sync::mpsc::UnboundedReceiver;

use super::cloud::{self, Cloud, Service};
use super::front_end::{self, ONEFLOW};
use super::opennebula::api;
use super::opennebula::inventory::USER_ID;
use super::unix_time;
use crate::protocol::{Instantiation, NOT_EMPTY, Resize, RoleReport};

pub struct Emulated {
    pub emulator: Emulator,
    /// When the emulator started, in Unix time.
    epoch: Duration,
    /// The servers that `instantiate` talks to, and as whom. Only an empty lab has them.
    front_end: Option<(FrontEnd, Account)>,
}

impl Emulated {
    /// Serves OneGate on `gate`, and returns the commands for the hypervisor too.
    pub fn start(settings: Settings, gate: Option<TcpListener>) -> (Self, UnboundedReceiver<HostCommand>) {
        let (emulator, commands) = Emulator::new(settings);
        if let Some(gate) = gate {
            tokio::spawn(axum::serve(gate, emulator.gate_router()).into_future());
        }
        (Self { emulator, epoch: unix_time(), front_end: None }, commands)
    }

    /// Serves oned too, where its `administrator` calls it, and OneFlow unless there is an ordinary `user`. It shares
    /// tokens with `other_zone`.
    pub async fn open_front_end(
        &mut self,
        administrator: &api::Account,
        user: Option<&api::Account>,
        datastores: Vec<Datastore>,
        other_zone: Option<&FrontEnd>,
    ) -> Result<FrontEnd> {
        let mut inventory = Inventory::new(Account::new(0, administrator.name, &administrator.password));
        inventory.accounts.extend(user.map(|user| Account::new(USER_ID, user.name, &user.password)));
        inventory.images.push(Image::new(1, "oneburst-next", 0));
        inventory.datastores = datastores;
        let owner = inventory.accounts[0].clone();
        let front_end =
            other_zone.into_iter().fold(FrontEnd::new(self.emulator.clone(), inventory), FrontEnd::federated_with);
        let flow = user.is_none().then(|| (ONEFLOW, front_end.flow_router()));
        for (address, router) in flow.into_iter().chain([(administrator.oned, front_end.rpc_router())]) {
            tokio::spawn(axum::serve(TcpListener::bind(address).await?, router).into_future());
        }
        self.front_end = user.is_none().then(|| (front_end.clone(), owner));
        Ok(front_end)
    }

    /// With Unix times, and under the name that its guest has.
    fn in_lab_terms(&self, vm: VmInfo) -> VmInfo {
        let ended = vm.ended.map(|ended| self.epoch + ended);
        VmInfo { name: vm.first_name.clone(), created: self.epoch + vm.created, ended, ..vm }
    }
}

#[async_trait]
impl Cloud for Emulated {
    async fn vms(&self) -> Result<Vec<VmInfo>> {
        Ok(self.emulator.vms().into_iter().map(|vm| self.in_lab_terms(vm)).collect())
    }

    async fn vm(&self, id: VmId) -> Result<VmInfo> {
        Ok(self.in_lab_terms(self.emulator.vm(id)?))
    }

    async fn latest_service(&self) -> Result<Option<Service>> {
        Ok(self.emulator.services().pop().map(|service| {
            let roles = service.roles.into_iter().map(|role| RoleReport {
                name: role.name,
                state: role.state.to_string(),
                cardinality: role.cardinality,
            });
            Service { id: service.id, state: service.state, roles: roles.collect() }
        }))
    }

    fn journal(&self) -> Journal {
        let mut journal = self.emulator.journal();
        journal.entries.iter_mut().for_each(|entry| entry.time += self.epoch);
        journal
    }

    fn poll_interval(&self) -> Duration {
        Duration::from_millis(5)
    }

    async fn instantiate(&self, request: Instantiation) -> Result<ServiceId> {
        let (servers, owner) = self.front_end.as_ref().context(NOT_EMPTY)?;
        for (index, text) in request.vm_templates.iter().enumerate() {
            servers.create_vm_template(owner, text).with_context(|| format!("oned refuses VM template {index}"))?;
        }
        let form = front_end::form(&request.service_template, request.inputs);
        let template = servers.create_service_template(owner, request.service_template);
        let started = template.and_then(|template| servers.instantiate(owner, template, form));
        started.context("OneFlow refuses the service template")
    }

    async fn scale(&self, service: ServiceId, role: &str, cardinality: u32) -> Result<()> {
        Ok(self.emulator.scale(service, role, cardinality).await?)
    }

    async fn resize(&self, service: ServiceId, role: &str, change: &Resize) -> Result<()> {
        Ok(self.emulator.edit_role(service, role, |role| {
            role.size = change.applied_to(role.size);
            if let Some(template) = &change.vm_name {
                role.name_template.clone_from(template);
            }
        })?)
    }

    async fn recover(&self, service: ServiceId) -> Result<()> {
        Ok(self.emulator.recover(service)?)
    }

    async fn restart_flow(&self) -> Result<()> {
        self.emulator.restart_flow();
        Ok(())
    }

    async fn set_attribute(&self, id: VmId, key: &str, value: &str) -> Result<()> {
        Ok(self.emulator.set_attribute(id, key, value)?)
    }

    async fn act(&self, id: VmId, action: VmAction) -> Result<()> {
        Ok(self.emulator.act(id, action)?)
    }

    async fn vanish(&self, id: VmId) -> Result<()> {
        Ok(self.emulator.vanish(id)?)
    }

    async fn rename(&self, id: VmId, name: &str) -> Result<()> {
        Ok(self.emulator.rename(id, name)?)
    }

    async fn run_backups(&self) -> Result<()> {
        self.emulator.run_scheduled_backups();
        Ok(())
    }

    async fn readdress(&self, id: VmId) -> Result<Ipv4Addr> {
        Ok(self.emulator.new_lease(id)?)
    }

    async fn start_fault(&self, fault: Fault, scope: FaultScope) -> Result<()> {
        Ok(self.emulator.start_fault(fault, scope)?)
    }

    async fn end_fault(&self, fault: Fault) -> Result<()> {
        self.emulator.end_fault(fault);
        Ok(())
    }

    fn affects(&self, fault: Fault, role: &str) -> bool {
        cloud::affects(&self.emulator.faults(), fault, role)
    }

    fn report(&self, id: VmId, event: HostEvent) {
        self.emulator.report(id, event);
    }

    fn is_terminated(&self, id: VmId) -> bool {
        self.emulator.vm(id).is_ok_and(|vm| vm.state == VmState::Done)
    }
}
