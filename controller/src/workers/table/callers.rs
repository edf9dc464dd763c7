//! The VMs that have connected since the agent started: what each has reported, and what it is to be sent.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use oneburst_appliance::guest::record::UsersAndMounts;
use oneburst_model::{Moment, NodeTag, VmId, printable};
use oneburst_planner::{Reports, WorkerReport};
use oneburst_protocol::{Assignment, Report, Role, WorkerState};
use oneburst_slurm::NodeName;
use tokio::sync::Notify;

use super::{Revision, Table};
use crate::workers::Cluster;

/// How long a VM waits for the cloud to show that the last holder of its name has ended, before it gets another.
const NAME_TIMEOUT: Duration = Duration::from_secs(3);

/// Stands for one session. Clones are the same connection.
#[derive(Clone)]
pub struct Connection {
    vm: VmId,
    pub address: Ipv4Addr,
    wake: Arc<Notify>,
}

impl Connection {
    pub fn new(vm: VmId, address: Ipv4Addr) -> Self {
        Self { vm, address, wake: Arc::default() }
    }

    /// Returns when the VM's assignment may have changed.
    pub async fn woken(&self) {
        self.wake.notified().await;
    }

    pub(super) fn wake(&self) {
        self.wake.notify_one();
    }

    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.wake, &other.wake)
    }
}

/// What a VM is to have.
pub struct Desired {
    /// The parts that every assignment has. The session adds the time, and what is new in the fields below.
    pub assignment: Assignment,
    pub cluster: Arc<Cluster>,
    pub services: Arc<UsersAndMounts>,
    pub revision: Arc<Revision>,
}

/// The last connection on which a VM has reported. It outlasts that connection, until the cloud no longer lists the VM.
pub(super) struct Caller {
    connection: Connection,
    report: Report,
    /// Chosen with its first assignment.
    name: Option<NodeName>,
    state_since: Moment,
    silent_since: Option<Moment>,
    registration: Registration,
    /// What it was last told of its node.
    is_registered: bool,
    may_open: bool,
    /// The latest revision that it has been sent, and the generation that carried that.
    sent_revision: (u64, u64),
    acknowledged_revision: u64,
    /// The generation that told it of the present parking.
    parked_at_generation: Option<u64>,
}

/// Whether a VM has been told to start slurmd since it booted or woke.
#[derive(Clone, Copy, PartialEq)]
enum Registration {
    /// It has not been considered yet.
    Undecided,
    /// Only the planner may give the order, since Slurm has a record under its name or its pool is closed.
    Held,
    /// The order is to go with the next assignment.
    Due,
    Ordered,
}

impl Caller {
    /// What the VM says of standing by holds only for the parking that it has acknowledged.
    fn state(&self) -> WorkerState {
        let has_acknowledged = self.parked_at_generation.is_some_and(|sent| self.report.generation >= sent);
        match self.report.state {
            WorkerState::StandingBy if !has_acknowledged => WorkerState::Preparing,
            state => state,
        }
    }
}

impl Table {
    /// Makes this the VM's connection, and has its last one closed.
    pub fn accept(&mut self, connection: &Connection) {
        if let Some(replaced) = self.connections.insert(connection.vm, connection.clone()) {
            replaced.wake();
        }
    }

    pub fn disconnect(&mut self, connection: &Connection, now: Moment) {
        self.note_silence(connection, now);
        if self.is_current(connection) {
            self.connections.remove(&connection.vm);
        }
    }

    fn is_current(&self, connection: &Connection) -> bool {
        self.connections.get(&connection.vm).is_some_and(|current| current.is(connection))
    }

    fn caller_of(&mut self, connection: &Connection) -> Option<&mut Caller> {
        self.callers.get_mut(&connection.vm).filter(|caller| caller.connection.is(connection))
    }

    pub fn note_silence(&mut self, connection: &Connection, now: Moment) {
        let Some(caller) = self.caller_of(connection).filter(|caller| caller.silent_since.is_none()) else { return };
        caller.silent_since = Some(now);
        let is_expected = caller.parked_at_generation.is_some();
        self.news.cloud |= !is_expected;
        self.is_revision_due = true;
        self.review_opening(connection.vm);
    }

    /// Ends a silence.
    pub fn note_heartbeat(&mut self, connection: &Connection) {
        if let Some(caller) = self.caller_of(connection) {
            caller.silent_since = None;
            self.suspects.remove(&connection.vm);
            self.review_opening(connection.vm);
        }
    }

