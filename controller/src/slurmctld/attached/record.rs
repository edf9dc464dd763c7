//! What the agent remembers of a site's slurmctld across its own restarts.

use std::path::Path;

use oneburst_appliance::ATTACHED_DIR;
use oneburst_appliance::files::PRIVATE;
use oneburst_appliance::store::Store;
use serde::{Deserialize, Serialize};

use super::loaded::Loaded;
use super::{Offer, OwnFile};
use crate::config::slurm_files::is_ours;

const VERSION: u32 = 1;

/// Without it, the agent asks the administrator for one more reconfigure at worst.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Record {
    /// The text that oneburst's file was last given.
    pub(super) written: OwnFile,
    /// Whether `after_write` has yet to succeed with that text.
    pub(super) is_undistributed: bool,
    /// `None` while slurmctld runs without oneburst's file, or it is not known with which text.
    pub(super) in_force: Option<OwnFile>,
    pub(super) loaded: Loaded,
    /// What workers are told, from the last time that the site's files were in force and had no obstacle.
    pub(super) offer: Option<Offer>,
}

impl Record {
    pub(crate) fn store() -> Store<Self> {
        Store::new(Path::new(ATTACHED_DIR).join("slurm.json"), VERSION, PRIVATE)
    }

    /// With no record, the text is read back from `own_file`.
    pub(super) fn load(own_file: &Path) -> anyhow::Result<Self> {
        Ok(Self::store().load()?.unwrap_or_else(|| {
            let written = std::fs::read_to_string(own_file).ok().filter(|text| is_ours(text));
            Self { written: OwnFile(written.unwrap_or_default()), ..Self::default() }
        }))
    }

    pub(super) fn save(&self) -> anyhow::Result<()> {
        Ok(Self::store().save(self)?)
    }
}
