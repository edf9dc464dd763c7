//! What a plan can ask for.

use std::fmt;

use oneburst_appliance::{Mark, printable};
use oneburst_cluster::{CpuBind, PoolName};
use oneburst_onegate::VmId;
use oneburst_slurm::{JobId, NodeName};
use serde::Serialize;

use crate::snapshot::Learned;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Step {
    #[serde(flatten)]
    pub action: Action,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "action", rename_all = "kebab-case")]
pub enum Action {
    Drain {
        node: NodeName,
        mark: Mark,
    },
    Resume {
        node: NodeName,
    },
    /// Releases a node that has just joined.
    Open {
        node: NodeName,
        #[serde(skip)]
        cpu_bind: Option<CpuBind>,
    },
    MoveReservation {
        reservation: String,
        nodes: Vec<String>,
    },
    /// Requeues its jobs.
    Down {
        node: NodeName,
    },
    Delete {
        node: NodeName,
    },
    RestorePlaceholder {
        node: NodeName,
    },
    Hasten {
        job: String,
    },
    Release {
        job: String,
    },
    /// Ends its wait for nodes that have been deleted.
    Free {
        job: JobId,
    },
    Learn {
        pool: PoolName,
        #[serde(flatten)]
        learned: Learned,
    },
    EndRefresh {
        pool: PoolName,
    },
    /// Holds only while the role still lists `from` VMs: any other scale might lower the cardinality.
    Grow {
        pool: PoolName,
        from: u32,
        to: u32,
    },
    MarkReady {
        vm: VmId,
    },
    Terminate {
        vm: VmId,
        hard: bool,
    },
    PowerOff {
        vm: VmId,
    },
    PowerOn {
        vm: VmId,
    },
}

impl Action {
    /// As in the JSON: `drain`, `grow` and so on.
    pub fn kind(&self) -> String {
        serde_json::json!(self)["action"].as_str().unwrap_or_default().to_owned()
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Drain { node, mark: Mark::Terminating } => write!(f, "retire node {node}"),
            Self::Drain { node, .. } => write!(f, "drain node {node}"),
            Self::Resume { node } => write!(f, "resume node {node}"),
            Self::Open { node, .. } => write!(f, "open node {node}"),
            Self::MoveReservation { reservation, nodes } => {
                write!(f, "move reservation {} to {}", printable(reservation), printable(&nodes.join(",")))
            }
            Self::Down { node } => write!(f, "set node {node} down"),
            Self::Delete { node } => write!(f, "delete node {node}"),
            Self::RestorePlaceholder { node } => write!(f, "put placeholder {node} back"),
            Self::Hasten { job } => write!(f, "let job {job} start now"),
            Self::Release { job } => write!(f, "release job {job}"),
            Self::Free { job } => write!(f, "free job {job}"),
            Self::Learn { pool, learned } => write!(f, "take {} as the shape of pool {pool}", learned.shape.summary()),
            Self::EndRefresh { pool } => write!(f, "end the refresh of pool {pool}"),
            Self::Grow { pool, from, to } => write!(f, "ask for {} of pool {pool}", super::count(to - from, "VM")),
            Self::MarkReady { vm } => write!(f, "mark VM {vm} READY"),
            Self::Terminate { vm, hard } => write!(f, "terminate VM {vm}{}", if *hard { " hard" } else { "" }),
            Self::PowerOff { vm } => write!(f, "power off VM {vm}"),
            Self::PowerOn { vm } => write!(f, "resume VM {vm}"),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.action, self.reason)
    }
}
