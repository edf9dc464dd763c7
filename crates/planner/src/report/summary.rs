//! The cluster in figures, for `oneburst status` and the dashboard.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use oneburst_model::cloud::{Place, Placement};
use oneburst_model::{CloudName, Mark, Now, PoolName, ServiceId, Time, VmId, VmState, printable, roughly};
use oneburst_slurm::{Job, JobState, NodeName, Reservation};
use serde::{Deserialize, Serialize};

use super::Explanations;
use crate::action::Action;
use crate::demand::Demand;
use crate::draft::Draft;
use crate::memory::Memory;
use crate::view::{Phase, PoolView, SubpoolView, View, Worker};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// Slurm knows every pool that can be known, and so accepts each job that one of them could run.
    pub ready: bool,
    pub service: Option<ServiceId>,
    pub service_state: Option<String>,
    pub pools: Vec<PoolSummary>,
    /// The login nodes, of which those that run count as idle.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub login: Option<PoolSummary>,
    pub running_jobs: usize,
    pub pending_jobs: usize,
    /// The commonest reasons to wait, and for how many jobs each holds.
    pub waiting: Vec<(usize, String)>,
    pub bookings: Vec<BookingSummary>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolSummary {
    pub name: PoolName,
    pub min: u32,
    pub max: Option<u32>,
    pub shape: Option<String>,
    pub vms: u32,
    pub idle: u32,
    pub busy: u32,
    /// Those of the busy VMs that take no new jobs.
    #[serde(default)]
    pub draining: u32,
    pub booting: u32,
    /// Those of the booting VMs that wait for a host.
    #[serde(default)]
    pub unplaced: u32,
    pub leaving: u32,
    /// VMs that are kept to be woken.
    #[serde(default)]
    pub parked: u32,
    /// VMs that a refresh is to replace, or that were made from other settings than the pool has now.
    #[serde(default)]
    pub outdated: u32,
    /// VMs that are drained, not responding, unjoined, powered off or lost.
    pub unavailable: u32,
    /// VMs that it has yet to ask for.
    pub wanted: u32,
    /// VMs that its jobs have or could be given, up to `max`, whether or not the cloud has them.
    pub demand: u32,
    pub newest_vm: Option<VmId>,
    /// How long a new VM takes to join, in the slowest of its clouds.
    #[serde(default)]
    pub usual_boot_ms: Option<u64>,
    pub paused: bool,
    pub refreshing: bool,
    pub backing_off: bool,
    /// When the back-off ends.
    pub retry_at_ms: Option<Time>,
    /// How many of its VMs are in each cloud. Empty with a provider that does not tell clouds apart.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub clouds: BTreeMap<CloudName, u32>,
    /// Those of the clouds that cannot be read now.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unreadable_clouds: BTreeSet<CloudName>,
}

impl PoolSummary {
    /// What is wrong with the pool.
    pub fn troubles(&self, now: Time) -> Vec<String> {
        let back_off = self.retry_at_ms.map(|at| format!("backs off {}", roughly(at.since(now))));
        let clouds = self.unreadable_clouds.iter().map(|cloud| format!("cloud {cloud} cannot be read"));
        back_off.into_iter().chain(clouds).collect()
    }

    /// What is worth knowing of a sound pool: its orders, its outdated VMs, and where its VMs are if it has several clouds.
    pub fn notes(&self) -> Vec<String> {
        let flags = [(self.paused, "paused"), (self.refreshing, "refreshing")];
        let flags = flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag.to_owned());
        let spread = self.clouds.iter().filter(|(_, vms)| **vms > 0 && self.clouds.len() > 1);
        let outdated = (self.outdated > 0).then(|| format!("{} outdated", self.outdated));
        flags.chain(outdated).chain(spread.map(|(cloud, vms)| format!("{vms} in {cloud}"))).collect()
    }

    /// The troubles, the counts that `status` has no column for, and the notes, as one line.
    pub fn remarks(&self, now: Time) -> String {
        let counts = [(self.parked, "parked"), (self.draining, "draining"), (self.unplaced, "waiting for a host")];
        let counts = counts.into_iter().filter(|(vms, _)| *vms > 0).map(|(vms, state)| format!("{vms} {state}"));
        [self.troubles(now), counts.collect(), self.notes()].concat().join(", ")
    }
}