    pub fn take_report(&mut self, connection: &Connection, report: Report, now: Moment) {
        let vm = connection.vm;
        if !self.is_current(connection) || !self.is_member(vm) {
            return connection.wake();
        }
        if self.caller_of(connection).is_none() {
            let caller = Caller {
                connection: connection.clone(),
                report: Report::default(),
                name: None,
                state_since: now,
                silent_since: None,
                registration: Registration::Undecided,
                is_registered: false,
                may_open: false,
                sent_revision: (0, 0),
                acknowledged_revision: 0,
                parked_at_generation: None,
            };
            self.callers.insert(vm, caller);
            self.suspects.remove(&vm);
            self.news.joins = true;
            connection.wake();
        }
        let (Some(caller), Some(member)) = (self.callers.get_mut(&vm), self.roster.members.get_mut(&vm)) else {
            return;
        };
        // It has started no slurmd since it booted, so this is a later boot than the one that had the jobs.
        if report.state == WorkerState::Preparing && std::mem::take(&mut member.is_fenced) {
            self.news.reports = true;
            self.is_revision_due = true;
        }
        if member.is_inherited || member.addresses != report.addresses {
            member.is_inherited = false;
            member.addresses.clone_from(&report.addresses);
            self.is_revision_due = true;
        }
        let (revision, generation) = caller.sent_revision;
        if revision > 0 && report.generation >= generation {
            caller.acknowledged_revision = revision;
            self.lagging.remove(&vm);
        }
        if report.state == WorkerState::Running && caller.registration != Registration::Due {
            caller.registration = Registration::Ordered;
        }
        self.news.reports |= report.problem != caller.report.problem;
        let earlier_state = caller.state();
        caller.report = report;
        if caller.state() != earlier_state {
            caller.state_since = now;
            self.news.reports |= matches!(caller.state(), WorkerState::StandingBy | WorkerState::Leaving);
        }
        self.review_opening(vm);
    }

    /// The VM's assignment, which its session is about to send as `generation` if any of it is new.
    ///
    /// `None` until the VM has reported and the controller has all the parts. An error is why the connection must close.
    pub fn assign(&mut self, connection: &Connection, generation: u64, now: Moment) -> Result<Option<Desired>, String> {
        let vm = connection.vm;
        if !self.is_current(connection) {
            return Err("this VM has connected again".to_owned());
        }
        if !self.is_member(vm) {
            return Err("the controller no longer lists this VM".to_owned());
        }
        let (Some(service), Some(cluster), Some(services), 1..) =
            (self.service(), self.cluster.clone(), self.services.clone(), self.latest.number)
        else {
            return Ok(None);
        };
        let Some(name) = self.name_for(connection, now)? else { return Ok(None) };
        let has_record = self.nodes.as_ref().is_some_and(|nodes| nodes.contains_key(&name));
        let is_registered = self.is_registered(vm);
        let member = &self.roster.members[&vm];
        let Some(caller) = self.callers.get_mut(&vm) else { return Ok(None) };

        let role = if member.is_fenced {
            Role::Fenced
        } else if member.is_parked {
            Role::Parked
        } else if cluster.is_login(&member.pool) {
            Role::Login
        } else {
            Role::Compute
        };
        // With nothing in the way the order goes at once, so that a usual join waits for no turn of the loop.
        if role == Role::Compute
            && caller.registration == Registration::Undecided
            && caller.state() == WorkerState::Preparing
        {
            if has_record || cluster.pools.get(&member.pool).is_some_and(|pool| pool.is_closed) {
                caller.registration = Registration::Held;
                self.news.reports = true;
            } else {
                caller.registration = Registration::Due;
                caller.state_since = now;
            }
        }
        let register = role == Role::Compute && caller.registration == Registration::Due;
        if register {
            caller.registration = Registration::Ordered;
        }
        caller.is_registered = is_registered;
        if role == Role::Parked {
            caller.parked_at_generation.get_or_insert(generation);
        }
        if caller.sent_revision.0 != self.latest.number {
            caller.sent_revision = (self.latest.number, generation);
        }
        let assignment = Assignment {
            generation,
            time: Default::default(),
            tag: NodeTag { service, vm, pool: member.pool.clone() },
            cloud: member.cloud.clone(),
            role,
            name,
            register,
            is_registered,
            may_mount_home: self.exports.get(&vm) == Some(&connection.address),
            firewall: self.latest.rules.clone(),
            probe: self.witnesses.get(&vm).cloned().unwrap_or_default(),
            controllers: cluster.controllers,
            settings: None,
            services: None,
            hosts: Default::default(),
            members: Default::default(),
            files: Default::default(),
        };
        Ok(Some(Desired { assignment, cluster, services, revision: Arc::clone(&self.latest) }))
    }

