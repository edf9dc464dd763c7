//! What a worker needs in order to join a site's own Slurm. It is a part of the cluster record.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Where a worker keeps the configuration, wherever the site does.
pub const CONF_DIR: &str = "/etc/slurm";
pub const SLURM_CONF: &str = "/etc/slurm/slurm.conf";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SiteSlurm {
    /// The name of slurmctld's host.
    pub head: String,
    pub slurmctld_port: u16,
    pub slurmd_port: u16,
    /// The name and the uid of `SlurmUser`, by which slurmd knows slurmctld's messages.
    pub slurm_user: (String, u32),
    /// The folder of the site's Slurm commands. A worker that has the same one uses the Slurm there.
    pub bin: Option<PathBuf>,
    /// The lines of the workers' slurm.conf, each with one setting.
    pub settings: Vec<String>,
    pub files: Vec<SiteFile>,
    /// The site's hosts, as the head node resolves them.
    pub hosts: Vec<(Ipv4Addr, String)>,
    /// The site's users whose uid an image may give to a system account, and their primary groups.
    #[serde(default, skip_serializing_if = "SiteIds::is_empty")]
    pub people_with_system_ids: SiteIds,
}

impl SiteSlurm {
    /// The value of a key of slurm.conf. As in Slurm, the last one counts.
    pub fn setting(&self, key: &str) -> Option<&str> {
        self.settings.iter().rev().find_map(|line| value_of(line, key)).map(|value| value.trim_matches('"'))
    }

    pub fn uses_auth_slurm(&self) -> bool {
        self.setting("AuthType").is_some_and(is_auth_slurm)
    }

    pub fn remove_setting(&mut self, key: &str) {
        self.settings.retain(|line| value_of(line, key).is_none());
    }
}

/// Whether a value of `AuthType` has Slurm's daemons make and check credentials themselves, in place of Munge.
pub fn is_auth_slurm(auth_type: &str) -> bool {
    auth_type.rsplit('/').next() == Some("slurm")
}

/// What one of [`SiteSlurm::settings`] gives to `key`, if it sets that.
pub fn value_of<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_once('=').filter(|(known, _)| known.eq_ignore_ascii_case(key)).map(|(_, value)| value)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SiteIds {
    pub users: Vec<SiteId>,
    pub groups: Vec<SiteId>,
    /// The same users and groups, as lines of /etc/passwd and of /etc/group.
    #[serde(default)]
    pub passwd_lines: Vec<String>,
    #[serde(default)]
    pub group_lines: Vec<String>,
}

impl SiteIds {
    pub fn is_empty(&self) -> bool {
        self.users.is_empty() && self.groups.is_empty()
    }
}

/// A user or a group of the site's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SiteId {
    pub name: String,
    pub id: u32,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SiteFile {
    pub path: PathBuf,
    pub mode: u32,
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    pub content: Vec<u8>,
}

/// The content may hold a password.
impl std::fmt::Debug for SiteFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path.fmt(f)
    }
}

fn to_base64<S: Serializer>(bytes: &[u8], output: S) -> Result<S::Ok, S::Error> {
    output.serialize_str(&STANDARD.encode(bytes))
}

fn from_base64<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<u8>, D::Error> {
    STANDARD.decode(String::deserialize(input)?).map_err(serde::de::Error::custom)
}
