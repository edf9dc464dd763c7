//! Reads the wall clock and the steady clock.

use std::sync::LazyLock;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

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
