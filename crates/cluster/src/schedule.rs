//! `[[pools.NAME.schedule]]`: hours of the week in which a pool keeps more VMs than its `min`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::civil::{Date, DateTime};
use jiff::{Timestamp, ToSpan};
use oneburst_model::Time;
use serde::{Deserialize, Deserializer};

use crate::zone::{Zone, timestamp};
use crate::{Config, values};

const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const MINUTES_A_DAY: u32 = 24 * 60;
const NOON: u32 = 12 * 60;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Schedule {
    pub when: WeeklyHours,
    #[serde(deserialize_with = "values::count")]
    pub min: u32,
    /// The cluster's, unless set.
    #[serde(default)]
    pub time_zone: Option<Zone>,
}

/// Such as `Mon-Fri 08:00-18:00`.
#[derive(Clone, Debug, PartialEq)]
pub struct WeeklyHours {
    /// The days on which the hours begin, from Monday.
    days: [bool; 7],
    /// In minutes from the midnight at which such a day begins. Hours that run into the next day end above 1440.
    start: u32,
    end: u32,
    /// Whether the end may have been meant for the afternoon, as in `9-5`. It is read as the next morning.
    is_ambiguous: bool,
}

impl Config {
    /// A sentence for each schedule whose hours can be read in two ways. New settings are refused for one, but a cluster
    /// that already runs with it goes on.
    pub fn ambiguous_hours(&self) -> Vec<String> {
        let mut sentences = Vec::new();
        for (name, pool) in &self.pools {
            for when in pool.schedule.iter().map(|schedule| &schedule.when).filter(|when| when.is_ambiguous) {
                let (start, morning) = (time_of_day(when.start), time_of_day(when.end));
                let afternoon = time_of_day(when.end - NOON);
                sentences.push(format!(
                    "the hours of a schedule of pool {name} are ambiguous: write {start}-{afternoon} to end in the \
                     afternoon, or {start}-{morning} to end the next morning"
                ));
            }
        }
        sentences
    }
}

/// As in `08:30`, for minutes from the midnight at which the hours' first day begins.
fn time_of_day(minutes: u32) -> String {
    let minutes = if minutes > MINUTES_A_DAY { minutes - MINUTES_A_DAY } else { minutes };
    format!("{:02}:{:02}", minutes / 60, minutes % 60)
}

impl Schedule {
    /// Whether its hours hold at any time from `now` to `lead_time` later. `zone` is the cluster's.
    pub(crate) fn holds(&self, now: Time, lead_time: Duration, zone: &Zone) -> bool {
        self.when.overlap(timestamp(now), timestamp(now + lead_time), self.time_zone.as_ref().unwrap_or(zone))
    }
}

impl WeeklyHours {
    /// Where the clock skips a time of day or shows it twice, the hours begin at the earlier and end at the later.
    fn overlap(&self, from: Timestamp, to: Timestamp, zone: &Zone) -> bool {
        let at = |day: Date, minutes: u32| {
            zone.rules().to_ambiguous_timestamp(DateTime::from(day).saturating_add(i64::from(minutes).minutes()))
        };
        let overlaps = |day: Date| {
            self.days[day.weekday().to_monday_zero_offset() as usize]
                && at(day, self.start).earlier().is_ok_and(|start| start <= to)
                && at(day, self.end).later().is_ok_and(|end| from < end)
        };
        let [first, last] = [from, to].map(|time| zone.rules().to_datetime(time).date());
        let last = last.saturating_add(1.day());
        first.saturating_sub(1.day()).series(1.day()).take_while(|day| *day <= last).any(overlaps)
    }
}

impl FromStr for WeeklyHours {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let plain = text.to_lowercase().replace('\u{2013}', "-");
        let (days, hours) = plain.split_at(plain.find(|c: char| c.is_ascii_digit()).unwrap_or(plain.len()));
        let wrong = |problem: String| format!("{text:?}: {problem}; write it as in \"Mon-Fri 08:00-18:00\"");
        if plain.trim().is_empty() {
            return Err(wrong("it names no day and no hours".to_owned()));
        }
        let (start, end) = if hours.is_empty() { (0, MINUTES_A_DAY) } else { read_hours(hours).map_err(wrong)? };
        let days = if days.trim().is_empty() { [true; 7] } else { read_days(days).map_err(wrong)? };
        let has_four_digits = hours.split('-').all(|time| time.trim().len() == "09:00".len());
        Ok(Self { days, start, end, is_ambiguous: fits_a_twelve_hour_clock(start, end) && !has_four_digits })
    }
}

