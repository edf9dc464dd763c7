//! Real OpenNebula servers as a lab's cloud.
//!
//! [`servers`] runs them from an installation that it leaves untouched, and [`inventory`] gives them a host, a network,
//! an image and an ordinary user. Their hypervisor is the lab, through [`drivers`], or else OpenNebula's own QEMU
//! driver with [`libvirt`]. VMs reach OneGate through the [`relay`].

pub mod api;
mod copy_faults;
pub mod drivers;
pub mod inventory;
pub mod libvirt;
mod records;
mod relay;
pub mod servers;
pub mod templates;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use oneburst_emulator::{Fault, FaultScope, HostCommand, HostEvent, Journal, Settings, VmAction, VmInfo};
use oneburst_model::{ServiceId, VmId, VmState};
use reqwest::Method;
use serde_json::{Value as Json, json};
use tokio::net::TcpListener;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;

use super::cloud::{self, Cloud, Service};
use super::{front_end, lock, poll, unix_time};
use crate::protocol::{Instantiation, Plan, RealServers, Resize};
use crate::vm::mounts::Mounts;
use api::{Account, number, text};
use drivers::Drivers;
use relay::Relay;
use servers::Servers;

/// The faults that are on. The relay and the drivers carry most of them out.
type Faults = watch::Sender<Vec<(Fault, FaultScope)>>;

/// The arguments of `one.vm.recover`.
const RETRY: i32 = 2;
const DELETE: i32 = 3;
/// The last argument of an update that keeps the attributes which it does not name.
const MERGE: i32 = 1;

pub struct OpenNebula {
    servers: Servers,
    administrator: Account,
    /// An ordinary user, who owns every service.
    user: Account,
    drivers: Arc<Drivers>,
    relay: Option<Arc<Relay>>,
    faults: Faults,
    /// Terminated VMs, whose records no longer change.
    ended: Mutex<BTreeMap<VmId, VmInfo>>,
    runs_qemu: bool,
}

impl OpenNebula {
    /// Returns once VMs can be made, with the commands for the lab's hypervisor. Without a `gate`, neither OneGate nor
    /// OneFlow runs.
    pub async fn start(
        plan: &Plan,
        choice: &RealServers,
        mounts: &Mounts,
        gate: Option<TcpListener>,
        [administrator, user]: [Account; 2],
        settings: &Settings,
    ) -> Result<(Self, UnboundedReceiver<HostCommand>)> {
        let lab = &plan.lab;
        let options = &plan.cloud_options;
        let faults = Faults::default();
        let runs_qemu = choice.qemu_image.is_some();
        let servers =
            Servers::install(lab, &choice.prefix, mounts, &administrator, runs_qemu, options.stock_scheduler)?;
        let (drivers, commands) = Drivers::listen(lab, faults.clone(), plan.cloud_options.hosts.unwrap_or(1))?;
        if runs_qemu {
            copy_faults::install(&servers.root)?;
            libvirt::start(&servers, mounts).await?;
        }
        servers.start_oned(&administrator).await?;
        // OneFlow and OneGate read the list of users as they start.
        inventory::add_user(&administrator, &user).await?;
        let created = inventory::create(&administrator, &drivers, choice.qemu_image.as_deref(), settings, options);
        match gate {
            Some(_) => tokio::try_join!(created, servers.start_flow(), servers.start_gate()).map(drop)?,
            None => created.await?,
        }
        let relay = gate.map(|gate| Relay::serve(gate, administrator.clone(), faults.clone())).transpose()?;
        let ended = Mutex::default();
        Ok((Self { servers, administrator, user, drivers, relay, faults, ended, runs_qemu }, commands))
    }

    async fn live_vms(&self) -> Result<Vec<VmInfo>> {
        Ok(self.vms().await?.into_iter().filter(|vm| vm.state != VmState::Done).collect())
    }

