//! What a user types for a template, checked so that OpenNebula reads it as text and nothing more.

use std::fmt;
use std::io::Read;
use std::path::Path;

use oneburst_cluster::SshKey;
use serde_json::Value as Json;

use crate::Error;

/// The two formats of a service template.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Release {
    #[value(name = "6.10")]
    Six,
    #[value(name = "7", aliases = ["7.x", "7.0", "7.2", "7.4"])]
    Seven,
}

impl Release {
    /// The format for what `one.system.version` answers.
    pub fn of_cloud(version: &str) -> Result<Self, Error> {
        Self::of(version).ok_or_else(|| Error::TooOld(version.to_owned()))
    }

    fn of(version: &str) -> Option<Self> {
        let mut numbers = version.trim().split('.').map(str::parse::<u32>);
        match (numbers.next()?.ok()?, numbers.next()?.ok()?) {
            // 6.99 led up to 7.0.
            (7.., _) | (6, 99) => Some(Self::Seven),
            (6, 10..) => Some(Self::Six),
            _ => None,
        }
    }
}

/// The fields of the `PCI` attribute for `VENDOR:DEVICE:CLASS`. An empty part matches any.
pub fn parse_gpu(typed: &str) -> Result<Json, &'static str> {
    let parts = ["VENDOR", "DEVICE", "CLASS"].into_iter().zip(typed.splitn(3, ':').map(str::to_ascii_lowercase));
    let given: Vec<_> = parts.filter(|(_, code)| !code.is_empty()).collect();
    let is_code = |code: &str| code.len() == 4 && code.chars().all(|c| c.is_ascii_hexdigit());
    if given.is_empty() || !given.iter().all(|(_, code)| is_code(code)) {
        return Err("give four hexadecimal digits for each part that matters, as in 10de:2330 or 10de::0302");
    }
    Ok(given.into_iter().collect())
}

pub fn read_ssh_key(path: &Path) -> Result<SshKey, Error> {
    let blame = |problem: &dyn fmt::Display| Error::SshKey { path: path.to_owned(), problem: problem.to_string() };
    let mut text = String::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(64 * 1024).read_to_string(&mut text));
    read.map_err(|cause| blame(&cause))?;
    text.parse().map_err(|problem| blame(&problem))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_gpu_is_named_as_for_lspci() {
        assert_eq!(parse_gpu("10DE:2330"), Ok(json!({"VENDOR": "10de", "DEVICE": "2330"})));
        assert_eq!(parse_gpu("::0302"), Ok(json!({"CLASS": "0302"})));
        for typed in ["", "::", "nvidia", "10de:2330:0302:1", "10d\""] {
            assert!(parse_gpu(typed).is_err(), "{typed}");
        }
    }

    #[test]
    fn a_version_picks_the_format() {
        let formats = ["6.8.3", "6.10.5", "6.99.90", "7.4.0", "10.0", "new"].map(Release::of);
        let (six, seven) = (Some(Release::Six), Some(Release::Seven));
        assert_eq!(formats, [None, six, seven, seven, seven, None]);
    }
}
