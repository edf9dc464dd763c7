//! The groups of users, by which a partition's `AllowGroups` admits them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use oneburst_appliance::clock;
use oneburst_model::Moment;

const MAX_AGE: Duration = Duration::from_secs(60);
/// A directory may hang, so another program asks it, and only for a few users in one reading.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);
const READING_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Groups(BTreeMap<u32, (Moment, Option<Vec<String>>)>);

impl Groups {
    /// Leaves out root, whom every partition admits, and those who could not be looked up.
    pub async fn of(&mut self, users: &BTreeSet<u32>) -> BTreeMap<u32, Vec<String>> {
        let began = clock::steady();
        self.0.retain(|_, (read_at, _)| began.since(*read_at) < MAX_AGE);
        for uid in users.iter().filter(|uid| **uid != 0) {
            if !self.0.contains_key(uid) && clock::steady().since(began) < READING_TIMEOUT {
                self.0.insert(*uid, (began, look_up(*uid).await));
            }
        }
        self.0.iter().filter_map(|(uid, (_, groups))| Some((*uid, groups.clone()?))).collect()
    }
}

async fn look_up(uid: u32) -> Option<Vec<String>> {
    let mut id = oneburst_model::program::command("id");
    let names =
        oneburst_model::program::run(id.args(["--groups", "--name", "--zero", &uid.to_string()]), LOOKUP_TIMEOUT).await;
    Some(names.ok()?.split_terminator('\0').map(str::to_owned).collect())
}
