//! Compares the jobs that Slurm has on each node with those that have steps there, as its worker reports.
//!
//! The two differ when slurmctld has crashed and forgotten a start or an end, or when a launch was lost.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::time::Duration;

use oneburst_model::worker::WorkerState;
use oneburst_model::{Mark, Moment, VmId};
use oneburst_slurm::{Job, JobId, JobState, Node, NodeName};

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

/// What is missing of a job that Slurm takes for running on a node.
#[derive(Clone, Copy)]
enum Missing {
    /// With `PrologFlags=Contain` Slurm sends the prolog to each node once, as it starts the job.
    Launch,
    /// Other steps remain, and Slurm takes any for a sign of life.
    Script,
    /// Slurm notices that when the VM next registers, which can be half an hour later.
    EveryStep(VmId),
    /// The node is down or deleted.
    Node,
}

/// Frees the jobs that Slurm takes for running, and whose launch or batch script is missing from a node.
///
/// If a node reports the end of a job's epilog to a slurmctld that has forgotten the job's end, Slurm takes the node off
/// the job and leaves the job running. Neither that node's registration nor its loss then requeues the job.
pub(crate) fn free_missing_jobs(view: &View, draft: &mut Draft) {
    let earlier = std::mem::take(&mut draft.memory.missing_jobs);
    let is_comparable = |worker: &&Worker| {
        worker.load.jobs > 0
            && worker.mark != Some(Mark::RollCall)
            && worker.current_report().is_some_and(|report| report.state == WorkerState::Running)
    };
    let workers: HashMap<_, _> =
        view.workers().filter(is_comparable).filter_map(|it| Some((it.node?.name.as_str(), it))).collect();
    let nodes_up = LazyCell::new(|| {
        view.queue.nodes.iter().filter(|node| !node.state.down).map(|node| node.name.as_str()).collect::<HashSet<_>>()
    });
    for job in view.queue.jobs.iter().filter(|job| job.state == JobState::Running) {
        for name in nodes_that_must_have_steps(job, view) {
            let missing = match workers.get(name.as_str()) {
                Some(worker) => missing_from(worker, job),
                None => (view.is_own_name(name) && job.nodes.contains(name) && !nodes_up.contains(name.as_str()))
                    .then_some(Missing::Node),
            };
            let Some((missing, node)) = missing.and_then(|missing| Some((missing, name.parse::<NodeName>().ok()?)))
            else {
                continue;
            };
            let key = (job.id, job.restarts, node.clone());
            let first_seen = Retry { next_attempt: view.now + MISSING_JOB_TIMEOUT, attempts: 0 };
            let mut retry = earlier.get(&key).copied().unwrap_or(first_seen);
            if retry.next_attempt <= view.now {
                let (action, reason) = remedy(missing, job.id, node, retry.attempts);
                if !draft.has_step(&action) {
                    draft.step(action, reason);
                }
                retry.attempts += 1;
                retry.next_attempt = view.now + doubling_pause(MISSING_JOB_TIMEOUT, retry.attempts, LONGEST_PAUSE);
            }
            draft.memory.missing_jobs.insert(key, retry);
        }
    }
    // A worker cannot be compared while it registers, and must not then start from its first attempt again.
    let is_registering = |((_, _, node), retry): &((JobId, u32, NodeName), Retry)| {
        retry.attempts > 0 && view.now < retry.next_attempt && !workers.contains_key(node.as_str())
    };
    draft.memory.missing_jobs.extend(earlier.into_iter().filter(is_registering));
}

fn awaits_prolog(job: &Job) -> bool {
    &*job.reason == "Prolog"
}

fn nodes_that_must_have_steps<'job>(job: &'job Job, view: &View) -> &'job [String] {
    match (awaits_prolog(job), view.queue.scheduling.contains_jobs) {
        (true, true) => &job.nodes,
        // Without `Contain`, a job that awaits its prolog has no step in any case.
        (true, false) => &[],
        (false, _) => job.script_host.as_slice(),
    }
}

fn missing_from(worker: &Worker, job: &Job) -> Option<Missing> {
    let report = worker.report.filter(|report| !report.runs_job_script)?;
    match (report.jobs_with_steps.contains(&job.id), awaits_prolog(job)) {
        (true, true) => None,
        (true, false) => report.jobs_without_script.contains(&job.id).then_some(Missing::Script),
        (false, true) => Some(Missing::Launch),
        (false, false) => Some(Missing::EveryStep(worker.id)),
    }
}

fn remedy(missing: Missing, job: JobId, node: NodeName, attempts: u32) -> (Action, String) {
    let reason = match missing {
        Missing::EveryStep(vm) if attempts == 0 => {
            return (Action::Register { vm }, format!("Slurm takes job {job} for running there, and it has no step"));
        }
        Missing::EveryStep(_) => format!("it has no step on node {node}, and Slurm has not noticed"),
        Missing::Launch => format!("its launch has not reached node {node}"),
        Missing::Script => format!("its script has gone from node {node}, and Slurm has not heard of its end"),
        Missing::Node => format!("its node {node} is gone, and Slurm has not noticed"),
    };
    (Action::Requeue { job, node }, reason)
}
