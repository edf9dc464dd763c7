//! The controller's two clocks.
//!
//! The wall clock is the one that Slurm and people use, and it steps when a VM first syncs its time. So everything that
//! orders readings or measures a wait uses the steady clock instead.

use std::fmt;
use std::ops::Add;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

macro_rules! clock_reading {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u64);

        impl $name {
            /// Zero if `earlier` is in fact later.
            pub fn since(self, earlier: Self) -> Duration {
                Duration::from_millis(self.0.saturating_sub(earlier.0))
            }
        }

        impl Add<Duration> for $name {
            type Output = Self;

            fn add(self, later: Duration) -> Self {
                Self(self.0.saturating_add(later.as_millis() as u64))
            }
        }
    };
}

clock_reading!(
    /// A reading of the wall clock, in milliseconds since 1970.
    Time
);

clock_reading!(
    /// A reading of the steady clock, in milliseconds. That clock is set from the wall clock once, when the process
    /// starts, and never steps.
    Moment
);

impl Time {
    pub fn from_secs(seconds: u64) -> Self {
        Self(seconds.saturating_mul(1000))
    }

    pub fn secs(self) -> u64 {
        self.0 / 1000
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const END_OF_9999: u64 = 253_402_300_799;
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(self.secs().min(END_OF_9999))).fmt(f)
    }
}

/// Both clocks, read together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Now {
    pub wall: Time,
    pub steady: Moment,
}

impl Now {
    /// What the wall clock, as it is now set, shows at `moment`.
    pub fn wall_time_of(self, moment: Moment) -> Time {
        Time(moment.0.saturating_add_signed(self.wall_clock_lead_ms()))
    }

    /// The reverse of [`Self::wall_time_of`].
    pub fn moment_of(self, time: Time) -> Moment {
        Moment(time.0.saturating_add_signed(-self.wall_clock_lead_ms()))
    }

    /// In whole seconds. The clocks are read one after the other, so a converted time would flicker by a millisecond.
    fn wall_clock_lead_ms(self) -> i64 {
        const PRECISION_MS: i64 = 1000;
        let lead = self.wall.0 as i64 - self.steady.0 as i64;
        (lead + PRECISION_MS / 2).div_euclid(PRECISION_MS) * PRECISION_MS
    }
}

impl Add<Duration> for Now {
    type Output = Self;

    fn add(self, later: Duration) -> Self {
        Self { wall: self.wall + later, steady: self.steady + later }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_follows_a_step_of_the_wall_clock_and_not_its_jitter() {
        let wall_time = |wall| Now { wall: Time(wall), steady: Moment(9_000_000) }.wall_time_of(Moment(8_000_000)).0;
        assert_eq!([8_999_999, 9_000_001].map(wall_time), [8_000_000; 2]);
        assert_eq!([5_400_000, 12_600_000].map(wall_time), [4_400_000, 11_600_000]);
    }

    #[test]
    fn a_stored_time_is_stored_again_unchanged_whatever_the_jitter() {
        let now = |wall| Now { wall: Time(wall), steady: Moment(9_000_000) };
        for (loaded_at, stored_at) in [(9_000_001, 9_000_000), (8_999_999, 9_000_001), (12_600_001, 12_599_999)] {
            assert_eq!(now(stored_at).wall_time_of(now(loaded_at).moment_of(Time(8_000_000))), Time(8_000_000));
        }
    }
}
