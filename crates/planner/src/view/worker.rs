//! A VM together with its node, and the phase that the pair is in.

use core::net::Ipv4Addr;
use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use oneburst_model::cloud::{Listing, Place, Placement, VmDetail};
use oneburst_model::worker::WorkerState;
use oneburst_model::{CloudName, Mark, Moment, VmId, VmState};
use oneburst_slurm::{JobId, JobState, Node, Reservation};

use crate::memory::{BootStage, Memory, VmMemory};
use crate::snapshot::{Queue, Snapshot};
use crate::worker_report::{Reports, WorkerReport};

/// A worker agent connects within seconds of the controller's start. One that has not by this time is outdated.
const FIRST_REPORT_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Worker<'a> {
    pub id: VmId,
    /// Whether the provider lists the VM.
    pub is_listed: bool,
    pub detail: Option<&'a VmDetail>,
    pub place: Option<&'a Place>,
    pub cloud: Option<&'a CloudName>,
    /// Its place among its pool's subpools. `None` if the pool no longer uses its cloud.
    pub subpool: Option<usize>,
    /// False while its cloud cannot be read, when nothing is done to the VM or to its node.
    pub is_cloud_readable: bool,
    pub node: Option<&'a Node>,
    pub mark: Option<Mark>,
    pub load: NodeLoad,
    /// Reservations that list this node by name; `nodes=ALL` does not count.
    pub reservations: Vec<&'a Reservation>,
    /// Whether a reservation keeps the VM, since it is near or cannot be moved to another node.
    pub is_held: bool,
    /// Whether a job in the queue must have this very node, and so would fail if that were deleted.
    pub is_required: bool,
    /// Whether this plan moves a booking onto its node.
    pub awaits_booking: bool,
    /// Whether the VM has been told to stay out of the cluster.
    pub is_told_to_park: bool,
    /// Its agent's latest report, however old.
    pub report: Option<&'a WorkerReport>,
    pub agent: AgentStatus,
    /// Whether its agent is silent, and the controller's probes do not reach it.
    pub is_unreachable: bool,
    /// Whether that has lasted so long, and is so surely its own fault, that it counts as dead.
    pub is_lost: bool,
    /// A fenced VM counts as dead too, whatever it does, until it has booted again.
    pub is_fenced: bool,
    /// Whether it may mount the controller's `/home`.
    pub has_export: bool,
    /// What keeps it from working, in its agent's words or the cloud's.
    pub note: Option<Cow<'a, str>>,
    pub phase: Phase,
    /// The time of the reading that shows that the VM's guest does not run, if one does.
    pub seen_dead_at: Option<Moment>,
}

/// Whether a VM's worker agent speaks the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AgentStatus {
    /// It has reported to this run of the controller.
    Current,
    /// It has not had the chance or the time to.
    Unknown,
    /// It has had both, `since` then.
    Outdated { since: Moment },
}

/// The jobs that squeue lists on a node, in any state. A suspended job leaves the node's own record looking empty.
#[derive(Clone, Copy, Default)]
pub(crate) struct NodeLoad {
    pub jobs: u32,
    pub newest: JobId,
    /// When the last of them must end, in Slurm's seconds.
    pub busy_until: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// The VM is on its way to having a node that takes jobs.
    Starting,
    /// The VM runs, and has not joined in its `boot_timeout`. Only a pool that is scaled by hand keeps such a VM.
    Unjoined,
    Usable,
    /// The VM is a login node, and runs.
    ServingLogins,
    /// The node takes no new jobs, so that its VM can be replaced or restarted.
    Draining,
    AdministratorDrained,
    SlurmDrained,
    /// The node does not answer Slurm.
    NotResponding,
    /// The VM is to be terminated.
    Leaving,
    /// The VM stays out of the cluster, and has yet to be suspended or powered off.
    Parking,
    /// The VM has been suspended or powered off, to be woken when it is needed.
    Parked,
    /// The VM is off although it has not been parked, or is failed or lost.
    Off,
    Gone,
}

