//! Undoes what losing a node does to the jobs that wait. On a site's own Slurm that is for [some](View::is_own_job) only.

use std::time::Duration;

use oneburst_model::Mark;
use oneburst_slurm::{Job, JobState, Node};

use super::doubling_pause;
use crate::action::Action;
use crate::demand::is_in_requeue_delay;
use crate::draft::Draft;
use crate::memory::Retry;
use crate::view::{Phase, View};

/// As many as Slurm's `MaxBatchRequeue` allows. A job that no node can launch costs a VM for each.
const MOST_LAUNCHES: u32 = 5;

/// A slow `EpilogSlurmctld` looks like a stranded job, so each try to free one waits longer than the last.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(24 * 3600);

/// A job that is completing after a requeue has the higher count of restarts already, so only running ones are noted.
pub(crate) fn note_runs_on_vms(view: &View, draft: &mut Draft) {
    let earlier = std::mem::take(&mut draft.memory.runs_on_vms);
    for job in view.queue.jobs.iter().filter(|_| view.site.is_attached) {
        let restarts = match job.state {
            JobState::Running | JobState::Suspended => {
                job.nodes.iter().any(|it| view.is_own_name(it)).then_some(job.restarts)
            }
            JobState::Pending | JobState::Passing => earlier.get(&job.id).copied(),
        };
        draft.memory.runs_on_vms.extend(restarts.map(|restarts| (job.id, restarts)));
    }
}

pub(crate) fn cut_requeue_delays(view: &View, draft: &mut Draft) {
    let now = view.wall.secs();
    for job in view.queue.jobs.iter().filter(|job| job.state == JobState::Pending && is_in_requeue_delay(job)) {
        if job.eligible <= Some(now) || !view.is_own_job(job, &draft.memory) {
            continue;
        }
        // A node that survived the job refuses a credential from the very second in which it revoked the last one.
        if now > job.submitted {
            draft.step(Action::Hasten { job: job.handle() }, "it was requeued, and need not wait two minutes");
        } else {
            draft.read_queue_soon = true;
        }
    }
}

/// A job whose number of tasks a release would change is left for its user to submit again.
fn may_release(view: &View, job: &Job, draft: &Draft) -> bool {
    view.is_own_job(job, &draft.memory) && job.handle().tasks_to_keep.is_none()
}

/// Slurm holds a job whose launch or prolog failed, and drains the node. Here that node is replaced, so the job may try
/// another.
pub(crate) fn release_after_a_failed_launch(view: &View, draft: &mut Draft) {
    let is_held = |job: &&Job| job.state == JobState::Pending && job.priority == 0 && job.restarts < MOST_LAUNCHES;
    for job in view.queue.jobs.iter().filter(is_held).filter(|job| &*job.reason == "launch failed requeued held") {
        if may_release(view, job, draft) {
            draft.step(Action::Release { job: job.handle() }, "its launch failed, and may work on another node");
        }
    }
}

/// Slurm holds a job once no known node can run it, and goes on holding it when such a node returns.
pub(crate) fn release_when_a_node_joins(view: &View, draft: &mut Draft) {
    let earlier = std::mem::take(&mut draft.memory.released);
    let usable = view.workers().filter(|worker| worker.phase == Phase::Usable);
    let Some(joined) = usable.filter_map(|worker| draft.memory.vms.get(&worker.id)?.node_since).max() else { return };
    for job in view.queue.jobs.iter().filter(|job| job.state == JobState::Pending) {
        let mut released = earlier.get(&job.id).copied();
        if job.priority == 0
            && &*job.reason == "BadConstraints"
            && released < Some(joined)
            && may_release(view, job, draft)
        {
            released = Some(view.now);
            draft.step(Action::Release { job: job.handle() }, "Slurm held it for want of a node, and one has joined");
        }
        draft.memory.released.extend(released.map(|at| (job.id, at)));
    }
}

/// The queue has no FUTURE node, so this also finds a job that an interrupted try has left on its stand-ins.
pub(crate) fn free_stranded(view: &View, draft: &mut Draft) {
    let earlier = std::mem::take(&mut draft.memory.stranded);
    let may_answer = |name: &String| {
        !view.is_own_name(name) || view.queue.nodes.iter().any(|node| node.name.as_str() == name && !node.state.down)
    };
    let is_completing = |job: &&Job| job.state == JobState::Passing && &*job.reason == "NodeDown";
    for job in view.queue.jobs.iter().filter(is_completing).filter(|job| !job.nodes.iter().any(may_answer)) {
        if !view.is_own_job(job, &draft.memory) {
            continue;
        }
        let first_seen = Retry { next_attempt: view.now + FIRST_PAUSE, attempts: 0 };
        let mut stranded = earlier.get(&job.id).copied().unwrap_or(first_seen);
        if stranded.next_attempt <= view.now {
            draft.step(Action::Free { job: job.id }, "Slurm waits for it to end on a deleted node");
            stranded.attempts += 1;
            // Each attempt reconfigures Slurm, so the pause grows fourfold.
            stranded.next_attempt = view.now + doubling_pause(FIRST_PAUSE, 2 * stranded.attempts, LONGEST_PAUSE);
        }
        draft.memory.stranded.insert(job.id, stranded);
    }
}

/// A stand-in has no tag, so the reaper does not take it for one of ours.
pub(crate) fn delete_stand_ins(view: &View, draft: &mut Draft) {
    if view.under_way.iter().any(|action| matches!(action, Action::Free { .. })) {
        return;
    }
    for node in view.queue.nodes.iter().filter(|node| node.extra.is_empty() && node.is_abandoned()) {
        if node.mark() == Some(Mark::Missing) {
            draft.step(Action::Delete { node: node.name.clone() }, "it was only made to free a job");
        }
    }
}

/// A slurmd that registers once more just after its node was deleted makes that node again, with no tag. If its VM lives,
/// it is told to register again long before Slurm sets the node down.
pub(crate) fn delete_remade_nodes(view: &View, draft: &mut Draft) {
    let is_reserved = |node: &Node| view.queue.reservations.iter().any(|it| it.nodes.contains(node.name.as_str()));
    let is_dead = |node: &&Node| node.extra.is_empty() && node.state.down && node.allocated.cpus == 0;
    for node in view.queue.nodes.iter().filter(is_dead) {
        if node.reason.starts_with(Mark::Joining.reason()) && !is_reserved(node) {
            draft.step(Action::Delete { node: node.name.clone() }, "the slurmd of a VM that was leaving made it again");
        }
    }
}
