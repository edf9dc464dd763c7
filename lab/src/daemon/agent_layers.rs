//! The overlay layers that hold the agents. They are copies, so that a rebuild does not change a running lab.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::Result;
use oneburst_model::VmId;

use super::lock;
use crate::files;
use crate::protocol::Agents;

pub struct AgentLayers {
    folder: PathBuf,
    /// The number of the newest layer. The first is 1.
    newest: Mutex<u32>,
    /// The layer that each VM first booted with.
    by_vm: Mutex<BTreeMap<VmId, PathBuf>>,
}

impl AgentLayers {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, newest: Mutex::default(), by_vm: Mutex::default() }
    }

    /// Makes a layer for the VMs that have not booted yet.
    pub fn add(&self, agents: &Agents) -> Result<()> {
        let mut newest = lock(&self.newest);
        let programs = self.layer(*newest + 1).join("usr/bin");
        for (name, path) in agents {
            files::copy(path, &programs.join(name), 0o755)?;
        }
        *newest += 1;
        Ok(())
    }

    pub fn newest(&self) -> PathBuf {
        self.layer(*lock(&self.newest))
    }

    pub fn of(&self, vm: VmId) -> PathBuf {
        lock(&self.by_vm).entry(vm).or_insert_with(|| self.newest()).clone()
    }

    fn layer(&self, number: u32) -> PathBuf {
        self.folder.join(number.to_string())
    }
}
