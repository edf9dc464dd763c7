//! `[state]` and `[login]`: disks that outlive the controller, and VMs for people to log in to.

use std::time::Duration;

use oneburst_model::software::Package;
use serde::Deserialize;

use crate::software::SoftwareSettings;
use crate::values::{self, Size};

/// The role of the login nodes. Without `[login]` it is an ordinary name for a pool.
pub const LOGIN_ROLE: &str = "login";

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct State {
    /// False for a throwaway cluster, which has no disks that outlive it.
    #[serde(deserialize_with = "values::flag")]
    pub keep: bool,
    /// The size of the disk for `/home`.
    pub home: Size,
    /// The size of the disk for all else. An upgrade needs room on it for a copy.
    pub size: Size,
    /// Where the disks are made, by id. Unless set, one that does not copy them to the host is preferred.
    #[serde(deserialize_with = "values::some_count")]
    pub datastore: Option<u32>,
    /// How often the disks are copied off the controller's host, where that has the only current data.
    #[serde(deserialize_with = "values::duration")]
    pub copy_every: Duration,
}

impl Default for State {
    fn default() -> Self {
        Self {
            keep: true,
            home: Size::from_mib(100 << 10),
            size: Size::from_mib(10 << 10),
            datastore: None,
            copy_every: Duration::from_secs(24 * 3600),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Login {
    #[serde(deserialize_with = "values::count")]
    pub count: u32,
    #[serde(deserialize_with = "values::some_count")]
    pub cpus: Option<u32>,
    pub memory: Option<Size>,
    #[serde(deserialize_with = "values::list")]
    pub packages: Vec<Package>,
    #[serde(deserialize_with = "values::some_text")]
    pub setup: Option<String>,
    #[serde(deserialize_with = "values::duration")]
    pub setup_timeout: Duration,
}

impl Default for Login {
    fn default() -> Self {
        let SoftwareSettings { packages, setup, setup_timeout } = SoftwareSettings::default();
        Self { count: 1, cpus: None, memory: None, packages, setup, setup_timeout }
    }
}

#[cfg(test)]
mod tests {
    use crate::ClusterFile;

    #[test]
    fn login_nodes_are_a_pool_of_a_fixed_size_in_the_first_cloud_and_a_pool_of_that_name_stays_a_pool() {
        let config = ClusterFile::parse("[clouds.b]\n[clouds.a]\n[login]\ncount = '2'").unwrap().config;
        let login = config.pool("login").unwrap();
        assert_eq!(
            (login.role, login.min, login.max, login.clouds.len()),
            (oneburst_model::PoolRole::Login, 2, Some(2), 1)
        );
        assert_eq!(login.clouds[0].as_str(), "b");
        assert!(!ClusterFile::parse("pools.login.max = 2").unwrap().config.is_login("login"));
    }

    #[test]
    fn what_cannot_go_together_is_refused() {
        for (file, cause) in [
            ("[login]\n[pools.Login]", "rename the pool"),
            ("[login]\ncount = 0", "from 1 to"),
            ("[login]\n[partitions.a]\npools = 'login'", "take no jobs"),
            ("[state]\nhome = '1MiB'", "at least"),
            ("[state]\n[clouds.a]\n[attach]", "[state]"),
        ] {
            let problem = ClusterFile::parse(file).err().unwrap().to_string();
            assert!(problem.contains(cause), "{problem}");
        }
    }
}