    /// Waits until the scheduler has looked at every new VM, so that the next command finds it booting.
    async fn until_scheduled(&self) -> Result<()> {
        let is_waiting = |vm: &VmInfo| vm.state == VmState::Pending && !vm.attributes.contains_key("SCHED_MESSAGE");
        let is_scheduled = || async { Ok((!self.live_vms().await?.iter().any(is_waiting)).then_some(())) };
        poll(Duration::from_secs(30), self.poll_interval(), is_scheduled).await.map(drop)
    }

    /// The body of a service's document, from oned, which has it also while OneFlow is down.
    async fn service_body(&self, id: ServiceId) -> Result<Json> {
        records::service_body(&self.administrator.read("one.document.info", &[number(id.0)]).await?)
    }

    /// Leaves the host the CPUs that its VMs have, and those of `room` more VMs of the largest role.
    async fn limit_capacity(&self, room: u32) -> Result<()> {
        let placed = self.live_vms().await?.into_iter().filter(|vm| vm.state != VmState::Pending);
        let in_use: u32 = placed.filter(|vm| vm.state != VmState::Parked).map(|vm| vm.size.cpus).sum();
        let cpus = match (room, self.latest_service().await?) {
            // Not what is in use, or a VM that ends would make room.
            (0, _) => 0,
            (_, Some(service)) => {
                in_use + room * templates::most_cpus_of_a_worker(&self.service_body(service.id).await?)
            }
            (_, None) => {
                let largest = self.vms().await?.iter().map(|vm| vm.size.cpus).max();
                in_use
                    + room * largest.context("on real servers, --room for no-capacity needs a VM, to know its size")?
            }
        };
        inventory::set_host_cpus(&self.administrator, &self.drivers, cpus).await
    }
}

#[async_trait]
impl Cloud for OpenNebula {
    async fn vms(&self) -> Result<Vec<VmInfo>> {
        // oned gives ids out in order, and leaves those that it lacks out of its answer.
        const WINDOW: u32 = 256;
        let mut all = lock(&self.ended).clone();
        for first in (0..).step_by(WINDOW as usize) {
            let unread = (first..first + WINDOW).filter(|id| !all.contains_key(&VmId(*id)));
            let ids = unread.map(|id| id.to_string()).collect::<Vec<_>>().join(",");
            if !ids.is_empty() {
                let pool =
                    self.administrator.read("one.vmpool.infoset", &[text(ids), dxr::Value::Boolean(true)]).await?;
                all.extend(records::vms(&pool)?.into_iter().map(|vm| (vm.id, vm)));
            }
            if all.range(VmId(first + WINDOW - 1)..).next().is_none() {
                break;
            }
        }
        lock(&self.ended).extend(all.values().filter(|vm| vm.state == VmState::Done).map(|vm| (vm.id, vm.clone())));
        Ok(all.into_values().collect())
    }

    async fn vm(&self, id: VmId) -> Result<VmInfo> {
        self.administrator.vm(id).await
    }

    async fn latest_service(&self) -> Result<Option<Service>> {
        const SERVICES: i32 = 100;
        let everyones = [-2, -1, -1, SERVICES].map(dxr::Value::Integer);
        records::latest_service(&self.administrator.read("one.documentpool.info", &everyones).await?)
    }

    fn journal(&self) -> Journal {
        self.relay.as_ref().map(|relay| relay.journal()).unwrap_or_default()
    }

    fn poll_interval(&self) -> Duration {
        Duration::from_millis(50)
    }

