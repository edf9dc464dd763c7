//! The controller's login tokens, one for each cloud.
//!
//! A token cannot be renewed, and some clouds end every token after a day. So the controller makes its own from the one
//! that it is given, makes a successor half way through each one's life, and revokes those before it by their values.

use std::collections::BTreeMap;
use std::path::Path;

use oneburst_appliance::files::PRIVATE;
use oneburst_appliance::store::Store;
use oneburst_model::{CloudName, Time};
use oneburst_opennebula::Account;
use oneburst_opennebula::direct::CloudAccess;
use serde::{Deserialize, Serialize};

use super::Caller;

const FILE: &str = "tokens.json";
const VERSION: u32 = 1;

/// It says where its cloud is, so that the VMs of a cloud that the configuration has dropped can still be ended.
#[derive(Clone, Serialize, Deserialize)]
pub struct Credential {
    pub access: CloudAccess,
    pub token: String,
    pub made_at: Time,
}

impl Credential {
    pub fn needs_a_successor(&self, account: &Account, now: Time) -> bool {
        let expires = account.tokens.iter().find(|token| token.value == self.token).and_then(|token| token.expires);
        expires.is_some_and(|at| now.since(self.made_at) >= Time::from_secs(at).since(self.made_at) / 2)
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Stored {
    clouds: BTreeMap<CloudName, Credential>,
}

pub struct TokenStore {
    store: Store<Stored>,
    stored: Stored,
}

impl TokenStore {
    pub fn load(dir: &Path, caller: Caller) -> oneburst_appliance::Result<Self> {
        let store = Store::new(dir.join(FILE), VERSION, PRIVATE);
        Ok(Self { stored: caller.load(&store)?.unwrap_or_default(), store })
    }

    pub fn all(&self) -> &BTreeMap<CloudName, Credential> {
        &self.stored.clouds
    }

    /// Changes nothing unless the change is on the disk.
    pub fn set(&mut self, cloud: &CloudName, credential: Option<Credential>) -> oneburst_appliance::Result<()> {
        let mut changed = self.stored.clone();
        match credential {
            Some(credential) => changed.clouds.insert(cloud.clone(), credential),
            None => changed.clouds.remove(cloud),
        };
        self.store.save(&changed)?;
        self.stored = changed;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_file_is_never_taken_for_an_empty_one_or_lost() {
        let dir = tempfile::tempdir().unwrap();
        let damaged = r#"{"version":1,"clouds":{"home":{"token":"only-copy"#;
        std::fs::write(dir.path().join(FILE), damaged).unwrap();
        let refusal = TokenStore::load(dir.path(), Caller::Command).err().unwrap().to_string();
        assert!(refusal.contains("tokens.json is damaged") && !refusal.contains("only-copy"), "{refusal}");

        let tokens = TokenStore::load(dir.path(), Caller::Agent).unwrap();
        assert_eq!(std::fs::read_to_string(tokens.store.aside_path()).unwrap(), damaged);
    }
}
