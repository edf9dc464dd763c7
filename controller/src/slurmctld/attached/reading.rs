//! One look at the site: its files, and what its slurmctld runs with.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::ensure;
use oneburst_cluster::Attach;
use oneburst_slurm::{LiveConfig, Slurm};

use super::loaded::OnDisk;
use super::site_conf::SiteConf;

/// Tells, for the cost of a system call each, whether any of some files has changed.
#[derive(Clone, Default, PartialEq)]
pub struct Stamp(Vec<(PathBuf, Option<[i64; 3]>)>);

impl Stamp {
    pub fn of(paths: impl Iterator<Item = PathBuf>) -> Self {
        let stamp =
            |path: &PathBuf| path.metadata().ok().map(|file| [file.ctime(), file.ctime_nsec(), file.size() as i64]);
        Self(paths.map(|path| (path.clone(), stamp(&path))).collect())
    }

    pub fn is_current(&self) -> bool {
        *self == Self::of(self.0.iter().map(|(path, _)| path.clone()))
    }
}

pub struct SiteFiles {
    pub conf: SiteConf,
    pub on_disk: OnDisk,
    stamp: Stamp,
}

impl SiteFiles {
    /// Gives `earlier` back if nothing has changed.
    pub fn read(attach: &Attach, earlier: Option<&Rc<Self>>) -> anyhow::Result<Rc<Self>> {
        if let Some(earlier) = earlier.filter(|earlier| earlier.conf.path == attach.slurm_conf && earlier.are_current())
        {
            return Ok(Rc::clone(earlier));
        }
        let conf = SiteConf::read(&attach.slurm_conf)?;
        let on_disk = OnDisk::of(&conf);
        let stamp = Stamp::of(
            on_disk.paths().cloned().chain(super::loaded::COMPANIONS.map(|name| conf.path.with_file_name(name))),
        );
        // The stamp must not be newer than what was read.
        ensure!(conf == SiteConf::read(&attach.slurm_conf)?, "{} is being written", conf.path.display());
        Ok(Rc::new(Self { conf, on_disk, stamp }))
    }

    pub fn are_current(&self) -> bool {
        self.stamp.is_current()
    }
}

#[derive(Clone)]
pub struct Reading {
    pub files: Rc<SiteFiles>,
    pub live: LiveConfig,
    pub partitions: Vec<LiveConfig>,
}

impl Reading {
    pub async fn take(slurm: &Slurm, files: Rc<SiteFiles>) -> anyhow::Result<Self> {
        let live = slurm.settings().await?;
        let partitions = slurm.partition_settings().await?;
        ensure!(files.are_current(), "{} is being written", files.conf.path.display());
        Ok(Self { files, live, partitions })
    }

    pub fn conf(&self) -> &SiteConf {
        &self.files.conf
    }
}
