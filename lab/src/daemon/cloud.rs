//! What the lab's commands ask of OpenNebula, whether it is emulated or real.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use oneburst_emulator::{Fault, FaultScope, HostEvent, Journal, VmAction, VmInfo};
use oneburst_model::{ServiceId, VmId};
use oneburst_onegate::ServiceState;

use crate::protocol::{Instantiation, Resize, RoleReport};

pub struct Service {
    pub id: ServiceId,
    pub state: ServiceState,
    pub roles: Vec<RoleReport>,
}

/// Every time in an answer is Unix time.
#[async_trait]
pub trait Cloud: Send + Sync {
    /// Every VM that there ever was, oldest first.
    async fn vms(&self) -> Result<Vec<VmInfo>>;
    async fn vm(&self, id: VmId) -> Result<VmInfo>;
    async fn latest_service(&self) -> Result<Option<Service>>;
    /// The latest requests to OneGate.
    fn journal(&self) -> Journal;
    /// How often a command that waits for a change should look for it.
    fn poll_interval(&self) -> Duration;

    async fn instantiate(&self, request: Instantiation) -> Result<ServiceId>;
    async fn scale(&self, service: ServiceId, role: &str, cardinality: u32) -> Result<()>;
    async fn resize(&self, service: ServiceId, role: &str, change: &Resize) -> Result<()>;
    async fn recover(&self, service: ServiceId) -> Result<()>;
    async fn restart_flow(&self) -> Result<()>;

    async fn set_attribute(&self, id: VmId, key: &str, value: &str) -> Result<()>;
    /// Returns once the VM's state shows that the action has begun.
    async fn act(&self, id: VmId, action: VmAction) -> Result<()>;
    /// Ends a VM in any state, with no shutdown.
    async fn vanish(&self, id: VmId) -> Result<()>;
    async fn rename(&self, id: VmId, name: &str) -> Result<()>;
    /// Brings every scheduled backup forward to now.
    async fn run_backups(&self) -> Result<()>;
    async fn readdress(&self, id: VmId) -> Result<Ipv4Addr>;

    async fn start_fault(&self, fault: Fault, scope: FaultScope) -> Result<()>;
    async fn end_fault(&self, fault: Fault) -> Result<()>;
    fn affects(&self, fault: Fault, role: &str) -> bool;

    /// Takes the lab's word, as the hypervisor, on what became of a guest.
    fn report(&self, id: VmId, event: HostEvent);
    /// Whether a VM whose guest has stopped will never boot again, so that its disk can go.
    fn is_terminated(&self, id: VmId) -> bool;

    /// The service that the commands are about: the latest.
    async fn service(&self) -> Result<Service> {
        let advice = "this lab has no OneFlow service; an empty one gets it from `workstation` or `instantiate`";
        self.latest_service().await?.context(advice)
    }
}

/// Whether `fault` is among `active` for the VMs of `role`.
pub fn affects(active: &[(Fault, FaultScope)], fault: Fault, role: &str) -> bool {
    active.iter().any(|(on, scope)| *on == fault && scope.role.as_deref().is_none_or(|only| only == role))
}
