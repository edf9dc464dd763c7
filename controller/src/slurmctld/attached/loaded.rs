//! Knows whether the site's files are still as slurmctld read them.
//!
//! For slurm.conf and its includes, scontrol compares its own hash with slurmctld's. That covers oneburst's file too, so
//! the site's part is remembered for the time in which only oneburst's has changed. The other files have no hash, and go
//! by when they were last changed.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use oneburst_slurm::LiveConfig;
use serde::{Deserialize, Serialize};

use super::site_conf::SiteConf;

/// Beside slurm.conf, slurmctld or slurmd reads these at a reconfigure.
pub const COMPANIONS: [&str; 19] = [
    "acct_gather.conf",
    "burst_buffer.conf",
    "burst_buffer.lua",
    "cgroup.conf",
    "cli_filter.lua",
    "gres.conf",
    "helpers.conf",
    "job_container.conf",
    "job_submit.lua",
    "mpi.conf",
    "namespace.yaml",
    "oci.conf",
    "plugstack.conf",
    "resources.yaml",
    "scrun.lua",
    "slurm.jwks",
    "slurm.key",
    "topology.conf",
    "topology.yaml",
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Loaded {
    /// When slurmctld started or was reconfigured, in seconds since 1970.
    pub at: u64,
    /// The digest of each file, as far as it is known what slurmctld read.
    files: BTreeMap<PathBuf, String>,
}

fn digest_of(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}

fn digest_of_file(path: &Path) -> Option<String> {
    Some(digest_of(&super::site_conf::read_plain(path, 1 << 24).ok()?))
}

/// When a file's content or its place last changed, in seconds since 1970. A copy can keep its older time of writing.
pub fn changed_at(path: &Path) -> Option<u64> {
    path.metadata().ok()?.ctime().try_into().ok()
}

pub fn hash_matches(live: &LiveConfig) -> bool {
    live.get("HASH_VAL") == Some("Match")
}

/// The site's files as they are now, each with its digest.
pub struct OnDisk {
    main: BTreeMap<PathBuf, String>,
    companions: BTreeMap<PathBuf, String>,
}

impl OnDisk {
    pub fn of(site: &SiteConf) -> Self {
        let main = site.files.iter().map(|(path, text)| (path.clone(), digest_of(text.as_bytes()))).collect();
        let mut paths: Vec<_> = COMPANIONS.map(|name| site.path.with_file_name(name)).into();
        let with_includes = paths.iter().filter_map(|path| SiteConf::read(path).ok()).flat_map(|conf| conf.files);
        paths.extend(with_includes.map(|(path, _)| path).collect::<Vec<_>>());
        let read = |path: PathBuf| Some((path.clone(), digest_of_file(&path)?));
        Self { main, companions: paths.into_iter().filter_map(read).collect() }
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.main.keys().chain(self.companions.keys())
    }
}

impl Loaded {
    /// `live` must have been read while the files were as `on_disk` has them. Says whether slurmctld has loaded anew.
    pub fn observe(&mut self, live: &LiveConfig, on_disk: &OnDisk) -> bool {
        let at = live.number("BOOT_TIME").unwrap_or_default();
        let is_new = std::mem::replace(&mut self.at, at) != at;
        if is_new {
            self.files.clear();
        }
        if hash_matches(live) {
            self.files.retain(|path, _| on_disk.companions.contains_key(path) || !path.exists());
            self.files.extend(on_disk.main.clone());
        }
        let older = on_disk.companions.iter().filter(|(path, _)| changed_at(path).is_some_and(|changed| changed <= at));
        self.files.extend(older.map(|(path, digest)| (path.clone(), digest.clone())));
        is_new
    }

    /// Whether that file may have been made, changed or removed since slurmctld read it.
    pub fn is_edited(&self, path: &Path) -> bool {
        self.files.get(path) != digest_of_file(path).as_ref()
    }

    /// A file that is not known to be as slurmctld read it.
    pub fn first_edit<'a>(&'a self, on_disk: &'a OnDisk) -> Option<&'a Path> {
        let mut present = on_disk.main.iter().chain(&on_disk.companions);
        let edited = present.find(|(path, digest)| self.files.get(*path) != Some(digest)).map(|(path, _)| path);
        edited.or_else(|| self.files.keys().find(|path| !path.exists())).map(PathBuf::as_path)
    }
}

#[cfg(test)]
mod tests {
    use super::super::site_conf::tests::read;
    use super::*;

    #[test]
    fn an_edit_counts_until_slurmctld_has_read_it_and_a_change_of_oneburst_s_file_never_does() {
        let (dir, site) = read(&[("slurm.conf", "KillWait=1"), ("cgroup.conf", "")]);
        let path = site.unwrap().path;
        let now = changed_at(dir.path()).unwrap() + 9;
        let mut loaded = Loaded::default();
        let mut edit = |at: u64, hash: &str| {
            let on_disk = OnDisk::of(&SiteConf::read(&path).unwrap());
            loaded.observe(&LiveConfig::of_config(&format!("BOOT_TIME = {at}\nHASH_VAL = {hash}")), &on_disk);
            loaded.first_edit(&on_disk).map(|path| path.file_name().unwrap().to_str().unwrap().to_owned())
        };
        assert_eq!(edit(1, "Match").as_deref(), Some("cgroup.conf"));
        assert_eq!((edit(now, "Match"), edit(now, "Different")), (None, None));
        std::fs::write(&path, "KillWait=2").unwrap();
        assert_eq!(edit(now, "Different").as_deref(), Some("slurm.conf"));
        assert_eq!(edit(now + 1, "Match"), None);
        std::fs::remove_file(dir.path().join("cgroup.conf")).unwrap();
        assert_eq!(edit(now + 1, "Match").as_deref(), Some("cgroup.conf"));
    }
}
