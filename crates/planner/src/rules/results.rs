//! Takes in what came of earlier steps, and names those that keep failing.

use std::time::Duration;

use oneburst_model::cloud::Listing;
use oneburst_model::{Moment, Problem, Subject, count, printable};

use crate::action::{Action, Outcome, StepResult, subpool};
use crate::draft::Draft;
use crate::memory::{FailingStep, Memory};
use crate::snapshot::Snapshot;

/// A step often fails once or twice, since Slurm or a worker got there first.
const FAILURES_TO_REPORT: u32 = 3;
const SHORTEST_SPELL_TO_REPORT: Duration = Duration::from_secs(5);
/// A failing step that is not tried again for this long, or for twice as long as it has failed, is no longer wanted.
const SHORTEST_MEMORY: Duration = Duration::from_secs(10);
const LONGEST_MEMORY: Duration = Duration::from_secs(45);
/// So that `status` fits a screen.
const MOST_REPORTED: usize = 2;

pub(crate) fn record(snapshot: &Snapshot, memory: &mut Memory, now: Moment) {
    memory.failing_steps.retain(|_, step| {
        now.since(step.last_at) < (2 * step.last_at.since(step.first_at)).clamp(SHORTEST_MEMORY, LONGEST_MEMORY)
    });
    for result in &snapshot.results {
        count_failure(result, memory);
        note_answer(result, memory);
    }
}

fn count_failure(StepResult { action, outcome, ended_at, .. }: &StepResult, memory: &mut Memory) {
    match outcome {
        Outcome::Done if memory.failing_steps.is_empty() => {}
        Outcome::Done | Outcome::Skipped(_) => drop(memory.failing_steps.remove(&action.to_string())),
        Outcome::Failed(cause) | Outcome::Unknown(cause) => {
            let first = || FailingStep {
                action: action.clone(),
                failures: 0,
                first_at: *ended_at,
                last_at: *ended_at,
                cause: String::new(),
            };
            let step = memory.failing_steps.entry(action.to_string()).or_insert_with(first);
            step.failures += 1;
            step.last_at = *ended_at;
            step.cause = printable(cause);
        }
    }
}

/// Tells the rules that pace their own steps.
fn note_answer(result: &StepResult, memory: &mut Memory) {
    let was_skipped = matches!(result.outcome, Outcome::Skipped(_));
    match &result.action {
        Action::Grow { pool, cloud, .. } => {
            // The answer to an earlier request may come after the next one was sent.
            if let Some(request) =
                memory.pool(&subpool(pool, cloud)).request.as_mut().filter(|it| it.at <= result.planned_at)
            {
                request.answer = Some((result.outcome.clone(), result.ended_at));
            }
        }
        Action::Terminate { vm, .. } if was_skipped => {
            memory.vms.entry(*vm).and_modify(|vm| vm.terminates = vm.terminates.saturating_sub(1));
        }
        Action::PowerOff { vm } | Action::PowerOn { vm } if was_skipped => {
            memory.vms.entry(*vm).and_modify(|vm| vm.acted_at = None);
        }
        // The wait for it to show counts from now, however long it was under way.
        Action::PowerOff { vm } | Action::Suspend { vm } if result.ended_at > result.planned_at => {
            memory.vms.entry(*vm).and_modify(|vm| vm.acted_at = Some(result.ended_at));
        }
        Action::Park { vm } if result.outcome != Outcome::Done => {
            memory.vms.entry(*vm).and_modify(|vm| vm.is_to_be_parked = false);
        }
        Action::Wake { vm } if was_skipped => {
            memory.vms.entry(*vm).and_modify(|vm| vm.woken_at = None);
        }
        Action::CancelInteractive { host, submitted_by } if result.outcome == Outcome::Done => {
            memory.lost_login_nodes.remove(&(host.clone(), *submitted_by));
        }
        Action::MarkReady { vm } if was_skipped => {
            memory.vms.entry(*vm).and_modify(|vm| vm.marked_ready_at = None);
        }
        _ => {}
    }
}

pub(crate) fn failing_steps(memory: &Memory, cloud: Option<&Listing>) -> Vec<Problem> {
    let is_lasting = |step: &FailingStep| {
        step.failures >= FAILURES_TO_REPORT && step.last_at.since(step.first_at) >= SHORTEST_SPELL_TO_REPORT
    };
    let problem = |(wording, step): (&String, &FailingStep)| Problem {
        subject: Subject::FailingStep { step: wording.clone() },
        text: format!(
            "cannot {}, after {}: {}",
            step.action.in_words(cloud),
            count(step.failures, "attempt"),
            step.cause
        ),
    };
    memory.failing_steps.iter().filter(|(_, step)| is_lasting(step)).take(MOST_REPORTED).map(problem).collect()
}

/// The actions on VMs that are under way, and that no rule of this plan still wants.
pub(crate) fn withdrawn(snapshot: &Snapshot, draft: &Draft) -> Vec<Action> {
    let is_withdrawn = |action: &&Action| action.changes_a_vm() && !draft.still_wanted.contains(action);
    snapshot.under_way.iter().filter(is_withdrawn).cloned().collect()
}
