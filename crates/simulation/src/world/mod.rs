//! The two models, the workers between them, and the controller's loop. A turn is one second.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use oneburst_cluster::Config;
use oneburst_model::{Mark, Moment, NodeTag, Now, PoolName, Time, VmId, VmState};
use oneburst_onegate::ServiceState;
use oneburst_onegate::oneflow::Service;
use oneburst_planner::{
    Action, Memory, Orders, Outcome, Plan, Queue, Refresh, Shapes, Slurmctld, Snapshot, Step, StepResult, plan,
};
use oneburst_slurm::{JobState, Node, NodeName, Partition, Shape};
use serde::Deserialize;

use crate::oneflow::{Fault, OneFlow, SERVICE};
use crate::slurm::{self, Slurm, Submission};

/// What users, administrators and accidents do. A VM or a job is named by its place among those there are.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Event {
    Wait(u32),
    Submit(Submission),
    Suspend(usize),
    Kill(usize),
    PowerOff(usize),
    /// Someone suspends a VM, where `Suspend` is of a job.
    SuspendVm(usize),
    Crash(usize),
    AdministratorDrains(usize),
    SlurmDrains(usize),
    /// For an hour from now.
    Reserve(usize),
    /// That many nodes of the first pool, from that many seconds ahead, for two minutes.
    Book(u32, u64),
    Start(Fault),
    End(Fault),
    Pause(usize),
    Refresh(usize),
    /// The refresh that follows an upgrade to a later Slurm.
    Upgrade(usize),
    /// The budget runs out, or is raised.
    Budget(bool),
    /// The controller dies after that many steps of its next plan that has any, and loses its state file or not.
    ControllerDies(usize, bool),
    /// slurmctld ends, and the agent starts it again.
    SlurmctldCrashes,
    /// The next listing claims to be complete, and lacks that role and its VMs.
    WrongListing(usize),
}

pub struct World {
    /// The time on Slurm's clock. The controller's steady clock shows the same.
    pub now: Time,
    pub config: Config,
    pub flow: OneFlow,
    pub slurm: Slurm,
    pub faults: BTreeSet<Fault>,
    pub orders: BTreeMap<PoolName, Orders>,
    pub over_budget: bool,
    pub shapes: Shapes,
    /// The service's roles. At first they are the pools of the configuration.
    pub roles: BTreeSet<PoolName>,
    /// The roles whose VMs do not run the worker agent.
    pub foreign_roles: BTreeSet<PoolName>,
    /// The pools that Slurm is configured with.
    pub pools: BTreeSet<PoolName>,
    /// The VMs that may mount `/home`. `None` in a cluster that exports nothing.
    pub exports: Option<BTreeSet<VmId>>,
    slurmctld: Slurmctld,
    memory: Memory,
    results: Vec<StepResult>,
    service: Option<Service>,
    role_left_out: Option<PoolName>,
    death: Option<(usize, bool)>,
}

impl World {
    pub fn new(config: Config) -> Self {
        let mut flow = OneFlow::default();
        config.pools.iter().for_each(|(name, pool)| flow.add(name, pool.min));
        let pools: BTreeSet<_> = config.pools.keys().cloned().collect();
        Self {
            now: Time::from_secs(1_800_000_000),
            config,
            flow,
            slurm: Slurm::default(),
            faults: BTreeSet::new(),
            orders: BTreeMap::new(),
            over_budget: false,
            shapes: Shapes::new(),
            roles: pools.clone(),
            foreign_roles: BTreeSet::new(),
            pools,
            exports: None,
            slurmctld: Slurmctld {
                recovered_at: None,
                loaded_at: Moment::default(),
                batch_start_timeout: Duration::from_secs(10),
            },
            memory: Memory::default(),
            results: Vec::new(),
            service: None,
            role_left_out: None,
            death: None,
        }
    }

    pub fn clocks(&self) -> Now {
        Now { wall: self.now, steady: Moment(self.now.0) }
    }

    pub fn shape(&self, pool: &PoolName) -> Shape {
        let pool = self.config.pools.get(pool).cloned().unwrap_or_default();
        let gpus = (pool.gpus > 0).then(|| ("h100".parse().ok(), pool.gpus)).into_iter().collect();
        Shape {
            sockets: 1,
            cores_per_socket: pool.cpus.unwrap_or(4),
            threads_per_core: 1,
            memory_mib: 8192,
            gpus,
            tmp_disk_mib: 0,
        }
    }

