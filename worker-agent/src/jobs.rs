//! Finds the jobs that have processes on this VM, from `/proc` alone.
//!
//! The controller compares them with what Slurm believes, and so notices a job that slurmctld has forgotten, or one
//! whose launch never arrived.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use oneburst_slurm::JobId;

use crate::shared::Shared;

const SCAN_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Default, PartialEq)]
pub struct LocalJobs {
    pub with_steps: BTreeSet<JobId>,
    /// Whether a prolog or an epilog runs. Those are slurmd's only children, since steps detach from it.
    pub runs_script: bool,
}

impl LocalJobs {
    /// Only root's processes count, since a user can give a process any name.
    pub fn scan() -> Self {
        let mut with_steps = BTreeSet::new();
        let mut slurmd_pids = BTreeSet::new();
        let mut parent_pids = BTreeSet::new();
        let processes = procfs::process::all_processes().into_iter().flatten().flatten();
        for process in processes.filter(|process| process.uid().is_ok_and(|uid| uid == 0)) {
            let Ok(stat) = process.stat() else { continue };
            parent_pids.insert(stat.ppid);
            if stat.comm == "slurmd" {
                slurmd_pids.insert(stat.pid);
            } else if stat.comm == "slurmstepd" {
                with_steps.extend(process.cmdline().ok().and_then(|title| job_in_title(title.first()?)));
            }
        }
        Self { with_steps, runs_script: !slurmd_pids.is_disjoint(&parent_pids) }
    }
}

/// Reads a title such as `slurmstepd: [12.batch]`.
fn job_in_title(title: &str) -> Option<JobId> {
    let (job, _step) = title.strip_prefix("slurmstepd: [")?.split_once('.')?;
    job.parse().ok().map(JobId)
}

pub async fn keep_reported(shared: &Shared) -> Infallible {
    loop {
        tokio::time::sleep(SCAN_INTERVAL).await;
        shared.update_status(|status| status.jobs = LocalJobs::scan());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steps_title_names_its_job_and_the_idle_slurmstepd_has_none() {
        assert_eq!(job_in_title("slurmstepd: [12.batch]"), Some(JobId(12)));
        assert_eq!(job_in_title("slurmstepd: [7.0 stepmgr]"), Some(JobId(7)));
        assert_eq!(job_in_title("/usr/sbin/slurmstepd"), None);
    }
}
