//! A model of the clouds' VMs, and of the provider through which the controller sees and changes them.

mod direct;
mod oneflow;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use direct::Direct;
use oneburst_cluster::Config;
use oneburst_model::cloud::{Placement, VmDetail};
use oneburst_model::worker::WorkerState;
use oneburst_model::{CloudName, Moment, PoolName, ServiceId, Time, VmId, VmState};
use oneburst_planner::{Action, Outcome, Plan, Snapshot};
pub use oneflow::OneFlow;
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
    since: Time,
    /// Whether the provider has yet to notice that state.
    is_state_new: bool,
    /// The state that it is on its way to, and when it gets there.
    pub(crate) goal: Option<(Time, VmState)>,
    /// Whether OneFlow has been told that it is up.
    pub ready: bool,
    /// Whether its worker agent has written to its record.
    pub runs_worker_agent: bool,
    /// Whether it has been told to stay out of the cluster.
    pub is_parked: bool,
    pub has_stale_record: bool,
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

    /// `turned_down` is what the scheduler's message means, once it has given one.
    fn detail(&self, turned_down: Placement, now: Time) -> VmDetail {
        let has_a_message = self.state == VmState::Pending && now.since(self.since) >= SCHEDULER_INTERVAL;
        let placement = if has_a_message { turned_down } else { Placement::Queued };
        let message = match placement {
            Placement::Queued => "it waits for its turn",
            Placement::Unexplained => "it cannot be dispatched to any host",
            Placement::TurnedDown => "no host has enough capacity",
        };
        VmDetail {
            read_at: Moment(now.0),
            state: self.state,
            ready: self.ready,
            runs_worker_agent: self.runs_worker_agent,
            guest_answers: false,
            note: has_a_message.then(|| message.to_owned()),
            placement,
            place: None,
            addresses: Vec::new(),
        }
    }
}

pub type Vms = BTreeMap<VmId, Vm>;

pub enum Provider {
    OneFlow(OneFlow),
    Direct(Direct),
}

pub struct Cloud {
    /// The VMs that the provider would list.
    pub vms: Vms,
    pub provider: Provider,
    pub faults: BTreeSet<Fault>,
    pub timing: Timing,
    /// The roles whose VMs do not run the worker agent.
    pub foreign_roles: BTreeSet<PoolName>,
    first_cloud: Option<CloudName>,
    last_id: u32,
}

impl Cloud {
    /// It has the direct provider if the pools name clouds.
    pub fn new(config: &Config, timing: Timing) -> Self {
        let first_cloud = config.pools.values().find_map(|pool| pool.clouds.first().cloned());
        let provider = match first_cloud {
            Some(_) => Provider::Direct(Direct::new(config)),
            None => Provider::OneFlow(OneFlow::new(config)),
        };
        let faults = BTreeSet::new();
        // The controller is VM 1.
        Self { vms: Vms::new(), provider, faults, timing, foreign_roles: BTreeSet::new(), first_cloud, last_id: 1 }
    }

    pub fn has(&self, fault: Fault) -> bool {
        self.faults.contains(&fault)
    }

