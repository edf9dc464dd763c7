//! Makes the folders that the site's settings need and slurmd does not make, such as those above `SlurmdSpoolDir`.

use std::path::Path;
use std::time::SystemTime;

use oneburst_appliance::Result;
use oneburst_appliance::files::{self, Access};
use oneburst_model::record::SlurmdPaths;
use oneburst_slurm::NodeName;

/// Where slurmd puts each configuration that it is sent, before it tries to take it.
const SERVED_CONF: &str = "/run/slurm/conf/slurm.conf";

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
