//! A model of the clouds' VMs, and of a provider through which the controller sees and changes them.

mod direct;

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use direct::Direct;
use oneburst_cluster::Config;
use oneburst_model::cloud::{Placement, VmDetail};
use oneburst_model::worker::WorkerState;
use oneburst_model::{CloudName, Moment, PoolName, ServiceId, Time, VmId, VmState};
use oneburst_planner::{Action, Outcome, Plan, Snapshot};
use oneburst_slurm::JobId;
use serde::Deserialize;

pub const SERVICE: ServiceId = ServiceId(9);
const SHUTDOWN: Duration = Duration::from_secs(2);
const SLOW_COPY: Duration = Duration::from_secs(30);
/// How long the scheduler takes to say why it has not placed a VM.
const SCHEDULER_INTERVAL: Duration = Duration::from_secs(3);

/// A condition that lasts until it is ended. With several clouds, the scheduler's and the quota's are of the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    NoCapacity,
    /// The scheduler places one VM at a time, and each one's disk takes half a minute to copy.
    SlowQueue,
    /// The scheduler has one message for a full host and for a VM that waits for its turn.
    OlderScheduler,
    NoLease,
    NoQuota,
    BootFailure,
    /// New guests never start their agent.
    BootHang,
    ShutdownIgnored,
    /// Requests for VMs get no answer. oned also gets each of them twice.
    AnswersLost,
    /// Actions on VMs wait some seconds for their turn.
    SlowActions,
    /// No cloud can be read or changed.
    GateDown,
    FirstCloudDown,
    /// An entry of OneGate's listing cannot be read.
    ListingGarbled,
    /// `exportfs` fails, so no VM gets `/home` or loses it.
    ExportRefused,
    SlurmDown,
    /// Slurm can be read, and refuses every change.
    SlurmRefuses,
}

/// How long a cloud takes.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// To place a VM, to start it, and to stop listing one that has ended.
    pub step: Duration,
    /// From a VM that runs to an agent that calls the controller.
    pub boot: Duration,
    /// The same for a suspended VM. One that is powered off boots.
    pub wake: Duration,
}

pub struct Vm {
    pub pool: PoolName,
    pub cloud: Option<CloudName>,
    pub state: VmState,
    pub since: Time,
    /// Whether the provider has yet to notice that state.
    pub is_state_new: bool,
    /// The state that it is on its way to, and when it gets there.
    pub(crate) goal: Option<(Time, VmState)>,
    /// Whether OneFlow has been told that it is up.
    pub ready: bool,
    /// Whether its worker agent has written to its record.
    pub runs_worker_agent: bool,
    /// Whether it has been told to stay out of the cluster.
    pub is_parked: bool,
    pub has_stale_record: bool,
    /// Since when no packet has reached it, if none does.
    pub cut_off_since: Option<Time>,
    pub is_migrating: bool,
    pub guest: Guest,
}

/// What goes on inside a VM.
#[derive(Default)]
pub struct Guest {
    pub booted_at: Time,
    pub agent: Agent,
    /// When its agent can first act, while the guest boots or wakes.
    pub(crate) starts_at: Option<Time>,
    pub state: WorkerState,
    /// Whether it has an order to register that it has yet to carry out.
    pub(crate) must_register: bool,
    /// Whether someone is logged in to it.
    pub is_in_use: bool,
    /// A job whose batch script has died, and whose other steps remain.
    pub lost_script: Option<JobId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Agent {
    #[default]
    Current,
    /// One of an earlier release, which keeps its node and never calls this controller.
    Outdated,
    /// It is stopped, or the guest has hung before starting it.
    Absent,
}

impl Vm {
    pub fn enter(&mut self, state: VmState, now: Time) {
        self.state = state;
        self.since = now;
        self.is_state_new = true;
        self.goal = None;
    }

    /// Starts the guest from nothing.
    pub fn boot(&mut self, agent: Agent, now: Time, timing: Timing) {
        self.guest = Guest { booted_at: now, agent, starts_at: Some(now + timing.boot), ..Guest::default() };
    }

    pub fn guest_runs(&self) -> bool {
        matches!(self.state, VmState::Running | VmState::ShuttingDown)
    }

