//! Slurm's releases.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const EARLIER_RELEASES_SUPPORTED: u32 = 3;
/// The `42` of v0.0.42, which came with [`Version::OLDEST`].
const OLDEST_JSON_PARSER: u32 = 42;

/// The `24.11` of 24.11.5. Daemons of one release always understand each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(u32, u32);

impl Version {
    pub const OLDEST: Self = Self(24, 11);

    /// Before this release, any change to a waiting job makes Slurm work out its number of tasks again.
    pub(crate) const WITH_STEADY_TASKS: Self = Self(25, 11);

    /// From this release on, squeue's `OverSubscribe` no longer says whether a job has its nodes to itself.
    pub(crate) const WITH_EXCLUSIVE_COLUMN: Self = Self(26, 5);

    /// From this release on, a job that may have only one node gets it without regard to `topology/tree`.
    #[cfg(feature = "client")]
    pub(crate) const WITH_ONE_NODE_SHORTCUT: Self = Self(26, 5);

    /// The release `year.month`.
    pub const fn new(year: u32, month: u32) -> Self {
        Self(year, month)
    }

    pub const fn year_and_month(self) -> (u32, u32) {
        (self.0, self.1)
    }

    /// Whether a slurmctld of this release takes a slurmd of that one: its own, or one of the three before.
    pub fn accepts(self, slurmd: Self) -> bool {
        slurmd <= self && self.serial() - slurmd.serial() <= EARLIER_RELEASES_SUPPORTED
    }

    /// The `data_parser` in which to ask this release for JSON. Each release adds one, and keeps those of the three
    /// before it. The oldest is taken, down to that of 24.11. The fields that oneburst reads are the same in all of
    /// v0.0.42 to v0.0.46.
    pub fn json_parser(self) -> String {
        let dropped = self.serial().saturating_sub(Self::OLDEST.serial() + EARLIER_RELEASES_SUPPORTED);
        format!("v0.0.{}", OLDEST_JSON_PARSER + dropped)
    }

    /// Grows by one with each release. They come in May and in November.
    fn serial(self) -> u32 {
        2 * self.0 + u32::from(self.1 >= 11)
    }

    /// Reads the version at the end of a line such as `slurm-wlm 24.11.5`.
    pub fn at_end_of(line: &str) -> Result<Self> {
        let mut numbers = line.split_whitespace().last().unwrap_or_default().split('.').map(|it| it.parse().ok());
        let version = numbers.next().flatten().zip(numbers.next().flatten()).map(|(year, month)| Self(year, month));
        version.ok_or_else(|| Error::unreadable("Slurm's version", line.trim()))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}", self.0, self.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_read_and_ordered_by_number() {
        let lines = ["slurm 23.11.10\n", "slurm-wlm 24.11.5\n", "SLURM_VERSION           = 26.05.0-0rc1"];
        let [old, oldest, new] = lines.map(|line| Version::at_end_of(line).unwrap());
        assert!(old < oldest && oldest == Version::OLDEST && oldest < new && new.to_string() == "26.05");
        assert!(new.accepts(oldest) && !oldest.accepts(new) && !Version::new(26, 11).accepts(oldest));
        assert!(Version::at_end_of("slurm").is_err());
    }

    #[test]
    fn each_release_is_asked_in_a_json_parser_that_it_has() {
        let releases = [(24, 11), (25, 5), (26, 5), (26, 11), (27, 5)];
        let parsers = releases.map(|(year, month)| Version::new(year, month).json_parser());
        assert_eq!(parsers, ["v0.0.42", "v0.0.42", "v0.0.42", "v0.0.43", "v0.0.44"]);
    }
}
