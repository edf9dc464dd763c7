//! The controller's logs on the state disk: the journal is copied there, and all are kept from filling it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use oneburst_appliance::LOG_DIR;
use oneburst_appliance::files::{self, PRIVATE};
use oneburst_appliance::guest::system::{self, SHORT};

use crate::{Error, Result};

/// The journal's own files are filed under each VM's machine id, where no later VM would clear them away.
const SYSTEM_LOG: &str = "system.log";
/// On the VM's own disk, as its journal is.
const JOURNAL_CURSOR: &str = "/var/lib/oneburst-journal-cursor";
/// Slurm's record of jobs is data, and is never cut.
const JOB_RECORD: &str = "jobs.log";

/// Adds what the journal has got since the last call, which holds the agent's own log, to the kept logs.
pub async fn copy_journal() -> Result<()> {
    if !system::has_systemd() {
        return Ok(());
    }
    let mut journalctl = oneburst_model::program::command("journalctl");
    journalctl.args(["--quiet", "--no-pager", "--output=short-iso", "--cursor-file", JOURNAL_CURSOR]);
    journalctl.stdout(files::append(Path::new(LOG_DIR).join(SYSTEM_LOG), PRIVATE)?);
    system::run("copy the journal to the state disk", &mut journalctl, SHORT).await.map(drop)
}

struct Log {
    path: PathBuf,
    bytes: u64,
    modified: SystemTime,
}

/// Brings the logs within `most_bytes`. logrotate runs once a day, and a daemon in trouble can write far more in that time.
pub fn trim(folder: &Path, most_bytes: u64) -> Result<()> {
    let log = |entry: std::fs::DirEntry| {
        let about = entry.metadata().ok().filter(|about| about.is_file())?;
        let is_job_record = entry.file_name().to_string_lossy().starts_with(JOB_RECORD);
        (!is_job_record).then_some(Log { path: entry.path(), bytes: about.len(), modified: about.modified().ok()? })
    };
    let entries = std::fs::read_dir(folder).map_err(Error::on("read", folder))?;
    let (mut open, mut rotated): (Vec<_>, Vec<_>) =
        entries.flatten().filter_map(log).partition(|log| log.path.extension().is_some_and(|it| it == "log"));
    let mut total: u64 = open.iter().chain(&rotated).map(|log| log.bytes).sum();

    // One log that runs wild does not cost the others their history.
    open.retain(|log| log.bytes > most_bytes / 4);
    rotated.sort_by_key(|log| log.modified);
    for log in open {
        if total > most_bytes {
            let kept_bytes = most_bytes / 64;
            keep_only_the_end(&log, kept_bytes).map_err(Error::on("shorten", &log.path))?;
            tracing::warn!("cut {} short, to leave room on the state disk", log.path.display());
            total -= log.bytes - kept_bytes;
        }
    }
    for log in rotated {
        if total > most_bytes {
            system::remove(&log.path)?;
            total -= log.bytes;
        }
    }
    Ok(())
}

/// In place, since its daemon has it open.
fn keep_only_the_end(log: &Log, bytes: u64) -> std::io::Result<()> {
    let file = File::options().read(true).write(true).open(&log.path)?;
    let mut end = vec![0; bytes as usize];
    file.read_exact_at(&mut end, log.bytes - bytes)?;
    file.write_all_at(&end, 0)?;
    file.set_len(bytes)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_runaway_log_is_cut_then_the_oldest_go_and_the_record_of_jobs_stays_whole() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        let sizes =
            [("a.log.2.gz", 4000), ("a.log.1.gz", 4000), ("jobs.log-1.gz", 9000), ("jobs.log", 9000), ("b.log", 50)];
        for (age_rank, (name, bytes)) in (1..).zip(sizes) {
            let file = File::create(path(name)).unwrap();
            file.set_len(bytes).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(age_rank)).unwrap();
        }
        std::fs::write(path("a.log"), "x".repeat(20_000) + "the end").unwrap();
        trim(folder.path(), 6400).unwrap();
        let left = sizes.map(|(name, _)| path(name).metadata().map(|about| about.len()).ok());
        assert_eq!(left, [None, Some(4000), Some(9000), Some(9000), Some(50)]);
        assert_eq!(system::read(path("a.log")), "x".repeat(93) + "the end");
    }
}