    /// The VM's name, which is chosen once for each connection. `None` until it has reported on this one, and while the
    /// cloud is asked whether the VM that has that name has ended.
    fn name_for(&mut self, connection: &Connection, now: Moment) -> Result<Option<NodeName>, String> {
        let Some(caller) = self.caller_of(connection) else { return Ok(None) };
        if caller.name.is_some() {
            return Ok(caller.name.clone());
        }
        let asked = caller.report.name.clone();
        let may_wait = now.since(caller.state_since) < NAME_TIMEOUT;
        if may_wait
            && asked.as_ref().is_some_and(|name| self.holder_may_have_ended(name, connection.vm, connection.address))
        {
            self.news.cloud = true;
            return Ok(None);
        }
        let claimed = self.claim_name(connection.vm, asked, connection.address);
        if let Some(caller) = self.caller_of(connection) {
            match &claimed {
                Ok(name) => caller.name = Some(name.clone()),
                Err(problem) => caller.report.problem = Some(problem.clone()),
            }
        }
        claimed.map(Some)
    }

    pub fn order_registration(&mut self, vm: VmId, now: Moment) {
        if let Some(caller) = self.callers.get_mut(&vm) {
            caller.registration = Registration::Due;
            caller.state_since = now;
            self.wake(vm);
        }
    }

    /// Whether Slurm has a node that the VM has registered since it booted or woke.
    fn is_registered(&self, vm: VmId) -> bool {
        let caller = self.callers.get(&vm).filter(|caller| caller.report.state == WorkerState::Running);
        caller.and_then(|caller| caller.name.as_ref()).is_some_and(|name| self.has_node(vm, name))
    }

    /// Wakes the sessions of the VMs that wait for a name, and of those whose nodes have come or gone.
    pub(super) fn note_new_reading(&self) {
        for (vm, caller) in &self.callers {
            if caller.name.is_none() || caller.is_registered != self.is_registered(*vm) {
                caller.connection.wake();
            }
        }
    }

    /// A VM that has been parked joins afterwards as a new one does.
    pub(super) fn note_parking_changed(&mut self, vm: VmId) {
        if let Some(caller) = self.callers.get_mut(&vm) {
            caller.parked_at_generation = None;
            caller.registration = Registration::Undecided;
            self.wake(vm);
        }
    }

    /// Works out whether the VM's node may be opened, and tells the loop when that becomes so.
    pub(super) fn review_opening(&mut self, vm: VmId) {
        let (Some(caller), Some(member)) = (self.callers.get_mut(&vm), self.roster.members.get(&vm)) else { return };
        let may_open = caller.report.state == WorkerState::Running
            && caller.report.is_healthy
            && caller.silent_since.is_none()
            && caller.acknowledged_revision >= self.everywhere.number
            && self.everywhere.includes(member)
            && self.latest.includes(member);
        self.news.joins |= may_open && !caller.may_open;
        caller.may_open = may_open;
    }

    /// Whether the VM is connected, its heartbeats arrive, and it has not been given up.
    pub(super) fn is_heard(&self, vm: VmId) -> bool {
        self.callers.get(&vm).is_some_and(|caller| caller.silent_since.is_none()) && !self.is_fenced(vm)
    }

    /// Whether the witness has reached that address, if it is heard and has tried.
    pub(super) fn probe_by(&self, witness: VmId, address: Ipv4Addr) -> Option<bool> {
        self.callers.get(&witness).filter(|_| self.is_heard(witness))?.report.probes.get(&address).copied()
    }

    pub(super) fn acknowledged_revision(&self, vm: VmId) -> u64 {
        self.callers.get(&vm).map_or(0, |caller| caller.acknowledged_revision)
    }

    pub fn reports(&self) -> Option<Reports> {
        let describe = |(vm, caller): (&VmId, &Caller)| {
            let report = WorkerReport {
                pool: self.roster.members.get(vm)?.pool.clone(),
                name: caller.name.clone(),
                address: caller.connection.address,
                state: caller.state(),
                state_since: caller.state_since,
                silent_since: caller.silent_since,
                may_register: matches!(caller.registration, Registration::Due | Registration::Ordered),
                may_open: caller.may_open,
                hardware: caller.report.hardware.clone(),
                problem: caller.report.problem.as_deref().map(printable),
                jobs_with_steps: caller.report.jobs_with_steps.clone(),
                jobs_without_script: caller.report.jobs_without_script.clone(),
                runs_job_script: caller.report.runs_job_script,
                is_in_use: caller.report.is_in_use,
                boot_id: caller.report.boot_id,
            };
            Some((*vm, report))
        };
        Some(Reports {
            listening_since: self.listening_since?,
            vms: self.callers.iter().filter(|(vm, _)| !self.is_fenced(**vm)).filter_map(describe).collect(),
            unreachable: self.unreachable(),
            fenced: self.roster.members.iter().filter(|(_, member)| member.is_fenced).map(|(vm, _)| *vm).collect(),
        })
    }
}
