//! Joins Slurm's nodes to OneFlow's VMs, and says what phase each pair is in. Every rule reads this.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use oneburst_appliance::{Mark, NodeTag};
use oneburst_cluster::{Config, Pool, PoolName};
use oneburst_onegate::{ServiceState, VmId, VmState};
use oneburst_slurm::{JobId, JobState, Node, Reservation};

use super::bookings::{self, Slot};
use super::memory::{Memory, VmMemory};
use super::{Action, Plan};
use crate::snapshot::{Cloud, Detail, Learned, Orders, Queue, Role, Snapshot};
use crate::time::Time;

/// A listing older than this is no ground for action.
const OLDEST_LISTING: Duration = Duration::from_secs(25);

pub(super) struct View<'a> {
    pub now: Time,
    pub cloud: &'a Cloud,
    pub queue: &'a Queue,
    pub config: &'a Config,
    /// The listing is current and whole, and the service is not being taken down.
    pub sure: bool,
    pub pools: Vec<PoolView<'a>>,
    /// Records of our service that no VM stands behind as its present node.
    pub strays: Vec<Worker<'a>>,
}

pub(super) struct PoolView<'a> {
    pub name: &'a PoolName,
    pub settings: Pool,
    pub role: &'a Role,
    pub learned: Option<&'a Learned>,
    pub orders: Orders,
    pub workers: Vec<Worker<'a>>,
    /// What its bookings still lack.
    pub slots: Vec<Slot<'a>>,
}

pub(super) struct Worker<'a> {
    pub id: VmId,
    pub listed: bool,
    pub detail: Option<&'a Detail>,
    pub node: Option<&'a Node>,
    pub mark: Option<Mark>,
    /// Jobs that squeue lists there in any state. A suspended one leaves the node looking empty.
    pub jobs: u32,
    pub newest_job: JobId,
    /// When the last of them must end.
    pub busy_until: u64,
    /// Those that name it, and not merely as one of all nodes.
    pub reservations: Vec<&'a Reservation>,
    /// One of them is near, or cannot be moved elsewhere.
    pub held: bool,
    pub phase: Phase,
    /// The time of the reading that shows that its guest does not run, if one does.
    pub seen_dead_at: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// On its way to having a node that takes jobs.
    Coming,
    Usable,
    /// It takes no new jobs, so that it can be replaced or restarted.
    Draining,
    /// An administrator took its node out of service.
    Kept,
    /// Slurm drained its node.
    Faulted,
    /// Its node does not answer Slurm.
    Silent,
    Leaving,
    /// Powered off, parked, failed or lost.
    Off,
    Gone,
}

impl Worker<'_> {
    pub fn state(&self) -> Option<VmState> {
        self.detail.map(|detail| detail.state)
    }

    pub fn is_reserved(&self) -> bool {
        !self.reservations.is_empty()
    }

    pub fn is_movable(&self) -> bool {
        self.reservations.iter().all(|reservation| reservation.is_movable())
    }

    pub fn is_idle(&self) -> bool {
        self.phase == Phase::Usable && !self.has_work()
    }

    pub fn has_work(&self) -> bool {
        self.jobs > 0 || self.node.is_some_and(|node| node.allocated.cpus > 0 || node.state.completing)
    }
}

impl PoolView<'_> {
    pub fn count(&self, phases: &[Phase]) -> u32 {
        self.workers.iter().filter(|worker| phases.contains(&worker.phase)).count() as u32
    }

    /// The VMs that count against `max`.
    pub fn live(&self) -> u32 {
        self.workers.len() as u32 - self.count(&[Phase::Gone])
    }

    pub fn is_autoscaled(&self) -> bool {
        self.settings.max.is_some()
    }

    pub fn is_scaling(&self) -> bool {
        self.is_autoscaled() && !self.orders.paused
    }

    /// How many more VMs `max` allows.
    pub fn room(&self) -> u32 {
        self.settings.max.map_or(0, |max| max.saturating_sub(self.live()))
    }

    /// Drains a usable node for another purpose than idleness, so that later rules no longer count on it.
    pub fn drain(&mut self, vm: VmId, mark: Mark, reason: &str, plan: &mut Plan) {
        for worker in self.workers.iter_mut().filter(|worker| worker.id == vm) {
            worker.phase = Phase::Draining;
            if let Some(node) = worker.node {
                plan.step(Action::Drain { node: node.name.clone(), mark }, reason);
            }
        }
    }

    pub fn is_outdated(&self, vm: VmId) -> bool {
        self.orders.refresh.is_some_and(|refresh| vm <= refresh.up_to)
    }

    /// Whether a VM must be seen before the pool's shape can be trusted.
    pub fn needs_shape(&self) -> bool {
        self.settings.max.is_some_and(|max| max > 0) && self.learned.is_none_or(|it| self.is_outdated(it.from))
    }
}