/// Whether the hours run into the next day, and would not if their end were read as after noon.
fn fits_a_twelve_hour_clock(start: u32, end: u32) -> bool {
    let from_one_to_twelve = 60..NOON + 60;
    let end_of_next_day = end.saturating_sub(MINUTES_A_DAY);
    from_one_to_twelve.contains(&start) && (60..NOON).contains(&end_of_next_day)
}

fn read_days(text: &str) -> Result<[bool; 7], String> {
    let day = |name: &str| {
        let name = name.trim();
        DAYS.iter().position(|day| name.len() >= 2 && day.starts_with(name)).ok_or(format!("{name:?} is no day"))
    };
    let mut days = [false; 7];
    for range in text.trim().trim_end_matches(',').split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (day(first)?, day(last)?);
        (0..=(last + 7 - first) % 7).for_each(|later| days[(first + later) % 7] = true);
    }
    Ok(days)
}

fn read_hours(text: &str) -> Result<(u32, u32), String> {
    let minutes = |time: &str| {
        let (hour, minute) = time.trim().split_once(':').unwrap_or((time.trim(), "00"));
        let minute = minute.parse::<u8>().ok().filter(|number| *number < 60 && minute.len() == 2);
        let minutes =
            hour.parse::<u8>().ok().zip(minute).map(|(hour, minute)| u32::from(hour) * 60 + u32::from(minute));
        minutes.filter(|it| *it <= MINUTES_A_DAY).ok_or(format!("{:?} is no time from 00:00 to 24:00", time.trim()))
    };
    let (start, end) = text.split_once('-').ok_or("the hours have no end")?;
    match (minutes(start)?, minutes(end)?) {
        (MINUTES_A_DAY, _) => Err("the hours cannot begin at 24:00".to_owned()),
        (start, end) if start == end => Err("the hours end as they begin, and a whole day is 00:00-24:00".to_owned()),
        (start, end) => Ok((start, if end < start { end + MINUTES_A_DAY } else { end })),
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.min, self.when)?;
        self.time_zone.iter().try_for_each(|zone| write!(f, " in {zone}"))
    }
}

impl fmt::Display for WeeklyHours {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = DAYS.iter().zip(self.days).filter(|(_, is_set)| *is_set);
        let days: Vec<_> = names.map(|(name, _)| name[..1].to_uppercase() + &name[1..3]).collect();
        write!(f, "{} {}-{}", days.join(","), time_of_day(self.start), time_of_day(self.end))
    }
}

impl<'de> Deserialize<'de> for WeeklyHours {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        values::read(input, str::parse)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::ClusterFile;

    fn holds(when: &str, zone: &str, time: &str, lead_minutes: u64) -> bool {
        let text = format!("time_zone = '{zone}'\n[pools.w]\nmax = 9\nschedule = [{{ when = '{when}', min = 4 }}]");
        let config = ClusterFile::parse(&text).unwrap().config;
        let now = Time::from_secs(time.parse::<Timestamp>().unwrap().as_second() as u64);
        config.pool("w").unwrap().min_at(now, Duration::from_secs(lead_minutes * 60), &config.time_zone) == 4
    }

    #[test]
    fn the_hours_follow_the_zone_s_clock_through_the_year() {
        let at = |time| holds("Mon-Fri 08:00-18:00", "Europe/Berlin", time, 0);
        // A Friday before the clocks go forward, and the Monday after.
        assert!(
            !at("2026-03-27T06:59Z") && at("2026-03-27T07:00Z") && at("2026-03-27T16:59Z") && !at("2026-03-27T17:00Z")
        );
        assert!(!at("2026-03-30T05:59Z") && at("2026-03-30T06:00Z") && !at("2026-03-30T16:00Z"));
        assert!(!at("2026-03-28T12:00Z"));
    }

