//! Writes each decision and its outcome to the log and to the events, once however often a failing step is repeated.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use oneburst_model::{Moment, Now, Time};
use oneburst_planner::{Action, Outcome, Step, StepResult};

use crate::store::events::{self, Event, OutcomeRecord};

/// A step that every plan asks for is logged again after this.
const REPEAT_WINDOW: Duration = Duration::from_secs(60);
/// No request to a cloud takes longer to end.
const LONGEST_STEP: Duration = Duration::from_secs(1800);

pub struct Journal {
    dir: PathBuf,
    /// The latest event of each action that the last plan asked for, or whose outcome is awaited.
    logged: HashMap<Action, Logged>,
    /// Why the events cannot be written.
    error: Option<String>,
}

struct Logged {
    what: String,
    reason: String,
    event_time: Time,
    at: Moment,
    /// Whether plans have asked for the action ever since, so that to ask again is a mere repeat.
    is_still_wanted: bool,
    outcome: Option<Outcome>,
}

impl Journal {
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self { dir: dir.into(), logged: HashMap::new(), error: None }
    }

    /// What has gone wrong since the last call.
    pub fn take_error(&mut self) -> Option<String> {
        self.error.take()
    }

    /// Logs the steps that are not mere repeats, and returns them.
    pub fn record_steps<'a>(&mut self, steps: &'a [Step], now: Now) -> Vec<&'a Step> {
        let is_repeat = |step: &Step| {
            self.logged.get(&step.action).is_some_and(|logged| {
                logged.is_still_wanted && logged.reason == step.reason && now.steady.since(logged.at) < REPEAT_WINDOW
            })
        };
        let new: Vec<_> = steps.iter().filter(|step| !is_repeat(step)).collect();
        for step in &new {
            tracing::info!("{step}");
            let logged = Logged {
                what: step.what.clone(),
                reason: step.reason.clone(),
                event_time: now.wall,
                at: now.steady,
                is_still_wanted: true,
                outcome: None,
            };
            self.logged.insert(step.action.clone(), logged);
        }
        let events: Vec<_> = new.iter().map(|step| Event::new(now.wall, step)).collect();
        self.note_error(events::append(&self.dir, &events));
        new
    }

    /// Forgets each action that is not `wanted` by a whole plan, once its outcome has come.
    pub fn keep_only(&mut self, wanted: &HashSet<&Action>, now: Moment) {
        self.logged.retain(|action, logged| {
            logged.is_still_wanted &= wanted.contains(action);
            logged.is_still_wanted || (logged.outcome.is_none() && now.since(logged.at) < LONGEST_STEP)
        });
    }

    /// Logs each outcome that differs from the last of its step.
    pub fn record_results(&mut self, results: &[StepResult]) {
        let mut records = Vec::new();
        for StepResult { action, outcome, .. } in results {
            let Some(logged) = self.logged.get_mut(action) else { continue };
            if logged.outcome.replace(outcome.clone()).as_ref() == Some(outcome) {
                continue;
            }
            let what = &logged.what;
            match outcome {
                Outcome::Done => {}
                Outcome::Failed(cause) => tracing::warn!("cannot {what}: {cause}"),
                Outcome::Unknown(cause) => tracing::warn!("may have failed to {what}: {cause}"),
                Outcome::Skipped(cause) => tracing::info!("did not {what}: {cause}"),
            }
            records.push(OutcomeRecord::new(logged.event_time, what, outcome));
        }
        self.note_error(events::append_outcomes(&self.dir, &records));
    }

    fn note_error(&mut self, written: anyhow::Result<()>) {
        if let Err(error) = written {
            self.error = Some(format!("cannot log events: {error}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_that_is_repeated_has_one_event_with_its_latest_outcome() {
        let dir = tempfile::tempdir().unwrap();
        let mut journal = Journal::new(dir.path());
        let step = [Step::new(Action::Release { job: "7".into() }, "it may work")];
        let mut attempt = |second: u64, outcome: Outcome| {
            let now = Now { wall: Time::from_secs(second), steady: Moment(second * 1000) };
            journal.record_steps(&step, now);
            let (planned_at, ended_at) = (now.steady, now.steady);
            journal.record_results(&[StepResult { action: step[0].action.clone(), outcome, planned_at, ended_at }]);
            events::latest(dir.path(), 9)
        };
        attempt(0, Outcome::Failed("no".into()));
        let failed = attempt(2, Outcome::Failed("no".into()));
        assert_eq!(failed.len(), 1);
        assert_eq!(failed[0].to_string(), "1970-01-01T00:00:00Z  release job 7: it may work [failed: no]");

        let done = attempt(4, Outcome::Done);
        assert_eq!((done.len(), done[0].outcome.as_deref(), &done[0].cause), (1, Some("done"), &None));
    }
}