impl<'a> View<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        cloud: &'a Cloud,
        queue: &'a Queue,
        config: &'a Config,
        memory: &mut Memory,
        now: Time,
    ) -> Self {
        let ending = [ServiceState::Undeploying, ServiceState::FailedUndeploying, ServiceState::Done];
        let current = !snapshot.cloud_failed && now.since(cloud.read_at) < OLDEST_LISTING;
        let sure = current && cloud.complete && !ending.contains(&cloud.state);
        if sure {
            memory.skip_unwatched_time(now);
        }
        let mut joiner = Joiner::new(cloud, queue, std::mem::take(&mut memory.vms), now);
        let (mut nodes, superseded) = own_nodes(cloud, queue);
        let mut pools = Vec::new();
        for (name, role) in &cloud.roles {
            let (settings, lead) =
                (config.pool(name.as_str()).cloned().unwrap_or_default(), bookings::lead(memory, name));
            let mut workers: Vec<_> =
                role.vms.iter().map(|id| joiner.worker(*id, true, nodes.remove(id), memory)).collect();
            for worker in &mut workers {
                // Twice the lead, or a quicker boot than usual would let a VM go that was just booted for it.
                let keeps = |it: &&Reservation| {
                    settings.max.is_none() || !it.is_movable() || bookings::begins_by(it, now + lead * 2)
                };
                worker.held = worker.reservations.iter().any(keeps);
            }
            pools.push(PoolView {
                name,
                role,
                workers,
                slots: bookings::slots(&queue.reservations, name, &settings, now + lead),
                learned: snapshot.shapes.get(name),
                orders: snapshot.orders.get(name).copied().unwrap_or_default(),
                settings,
            });
        }
        let mut strays: Vec<_> =
            nodes.into_iter().map(|(id, node)| joiner.worker(id, false, Some(node), memory)).collect();
        strays.extend(superseded.into_iter().map(|(id, node)| joiner.superseded(id, node)));
        memory.pools.retain(|name, _| !sure || cloud.roles.contains_key(name));
        Self { now, cloud, queue, config, sure, pools, strays }
    }

    pub fn workers(&self) -> impl Iterator<Item = &Worker<'a>> {
        self.pools.iter().flat_map(|pool| &pool.workers)
    }
}

/// Each VM's node, and the records that a VM has left behind under an earlier name.
fn own_nodes<'a>(cloud: &Cloud, queue: &'a Queue) -> (BTreeMap<VmId, &'a Node>, Vec<(VmId, &'a Node)>) {
    let (mut nodes, mut superseded) = (BTreeMap::new(), Vec::new());
    for node in &queue.nodes {
        if let Some(tag) = NodeTag::of(node).filter(|tag| tag.service == cloud.service) {
            let present: &mut &Node = nodes.entry(tag.vm).or_insert(node);
            if present.name != node.name {
                let is_newer = node.slurmd_started > present.slurmd_started;
                superseded.push((tag.vm, if is_newer { std::mem::replace(present, node) } else { node }));
            }
        }
    }
    (nodes, superseded)
}

struct Joiner<'a> {
    cloud: &'a Cloud,
    earlier: BTreeMap<VmId, VmMemory>,
    jobs: HashMap<&'a str, (u32, JobId, u64)>,
    reservations: HashMap<&'a str, Vec<&'a Reservation>>,
    now: Time,
}

