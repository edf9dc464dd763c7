//! Carrying out the commands. One that changes a VM is answered when the change is done, so a test need not wait.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use oneburst_cluster::CONTROLLER_ROLE;
use oneburst_onegate::emulator::{self, FaultScope, Size, VmAction, VmInfo};
use oneburst_onegate::{ServiceState, VmId, VmState};
use serde_json::{Value, json};
use tokio::net::UnixListener;

use super::machine::QueuedStep;
use super::{Daemon, names, poll, volume};
use crate::channel::AsyncChannel;
use crate::fault::{Fault, GuestFault, ScopedFault};
use crate::protocol::{Location, Request, RequestReport, RequestsReport, Resize, ServiceReport, VmReport};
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
        let cloud = &self.cloud;
        match request {
            Request::Locate { vm } => return Ok(json!(self.locate(&self.find_booted(&vm).await?))),
            Request::Vms => return Ok(json!(self.vms().await?)),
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
                return Ok(json!(cloud.readdress(vm.id).await?));
            }
            Request::Instantiate(request) => return Ok(json!(cloud.instantiate(request).await?)),
            Request::SetAttribute { vm, key, value } => {
                cloud.set_attribute(self.find(&vm).await?.id, &key, &value).await?
            }
            Request::Scale { pool, cardinality } => self.scale(self.role(&pool).await?, cardinality).await?,
            Request::Resize { pool, change } => self.resize(self.role(&pool).await?, change).await?,
            Request::Act { vm, action } => self.act(&self.find_booted(&vm).await?, action).await?,
            Request::Kill { vm } => {
                let id = self.find_booted(&vm).await?.id;
                cloud.vanish(id).await?;
                self.settle(id, |state, pid| state == VmState::Done && pid.is_none()).await?;
            }
            Request::Crash { vm } => {
                let id = self.find_booted(&vm).await?.id;
                let crash = self.machines().get(&id).filter(|it| it.pid.is_some()).map(|it| it.send(QueuedStep::Crash));
                crash.with_context(|| format!("VM {id} is not running"))?.await??;
                let is_noticed = || async { Ok((cloud.vm(id).await?.state != VmState::Running).then_some(())) };
                poll(BRIEF_WAIT, cloud.poll_interval(), is_noticed).await?;
            }
            Request::StartFault(scoped) => {
                self.start_fault(&scoped).await?;
                self.spread_faults().await?;
            }
            Request::EndFault(Fault::Cloud(fault)) => cloud.end_fault(fault).await?,
            Request::EndFault(Fault::Guest(fault)) => {
                self.faults().end(fault);
                self.spread_faults().await?;
            }
            Request::Recover => cloud.recover(cloud.service().await?.id).await?,
            Request::RestartFlow => cloud.restart_flow().await?,
        }
        Ok(Value::Null)
    }

    async fn find(&self, typed: &str) -> Result<VmInfo> {
        names::find(&self.cloud.vms().await?, typed).cloned()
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
    async fn role<'a>(&self, typed: &'a str) -> Result<&'a str> {
        let roles = match self.cloud.latest_service().await? {
            Some(service) => service.roles.into_iter().map(|role| role.name).collect(),
            None => self.first_roles.clone(),
        };
        // An empty lab has nothing to hold a name against.
        let known = roles.is_empty() || roles.iter().any(|role| role == typed);
        ensure!(known, "there is no pool {typed:?}; the roles are {}", roles.join(", "));
        Ok(typed)
    }

    /// Gives a busy service a moment. A change that follows a VM's join closely would otherwise race that VM's READY.
    async fn service_at_rest(&self) -> Result<oneburst_onegate::ServiceId> {
        use ServiceState::{Cooldown, Deploying, Scaling};
        let is_at_rest = || async {
            Ok((!matches!(self.cloud.service().await?.state, Deploying | Scaling | Cooldown)).then_some(()))
        };
        poll(BRIEF_WAIT, self.cloud.poll_interval(), is_at_rest).await?;
        Ok(self.cloud.service().await?.id)
    }

    async fn scale(&self, role: &str, cardinality: u32) -> Result<()> {
        self.cloud.scale(self.service_at_rest().await?, role, cardinality).await
    }

    async fn resize(&self, role: &str, change: Resize) -> Result<()> {
        hardware::check(change.applied_to(Size::default()))?;
        self.cloud.resize(self.service_at_rest().await?, role, &change).await
    }

    async fn act(&self, vm: &VmInfo, action: VmAction) -> Result<()> {
        let earlier = self.pid(vm.id);
        self.cloud.act(vm.id, action).await?;
        let is_changing = |state| matches!(state, VmState::Booting | VmState::ShuttingDown | VmState::Other);
        match action {
            VmAction::Reboot if self.cloud.affects(emulator::Fault::ShutdownIgnored, &vm.role) => return Ok(()),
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
        let look = || async { Ok(Some(self.cloud.vm(id).await?).filter(|vm| done(vm.state, self.pid(id)))) };
        let settled = poll(limit, self.cloud.poll_interval(), look).await?;
        settled.with_context(|| format!("VM {id} is still changing state after {} s: see `logs {id}`", limit.as_secs()))
    }

    fn pid(&self, id: VmId) -> Option<u32> {
        self.machines().get(&id)?.pid
    }

    pub(super) async fn start_fault(&self, scoped: &ScopedFault) -> Result<()> {
        let role = scoped.role.clone();
        if let Some(role) = &role {
            self.role(role).await?;
        }
        match scoped.fault {
            Fault::Cloud(fault) => self.cloud.start_fault(fault, FaultScope { role, room: scoped.room }).await,
            Fault::Guest(fault) => {
                ensure!(scoped.room == 0, "--room goes only with no-capacity and no-lease");
                ensure!(!self.plan.runs_qemu(), "that fault acts inside the lab's own VMs, and --qemu has none");
                self.faults().start(fault, role)
            }
        }
    }

    async fn spread_faults(&self) -> Result<()> {
        volume::set_full(&self.home(), self.faults().affects(GuestFault::HomeFull, CONTROLLER_ROLE))?;
        let answers: Vec<_> = self.machines().iter().map(|(id, it)| (*id, it.send(QueuedStep::FollowFaults))).collect();
        for (id, answer) in answers {
            answer.await.unwrap_or(Ok(())).with_context(|| format!("VM {id} did not take the change"))?;
        }
        Ok(())
    }

    fn locate(&self, vm: &VmInfo) -> Location {
        let environment = self.machines().get(&vm.id).map(|machine| machine.environment.clone()).unwrap_or_default();
        Location { ip: vm.address, disk: self.disk(vm.id), pid: self.pid(vm.id), environment }
    }

    async fn vms(&self) -> Result<Vec<VmReport>> {
        let report = |vm: VmInfo| VmReport {
            id: vm.id,
            hostname: names::host_name(&vm.role, &vm.name, vm.id),
            role: vm.role,
            ip: vm.address,
            state: vm.state_name,
            created_ms: vm.created.as_millis() as u64,
            ended_ms: vm.ended.map(|ended| ended.as_millis() as u64),
            started_ms: self.machines().get(&vm.id).map(|machine| machine.started_ms),
        };
        Ok(self.cloud.vms().await?.into_iter().map(report).collect())
    }

    fn requests(&self) -> RequestsReport {
        let journal = self.cloud.journal();
        let requests = journal.entries.into_iter().map(|entry| RequestReport {
            at_ms: entry.time.as_millis() as u64,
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
