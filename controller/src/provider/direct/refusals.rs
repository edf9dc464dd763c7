//! The credentials that oned has refused, so that they are not sent over and over.
//!
//! oned passes a token that it does not know to its authentication driver as a password. For an LDAP user each attempt is
//! a failed bind, and a few of those lock the account. So a refused credential gets one more try, some minutes later, and
//! then none. The list is a file under `/run`, which restarts of the agent and the commands share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use oneburst_appliance::RUN_DIR;
use oneburst_appliance::files::{self, PRIVATE};
use oneburst_model::Time;
use oneburst_opennebula::direct::CloudAccess;
use serde::{Deserialize, Serialize};

const FILE: &str = "refused-credentials.json";
/// A front-end that lags behind its leader or its federation may refuse a good token for a moment.
const SECOND_TRY_AFTER: Duration = Duration::from_secs(300);

pub struct Refusals {
    path: PathBuf,
    /// By a digest of the credential.
    known: BTreeMap<String, Refusal>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Refusal {
    Once(Time),
    ForGood,
}

impl Refusals {
    pub fn load() -> Self {
        Self::load_from(PathBuf::from(RUN_DIR).join(FILE))
    }

    fn load_from(path: PathBuf) -> Self {
        let known = std::fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok());
        Self { path, known: known.unwrap_or_default() }
    }

    pub fn may_try(&self, access: &CloudAccess, secret: &str, now: Time) -> bool {
        let allows = |key: String| match self.known.get(&key) {
            None => true,
            Some(Refusal::Once(at)) => now.since(*at) >= SECOND_TRY_AFTER,
            Some(Refusal::ForGood) => false,
        };
        allows(key_at(access, secret)) && allows(key_of(&[secret]))
    }

    pub fn note_refused(&mut self, access: &CloudAccess, secret: &str, now: Time) {
        let refusal = self.known.entry(key_at(access, secret));
        refusal.and_modify(|earlier| *earlier = Refusal::ForGood).or_insert(Refusal::Once(now));
        self.save();
    }

    pub fn note_accepted(&mut self, access: &CloudAccess, secret: &str) {
        if self.known.remove(&key_at(access, secret)).is_some() {
            self.save();
        }
    }

    /// For a token that the controller has revoked itself, which is good at no address.
    pub fn note_revoked(&mut self, token: &str) {
        self.known.insert(key_of(&[token]), Refusal::ForGood);
        self.save();
    }

    /// This process remembers the refusals even if the file cannot be written.
    fn save(&self) {
        let json = serde_json::to_vec(&self.known).expect("its map has text for keys");
        if let Err(error) = files::write(&self.path, json, PRIVATE) {
            tracing::debug!("{error}");
        }
    }
}

fn key_at(access: &CloudAccess, secret: &str) -> String {
    key_of(&[&access.endpoint, &access.user, secret])
}

fn key_of(parts: &[&str]) -> String {
    hex::encode(digest(&SHA256, parts.join("\n").as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_token_gets_one_more_try_however_often_the_agent_starts() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join(FILE);
        let endpoint = "https://one.example.org/RPC2".to_owned();
        let access = CloudAccess { endpoint, user: "alice".to_owned(), authority: None, network: None };
        let mut tries = Vec::new();
        for second in (0..3600).step_by(10) {
            let mut refusals = Refusals::load_from(path.clone());
            if refusals.may_try(&access, "revoked", Time::from_secs(second)) {
                refusals.note_refused(&access, "revoked", Time::from_secs(second));
                tries.push(second);
            }
        }
        assert_eq!(tries, [0, 300]);
        assert!(Refusals::load_from(path.clone()).may_try(&access, "new", Time::from_secs(3600)));
        assert!(!std::fs::read_to_string(path).unwrap().contains("revoked"));
    }
}
