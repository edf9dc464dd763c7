//! What keeps jobs from starting however many nodes there are: partitions' limits, and licences.

use serde::Deserialize;

use crate::request::minutes;
use crate::{Error, Memory, Result, Selection, hostlist};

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
    /// `LLN=YES`: jobs go to its least loaded nodes, whatever the topology.
    pub picks_least_loaded: bool,
    pub max_cpus_per_node: Option<u32>,
    pub max_cpus_per_socket: Option<u32>,
    /// `None` if it goes by the cluster's.
    pub default_memory: Option<Memory>,
    pub max_memory_per_node_mib: Option<u64>,
    /// `None` if it goes by the cluster's.
    pub selection: Option<Selection>,
    pub qos: Option<String>,
    pub access: Access,
    /// Its `TRESBillingWeights`, as they were written.
    pub billing: String,
    pub priority_tier: u32,
    /// Whether jobs of a higher tier may preempt its jobs.
    pub is_preemptible: bool,
}

/// Who may run in a partition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Access {
    /// Empty if every group may.
    pub groups: Vec<String>,
    /// An account that is named stands for those below it too.
    pub accounts: Admission,
    pub qos: Admission,
    /// `AllocNodes`: the hosts from which jobs must have been submitted. Empty if any will do.
    pub submit_hosts: Vec<String>,
    pub is_root_only: bool,
    pub bars_root: bool,
    pub needs_a_reservation: bool,
}

/// A pair of keys such as `AllowQos` and `DenyQos`, of which Slurm follows one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Admission {
    #[default]
    All,
    Only(Vec<String>),
    AllBut(Vec<String>),
}

impl Admission {
    fn of(allowed: Vec<String>, denied: Vec<String>) -> Self {
        match (allowed.is_empty(), denied.is_empty()) {
            (false, _) => Self::Only(allowed),
            (true, false) => Self::AllBut(denied),
            (true, true) => Self::All,
        }
    }

    pub fn is_open(&self) -> bool {
        *self == Self::All
    }

    /// Whether it admits a job that goes by all of these names.
    pub fn admits<'n>(&self, names: impl IntoIterator<Item = &'n str>) -> bool {
        let mut names = names.into_iter();
        let mut has_one = |list: &[String]| names.any(|name| list.iter().any(|it| it.eq_ignore_ascii_case(name)));
        match self {
            Self::All => true,
            Self::Only(allowed) => has_one(allowed),
            Self::AllBut(denied) => !has_one(denied),
        }
    }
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

    /// The weight of one unit of each TRES, by its name in lower case. A unit of memory is a MiB.
    pub fn billing_weights(&self) -> Vec<(String, f64)> {
        let weight = |item: &str| {
            let (tres, weight) = item.split_once('=')?;
            let number = weight.trim_end_matches(char::is_alphabetic);
            let units = if tres == "mem" { ["m", "g", "t", "p"] } else { ["", "k", "m", "g"] };
            let power = units.iter().position(|unit| *unit == &weight[number.len()..]).unwrap_or(0);
            Some((tres.to_owned(), number.parse::<f64>().ok()? / 1024_f64.powi(power as i32)))
        };
        self.billing.to_ascii_lowercase().split(',').filter_map(weight).collect()
    }

    fn parse(line: &str) -> Option<Self> {
        let field = |key| line.split(' ').find_map(|word| word.strip_prefix(key));
        let count = |key| field(key)?.parse::<u32>().ok();
        let mib = |key| field(key)?.parse().ok();
        let limited = |key| field(key).filter(|list| *list != "ALL").unwrap_or_default();
        let names = |key| -> Vec<String> { limited(key).split_terminator(',').map(str::to_owned).collect() };
        let access = Access {
            groups: names("AllowGroups="),
            accounts: Admission::of(names("AllowAccounts="), names("DenyAccounts=")),
            qos: Admission::of(names("AllowQos="), names("DenyQos=")),
            submit_hosts: hostlist::expand(limited("AllocNodes=")).unwrap_or_default(),
            is_root_only: field("RootOnly=") == Some("YES"),
            bars_root: field("DisableRootJobs=") == Some("YES"),
            needs_a_reservation: field("ReqResv=") == Some("YES"),
        };
        Some(Self {
            name: field("PartitionName=")?.to_owned(),
            up: matches!(field("State=")?, "UP" | "DRAIN"),
            node_sets: field("NodeSets=").unwrap_or_default().split_terminator(',').map(Into::into).collect(),
            nodes: field("Nodes=").filter(|nodes| *nodes != "(null)").unwrap_or_default().to_owned(),
            max_minutes: minutes(field("MaxTime=")?),
            min_nodes: field("MinNodes=")?.parse().ok()?,
            max_nodes: field("MaxNodes=")?.parse().ok(),
            exclusive: field("OverSubscribe=") == Some("EXCLUSIVE") || field("Exclusive=") == Some("NODE"),
            picks_least_loaded: field("LLN=") == Some("YES"),
            max_cpus_per_node: count("MaxCPUsPerNode="),
            max_cpus_per_socket: count("MaxCPUsPerSocket="),
            default_memory: mib("DefMemPerCPU=").map(Memory::PerCpu).or(mib("DefMemPerNode=").map(Memory::PerNode)),
            max_memory_per_node_mib: mib("MaxMemPerNode="),
            selection: field("SelectTypeParameters=").and_then(Selection::parse),
            qos: field("QoS=").filter(|qos| *qos != "N/A").map(str::to_lowercase),
            access,
            billing: field("TRESBillingWeights=").unwrap_or_default().to_owned(),
            priority_tier: count("PriorityTier=").unwrap_or(1),
            is_preemptible: field("PreemptMode=").is_some_and(|mode| mode != "OFF"),
        })
    }
}
