//! Prepares slurmd's folders. It does not make all that a site's settings need, such as those above `SlurmdSpoolDir`.

use std::path::Path;
use std::time::SystemTime;

use oneburst_appliance::Result;
use oneburst_appliance::files::{self, Access};
use oneburst_appliance::guest::{self, system};
use oneburst_model::record::SlurmdPaths;
use oneburst_slurm::NodeName;

/// Where slurmd puts each configuration that it is sent, before it tries to take it.
const SERVED_CONF: &str = "/run/slurm/conf/slurm.conf";
const DEFAULT_SPOOL_DIR: &str = "/var/spool/slurmd";

/// Says whether any was missing.
pub fn make(paths: &SlurmdPaths, node: &NodeName) -> Result<bool> {
    let mut was_missing = false;
    for (folder, mode) in paths.folders_on(node.as_str()) {
        if !folder.exists() {
            files::make_dir(folder, Access { mode, owner: None })?;
            was_missing = true;
        }
    }
    Ok(was_missing)
}

/// For a VM on which no job runs. slurmd would take a job from before a reboot for one that it has set up already, and
/// so fail to launch that job's next run.
pub fn forget_earlier_jobs(paths: &SlurmdPaths, node: &NodeName) -> guest::Result<()> {
    let spool_dir = paths.on(node.as_str()).spool_dir;
    system::remove(Path::new(spool_dir.as_deref().unwrap_or(DEFAULT_SPOOL_DIR)).join("cred_state"))
}

/// Follows the configuration of a slurmd that runs.
#[derive(Default)]
pub struct Folders {
    read_as_of: Option<SystemTime>,
}

impl Folders {
    /// Says whether a new configuration has needed a folder, so that slurmd cannot have taken it.
    pub fn follow(&mut self, node: &NodeName) -> Result<bool> {
        let written = Path::new(SERVED_CONF).metadata().and_then(|file| file.modified()).ok();
        if std::mem::replace(&mut self.read_as_of, written) == written {
            return Ok(false);
        }
        let conf = std::fs::read_to_string(SERVED_CONF).unwrap_or_default();
        // The controller writes one setting to a line.
        let settings = || conf.lines().filter_map(|line| line.split_once('='));
        let setting =
            |key: &str| Some(settings().find(|(known, _)| known.eq_ignore_ascii_case(key))?.1.trim_matches('"'));
        make(&SlurmdPaths::from_settings(setting), node)
    }
}
