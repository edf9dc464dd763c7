//! Undoes what losing a node does to the jobs that wait.

use std::time::Duration;

use oneburst_appliance::Mark;
use oneburst_slurm::{Job, JobState};

use super::view::{Phase, View};
use super::{Action, Plan};

/// A job that keeps requeueing itself is left to Slurm's pace.
const MOST_RESTARTS: u32 = 10;

/// As many as Slurm's `MaxBatchRequeue` allows. A job that no node can launch costs a VM for each.
const MOST_LAUNCHES: u32 = 5;

/// A slow `EpilogSlurmctld` looks like a stranded job, so each try to free one waits longer than the last.
const FIRST_PAUSE: Duration = Duration::from_secs(5);

/// Whether the job only sits out the two minutes that Slurm makes a requeued job wait.
pub(super) fn is_in_requeue_delay(job: &Job) -> bool {
    let delay = job.eligible.and_then(|eligible| eligible.checked_sub(job.submitted));
    (1..=MOST_RESTARTS).contains(&job.restarts) && job.priority > 0 && matches!(delay, Some(119..=122))
}

pub(super) fn cut_requeue_delays(view: &View, plan: &mut Plan) {
    let now = view.now.secs();
    for job in view.queue.jobs.iter().filter(|job| job.state == JobState::Pending && is_in_requeue_delay(job)) {
        if job.eligible <= Some(now) {
            continue;
        }
        // A node that survived the job refuses a credential from the very second in which it revoked the last one.
        if now > job.submitted {
            plan.step(Action::Hasten { job: job.handle() }, "it was requeued, and need not wait two minutes");
        } else {
            plan.read_queue_soon = true;
        }
    }
}

/// Slurm holds a job whose launch or prolog failed, and drains the node. Here that node is replaced, so the job may try
/// another.
pub(super) fn release_after_a_failed_launch(view: &View, plan: &mut Plan) {
    let is_held = |job: &&Job| job.state == JobState::Pending && job.priority == 0 && job.restarts < MOST_LAUNCHES;
    for job in view.queue.jobs.iter().filter(is_held).filter(|job| &*job.reason == "launch failed requeued held") {
        plan.step(Action::Release { job: job.handle() }, "its launch failed, and may work on another node");
    }
}

/// Slurm holds a job once no known node can run it, and goes on holding it when such a node returns.
pub(super) fn release_when_a_node_joins(view: &View, plan: &mut Plan) {
    let earlier = std::mem::take(&mut plan.memory.released);
    let usable = view.workers().filter(|worker| worker.phase == Phase::Usable);
    let Some(joined) = usable.filter_map(|worker| plan.memory.vms.get(&worker.id)?.node_since).max() else { return };
    for job in view.queue.jobs.iter().filter(|job| job.state == JobState::Pending) {
        let mut released = earlier.get(&job.id).copied();
        if job.priority == 0 && &*job.reason == "BadConstraints" && released < Some(joined) {
            released = Some(view.now);
            plan.step(Action::Release { job: job.handle() }, "Slurm held it for want of a node, and one has joined");
        }
        plan.memory.released.extend(released.map(|at| (job.id, at)));
    }
}

/// The queue has no FUTURE node, so this also finds a job that an interrupted try has left on its stand-ins.
pub(super) fn free_stranded(view: &View, plan: &mut Plan) {
    let earlier = std::mem::take(&mut plan.memory.stranded);
    let exists = |name: &String| view.queue.nodes.iter().any(|node| node.name.as_str() == name);
    let is_completing = |job: &&Job| job.state == JobState::Passing && &*job.reason == "NodeDown";
    for job in view.queue.jobs.iter().filter(is_completing).filter(|job| !job.nodes.iter().any(exists)) {
        let (mut at, mut pause) = earlier.get(&job.id).copied().unwrap_or((view.now + FIRST_PAUSE, FIRST_PAUSE));
        if at <= view.now {
            plan.step(Action::Free { job: job.id }, "Slurm waits for it to end on a deleted node");
            pause *= 4;
            at = view.now + pause;
        }
        plan.memory.stranded.insert(job.id, (at, pause));
    }
}

/// A stand-in has no tag, so the reaper does not take it for one of ours.
pub(super) fn delete_stand_ins(view: &View, plan: &mut Plan) {
    for node in view.queue.nodes.iter().filter(|node| node.extra.is_empty() && node.is_abandoned()) {
        if Mark::of(node) == Some(Mark::Missing) {
            plan.step(Action::Delete { node: node.name.clone() }, "it was only made to free a job");
        }
    }
}