    pub fn node_of(&self, vm: VmId) -> Option<&Node> {
        self.slurm.nodes.values().find(|node| own_vm(node) == Some(vm))
    }

    /// `Wait` is the caller's to carry out.
    pub fn undergo(&mut self, event: &Event) {
        let running: Vec<_> = self.flow.vms.iter().filter(|(_, vm)| vm.guest_runs()).map(|(id, _)| *id).collect();
        let nth = |index: usize| running.get(index % running.len().max(1)).copied();
        let pool = |index: usize| self.config.pools.keys().nth(index % self.config.pools.len()).unwrap().clone();
        let sound_node =
            |index| self.node_of(nth(index)?).filter(|node| node.reason.is_empty()).map(|node| node.name.clone());
        match *event {
            Event::Wait(_) => {}
            Event::Submit(ref submission) => self.slurm.submit(submission, self.now.secs()),
            Event::Suspend(index) => {
                let mut jobs = self.slurm.jobs.iter_mut().filter(|it| it.job.state == JobState::Running);
                jobs.nth(index).into_iter().for_each(|it| it.job.state = JobState::Suspended);
            }
            Event::Kill(index) => self.set_state(nth(index), VmState::Done),
            Event::PowerOff(index) => self.set_state(nth(index), VmState::PoweredOff),
            Event::SuspendVm(index) => self.set_state(nth(index), VmState::Parked),
            Event::Crash(index) => self.set_state(nth(index), VmState::Lost),
            Event::AdministratorDrains(index) => self.drain(sound_node(index).as_ref(), "bad fan"),
            Event::SlurmDrains(index) => self.drain(sound_node(index).as_ref(), "Kill task failed"),
            Event::Reserve(index) => {
                if let Some(node) = sound_node(index).filter(|node| !self.slurm.is_reserved(node)) {
                    self.slurm.reserve([node.to_string()].into(), self.now.secs(), 3600);
                }
            }
            Event::Book(nodes, ahead) => {
                if self.slurm.reservations.is_empty() && self.shapes.contains_key(&pool(0).into()) {
                    let nodes = (1..=nodes).map(|number| pool(0).placeholder(number)).collect();
                    self.slurm.reserve(nodes, self.now.secs() + ahead, 120);
                }
            }
            Event::Start(fault) => drop(self.faults.insert(fault)),
            Event::End(fault) => drop(self.faults.remove(&fault)),
            Event::Budget(is_spent) => self.over_budget = is_spent,
            Event::Pause(index) => self.orders.entry(pool(index)).or_default().paused ^= true,
            Event::Refresh(index) | Event::Upgrade(index) => {
                let (size, at_once) = (self.flow.live(&pool(index)), matches!(event, Event::Upgrade(_)));
                let refresh = self.flow.vms.keys().max().map(|id| Refresh { up_to: *id, size, at_once });
                self.orders.entry(pool(index)).or_default().refresh = refresh;
            }
            Event::ControllerDies(after, loses_state) => self.death = Some((after, loses_state)),
            Event::SlurmctldCrashes => {
                self.slurmctld.loaded_at = self.clocks().steady;
                self.slurmctld.recovered_at = Some(self.slurmctld.loaded_at);
            }
            Event::WrongListing(index) => self.role_left_out = Some(pool(index)),
        }
    }

    fn set_state(&mut self, vm: Option<VmId>, state: VmState) {
        vm.and_then(|id| self.flow.vms.get_mut(&id)).into_iter().for_each(|vm| vm.enter(state));
    }

    fn drain(&mut self, node: Option<&NodeName>, reason: &str) {
        if let Some(node) = node.and_then(|name| self.slurm.nodes.get_mut(name)) {
            (node.state.drain, node.reason) = (true, reason.to_owned());
        }
    }

    /// Lets a second pass, and turns the controller's loop once.
    pub fn turn(&mut self) -> Plan {
        self.turn_watched(|_, _, _| ())
    }

