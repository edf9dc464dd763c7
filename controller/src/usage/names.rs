//! What each user id was called when its jobs ran, so that a bill outlives a user's renaming or removal.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use oneburst_model::program::{self, Error};
use oneburst_model::{Time, printable};
use serde::{Deserialize, Serialize};

use super::history::History;
use super::rows::start_of_quarter;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
/// `getent`'s exit status if some key was not found. It has printed the others.
const SOME_NOT_FOUND: i32 = 2;

/// The name of each user id that was looked up, if it has one.
pub type Found = BTreeMap<u32, Option<String>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Names {
    known: BTreeMap<u32, History<String>>,
    /// The ids that no lookup has found yet, each with the time of the first.
    unknown: BTreeMap<u32, Time>,
}

impl Names {
    pub fn at(&self, uid: u32, time: Time) -> Option<&str> {
        self.known.get(&uid)?.at(time).map(String::as_str)
    }

    pub fn knows(&self, uid: u32) -> bool {
        self.known.contains_key(&uid)
    }

    pub fn unknown(&self) -> impl Iterator<Item = u32> {
        self.unknown.keys().copied()
    }

    /// A user who is no longer found keeps the last name. A new name holds from this quarter hour on.
    pub fn take_in(&mut self, found: Found, now: Time) {
        for (uid, name) in found {
            if let Some(name) = name {
                self.unknown.remove(&uid);
                self.known.entry(uid).or_default().set(start_of_quarter(now), name);
            } else if !self.knows(uid) {
                self.unknown.entry(uid).or_insert(now);
            }
        }
    }

    /// An id that has had no name by the end of its month stays a number in that month, whoever gets it later. Returns
    /// whether there was any.
    pub fn close_until(&mut self, time: Time) -> bool {
        let given_up: Vec<_> = self.unknown.iter().filter(|(_, since)| **since < time).map(|(uid, _)| *uid).collect();
        for uid in &given_up {
            self.unknown.remove(uid);
            self.known.entry(*uid).or_default().set(Time(0), uid.to_string());
        }
        !given_up.is_empty()
    }
}

/// Looks all the ids up with one call. A directory may hang, so another program asks it.
pub async fn look_up(uids: BTreeSet<u32>) -> Found {
    let mut found: Found = uids.iter().map(|uid| (*uid, None)).collect();
    // With no key, `getent` would list every user.
    if uids.is_empty() {
        return found;
    }
    let mut getent = program::command("getent");
    getent.arg("passwd").args(uids.iter().map(u32::to_string)).stderr(std::process::Stdio::null());
    let entries = match program::run(&mut getent, LOOKUP_TIMEOUT).await {
        Ok(entries) => entries,
        Err(Error::Failed { status, complaint: entries }) if status.code() == Some(SOME_NOT_FOUND) => entries,
        Err(error) => {
            tracing::warn!("cannot look up the users' names with getent: {error}");
            String::new()
        }
    };
    for entry in entries.lines() {
        if let [name, _, uid, ..] = entry.split(':').collect::<Vec<_>>()[..]
            && let Some(wanted) = uid.parse::<u32>().ok().and_then(|uid| found.get_mut(&uid))
        {
            *wanted = Some(printable(name));
        }
    }
    found
}
