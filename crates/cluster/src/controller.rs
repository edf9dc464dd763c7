//! `[controller]`: what the controller installs, and whether it has a standby.

use std::time::Duration;

use oneburst_model::software::Package;
use serde::Deserialize;

use crate::{Config, ProviderKind, SoftwareSettings, values};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Controller {
    /// Whether a second VM, on another host, mirrors its disks and takes over when it dies.
    #[serde(deserialize_with = "values::flag")]
    pub standby: bool,
    #[serde(deserialize_with = "values::list")]
    pub packages: Vec<Package>,
    #[serde(deserialize_with = "values::some_text")]
    pub setup: Option<String>,
    #[serde(deserialize_with = "values::duration")]
    pub setup_timeout: Duration,
}

impl Default for Controller {
    fn default() -> Self {
        let SoftwareSettings { packages, setup, setup_timeout } = SoftwareSettings::default();
        Self { standby: false, packages, setup, setup_timeout }
    }
}

impl Controller {
    pub fn software(&self) -> SoftwareSettings {
        let Self { packages, setup, setup_timeout, .. } = self.clone();
        SoftwareSettings { packages, setup, setup_timeout }
    }
}

impl Config {
    pub(crate) fn check_standby(&self) -> Result<(), String> {
        let problem = if !self.controller.standby {
            return Ok(());
        } else if self.provider() == ProviderKind::OneFlow {
            "it needs the direct provider: add a table such as [clouds.home]"
        } else if self.data_disks().is_none() {
            "it mirrors the data disks: take `keep = false` out of [state]"
        } else {
            return Ok(());
        };
        Err(format!("`controller.standby`: {problem}"))
    }
}

#[cfg(test)]
mod tests {
    use crate::ClusterFile;

    #[test]
    fn a_standby_is_asked_for_as_people_type_it_and_refused_where_there_can_be_none() {
        for (typed, has_one) in [("true", true), ("' YES '", true), ("'no'", false)] {
            let file = ClusterFile::parse(&format!("[controller]\r\nstandby = {typed}\r\n[clouds.a]")).unwrap();
            assert_eq!(file.config.controller.standby, has_one, "{typed}");
        }
        for (rest, cause) in [
            ("", "direct provider"),
            ("[clouds.a]\n[state]\nkeep = false", "data disks"),
            ("[clouds.a]\n[attach]", "site's own"),
        ] {
            let problem = ClusterFile::parse(&format!("controller.standby = true\n{rest}")).err().unwrap().to_string();
            assert!(problem.contains(cause), "{problem}");
        }
    }
}
