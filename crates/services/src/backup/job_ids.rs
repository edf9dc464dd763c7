//! The id with which a restored controller goes on. A job with an earlier job's id would overwrite its `slurm-ID.out`.

use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::time::Duration;

use oneburst_appliance::LOG_DIR;
use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::guest::storage::HOME;
use oneburst_slurm::Slurm;

/// How much of the end of `jobs.log` is read: some 20,000 jobs.
const LOG_TAIL_BYTES: u64 = 8 << 20;
const HOME_SEARCH_LIMIT: Duration = Duration::from_secs(60);
/// Any user can name a file, and so must not be able to use up Slurm's 67 million ids.
const LONGEST_LEAP: u32 = 1_000_000;

/// The next id of this controller. If slurmctld is down, its log of jobs comes close.
pub async fn next_here() -> u32 {
    if Daemon::slurmctld().is_running()
        && let Some(next) = Slurm::local().settings().await.ok().and_then(|it| it.number("NEXT_JOB_ID"))
    {
        return next;
    }
    next_by_the_log()
}

pub fn next_by_the_log() -> u32 {
    let tail = || {
        let mut log = std::fs::File::open(Path::new(LOG_DIR).join("jobs.log"))?;
        log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(LOG_TAIL_BYTES)))?;
        let mut bytes = Vec::new();
        log.read_to_end(&mut bytes).map(|_| bytes)
    };
    let tail = tail().unwrap_or_default();
    let id = |line: &str| line.strip_prefix("JobId=")?.split(' ').next()?.parse::<u32>().ok();
    String::from_utf8_lossy(&tail).lines().filter_map(id).max().map_or(1, |id| id.saturating_add(1))
}

/// Moves `next` past the jobs that ran after the backup was taken, as far as their output in `/home` shows them.
pub async fn past_outputs_in_home(next: u32) -> u32 {
    // What has been found by the limit, or in the folders that root can read, still counts.
    let Ok(found) = tempfile::NamedTempFile::new() else { return next };
    let Ok(output) = found.reopen() else { return next };
    let mut find = oneburst_model::program::command("find");
    find.args(["-H", HOME, "-maxdepth", "5", "-name", "slurm-*.out", "-printf", r"%f\n"]).stdout(output);
    oneburst_model::program::run(&mut find, HOME_SEARCH_LIMIT).await.ok();
    past_outputs(next, &oneburst_appliance::guest::system::read(found.path()))
}

fn past_outputs(next: u32, file_names: &str) -> u32 {
    let id = |name: &str| name.strip_prefix("slurm-")?.split(['_', '.']).next()?.parse::<u32>().ok();
    let later = file_names.lines().filter_map(id).filter(|id| (next..next.saturating_add(LONGEST_LEAP)).contains(id));
    later.max().map_or(next, |id| id + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_outputs_of_jobs_and_of_arrays_count_and_a_far_off_name_does_not() {
        assert_eq!(
            past_outputs(10, "slurm-3.out\nslurm-12.out\nslurm-20_7.out\nslurm-x.out\nslurm-60000000.out\n"),
            21
        );
        assert_eq!(past_outputs(10, "slurm-9.out\n"), 10);
    }
}