    /// Like [`Self::turn`], and shows `watch` each step just before it is taken.
    pub fn turn_watched(&mut self, mut watch: impl FnMut(&Self, &Snapshot, &Step)) -> Plan {
        self.now = self.now + Duration::from_secs(1);
        self.flow.tick(&self.faults);
        let (slurm_runs, vms) = (!self.faults.contains(&Fault::SlurmDown), &self.flow.vms);
        if slurm_runs {
            let is_alive = |node: &Node| own_vm(node).is_none_or(|id| vms.get(&id).is_some_and(|vm| vm.guest_runs()));
            self.slurm.run_for_a_second(is_alive, self.now.secs());
            self.move_workers();
        }
        let snapshot = self.snapshot();
        let plan = plan(&snapshot, &self.config, &self.memory, self.clocks());
        self.memory = plan.memory.clone();
        // Slurm does not wait for the controller: jobs start between its reading and its steps.
        if slurm_runs {
            self.slurm.schedule(self.now.secs());
        }
        let death = self.death.take_if(|_| !plan.steps.is_empty());
        for step in plan.steps.iter().take(death.map_or(usize::MAX, |(after, _)| after)) {
            watch(self, &snapshot, step);
            let outcome = self.apply(&step.action);
            let at = self.clocks().steady;
            self.results.push(StepResult { action: step.action.clone(), outcome, planned_at: at, ended_at: at });
        }
        if let Some((_, loses_state)) = death {
            let stored = if loses_state { Default::default() } else { self.memory.to_stored(self.clocks()) };
            self.memory = Memory::from_stored(stored, self.clocks());
            self.results.clear();
            self.service = None;
            self.slurmctld.recovered_at = None;
        }
        plan
    }

    /// What the worker agents do: join when they have booted or find their node gone, and leave as they shut down.
    fn move_workers(&mut self) {
        let now = self.now.secs();
        for id in self.flow.vms.keys().copied().collect::<Vec<_>>() {
            let (vm, node) = (&self.flow.vms[&id], self.node_of(id).cloned());
            let has_rebooted =
                node.as_ref().is_some_and(|node| node.slurmd_started + u64::from(vm.age) < now && vm.age < 9);
            let leaves = vm.state == VmState::ShuttingDown && !self.faults.contains(&Fault::ShutdownIgnored);
            let joins =
                vm.can_join() && !self.foreign_roles.contains(&vm.pool) && !self.faults.contains(&Fault::GateDown);
            let joins = joins && (!self.over_budget || node.is_some());
            let tag = NodeTag { service: SERVICE, vm: id, pool: vm.pool.clone() };
            match node {
                Some(node) if leaves && !self.slurm.is_reserved(&node.name) => {
                    self.slurm.set_down(&node.name, Mark::Left.reason(), now);
                    self.slurm.nodes.remove(&node.name);
                }
                Some(node)
                    if !(joins
                        && (node.mark() == Some(Mark::Missing) && node.state.down
                            || has_rebooted && node.reason.is_empty())) => {}
                _ if joins => {
                    let node = slurm::node(&format!("{}-{id}", tag.pool), tag.to_string(), self.shape(&tag.pool), now);
                    self.slurm.set_down(&node.name, "", now);
                    let is_booked = |name: &String| tag.pool.placeholder_number(name).is_some();
                    let waits = self.slurm.reservations.iter().any(|it| it.nodes.iter().any(is_booked));
                    let name = node.name.clone();
                    self.slurm.nodes.insert(name.clone(), node);
                    self.drain(waits.then_some(&name), Mark::Booking.reason());
                    let vm = self.flow.vms.get_mut(&id).unwrap();
                    vm.ready = true;
                    vm.runs_worker_agent = true;
                    self.exports.iter_mut().for_each(|exports| _ = exports.insert(id));
                }
                _ => {}
            }
        }
    }

    fn snapshot(&mut self) -> Snapshot {
        let cloud_failed = self.faults.contains(&Fault::GateDown);
        if !cloud_failed {
            let mut service = self.flow.service(self.roles.iter(), self.clocks().steady);
            if self.faults.contains(&Fault::ListingGarbled) {
                service.complete = false;
                service.roles.values_mut().for_each(|role| role.vms.truncate(role.vms.len() / 2));
            }
            if let Some(role) = self.role_left_out.take() {
                service.roles.remove(role.as_str());
            }
            self.service = Some(service);
        }
        let queue = (!self.faults.contains(&Fault::SlurmDown)).then(|| Queue {
            read_at: self.clocks().steady,
            nodes: self.slurm.nodes.values().cloned().collect(),
            jobs: self.slurm.jobs.iter().map(|it| it.job.clone()).collect(),
            reservations: self.slurm.reservations.clone(),
            partitions: vec![Partition {
                name: "all".into(),
                up: true,
                node_sets: vec!["ALL".into()],
                ..Partition::default()
            }],
            ..Queue::default()
        });
        Snapshot {
            preemptible: BTreeMap::new(),
            cloud: self.service.as_ref().map(Service::listing),
            cloud_failed,
            queue,
            slurmctld: Some(self.slurmctld),
            pools: Some(self.pools.clone()),
            shapes: self.shapes.clone(),
            reports: None,
            exports: self.exports.iter().flatten().map(|vm| (*vm, vm.0.into())).collect(),
            exports_home: false,
            orders: self.orders.clone(),
            over_budget: self.over_budget,
            is_stopping: false,
            results: std::mem::take(&mut self.results),
            under_way: Vec::new(),
        }
    }

