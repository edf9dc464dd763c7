//! The services as the agent last had them, in a file for `doctor`, `user` and `backup`.

use serde::{Deserialize, Serialize};

use crate::guest::directory::Source;
use crate::guest::storage::Mounts;
use crate::guest::{Error, Result, system};

const NOTICE: &str = "site.json";

#[derive(Serialize, Deserialize)]
pub struct Notice {
    pub cluster: String,
    pub directory: Option<Source>,
    #[serde(default)]
    pub mounts: Mounts,
    pub accounting: bool,
    /// Whether every service has been tried.
    pub settled: bool,
    pub troubles: Vec<String>,
}

impl Notice {
    pub fn load() -> Result<Self> {
        if !nix::unistd::geteuid().is_root() {
            return Err(Error::Refused("only root can run this command".to_owned()));
        }
        let absent = "this is not the controller VM, or its agent has not started: see `oneburst status`";
        system::load(system::in_run(NOTICE)).ok_or_else(|| Error::Refused(absent.to_owned()))
    }

    pub fn save(&self) -> Result<()> {
        system::save(system::in_run(NOTICE), self)
    }

    pub fn withdraw() -> Result<()> {
        system::remove(system::in_run(NOTICE))
    }
}