    async fn instantiate(&self, request: Instantiation) -> Result<ServiceId> {
        for (index, template) in request.vm_templates.iter().enumerate() {
            let stored = self.user.call("one.template.allocate", &[text(template)]).await;
            stored.with_context(|| format!("oned refuses VM template {index}"))?;
        }
        let form = front_end::form(&request.service_template, request.inputs);
        let start = json!({ "action": { "perform": "instantiate", "params": { "merge_template": form } } });
        let earlier_vms = self.vms().await?.len();
        let started = async {
            let template = self.user.flow(Method::POST, "service_template", &request.service_template).await?;
            let action = format!("service_template/{}/action", records::document_id(&template)?);
            records::document_id(&self.user.flow(Method::POST, &action, &start).await?)
        };
        let id = ServiceId(started.await.context("OneFlow refuses the service template")?);
        // OneFlow makes the VMs after it has answered.
        let has_begun = || async {
            let has_failed = self.service().await?.state == oneburst_onegate::ServiceState::FailedDeploying;
            Ok((has_failed || self.vms().await?.len() > earlier_vms).then_some(()))
        };
        poll(Duration::from_secs(30), self.poll_interval(), has_begun).await?;
        self.until_scheduled().await.map(|()| id)
    }

    async fn scale(&self, service: ServiceId, role: &str, cardinality: u32) -> Result<()> {
        let scale = json!({ "role_name": role, "cardinality": cardinality, "force": false });
        self.user.flow(Method::POST, &format!("service/{service}/scale"), &scale).await?;
        self.until_scheduled().await
    }

    async fn resize(&self, service: ServiceId, role: &str, change: &Resize) -> Result<()> {
        let update = || async {
            let mut body = self.service_body(service).await?;
            templates::resize(&mut body, role, change)?;
            match self.user.flow(Method::PUT, &format!("service/{service}"), &body).await {
                // OneFlow takes only the whole body, and has changed its log or its VMs since this one was read.
                Err(error) if error.to_string().contains("Immutable value") => Ok(None),
                answer => answer.map(Some),
            }
        };
        let answer = poll(Duration::from_secs(30), self.poll_interval(), update).await?;
        answer.map(drop).context("OneFlow keeps changing the service, and takes no update")
    }

    async fn recover(&self, service: ServiceId) -> Result<()> {
        let recover = json!({ "action": { "perform": "recover" } });
        self.user.flow(Method::POST, &format!("service/{service}/action"), &recover).await.map(drop)
    }

    async fn restart_flow(&self) -> Result<()> {
        self.servers.stop_flow().await;
        self.end_fault(Fault::FlowDown).await
    }

