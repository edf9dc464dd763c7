//! oned's pool of VMs: their leases, their attributes and the events that they cause.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use oneburst_model::{ServiceId, VmId};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::image::StoredImage;
use super::task::{DiskCopy, ScheduledBackup};
use super::vm::{Phase, Rest};
use super::{Attributes, Vm};
use crate::fault::Faults;
use crate::{Datastore, Fault, HostCommand, MemoryStorage, Refusal, RoleSpec, Settings, Storage};

/// The plain attributes that a stock oned.conf keeps from ordinary users.
const ADMINISTRATORS_ONLY: [&str; 6] =
    ["CPU_COST", "DEPLOY_ID", "DISK_COST", "EMULATOR", "MEMORY_COST", "USER_PRIORITY"];

/// What oned broadcasts, and all that OneFlow hears.
pub enum Event {
    Entered(VmId, Phase),
    /// Attributes were written. `ready` is whether OneFlow reads that write as a report of READY.
    Updated {
        vm: VmId,
        ready: bool,
    },
}

pub struct Reservation {
    pub name: String,
    pub owner: u32,
    pub addresses: Vec<Ipv4Addr>,
}

pub struct Oned {
    pub settings: Settings,
    pub(crate) faults: Faults,
    pub(super) now: Instant,
    started: Instant,
    /// When the emulator started, in Unix time.
    pub epoch: u64,
    pub(super) events: VecDeque<Event>,
    vms: BTreeMap<VmId, Vm>,
    leases: BTreeMap<Ipv4Addr, VmId>,
    deadlines: BTreeSet<(Instant, VmId)>,
    /// Pending VMs that the scheduler has looked at, and not placed.
    pub(super) unplaced: BTreeSet<VmId>,
    /// The VM that a paced scheduler waits for.
    pub(super) being_deployed: Option<VmId>,
    host: mpsc::UnboundedSender<HostCommand>,
    pub datastores: Vec<Datastore>,
    pub images: BTreeMap<u32, StoredImage>,
    pub storage: Arc<dyn Storage>,
    pub(super) copies: Vec<DiskCopy>,
    pub scheduled_backups: BTreeMap<u32, ScheduledBackup>,
    pub(super) actions_made: u32,
    pub reservations: BTreeMap<u32, Reservation>,
    pub(super) holdings_made: u32,
}

