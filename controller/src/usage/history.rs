//! A value that changes now and then, such as a price or a user's name, with what it was at each time.

use oneburst_model::Time;
use serde::{Deserialize, Serialize};

/// Each value with the time from which it holds, oldest first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct History<T>(Vec<(Time, T)>);

impl<T> Default for History<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: PartialEq> History<T> {
    /// Makes `value` the one that holds from `since` on, or if it is the first, for all time. Returns whether that is a
    /// change.
    pub fn set(&mut self, since: Time, value: T) -> bool {
        let since = if self.0.is_empty() { Time(0) } else { since };
        if self.at(since) == Some(&value) && self.next_change(since).is_none() {
            return false;
        }
        // There are later entries only if the clock has been set back.
        self.0.retain(|(at, _)| *at < since);
        self.0.push((since, value));
        true
    }

    pub fn at(&self, time: Time) -> Option<&T> {
        let (_, value) = self.0.iter().rfind(|(since, _)| *since <= time)?;
        Some(value)
    }

    /// The first time after `time` at which another value holds.
    pub fn next_change(&self, time: Time) -> Option<Time> {
        self.0.iter().map(|(since, _)| *since).find(|since| *since > time)
    }
}
