//! A model of OneFlow, with the states that block scaling.

use std::collections::{BTreeMap, BTreeSet};

use oneburst_model::cloud::{Placement, VmDetail};
use oneburst_model::{Moment, PoolName, ServiceId, VmId, VmState};
use oneburst_onegate::ServiceState;
use oneburst_onegate::oneflow::{Role, Service};
use serde::Deserialize;

pub const SERVICE: ServiceId = ServiceId(9);
const BOOT_SECONDS: u32 = 4;
const SLOW_COPY_SECONDS: u32 = 30;
const FAILED_BOOT_WINDOW: u32 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    NoCapacity,
    /// The scheduler places one VM at a time, and each one's disk takes half a minute to copy.
    SlowQueue,
    /// The scheduler has one message for a full host and for a VM that waits for its turn.
    OlderScheduler,
    NoLease,
    BootFailure,
    BootHang,
    ShutdownIgnored,
    AnswersLost,
    GateDown,
    /// An entry of the listing cannot be read.
    ListingGarbled,
    SlurmDown,
    /// Slurm can be read, and refuses every change to a node.
    SlurmRefuses,
}

pub struct Vm {
    pub pool: PoolName,
    pub state: VmState,
    pub ready: bool,
    /// Whether its worker agent has reported.
    pub runs_worker_agent: bool,
    pub hangs: bool,
    /// Seconds in its present state.
    pub age: u32,
    /// What it will be once it has shut down.
    pub next: VmState,
}

impl Vm {
    pub fn enter(&mut self, state: VmState) {
        (self.state, self.age) = (state, 0);
    }

    pub fn guest_runs(&self) -> bool {
        matches!(self.state, VmState::Running | VmState::ShuttingDown)
    }

    pub fn can_join(&self) -> bool {
        self.state == VmState::Running && !self.hangs && self.age >= BOOT_SECONDS
    }
}

pub struct OneFlow {
    /// The VMs that it lists.
    pub vms: BTreeMap<VmId, Vm>,
    pub phase: ServiceState,
    pub warnings: BTreeSet<PoolName>,
    last_id: u32,
    /// What the scheduler says of the VMs that it has not placed.
    placement: Placement,
}

impl Default for OneFlow {
    fn default() -> Self {
        Self {
            vms: BTreeMap::new(),
            phase: ServiceState::Running,
            warnings: BTreeSet::new(),
            last_id: 1,
            placement: Placement::Queued,
        }
    }
}

impl OneFlow {
    pub fn state(&self) -> ServiceState {
        if self.phase == ServiceState::Running && !self.warnings.is_empty() {
            ServiceState::Warning
        } else {
            self.phase
        }
    }

    pub fn listed(&self, pool: &PoolName) -> u32 {
        self.vms.values().filter(|vm| vm.pool == *pool).count() as u32
    }

    pub fn live(&self, pool: &PoolName) -> u32 {
        self.vms.values().filter(|vm| vm.pool == *pool && vm.state != VmState::Done).count() as u32
    }

    pub fn add(&mut self, pool: &PoolName, count: u32) {
        self.phase = ServiceState::Scaling;
        for _ in 0..count {
            self.last_id += 1;
            let (state, next) = (VmState::Pending, VmState::Done);
            self.vms.insert(
                VmId(self.last_id),
                Vm { pool: pool.clone(), state, next, ready: false, runs_worker_agent: false, hangs: false, age: 0 },
            );
        }
    }

    pub fn tick(&mut self, faults: &BTreeSet<Fault>) {
        let is_slow = faults.contains(&Fault::SlowQueue);
        let mut is_host_busy = is_slow && self.vms.values().any(|vm| vm.state == VmState::Booting);
        self.placement = if faults.contains(&Fault::OlderScheduler) {
            Placement::Unexplained
        } else if faults.contains(&Fault::NoCapacity) {
            Placement::TurnedDown
        } else {
            Placement::Queued
        };
        for vm in self.vms.values_mut() {
            vm.age += 1;
            match vm.state {
                VmState::Pending if !faults.contains(&Fault::NoCapacity) && !is_host_busy => {
                    vm.enter(VmState::Booting);
                    is_host_busy = is_slow;
                }
                VmState::Booting if is_slow && vm.age < SLOW_COPY_SECONDS => {}
                VmState::Booting if faults.contains(&Fault::BootFailure) => vm.enter(VmState::BootFailure),
                VmState::Booting => {
                    vm.hangs = faults.contains(&Fault::BootHang);
                    vm.enter(VmState::Running);
                    self.warnings.remove(&vm.pool);
                }
                VmState::ShuttingDown if vm.age < 2 => {}
                VmState::ShuttingDown if faults.contains(&Fault::ShutdownIgnored) => vm.enter(VmState::Running),
                VmState::ShuttingDown => vm.enter(vm.next),
                VmState::BootFailure if self.phase == ServiceState::Scaling && vm.age > FAILED_BOOT_WINDOW => {
                    self.phase = ServiceState::FailedScaling;
                }
                _ => {}
            }
            let is_off = matches!(vm.state, VmState::BootFailure | VmState::PoweredOff | VmState::Lost);
            if is_off && vm.age <= 1 && self.phase == ServiceState::Running {
                self.warnings.insert(vm.pool.clone());
            }
        }
        if self.phase == ServiceState::Scaling && self.vms.values().all(|vm| vm.ready || vm.state == VmState::Done) {
            self.phase = ServiceState::Running;
        }
        if self.phase == ServiceState::Running {
            self.vms.retain(|_, vm| vm.state != VmState::Done);
        }
    }

    pub fn service<'a>(&self, roles: impl Iterator<Item = &'a PoolName>, read_at: Moment) -> Service {
        let role = |pool: &PoolName| {
            let vms: Vec<_> = self.vms.iter().filter(|(_, vm)| vm.pool == *pool).map(|(id, _)| *id).collect();
            let state = if self.warnings.contains(pool) { ServiceState::Warning } else { self.phase };
            (pool.to_string(), Role { state, cardinality: vms.len() as u32, vms })
        };
        let detail = |(id, vm): (&VmId, &Vm)| {
            let has_a_message = vm.state == VmState::Pending && vm.age > 2;
            let placement = if has_a_message { self.placement } else { Placement::Queued };
            let message = match placement {
                Placement::Queued => "it waits for its turn",
                Placement::Unexplained => "it cannot be dispatched to any host",
                Placement::TurnedDown => "no host has enough capacity",
            };
            let note = has_a_message.then(|| message.to_owned());
            let Vm { state, ready, runs_worker_agent, .. } = *vm;
            (
                *id,
                VmDetail {
                    read_at,
                    state,
                    ready,
                    runs_worker_agent,
                    guest_answers: false,
                    note,
                    placement,
                    place: None,
                    addresses: Vec::new(),
                },
            )
        };
        Service {
            read_at,
            id: SERVICE,
            state: self.state(),
            complete: true,
            roles: roles.map(role).collect(),
            details: self.vms.iter().map(detail).collect(),
        }
    }
}
