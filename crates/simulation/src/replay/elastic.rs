//! The cloud of a replay, and the controller's loop. The loop turns only when a plan could differ from the last.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use oneburst_cluster::Config;
use oneburst_model::cloud::{Intake, Listing, Placement, Role, VmDetail};
use oneburst_model::{Mark, Moment, NodeTag, Now, ServiceId, Time, VmId, VmState};
use oneburst_planner::{Action, LearnedShape, Memory, Outcome, Queue, Snapshot, StepResult, plan};
use oneburst_slurm::{ArrayTasks, Job, JobId, JobState, Node, NodeName, Request};

use super::scheduler::{self, Scheduler};
use super::{Delays, Figures, Hardware};
use crate::trace::TraceJob;

const SERVICE: ServiceId = ServiceId(1);
/// The time between two turns of the loop when the first has left something to do.
const NEXT_TURN: Duration = Duration::from_millis(250);
/// While jobs wait or a pool has a schedule, time alone can change the plan. The loop then turns ever less often.
const FIRST_GLANCE: Duration = Duration::from_secs(2);
const SLOWEST_GLANCE: Duration = Duration::from_secs(60);
const SHUTDOWN: Duration = Duration::from_secs(2);
/// A job is given up on when it has been first in the queue of a cluster that has run nothing for this long.
const STANDSTILL: Duration = Duration::from_secs(24 * 3600);
/// The planner is shown this many of the waiting jobs, or four for each CPU that the pools can have if that is more.
const LEAST_QUEUE_SHOWN: usize = 1000;

struct Vm {
    pool: usize,
    name: NodeName,
    state: VmState,
    /// When it becomes a node if it runs, or else takes the state that goes with this.
    next: Option<(Time, VmState)>,
    mark: Option<Mark>,
    is_parked: bool,
}

pub(super) struct Cluster<'a> {
    config: Config,
    hardware: &'a Hardware,
    jobs: &'a [TraceJob],
    delays: Delays,
    slurm: Scheduler<'a>,
    vms: BTreeMap<VmId, Vm>,
    last_vm: u32,
    memory: Memory,
    /// What does not change from turn to turn stays in here.
    snapshot: Snapshot,
    /// The requests of the jobs in the queue.
    requests: HashMap<usize, Arc<Request>>,
}

impl<'a> Cluster<'a> {
    pub fn new(config: &Config, hardware: &'a Hardware, jobs: &'a [TraceJob], delays: Delays) -> Self {
        // One cloud stands for all, and the cluster has no nodes but its workers.
        let mut config = Config { clouds: Default::default(), attach: None, state: None, ..config.clone() };
        config.pools.retain(|_, pool| pool.role == oneburst_model::PoolRole::Compute);
        for pool in config.pools.values_mut() {
            pool.clouds.clear();
            pool.boot_timeout = pool.boot_timeout.max(delays.boot.max(delays.wake) * 2);
        }
        let shapes = hardware
            .pools
            .iter()
            .map(|it| (it.name.clone().into(), LearnedShape { shape: it.shape.clone(), from: VmId(0) }));
        let snapshot = Snapshot {
            pools: Some(config.pools.keys().cloned().collect()),
            shapes: shapes.collect(),
            queue: Some(Queue { partitions: hardware.slurms_partitions(), ..Queue::default() }),
            ..Snapshot::default()
        };
        let (slurm, (vms, memory, requests)) = (Scheduler::new(hardware, jobs), Default::default());
        Self { config, hardware, jobs, delays, slurm, vms, last_vm: 0, memory, snapshot, requests }
    }

    pub fn run(mut self, mut progress: impl FnMut(usize)) -> Figures {
        let mut now = self.slurm.began();
        for (index, pool) in self.hardware.pools.iter().enumerate() {
            let min = self.config.pools[&pool.name].min_at(now, Duration::ZERO, &self.config.time_zone);
            (0..min).for_each(|_| self.add_vm(index, now, now));
        }
        let has_a_schedule = self.config.pools.values().any(|pool| !pool.schedule.is_empty());
        let (mut next_turn, mut glance, mut worked_at) = (None, FIRST_GLANCE, now);
        loop {
            let was_stuck = self.is_stuck();
            let vms_have_changed = self.advance_vms(now);
            let changes = self.slurm.advance_to(now);
            let has_an_array = || self.slurm.running.values().any(|run| self.jobs[run.job].array.is_some());
            let is_news = vms_have_changed
                || changes.arrived_or_ended
                || (changes.started && (!self.slurm.waiting.is_empty() || has_an_array()));
            if is_news || next_turn.is_some_and(|at| at <= now) {
                let has_more_to_do = self.turn(now);
                glance = if is_news { FIRST_GLANCE } else { SLOWEST_GLANCE.min(glance * 2) };
                let may_grow =
                    !self.slurm.waiting.is_empty() && self.slurm.nodes.len() < self.hardware.most_vms() as usize;
                let glances = may_grow || (has_a_schedule && !self.slurm.is_done());
                let pause = has_more_to_do.then_some(NEXT_TURN).or(glances.then_some(glance));
                next_turn = pause.map(|pause| now + pause).into_iter().chain(self.next_idle_timeout(now)).min();
            }
            if !(was_stuck && self.is_stuck()) {
                worked_at = now;
            } else if now.since(worked_at) > STANDSTILL + self.delays.boot {
                self.slurm.give_up_on_first();
                worked_at = now;
            }
            progress(self.slurm.tally.started());
            let of_vms = self.vms.values().filter_map(|vm| Some(vm.next?.0));
            match of_vms.chain(next_turn).chain(self.slurm.next_event()).min() {
                Some(next) => now = next,
                None => return self.slurm.finish(),
            }
        }
    }

