//! What an administrator of the emulated cloud can do.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use oneburst_model::{ServiceId, VmId};
use oneburst_onegate::ServiceState;

use super::{
    Emulator, Fault, FaultScope, Journal, Refusal, RoleSpec, ServiceInfo, ServiceSpec, Storage, VmAction, VmInfo, lock,
};

impl Emulator {
    /// Starts to deploy a service.
    pub fn instantiate(&self, spec: ServiceSpec) -> Result<ServiceId, Refusal> {
        self.change(|model| model.instantiate(spec))
    }

    /// Creates a VM outside any service, with the size, context and attributes of `template`.
    pub fn instantiate_vm(&self, name: &str, template: &RoleSpec) -> Result<VmId, Refusal> {
        self.change(|model| model.oned.create(name.into(), template, None))
    }

    /// Does what `oneflow scale` does, and like it returns when the new VMs have been created.
    pub async fn scale(&self, service: ServiceId, role: &str, cardinality: u32) -> Result<(), Refusal> {
        self.request_scale(service, role, cardinality.into()).await
    }

    pub(super) async fn request_scale(&self, id: ServiceId, role: &str, cardinality: i64) -> Result<(), Refusal> {
        // OneFlow locks the service for the length of a scale call, so a second call waits before it is judged.
        self.until_unlocked(id).await;
        let outcome = self.change(|model| model.in_flow(id, |service, oned| service.scale(oned, role, cardinality)))?;
        outcome.await.unwrap_or(Err(Refusal::CannotScale(ServiceState::Scaling)))
    }

    async fn until_unlocked(&self, id: ServiceId) {
        self.wait_until(|this| !this.read(|model| model.service(id).is_ok_and(|service| service.is_locked()))).await;
    }

    /// Starts what `oneflow delete` does, or with `forced` what `oneflow recover --delete` does. The service ends as
    /// DONE.
    pub async fn undeploy(&self, id: ServiceId, forced: bool) -> Result<(), Refusal> {
        self.until_unlocked(id).await;
        self.change(|model| model.in_flow(id, |service, oned| service.undeploy(oned, forced)))
    }

    /// Does what `oneflow recover` does.
    pub fn recover(&self, service: ServiceId) -> Result<(), Refusal> {
        self.change(|model| model.in_flow(service, |service, oned| service.recover(oned)))
    }

    /// Restarts oneflow-server, which ends `flow-down` too.
    pub fn restart_flow(&self) {
        self.change(|model| model.restart_flow());
    }

    /// Edits a role for the VMs that it creates from now on. Its name and cardinality stay as they are.
    pub fn edit_role(&self, service: ServiceId, role: &str, edit: impl FnOnce(&mut RoleSpec)) -> Result<(), Refusal> {
        self.change(|model| model.edit_role(service, role, edit))
    }

    /// Does what `onevm` does.
    pub fn act(&self, id: VmId, action: VmAction) -> Result<(), Refusal> {
        self.change(|model| model.oned.act(id, action))
    }

    /// Ends a VM at once and in any state, with no shutdown, as `onevm recover --delete` does. No disk is copied back.
    pub fn vanish(&self, id: VmId) -> Result<(), Refusal> {
        self.change(|model| model.oned.delete(id))
    }

    pub fn rename(&self, id: VmId, name: &str) -> Result<(), Refusal> {
        self.change(|model| model.oned.rename(id, name))
    }

    /// Has `storage` keep the contents of disks from now on.
    pub fn use_storage(&self, storage: Arc<dyn Storage>) {
        self.change(|model| model.oned.storage = storage);
    }

    /// Begins every scheduled backup now, as if its time had come.
    pub fn run_scheduled_backups(&self) {
        self.change(|model| model.oned.hasten_backups());
    }

    /// Sets one attribute to any text, which unlike a write through OneGate arrives intact.
    pub fn set_attribute(&self, id: VmId, key: &str, value: &str) -> Result<(), Refusal> {
        self.change(|model| model.oned.set_attribute(id, key, value))
    }

    /// Does what `onevm updateconf --append` does with a `CONTEXT`. Says whether the VM's state allows it.
    pub fn merge_context(&self, id: VmId, variables: BTreeMap<String, String>) -> bool {
        self.change(|model| model.oned.merge_context(id, variables))
    }

    /// Leases another address to a VM. Its guest gets it with the next boot.
    pub fn new_lease(&self, id: VmId) -> Result<Ipv4Addr, Refusal> {
        self.change(|model| model.oned.new_lease(id))
    }

    pub fn vm(&self, id: VmId) -> Result<VmInfo, Refusal> {
        self.read(|model| Ok(model.oned.vm(id)?.info()))
    }

    /// Every VM that there ever was, oldest first.
    pub fn vms(&self) -> Vec<VmInfo> {
        self.read(|model| model.oned.vms().map(|vm| vm.info()).collect())
    }

    /// The service as OneFlow last stored it, also while OneFlow is down.
    pub fn service(&self, id: ServiceId) -> Result<ServiceInfo, Refusal> {
        self.read(|model| Ok(model.service(id)?.info()))
    }

    /// Every service that there ever was, oldest first.
    pub fn services(&self) -> Vec<ServiceInfo> {
        self.read(|model| model.services().map(|service| service.info()).collect())
    }

    pub fn journal(&self) -> Journal {
        lock(&self.0.journal).clone()
    }

    /// Switches a fault on. It can be on for several roles at once.
    pub fn start_fault(&self, fault: Fault, scope: FaultScope) -> Result<(), Refusal> {
        self.change(|model| model.start_fault(fault, scope))
    }

    /// Switches a fault off for all roles.
    pub fn end_fault(&self, fault: Fault) {
        self.change(|model| model.end_fault(fault));
    }

    /// The faults that are on.
    pub fn faults(&self) -> Vec<(Fault, FaultScope)> {
        self.read(|model| model.oned.faults.list())
    }
}
