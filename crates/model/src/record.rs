//! The OneGate attributes, and the cluster record that the controller publishes for its workers.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::site_slurm::SiteSlurm;
use crate::software::Software;
use crate::{CloudName, CpuBind, Feature, PoolName, printable};

pub const READY: &str = "READY";
pub const MUNGE_KEY: &str = "SLURM_MUNGE_KEY";
pub const CLUSTER: &str = "ONEBURST_CLUSTER";
/// The controller's addresses, for `deploy`: OpenNebula does not know those that DHCP gave.
pub const ADDRESSES: &str = "ONEBURST_ADDRESSES";
pub const NODE_NAME: &str = "SLURM_NODENAME";
pub const HARDWARE: &str = "ONEBURST_HARDWARE";
/// Why an agent cannot do its work. Empty when it can.
pub const PROBLEM: &str = "ONEBURST_PROBLEM";
/// With a site's own Slurm: a digest of the key and the configuration, which the channel adds to each worker's own
/// attributes. A worker joins again when it changes.
pub const REVISION: &str = "ONEBURST_REVISION";
/// For a worker that is parked, or about to be, the channel adds this to its own attributes and to the controller's.
pub const PARKED: &str = "ONEBURST_PARKED";
/// A worker that is to be parked sets this once it has stopped slurmd.
pub const STANDING_BY: &str = "ONEBURST_STANDING_BY";
/// The channel adds this to each worker's own attributes: the controller's clock, in milliseconds of Unix time.
pub const TIME: &str = "ONEBURST_TIME";
/// With a site's own Slurm: its `SlurmdPort`.
pub const SLURMD_PORT: &str = "ONEBURST_SLURMD_PORT";

/// Raised only for a change that older workers would misread. They skip fields that they do not know.
const VERSION: u32 = 1;
const SIZE_LIMIT: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("the published {CLUSTER} is garbled: {0}")]
    Garbled(String),
    #[error(
        "the controller publishes version {0} of the cluster record, and this worker reads up to {VERSION}: upgrade \
         the workers' image"
    )]
    TooNew(u32),
}

/// A release of Slurm, as its year and month.
pub type SlurmRelease = (u32, u32);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterRecord {
    version: u32,
    /// The controller's addresses.
    pub addresses: Vec<Ipv4Addr>,
    /// A Munge credential of the controller's, by which a worker tells a wrong key from a wrong clock.
    pub proof: String,
    pub pools: BTreeMap<PoolName, PoolRecord>,
    /// Users and mounts, as the site crate writes and reads them. It may hold the bind password.
    #[serde(default)]
    pub site: serde_json::Value,
    /// Whether the controller tells every VM the nodes' names. A new worker then waits for that.
    #[serde(default)]
    pub serves_names: bool,
    /// Whether the controller tells a new worker that its name is free, and opens its node for it.
    #[serde(default)]
    pub opens_nodes: bool,
    /// The controller's release. slurmctld refuses a newer worker in the same words as one whose clock is wrong.
    #[serde(default = "release_of_the_first_image")]
    pub slurm_release: SlurmRelease,
    #[serde(default, skip_serializing_if = "SlurmdPaths::is_empty")]
    pub slurmd_paths: SlurmdPaths,
    /// Set if the controller is attached to a site's own Slurm.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub site_slurm: Option<SiteSlurm>,
}

/// Where the site has slurmd keep things. A worker must know that before slurmd can start.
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

    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

fn release_of_the_first_image() -> SlurmRelease {
    (24, 11)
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
    /// Set while the budget is spent, or the cluster is being stopped. A VM that has not joined then stays out, since it would be given a job.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_closed: bool,
    /// Its VMs are login nodes, and do not join Slurm.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_login: bool,
}

impl ClusterRecord {
    pub fn new(
        addresses: Vec<Ipv4Addr>,
        proof: String,
        slurm_release: SlurmRelease,
        pools: BTreeMap<PoolName, PoolRecord>,
    ) -> Self {
        Self {
            version: VERSION,
            addresses,
            proof,
            pools,
            site: serde_json::Value::Null,
            serves_names: true,
            opens_nodes: true,
            slurm_release,
            slurmd_paths: SlurmdPaths::default(),
            site_slurm: None,
        }
    }

    /// The attribute holds this in unpadded base64url.
    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a record has only text for keys")
    }

    pub fn from_attribute(text: &str) -> Result<Self, RecordError> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let garbled = |problem: String| RecordError::Garbled(printable(&problem));
        if text.len() > SIZE_LIMIT {
            return Err(garbled(format!("it is larger than {} MiB", SIZE_LIMIT >> 20)));
        }
        let json = URL_SAFE_NO_PAD.decode(text.trim()).map_err(|error| garbled(error.to_string()))?;
        let Header { version } = serde_json::from_slice(&json).map_err(|error| garbled(error.to_string()))?;
        if version > VERSION {
            return Err(RecordError::TooNew(version));
        }
        serde_json::from_slice(&json).map_err(|error| garbled(error.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::node_features;

    fn encoded(json: &str) -> String {
        URL_SAFE_NO_PAD.encode(json)
    }

    #[test]
    fn version_1_is_read_and_fields_from_a_later_release_are_skipped() {
        let json = r#"{"version":1,"addresses":["10.0.0.2"],"proof":"p","later":1,
                       "pools":{"gpu":{"features":["avx512"],"cpu_bind":"core","later":2}}}"#;
        let record = ClusterRecord::from_attribute(&encoded(json)).unwrap();
        let (name, pool) = record.pools.first_key_value().unwrap();
        assert_eq!(node_features(name, &pool.features), ["one", "gpu", "avx512"]);
        assert_eq!(pool.cpu_bind, Some(CpuBind::Core));
        assert_eq!(ClusterRecord::from_attribute(&URL_SAFE_NO_PAD.encode(record.to_json())).unwrap(), record);
    }

    #[test]
    fn a_newer_version_asks_for_an_upgrade() {
        let error = ClusterRecord::from_attribute(&encoded(r#"{"version":2}"#)).unwrap_err();
        assert!(error.to_string().contains("upgrade the workers' image"), "{error}");
    }

    #[test]
    fn a_record_past_the_limit_is_not_decoded() {
        let error = ClusterRecord::from_attribute(&"A".repeat(SIZE_LIMIT + 1)).unwrap_err();
        assert!(error.to_string().ends_with("larger than 4 MiB"), "{error}");
    }

    #[test]
    fn a_feature_cannot_carry_another_setting_to_slurmd() {
        let json = r#"{"version":1,"addresses":[],"proof":"","pools":{"a":{"features":["x Weight=0"]}}}"#;
        assert!(ClusterRecord::from_attribute(&encoded(json)).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn random_text_is_no_record(text in any::<String>()) {
            prop_assert!(ClusterRecord::from_attribute(&encoded(&text)).is_err());
        }
    }
}