impl<'a> Worker<'a> {
    /// Its agent's report, unless the agent has fallen silent.
    pub fn current_report(&self) -> Option<&'a WorkerReport> {
        self.report.filter(|report| report.silent_since.is_none())
    }

    pub fn silent_for(&self, now: Moment) -> Option<Duration> {
        self.report?.silent_since.map(|since| now.since(since))
    }

    /// Whether its agent says that it has stopped slurmd, and will join anew when it is woken.
    pub fn stands_by(&self) -> bool {
        self.current_report().is_some_and(|report| report.state == WorkerState::StandingBy)
    }

    pub fn state(&self) -> Option<VmState> {
        self.detail.map(|detail| detail.state)
    }

    /// Why the VM has no host, if it waits for one.
    pub fn placement(&self) -> Option<Placement> {
        let detail = self.detail.filter(|detail| detail.state == VmState::Pending && self.phase == Phase::Starting)?;
        Some(detail.placement)
    }

    /// Whether the VM has ever been reported as up. The provider may wait for one that has not.
    pub fn is_ready(&self) -> bool {
        self.detail.is_some_and(|detail| detail.ready)
    }

    /// The id that `onevm` takes.
    pub fn cloud_id(&self) -> u32 {
        self.place.and_then(|place| place.id).unwrap_or(self.id.0)
    }

    /// Whether the VM says that its `packages` or its `setup` have failed.
    pub fn has_failed_to_install(&self) -> bool {
        self.note.as_ref().is_some_and(|note| note.starts_with(oneburst_model::software::FAILURE))
    }

    /// Whether it is worth asking the cloud to do anything to the VM.
    pub fn takes_actions(&self) -> bool {
        self.is_cloud_readable && self.place.is_none_or(|place| place.id.is_some() && !place.is_locked)
    }

    /// Its guest may still run, but the cloud can do nothing to it.
    pub fn is_on_a_lost_host(&self) -> bool {
        self.state() == Some(VmState::Lost)
    }

    pub fn is_reserved(&self) -> bool {
        !self.reservations.is_empty()
    }

    /// Whether all of the node's reservations can be moved to other nodes.
    pub fn is_movable(&self) -> bool {
        self.reservations.iter().all(|reservation| reservation.is_movable())
    }

    pub fn is_parked(&self) -> bool {
        matches!(self.phase, Phase::Parking | Phase::Parked)
    }

    pub fn is_idle(&self) -> bool {
        self.phase == Phase::Usable && !self.has_work()
    }

    pub fn has_work(&self) -> bool {
        self.load.jobs > 0 || self.node.is_some_and(|node| node.allocated.cpus > 0 || node.state.completing)
    }

    /// Whether the VM's record is worth reading often: its state is about to change, or no agent vouches for it.
    pub fn is_worth_inspecting(&self) -> bool {
        use Phase::{AdministratorDrained, Draining, Parked, ServingLogins, SlurmDrained, Unjoined, Usable};
        let is_steady =
            matches!(self.phase, Usable | ServingLogins | AdministratorDrained | SlurmDrained | Draining | Unjoined);
        self.is_listed && self.phase != Parked && (!is_steady || self.current_report().is_none())
    }
}

/// Makes the workers of one view, and brings the memory of each up to date.
pub(super) struct WorkerBuilder<'a> {
    cloud: &'a Listing,
    reports: Option<&'a Reports>,
    exports: &'a BTreeMap<VmId, Ipv4Addr>,
    earlier: BTreeMap<VmId, VmMemory>,
    loads: HashMap<&'a str, NodeLoad>,
    reservations: HashMap<&'a str, Vec<&'a Reservation>>,
    required: HashSet<&'a str>,
    now: Moment,
}

