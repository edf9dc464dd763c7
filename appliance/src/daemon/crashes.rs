//! Records daemons that have ended without being stopped, since the agent starts them again before anyone notices.
//!
//! The record is in the run folder, so it outlasts the agent and begins afresh at each boot. Failing to write it never
//! keeps a daemon from starting.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use oneburst_model::{Time, count};

use super::Daemon;
use crate::files::{self, PUBLIC};
use crate::{LOG_DIR, RUN_DIR, clock};

/// One line for each crash: the time in seconds since 1970, and the daemon's name.
const RECORD: &str = "crashes";
const REPORTED_FOR: Duration = Duration::from_secs(24 * 3600);

/// Exists from a successful start until the daemon is stopped, or is found to have crashed.
fn started_marker(daemon: &Daemon) -> PathBuf {
    Path::new(RUN_DIR).join(format!("{}.started", daemon.name))
}

pub(super) fn note_started(daemon: &Daemon) {
    std::fs::File::create(started_marker(daemon)).ok();
}

pub(super) fn note_stopping(daemon: &Daemon) {
    std::fs::remove_file(started_marker(daemon)).ok();
}

/// To be called before a start. A marker that is still there means that the last run ended by itself.
pub(super) fn note_starting(daemon: &Daemon) {
    if std::fs::remove_file(started_marker(daemon)).is_err() {
        return;
    }
    tracing::warn!("{} has crashed or was killed; see {}", daemon.name, daemon.log_file().display());
    if let Ok(mut record) = files::append(Path::new(RUN_DIR).join(RECORD), PUBLIC) {
        record.write_all(format!("{} {}\n", clock::wall().secs(), daemon.name).as_bytes()).ok();
    }
}

/// One sentence for each daemon that has crashed on this VM in the last day.
pub fn recent() -> Vec<String> {
    describe(&std::fs::read_to_string(Path::new(RUN_DIR).join(RECORD)).unwrap_or_default(), clock::wall())
}

fn describe(record: &str, now: Time) -> Vec<String> {
    let mut times_by_daemon = std::collections::BTreeMap::<&str, Vec<Time>>::new();
    for (seconds, daemon) in record.lines().filter_map(|line| line.split_once(' ')) {
        let time = seconds.parse().ok().map(Time::from_secs);
        if let Some(time) = time.filter(|time| now.since(*time) < REPORTED_FOR) {
            times_by_daemon.entry(daemon).or_default().push(time);
        }
    }
    let sentence = |(daemon, times): (&str, Vec<Time>)| {
        format!(
            "{daemon} has crashed or was killed {} in the last day, last at {}: see {LOG_DIR}/{daemon}.log",
            count(times.len(), "time"),
            times[times.len() - 1]
        )
    };
    times_by_daemon.into_iter().map(sentence).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_crashes_of_the_last_day_are_counted_for_each_daemon() {
        let said = describe("0 munged\n0 slapd\n90000 slapd\ncut\n90060 slapd\n", Time::from_secs(100_000));
        assert_eq!(said.len(), 1);
        assert!(
            said[0].starts_with("slapd has crashed or was killed 2 times in the last day, last at 1970-01-02T01:01")
        );
    }
}
