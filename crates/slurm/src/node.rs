//! Node records.

use oneburst_model::{Mark, NodeTag};
use serde::Deserialize;

use crate::json::{Errors, Number, from_json};
use crate::shape::gpus_in;
use crate::{NodeName, Resources, Result, Shape};

/// The address of a node that Slurm is not to reach: the controller's own, which runs no slurmd.
pub(crate) const NOWHERE: &str = "127.0.0.1";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeState {
    pub down: bool,
    /// Drained or draining, or marked as failing.
    pub drain: bool,
    pub silent: bool,
    /// The node is `silent` only because Slurm has asked it to register again, as after a resume.
    pub summoned: bool,
    /// The node registered with less hardware than its record has.
    pub invalid: bool,
    pub future: bool,
    /// The node is in a reservation that has begun.
    pub reserved: bool,
    pub completing: bool,
    /// Backfill keeps the node for a job that waits.
    pub planned: bool,
    /// `scontrol reboot` has asked for a reboot, which waits for the node's jobs to end.
    pub reboot_requested: bool,
    /// Slurm has told the node to reboot, and waits for it to register again.
    pub rebooting: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub name: NodeName,
    pub address: String,
    pub state: NodeState,
    /// Why it is down or drained, and who said so.
    pub reason: String,
    pub reason_by: String,
    pub extra: String,
    pub shape: Shape,
    pub features: Vec<String>,
    /// Suspended jobs are not counted here.
    pub allocated: Resources,
    /// When the node last had a job, in seconds since 1970 like every time in this crate.
    pub last_busy: u64,
    pub slurmd_started: u64,
}

/// How the reasons that Slurm's own daemons give begin. slurmd reports as root, like an administrator.
const OWN_REASONS: [&str; 13] = [
    // These three are left over from before: Slurm adds no reason where there is one.
    "oneburst: in service",
    "Reboot ASAP",
    "reboot requested",
    "Not responding",
    "Node unexpectedly rebooted",
    "Kill task failed",
    "Prolog ",
    "Epilog ",
    "batch job complete failure",
    "Duplicate jobid",
    "SlurmdSpoolDir is full",
    "Low ",
    "gres/",
];

impl Node {
    /// Whether Slurm itself, and not a person, took it out of service.
    pub fn faulted_by_slurm(&self) -> bool {
        self.state.invalid || (!self.is_out_for_a_reboot() && (self.reason_by == "slurm" || self.has_slurms_reason()))
    }

    fn has_slurms_reason(&self) -> bool {
        OWN_REASONS.iter().any(|own| self.reason.starts_with(own))
    }

    /// Slurm adds each stage of a reboot to the node's reason, and signs that itself, whoever asked for the reboot.
    fn is_out_for_a_reboot(&self) -> bool {
        let NodeState { down, drain, silent, .. } = self.state;
        let was_to_stay_down = down && self.reason.ends_with("reboot complete");
        let was_drained_before = drain && self.reason.ends_with("reboot issued") && !self.has_slurms_reason();
        self.state.reboot_requested || self.state.rebooting || (!silent && (was_to_stay_down || was_drained_before))
    }

    /// Whether the node is rebooting, and has no reason of an administrator's that could keep it drained afterwards.
    pub fn returns_from_a_reboot(&self) -> bool {
        self.state.rebooting && (!self.state.drain || self.has_slurms_reason())
    }

    /// Whether a person took the node out of service. Nothing in oneburst undoes that.
    pub fn set_by_administrator(&self) -> bool {
        (self.state.drain || self.state.down) && self.mark().is_none() && !self.faulted_by_slurm()
    }

    /// Why oneburst has drained the node or set it down, if it has.
    pub fn mark(&self) -> Option<Mark> {
        let before_any_reboot = self.reason.split(" : reboot ").next()?;
        (self.state.drain || self.state.down).then(|| Mark::from_reason(before_any_reboot)).flatten()
    }

    /// Which VM the node is, if it is a worker of oneburst's.
    pub fn tag(&self) -> Option<NodeTag> {
        NodeTag::parse(&self.extra)
    }

    /// Whether Slurm has no way to reach it until its slurmd registers again.
    pub fn is_abandoned(&self) -> bool {
        self.address == NOWHERE
    }

    /// Reads the output of `scontrol show nodes --json`.
    pub fn parse_all(json: &str) -> Result<Vec<Self>> {
        let reply: Reply = from_json("Slurm's list of nodes", json, |reply: &Reply| &reply.errors)?;
        // A node with a name that oneburst never gives is not one of its own.
        Ok(reply.nodes.into_iter().filter_map(Record::into_node).collect())
    }
}

#[derive(Deserialize)]
struct Reply {
    nodes: Vec<Record>,
    errors: Errors,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Record {
    name: String,
    address: String,
    state: Vec<String>,
    reason: String,
    reason_set_by_user: Option<String>,
    extra: String,
    sockets: u32,
    cores: u32,
    threads: u32,
    real_memory: u64,
    temporary_disk: u64,
    gres: String,
    gres_used: String,
    active_features: Vec<String>,
    alloc_cpus: u32,
    alloc_memory: u64,
    last_busy: Number,
    boot_time: Number,
    slurmd_start_time: Number,
}

impl Record {
    fn into_node(self) -> Option<Node> {
        let is = |flag: &str| self.state.iter().any(|state| state == flag);
        Some(Node {
            state: NodeState {
                down: is("DOWN") || is("ERROR"),
                drain: is("DRAIN") || is("FAIL"),
                silent: is("NOT_RESPONDING") || is("UNKNOWN"),
                summoned: is("NOT_RESPONDING") && !is("DOWN") && self.boot_time.finite().unwrap_or(0) == 0,
                invalid: is("INVALID_REG"),
                future: is("FUTURE"),
                reserved: is("RESERVED") || is("MAINTENANCE"),
                completing: is("COMPLETING"),
                planned: is("PLANNED"),
                reboot_requested: is("REBOOT_REQUESTED"),
                // The second is for a job's own `--reboot`.
                rebooting: is("REBOOT_ISSUED") || is("POWERING_UP"),
            },
            name: self.name.try_into().ok()?,
            address: self.address,
            reason: self.reason,
            reason_by: self.reason_set_by_user.unwrap_or_default(),
            extra: self.extra,
            shape: Shape {
                sockets: self.sockets.max(1),
                cores_per_socket: self.cores.max(1),
                threads_per_core: self.threads.max(1),
                memory_mib: self.real_memory,
                gpus: gpus_in(&self.gres),
                tmp_disk_mib: self.temporary_disk,
            },
            features: self.active_features,
            allocated: Resources {
                cpus: self.alloc_cpus,
                memory_mib: self.alloc_memory,
                gpus: gpus_in(&self.gres_used).iter().fold(0, |sum, (_, count)| count.saturating_add(sum)),
            },
            last_busy: self.last_busy.finite().unwrap_or(0),
            slurmd_started: self.slurmd_start_time.finite().unwrap_or(0),
        })
    }
}
