//! Reservations.

use std::collections::BTreeSet;

use serde::Deserialize;

use crate::json::{Errors, Number, from_json};
use crate::{Result, hostlist};

const HOUR: u64 = 3600;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reservation {
    pub name: String,
    /// The start of the reservation's present or next occurrence.
    pub start: u64,
    pub end: u64,
    pub nodes: BTreeSet<String>,
    /// Whether the reservation has only some cores of its nodes.
    pub by_core: bool,
    pub partition: String,
    /// As Slurm's JSON spells them: `MAINT`, `DAILY` and so on.
    pub flags: BTreeSet<String>,
}

impl Reservation {
    pub fn has(&self, flag: &str) -> bool {
        self.flags.contains(flag)
    }

    /// Whether the reservation stands for every node of the cluster or of a partition, whichever those are at the time.
    pub fn is_blanket(&self) -> bool {
        self.has("ALL_NODES") || self.has("PART_NODES")
    }

    /// Whether it can be given other nodes and remain what it was. Slurm itself chooses those of a `REPLACE` one.
    pub fn is_movable(&self) -> bool {
        !(self.is_blanket() || self.by_core || self.has("REPLACE") || self.has("REPLACE_DOWN"))
    }

    /// Whether the two ever hold their nodes at the same time. Weekdays and weekends count as every day.
    pub fn meets(&self, other: &Self) -> bool {
        let periods = [("HOURLY", 1), ("DAILY", 24), ("WEEKDAY", 24), ("WEEKEND", 24), ("WEEKLY", 7 * 24)];
        let period = |it: &Self| periods.iter().find(|(flag, _)| it.has(flag)).map(|(_, hours)| hours * HOUR);
        let (first, second) = if self.start <= other.start { (self, other) } else { (other, self) };
        let (length, gap) = (first.end.saturating_sub(first.start), second.start - first.start);
        match period(first).map(|own| own.min(period(second).unwrap_or(own))) {
            Some(period) => gap % period < length || period - gap % period < second.end.saturating_sub(second.start),
            None => gap < length,
        }
    }

    /// Reads the output of `scontrol show reservations --json`.
    pub fn parse_all(json: &str) -> Result<Vec<Self>> {
        #[derive(Deserialize)]
        struct Reply {
            reservations: Vec<Record>,
            errors: Errors,
        }
        #[derive(Deserialize)]
        struct Record {
            name: String,
            start_time: Number,
            end_time: Number,
            node_list: String,
            core_specializations: Vec<serde::de::IgnoredAny>,
            partition: String,
            flags: BTreeSet<String>,
        }
        let reply = from_json("Slurm's list of reservations", json, |reply: &Reply| &reply.errors)?;
        let reservation = |it: Record| {
            Ok(Self {
                name: it.name,
                start: it.start_time.finite().unwrap_or(0),
                end: it.end_time.finite().unwrap_or(u64::MAX),
                nodes: hostlist::expand(&it.node_list)?.into_iter().collect(),
                by_core: !it.core_specializations.is_empty(),
                partition: it.partition,
                flags: it.flags,
            })
        };
        reply.reservations.into_iter().map(reservation).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hours(start: u64, end: u64, flag: &str) -> Reservation {
        Reservation { start: start * HOUR, end: end * HOUR, flags: [flag.to_owned()].into(), ..Default::default() }
    }

    #[test]
    fn a_daily_reservation_meets_whatever_falls_in_its_hours_on_a_later_day() {
        let daily = hours(10, 12, "DAILY");
        let meets = |start, end| daily.meets(&hours(start, end, "")) && hours(start, end, "").meets(&daily);
        assert_eq!([meets(11, 13), meets(57, 59), meets(59, 61)], [true; 3]);
        assert_eq!([meets(8, 10), meets(12, 34), meets(60, 61)], [false; 3]);
        assert!(!hours(10, 12, "").meets(&hours(34, 36, "DAILY")));
    }
}
