//! The log of decisions, and of what came of them.
//!
//! A decision is written before its step is taken, and its outcome when that is known. Each of the two logs has one
//! JSON object a line, in two files of bounded size.

use std::collections::HashMap;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use oneburst_appliance::files::{self, Access, PRIVATE, PUBLIC};
use oneburst_appliance::software::without_output;
use oneburst_model::{Time, printable};
use oneburst_planner::{Outcome, Step};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const DECISIONS: Log = Log { current: "events.jsonl", older: "events.1.jsonl" };
const OUTCOMES: Log = Log { current: "outcomes.jsonl", older: "outcomes.1.jsonl" };
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub at_ms: Time,
    /// The decision in words.
    pub what: String,
    /// The step's `action`, what that is about, and `reason`.
    #[serde(flatten)]
    pub details: serde_json::Map<String, serde_json::Value>,
    /// What came of the latest attempt. Unset while the first is under way, or if the agent ended before it was known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<String>,
    /// Why the step was not done.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

/// What came of the decision that has this time and these words.
#[derive(Serialize, Deserialize)]
pub struct OutcomeRecord {
    at_ms: Time,
    what: String,
    outcome: String,
    cause: Option<String>,
}

impl Event {
    pub fn new(at: Time, step: &Step) -> Self {
        let mut details: serde_json::Map<_, _> =
            serde_json::to_value(step).and_then(serde_json::from_value).expect("a step is an object");
        details.insert("reason".to_owned(), without_output(&step.reason).into());
        Self { at_ms: at, what: step.what.clone(), details, outcome: None, cause: None }
    }

    pub fn reason(&self) -> &str {
        self.details.get("reason").and_then(|reason| reason.as_str()).unwrap_or_default()
    }
}

impl std::fmt::Display for Event {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}  {}: {}", self.at_ms, self.what, self.reason())?;
        match (&self.outcome, &self.cause) {
            (Some(outcome), Some(cause)) => write!(f, " [{outcome}: {cause}]"),
            _ => Ok(()),
        }
    }
}

impl OutcomeRecord {
    pub fn new(decided_at: Time, what: &str, outcome: &Outcome) -> Self {
        let cause = outcome.cause().map(printable);
        Self { at_ms: decided_at, what: what.to_owned(), outcome: outcome.name().to_owned(), cause }
    }
}

pub fn append(dir: &Path, events: &[Event]) -> anyhow::Result<()> {
    DECISIONS.append(dir, events)
}

pub fn append_outcomes(dir: &Path, outcomes: &[OutcomeRecord]) -> anyhow::Result<()> {
    OUTCOMES.append(dir, outcomes)
}

/// Leaves the logs to root, or opens them to every user. To be called before the first is written.
pub fn set_private(dir: &Path, is_private: bool) -> anyhow::Result<()> {
    let access = if is_private { PRIVATE } else { PUBLIC };
    for log in [DECISIONS, OUTCOMES] {
        files::append(dir.join(log.current), access)?;
        for path in [log.current, log.older].map(|name| dir.join(name)) {
            if path.metadata().is_ok_and(|file| file.permissions().mode() & 0o777 != access.mode) {
                std::fs::set_permissions(path, PermissionsExt::from_mode(access.mode))?;
            }
        }
    }
    Ok(())
}

/// Whether this user may not read them.
pub fn are_closed(dir: &Path) -> bool {
    std::fs::File::open(dir.join(DECISIONS.current)).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
}

/// The latest decisions with their outcomes, oldest first.
pub fn latest(dir: &Path, most: usize) -> Vec<Event> {
    let mut events: Vec<Event> = DECISIONS.latest(dir, most);
    let outcomes = OUTCOMES.latest::<OutcomeRecord>(dir, usize::MAX);
    let outcomes: HashMap<_, _> = outcomes.iter().map(|record| ((record.at_ms, &record.what), record)).collect();
    for event in &mut events {
        if let Some(record) = outcomes.get(&(event.at_ms, &event.what)).copied() {
            event.outcome = Some(record.outcome.clone());
            event.cause = record.cause.clone();
        }
    }
    events
}

struct Log {
    current: &'static str,
    older: &'static str,
}

impl Log {
    fn append(&self, dir: &Path, entries: &[impl Serialize]) -> anyhow::Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let path = dir.join(self.current);
        // A file that takes a full one's place is as private as that was.
        let mode = path.metadata().map_or(PUBLIC.mode, |file| file.permissions().mode() & 0o777);
        if path.metadata().is_ok_and(|file| file.len() > MAX_FILE_BYTES) {
            std::fs::rename(&path, dir.join(self.older))?;
        }
        let mut lines = Vec::new();
        for entry in entries {
            // The line break comes first, so that a line cut short by a full disk spoils no other.
            lines.push(b'\n');
            serde_json::to_writer(&mut lines, entry)?;
        }
        Ok(files::append(path, Access { mode, owner: None })?.write_all(&lines)?)
    }

    /// Oldest first.
    fn latest<T: DeserializeOwned>(&self, dir: &Path, most: usize) -> Vec<T> {
        let bytes = [self.older, self.current].map(|name| std::fs::read(dir.join(name)).unwrap_or_default()).concat();
        let lines = bytes.rsplit(|byte| *byte == b'\n');
        let mut entries: Vec<_> = lines.filter_map(|line| serde_json::from_slice(line).ok()).take(most).collect();
        entries.reverse();
        entries
    }
}

#[cfg(test)]
mod tests {
    use oneburst_planner::Action;

    use super::*;

    #[test]
    fn the_log_stays_bounded_and_private_and_keeps_the_latest() {
        let dir = tempfile::tempdir().unwrap();
        let step = Step::new(Action::Release { job: "7".into() }, "x".repeat(1000));
        set_private(dir.path(), true).unwrap();
        for batch in 0..50 {
            append(dir.path(), &vec![Event::new(Time(batch), &step); 100]).unwrap();
        }
        let size: u64 =
            std::fs::read_dir(dir.path()).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!(size < 5 * MAX_FILE_BYTES / 2, "{size}");
        let modes = [DECISIONS.current, DECISIONS.older]
            .map(|name| dir.path().join(name).metadata().unwrap().permissions().mode() & 0o777);
        assert_eq!(modes, [0o600; 2]);
        let times: Vec<_> = latest(dir.path(), 101).iter().map(|event| event.at_ms.0).collect();
        assert_eq!((times.len(), times[0], times[100]), (101, 48, 49));
    }
}
