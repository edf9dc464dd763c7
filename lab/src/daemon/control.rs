//! Carrying out the commands. One that changes a VM is answered when the change is done, so a test need not wait.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use oneburst_emulator::{Size, VmAction, VmInfo};
use oneburst_model::{CONTROLLER_ROLE, VmId, VmState};
use oneburst_onegate::ServiceState;
use serde_json::{Value, json};
use tokio::net::UnixListener;

use super::machine::QueuedStep;
use super::names::{self, place_of};
use super::{Daemon, lock, poll, site_hosts};
use crate::channel::AsyncChannel;
use crate::cut::Cut;
use crate::protocol::{Location, Request, RequestReport, RequestsReport, Resize, RoleReport, ServiceReport, VmReport};
use crate::vm::hardware;
use crate::vm::init::SHUTDOWN_LIMIT;

const BRIEF_WAIT: Duration = Duration::from_secs(5);

pub async fn serve(daemon: Arc<Daemon>, listener: UnixListener) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely, and some will be closed soon.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let daemon = daemon.clone();
        tokio::spawn(async move {
            let mut channel = AsyncChannel::new(stream);
            let answer = match channel.receive().await {
                Ok(Some(request)) => daemon.carry_out(request).await,
                // Somebody only wanted to know whether the lab runs.
                Ok(None) => return,
                Err(error) => Err(error),
            };
            let _ = channel.send(&answer.map_err(|error| format!("{error:#}"))).await;
        });
    }
}

impl Daemon {
    async fn carry_out(&self, request: Request) -> Result<Value> {
        let cloud = self.clouds.first();
        let site_host = |typed: &str| site_hosts::find(&self.plan, typed);
        match &request {
            Request::Locate { vm } => {
                if let Some(host) = site_host(vm) {
                    return Ok(json!(self.locate(host.id, host.address)));
                }
            }
            Request::Act { vm, action } => {
                if let Some(host) = site_host(vm) {
                    return self.act_on_site_host(&host, *action).await.map(|()| Value::Null);
                }
            }
            _ => {}
        }
        match request {
            Request::Locate { vm } => {
                let vm = self.find_booted(&vm).await?;
                return Ok(json!(self.locate(vm.id, vm.address)));
            }
            Request::Vms => return Ok(json!(self.vms().await?)),
            Request::Service if !self.plan.clouds.is_empty() => return Ok(json!(self.as_a_service().await?)),
            Request::Service => {
                let service = cloud.service().await?;
                return Ok(json!(ServiceReport { state: service.state.to_string(), roles: service.roles }));
            }
            Request::Requests => return Ok(json!(self.requests())),
            Request::Attribute { vm, key } => {
                return Ok(json!(self.find(&vm).await?.attributes.get(&key.to_uppercase())));
            }
            Request::Readdress { vm } => {
                let vm = self.find(&vm).await?;
                ensure!(vm.state == VmState::PoweredOff, "VM {} is {}: power it off first", vm.id, vm.state);
                let (cloud, id) = self.clouds.of(vm.id);
                return Ok(json!(cloud.readdress(id).await?));
            }
            Request::Instantiate(request) => return Ok(json!(cloud.instantiate(request).await?)),
            Request::SetAttribute { vm, key, value } => {
                let (cloud, id) = self.clouds.of(self.find(&vm).await?.id);
                cloud.set_attribute(id, &key, &value).await?
            }
            Request::Rename { vm, name } => {
                let (cloud, id) = self.clouds.of(self.find(&vm).await?.id);
                cloud.rename(id, &name).await?
            }
            Request::ChangeAgents(agents) => self.agents.add(&agents)?,
            Request::RunBackups => cloud.run_backups().await?,
            Request::Scale { pool, cardinality } => self.scale(self.role(&pool).await?, cardinality).await?,
            Request::Resize { pool, change } => self.resize(self.role(&pool).await?, change).await?,
            Request::Act { vm, action } => self.act(&self.find_booted(&vm).await?, action).await?,
            Request::Kill { vm } => {
                let id = self.find_booted(&vm).await?.id;
                let (cloud, id_there) = self.clouds.of(id);
                cloud.vanish(id_there).await?;
                let is_gone = || async {
                    Ok((self.clouds.vm(id).await?.state == VmState::Done && self.pid(id).is_none()).then_some(()))
                };
                let gone = poll(2 * SHUTDOWN_LIMIT, cloud.poll_interval(), is_gone).await?;
                gone.with_context(|| format!("VM {id} has not ended: see `logs {id}`"))?;
            }
            Request::Crash { vm } => {
                let id = self.find_booted(&vm).await?.id;
                let crash = self
                    .machines()
                    .get(&id)
                    .filter(|machine| machine.pid.is_some())
                    .map(|machine| machine.send(QueuedStep::Crash));
                crash.with_context(|| format!("VM {id} is not running"))?.await??;
                let is_noticed = || async { Ok((self.clouds.vm(id).await?.state != VmState::Running).then_some(())) };
                poll(BRIEF_WAIT, cloud.poll_interval(), is_noticed).await?;
            }
            Request::SetFrozen { vm, is_frozen } => {
                let id = self.find_booted(&vm).await?.id;
                let done = self.machines().get(&id).map(|machine| machine.send(QueuedStep::SetFrozen(is_frozen)));
                done.with_context(|| format!("VM {id} has not booted"))?.await.context("it has been terminated")??;
            }
            Request::Cut { vm, parties, way } => {
                let (id, vms) = (self.find(&vm).await?.id, self.clouds.vms().await?);
                let mut others = vms.iter().filter(|it| it.role == CONTROLLER_ROLE && it.id != id);
                // A standby's peer is the primary, and the primary's is the newest controller.
                let primary = others.clone().find(|it| Some(it.id) == self.mirrors.primary());
                let peer = primary.or_else(|| others.rfind(|it| it.state != VmState::Done));
                lock(&self.cuts).insert(id, Cut::new(&parties, way, peer.map(|peer| peer.address)));
                self.spread_faults().await?;
            }
            Request::StartFault(scoped) => {
                self.start_fault(&scoped).await?;
                self.spread_faults().await?;
            }
            Request::EndFault { fault, cloud } => self.end_fault(fault, cloud.as_deref()).await?,
            Request::Recover => cloud.recover(cloud.service().await?.id).await?,
            Request::RestartFlow => cloud.restart_flow().await?,
        }
        Ok(Value::Null)
    }

