//! The controller's login tokens, one for each cloud.
//!
//! A token cannot be renewed, and some clouds end every token after a day. So the controller makes its own from the one
//! that it is given, makes a successor half way through each one's life, and revokes those before it by their values.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use oneburst_appliance::files::{self, PRIVATE};
use oneburst_model::{CloudName, Time};
use oneburst_opennebula::Account;
use oneburst_opennebula::direct::CloudAccess;
use serde::{Deserialize, Serialize};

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

#[derive(Default, Serialize, Deserialize)]
pub struct TokenStore {
    version: u32,
    #[serde(skip)]
    path: PathBuf,
    clouds: BTreeMap<CloudName, Credential>,
}

impl TokenStore {
    /// A file that cannot be read is an empty one, and `status` then says how to install a token.
    pub fn load(dir: &Path) -> Self {
        let path = dir.join(FILE);
        let stored = std::fs::read(&path).ok().and_then(|json| serde_json::from_slice::<Self>(&json).ok());
        Self { version: VERSION, path, ..stored.filter(|store| store.version == VERSION).unwrap_or_default() }
    }

    pub fn all(&self) -> &BTreeMap<CloudName, Credential> {
        &self.clouds
    }

    /// Changes nothing unless the change is on the disk.
    pub fn set(&mut self, cloud: &CloudName, credential: Option<Credential>) -> oneburst_appliance::Result<()> {
        let mut clouds = self.clouds.clone();
        match credential {
            Some(credential) => clouds.insert(cloud.clone(), credential),
            None => clouds.remove(cloud),
        };
        let new = Self { version: VERSION, path: self.path.clone(), clouds };
        files::write(&new.path, serde_json::to_vec(&new).expect("its map has text for keys"), PRIVATE)?;
        *self = new;
        Ok(())
    }
}
