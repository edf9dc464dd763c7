//! The time zone of schedules, of the budget's month, and of the dates that `oneburst usage` is given.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use oneburst_model::Time;
use serde::{Deserialize, Deserializer};

use crate::values;

#[derive(Clone, Debug, PartialEq)]
pub struct Zone(TimeZone);

impl Default for Zone {
    fn default() -> Self {
        Self(TimeZone::UTC)
    }
}

impl Zone {
    pub(crate) fn rules(&self) -> &TimeZone {
        &self.0
    }

    pub fn start_of_month(&self, now: Time) -> Time {
        self.time_of(self.0.to_datetime(timestamp(now)).date().first_of_month().into())
    }

    /// Reads `2026-03`, `2026-03-14` or `2026-03-14 09:30`, or a time with an offset of its own.
    pub fn read_time(&self, text: &str) -> Option<Time> {
        let local = || text.parse().or_else(|_| format!("{text}-01").parse()).ok();
        text.parse().ok().map(time).or_else(|| local().map(|local| self.time_of(local)))
    }

    /// As in `2026-03-14 09:30 CET`.
    pub fn show(&self, time: Time) -> String {
        timestamp(time).to_zoned(self.0.clone()).strftime("%F %R %Z").to_string()
    }

    fn time_of(&self, local: DateTime) -> Time {
        self.0.to_timestamp(local).map(time).unwrap_or_default()
    }
}

pub(crate) fn timestamp(time: Time) -> Timestamp {
    i64::try_from(time.0).ok().and_then(|millis| Timestamp::from_millisecond(millis).ok()).unwrap_or(Timestamp::MAX)
}

fn time(timestamp: Timestamp) -> Time {
    Time(timestamp.as_millisecond().try_into().unwrap_or(0))
}

impl FromStr for Zone {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        TimeZone::get(name)
            .map(Self)
            .map_err(|_| format!("{name:?} is no time zone, such as \"Europe/Berlin\" or \"UTC\""))
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.iana_name().unwrap_or("UTC"))
    }
}

impl<'de> Deserialize<'de> for Zone {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        values::read(input, str::parse)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_month_and_a_date_begin_at_the_zone_s_midnight() {
        let zone: Zone = "asia/kathmandu".parse().unwrap();
        let start = zone.start_of_month(zone.read_time("2026-03-31T18:20Z").unwrap());
        assert_eq!(start.to_string(), "2026-03-31T18:15:00Z");
        for typed in ["2026-04", "2026-04-01", "2026-04-01 00:00", "2026-04-01T00:00:00"] {
            assert_eq!(zone.read_time(typed), Some(start), "{typed}");
        }
        assert_eq!((zone.to_string().as_str(), zone.read_time("01/04/2026")), ("Asia/Kathmandu", None));
    }
}
