//! What keeps jobs from starting however many nodes there are: partitions' limits, and licences.

use serde::Deserialize;

use crate::request::minutes;
use crate::{Error, Result};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Partition {
    pub name: String,
    /// Whether it starts jobs. One that is draining still starts those it has.
    pub up: bool,
    /// The node sets that make it up; `ALL` stands for every node.
    pub node_sets: Vec<String>,
    pub max_minutes: Option<u64>,
    pub min_nodes: u32,
    pub max_nodes: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Licence {
    #[serde(rename = "LicenseName")]
    pub name: String,
    #[serde(rename = "Free")]
    pub free: u32,
    /// How many of the free ones only jobs in a reservation may have.
    #[serde(rename = "Reserved")]
    pub reserved: u32,
}

impl Partition {
    /// Reads the output of `scontrol --oneliner show partitions`.
    pub fn parse_all(lines: &str) -> Result<Vec<Self>> {
        let partitions = lines.lines().filter(|line| *line != "No partitions in the system");
        let unreadable = |line| Error::unreadable("Slurm's list of partitions", line);
        partitions.map(|line| Self::parse(line).ok_or_else(|| unreadable(line))).collect()
    }

    fn parse(line: &str) -> Option<Self> {
        let field = |key| line.split(' ').find_map(|word| word.strip_prefix(key));
        Some(Self {
            name: field("PartitionName=")?.to_owned(),
            up: matches!(field("State=")?, "UP" | "DRAIN"),
            node_sets: field("NodeSets=").unwrap_or_default().split_terminator(',').map(Into::into).collect(),
            max_minutes: minutes(field("MaxTime=")?),
            min_nodes: field("MinNodes=")?.parse().ok()?,
            max_nodes: field("MaxNodes=")?.parse().ok(),
        })
    }
}
