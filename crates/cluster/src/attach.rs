//! `[attach]`: the controller serves a site's own Slurm, on the host of its slurmctld.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use oneburst_model::channel;
use oneburst_model::record::SlurmRelease;
use serde::{Deserialize, Deserializer, Serialize};

use crate::values::{self, Text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Attach {
    #[serde(deserialize_with = "values::path")]
    pub slurm_conf: PathBuf,
    /// The folder of Slurm's commands, where it cannot be told from the slurmctld that runs.
    #[serde(deserialize_with = "values::some_path")]
    pub slurm_bin: Option<PathBuf>,
    #[serde(deserialize_with = "values::path")]
    pub munge_key: PathBuf,
    /// This host's address as the VMs reach it, where that is not slurmctld's.
    #[serde(deserialize_with = "address")]
    pub address: Option<Ipv4Addr>,
    /// The port on which the controller listens for its VMs.
    #[serde(deserialize_with = "port")]
    pub port: u16,
    /// The release of Slurm in the VMs' image.
    #[serde(deserialize_with = "release")]
    pub image_slurm: SlurmRelease,
    /// The uid that the VMs are to give to `SlurmUser`.
    #[serde(deserialize_with = "values::some_count")]
    pub slurm_uid: Option<u32>,
    /// Files and folders of this host that every VM gets, at the same paths.
    #[serde(deserialize_with = "paths")]
    pub copy: Vec<PathBuf>,
    /// Programs and plugins of the site's configuration that the image has too.
    #[serde(deserialize_with = "paths")]
    pub in_image: Vec<PathBuf>,
    /// Those that the VMs are to do without.
    #[serde(deserialize_with = "paths")]
    pub leave_out: Vec<PathBuf>,
    /// The administrator's word that each backup controller gets oneburst's file.
    #[serde(deserialize_with = "values::flag")]
    pub backup_has_the_file: bool,
    /// A file like `/etc/hosts` in which the VMs' names are kept.
    #[serde(deserialize_with = "values::some_path")]
    pub hosts_file: Option<PathBuf>,
    /// A program that is run with the path of oneburst's file or of `hosts_file`, whenever that has changed.
    #[serde(deserialize_with = "values::some_path")]
    pub after_write: Option<PathBuf>,
}

impl Default for Attach {
    fn default() -> Self {
        Self {
            slurm_conf: "/etc/slurm/slurm.conf".into(),
            slurm_bin: None,
            munge_key: "/etc/munge/munge.key".into(),
            address: None,
            port: channel::PORT,
            image_slurm: (24, 11),
            slurm_uid: None,
            copy: Vec::new(),
            in_image: Vec::new(),
            leave_out: Vec::new(),
            backup_has_the_file: false,
            hosts_file: None,
            after_write: None,
        }
    }
}

/// Whether the text of a cluster file has the table, even if it cannot be read otherwise.
pub fn has_attach_table(text: &str) -> bool {
    match text.parse::<toml::Table>() {
        Ok(table) => table.contains_key("attach"),
        Err(_) => text.lines().any(|line| line.trim_start().starts_with("[attach")),
    }
}

fn address<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Ipv4Addr>, D::Error> {
    values::read(input, |text| text.parse().map(Some).map_err(|_| format!("{text:?} is not an IPv4 address")))
}

fn port<'de, D: Deserializer<'de>>(input: D) -> Result<u16, D::Error> {
    let port = |text: &str| text.parse().ok().filter(|port| *port != 0);
    values::read(input, |text| port(text).ok_or_else(|| format!("{text:?} is not a port from 1 to 65535")))
}

fn release<'de, D: Deserializer<'de>>(input: D) -> Result<SlurmRelease, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a release of Slurm, such as \"24.11\"")]
    enum Typed {
        Bare(f64),
        Quoted(Text),
    }
    let text = match Typed::deserialize(input)? {
        Typed::Bare(number) => format!("{number:.2}"),
        Typed::Quoted(Text(text)) => text,
    };
    let mut numbers = text.trim().split('.').map(|number| number.parse().ok());
    let release = numbers.next().flatten().zip(numbers.next().flatten()).filter(|(_, month)| (1..=12).contains(month));
    release.ok_or_else(|| serde::de::Error::custom(format!("{text:?} is not a release of Slurm, such as \"24.11\"")))
}

/// A SPANK plugin may be named without a folder, so these need not begin with `/`.
fn paths<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<PathBuf>, D::Error> {
    values::read(input, |text| {
        Ok(text.split(',').map(str::trim).filter(|path| !path.is_empty()).map(Into::into).collect())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ClusterFile;

    fn read(keys: &str) -> Result<Attach, String> {
        let file = ClusterFile::parse(&format!("[clouds.home]\n[attach]\n{keys}"));
        file.map(|file| file.config.attach.unwrap()).map_err(|error| error.to_string())
    }

    #[test]
    fn an_empty_table_attaches_and_values_are_read_as_people_type_them() {
        assert_eq!(read(""), Ok(Attach::default()));
        let clean = read("image_slurm = '25.05'\nport = 7000\ncopy = ['/a', '/b c']\nbackup_has_the_file = true");
        let typed = "image_slurm = 25.05\r\nport = ' 7000'\r\ncopy = '/a, /b c'\r\nbackup_has_the_file = 'Yes'";
        assert_eq!(read(typed), clean);
        assert_eq!(read("image_slurm = '25.05.3'").unwrap().image_slurm, clean.unwrap().image_slurm);
    }

    #[test]
    fn what_cannot_work_is_refused_with_the_cause() {
        for (keys, cause) in [
            ("slurm_conf = 'slurm.conf'", "full path"),
            ("copy = ['prolog']", "no full path"),
            ("port = 65536", "not a port"),
            ("image_slurm = 'new'", "not a release"),
            ("[slurm]\nKillWait = 9", "move KillWait"),
        ] {
            assert!(read(keys).unwrap_err().contains(cause), "{keys}: {:?}", read(keys));
        }
        assert!(ClusterFile::parse("[attach]").err().unwrap().to_string().contains("[clouds.home]"));
    }
}
