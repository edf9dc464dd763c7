//! What jobs rely on, which a new configuration must not take away.

use std::collections::BTreeSet;

use crate::{Result, Slurm};

/// What jobs rely on at the moment.
#[derive(Debug, Default)]
pub struct InUse {
    /// The partitions that have jobs, waiting ones included.
    pub partitions: BTreeSet<String>,
    pub started_jobs: usize,
}

impl Slurm {
    pub async fn in_use(&self) -> Result<InUse> {
        let mut in_use = InUse::default();
        let listed = self.run("squeue", ["--all", "--noheader", "--format=%t %P"]).await?;
        for (state, partitions) in listed.lines().filter_map(|line| line.split_once(' ')) {
            in_use.started_jobs += usize::from(state != "PD");
            in_use.partitions.extend(partitions.trim().split(',').map(str::to_owned));
        }
        Ok(in_use)
    }
}