impl<'a> Joiner<'a> {
    fn new(cloud: &'a Cloud, queue: &'a Queue, earlier: BTreeMap<VmId, VmMemory>, now: Time) -> Self {
        let mut jobs: HashMap<_, (u32, JobId, u64)> = HashMap::new();
        for job in queue.jobs.iter().filter(|job| job.state != JobState::Pending) {
            for node in &job.nodes {
                let (count, newest, until) = jobs.entry(node.as_str()).or_default();
                (*count, *newest, *until) = (*count + 1, job.id.max(*newest), job.ends.unwrap_or(u64::MAX).max(*until));
            }
        }
        let mut reservations: HashMap<_, Vec<_>> = HashMap::new();
        for reservation in queue.reservations.iter().filter(|it| !it.is_blanket()) {
            reservation.nodes.iter().for_each(|node| reservations.entry(node.as_str()).or_default().push(reservation));
        }
        Self { cloud, earlier, jobs, reservations, now }
    }

    fn worker(&mut self, id: VmId, listed: bool, node: Option<&'a Node>, memory: &mut Memory) -> Worker<'a> {
        let now = self.now;
        let new = || VmMemory { noticed: now, fresh: node.is_none(), ..VmMemory::default() };
        let mut memo = self.earlier.remove(&id).unwrap_or_else(new);
        let started = node.map_or(0, |node| node.slurmd_started);
        let same_record = std::mem::replace(&mut memo.slurmd_started, started) == started;
        memo.node_since = node.map(|_| memo.node_since.filter(|_| same_record).unwrap_or(now));
        let is_news = |at: Time| memo.node_since.is_none_or(|since| at > since);

        let detail = self.cloud.details.get(&id).filter(|it| it.state == VmState::Done || is_news(it.read_at));
        let seen_dead_at = match detail {
            _ if !listed => Some(self.cloud.read_at).filter(|at| is_news(*at)),
            Some(detail) if is_dead(detail) => Some(detail.read_at),
            _ => None,
        };
        let mut worker = Worker { listed, detail, seen_dead_at, ..self.bare(id, node) };
        worker.phase = phase(&worker, &memo);
        let unusable = matches!(worker.phase, Phase::Coming | Phase::Silent | Phase::Off | Phase::Leaving);
        memo.unusable_since = unusable.then(|| memo.unusable_since.unwrap_or(now));
        memo.idle_since = worker.is_idle().then(|| memo.idle_since.unwrap_or(now));
        memory.vms.insert(id, memo);
        worker
    }

    /// No slurmd answers for it, so Slurm will set it down in time. It is dead from then on.
    fn superseded(&self, id: VmId, node: &'a Node) -> Worker<'a> {
        Worker { listed: true, ..self.bare(id, Some(node)) }
    }

    fn bare(&self, id: VmId, node: Option<&'a Node>) -> Worker<'a> {
        let name = node.map_or("", |node| node.name.as_str());
        let (jobs, newest_job, busy_until) = self.jobs.get(name).copied().unwrap_or_default();
        Worker {
            id,
            node,
            jobs,
            newest_job,
            mark: node.and_then(Mark::of),
            busy_until,
            reservations: self.reservations.get(name).cloned().unwrap_or_default(),
            held: false,
            listed: false,
            detail: None,
            phase: Phase::Gone,
            seen_dead_at: None,
        }
    }
}

fn is_dead(detail: &Detail) -> bool {
    match detail.state {
        VmState::Done | VmState::PoweredOff | VmState::Parked => true,
        // A host that stops reporting may well still run its guests.
        VmState::Lost | VmState::BootFailure => !detail.guest_answers,
        _ => false,
    }
}

fn phase(worker: &Worker, memo: &VmMemory) -> Phase {
    let state = worker.state();
    match (worker.node, worker.mark) {
        _ if !worker.listed || state == Some(VmState::Done) => Phase::Gone,
        (Some(node), _) if Mark::set_by_administrator(node) && worker.seen_dead_at.is_none() => Phase::Kept,
        (_, mark) if memo.condemned.is_some() || mark == Some(Mark::Terminating) => Phase::Leaving,
        _ if worker.seen_dead_at.is_some() => Phase::Off,
        _ if state == Some(VmState::ShuttingDown) => Phase::Silent,
        (None, _) | (_, Some(Mark::Joining | Mark::Booking | Mark::Left | Mark::Missing)) => Phase::Coming,
        (_, Some(Mark::Outdated | Mark::Restarting)) => Phase::Draining,
        (Some(node), None) if node.state.drain || node.state.invalid => Phase::Faulted,
        (Some(node), _) if node.state.summoned => Phase::Coming,
        (Some(node), _) if node.state.down || node.state.silent => Phase::Silent,
        _ => Phase::Usable,
    }
}
