//! The log of decisions: one JSON object a line, in two files of bounded size.

use std::io::Write;
use std::path::Path;

use oneburst_appliance::files::{self, PUBLIC};
use serde::{Deserialize, Serialize};

use crate::plan::Step;
use crate::time::Time;

const CURRENT: &str = "events.jsonl";
const OLDER: &str = "events.1.jsonl";
const FILE_LIMIT: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub at_ms: Time,
    /// The decision in words.
    pub what: String,
    /// The step's `action`, what that is about, and `reason`.
    #[serde(flatten)]
    pub details: serde_json::Map<String, serde_json::Value>,
}

impl Event {
    pub fn new(at: Time, step: &Step) -> Self {
        let details = serde_json::to_value(step).and_then(serde_json::from_value).expect("a step is an object");
        Self { at_ms: at, what: step.action.to_string(), details }
    }

    pub fn reason(&self) -> &str {
        self.details.get("reason").and_then(|reason| reason.as_str()).unwrap_or_default()
    }
}

impl std::fmt::Display for Event {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}  {}: {}", self.at_ms, self.what, self.reason())
    }
}

pub fn append(dir: &Path, events: &[Event]) -> anyhow::Result<()> {
    let path = dir.join(CURRENT);
    if path.metadata().is_ok_and(|file| file.len() > FILE_LIMIT) {
        std::fs::rename(&path, dir.join(OLDER))?;
    }
    let mut lines = Vec::new();
    for event in events {
        // The line break comes first, so that a line cut short by a full disk spoils no other.
        lines.push(b'\n');
        serde_json::to_writer(&mut lines, event)?;
    }
    Ok(files::append(path, PUBLIC)?.write_all(&lines)?)
}

/// Oldest first.
pub fn latest(dir: &Path, most: usize) -> Vec<Event> {
    let bytes = [OLDER, CURRENT].map(|name| std::fs::read(dir.join(name)).unwrap_or_default()).concat();
    let mut events: Vec<_> =
        bytes.rsplit(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).take(most).collect();
    events.reverse();
    events
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Action;

    #[test]
    fn the_log_stays_bounded_and_keeps_the_latest() {
        let dir = tempfile::tempdir().unwrap();
        let step = Step { action: Action::Release { job: "7".into() }, reason: "x".repeat(1000) };
        for batch in 0..50 {
            append(dir.path(), &vec![Event::new(Time(batch), &step); 100]).unwrap();
        }
        let size: u64 =
            std::fs::read_dir(dir.path()).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!(size < 5 * FILE_LIMIT / 2, "{size}");
        let times: Vec<_> = latest(dir.path(), 101).iter().map(|event| event.at_ms.0).collect();
        assert_eq!((times.len(), times[0], times[100]), (101, 48, 49));
    }
}