impl Oned {
    pub(super) fn new(settings: Settings, host: mpsc::UnboundedSender<HostCommand>, now: Instant) -> Self {
        Self {
            settings,
            faults: Faults::default(),
            now,
            started: now,
            epoch: UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs()),
            events: VecDeque::new(),
            vms: BTreeMap::new(),
            leases: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            unplaced: BTreeSet::new(),
            being_deployed: None,
            host,
            datastores: Vec::new(),
            images: BTreeMap::new(),
            storage: Arc::new(MemoryStorage::default()),
            copies: Vec::new(),
            scheduled_backups: BTreeMap::new(),
            actions_made: 0,
            reservations: BTreeMap::new(),
            holdings_made: 0,
        }
    }

    pub fn unix_time(&self) -> u64 {
        self.epoch + (self.now - self.started).as_secs()
    }

    pub fn datastore(&self, id: u32) -> Option<&Datastore> {
        self.datastores.iter().find(|datastore| datastore.id == id)
    }

    /// Whether a VM's `STATE` is ACTIVE.
    pub fn is_active(&self, id: VmId) -> bool {
        !matches!(self.phase(id), Phase::Hold | Phase::Pending | Phase::At(_))
    }

    pub fn vm(&self, id: VmId) -> Result<&Vm, Refusal> {
        self.vms.get(&id).ok_or(Refusal::NoVm(id))
    }

    pub fn vms(&self) -> impl Iterator<Item = &Vm> {
        self.vms.values()
    }

    /// For ids that were checked or came from oned itself. No record is ever removed.
    pub(super) fn record(&mut self, id: VmId) -> &mut Vm {
        self.vms.get_mut(&id).expect("the VM exists")
    }

    pub(super) fn phase(&self, id: VmId) -> Phase {
        self.vm(id).map_or(Phase::DONE, |vm| vm.phase)
    }

    pub fn create(&mut self, name: String, template: &RoleSpec, service: Option<ServiceId>) -> Result<VmId, Refusal> {
        self.create_on_hold(name, template, service).inspect(|id| self.queue(*id))
    }

    pub fn release(&mut self, id: VmId) -> bool {
        (self.phase(id) == Phase::Hold).then(|| self.queue(id)).is_some()
    }

    pub fn create_on_hold(
        &mut self,
        name: String,
        template: &RoleSpec,
        service: Option<ServiceId>,
    ) -> Result<VmId, Refusal> {
        if let Some(defect) = &template.defect {
            return Err(Refusal::Defective(defect.clone()));
        }
        let mut id = self.vms.keys().last().map_or(self.settings.first_vm_id, |last| VmId(last.0 + 1));
        while self.settings.taken_vm_ids.contains(&id) {
            id.0 += 1;
        }
        let role = if service.is_some() {
            template.name.clone()
        } else {
            template.attributes.get("ROLE_NAME").cloned().unwrap_or_default()
        };
        let disks = self.acquire(&template.images)?;
        let address = match template.network.and_then(|network| self.reservations.get(&network)) {
            Some(reservation) => reservation.addresses.iter().copied().find(|address| !self.is_leased(*address)),
            None => self.free_address(),
        };
        let address = address.filter(|_| self.faults.admit(Fault::NoLease, &role, id));
        let address = address.ok_or(Refusal::NoLease)?;
        self.leases.insert(address, id);

        let mut attributes = Attributes::default();
        for (key, value) in &template.attributes {
            attributes.set(key, value);
        }
        if let Some(service) = service {
            attributes.set("ROLE_NAME", &role);
            attributes.set("SERVICE_ID", &service.to_string());
        }
        let mut variables = template.context.clone();
        variables.values_mut().filter(|value| *value == "$VMID").for_each(|value| *value = id.to_string());
        variables.entry("SET_HOSTNAME".into()).or_insert_with(|| name.clone());
        let vm = Vm {
            id,
            service,
            role,
            owner: template.owner,
            first_name: name.clone(),
            name,
            address,
            size: template.size,
            disks,
            volatile_mib: template.volatile_mib.clone(),
            token: std::iter::repeat_with(fastrand::alphanumeric).take(44).collect(),
            attributes,
            phase: Phase::Hold,
            variables,
            deadline: None,
            host: 0,
            deployed: false,
            rebooting: false,
            resumed_from: None,
            lost: false,
            left_host_as: None,
            action: 0,
            image_names: template.images.iter().map(|id| Some(self.images.get(id)?.name.clone())).collect(),
            targets: template.targets.clone(),
            prolog: [0; 2],
            epilog: [0; 2],
            backup_config: template.backup_config.clone(),
            created: self.now - self.started,
            ended: None,
        };
        self.vms.insert(id, vm);
        let is_a_terminate =
            |action: &&_| super::task::Fields::get(action, "ACTION").is_some_and(|it| it.starts_with("terminate"));
        for action in template.scheduled_actions.iter().filter(|action| !is_a_terminate(action)) {
            if let Err(reason) = self.schedule_backup(id, action.clone()) {
                self.delete(id)?;
                return Err(Refusal::Defective(reason));
            }
        }
        Ok(id)
    }

    pub fn is_leased(&self, address: Ipv4Addr) -> bool {
        self.leases.contains_key(&address)
    }

    pub fn free_address(&self) -> Option<Ipv4Addr> {
        let is_reserved =
            |address: &Ipv4Addr| self.reservations.values().any(|reservation| reservation.addresses.contains(address));
        self.settings.leases.clone().find(|address| !self.is_leased(*address) && !is_reserved(address))
    }

    pub fn new_lease(&mut self, id: VmId) -> Result<Ipv4Addr, Refusal> {
        if self.vm(id)?.phase == Phase::DONE {
            return Err(Refusal::NoVm(id));
        }
        let address = self.free_address().ok_or(Refusal::NoLease)?;
        self.leases.insert(address, id);
        self.record(id).address = address;
        Ok(address)
    }

    /// Frees the addresses that a VM without a guest no longer needs. Any sooner, and two guests could share one.
    pub(super) fn free_leases(&mut self, id: VmId) {
        let vm = self.record(id);
        let kept = (vm.phase != Phase::DONE).then_some(vm.address);
        self.leases.retain(|address, holder| *holder != id || Some(*address) == kept);
    }

    /// `one.vm.update` in merge mode, as an ordinary user.
    pub fn merge_attributes(&mut self, id: VmId, text: &str) -> Result<(), Refusal> {
        let held = &self.vm(id)?.attributes;
        let written = Attributes::parse(text).ok_or(Refusal::BadAttributes)?;
        if ADMINISTRATORS_ONLY.iter().any(|key| written.contains(key) && written.text(key) != held.text(key)) {
            return Err(Refusal::BadAttributes);
        }
        self.record(id).attributes.merge(written);
        self.announce_update(id, text);
        Ok(())
    }

    /// `one.vm.updateconf` in merge mode. Says whether the VM's state allows it.
    pub fn merge_context(&mut self, id: VmId, variables: BTreeMap<String, String>) -> bool {
        let phase = self.phase(id);
        if matches!(
            phase,
            Phase::Booting
                | Phase::Unknown
                | Phase::Entering(_)
                | Phase::SavingDisk(_)
                | Phase::BackingUp(_)
                | Phase::DONE
                | Phase::At(Rest::Stopped | Rest::Suspended)
        ) {
            return false;
        }
        self.record(id).variables.extend(variables);
        if phase == Phase::Running {
            self.command(HostCommand::Reconfigure(self.vms[&id].spec(&self.settings)));
        }
        true
    }

    pub fn set_attribute(&mut self, id: VmId, key: &str, value: &str) -> Result<(), Refusal> {
        self.vm(id)?;
        self.record(id).attributes.set(key, value);
        self.announce_update(id, &format!("{}={value}", key.to_ascii_uppercase()));
        Ok(())
    }

    pub fn erase_attribute(&mut self, id: VmId, key: &str) -> Result<(), Refusal> {
        self.vm(id)?;
        let attributes = &mut self.record(id).attributes;
        attributes.remove(key);
        // An erase writes back all that is left.
        let ready = attributes.iter().any(|(key, _)| key.ends_with("READY") && attributes.text(key) == Some("YES"));
        self.events.push_back(Event::Updated { vm: id, ready });
        Ok(())
    }

    fn announce_update(&mut self, vm: VmId, text: &str) {
        self.events.push_back(Event::Updated { vm, ready: text.replace(['"', ' '], "").contains("READY=YES") });
    }

    pub fn rename(&mut self, id: VmId, name: &str) -> Result<(), Refusal> {
        self.vm(id)?;
        self.record(id).name = name.into();
        Ok(())
    }

    /// Moves a VM to a phase, which runs out after `limit` if there is one.
    pub(super) fn enter(&mut self, id: VmId, phase: Phase, limit: Option<Duration>) {
        let deadline = limit.map(|limit| self.now + limit);
        let ended = (phase == Phase::DONE).then(|| self.now - self.started);
        let vm = self.record(id);
        (vm.phase, vm.ended) = (phase, ended);
        (vm.rebooting, vm.resumed_from) = (false, None);
        if let Phase::At(rest @ (Rest::Stopped | Rest::Undeployed)) = phase {
            vm.left_host_as = Some(rest);
        }
        if let Some(earlier) = std::mem::replace(&mut vm.deadline, deadline) {
            self.deadlines.remove(&(earlier, id));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
        self.unplaced.remove(&id);
        self.events.push_back(Event::Entered(id, phase));
        if phase == Phase::DONE {
            self.scheduled_backups.retain(|_, action| action.vm != id);
            self.faults.release(id);
            self.schedule();
        }
        self.follow_deployment(id, phase);
    }

    pub(super) fn command(&self, command: HostCommand) {
        // With no host listening, VMs simply never come up.
        let _ = self.host.send(command);
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let of_a_phase = self.deadlines.first().map(|(deadline, _)| *deadline);
        [of_a_phase, self.next_end_of_a_copy(), self.next_scheduled_backup()].into_iter().flatten().min()
    }

    pub(super) fn fire_timers(&mut self) {
        while let Some(&(deadline, id)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= self.now) {
            self.deadlines.remove(&(deadline, id));
            self.record(id).deadline = None;
            self.run_out(id);
        }
        self.end_due_copies();
        self.begin_due_backups();
    }
}
