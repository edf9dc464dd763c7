//! Whether this host is the head node of a site's own Slurm, and how its Slurm is reached.

use std::path::{Path, PathBuf};

use oneburst_appliance::ATTACHED_DIR;
use oneburst_appliance::files::{self, PUBLIC};
use oneburst_cluster::Attach;
use oneburst_slurm::Slurm;
use serde::{Deserialize, Serialize};

use super::DIR;

pub fn is_attached() -> bool {
    Path::new(ATTACHED_DIR).exists()
}

fn detaching_mark() -> PathBuf {
    Path::new(ATTACHED_DIR).join("detaching")
}

pub fn is_detaching() -> bool {
    detaching_mark().exists()
}

pub fn set_detaching(is_detaching: bool) -> anyhow::Result<()> {
    match is_detaching {
        true => files::write(detaching_mark(), "", PUBLIC).map(drop)?,
        false if detaching_mark().exists() => std::fs::remove_file(detaching_mark())?,
        false => {}
    }
    Ok(())
}

fn new_mark() -> PathBuf {
    Path::new(ATTACHED_DIR).join("new")
}

/// Says that the cluster's id is new, so that no VM can have had any number yet.
pub fn mark_as_new() -> anyhow::Result<()> {
    Ok(files::write(new_mark(), "", PUBLIC).map(drop)?)
}

/// True only once.
pub fn take_is_new() -> bool {
    std::fs::remove_file(new_mark()).is_ok()
}

/// This host's Slurm, whoever runs it.
pub fn slurm() -> Slurm {
    Attachment::load().map_or_else(Slurm::local, |attachment| attachment.slurm())
}

/// Every user can read it, since `why` asks Slurm as its caller.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub slurm_conf: PathBuf,
    /// The folder of Slurm's commands, unless they are left to the PATH.
    pub bin: Option<PathBuf>,
}

impl Attachment {
    pub fn new(attach: &Attach, bin: Option<PathBuf>) -> Self {
        Self { slurm_conf: attach.slurm_conf.clone(), bin }
    }

    pub fn path() -> PathBuf {
        Path::new(DIR).join("attachment.json")
    }

    pub fn load() -> Option<Self> {
        serde_json::from_slice(&std::fs::read(Self::path()).ok()?).ok()
    }

    pub fn save(&self) -> anyhow::Result<()> {
        Ok(files::write(Self::path(), serde_json::to_vec(self)?, PUBLIC).map(drop)?)
    }

    pub fn slurm(&self) -> Slurm {
        Slurm::local().installed_in(self.bin.clone().unwrap_or_default()).configured_by(&self.slurm_conf)
    }
}
