//! What user commands have begun and not finished, so that one which was cut off can be run again.
//!
//! Adding a user takes steps in the directory, in `/home` and in Slurm's database. Each step is safe to repeat, and the
//! journal tells a user whom this same request has half made from somebody else's account of the same name.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::time::Duration;

use oneburst_appliance::files::{self, PRIVATE};
use oneburst_appliance::guest::system::{self, LONG, in_run, in_state};
use oneburst_appliance::store::Store;
use serde::{Deserialize, Serialize};
use ssh_key::sha2::{Digest, Sha256};

use super::progress;
use crate::{Error, Result};

const FILE: &str = "user-journal.json";
const VERSION: u32 = 1;
const LOCK: &str = "user-journal.lock";
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Entries {
    /// By the user's name.
    pub adding: BTreeMap<String, Adding>,
    pub removing: BTreeMap<String, Removing>,
    /// The fingerprint of the last import that was finished.
    pub last_import: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Adding {
    /// The fingerprint of what was asked for.
    pub request: String,
    pub id: u32,
    /// False if the user takes over a home that was there.
    pub makes_home: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Removing {
    pub id: u32,
    pub gid: u32,
    pub home: String,
}

/// Only one command has it at a time. The kernel frees the lock of one that is killed.
pub struct Journal {
    pub entries: Entries,
    _lock: File,
}

fn store() -> Store<Entries> {
    Store::new(in_state(FILE), VERSION, PRIVATE)
}

impl Journal {
    pub async fn open() -> Result<Self> {
        let lock = files::append(in_run(LOCK), PRIVATE)?;
        let acquire = async {
            loop {
                match lock.try_lock() {
                    Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_POLL_INTERVAL).await,
                    outcome => return outcome.map_err(Error::on("lock", in_run(LOCK))),
                }
            }
        };
        let acquire = system::within("take turns with another `oneburst user`", LONG, acquire);
        progress::while_waiting("Waiting for another `oneburst user` to end", acquire).await??;
        Ok(Self { entries: store().load_or_set_aside()?.unwrap_or_default(), _lock: lock })
    }

    pub fn save(&self) -> Result<()> {
        Ok(store().save(&self.entries)?)
    }
}

pub fn fingerprint(request: &impl Serialize) -> String {
    format!("{:x}", Sha256::digest(serde_json::to_vec(request).expect("a request holds only text and numbers")))
}