    /// Whether it takes up room on a host, or is about to.
    pub fn is_paid_for(&self) -> bool {
        !matches!(self.state, VmState::Parked | VmState::PoweredOff | VmState::Done)
    }
}

/// The model of a provider. That of OneFlow is among this crate's tests, since no replay needs it.
pub trait Provider: Any {
    /// Follows the changes in the VMs' states, and forgets the VMs that it no longer lists.
    fn follow(&mut self, cloud: &mut Cloud, now: Time);

    /// Brings the snapshot's listing up to date, as far as the provider would have by now.
    fn read(&mut self, cloud: &Cloud, snapshot: &mut Snapshot, now: Time);

    /// Takes note of what a plan wants read.
    fn note_plan(&mut self, _: &Plan, _now: Time) {}

    /// Sends a request for VMs, or an action on one.
    fn send(&mut self, cloud: &mut Cloud, action: &Action, now: Time) -> Outcome;
}

pub struct Cloud {
    /// The VMs that the provider would list.
    pub vms: BTreeMap<VmId, Vm>,
    pub faults: BTreeSet<Fault>,
    pub timing: Timing,
    /// The roles whose VMs do not run the worker agent.
    pub foreign_roles: BTreeSet<PoolName>,
    first_cloud: Option<CloudName>,
    last_id: u32,
}

impl Cloud {
    pub fn new(config: &Config, timing: Timing) -> Self {
        Self {
            vms: BTreeMap::new(),
            faults: BTreeSet::new(),
            timing,
            foreign_roles: BTreeSet::new(),
            first_cloud: config.pools.values().find_map(|pool| pool.clouds.first().cloned()),
            // The controller is VM 1.
            last_id: 1,
        }
    }

    pub fn has(&self, fault: Fault) -> bool {
        self.faults.contains(&fault)
    }

    pub fn has_in(&self, cloud: &Option<CloudName>, fault: Fault) -> bool {
        *cloud == self.first_cloud && self.has(fault)
    }

    pub fn is_down(&self, cloud: &Option<CloudName>) -> bool {
        self.has(Fault::GateDown) || self.has_in(cloud, Fault::FirstCloudDown)
    }

    /// How many VMs of the pool have not ended.
    pub fn live(&self, pool: &PoolName) -> u32 {
        self.vms.values().filter(|vm| vm.pool == *pool && vm.state != VmState::Done).count() as u32
    }

    pub fn add(&mut self, pool: &PoolName, cloud: Option<&CloudName>, count: u32, now: Time) {
        for _ in 0..count {
            self.last_id += 1;
            let vm = Vm {
                pool: pool.clone(),
                cloud: cloud.cloned(),
                state: VmState::Pending,
                since: now,
                is_state_new: true,
                goal: None,
                ready: false,
                runs_worker_agent: false,
                is_parked: false,
                has_stale_record: false,
                cut_off_since: None,
                is_migrating: false,
                guest: Guest::default(),
            };
            self.vms.insert(VmId(self.last_id), vm);
        }
    }

    /// When a VM next changes by itself, if no fault holds it up.
    pub(crate) fn next_event(&self) -> Option<Time> {
        self.vms.values().flat_map(|vm| vm.goal.map(|(at, _)| at).into_iter().chain(vm.guest.starts_at)).min()
    }

    /// Says whether any VM has changed its state.
    pub(crate) fn advance_to(&mut self, now: Time, provider: &mut dyn Provider) -> bool {
        let mut vms = std::mem::take(&mut self.vms);
        let is_copied = |vm: &Vm| vm.state == VmState::Booting && self.has_in(&vm.cloud, Fault::SlowQueue);
        let mut is_host_busy = vms.values().any(is_copied);
        let mut has_changed = false;
        for vm in vms.values_mut() {
            let is_slow = self.has_in(&vm.cloud, Fault::SlowQueue);
            let has_room = !(self.has_in(&vm.cloud, Fault::NoCapacity) || (is_slow && is_host_busy));
            if let Some((_, goal)) = vm.goal.filter(|(at, _)| *at <= now) {
                vm.enter(goal, now);
            }
            if vm.state == VmState::Pending && has_room && vm.goal.is_none() && now >= vm.since + self.timing.step {
                vm.enter(VmState::Booting, now);
                is_host_busy |= is_slow;
            }
            if vm.state == VmState::Booting && now >= vm.since + if is_slow { SLOW_COPY } else { self.timing.step } {
                let hangs = self.has(Fault::BootHang) || self.foreign_roles.contains(&vm.pool);
                vm.enter(if self.has(Fault::BootFailure) { VmState::BootFailure } else { VmState::Running }, now);
                vm.boot(if hangs { Agent::Absent } else { Agent::Current }, now, self.timing);
            }
            has_changed |= vm.is_state_new;
        }
        self.vms = vms;
        provider.follow(self, now);
        self.vms.values_mut().for_each(|vm| vm.is_state_new = false);
        has_changed
    }

