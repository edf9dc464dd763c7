//! The attributes that the agents publish in the cloud, and the settings of Slurm and of a pool that workers are told.

use serde::{Deserialize, Serialize};

use crate::software::Software;
use crate::{CloudName, CpuBind, Feature};

pub const READY: &str = "READY";
pub const MUNGE_KEY: &str = "SLURM_MUNGE_KEY";
pub const CLUSTER: &str = "ONEBURST_CLUSTER";
/// The controller's addresses, for `deploy`: OpenNebula does not know those that DHCP gave.
pub const ADDRESSES: &str = "ONEBURST_ADDRESSES";
pub const NODE_NAME: &str = "SLURM_NODENAME";
pub const HARDWARE: &str = "ONEBURST_HARDWARE";
/// Why an agent cannot do its work. Empty when it can.
pub const PROBLEM: &str = "ONEBURST_PROBLEM";
/// With a site's own Slurm: its `SlurmdPort`.
pub const SLURMD_PORT: &str = "ONEBURST_SLURMD_PORT";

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
}

impl SlurmdPaths {
    /// `setting` gives the value of a key of slurm.conf.
    pub fn from_settings<'a>(setting: impl Fn(&str) -> Option<&'a str>) -> Self {
        let [spool_dir, log_file, pid_file, tmp_fs] =
            ["SlurmdSpoolDir", "SlurmdLogFile", "SlurmdPidFile", "TmpFS"].map(|key| setting(key).map(str::to_owned));
        Self { spool_dir, log_file, pid_file, tmp_fs }
    }

    /// With the node's name in place of `%n` and `%h`.
    pub fn on(&self, node: &str) -> Self {
        let fill = |path: &Option<String>| Some(path.as_ref()?.replace("%n", node).replace("%h", node));
        let [spool_dir, log_file, pid_file] = [&self.spool_dir, &self.log_file, &self.pid_file].map(fill);
        Self { spool_dir, log_file, pid_file, tmp_fs: self.tmp_fs.clone() }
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
