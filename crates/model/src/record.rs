//! The attributes that the agents publish in the cloud, and the settings of Slurm and of a pool that workers are told.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::software::Software;
use crate::{CloudName, CpuBind, Feature};

pub const READY: &str = "READY";
pub const MUNGE_KEY: &str = "SLURM_MUNGE_KEY";
pub const CLUSTER: &str = "ONEBURST_CLUSTER";
/// The controller's addresses, for `deploy`: OpenNebula does not know those that DHCP gave.
pub const ADDRESSES: &str = "ONEBURST_ADDRESSES";
/// The controller's public SSH host key, for `oneburst ssh`.
pub const HOST_KEY: &str = "ONEBURST_HOST_KEY";
pub const NODE_NAME: &str = "SLURM_NODENAME";
pub const HARDWARE: &str = "ONEBURST_HARDWARE";
/// Why an agent cannot do its work. Empty when it can.
pub const PROBLEM: &str = "ONEBURST_PROBLEM";

/// A release of Slurm, as its year and month.
pub type SlurmRelease = (u32, u32);

/// Where slurm.conf has slurmd keep things. A worker must know that before slurmd can start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SlurmdPaths {
    pub spool_dir: Option<String>,
    pub log_file: Option<String>,
    pub pid_file: Option<String>,
    pub tmp_fs: Option<String>,
    /// Where a site's own `job_container.conf` or `namespace.yaml` keeps each job's private folders.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub base_paths: Vec<String>,
}

impl SlurmdPaths {
    /// `setting` gives the value of a key of slurm.conf.
    pub fn from_settings<'a>(setting: impl Fn(&str) -> Option<&'a str>) -> Self {
        let [spool_dir, log_file, pid_file, tmp_fs] =
            ["SlurmdSpoolDir", "SlurmdLogFile", "SlurmdPidFile", "TmpFS"].map(|key| setting(key).map(str::to_owned));
        Self { spool_dir, log_file, pid_file, tmp_fs, base_paths: Vec::new() }
    }

    /// With the node's name in place of `%n` and `%h`.
    pub fn on(&self, node: &str) -> Self {
        let fill = |path: &String| path.replace("%n", node).replace("%h", node);
        Self {
            spool_dir: self.spool_dir.as_ref().map(fill),
            log_file: self.log_file.as_ref().map(fill),
            pid_file: self.pid_file.as_ref().map(fill),
            tmp_fs: self.tmp_fs.clone(),
            base_paths: self.base_paths.iter().map(fill).collect(),
        }
    }

    /// The folders that must be there before slurmd starts on that node, each with its mode.
    pub fn folders_on(&self, node: &str) -> Vec<(PathBuf, u32)> {
        let paths = self.on(node);
        let made_by_slurmd = [&paths.spool_dir, &paths.log_file, &paths.pid_file].into_iter().flatten();
        let parents = made_by_slurmd.filter_map(|path| Some((Path::new(path).parent()?.to_owned(), 0o755)));
        let tmp_fs = paths.tmp_fs.iter().map(|path| (PathBuf::from(path), 0o1777));
        // A Slurm that is built for several slurmd on one host, as Debian's is, adds the node's name to a base path.
        let base_paths = paths.base_paths.iter().map(|path| (Path::new(path).join(node), 0o755));
        parents.chain(tmp_fs).chain(base_paths).filter(|(folder, _)| folder.is_absolute()).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolRecord {
    pub features: Vec<Feature>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_bind: Option<CpuBind>,
    /// The pool's clouds, the preferred one first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub clouds: Vec<CloudName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub software: Option<Software>,
    /// Set while the budget is spent, or the cluster is being stopped. A VM that has not joined then stays out, since it
    /// would be given a job.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_closed: bool,
    /// Its VMs are login nodes, and do not join Slurm.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_login: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_feature_cannot_carry_another_setting_to_slurmd() {
        assert!(serde_json::from_str::<PoolRecord>(r#"{"features":["x"]}"#).is_ok());
        assert!(serde_json::from_str::<PoolRecord>(r#"{"features":["x Weight=0"]}"#).is_err());
    }
}
