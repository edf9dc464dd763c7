//! What one plan hands to the next. All of it is safe to lose: that only restarts timers and back-offs.

mod arrays;
mod stored;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use oneburst_cluster::Config;
use oneburst_model::{Moment, PoolName, Subpool, Time, VmId};
use oneburst_slurm::{JobId, NodeName};

use crate::action::{Action, Outcome};
use crate::demand::UnusedVms;
pub(crate) use arrays::ArrayTimes;
pub use stored::StoredMemory;

/// slurmd looks for steps to kill every ten seconds, and stops at the first look that finds none.
const STRAY_STEP_KILLING: Duration = Duration::from_secs(11);

/// Only `pools` outlives the agent. The other timers start again, since no one has been watching.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    pub(crate) pools: BTreeMap<Subpool, PoolMemory>,
    pub(crate) vms: BTreeMap<VmId, VmMemory>,
    /// When both Slurm and the cloud were last in sight.
    pub(crate) watched_at: Option<Moment>,
    pub(crate) arrivals: Arrivals,
    pub(crate) arrays: ArrayTimes,
    /// Each job (and array task) that fits on free nodes and has not started.
    pub(crate) stalls: BTreeMap<(JobId, u32), Stall>,
    /// Jobs that Slurm did not start although it had a node.
    pub(crate) set_aside: BTreeMap<JobId, SetAside>,
    /// The VMs that came for waiting jobs, and how often each job has left them unused.
    pub(crate) unused_vms: UnusedVms,
    /// When each job that Slurm held for want of a node was last released.
    pub(crate) released: BTreeMap<JobId, Moment>,
    /// Jobs that wait for a deleted node.
    pub(crate) stranded: BTreeMap<JobId, Retry>,
    /// Each run of a job, by its number of restarts, that Slurm has on a node from which it is missing.
    pub(crate) missing_jobs: BTreeMap<(JobId, u32, NodeName), Retry>,
    /// When each VM last had steps of a job that Slurm does not have there.
    pub(crate) stray_steps_seen: BTreeMap<VmId, Moment>,
    /// The VMs whose nodes have been opened since Slurm was last read whole.
    pub(crate) opened_since_reading: BTreeSet<VmId>,
    /// The actions that the provider's listing still calls for.
    pub(crate) upkeep: HashMap<Action, Retry>,
    /// On a site's own Slurm: each job whose latest run was seen on a VM, with its number of restarts then.
    pub(crate) runs_on_vms: BTreeMap<JobId, u32>,
    /// Since when each job (and array task) has fitted on free nodes of the site's without starting.
    pub(crate) fits_the_site: BTreeMap<(JobId, u32), Moment>,
    pub(crate) roll_call: Option<RollCall>,
    /// For each configured pool that the listing lacks, the first listing that lacked it.
    pub(crate) unlisted_pools: BTreeMap<PoolName, Moment>,
    pub(crate) exports: BTreeMap<VmId, ExportMemory>,
    /// The workers that cannot be reached.
    pub(crate) silences: BTreeMap<VmId, Silence>,
    /// Steps whose last attempts failed, by their wording.
    pub(crate) failing_steps: BTreeMap<String, FailingStep>,
    /// The configuration of the last plan, to tell which pools have changed since.
    pub(crate) config: Option<Arc<Config>>,
    /// The urgent jobs for whose licences preemption is on, and since when.
    pub(crate) licence_claims: BTreeMap<JobId, Moment>,
    pub(crate) login_nodes: BTreeMap<VmId, LoginBoot>,
    /// The login nodes whose interactive jobs have yet to be cancelled, each with the time at which it was lost.
    pub(crate) lost_login_nodes: BTreeSet<(NodeName, Time)>,
}

