//! A record of the latest OneGate requests. It keeps no bodies, which hold keys.

use std::collections::VecDeque;
use std::time::Duration;

use oneburst_model::VmId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Journal {
    /// Every request so far, also those that `entries` no longer holds.
    pub total: u64,
    /// The latest [`Journal::LIMIT`], oldest first. A request appears once carried out, answered or not.
    pub entries: VecDeque<JournalEntry>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JournalEntry {
    /// When it arrived, counted from the emulator's start.
    pub time: Duration,
    /// The VM that it claimed to come from.
    pub caller: Option<VmId>,
    pub method: String,
    /// The request's path. Of its query only `?extended` is kept.
    pub path: String,
    pub status: u16,
    /// What a scale asked for.
    pub cardinality: Option<i64>,
    /// What an action asked for, such as `terminate-hard`.
    pub action: Option<String>,
}

impl Journal {
    pub const LIMIT: usize = 10_000;

    /// Adds a request, and forgets the oldest once there are [`Self::LIMIT`].
    pub fn record(&mut self, entry: JournalEntry) {
        if self.entries.len() == Self::LIMIT {
            self.entries.pop_front();
        }
        self.entries.push_back(entry);
        self.total += 1;
    }
}