/// A reservation of certain nodes or placeholders, other than for maintenance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BookingSummary {
    pub name: String,
    pub start_ms: Time,
    pub end_ms: Time,
    pub nodes: u32,
    /// How many of its nodes take jobs now.
    pub ready: u32,
}

impl BookingSummary {
    pub fn outlook(&self, now: Time) -> String {
        if self.start_ms > now {
            format!("starts in {}", roughly(self.start_ms.since(now)))
        } else {
            format!("ends in {}", roughly(self.end_ms.since(now)))
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct WorkerSummary {
    pub vm: VmId,
    #[serde(flatten)]
    pub place: Option<Place>,
    pub pool: PoolName,
    pub node: Option<NodeName>,
    pub state: WorkerState,
    pub condition: Option<WorkerCondition>,
    pub jobs: u32,
    pub cpus: u32,
    pub busy_cpus: u32,
    /// What is wrong with the worker.
    pub remark: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum WorkerState {
    Busy,
    Idle,
    Booting,
    Leaving,
    Parked,
    Unavailable,
}

impl WorkerState {
    fn of(worker: &Worker) -> Option<Self> {
        use Phase::{AdministratorDrained, Draining, SlurmDrained, Usable};
        Some(match worker.phase {
            // A drained node goes on with the jobs that it has.
            Usable | Draining | AdministratorDrained | SlurmDrained if worker.has_work() => Self::Busy,
            Phase::Usable if worker.mark == Some(Mark::Clearing) => Self::Unavailable,
            Phase::Usable | Phase::ServingLogins => Self::Idle,
            Phase::Starting => Self::Booting,
            Phase::Leaving | Phase::Draining | Phase::Parking => Self::Leaving,
            Phase::Parked => Self::Parked,
            Phase::AdministratorDrained | Phase::SlurmDrained | Phase::NotResponding | Phase::Unjoined | Phase::Off => {
                Self::Unavailable
            }
            Phase::Gone => return None,
        })
    }
}

/// What a worker's state alone would hide.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum WorkerCondition {
    /// It counts as booting, and has no host yet.
    Unplaced,
    /// It is busy, and takes no new jobs.
    Draining,
    /// It is unavailable, since Slurm or an administrator has drained it.
    Drained,
}

impl WorkerCondition {
    fn of(worker: &Worker) -> Option<Self> {
        use Phase::{AdministratorDrained, Draining, SlurmDrained};
        match worker.phase {
            Draining | AdministratorDrained | SlurmDrained if worker.has_work() => Some(Self::Draining),
            AdministratorDrained | SlurmDrained if worker.node.is_some_and(|it| it.state.drain) => Some(Self::Drained),
            _ => worker.placement().map(|_| Self::Unplaced),
        }
    }
}

pub(crate) fn summarise(
    view: &View,
    demand: &Demand,
    wanted: &[u32],
    draft: &Draft,
    explanations: &Explanations,
) -> Summary {
    let is_known = |pool: &PoolView| pool.subpools.iter().all(|it| is_known(view, pool, it, &draft.memory));
    let is_changing =
        draft.steps.iter().any(|step| matches!(step.action, Action::Learn { .. } | Action::SetPools { .. }));
    // A site's own jobs are read only at times, and are not counted.
    let explained: HashSet<_> = demand.waits.iter().filter(|_| view.site.is_attached).map(|(job, _)| *job).collect();
    let counts = |job: &&Job| {
        !view.site.is_attached || explained.contains(&job.id) || job.nodes.iter().any(|it| view.is_own_name(it))
    };
    let jobs = view.queue.jobs.iter().filter(counts);
    let pending = jobs.clone().filter(|job| job.state == JobState::Pending);
    let all = wanted.iter().enumerate().map(|(index, it)| pool_summary(view, demand, index, *it, draft));
    let (login, pools): (Vec<_>, Vec<_>) = all.partition(|it| view.config.is_login(it.name.as_str()));
    Summary {
        login: login.into_iter().next(),
        ready: !is_changing && view.pools.iter().all(is_known),
        service: Some(view.cloud.service),
        service_state: Some(view.cloud.state_name.clone()),
        pools,
        running_jobs: jobs.count() - pending.clone().count(),
        pending_jobs: pending.map(|job| job.array.map_or(1, |tasks| tasks.count as usize)).sum(),
        waiting: explanations.commonest(4),
        bookings: bookings(view),
    }
}

/// Whether Slurm knows the subpool's shape, or cannot be told of it for now.
fn is_known(view: &View, pool: &PoolView, subpool: &SubpoolView, memory: &Memory) -> bool {
    let is_crowded_out = pool.room() == 0 && pool.shapes().count() > 0 && pool.workers_shaped_as(subpool).count() == 0;
    let hindered =
        pool.orders.paused || memory.failure(&subpool.name).is_some() || subpool.on_offer(memory, view.now) == 0;
    let learning_shape = memory.pools.get(&subpool.name).is_some_and(|remembered| remembered.learning_shape);
    let is_to_come = pool.workers_shaped_as(subpool).any(|it| it.phase == Phase::Starting && it.is_cloud_readable);
    let is_awaited = learning_shape || (pool.needs_shape_in(subpool) && subpool.learned.is_none());
    !is_awaited || is_crowded_out || (hindered && !(is_to_come && subpool.name.cloud.is_some()))
}

fn pool_summary(view: &View, demand: &Demand, index: usize, wanted: u32, draft: &Draft) -> PoolSummary {
    let pool = &view.pools[index];
    let count = |state| pool.workers.iter().filter(|worker| WorkerState::of(worker) == Some(state)).count() as u32;
    let in_demand = pool.workers.iter().filter(|it| it.has_work() || demand.needed.contains(&it.id)).count() as u32;
    let awaited = demand.awaited.iter().filter(|(pool, ..)| *pool == index).count() as u32;
    let retry_at = pool
        .subpools
        .iter()
        .filter_map(|it| Some(draft.memory.failure(&it.name)?.retry_at))
        .filter(|at| view.now < *at)
        .min();
    let retry_at_ms = retry_at.map(|at| Now { wall: view.wall, steady: view.now }.wall_time_of(at));
    let mut clouds: BTreeMap<_, _> = pool.settings.clouds.iter().map(|cloud| (cloud.clone(), 0)).collect();
    for cloud in pool.workers.iter().filter(|worker| worker.phase != Phase::Gone).filter_map(|worker| worker.cloud) {
        *clouds.entry(cloud.clone()).or_default() += 1;
    }
    let is_unreadable = |name: &&CloudName| view.cloud.clouds.get(*name).is_some_and(|cloud| cloud.error.is_some());
    let is_outdated = |it: &&Worker| it.phase != Phase::Gone && (pool.is_outdated(it.id) || pool.has_old_settings(it));
    let is_draining = |worker: &&Worker| WorkerCondition::of(worker) == Some(WorkerCondition::Draining);
    let usual_boot = pool.subpools.iter().filter_map(|subpool| draft.memory.boot_time(&subpool.name)).max();
    PoolSummary {
        name: pool.name.clone(),
        min: pool.settings.min,
        max: pool.settings.max,
        shape: pool.shapes().next().map(|learned| learned.shape.summary()),
        vms: pool.live(),
        usual_boot_ms: usual_boot.map(|time| time.as_millis() as u64),
        idle: count(WorkerState::Idle),
        busy: count(WorkerState::Busy),
        draining: pool.workers.iter().filter(is_draining).count() as u32,
        booting: count(WorkerState::Booting),
        unplaced: pool.unplaced().count() as u32,
        leaving: count(WorkerState::Leaving),
        parked: count(WorkerState::Parked),
        outdated: pool.workers.iter().filter(is_outdated).count() as u32,
        unavailable: count(WorkerState::Unavailable),
        wanted,
        demand: in_demand + awaited + demand.new_vms_of(index) + demand.unmet[index],
        newest_vm: pool.role.vms.iter().copied().chain(pool.shapes().map(|learned| learned.from)).max(),
        paused: pool.orders.paused,
        refreshing: pool.orders.refresh.is_some(),
        backing_off: retry_at_ms.is_some(),
        retry_at_ms,
        unreadable_clouds: clouds.keys().filter(is_unreadable).cloned().collect(),
        clouds,
    }
}

/// The bookings, the soonest first.
fn bookings(view: &View) -> Vec<BookingSummary> {
    let mut ready: HashMap<&str, u32> = HashMap::new();
    for reservation in view.workers().filter(|it| it.phase == Phase::Usable).flat_map(|it| &it.reservations) {
        *ready.entry(&reservation.name).or_default() += 1;
    }
    let is_booking =
        |it: &&Reservation| !(it.is_blanket() || it.has("MAINT")) && it.nodes.iter().any(|node| view.is_own_name(node));
    let booking = |it: &Reservation| BookingSummary {
        name: printable(&it.name),
        start_ms: Time::from_secs(it.start),
        end_ms: Time::from_secs(it.end),
        nodes: it.nodes.len() as u32,
        ready: ready.get(it.name.as_str()).copied().unwrap_or(0),
    };
    let mut bookings: Vec<_> = view.queue.reservations.iter().filter(is_booking).map(booking).collect();
    bookings.sort_by_key(|booking| booking.start_ms);
    bookings
}

pub(crate) fn workers(view: &View) -> Vec<WorkerSummary> {
    let summary = |(pool, worker): (&PoolView, &Worker)| {
        Some(WorkerSummary {
            vm: worker.id,
            place: worker.place.cloned(),
            pool: pool.name.clone(),
            node: worker.node.map(|node| node.name.clone()),
            state: WorkerState::of(worker)?,
            condition: WorkerCondition::of(worker),
            jobs: worker.load.jobs,
            cpus: worker.node.map_or(0, |node| node.shape.cpus()),
            busy_cpus: worker.node.map_or(0, |node| node.allocated.cpus),
            remark: remark(worker),
        })
    };
    let pools = view.pools.iter().filter(|pool| pool.has_nodes());
    let workers = pools.flat_map(|pool| pool.workers.iter().map(move |worker| (pool, worker)));
    workers.filter_map(summary).collect()
}

fn remark(worker: &Worker) -> Option<String> {
    let note = worker.note.as_deref();
    let own = match worker.phase {
        Phase::Starting if worker.node.is_some_and(|node| node.state.rebooting) => Some("it is rebooting".to_owned()),
        Phase::Starting if worker.placement() == Some(Placement::TurnedDown) => {
            Some(format!("no host has room for it{}", note.map(|note| format!(": {note}")).unwrap_or_default()))
        }
        Phase::Starting | Phase::Unjoined => note.map(str::to_owned),
        Phase::AdministratorDrained | Phase::SlurmDrained => worker.node.map(|node| printable(&node.reason)),
        Phase::Draining => Some("it takes no new jobs".to_owned()),
        Phase::Parking => Some("it is being parked".to_owned()),
        Phase::NotResponding => Some("it does not answer Slurm".to_owned()),
        Phase::Off if worker.state() == Some(VmState::Running) => Some("its VM has fallen silent".to_owned()),
        Phase::Off => worker.state().map(|state| format!("its VM is {state}")),
        _ => None,
    };
    match worker.cloud.filter(|_| !worker.is_cloud_readable) {
        Some(cloud) => Some(format!("{}cloud {cloud} cannot be read", own.map(|own| own + "; ").unwrap_or_default())),
        None => own,
    }
}
