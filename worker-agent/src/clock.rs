//! Compares this VM's clock with the controller's. Munge refuses credentials from a clock that is minutes off.

use std::time::{Duration, Instant};

use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_settime};
use oneburst_appliance::clock;
use oneburst_model::Time;

use crate::obstacle::Obstacle;

/// How long a Munge credential lasts.
const MUNGE_TOLERANCE: Duration = Duration::from_secs(300);
/// After waking, a smaller error is left to NTP.
const WAKING_TOLERANCE: Duration = Duration::from_secs(1);

/// One reading of the controller's clock.
#[derive(Clone, Copy)]
pub struct ControllerClock {
    time: Time,
    received_at: Instant,
    /// The longest that the reading can have been on its way.
    uncertainty: Duration,
}

impl ControllerClock {
    /// A reading that has just arrived, and that was taken no earlier than `taken_after`.
    pub fn new(time: Time, taken_after: Instant) -> Self {
        Self { time, received_at: Instant::now(), uncertainty: taken_after.elapsed() }
    }

    fn now(self) -> Duration {
        Duration::from_millis(self.time.0) + self.received_at.elapsed()
    }

    /// The least by which this VM's clock can be wrong.
    fn local_error(self) -> Duration {
        Duration::from_millis(clock::wall().0).abs_diff(self.now()).saturating_sub(self.uncertainty)
    }

    pub fn check_skew(self) -> Result<(), Obstacle> {
        let error = self.local_error();
        if error > MUNGE_TOLERANCE { Err(Obstacle::ClockSkew) } else { Ok(()) }
    }

    /// A guest's clock stands still while it is suspended, and NTP takes minutes to notice.
    pub fn set_local_clock(self) -> Result<(), Obstacle> {
        let error = self.local_error();
        if error > WAKING_TOLERANCE {
            clock_settime(ClockId::CLOCK_REALTIME, TimeSpec::from_duration(self.now()))
                .map_err(Obstacle::ClockStopped)?;
            tracing::info!("woken; the clock was off by {} s, and has been set", error.as_secs());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reading_that_was_slow_to_arrive_is_not_taken_for_skew() {
        let an_hour_ago = Time(clock::wall().0 - 3_600_000);
        let prompt = ControllerClock::new(an_hour_ago, Instant::now());
        assert!(matches!(prompt.check_skew(), Err(Obstacle::ClockSkew)));
        let slow = ControllerClock { uncertainty: Duration::from_secs(3600), ..prompt };
        assert!(slow.check_skew().is_ok());
    }
}
