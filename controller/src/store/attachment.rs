//! How far a site's head node has come with `attach` or `detach`, and how its Slurm is reached.

use std::path::{Path, PathBuf};

use oneburst_appliance::ATTACHED_DIR;
use oneburst_appliance::files::{self, PUBLIC};
use oneburst_appliance::store::Store;
use oneburst_cluster::Attach;
use oneburst_slurm::Slurm;
use serde::{Deserialize, Serialize};

use super::DIR;

const VERSION: u32 = 1;

fn detaching_mark() -> PathBuf {
    Path::new(ATTACHED_DIR).join("detaching")
}

pub fn is_detaching() -> bool {
    detaching_mark().exists()
}

pub fn set_detaching(is_detaching: bool) -> anyhow::Result<()> {
    if is_detaching {
        files::write(detaching_mark(), "", PUBLIC)?;
    } else if detaching_mark().exists() {
        std::fs::remove_file(detaching_mark())?;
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

/// Whether [`mark_as_new`] was called. It removes the mark, so it is true only once.
pub fn take_is_new() -> bool {
    std::fs::remove_file(new_mark()).is_ok()
}

/// This host's Slurm, whoever runs it.
pub fn slurm() -> anyhow::Result<Slurm> {
    Ok(Attachment::store().load()?.map_or_else(Slurm::local, |attachment| attachment.slurm()))
}

/// Where a site's Slurm is installed. Every user can read its file, since `why` asks Slurm as its caller.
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

    pub fn store() -> Store<Self> {
        Store::new(Path::new(DIR).join("attachment.json"), VERSION, PUBLIC)
    }

    pub fn slurm(&self) -> Slurm {
        Slurm::local().installed_in(self.bin.clone().unwrap_or_default()).configured_by(&self.slurm_conf)
    }
}