    #[test]
    fn hours_across_midnight_belong_to_the_day_on_which_they_begin() {
        let at = |time| holds("Fri 22:00-06:00", "UTC", time, 0);
        assert!(at("2026-03-27T23:00Z") && at("2026-03-28T05:59Z"));
        assert!(!at("2026-03-27T03:00Z") && !at("2026-03-28T06:00Z") && !at("2026-03-28T23:00Z"));
    }

    #[test]
    fn a_time_that_the_clock_skips_or_repeats_is_within_the_hours() {
        let at = |when, time| holds(when, "Europe/Berlin", time, 0);
        assert!(at("Sun 02:30-04:00", "2026-03-29T01:00Z") && !at("Sun 02:30-04:00", "2026-03-29T02:00Z"));
        for (time, expected) in [("00:15", true), ("00:45", true), ("01:15", true), ("01:30", false)] {
            assert_eq!(
                holds("Sun 02:00-02:30", "Europe/Berlin", &format!("2026-10-25T{time}Z"), 0),
                expected,
                "{time}"
            );
        }
    }

    #[test]
    fn the_lead_time_reaches_into_the_next_day_and_over_hours_shorter_than_itself() {
        assert!(holds("Mon 00:00-00:01", "UTC", "2026-03-29T23:58Z", 5));
        assert!(!holds("Mon 00:00-00:01", "UTC", "2026-03-29T23:54Z", 5));
    }

    #[test]
    fn hours_are_read_as_people_write_them() {
        let clean: WeeklyHours = "Mon-Fri 08:00-18:00".parse().unwrap();
        for typed in ["mon - FRI  8:00 \u{2013} 18:00", "Monday-Friday, 8-18", "Mo,Tu, We-Fr 08:00-18:00"] {
            assert_eq!(typed.parse(), Ok(clean.clone()), "{typed}");
        }
        assert_eq!("Sat-Mon".parse::<WeeklyHours>().unwrap().to_string(), "Mon,Sat,Sun 00:00-24:00");
        for (typed, cause) in [("Mon 8am-6pm", "8am"), ("Mun 8-9", "no day"), ("8:00", "no end"), ("8-8", "whole day")]
        {
            assert!(typed.parse::<WeeklyHours>().unwrap_err().contains(cause), "{typed}");
        }
    }

    #[test]
    fn a_file_whose_hours_may_end_in_the_afternoon_is_refused_with_both_readings() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let refusal = |when: &str| {
            std::fs::write(&file, format!("[pools.w]\nmax = 1\nschedule = [{{ when = '{when}', min = 1 }}]")).unwrap();
            ClusterFile::load(&file).err().map(|error| error.to_string())
        };
        let said = refusal("Mon-Fri 9-5").unwrap();
        assert!(
            ["pool w are ambiguous", "09:00-17:00", "09:00-05:00"].iter().all(|words| said.contains(words)),
            "{said}"
        );
        for when in ["8:30-4:30", "09:00-5:00", "12-1", "11-10"] {
            assert!(refusal(when).is_some(), "{when}");
        }
        for when in ["Mon-Fri 9-17", "09:00-05:00", "22-6", "13-5", "9-0", "9-12", "Sat"] {
            assert_eq!(refusal(when), None, "{when}");
        }
        assert!(holds("9-5", "UTC", "2026-03-27T23:00Z", 0), "a cluster that runs with it goes on as before");
    }

    #[test]
    fn a_schedule_stays_within_max() {
        let read = |keys| ClusterFile::parse(&format!("{keys}\n[[pools.w.schedule]]\nwhen = 'Mon'\nmin = 4"));
        assert!(read("pools.w.max = 3").err().unwrap().to_string().contains("(4) is above max (3)"));
        assert!(read("").err().unwrap().to_string().contains("needs a max"));
        assert_eq!(read("[clouds.home]").unwrap().config.pool("w").unwrap().max, Some(4));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn hours_that_are_accepted_are_shown_as_they_are_read(
            text in "((mo|we|SUN|\\PC)[-,]?){0,3} ?([0-2]?[0-9](:[0-6][05])?-[0-2]?[0-9](:[0-6]0)?)?"
        ) {
            if let Ok(hours) = text.parse::<WeeklyHours>() {
                prop_assert_eq!(hours.to_string().parse(), Ok(WeeklyHours { is_ambiguous: false, ..hours }));
            }
        }
    }
}