    async fn find(&self, typed: &str) -> Result<VmInfo> {
        let vms = self.clouds.vms().await?;
        let is_the_primary = |vm: &&VmInfo| Some(vm.id) == self.mirrors.primary() && vm.state != VmState::Done;
        let primary = vms.iter().find(is_the_primary).filter(|_| typed == CONTROLLER_ROLE);
        primary.map_or_else(|| names::find(&vms, typed), Ok).cloned()
    }

    /// A boot takes a moment, which a command that comes straight after `scale` should not trip over.
    async fn find_booted(&self, typed: &str) -> Result<VmInfo> {
        let vm = self.find(typed).await?;
        if vm.state == VmState::Booting {
            self.settle(vm.id, |state, _| state != VmState::Booting).await
        } else {
            Ok(vm)
        }
    }

    /// Checked here because a scale of an unknown role would switch off OneFlow's watchdog.
    pub(super) async fn role<'a>(&self, typed: &'a str) -> Result<&'a str> {
        let roles = match self.clouds.first().latest_service().await? {
            Some(service) => service.roles.into_iter().map(|role| role.name).collect(),
            None => self.first_roles.clone(),
        };
        // An empty lab has nothing to hold a name against.
        let known = roles.is_empty() || roles.iter().any(|role| role == typed);
        // A deploy may add any pool.
        ensure!(
            known || !self.plan.clouds.is_empty(),
            "there is no pool {typed:?}; the roles are {}",
            roles.join(", ")
        );
        Ok(typed)
    }

    /// Gives a busy service a moment. A change that follows a VM's join closely would otherwise race that VM's READY.
    async fn service_at_rest(&self) -> Result<oneburst_model::ServiceId> {
        use ServiceState::{Cooldown, Deploying, Scaling};
        let is_at_rest = || async {
            Ok((!matches!(self.clouds.first().service().await?.state, Deploying | Scaling | Cooldown)).then_some(()))
        };
        poll(BRIEF_WAIT, self.clouds.first().poll_interval(), is_at_rest).await?;
        Ok(self.clouds.first().service().await?.id)
    }

    async fn scale(&self, role: &str, cardinality: u32) -> Result<()> {
        self.clouds.first().scale(self.service_at_rest().await?, role, cardinality).await
    }

    async fn resize(&self, role: &str, change: Resize) -> Result<()> {
        hardware::check(change.applied_to(Size::default()))?;
        self.clouds.first().resize(self.service_at_rest().await?, role, &change).await
    }

    async fn act(&self, vm: &VmInfo, action: VmAction) -> Result<()> {
        let earlier = self.pid(vm.id);
        let (cloud, id) = self.clouds.of(vm.id);
        cloud.act(id, action).await?;
        let is_changing = |state| matches!(state, VmState::Booting | VmState::ShuttingDown | VmState::Other);
        match action {
            VmAction::Reboot if cloud.affects(oneburst_emulator::Fault::ShutdownIgnored, &vm.role) => return Ok(()),
            // The lab cannot see the guests of OpenNebula's own driver.
            VmAction::Reboot | VmAction::RebootHard if !self.machines().contains_key(&vm.id) => return Ok(()),
            // OpenNebula shows a VM as running all through a reboot.
            VmAction::Reboot | VmAction::RebootHard => {
                self.settle(vm.id, |state, pid| state != VmState::Running || pid.is_some() && pid != earlier).await?
            }
            _ => self.settle(vm.id, |state, _| !is_changing(state)).await?,
        };
        Ok(())
    }

    async fn settle(&self, id: VmId, done: impl Fn(VmState, Option<u32>) -> bool) -> Result<VmInfo> {
        let limit = 2 * SHUTDOWN_LIMIT;
        // An epilog that has failed or is held up counts as shutting down, and will not end by itself.
        let is_stuck = |vm: &VmInfo| {
            let is_copying = ["PROLOG", "EPILOG"].iter().any(|state| vm.state_name.starts_with(state));
            let is_held = self.clouds.of(id).0.affects(oneburst_emulator::Fault::SlowCopy, &vm.role);
            is_copying && (is_held || vm.state_name.ends_with("FAILURE"))
        };
        let look =
            || async { Ok(Some(self.clouds.vm(id).await?).filter(|vm| done(vm.state, self.pid(id)) || is_stuck(vm))) };
        let settled = poll(limit, self.clouds.first().poll_interval(), look).await?;
        settled.with_context(|| format!("VM {id} is still changing state after {} s: see `logs {id}`", limit.as_secs()))
    }

    fn pid(&self, id: VmId) -> Option<u32> {
        self.machines().get(&id)?.pid
    }

    fn locate(&self, id: VmId, ip: Ipv4Addr) -> Location {
        let environment = self.machines().get(&id).map(|machine| machine.environment.clone()).unwrap_or_default();
        let state = self.machines().get(&id).and_then(|machine| machine.state);
        let state = state.map(|volume| self.data_disks.latest_folder(volume));
        Location { ip, state, disk: self.disk(id), pid: self.pid(id), environment }
    }

    async fn vms(&self) -> Result<Vec<VmReport>> {
        let report = |vm: VmInfo| VmReport {
            id: vm.id,
            cloud: self.clouds.members[place_of(vm.id).0].name.clone(),
            id_in_cloud: place_of(vm.id).1,
            hostname: names::host_name(&vm.role, &vm.name, vm.id),
            role: vm.role,
            ip: vm.address,
            state: vm.state_name,
            created_ms: vm.created.as_millis() as u64,
            ended_ms: vm.ended.map(|ended| ended.as_millis() as u64),
            started_ms: self.machines().get(&vm.id).map(|machine| machine.started_ms),
        };
        Ok(self.clouds.vms().await?.into_iter().map(report).collect())
    }

    /// The direct provider has no service, and so none that could be stuck.
    async fn as_a_service(&self) -> Result<ServiceReport> {
        let mut counts: BTreeMap<_, _> = self.first_roles.iter().map(|role| (role.clone(), 0)).collect();
        for vm in self.clouds.vms().await?.into_iter().filter(|vm| vm.state != VmState::Done) {
            *counts.entry(vm.role).or_default() += 1;
        }
        let state = ServiceState::Running.to_string();
        let mut roles: Vec<_> = counts
            .into_iter()
            .map(|(name, cardinality)| RoleReport { name, state: state.clone(), cardinality })
            .collect();
        roles.sort_by_key(|role| role.name != CONTROLLER_ROLE);
        Ok(ServiceReport { state, roles })
    }

    fn requests(&self) -> RequestsReport {
        let journal = self.clouds.first().journal();
        let requests = journal.entries.into_iter().map(|entry| RequestReport {
            at_ms: entry.time.as_millis() as u64,
            vm: entry.caller,
            method: entry.method,
            path: entry.path,
            status: entry.status,
            cardinality: entry.cardinality,
            action: entry.action,
            ..RequestReport::default()
        });
        let calls = lock(&self.clouds.calls).clone();
        RequestsReport { total: journal.total + calls.total, requests: requests.chain(calls.requests).collect() }
    }
}
