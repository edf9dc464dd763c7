//! `[[mounts]]`: further file systems for every VM.

use std::path::{Component, PathBuf};

use serde::{Deserialize, Serialize};

use crate::values;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    #[serde(deserialize_with = "values::path")]
    pub path: PathBuf,
    #[serde(deserialize_with = "values::text")]
    pub source: String,
    #[serde(rename = "type", default = "nfs", deserialize_with = "values::text")]
    pub kind: String,
    #[serde(default, deserialize_with = "values::list")]
    pub options: Vec<String>,
}

fn nfs() -> String {
    "nfs".to_owned()
}

impl Mount {
    pub fn is_nfs(&self) -> bool {
        ["nfs", "nfs4"].iter().any(|kind| self.kind.eq_ignore_ascii_case(kind))
    }

    /// The host in a source such as `nas:/apps` or `//nas/apps`.
    pub fn server(&self) -> Option<&str> {
        self.source.split_once(":/").or_else(|| self.source.strip_prefix("//")?.split_once('/')).map(|(host, _)| host)
    }

    pub(crate) fn problem(&self) -> Option<&'static str> {
        let is_word = |text: &str| text.starts_with(|c: char| c.is_ascii_alphanumeric()) && !text.contains(' ');
        let is_secret = |option: &String| {
            option
                .split_once('=')
                .is_some_and(|(key, _)| ["pass", "password", "secret"].contains(&&*key.to_lowercase()))
        };
        let texts = [&self.source, &self.kind].into_iter().chain(&self.options);
        if self.path.parent().is_none() || self.path.components().any(|part| part == Component::ParentDir) {
            Some("`path` must name a folder below /, without `..`")
        } else if texts.map(String::as_str).chain(self.path.to_str()).any(|text| text.contains(char::is_control)) {
            Some("it holds a line break or a tab")
        } else if !is_word(&self.kind) {
            Some("`type` must name a kind of file system, such as nfs or lustre")
        } else if self.source.is_empty() || self.source.starts_with('-') {
            Some("`source` must name what is to be mounted")
        } else if self.is_nfs() && !self.source.contains(":/") {
            Some("give an NFS export as host:/path, or set `type`")
        } else {
            let advice = "a password in `options` would show on a command line: name a file that holds it";
            self.options.iter().any(is_secret).then_some(advice)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ClusterFile;

    fn read(keys: &str) -> Result<Vec<Mount>, String> {
        ClusterFile::parse(&format!("[[mounts]]\n{keys}")).map(|it| it.config.mounts).map_err(|it| it.to_string())
    }

    #[test]
    fn options_are_a_list_or_as_in_fstab() {
        let listed = read("path = '/apps'\nsource = 'nas:/apps'\noptions = ['ro', 'vers=3']").unwrap();
        assert_eq!(read("path = ' /apps/'\nsource = 'nas:/apps '\noptions = 'ro, vers=3'").unwrap(), listed);
        assert_eq!((listed[0].is_nfs(), listed[0].server()), (true, Some("nas")));
    }

    #[test]
    fn a_mount_that_cannot_work_is_refused_and_no_password_is_quoted() {
        for (keys, cause) in [
            ("path = '/'\nsource = 'a:/b'", "below /"),
            ("path = 'apps'\nsource = 'a:/b'", "full path"),
            ("path = '/a'\nsource = '/b'", "host:/path"),
            ("path = '/a'\nsource = '-o'\ntype = 'xfs'", "`source`"),
            ("path = '/a'\nsource = '//a/b'\ntype = 'cifs'\noptions = 'PASSWORD=hush'", "command line"),
            ("path = '/a'\nsource = 'a:/b'\n[[mounts]]\npath = '/a/'\nsource = 'a:/c'", "twice"),
        ] {
            let problem = read(keys).unwrap_err();
            assert!(problem.contains(cause) && !problem.contains("hush"), "{problem}");
        }
    }
}
