//! Carrying out the commands. One that changes a VM is answered when the change is done, so a test need not wait.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use oneburst_onegate::emulator::{self, FaultScope, Size, VmAction, VmInfo};
use oneburst_onegate::{VmId, VmState};
use serde_json::{Value, json};
use tokio::net::UnixListener;

use super::machine::Errand;
use super::{Daemon, front_end, names};
use crate::channel::AsyncChannel;
use crate::fault::{Fault, Strike};
use crate::protocol::{
    Location, NOT_EMPTY, Request, RequestReport, RequestsReport, Resize, RoleReport, ServiceReport, VmReport,
};
use crate::vm::hardware::Hardware;
use crate::vm::init::SHUTDOWN_LIMIT;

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
        match request {
            Request::Locate { vm } => return Ok(json!(self.locate(&self.find_booted(&vm).await?))),
            Request::Vms => return Ok(json!(self.vms())),
            Request::Service => return Ok(json!(self.service_report()?)),
            Request::Requests => return Ok(json!(self.requests())),
            Request::Attribute { vm, key } => return Ok(json!(self.find(&vm)?.attributes.get(&key.to_uppercase()))),
            Request::Readdress { vm } => {
                let vm = self.find(&vm)?;
                ensure!(vm.state == VmState::PoweredOff, "VM {} is {}: power it off first", vm.id, vm.state);
                return Ok(json!(self.emulator.new_lease(vm.id)?));
            }
            Request::Instantiate(request) => {
                return Ok(json!(front_end::instantiate(self.front_end.as_ref().context(NOT_EMPTY)?, request)?));
            }
            Request::SetAttribute { vm, key, value } => {
                self.emulator.set_attribute(self.find(&vm)?.id, &key, &value)?
            }
            Request::Scale { pool, cardinality } => self.scale(self.role(&pool)?, cardinality).await?,
            Request::Resize { pool, change } => self.resize(self.role(&pool)?, change)?,
            Request::Act { vm, action } => self.act(&self.find_booted(&vm).await?, action).await?,
            Request::Kill { vm } => {
                let id = self.find_booted(&vm).await?.id;
                self.emulator.vanish(id)?;
                self.settle(id, |_, pid| pid.is_none()).await?;
            }
            Request::Crash { vm } => {
                let id = self.find_booted(&vm).await?.id;
                let crash = self.machines().get(&id).filter(|it| it.pid.is_some()).map(|it| it.send(Errand::Crash));
                crash.with_context(|| format!("VM {id} is not running"))?.await??;
            }
            Request::StartFault(strike) => {
                self.start_fault(&strike)?;
                self.spread_faults().await?;
            }
            Request::EndFault(Fault::Cloud(fault)) => self.emulator.end_fault(fault),
            Request::EndFault(Fault::Guest(fault)) => {
                self.faults().end(fault);
                self.spread_faults().await?;
            }
            Request::Recover => self.emulator.recover(self.service()?.id)?,
            Request::RestartFlow => self.emulator.restart_flow(),
        }
        Ok(Value::Null)
    }

    fn find(&self, typed: &str) -> Result<VmInfo> {
        names::find(&self.emulator.vms(), typed).cloned()
    }

    /// A boot takes a moment, which a command that comes straight after `scale` should not trip over.
    async fn find_booted(&self, typed: &str) -> Result<VmInfo> {
        let id = self.find(typed)?.id;
        self.settle(id, |state, _| state != VmState::Booting).await?;
        Ok(self.emulator.vm(id)?)
    }

    /// Checked here because a scale of an unknown role would switch off OneFlow's watchdog.
    fn role<'a>(&self, typed: &'a str) -> Result<&'a str> {
        let names = |service: emulator::ServiceInfo| service.roles.into_iter().map(|role| role.name).collect();
        let roles: Vec<_> = self.service().map_or_else(|_| self.first_roles.clone(), names);
        // An empty lab has nothing to hold a name against.
        let known = roles.is_empty() || roles.iter().any(|role| role == typed);
        ensure!(known, "there is no pool {typed:?}; the roles are {}", roles.join(", "));
        Ok(typed)
    }

    /// A scale that follows a VM's join closely would otherwise race that VM's READY.
    async fn scale(&self, role: &str, cardinality: u32) -> Result<()> {
        use oneburst_onegate::ServiceState::{Cooldown, Deploying, Scaling};
        let id = self.service()?.id;
        let is_busy = |emulator: &emulator::Emulator| {
            emulator.service(id).is_ok_and(|service| matches!(service.state, Deploying | Scaling | Cooldown))
        };
        let _ = tokio::time::timeout(Duration::from_secs(5), self.emulator.wait_until(|it| !is_busy(it))).await;
        Ok(self.emulator.scale(id, role, cardinality).await?)
    }

    fn resize(&self, role: &str, change: Resize) -> Result<()> {
        let resized = |old: Size| Size {
            cpus: change.cpus.unwrap_or(old.cpus),
            memory_mib: change.memory_mib.unwrap_or(old.memory_mib),
            gpus: change.gpus.unwrap_or(old.gpus),
        };
        Hardware(resized(Size::default())).check()?;
        Ok(self.emulator.edit_role(self.service()?.id, role, |role| {
            role.size = resized(role.size);
            if let Some(template) = &change.vm_name {
                role.name_template.clone_from(template);
            }
        })?)
    }

    async fn act(&self, vm: &VmInfo, action: VmAction) -> Result<()> {
        let earlier = self.pid(vm.id);
        self.emulator.act(vm.id, action)?;
        let ignored = self.emulator.faults().iter().any(|(fault, scope)| {
            *fault == emulator::Fault::ShutdownIgnored && scope.role.as_ref().is_none_or(|role| *role == vm.role)
        });
        match action {
            VmAction::Reboot if ignored => Ok(()),
            // OpenNebula shows a VM as running all through a reboot.
            VmAction::Reboot | VmAction::RebootHard => {
                self.settle(vm.id, |state, pid| state != VmState::Running || pid.is_some() && pid != earlier).await
            }
            _ => self.settle(vm.id, |state, _| !matches!(state, VmState::Booting | VmState::ShuttingDown)).await,
        }
    }

    async fn settle(&self, id: VmId, done: impl Fn(VmState, Option<u32>) -> bool) -> Result<()> {
        let limit = 2 * SHUTDOWN_LIMIT;
        let settled = self.emulator.wait_until(|it| it.vm(id).is_ok_and(|vm| done(vm.state, self.pid(id))));
        let waited = tokio::time::timeout(limit, settled).await;
        waited
            .ok()
            .with_context(|| format!("VM {id} is still changing state after {} s: see `logs {id}`", limit.as_secs()))
    }

    fn pid(&self, id: VmId) -> Option<u32> {
        self.machines().get(&id)?.pid
    }

    pub(super) fn start_fault(&self, strike: &Strike) -> Result<()> {
        let role = strike.role.as_deref().map(|role| self.role(role)).transpose()?.map(str::to_owned);
        match strike.fault {
            Fault::Cloud(fault) => Ok(self.emulator.start_fault(fault, FaultScope { role, room: strike.room })?),
            Fault::Guest(fault) => {
                ensure!(strike.room == 0, "--room goes only with no-capacity and no-lease");
                self.faults().start(fault, role)
            }
        }
    }

    async fn spread_faults(&self) -> Result<()> {
        let answers: Vec<_> = self.machines().iter().map(|(id, it)| (*id, it.send(Errand::FollowFaults))).collect();
        for (id, answer) in answers {
            answer.await.unwrap_or(Ok(())).with_context(|| format!("VM {id} did not take the change"))?;
        }
        Ok(())
    }

    fn locate(&self, vm: &VmInfo) -> Location {
        let environment = self.machines().get(&vm.id).map(|machine| machine.environment.clone()).unwrap_or_default();
        Location { ip: vm.address, disk: self.disk(vm.id), pid: self.pid(vm.id), environment }
    }

    fn vms(&self) -> Vec<VmReport> {
        let report = |vm: VmInfo| VmReport {
            id: vm.id,
            hostname: names::host_name(&vm.role, &vm.name, vm.id),
            role: vm.role,
            ip: vm.address,
            state: vm.state_name,
            created_ms: (self.epoch + vm.created).as_millis() as u64,
            ended_ms: vm.ended.map(|ended| (self.epoch + ended).as_millis() as u64),
            started_ms: self.machines().get(&vm.id).map(|machine| machine.started_ms),
        };
        self.emulator.vms().into_iter().map(report).collect()
    }

    fn service_report(&self) -> Result<ServiceReport> {
        let service = self.service()?;
        let roles = service.roles.into_iter();
        let roles = roles.map(|role| RoleReport {
            name: role.name,
            state: role.state.to_string(),
            cardinality: role.cardinality,
        });
        Ok(ServiceReport { state: service.state.to_string(), roles: roles.collect() })
    }

    fn requests(&self) -> RequestsReport {
        let journal = self.emulator.journal();
        let requests = journal.entries.into_iter().map(|entry| RequestReport {
            at_ms: (self.epoch + entry.time).as_millis() as u64,
            vm: entry.caller,
            method: entry.method,
            path: entry.path,
            status: entry.status,
            cardinality: entry.cardinality,
            action: entry.action,
        });
        RequestsReport { total: journal.total, requests: requests.collect() }
    }
}