impl<'a> WorkerBuilder<'a> {
    pub fn new(
        cloud: &'a Listing,
        queue: &'a Queue,
        snapshot: &'a Snapshot,
        earlier: BTreeMap<VmId, VmMemory>,
        now: Moment,
    ) -> Self {
        let mut loads: HashMap<_, NodeLoad> = HashMap::new();
        for job in queue.jobs.iter().filter(|job| job.state != JobState::Pending) {
            for node in &job.nodes {
                let load = loads.entry(node.as_str()).or_default();
                load.jobs += 1;
                load.newest = load.newest.max(job.id);
                load.busy_until = load.busy_until.max(job.ends.unwrap_or(u64::MAX));
            }
        }
        let mut reservations: HashMap<_, Vec<_>> = HashMap::new();
        for reservation in queue.reservations.iter().filter(|reservation| !reservation.is_blanket()) {
            reservation.nodes.iter().for_each(|node| reservations.entry(node.as_str()).or_default().push(reservation));
        }
        let required = queue.jobs.iter().flat_map(|job| &job.request.required_nodes).map(String::as_str).collect();
        Self {
            cloud,
            reports: snapshot.reports.as_ref(),
            exports: &snapshot.exports,
            earlier,
            loads,
            reservations,
            required,
            now,
        }
    }