    async fn set_attribute(&self, id: VmId, key: &str, value: &str) -> Result<()> {
        ensure!(!key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'), "{key:?} is no name");
        ensure!(
            !value.contains(|c: char| c < ' ' && !"\t\n\r".contains(c)),
            "a real oned cannot store this value: it has a control character, which XML cannot carry"
        );
        // oned takes a template as XML too, in which any text can be escaped. But there it overlooks an empty element.
        let key = key.to_uppercase();
        let template = text(match &*quick_xml::escape::escape(value) {
            "" => format!("{key}=\"\""),
            value => format!("<USER_TEMPLATE><{key}>{value}</{key}></USER_TEMPLATE>"),
        });
        self.user.call("one.vm.update", &[number(id.0), template, dxr::Value::Integer(MERGE)]).await.map(drop)
    }

    async fn act(&self, id: VmId, action: VmAction) -> Result<()> {
        let before = self.vm(id).await?.state_name;
        match action {
            VmAction::Retry => {
                self.administrator.call("one.vm.recover", &[number(id.0), dxr::Value::Integer(RETRY)]).await?
            }
            _ => self.user.call("one.vm.action", &[text(action), number(id.0)]).await?,
        };
        // oned answers before it changes the state, which a reboot never does.
        if !matches!(action, VmAction::Reboot | VmAction::RebootHard) {
            let has_begun = || async { Ok((self.vm(id).await?.state_name != before).then_some(())) };
            poll(Duration::from_secs(5), self.poll_interval(), has_begun).await?;
        }
        Ok(())
    }

    async fn vanish(&self, id: VmId) -> Result<()> {
        self.administrator.call("one.vm.recover", &[number(id.0), dxr::Value::Integer(DELETE)]).await.map(drop)
    }

    async fn rename(&self, id: VmId, name: &str) -> Result<()> {
        self.user.call("one.vm.rename", &[number(id.0), text(name)]).await.map(drop)
    }

    /// oned begins them at its next look, within `MANAGER_TIMER`.
    async fn run_backups(&self) -> Result<()> {
        for vm in self.live_vms().await? {
            let record = self.administrator.read("one.vm.info", &[number(vm.id.0)]).await?;
            for action in records::scheduled_backups(&record)? {
                let now = text(format!("SCHED_ACTION=[TIME={}]", unix_time().as_secs()));
                self.administrator.call("one.vm.schedupdate", &[number(vm.id.0), number(action), now]).await?;
            }
        }
        Ok(())
    }

    /// oned gives another address only with another NIC. The new one has the id of the old, which is 0.
    async fn readdress(&self, id: VmId) -> Result<Ipv4Addr> {
        for (method, nic) in [("one.vm.detachnic", number(0)), ("one.vm.attachnic", text("NIC=[NETWORK_ID=0]"))] {
            self.user.call(method, &[number(id.0), nic]).await?;
            let is_done = || async { Ok((self.vm(id).await?.state_name == "POWEROFF").then_some(())) };
            poll(Duration::from_secs(30), self.poll_interval(), is_done)
                .await?
                .context("oned has not changed the NIC")?;
        }
        Ok(self.vm(id).await?.address)
    }

    async fn start_fault(&self, fault: Fault, scope: FaultScope) -> Result<()> {
        let is_shortage = matches!(fault, Fault::NoCapacity | Fault::NoLease);
        ensure!(is_shortage || scope.room == 0, "--room goes only with no-capacity and no-lease");
        let affects_copies = copy_faults::FAULTS.contains(&fault);
        ensure!(fault != Fault::Election, "{fault} needs the emulator: the lab runs one real oned");
        ensure!(self.runs_qemu || !affects_copies, "{fault} needs the emulator, or --qemu: here no disk is copied");
        ensure!(
            scope.role.is_none() || !(is_shortage || affects_copies || fault == Fault::FlowDown),
            "on real servers {fault} cannot be limited to one pool: leave out --pool"
        );
        ensure!(
            !(self.runs_qemu && drivers::FAULTS.contains(&fault)),
            "{fault} cannot be made with --qemu, where the hypervisor's driver is OpenNebula's own"
        );
        match fault {
            Fault::FlowDown => self.servers.stop_flow().await,
            Fault::NoCapacity => self.limit_capacity(scope.room).await?,
            Fault::NoLease => {
                let leases = self.live_vms().await?.len() as u32 + scope.room;
                inventory::set_lease_quota(&self.administrator, Some(leases)).await?;
            }
            _ if affects_copies => copy_faults::set(&self.servers.root, fault, true)?,
            _ => {}
        }
        self.faults.send_modify(|active| active.push((fault, scope)));
        Ok(())
    }

    async fn end_fault(&self, fault: Fault) -> Result<()> {
        self.faults.send_modify(|active| active.retain(|(on, _)| *on != fault));
        match fault {
            Fault::FlowDown if self.relay.is_some() => self.servers.start_flow().await,
            Fault::NoCapacity => inventory::set_host_cpus(&self.administrator, &self.drivers, inventory::CPUS).await,
            Fault::NoLease => inventory::set_lease_quota(&self.administrator, None).await,
            _ if copy_faults::FAULTS.contains(&fault) => copy_faults::set(&self.servers.root, fault, false),
            _ => Ok(()),
        }
    }

    fn affects(&self, fault: Fault, role: &str) -> bool {
        cloud::affects(&self.faults.borrow(), fault, role)
    }

    fn report(&self, id: VmId, event: HostEvent) {
        self.drivers.report(id, event);
    }

    fn is_terminated(&self, id: VmId) -> bool {
        self.drivers.is_terminated(id)
    }
}
