//! Reconfigures Slurm without losing the launch of a job that is submitted at that moment.
//!
//! The outgoing slurmctld still gives nodes to an `srun` or `salloc`, but no longer sends those nodes the job's prolog,
//! which the job would then wait for without end. So the submit filter has such commands try again a second later.
//! A job that the scheduler has only just started would fare the same, so a reconfigure keeps clear of its passes.

use std::time::Duration;

use oneburst_appliance::clock;
use oneburst_appliance::files::{self, PUBLIC};
use oneburst_slurm::{Result, SlurmWriter};

use crate::config::job_settings::RECONFIGURING_FILE;

/// The file holds the time at which it expires, so an agent that dies here holds nobody up for longer.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// When a node has joined or a job has been queued, slurmctld schedules at the next whole second of the clock. These
/// milliseconds of a second are late enough for its launches to have been sent, and early enough for a slow scontrol.
const BETWEEN_PASSES: std::ops::Range<u64> = 200..700;

pub async fn reconfigure(slurm: &SlurmWriter) -> Result<()> {
    tokio::time::sleep(time_until_between_passes(clock::wall().0)).await;
    let until_ms = (clock::wall() + LONGEST_PAUSE).0;
    if let Err(error) = files::write(RECONFIGURING_FILE, until_ms.to_string(), PUBLIC) {
        tracing::warn!("{error}; an srun that starts during this reconfigure may be cancelled");
    }
    let reconfigured = slurm.reconfigure().await;
    std::fs::remove_file(RECONFIGURING_FILE).ok();
    reconfigured
}

fn time_until_between_passes(now_ms: u64) -> Duration {
    let within_second = now_ms % 1000;
    if BETWEEN_PASSES.contains(&within_second) {
        return Duration::ZERO;
    }
    Duration::from_millis((1000 + BETWEEN_PASSES.start - within_second) % 1000)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reconfigure_begins_between_two_passes_after_half_a_second_at_most() {
        for now_ms in 5000..6000 {
            let wait = time_until_between_passes(now_ms).as_millis() as u64;
            assert!(wait <= 500 && BETWEEN_PASSES.contains(&((now_ms + wait) % 1000)), "at {now_ms}");
        }
    }
}