    pub fn worker(&mut self, id: VmId, is_listed: bool, node: Option<&'a Node>, memory: &mut Memory) -> Worker<'a> {
        let now = self.now;
        // Slurm may have taken jobs off the node while the controller's agent was away.
        let may_run_jobs = node.is_some_and(|node| node.state.down && node.state.silent);
        let first_seen = || VmMemory { noticed: now, is_new: node.is_none(), may_run_jobs, ..VmMemory::default() };
        let mut remembered = self.earlier.remove(&id).unwrap_or_else(first_seen);
        let started = node.map_or(0, |node| node.slurmd_started);
        let same_record = std::mem::replace(&mut remembered.slurmd_started, started) == started;
        remembered.node_since = node.map(|_| remembered.node_since.filter(|_| same_record).unwrap_or(now));
        let is_news = |at: Moment| remembered.node_since.is_none_or(|since| at > since);

        let detail = self.cloud.details.get(&id).filter(|it| it.state == VmState::Done || is_news(it.read_at));
        let bare = self.bare(id, node);
        let report = self.reports.and_then(|reports| reports.vms.get(&id)).filter(|_| is_listed);
        let is_connected = report.is_some_and(|report| report.silent_since.is_none());
        let is_unreachable = self.reports.is_some_and(|reports| reports.unreachable.contains_key(&id));
        let is_fenced = is_listed && self.reports.is_some_and(|reports| reports.fenced.contains(&id));
        let lost_at = memory.silences.get(&id).and_then(|silence| silence.lost_at).filter(|at| is_news(*at));
        let may_be_up = is_connected || (node.is_some_and(|node| !node.is_abandoned()) && !is_unreachable);
        let seen_dead_at = match detail {
            _ if !bare.is_cloud_readable => None,
            _ if !is_listed => Some(self.cloud.read_at).filter(|at| is_news(*at)),
            _ if is_fenced => Some(now),
            Some(detail) if is_dead(detail, may_be_up) => Some(detail.read_at),
            _ => lost_at,
        };
        let is_told_to_park = self.cloud.roles.values().any(|role| role.parked.contains(&id));
        if is_told_to_park && std::mem::take(&mut remembered.is_to_be_parked) {
            (remembered.termination_reason, remembered.unusable_since) = (None, None);
            (remembered.acted_at, remembered.power_actions) = (None, 0);
        }
        let problem = report.and_then(|report| report.problem.as_deref());
        let note = if is_connected { problem } else { detail.and_then(|detail| detail.note.as_deref()).or(problem) };
        let mut worker = Worker {
            is_listed,
            detail,
            seen_dead_at,
            is_told_to_park,
            report,
            is_unreachable,
            is_lost: lost_at.is_some(),
            is_fenced,
            has_export: self.exports.contains_key(&id),
            note: note.map(Cow::from),
            ..bare
        };
        worker.phase = phase(&worker, &remembered);
        let unusable = matches!(
            worker.phase,
            Phase::Starting | Phase::NotResponding | Phase::Off | Phase::Leaving | Phase::Parking
        );
        let since = remembered.unusable_since.filter(|_| worker.is_cloud_readable);
        remembered.unusable_since = unusable.then(|| since.unwrap_or(now));
        if since.is_none() {
            (remembered.excused, remembered.boot_stage) = (Duration::ZERO, None);
        }
        note_boot_stage(&worker, &mut remembered, now);
        note_work(&worker, &mut remembered);
        remembered.late_job_seen_at = remembered
            .late_job_seen_at
            .or(worker.has_work().then_some(now))
            .filter(|_| worker.mark == Some(Mark::Idle));
        remembered.clearing_since =
            (worker.mark == Some(Mark::Clearing)).then(|| remembered.clearing_since.unwrap_or(now));
        // Slurm's own record covers jobs that came and went between two readings.
        let last_busy = node.map_or(0, |node| node.last_busy);
        let stayed_idle = std::mem::replace(&mut remembered.last_busy, last_busy) == last_busy;
        remembered.idle_since = worker.is_idle().then(|| remembered.idle_since.filter(|_| stayed_idle).unwrap_or(now));
        memory.vms.insert(id, remembered);
        worker
    }

    /// Judges a worker's agent, once its phase is known. The time counts only while the VM is up and could report.
    pub fn agent_status(&self, worker: &Worker, remembered: &mut VmMemory) -> AgentStatus {
        if let Some(detail) = worker.detail {
            let is_up = detail.state == VmState::Running && detail.ready && detail.runs_worker_agent;
            remembered.was_up_at_first_sight.get_or_insert(is_up);
        }
        let is_up = match worker.phase {
            Phase::Usable | Phase::Draining => true,
            // A new one counts as in service before its agent has started.
            Phase::ServingLogins => remembered.was_up_at_first_sight == Some(true),
            _ => false,
        };
        let listening_since = self.reports.filter(|_| is_up && worker.report.is_none()).map(|it| it.listening_since);
        remembered.unreported_since = listening_since.map(|at| remembered.unreported_since.unwrap_or(self.now).max(at));
        match remembered.unreported_since {
            _ if worker.report.is_some() => AgentStatus::Current,
            Some(since) if self.now.since(since) >= FIRST_REPORT_TIMEOUT => AgentStatus::Outdated { since },
            _ => AgentStatus::Unknown,
        }
    }

    /// A record that a VM has left behind under an earlier name. No slurmd answers for it, so Slurm sets it down in
    /// time.
    pub fn superseded(&self, id: VmId, node: &'a Node) -> Worker<'a> {
        Worker { is_listed: true, ..self.bare(id, Some(node)) }
    }

    fn bare(&self, id: VmId, node: Option<&'a Node>) -> Worker<'a> {
        let name = node.map_or("", |node| node.name.as_str());
        let place = self.cloud.place_of(id);
        // Only its node says where a VM is that the provider has no record of.
        let is_its_cloud = |cloud: &CloudName| match place {
            Some(place) => place.cloud == *cloud,
            None => node.is_some_and(|node| node.features.iter().any(|feature| feature == cloud.as_str())),
        };
        let cloud = self.cloud.clouds.iter().find(|(name, _)| is_its_cloud(name));
        Worker {
            id,
            node,
            place,
            cloud: cloud.map(|(name, _)| name),
            subpool: None,
            is_cloud_readable: cloud.is_none_or(|(_, cloud)| cloud.error.is_none()),
            load: self.loads.get(name).copied().unwrap_or_default(),
            mark: node.and_then(Node::mark),
            reservations: self.reservations.get(name).cloned().unwrap_or_default(),
            is_held: false,
            is_required: self.required.contains(name),
            awaits_booking: false,
            is_told_to_park: false,
            report: None,
            agent: AgentStatus::Unknown,
            is_unreachable: false,
            is_lost: false,
            is_fenced: false,
            has_export: false,
            note: None,
            is_listed: false,
            detail: None,
            phase: Phase::Gone,
            seen_dead_at: None,
        }
    }
}

/// A long wait for a host or a slow copy of its disks takes nothing from the time that a VM has to join.
fn note_boot_stage(worker: &Worker, remembered: &mut VmMemory, now: Moment) {
    let stage = match (worker.phase, worker.state()) {
        (Phase::Starting, Some(VmState::Booting)) => BootStage::Placed,
        (Phase::Starting, Some(VmState::Running)) => BootStage::Running,
        _ => return,
    };
    if remembered.boot_stage.is_none_or(|(reached, _)| stage > reached) {
        remembered.boot_stage = Some((stage, now));
        remembered.note_progress(now);
    }
}

/// A job that Slurm has taken off a node that does not answer may still be there in the guest.
fn note_work(worker: &Worker, remembered: &mut VmMemory) {
    let answers = worker.seen_dead_at.is_none() && worker.node.is_some_and(|it| !it.state.down && !it.state.silent);
    if matches!(worker.state(), Some(VmState::PoweredOff | VmState::Pending)) {
        remembered.may_run_jobs = false;
    } else if worker.has_work() || answers {
        remembered.may_run_jobs = worker.has_work();
    }
}

fn is_dead(detail: &VmDetail, may_be_up: bool) -> bool {
    match detail.state {
        VmState::Done | VmState::PoweredOff | VmState::Parked => true,
        // A host that stops reporting may well still run its guests.
        VmState::Lost | VmState::BootFailure => !may_be_up,
        _ => false,
    }
}

fn phase(worker: &Worker, remembered: &VmMemory) -> Phase {
    let state = worker.state();
    let is_there = worker.seen_dead_at.is_none();
    let is_leaving = remembered.termination_reason.is_some() || worker.mark == Some(Mark::Terminating);
    let is_parked = worker.is_told_to_park && remembered.termination_reason.is_none();
    match (worker.node, worker.mark) {
        _ if !worker.is_listed || state == Some(VmState::Done) => Phase::Gone,
        (None, _) if remembered.woken_at.is_some() && !is_leaving => Phase::Starting,
        (None, _) if is_parked && matches!(state, Some(VmState::Parked | VmState::PoweredOff)) => Phase::Parked,
        (None, _) | (_, Some(Mark::Terminating)) if is_parked => Phase::Parking,
        (Some(node), None) if node.returns_from_a_reboot() && is_there && !is_leaving => Phase::Starting,
        (Some(node), _) if node.set_by_administrator() && is_there => Phase::AdministratorDrained,
        _ if is_leaving => Phase::Leaving,
        _ if !is_there => Phase::Off,
        _ if state == Some(VmState::ShuttingDown) => Phase::NotResponding,
        (None, _) | (_, Some(Mark::Joining | Mark::Booking | Mark::Left | Mark::Missing)) => Phase::Starting,
        // Its node is from before it booted, so neither a job nor a booking may count on that.
        _ if worker.current_report().is_some_and(|report| report.state == WorkerState::Preparing) => Phase::Starting,
        (_, Some(Mark::Outdated | Mark::Restarting)) => Phase::Draining,
        (Some(node), None) if node.state.drain || node.state.invalid => Phase::SlurmDrained,
        (Some(node), _) if node.state.summoned => Phase::Starting,
        (Some(node), _) if node.state.down || node.state.silent => Phase::NotResponding,
        _ => Phase::Usable,
    }
}
