//! What keeps jobs from starting however many nodes there are: partitions' limits, and licences.

use serde::Deserialize;

use crate::request::minutes;
use crate::{Error, Memory, Result, Selection};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Partition {
    pub name: String,
    /// Whether it starts jobs. One that is draining still starts those it has.
    pub up: bool,
    /// The node sets that make it up; `ALL` stands for every node.
    pub node_sets: Vec<String>,
    /// Its nodes and placeholders, as a [hostlist](crate::hostlist).
    pub nodes: String,
    pub max_minutes: Option<u64>,
    pub min_nodes: u32,
    pub max_nodes: Option<u32>,
    /// Every job has its nodes to itself.
    pub exclusive: bool,
    pub max_cpus_per_node: Option<u32>,
    pub max_cpus_per_socket: Option<u32>,
    /// `None` if it goes by the cluster's.
    pub default_memory: Option<Memory>,
    pub max_memory_per_node_mib: Option<u64>,
    /// `None` if it goes by the cluster's.
    pub selection: Option<Selection>,
    pub qos: Option<String>,
    /// Empty if every group may use it.
    pub groups: Vec<String>,
    pub priority_tier: u32,
    /// Whether jobs of a higher tier may preempt its jobs.
    pub is_preemptible: bool,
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
        let count = |key| field(key)?.parse::<u32>().ok();
        let mib = |key| field(key)?.parse().ok();
        Some(Self {
            name: field("PartitionName=")?.to_owned(),
            up: matches!(field("State=")?, "UP" | "DRAIN"),
            node_sets: field("NodeSets=").unwrap_or_default().split_terminator(',').map(Into::into).collect(),
            nodes: field("Nodes=").filter(|nodes| *nodes != "(null)").unwrap_or_default().to_owned(),
            max_minutes: minutes(field("MaxTime=")?),
            min_nodes: field("MinNodes=")?.parse().ok()?,
            max_nodes: field("MaxNodes=")?.parse().ok(),
            exclusive: field("OverSubscribe=") == Some("EXCLUSIVE") || field("Exclusive=") == Some("NODE"),
            max_cpus_per_node: count("MaxCPUsPerNode="),
            max_cpus_per_socket: count("MaxCPUsPerSocket="),
            default_memory: mib("DefMemPerCPU=").map(Memory::PerCpu).or(mib("DefMemPerNode=").map(Memory::PerNode)),
            max_memory_per_node_mib: mib("MaxMemPerNode="),
            selection: field("SelectTypeParameters=").and_then(Selection::parse),
            qos: field("QoS=").filter(|qos| *qos != "N/A").map(str::to_owned),
            groups: field("AllowGroups=")
                .filter(|it| *it != "ALL")
                .iter()
                .flat_map(|it| it.split(','))
                .map(Into::into)
                .collect(),
            priority_tier: count("PriorityTier=").unwrap_or(1),
            is_preemptible: field("PreemptMode=").is_some_and(|mode| mode != "OFF"),
        })
    }
}