    fn apply(&mut self, action: &Action) -> Outcome {
        match action {
            Action::Drain { .. } | Action::Resume { .. } | Action::Down { .. } | Action::Delete { .. }
                if self.faults.contains(&Fault::SlurmRefuses) =>
            {
                return Outcome::Failed("scontrol failed: Access/permission denied".into());
            }
            Action::Drain { node, mark } => self.drain(Some(node), mark.reason()),
            Action::MoveReservation { reservation, nodes } => self.slurm.move_reservation(reservation, nodes),
            Action::Resume { node } | Action::Open { node, .. } => {
                let node = self.slurm.nodes.get_mut(node).unwrap();
                (node.state, node.reason) = Default::default();
            }
            Action::Down { node } => self.slurm.set_down(node, Mark::Missing.reason(), self.now.secs()),
            Action::Delete { node } if self.slurm.nodes[node].allocated.cpus > 0 => {
                return Outcome::Failed("scontrol failed: Requested nodes are busy".into());
            }
            Action::Delete { node } => drop(self.slurm.nodes.remove(node)),
            Action::Hasten { job } => {
                self.slurm.jobs.iter_mut().filter(|it| it.job.handle() == *job).for_each(|it| it.job.eligible = None);
            }
            Action::Release { .. }
            | Action::Free { .. }
            | Action::ForgetNodes { .. }
            | Action::SetPreemptMode { .. }
            | Action::Park { .. }
            | Action::Suspend { .. }
            | Action::Wake { .. }
            | Action::Evict { .. }
            | Action::Requeue { .. }
            | Action::Export { .. }
            | Action::Register { .. }
            | Action::Discard { .. }
            | Action::UpdateRecord { .. }
            | Action::RestorePlaceholder { .. } => {
                unreachable!("the model gives no cause for it")
            }
            Action::Learn { pool, learned, .. } => drop(self.shapes.insert(pool.clone().into(), learned.clone())),
            Action::EndRefresh { pool } => self.orders.get_mut(pool).unwrap().refresh = None,
            Action::Grow { pool, from, to, .. } => {
                if self.faults.contains(&Fault::NoLease) {
                    self.flow.phase = ServiceState::FailedScaling;
                    return Outcome::Failed("HTTP 400".into());
                }
                self.flow.add(pool, to - from);
                if self.faults.contains(&Fault::AnswersLost) {
                    return Outcome::Unknown("no answer came".into());
                }
            }
            Action::SetPools { pools } => self.pools = pools.clone(),
            Action::Unexport { vm } => self.exports.iter_mut().for_each(|exports| _ = exports.remove(vm)),
            Action::MarkReady { vm } => self.flow.vms.get_mut(vm).unwrap().ready = true,
            Action::PowerOn { vm } => self.set_state(Some(*vm), VmState::Pending),
            Action::PowerOff { vm } | Action::Terminate { vm, .. } => {
                let vm = self.flow.vms.get_mut(vm).unwrap();
                vm.next = if matches!(action, Action::PowerOff { .. }) { VmState::PoweredOff } else { VmState::Done };
                match (vm.state, matches!(action, Action::Terminate { hard: true, .. })) {
                    (VmState::Booting, _) | (VmState::ShuttingDown, false) => {}
                    (VmState::Running, false) => vm.enter(VmState::ShuttingDown),
                    _ => vm.enter(vm.next),
                }
            }
        }
        Outcome::Done
    }
}

/// The VM behind a node of the simulated service.
pub fn own_vm(node: &Node) -> Option<VmId> {
    node.tag().filter(|tag| tag.service == SERVICE).map(|tag| tag.vm)
}
