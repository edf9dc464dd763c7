//! A lab's clouds as one.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use oneburst_emulator::{Emulator, HostCommand, VmInfo, VmSpec};
use oneburst_model::VmId;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::cloud::Cloud;
use super::emulated::Emulated;
use super::names::{lab_id, place_of};
use super::oned::{Calls, Oned};
use super::opennebula::OpenNebula;
use super::opennebula::api::Account;
use super::opennebula::inventory::USER_ID;
use super::{front_end, service, site_hosts};
use crate::net;
use crate::protocol::Plan;
use crate::vm::mounts::Mounts;

pub struct Clouds {
    pub members: Vec<Member>,
    /// What VMs have asked of any oned.
    pub calls: Calls,
}

pub struct Member {
    /// None with OneFlow.
    pub name: Option<String>,
    pub cloud: Arc<dyn Cloud>,
    /// None where the lab runs its own service on the emulator.
    pub oned: Option<Arc<Oned>>,
}

/// The name that the controller gives a worker's node. A real oned's records have it already.
fn without_the_prefix(name: String) -> String {
    name.strip_prefix("oneburst-").and_then(|rest| Some(rest.split_once('-')?.1.to_owned())).unwrap_or(name)
}

fn in_lab_terms(nth: usize, vm: VmInfo) -> VmInfo {
    let name = if vm.service.is_some() { vm.name } else { without_the_prefix(vm.name) };
    VmInfo { id: lab_id(nth, vm.id), name, ..vm }
}

impl Clouds {
    /// Returns the commands for the hypervisor too, and the first cloud's emulator. Only that cloud can be real.
    pub async fn start(
        plan: &Plan,
        mounts: &Mounts,
    ) -> Result<(Self, UnboundedReceiver<HostCommand>, Option<Emulator>)> {
        let is_direct = !plan.clouds.is_empty();
        let is_real = plan.real_servers.is_some();
        let administrator = Account::new("oneadmin")?;
        let has_a_user = is_direct || is_real;
        let (user, user_id) = if has_a_user { (Account::new("user")?, USER_ID) } else { (administrator.clone(), 0) };
        let has_front_end = has_a_user || plan.cluster_file.is_none();
        if has_front_end {
            user.save(plan.lab.credentials())?;
        }
        let (hypervisor, all_commands) = mpsc::unbounded_channel();
        let mut clouds = Self { members: Vec::new(), calls: Calls::default() };
        let mut emulator = None;
        let options = &plan.cloud_options;
        let mut first_zone = None;
        let count = plan.clouds.len().max(1);
        for nth in 0..count {
            let settings = service::settings_of(nth, count, site_hosts::specs(plan).len());
            let name = plan.clouds.get(nth).cloned();
            let accounts = [&administrator, &user].map(|account| account.at(front_end::oned_address(nth)));
            let gate = (!is_direct).then(listen_as_onegate).transpose()?;
            let (cloud, commands): (Arc<dyn Cloud>, _) = match plan.real_servers.as_ref().filter(|_| nth == 0) {
                Some(choice) => {
                    let (servers, commands) =
                        OpenNebula::start(plan, choice, mounts, gate, accounts.clone(), &settings).await?;
                    (Arc::new(servers), commands)
                }
                None => {
                    let (mut emulated, commands) = Emulated::start(options.applied_to(settings), gate);
                    if has_front_end {
                        let user = has_a_user.then_some(&accounts[1]);
                        let datastores = options.emulated_datastores();
                        let zone = emulated.open_front_end(&accounts[0], user, datastores, first_zone.as_ref()).await?;
                        first_zone = first_zone.or(options.federation.then_some(zone));
                    }
                    emulator = emulator.or_else(|| (nth == 0).then(|| emulated.emulator.clone()));
                    (Arc::new(emulated), commands)
                }
            };
            tokio::spawn(pass_on(nth, commands, hypervisor.clone()));
            let oned = if has_front_end {
                Some(Oned::serve(nth, name.clone(), cloud.clone(), accounts, user_id, clouds.calls.clone()).await?)
            } else {
                None
            };
            clouds.members.push(Member { name, cloud, oned });
        }
        Ok((clouds, all_commands, emulator))
    }

    /// The one that has the controller, and any service.
    pub fn first(&self) -> &dyn Cloud {
        &*self.members[0].cloud
    }

    /// A VM's cloud, and its id there.
    pub fn of(&self, id: VmId) -> (&dyn Cloud, VmId) {
        let (nth, id) = place_of(id);
        (&*self.members[nth].cloud, id)
    }

    /// The places of the clouds that `--cloud` means.
    pub fn chosen(&self, name: Option<&str>) -> Result<Range<usize>> {
        let Some(name) = name else { return Ok(0..self.members.len()) };
        let nth = self.members.iter().position(|member| member.name.as_deref() == Some(name));
        nth.map(|nth| nth..nth + 1).with_context(|| format!("the lab's cluster file has no [clouds.{name}]"))
    }

    /// Every VM that there ever was, oldest first, but for the strangers.
    pub async fn vms(&self) -> Result<Vec<VmInfo>> {
        let mut all = Vec::new();
        for (nth, member) in self.members.iter().enumerate() {
            let is_shown = |vm: &VmInfo| member.name.is_none() || !vm.role.is_empty();
            all.extend(member.cloud.vms().await?.into_iter().filter(is_shown).map(|vm| in_lab_terms(nth, vm)));
        }
        all.sort_by_key(|vm| vm.created);
        Ok(all)
    }

    pub async fn vm(&self, id: VmId) -> Result<VmInfo> {
        let (nth, id) = place_of(id);
        Ok(in_lab_terms(nth, self.members[nth].cloud.vm(id).await?))
    }
}

fn listen_as_onegate() -> Result<TcpListener> {
    let gate = TcpSocket::new_v4()?;
    gate.bind((net::GATE, service::GATE_PORT).into())?;
    Ok(gate.listen(4096)?)
}

async fn pass_on(
    nth: usize,
    mut commands: UnboundedReceiver<HostCommand>,
    hypervisor: UnboundedSender<HostCommand>,
) -> Option<()> {
    let renumber = |spec: VmSpec| {
        let name = if spec.token.is_some() { spec.name } else { without_the_prefix(spec.name) };
        VmSpec { id: lab_id(nth, spec.id), name, ..spec }
    };
    loop {
        let command = match commands.recv().await? {
            HostCommand::Boot(spec) => HostCommand::Boot(renumber(spec)),
            HostCommand::Reconfigure(spec) => HostCommand::Reconfigure(renumber(spec)),
            HostCommand::Shutdown(id) => HostCommand::Shutdown(lab_id(nth, id)),
            HostCommand::Suspend(id) => HostCommand::Suspend(lab_id(nth, id)),
            HostCommand::Destroy(id) => HostCommand::Destroy(lab_id(nth, id)),
        };
        hypervisor.send(command).ok()?;
    }
}
