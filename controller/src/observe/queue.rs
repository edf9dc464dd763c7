//! Reads Slurm.

use std::path::Path;
use std::time::{Duration, SystemTime};

use oneburst_slurm::{JobState, Partition, QueueReader, Result, Slurm};

use crate::slurm_conf::STATE_DIR;
use crate::snapshot::Queue;
use crate::time::Time;

const PARTITIONS_KEEP: Duration = Duration::from_secs(10);

pub struct QueueObserver {
    slurm: Slurm,
    reader: QueueReader,
    partitions: (Time, Vec<Partition>),
    stamp: Option<SystemTime>,
}

impl QueueObserver {
    pub fn new(slurm: Slurm) -> Self {
        Self { slurm, reader: QueueReader::default(), partitions: Default::default(), stamp: None }
    }

    pub async fn read(&mut self) -> Result<Queue> {
        self.stamp = stamp();
        let read_at = Time::now();
        // In this order: a job that started before its node was drained is then sure to be seen.
        let nodes = self.slurm.nodes().await?;
        let jobs = self.reader.read(&self.slurm).await?;
        let reservations = self.slurm.reservations().await?;

        let pending = || jobs.iter().filter(|job| job.state == JobState::Pending).map(|job| &job.request);
        let (known_at, known) = &self.partitions;
        let is_new = |name: &String| known.iter().all(|partition| partition.name != *name);
        if pending().any(|request| read_at.since(*known_at) > PARTITIONS_KEEP || request.partitions.iter().any(is_new))
        {
            self.partitions = (read_at, self.slurm.partitions().await?);
        }
        let wants_licences = pending().any(|request| !request.licences.is_empty());
        let licences = if wants_licences { self.slurm.licences().await? } else { Vec::new() };
        Ok(Queue { read_at, nodes, jobs, reservations, partitions: self.partitions.1.clone(), licences })
    }

    /// A hint, for the cost of a few system calls, that there is something new to read.
    pub fn may_have_changed(&self) -> bool {
        stamp() != self.stamp
    }
}

/// slurmctld stores a job's script in one of ten folders as it accepts it, and soon saves any other change beside them.
fn stamp() -> Option<SystemTime> {
    let folders = (0..10).map(|digit| Path::new(STATE_DIR).join(format!("hash.{digit}"))).chain([STATE_DIR.into()]);
    folders.filter_map(|folder| folder.metadata().ok()?.modified().ok()).max()
}