    fn has_in(&self, cloud: &Option<CloudName>, fault: Fault) -> bool {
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
                guest: Guest::default(),
            };
            self.vms.insert(VmId(self.last_id), vm);
        }
        if let Provider::OneFlow(oneflow) = &mut self.provider {
            oneflow.begin_scaling();
        }
    }

    /// When a VM next changes by itself, if no fault holds it up.
    pub(crate) fn next_event(&self) -> Option<Time> {
        self.vms.values().flat_map(|vm| vm.goal.map(|(at, _)| at).into_iter().chain(vm.guest.starts_at)).min()
    }

    /// Says whether any VM has changed its state.
    pub(crate) fn advance_to(&mut self, now: Time) -> bool {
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
        match &mut self.provider {
            Provider::OneFlow(oneflow) => oneflow.follow(&mut vms, now),
            Provider::Direct(_) => vms.retain(|_, vm| {
                vm.state != VmState::Done || now < vm.since + 3 * self.timing.step || self.is_down(&vm.cloud)
            }),
        }
        vms.values_mut().for_each(|vm| vm.is_state_new = false);
        self.vms = vms;
        has_changed
    }

    fn detail(&self, vm: &Vm, now: Time) -> VmDetail {
        let placement = if self.has_in(&vm.cloud, Fault::OlderScheduler) {
            Placement::Unexplained
        } else if self.has_in(&vm.cloud, Fault::NoCapacity) {
            Placement::TurnedDown
        } else {
            Placement::Queued
        };
        vm.detail(placement, now)
    }

    /// Brings the snapshot's listing up to date, as far as the provider would have by now.
    pub fn read(&mut self, snapshot: &mut Snapshot, now: Time) {
        match self.provider {
            Provider::OneFlow(_) => oneflow::read(self, snapshot, now),
            Provider::Direct(ref direct) => direct.read(self, snapshot, now),
        }
    }

    /// Takes note of what a plan wants read.
    pub(crate) fn follow(&mut self, plan: &Plan, now: Time) {
        if let Provider::OneFlow(oneflow) = &mut self.provider {
            oneflow.inspect.clone_from(&plan.inspect);
            if plan.read_cloud_soon {
                oneflow.hurry(now);
            }
        }
    }

    pub(crate) fn grow(
        &mut self,
        pool: &PoolName,
        cloud: &Option<CloudName>,
        from: u32,
        to: u32,
        now: Time,
    ) -> Outcome {
        let is_refused = self.has_in(cloud, Fault::NoLease) || self.has_in(cloud, Fault::NoQuota);
        let is_answer_lost = self.has(Fault::AnswersLost);
        let is_down = self.is_down(cloud);
        let is_as_planned = match &mut self.provider {
            Provider::OneFlow(oneflow) => {
                oneflow.hurry(now);
                oneflow.service(&self.vms, now).takes_scale(pool.as_str(), from, to)
            }
            Provider::Direct(_) => self.vms.values().filter(|vm| vm.pool == *pool).count() as u32 <= from,
        };
        if is_down || !is_as_planned {
            return Outcome::Skipped("the pool has changed since the plan was made".into());
        }
        match (&mut self.provider, cloud) {
            (Provider::OneFlow(oneflow), _) if is_refused => oneflow.fail_scaling(),
            (Provider::Direct(direct), Some(cloud)) if is_answer_lost && !is_refused => {
                direct.add_leftover(cloud, VmId(self.last_id + 1), "another VM has its number");
            }
            _ => {}
        }
        if is_refused {
            return Outcome::Failed("HTTP 400".into());
        }
        self.add(pool, cloud.as_ref(), to - from, now);
        if is_answer_lost { Outcome::Unknown("no answer came".into()) } else { Outcome::Done }
    }

    pub(crate) fn discard(&mut self, cloud: &CloudName, id: u32) -> Outcome {
        if self.is_down(&Some(cloud.clone())) || self.has(Fault::ShutdownIgnored) {
            return Outcome::Failed("its host does not answer".into());
        }
        if let Provider::Direct(direct) = &mut self.provider {
            direct.leftovers.retain(|leftover| (&leftover.cloud, leftover.id) != (cloud, id));
        }
        Outcome::Done
    }

    /// Carries out an action on one VM.
    pub(crate) fn act(&mut self, id: VmId, action: &Action, now: Time) -> Outcome {
        // What was wanted of a VM that has gone no longer matters.
        let Some(vm) = self.vms.get(&id).filter(|vm| vm.state != VmState::Done) else { return Outcome::Done };
        if self.is_down(&vm.cloud) {
            return Outcome::Failed("the cloud does not answer".into());
        }
        let is_ignored = self.has(Fault::ShutdownIgnored);
        let vm = self.vms.get_mut(&id).expect("it was just found");
        match (&mut self.provider, &vm.cloud) {
            (Provider::OneFlow(oneflow), _) => oneflow.hurry(now),
            // oned cannot terminate a VM whose host is lost.
            (Provider::Direct(direct), Some(cloud))
                if vm.state == VmState::Lost && matches!(action, Action::Terminate { .. }) =>
            {
                direct.add_leftover(cloud, id, "it was abandoned on a lost host");
                self.vms.remove(&id);
                return Outcome::Done;
            }
            (Provider::Direct(_), _) => {}
        }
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
