//! Finds the jobs that have processes on this VM, from `/proc` alone.
//!
//! The controller compares them with what Slurm believes, and so notices a job that slurmctld has forgotten, or one
//! whose launch never arrived.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use oneburst_appliance::clock::next_tick;
use oneburst_slurm::JobId;

use crate::shared::Shared;

const SCAN_INTERVAL: Duration = Duration::from_secs(2);
/// Lower ids are those of root and of the system's daemons, as is [`NOBODY`].
const FIRST_PERSON: u32 = 1000;
const NOBODY: u32 = 65534;
/// The programs that show that root is at work, too.
const SESSION_PROGRAMS: [&str; 3] = ["sshd-session", "srun", "salloc"];

#[derive(Clone, Default, PartialEq)]
pub struct LocalJobs {
    pub with_steps: BTreeSet<JobId>,
    /// Those of them whose batch script does not run here.
    pub without_script: BTreeSet<JobId>,
    /// Whether a prolog or an epilog runs. Those are slurmd's only children, since steps detach from it.
    pub runs_script: bool,
    /// Whether a person has any process here.
    pub is_vm_in_use: bool,
}

impl LocalJobs {
    /// Only root's processes count as Slurm's, since a user can give a process any name.
    pub fn scan() -> Self {
        let mut with_steps = BTreeSet::new();
        let mut with_script = BTreeSet::new();
        let mut slurmd_pids = BTreeSet::new();
        let mut parent_pids = BTreeSet::new();
        let mut is_vm_in_use = false;
        for process in procfs::process::all_processes().into_iter().flatten().flatten() {
            let Ok(uid) = process.uid() else { continue };
            if uid != 0 {
                is_vm_in_use |= uid >= FIRST_PERSON && uid != NOBODY;
                continue;
            }
            let Ok(stat) = process.stat() else { continue };
            is_vm_in_use |= SESSION_PROGRAMS.contains(&stat.comm.as_str());
            parent_pids.insert(stat.ppid);
            if stat.comm == "slurmd" {
                slurmd_pids.insert(stat.pid);
            } else if stat.comm == "slurmstepd" {
                let title = process.cmdline().unwrap_or_default();
                if let Some((job, is_script)) = title.first().and_then(|title| step_in_title(title)) {
                    with_steps.insert(job);
                    with_script.extend(is_script.then_some(job));
                }
            }
        }
        // A step whose setup has failed can hang for ever with no socket. slurmd does not know it, so it harms no job.
        if !with_steps.is_empty()
            && let Ok(sockets) = std::fs::read("/proc/net/unix")
        {
            with_steps = &with_steps & &jobs_with_sockets(&String::from_utf8_lossy(&sockets));
        }
        let without_script = &with_steps - &with_script;
        Self { with_steps, without_script, runs_script: !slurmd_pids.is_disjoint(&parent_pids), is_vm_in_use }
    }
}

/// Reads a title such as `slurmstepd: [12.batch]`: the job, and whether the step is its batch script.
fn step_in_title(title: &str) -> Option<(JobId, bool)> {
    let (job, step) = title.strip_prefix("slurmstepd: [")?.split_once('.')?;
    Some((JobId(job.parse().ok()?), step.starts_with("batch")))
}

/// The jobs in a table of Unix sockets. slurmd finds each step by one that is named `<node>_<job>.<step>`.
///
/// `procfs` is not used here, since it fails on a path that is not UTF-8, and any user can make one.
fn jobs_with_sockets(table: &str) -> BTreeSet<JobId> {
    let job = |line: &str| {
        let (_, job_and_step) = line.rsplit_once('_')?;
        let (job, step) = job_and_step.split_once('.')?;
        step.starts_with(|first: char| first.is_ascii_digit()).then_some(JobId(job.parse().ok()?))
    };
    table.lines().filter_map(job).collect()
}

pub async fn keep_reported(shared: &Shared) -> Infallible {
    loop {
        tokio::time::sleep_until(next_tick(SCAN_INTERVAL)).await;
        shared.update_status(|status| status.jobs = LocalJobs::scan());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_sockets_of_steps_name_jobs() {
        let table = "Num       RefCount Protocol Flags    Type St Inode Path\n\
                     0000: 00000002 00000000 00010000 0001 01 71 /var/spool/slurmd/gpu_a-1_221.4294967292\n\
                     0000: 00000002 00000000 00010000 0001 01 72 /our spool/w.x_7.0.1\n\
                     0000: 00000002 00000000 00010000 0001 01 73 /run/munge/munge.socket.2\n\
                     0000: 00000002 00000000 00010000 0001 01 74 /tmp/rank_9.sock\n\
                     0000: 00000003 00000000 00000000 0001 03 75\n";
        assert_eq!(jobs_with_sockets(table), [JobId(7), JobId(221)].into());
    }

    #[test]
    fn a_steps_title_names_its_job_and_the_idle_slurmstepd_has_none() {
        assert_eq!(step_in_title("slurmstepd: [12.batch]"), Some((JobId(12), true)));
        assert_eq!(step_in_title("slurmstepd: [7.0 stepmgr]"), Some((JobId(7), false)));
        assert_eq!(step_in_title("/usr/sbin/slurmstepd"), None);
    }
}