/// What is known of a pool in one cloud.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PoolMemory {
    pub asked_at: Moment,
    /// The request for VMs that has yet to show in a listing.
    pub request: Option<GrowRequest>,
    /// A running mean of the time from a new VM to a usable node.
    pub boot_millis: Option<u64>,
    pub failure: Option<Failure>,
    /// The pool's one VM was booted only to learn its shape.
    pub learning_shape: bool,
    /// When a VM was last restarted because the provider needed a start.
    pub restarted_vm_at: Moment,
    /// When its failures were last forgotten. Nothing that began before then counts as one.
    pub retried_at: Moment,
    /// What the provider last gave as `Offer::changed_after`, once it has given anything.
    pub changed_after: Option<Option<VmId>>,
    /// VMs up to this one were made from settings that were failing when they were changed.
    pub failed_settings_up_to: Option<VmId>,
    /// When parked VMs of other pools were last ended to make room for it.
    pub room_made_at: Option<Moment>,
}

/// The latest boot of a login node that has reported.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LoginBoot {
    pub name: NodeName,
    pub boot_id: Option<u64>,
    pub last_heard_at: Time,
    /// The time of the first of the readings in a row that have shown the VM dead.
    pub dead_at: Option<Moment>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Failure {
    /// Requests in a row that went wrong.
    pub rounds: u32,
    pub at: Moment,
    pub retry_at: Moment,
    pub cause: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct GrowRequest {
    /// How many VMs the pool is to have.
    pub to: u32,
    pub at: Moment,
    /// What came of it, and when.
    pub answer: Option<(Outcome, Moment)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct VmMemory {
    pub noticed: Moment,
    /// The VM was noticed before it had a node, and has not had a usable one yet.
    pub is_new: bool,
    /// When its present node record was first seen. Older news of the VM says nothing about that node.
    pub node_since: Option<Moment>,
    /// Two of its node's times as Slurm last gave them. They are on the wall clock, so only a change counts.
    pub slurmd_started: u64,
    pub last_busy: u64,
    pub unusable_since: Option<Moment>,
    /// The part of the time since `unusable_since` that does not count against the VM, since it was getting nearer to
    /// running.
    pub excused: Duration,
    /// The furthest that it has got since `unusable_since`, and when that was first seen.
    pub boot_stage: Option<(BootStage, Moment)>,
    /// Whether the guest may have processes of jobs: it had work, and has not been seen without any or switched off.
    pub may_run_jobs: bool,
    pub idle_since: Option<Moment>,
    /// When a job was first seen on its node, while that is drained as idle.
    pub late_job_seen_at: Option<Moment>,
    /// Since when its node has been drained for the steps of a forgotten job.
    pub clearing_since: Option<Moment>,
    /// The time of the first reading that showed the VM gone.
    pub gone_at: Option<Moment>,
    /// Set once the VM is to be terminated.
    pub termination_reason: Option<Arc<str>>,
    pub terminates: u32,
    /// Whether the VM is to be parked instead, once its node is retired.
    pub is_to_be_parked: bool,
    /// Whether an attempt to park it has come to nothing, so that it is terminated the next time.
    pub cannot_be_parked: bool,
    /// When the provider was asked to wake it, until it is seen running.
    pub woken_at: Option<Moment>,
    pub power_actions: u32,
    /// When the provider was last asked to terminate the VM, or to power it off or on.
    pub acted_at: Option<Moment>,
    pub marked_ready_at: Option<Moment>,
    /// How often it has been told to register since it last had a sound node.
    pub registrations: u32,
    /// The first of the readings in a row in which its slurmd has run without a sound node.
    pub node_lost_at: Option<Moment>,
    /// Whether it was up already when this run of the controller first read its record.
    pub was_up_at_first_sight: Option<bool>,
    /// Since when it has been up and able to report, and has never done so.
    pub unreported_since: Option<Moment>,
}

impl VmMemory {
    /// How long the VM has been unusable without getting any nearer to being a node.
    pub fn stalled_for(&self, now: Moment) -> Duration {
        self.unusable_since.map_or(Duration::ZERO, |since| now.since(since).saturating_sub(self.excused))
    }

    /// Whether its stray steps have outlasted slurmd's attempts to kill them, which take a minute at most.
    pub fn has_unkillable_steps(&self, now: Moment) -> bool {
        self.clearing_since.is_some_and(|since| now.since(since) >= Duration::from_secs(180))
    }

    /// Starts its time limit again.
    pub fn note_progress(&mut self, now: Moment) {
        self.excused = self.unusable_since.map_or(Duration::ZERO, |since| now.since(since));
    }
}

/// The steps from a request to a guest that runs, in their order. Each has a time limit of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum BootStage {
    /// It has a host, to which its disks are being copied.
    Placed,
    Running,
}

/// Tells a burst of submissions from its end, so that one request can serve it all.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Arrivals {
    /// How many jobs wanted new VMs at the last reading.
    pub waiting: u32,
    pub first_at: Moment,
    pub last_at: Moment,
    pub jobs: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stall {
    pub began: Moment,
    /// Since when the job has had all the nodes of this round.
    pub since: Moment,
    /// Zero until it is given further nodes.
    pub round: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SetAside {
    /// The job asks for no VM before this.
    pub until: Moment,
    /// Slurm's reason for not starting it.
    pub reason: Arc<str>,
}

/// Paces a step that is repeated for as long as its cause lasts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Retry {
    pub next_attempt: Moment,
    pub attempts: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RollCall {
    /// The start of slurmctld that this roll call is for.
    pub recovered_at: Moment,
    /// The nodes that were in service then, and have not been seen drained yet.
    pub to_drain: BTreeSet<NodeName>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ExportMemory {
    pub noticed: Moment,
    /// The first of the listings in a row that have lacked the VM.
    pub unlisted_at: Option<Moment>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Silence {
    /// When there was last a doubt that the fault is the VM's own.
    pub doubted_at: Moment,
    /// Whether most workers have fallen silent along with it, and no VM of its cloud has been heard since that ended.
    pub is_shared: bool,
    /// The time of the latest reading, once it has lasted long enough for the VM to count as lost.
    pub lost_at: Option<Moment>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FailingStep {
    pub action: Action,
    pub failures: u32,
    pub first_at: Moment,
    pub last_at: Moment,
    pub cause: String,
}

impl Memory {
    pub(crate) fn pool(&mut self, name: &Subpool) -> &mut PoolMemory {
        self.pools.entry(name.clone()).or_default()
    }

    pub(crate) fn vm(&mut self, id: VmId) -> &mut VmMemory {
        self.vms.entry(id).or_default()
    }

    pub(crate) fn failure(&self, pool: &Subpool) -> Option<&Failure> {
        self.pools.get(pool)?.failure.as_ref()
    }

    /// The usual time from a new VM to a usable node, once one has been seen.
    pub(crate) fn boot_time(&self, pool: &Subpool) -> Option<Duration> {
        self.pools.get(pool)?.boot_millis.map(Duration::from_millis)
    }

    pub(crate) fn is_backing_off(&self, pool: &Subpool, now: Moment) -> bool {
        self.failure(pool).is_some_and(|failure| now < failure.retry_at)
    }

    /// Whether the VM's slurmd may still be killing the steps of a job that slurmctld has forgotten.
    pub(crate) fn has_stray_steps(&self, vm: VmId, now: Moment) -> bool {
        self.stray_steps_seen.get(&vm).is_some_and(|at| now.since(*at) <= STRAY_STEP_KILLING)
    }

    pub(crate) fn forget_old_stray_steps(&mut self, now: Moment) {
        self.stray_steps_seen.retain(|_, at| now.since(*at) <= STRAY_STEP_KILLING);
    }

    pub(crate) fn forget_waiting_jobs(&mut self) {
        self.stalls.clear();
        self.set_aside.clear();
        self.unused_vms = UnusedVms::default();
        self.fits_the_site.clear();
    }

    /// How many requests for VMs have yet to show in a listing.
    pub(crate) fn open_requests(&self) -> usize {
        self.pools.values().filter(|pool| pool.request.is_some()).count()
    }

    /// Deadlines count only time that was watched: no worker can join while Slurm or the cloud is down.
    pub(crate) fn skip_unwatched_time(&mut self, now: Moment) {
        const LONGEST_TICK: Duration = Duration::from_secs(8);
        let gap = self.watched_at.replace(now).map_or(Duration::ZERO, |then| now.since(then));
        if gap > LONGEST_TICK {
            for since in self.vms.values_mut().filter_map(|vm| vm.unusable_since.as_mut()) {
                *since = (*since + (gap - LONGEST_TICK)).min(now);
            }
        }
    }
}