    /// The VM's own record.
    pub fn detail(&self, vm: &Vm, now: Time) -> VmDetail {
        let has_a_message = vm.state == VmState::Pending && now.since(vm.since) >= SCHEDULER_INTERVAL;
        let (placement, message) = if has_a_message && self.has_in(&vm.cloud, Fault::OlderScheduler) {
            (Placement::Unexplained, "it cannot be dispatched to any host")
        } else if has_a_message && self.has_in(&vm.cloud, Fault::NoCapacity) {
            (Placement::TurnedDown, "no host has enough capacity")
        } else {
            (Placement::Queued, "it waits for its turn")
        };
        VmDetail {
            read_at: Moment(now.0),
            state: vm.state,
            ready: vm.ready,
            runs_worker_agent: vm.runs_worker_agent,
            is_in_an_operation: vm.is_migrating,
            note: has_a_message.then(|| message.to_owned()),
            placement,
            place: None,
            addresses: Vec::new(),
        }
    }

    /// Carries out a request for VMs that the provider has let through.
    pub fn grow(&mut self, pool: &PoolName, cloud: &Option<CloudName>, count: u32, now: Time) -> Outcome {
        if self.is_down(cloud) {
            return Outcome::Skipped("the cloud does not answer".into());
        } else if self.has_in(cloud, Fault::NoLease) || self.has_in(cloud, Fault::NoQuota) {
            return Outcome::Failed("HTTP 400".into());
        }
        self.add(pool, cloud.as_ref(), count, now);
        if self.has(Fault::AnswersLost) { Outcome::Unknown("no answer came".into()) } else { Outcome::Done }
    }

    /// Carries out an action on one VM.
    pub fn act(&mut self, action: &Action, now: Time) -> Outcome {
        // What was wanted of a VM that has gone no longer matters.
        let Some(id) = action.vm().filter(|id| self.vms.get(id).is_some_and(|vm| vm.state != VmState::Done)) else {
            return Outcome::Done;
        };
        if self.is_down(&self.vms[&id].cloud) {
            return Outcome::Failed("the cloud does not answer".into());
        }
        let is_ignored = self.has(Fault::ShutdownIgnored);
        let vm = self.vms.get_mut(&id).expect("it was just found");
        let shut_down = |vm: &mut Vm, goal| {
            vm.enter(VmState::ShuttingDown, now);
            vm.goal = Some((now + SHUTDOWN, if is_ignored { VmState::Running } else { goal }));
        };
        match (action, vm.state) {
            (Action::MarkReady { .. }, _) => vm.ready = true,
            (Action::UpdateRecord { .. }, _) => vm.has_stale_record = false,
            (Action::Park { .. }, _) => vm.is_parked = true,
            (Action::Wake { .. }, state) => {
                vm.is_parked = false;
                match state {
                    VmState::PoweredOff => vm.enter(VmState::Pending, now),
                    VmState::Parked | VmState::Running => {
                        vm.enter(VmState::Running, now);
                        vm.guest.starts_at = Some(now + self.timing.wake);
                    }
                    _ => return Outcome::Failed(format!("a VM that is {state} cannot be resumed")),
                }
            }
            (Action::PowerOn { .. }, VmState::PoweredOff) => vm.enter(VmState::Pending, now),
            (Action::PowerOff { .. }, VmState::Running) => shut_down(vm, VmState::PoweredOff),
            (Action::Suspend { .. }, VmState::Running) => shut_down(vm, VmState::Parked),
            (Action::Terminate { hard: false, .. }, VmState::Running) => shut_down(vm, VmState::Done),
            (Action::Terminate { .. }, VmState::Parked | VmState::PoweredOff) => {
                vm.goal.get_or_insert((now + SHUTDOWN, VmState::Done));
            }
            (Action::Terminate { .. }, VmState::Booting)
            | (Action::Terminate { hard: false, .. }, VmState::ShuttingDown) => {}
            (Action::Terminate { .. }, _) => vm.enter(VmState::Done, now),
            (_, state) => return Outcome::Failed(format!("that is not available for a VM that is {state}")),
        }
        Outcome::Done
    }
}
