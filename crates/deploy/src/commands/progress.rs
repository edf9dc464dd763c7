//! Paces a wait, and prints its progress when that changes.

use std::time::Duration;

use oneburst_cluster::Size;
use oneburst_model::roughly;
use oneburst_opennebula::direct::data_disks::{longest_copy_time, usual_copy_time};
use oneburst_opennebula::{Phase, VmDisks};
use tokio::time::{Instant, sleep};

use crate::Console;
use crate::error::Timeout;

/// The time in which oned copies the data disks does not count against the limit, since it grows with their size.
pub struct Progress {
    started: Instant,
    limit: Duration,
    last: Vec<String>,
    /// The time that finished copies have taken.
    copy_time: Duration,
    copy: Option<CopyUnderWay>,
}

#[derive(Clone, Copy)]
struct CopyUnderWay {
    first_seen: Instant,
    mib: u64,
}

impl Progress {
    pub fn new(limit: Duration) -> Self {
        Self { started: Instant::now(), limit, last: Vec::new(), copy_time: Duration::ZERO, copy: None }
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// Gives what is waited for its whole limit again, since it has come on.
    pub fn start_afresh(&mut self) {
        self.copy_time = self.elapsed();
    }

    /// Takes note of whether oned is copying that VM's disks.
    pub fn note_copying(&mut self, vm: &VmDisks) {
        if vm.phase == Phase::Copying && vm.are_on_the_host() {
            self.copy.get_or_insert(CopyUnderWay { first_seen: Instant::now(), mib: vm.mib_on_the_host() });
        } else if let Some(copy) = self.copy.take() {
            self.copy_time += copy.first_seen.elapsed();
        }
    }

    /// Prints those of the `lines` that are new, and then pauses. They say what is waited for.
    pub async fn wait(&mut self, mut lines: Vec<String>, console: &mut Console<'_>) -> Result<(), Timeout> {
        lines.extend(self.copy.map(|CopyUnderWay { mib, .. }| {
            let (size, time) = (Size::from_mib(mib), roughly(usual_copy_time(mib)));
            format!("oned is copying the cluster's disks; {size} take about {time} if they are full")
        }));
        lines.iter().filter(|line| !self.last.contains(line)).for_each(|line| self.say(line, console));
        self.last = lines;
        self.pause().await.map_err(|limit| Timeout { limit, awaited: self.last.clone() })
    }

    /// Prints a line, after the time since the wait began.
    pub fn say(&self, line: &str, console: &mut Console<'_>) {
        let seconds = self.elapsed().as_secs();
        console.say(format!("{:>3}:{:02}  {line}", seconds / 60, seconds % 60));
    }

    /// Waits for the next look, longer as time goes on. Once the limit has passed it gives that limit in words.
    pub async fn pause(&self) -> Result<(), String> {
        let (limit, used) = match self.copy {
            Some(copy) => (longest_copy_time(copy.mib).max(self.limit), copy.first_seen.elapsed()),
            None => (self.limit, self.elapsed().saturating_sub(self.copy_time)),
        };
        let left = limit.checked_sub(used).ok_or_else(|| humantime::format_duration(limit).to_string())?;
        sleep((self.elapsed() / 10).clamp(Duration::from_millis(100), Duration::from_secs(3)).min(left)).await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn vm_of_200_gib(lcm_state: &str) -> VmDisks {
        let disk = json!({ "DISK_ID": "1", "PERSISTENT": "YES", "LN_TARGET": "SYSTEM", "SIZE": "204800" });
        VmDisks::read(&json!({ "STATE": "3", "LCM_STATE": lcm_state, "TEMPLATE": { "DISK": disk } }))
    }

    #[tokio::test(start_paused = true)]
    async fn a_long_copy_leaves_the_limit_whole_and_only_one_that_has_hung_runs_out() {
        let minutes = |count: u64| Duration::from_secs(60 * count);
        let (copying, running) = (vm_of_200_gib("11"), vm_of_200_gib("3"));
        let mut progress = Progress::new(minutes(20));
        progress.note_copying(&copying);
        sleep(minutes(90)).await;
        assert_eq!(progress.pause().await, Ok(()));
        progress.note_copying(&running);
        sleep(minutes(19)).await;
        assert_eq!(progress.pause().await, Ok(()));
        sleep(minutes(2)).await;
        assert_eq!(progress.pause().await, Err("20m".to_owned()));

        progress.note_copying(&copying);
        sleep(minutes(12 * 60)).await;
        assert!(progress.pause().await.is_err());
    }
}
