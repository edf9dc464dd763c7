//! Takes a backup each day, and keeps the last few.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use oneburst_appliance::clock;
use oneburst_appliance::files::{self, PRIVATE_DIR};
use oneburst_appliance::guest::STATE_DIR;
use oneburst_appliance::guest::room::Room;
use oneburst_appliance::guest::system::{self, LONG};
use oneburst_slurm::Slurm;

use crate::{Error, Result};

pub const FOLDER: &str = "/var/backups/oneburst";
const PREFIX: &str = "daily-";
const INTERVAL: Duration = Duration::from_secs(24 * 3600);
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
/// slurmctld knows the next job id, so a backup waits this long for one that is starting.
const SLURM_TIMEOUT: Duration = Duration::from_secs(600);
const MOST_KEPT: usize = 7;
/// Fewer are kept if they would take more than the disk's size divided by this.
const DISK_SHARE: u64 = 5;
/// A backup is not begun unless it would leave this much for Slurm and the databases.
const SPARE_BYTES: u64 = 256 << 20;

struct Kept {
    path: PathBuf,
    bytes: u64,
    taken_at: SystemTime,
}

pub struct Schedule {
    began: Instant,
    /// When the last try failed, why, and whether the one before had failed too.
    failure: Option<(Instant, String, bool)>,
}

impl Schedule {
    pub fn new() -> Self {
        Self { began: Instant::now(), failure: None }
    }

    /// Takes a backup if one is due. A single failure is no error yet: the database may still be starting.
    pub async fn take_if_due(&mut self) -> Result<()> {
        let kept = kept_in(Path::new(FOLDER));
        // A backup from the future is from before the clock was set.
        if kept.iter().any(|backup| backup.taken_at.elapsed().is_ok_and(|age| age < INTERVAL)) {
            self.failure = None;
        } else if self.failure.as_ref().is_none_or(|(at, ..)| at.elapsed() > RETRY_INTERVAL)
            && (self.began.elapsed() > SLURM_TIMEOUT || slurm_answers().await)
        {
            let failure = take(kept.first().map_or(0, |latest| latest.bytes)).await.err();
            failure.iter().for_each(|error| tracing::warn!("{error}"));
            self.failure = failure.map(|error| (Instant::now(), error.to_string(), self.failure.is_some()));
        }
        match &self.failure {
            Some((_, cause, true)) => Err(Error::Refused(cause.clone())),
            _ => Ok(()),
        }
    }
}

async fn slurm_answers() -> bool {
    oneburst_appliance::daemon::Daemon::slurmctld().is_running() && Slurm::local().ping().await.is_ok()
}

/// Whether a backup to this file is one of the daily ones.
pub fn is_daily(file: &Path) -> bool {
    file.parent() == Some(Path::new(FOLDER))
        && file.file_name().is_some_and(|it| it.to_string_lossy().starts_with(PREFIX))
}

async fn take(expected_bytes: u64) -> Result<()> {
    let doing = "take the daily backup";
    files::make_dir(FOLDER, PRIVATE_DIR)?;
    // Its parts are gathered in the state folder, and then packed.
    if Room::at(STATE_DIR).await.is_some_and(|room| room.free_bytes < 2 * expected_bytes + SPARE_BYTES) {
        return Err(Error::failed(doing)(format!("the disk that holds {STATE_DIR} has too little room")));
    }
    let file = Path::new(FOLDER).join(format!("{PREFIX}{:.10}.backup", clock::wall().to_string()));
    // Another process, so that packing a large database holds up none of the services on this thread.
    let mut backup = oneburst_model::program::command("/proc/self/exe");
    system::run(doing, backup.arg0("oneburst").arg("backup").arg(&file), LONG).await?;
    tracing::info!("took the daily backup {}", file.display());
    let most_bytes = Room::at(FOLDER).await.map_or(u64::MAX, |room| room.bytes / DISK_SHARE);
    prune(Path::new(FOLDER), &file, most_bytes)
}

/// The latest comes first.
fn kept_in(folder: &Path) -> Vec<Kept> {
    let backup = |entry: std::fs::DirEntry| {
        let about = entry.metadata().ok().filter(|_| entry.file_name().to_string_lossy().starts_with(PREFIX))?;
        Some(Kept { path: entry.path(), bytes: about.len(), taken_at: about.modified().ok()? })
    };
    let mut kept: Vec<_> = std::fs::read_dir(folder).into_iter().flatten().flatten().filter_map(backup).collect();
    kept.sort_by_key(|backup| std::cmp::Reverse(backup.taken_at));
    kept
}

/// The `new` one stays whatever its size.
fn prune(folder: &Path, new: &Path, most_bytes: u64) -> Result<()> {
    let mut total = 0;
    for (rank, backup) in kept_in(folder).into_iter().enumerate() {
        total += backup.bytes;
        if backup.path != new && (rank >= MOST_KEPT || total > most_bytes) {
            system::remove(backup.path)?;
        }
    }
    // A hidden one is what a backup that was killed had written so far.
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut unfinished = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&format!(".{PREFIX}")));
    unfinished.try_for_each(|entry| system::remove(entry.path()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_seven_are_kept_or_as_many_as_fit_and_no_other_file_is_touched() {
        let folder = tempfile::tempdir().unwrap();
        let path = |day: u64| folder.path().join(format!("{PREFIX}{day}"));
        for day in 0..10 {
            let file = std::fs::File::create(path(day)).unwrap();
            file.set_len(100).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + INTERVAL * day as u32).unwrap();
        }
        std::fs::write(folder.path().join("by-hand"), "").unwrap();
        for (most_bytes, first_kept) in [(u64::MAX, 3), (350, 7), (1, 9)] {
            prune(folder.path(), &path(9), most_bytes).unwrap();
            assert_eq!(Vec::from_iter((0..10).filter(|day| path(*day).exists())), Vec::from_iter(first_kept..10));
        }
        assert!(folder.path().join("by-hand").exists());
    }
}
