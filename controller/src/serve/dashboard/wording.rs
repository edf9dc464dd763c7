//! The page's words for what it shows in a row. The search goes by the same words.

use oneburst_model::Time;
use oneburst_planner::{WorkerCondition, WorkerState, WorkerSummary};

pub fn clock(at: Time) -> String {
    at.to_string().replace('T', " ").replace('Z', "")
}

/// A message is written for a terminal. This spells its times for people.
pub fn with_plain_times(message: &str) -> String {
    let word = |word: &str| {
        let time = word.trim_matches(|c: char| !c.is_ascii_alphanumeric());
        match humantime::parse_rfc3339(time) {
            Ok(_) => word.replace(time, &time.replace('T', " at ").replace('Z', " UTC")),
            Err(_) => word.to_owned(),
        }
    };
    message.split(' ').map(word).collect::<Vec<_>>().join(" ")
}

/// A worker's VM, by the id that OpenNebula's own commands take.
pub fn vm(worker: &WorkerSummary) -> String {
    match &worker.place {
        Some(place) => format!("{} in {}", place.id.map_or("asked for".to_owned(), |id| id.to_string()), place.cloud),
        None => worker.vm.to_string(),
    }
}

pub fn state(worker: &WorkerSummary) -> &'static str {
    match (worker.condition, worker.state) {
        (Some(WorkerCondition::Unplaced), _) => "waiting for a host",
        (Some(WorkerCondition::Draining), _) => "busy, draining",
        (Some(WorkerCondition::Drained), _) => "unavailable, drained",
        (None, WorkerState::Busy) => "busy",
        (None, WorkerState::Idle) => "idle",
        (None, WorkerState::Booting) => "booting",
        (None, WorkerState::Leaving) => "leaving",
        (None, WorkerState::Parked) => "parked",
        (None, WorkerState::Unavailable) => "unavailable",
    }
}
