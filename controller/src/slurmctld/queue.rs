//! Reads Slurm for the planner.

use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use oneburst_appliance::clock;
use oneburst_model::Moment;
use oneburst_planner::Queue;
use oneburst_slurm::{JobState, Partition, QueueReader, Result, Slurm};

const PARTITIONS_KEEP: Duration = Duration::from_secs(10);

pub struct QueueObserver {
    slurm: Slurm,
    reader: QueueReader,
    partitions: Vec<Partition>,
    partitions_read_at: Moment,
    state_dir: PathBuf,
    stamp: Option<Duration>,
}

impl QueueObserver {
    /// `state_dir` is slurmctld's `StateSaveLocation`.
    pub fn new(slurm: Slurm, state_dir: impl Into<PathBuf>) -> Self {
        Self {
            slurm,
            reader: QueueReader::default(),
            partitions: Vec::new(),
            partitions_read_at: Moment::default(),
            state_dir: state_dir.into(),
            stamp: None,
        }
    }

    pub async fn read(&mut self) -> Result<Queue> {
        self.stamp = self.state_stamp();
        let read_at = clock::steady();
        // In this order: a job that started before its node was drained is then sure to be seen.
        let nodes = self.slurm.nodes().await?;
        let jobs = self.reader.read(&self.slurm).await?;
        let reservations = self.slurm.reservations().await?;

        let pending = || jobs.iter().filter(|job| job.state == JobState::Pending).map(|job| &job.request);
        let is_new = |name: &String| self.partitions.iter().all(|partition| partition.name != *name);
        let are_old = read_at.since(self.partitions_read_at) > PARTITIONS_KEEP;
        if pending().any(|request| are_old || request.partitions.iter().any(is_new)) {
            self.partitions = self.slurm.partitions().await?;
            self.partitions_read_at = read_at;
        }
        let wants_licences = pending().any(|request| !request.licences.is_empty());
        let licences = if wants_licences { self.slurm.licences().await? } else { Vec::new() };
        Ok(Queue { read_at, nodes, jobs, reservations, partitions: self.partitions.clone(), licences })
    }

    /// A hint, for the cost of a few system calls, that there is something new to read.
    pub fn may_have_changed(&self) -> bool {
        self.state_stamp() != self.stamp
    }

    /// slurmctld stores a job's script in one of ten folders as it accepts it, and soon saves any other change beside
    /// them.
    fn state_stamp(&self) -> Option<Duration> {
        let folders = (0..10).map(|digit| self.state_dir.join(format!("hash.{digit}"))).chain([self.state_dir.clone()]);
        // Their sum changes with any of them, also after the clock has been set back.
        let age = |folder: PathBuf| folder.metadata().ok()?.modified().ok()?.duration_since(UNIX_EPOCH).ok();
        folders.filter_map(age).reduce(Duration::saturating_add)
    }
}