    /// Whether jobs wait while none runs.
    fn is_stuck(&self) -> bool {
        !self.slurm.waiting.is_empty() && self.slurm.running.is_empty()
    }

    fn next_idle_timeout(&self, now: Time) -> Option<Time> {
        let timeouts: Vec<_> = self.config.pools.values().map(|pool| pool.idle_timeout).collect();
        let idle = self.slurm.nodes.values().filter(|node| node.jobs == 0);
        idle.map(|node| node.last_busy + timeouts[node.pool]).filter(|due| *due > now).min()
    }

    fn add_vm(&mut self, pool: usize, now: Time, joins: Time) {
        self.last_vm += 1;
        let id = VmId(self.last_vm);
        let name = self.hardware.pools[pool].name.node_name(id).parse().expect("a pool's name can begin a node's");
        let (state, next) = (VmState::Running, Some((joins, VmState::Running)));
        self.vms.insert(id, Vm { pool, name, state, next, mark: None, is_parked: false });
        self.slurm.tally.count_vm(now, true);
    }

    /// Says whether any VM has changed.
    fn advance_vms(&mut self, now: Time) -> bool {
        let mut has_changed = false;
        self.vms.retain(|id, vm| {
            if let Some((_, state)) = vm.next.take_if(|(at, _)| *at <= now) {
                match state {
                    VmState::Running => self.slurm.add_node(*id, vm.pool, now),
                    _ if vm.state == VmState::ShuttingDown => self.slurm.tally.count_vm(now, false),
                    _ => {}
                }
                (vm.state, vm.mark, has_changed) = (state, None, true);
            }
            vm.state != VmState::Done
        });
        has_changed
    }

    /// Makes a plan and carries it out. Says whether another should follow at once.
    fn turn(&mut self, now: Time) -> bool {
        let steady = Moment(now.0);
        self.snapshot.cloud = Some(self.listing(steady));
        let (nodes, jobs) =
            (self.slurm.nodes.iter().map(|((_, vm), node)| self.node(*vm, node)).collect(), self.queue());
        let earlier = self.snapshot.queue.take().unwrap_or_default();
        self.snapshot.queue = Some(Queue { read_at: steady, nodes, jobs, ..earlier });
        let plan = plan(&self.snapshot, &self.config, &self.memory, Now { wall: now, steady });
        self.memory = plan.memory;
        self.snapshot.results.clear();
        for step in &plan.steps {
            self.apply(&step.action, now);
            let (action, outcome) = (step.action.clone(), Outcome::Done);
            self.snapshot.results.push(StepResult { action, outcome, planned_at: steady, ended_at: steady });
        }
        !plan.steps.is_empty() || plan.read_queue_soon
    }

    fn listing(&self, read_at: Moment) -> Listing {
        let mut roles = vec![Role::default(); self.hardware.pools.len()];
        for (id, vm) in &self.vms {
            roles[vm.pool].vms.push(*id);
            roles[vm.pool].parked.extend(vm.is_parked.then_some(*id));
        }
        let detail = |state| VmDetail {
            read_at,
            state,
            ready: true,
            runs_worker_agent: true,
            guest_answers: false,
            note: None,
            placement: Placement::Queued,
            place: None,
            addresses: Vec::new(),
        };
        Listing {
            read_at,
            service: SERVICE,
            source: "the model",
            complete: true,
            roles: self.hardware.pools.iter().map(|pool| pool.name.to_string()).zip(roles).collect(),
            details: self.vms.iter().map(|(id, vm)| (*id, detail(vm.state))).collect(),
            intake: Intake::Open { requests_at_once: usize::MAX },
            abilities: Default::default(),
            leftovers: Vec::new(),
            state_name: String::new(),
            clouds: BTreeMap::new(),
        }
    }

    fn node(&self, id: VmId, state: &scheduler::Node) -> Node {
        let (vm, pool) = (&self.vms[&id], &self.hardware.pools[state.pool]);
        let tag = NodeTag { service: SERVICE, vm: id, pool: pool.name.clone() };
        let mut node = crate::slurm::node(vm.name.as_str(), tag.to_string(), pool.shape.clone(), state.joined.secs());
        (node.allocated, node.last_busy) = (state.size.less(state.free), state.last_busy.0);
        (node.state.drain, node.reason) = (state.is_drained, vm.mark.map_or("", Mark::reason).to_owned());
        node
    }

