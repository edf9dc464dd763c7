//! Compares the jobs that Slurm has on each node with those that have steps there, as its worker reports.
//!
//! The two differ when slurmctld has crashed and forgotten a start or an end, or when a launch was lost.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use oneburst_model::worker::WorkerState;
use oneburst_model::{Mark, Moment};
use oneburst_slurm::{JobState, Node};

use super::doubling_pause;
use crate::action::Action;
use crate::draft::Draft;
use crate::memory::{Memory, Retry};
use crate::snapshot::Snapshot;
use crate::view::{View, Worker};

/// Longer than a job's launch or its end takes to arrive.
const MISSING_JOB_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(30 * 60);
/// How long after slurmctld has loaded its state the steps of a job that it has forgotten can still be there.
const STRAY_STEP_WINDOW: Duration = Duration::from_secs(180);

/// Notes which nodes that are about to take jobs still have steps of a job that slurmctld has forgotten.
///
/// slurmd kills every step of such a job until none is left, and a step that ended while slurmctld was down lingers for
/// a minute. If the job started on the node again meanwhile, it would be killed too, and have FAILED.
pub(crate) fn note_stray_steps(snapshot: &Snapshot, memory: &mut Memory, now: Moment) {
    memory.forget_old_stray_steps(now);
    let (Some(queue), Some(reports)) = (&snapshot.queue, &snapshot.reports) else { return };
    // At other times such a step is of a job that has just ended, and the report is a moment behind.
    let may_have_forgotten = snapshot.slurmctld.is_some_and(|it| now.since(it.loaded_at) < STRAY_STEP_WINDOW);
    let is_about_to_open = |node: &&Node| match node.mark() {
        Some(Mark::RollCall | Mark::Clearing | Mark::Joining | Mark::Left) => true,
        mark => mark.is_some() && may_have_forgotten,
    };
    let mut known = None;
    for node in queue.nodes.iter().filter(is_about_to_open) {
        let Some(vm) = node.tag().map(|tag| tag.vm) else { continue };
        let Some(report) = reports.vms.get(&vm).filter(|report| report.silent_since.is_none()) else { continue };
        for job in &report.jobs_with_steps {
            let known: &HashSet<_> = known.get_or_insert_with(|| {
                queue.jobs.iter().flat_map(|job| job.nodes.iter().map(|node| (job.id, node.as_str()))).collect()
            });
            if !known.contains(&(*job, node.name.as_str())) {
                memory.stray_steps_seen.insert(vm, now);
            }
        }
    }
}

/// Takes back each `Resume` of a node that has stray steps, whichever rule has asked for it.
pub(crate) fn keep_drained(nodes: &[Node], draft: &mut Draft, now: Moment) {
    if draft.memory.stray_steps_seen.is_empty() {
        return;
    }
    let has_strays = |node: &&Node| node.tag().is_some_and(|tag| draft.memory.has_stray_steps(tag.vm, now));
    let kept: HashSet<_> = nodes.iter().filter(has_strays).map(|node| &node.name).collect();
    draft.steps.retain(|step| !matches!(&step.action, Action::Resume { node } if kept.contains(node)));
}

/// Frees the jobs that Slurm takes for running, and whose launch or batch script is missing from a node.
///
/// Slurm notices a missing batch script when the node next registers, which can be half an hour later. It never notices
/// a prolog that was lost: with `PrologFlags=Contain` it sends that to each node once, as it starts the job. Nor does
/// it notice a script whose end it has not heard of, while the job's other steps remain.
pub(crate) fn free_missing_jobs(view: &View, draft: &mut Draft) {
    let earlier = std::mem::take(&mut draft.memory.missing_jobs);
    let contains_jobs = view.queue.scheduling.contains_jobs;
    let is_comparable = |worker: &&Worker| {
        worker.load.jobs > 0
            && worker.mark != Some(Mark::RollCall)
            && worker.current_report().is_some_and(|report| report.state == WorkerState::Running)
    };
    let workers: HashMap<_, _> =
        view.workers().filter(is_comparable).filter_map(|it| Some((it.node?.name.as_str(), it))).collect();
    for job in view.queue.jobs.iter().filter(|job| job.state == JobState::Running && !workers.is_empty()) {
        let awaits_prolog = &*job.reason == "Prolog";
        // Without `Contain`, a job that awaits its prolog has no step in any case.
        let nodes = match &job.script_host {
            _ if awaits_prolog && contains_jobs => job.nodes.as_slice(),
            Some(host) if !awaits_prolog => std::slice::from_ref(host),
            _ => continue,
        };
        for worker in nodes.iter().filter_map(|name| workers.get(name.as_str())) {
            let Some((node, report)) = worker.node.zip(worker.report) else { continue };
            let has_steps = report.jobs_with_steps.contains(&job.id);
            let is_there = has_steps && (awaits_prolog || !report.jobs_without_script.contains(&job.id));
            if is_there || report.runs_job_script {
                continue;
            }
            let key = (job.id, job.restarts, worker.id);
            let first_seen = Retry { next_attempt: view.now + MISSING_JOB_TIMEOUT, attempts: 0 };
            let mut retry = earlier.get(&key).copied().unwrap_or(first_seen);
            if retry.next_attempt <= view.now {
                let requeue = Action::Requeue { job: job.id, node: node.name.clone() };
                let (action, reason) = if awaits_prolog {
                    (requeue, format!("its launch has not reached node {}", node.name))
                } else if has_steps {
                    (
                        requeue,
                        format!("its script has gone from node {}, and Slurm has not heard of its end", node.name),
                    )
                } else {
                    let reason = format!("Slurm takes job {} for running there, and it has no step", job.id);
                    (Action::Register { vm: worker.id }, reason)
                };
                if !draft.has_step(&action) {
                    draft.step(action, reason);
                }
                retry.attempts += 1;
                retry.next_attempt = view.now + doubling_pause(MISSING_JOB_TIMEOUT, retry.attempts, LONGEST_PAUSE);
            }
            draft.memory.missing_jobs.insert(key, retry);
        }
    }
}
