//! Has slurmctld save the start of each job.
//!
//! It saves within five seconds of a submission, an end or an update. A job that backfill has started can wait five
//! minutes for a save, and a crash or a takeover meanwhile would kill its run and start it again.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use oneburst_slurm::{Job, JobId, JobState, SlurmWriter};

/// slurmctld saves no more often.
const INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct SavePrompt {
    /// The runs that were under way at the last prompt, by job and restart.
    saved: HashSet<(JobId, u32)>,
    prompted_at: Option<Instant>,
}

impl SavePrompt {
    pub async fn follow(&mut self, slurm: &SlurmWriter, jobs: &[Job]) {
        if self.prompted_at.is_some_and(|at| at.elapsed() < INTERVAL) {
            return;
        }
        let running = || jobs.iter().filter(|job| job.state == JobState::Running);
        let new = running().filter(|job| !self.saved.contains(&(job.id, job.restarts)));
        // One task of an array has the array's id, under which all of them would be updated.
        let Some(job) = new.min_by_key(|job| job.array.is_some_and(|tasks| tasks.array == job.id)) else { return };
        self.prompted_at = Some(Instant::now());
        // It fails if the job has just ended, and the next turn takes another.
        if slurm.prompt_a_save(job.id).await.is_ok() {
            self.saved = running().map(|job| (job.id, job.restarts)).collect();
        }
    }
}