    /// The running jobs, and as many of the waiting ones as could matter.
    fn queue(&mut self) -> Vec<Job> {
        let cpus: u64 = self.hardware.pools.iter().map(|it| u64::from(it.shape.cpus()) * u64::from(it.most_vms)).sum();
        let shown =
            self.slurm.waiting.iter().take(LEAST_QUEUE_SHOWN.max(4 * cpus as usize)).map(|index| (*index, None));
        let mut earlier = std::mem::take(&mut self.requests);
        let job = |(index, run): (usize, Option<&scheduler::Run>)| {
            let job = &self.jobs[index];
            let request = earlier.remove(&index).unwrap_or_else(|| self.hardware.request(job).into());
            self.requests.insert(index, Arc::clone(&request));
            let nodes = run.iter().flat_map(|run| &run.shares).map(|((_, vm), _)| self.vms[vm].name.to_string());
            Job {
                id: JobId(index as u32 + 1),
                state: if run.is_some() { JobState::Running } else { JobState::Pending },
                priority: 1,
                array: job.array.map(|id| ArrayTasks { array: JobId(id), first: job.line, count: 1, throttle: None }),
                nodes: nodes.collect(),
                submitted: job.arrives.secs(),
                ends: run.zip(request.minutes).map(|(run, minutes)| run.started.secs() + minutes * 60),
                request,
                ..Job::default()
            }
        };
        self.slurm.running.values().map(|run| (run.job, Some(run))).chain(shown).map(job).collect()
    }

    fn apply(&mut self, action: &Action, now: Time) {
        match action {
            Action::Grow { pool, from, to, .. } => {
                let index =
                    self.hardware.pools.iter().position(|it| it.name == *pool).expect("the planner has only these");
                (*from..*to).for_each(|_| self.add_vm(index, now, now + self.delays.boot));
                self.slurm.tally.boots += u64::from(to - from);
            }
            Action::Drain { node, mark } => self.set_mark(node, Some(*mark), now),
            Action::Resume { node } | Action::Open { node, .. } => self.set_mark(node, None, now),
            Action::Delete { node } => self.delete_node(vm_of(node)),
            Action::Terminate { vm, .. } => self.shut_down(*vm, VmState::Done, now),
            Action::Suspend { vm } => self.shut_down(*vm, VmState::Parked, now),
            Action::PowerOff { vm } => self.shut_down(*vm, VmState::PoweredOff, now),
            Action::Park { vm } => self.vm(*vm).is_parked = true,
            Action::Wake { vm } => self.wake(*vm, now),
            Action::MoveReservation { .. }
            | Action::Down { .. }
            | Action::RestorePlaceholder { .. }
            | Action::Hasten { .. }
            | Action::Release { .. }
            | Action::Free { .. }
            | Action::ForgetNodes { .. }
            | Action::SetPreemptMode { .. }
            | Action::Learn { .. }
            | Action::EndRefresh { .. }
            | Action::SetPools { .. }
            | Action::Unexport { .. }
            | Action::Evict { .. }
            | Action::Requeue { .. }
            | Action::Export { .. }
            | Action::Register { .. }
            | Action::Discard { .. }
            | Action::UpdateRecord { .. }
            | Action::MarkReady { .. }
            | Action::PowerOn { .. } => unreachable!("the model gives no cause to {action}"),
        }
    }

    fn vm(&mut self, id: VmId) -> &mut Vm {
        self.vms.get_mut(&id).expect("the planner acts on listed VMs")
    }

    fn set_mark(&mut self, node: &NodeName, mark: Option<Mark>, now: Time) {
        let id = vm_of(node);
        self.vm(id).mark = mark;
        let key = self.slurm.key(id, self.vms[&id].pool);
        self.slurm.nodes.entry(key).and_modify(|node| node.is_drained = mark.is_some());
        if mark.is_none() {
            self.slurm.ask_for_a_pass(now);
        }
    }

    fn delete_node(&mut self, id: VmId) {
        self.slurm.nodes.remove(&self.slurm.key(id, self.vms[&id].pool));
    }

    fn shut_down(&mut self, id: VmId, goal: VmState, now: Time) {
        self.delete_node(id);
        let vm = self.vm(id);
        vm.next = Some((now + SHUTDOWN, goal));
        if vm.state == VmState::Running {
            vm.state = VmState::ShuttingDown;
        }
    }

    fn wake(&mut self, id: VmId, now: Time) {
        let state = self.vm(id).state;
        let joins = now + if state == VmState::PoweredOff { self.delays.boot } else { self.delays.wake };
        let vm = self.vm(id);
        (vm.state, vm.next, vm.is_parked) = (VmState::Running, Some((joins, VmState::Running)), false);
        if state != VmState::Running {
            self.slurm.tally.count_vm(now, true);
        }
        self.slurm.tally.wakes += 1;
    }
}

fn vm_of(node: &NodeName) -> VmId {
    node.as_str().rsplit('-').next().and_then(|number| number.parse().ok()).expect("the model has named it")
}
