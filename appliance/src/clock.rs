//! Reads the wall clock and the steady clock.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use oneburst_model::{Moment, Now, Time};

pub fn wall() -> Time {
    Time(SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64))
}

pub fn steady() -> Moment {
    static START: LazyLock<(Moment, Instant)> = LazyLock::new(|| (Moment(wall().0), Instant::now()));
    let (set_to, set_at) = *START;
    set_to + set_at.elapsed()
}

pub fn now() -> Now {
    Now { wall: wall(), steady: steady() }
}

/// When a check that is made every `interval` is next due. All of a program's intervals count from one instant, so its
/// checks fall together and share a wake-up, which costs more than any of them.
pub fn next_tick(interval: Duration) -> tokio::time::Instant {
    static START: LazyLock<tokio::time::Instant> = LazyLock::new(tokio::time::Instant::now);
    let ticks = START.elapsed().as_millis() / interval.as_millis() + 1;
    *START + Duration::from_millis((ticks * interval.as_millis()) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn ticks_of_different_intervals_fall_together() {
        let (second, minute) = (next_tick(Duration::from_secs(1)), next_tick(Duration::from_secs(60)));
        assert_eq!(minute.duration_since(second).subsec_nanos(), 0);
        assert!(second <= tokio::time::Instant::now() + Duration::from_secs(1));
    }
}
