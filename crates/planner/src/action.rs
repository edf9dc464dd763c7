//! What a plan can ask for, and what can come of it.

use core::net::Ipv4Addr;
use std::collections::BTreeSet;
use std::fmt;

use oneburst_model::cloud::{Listing, Place};
use oneburst_model::{CloudName, CpuBind, Mark, Moment, PoolName, Subpool, Time, VmId, count, printable};
use oneburst_slurm::{JobHandle, JobId, NamedNodes, NodeName, Shape};
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Step {
    #[serde(flatten)]
    pub action: Action,
    pub reason: String,
    /// Where the VM is that the action is about.
    #[serde(flatten)]
    pub place: Option<Place>,
    /// The action in words.
    #[serde(skip)]
    pub what: String,
}

impl Step {
    pub fn new(action: Action, reason: impl Into<String>) -> Self {
        Self { what: action.to_string(), action, reason: reason.into(), place: None }
    }

    /// Names the step's VM as its cloud does.
    pub(crate) fn locate(&mut self, cloud: &Listing) {
        if let Some(vm) = self.action.vm() {
            self.place = cloud.place_of(vm).cloned();
            self.what = self.action.in_words(Some(cloud));
        }
    }
}

/// The hardware of a pool's VMs, and the VM that showed it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct LearnedShape {
    pub shape: Shape,
    pub from: VmId,
}

/// One thing for the agent to do. Its JSON is what `oneburst events` and `oneburst plan` print.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(tag = "action", rename_all = "kebab-case")]
pub enum Action {
    Drain {
        node: NodeName,
        mark: Mark,
    },
    Resume {
        node: NodeName,
    },
    /// Lets a node that has just joined take jobs.
    Open {
        node: NodeName,
        #[serde(skip)]
        cpu_bind: Option<CpuBind>,
    },
    MoveReservation {
        reservation: String,
        nodes: Vec<String>,
    },
    /// Sets a node down, which requeues its jobs.
    Down {
        node: NodeName,
    },
    /// Drains a node and sets it down for good, since its record is from before its VM's last boot.
    Evict {
        node: NodeName,
        /// The reason that Slurm is to show.
        #[serde(skip)]
        reason: String,
    },
    Delete {
        node: NodeName,
    },
    RestorePlaceholder {
        node: NodeName,
    },
    Hasten {
        job: JobHandle,
    },
    Release {
        job: JobHandle,
    },
    /// Requeues a job whose launch or script is missing from the node, or cancels it if it cannot be requeued.
    Requeue {
        job: JobId,
        node: NodeName,
    },
    /// Ends a job's wait for nodes that have been deleted.
    Free {
        job: JobId,
    },
    /// Takes retired nodes out of those that a waiting job requires or excludes, or lets it onto VMs with GPUs.
    ForgetNodes {
        job: JobHandle,
        #[serde(skip)]
        nodes: NamedNodes,
        /// Those that have been deleted already.
        #[serde(skip)]
        missing: Vec<NodeName>,
    },
    /// Cancels the jobs whose `srun` or `salloc` ran on a login node that has ended or rebooted.
    CancelInteractive {
        host: NodeName,
        /// A later job is from the login node's next boot, or from its successor.
        #[serde(skip)]
        submitted_by: Time,
    },
    SetPreemptMode {
        partition: String,
        mode: String,
    },
    Learn {
        pool: PoolName,
        /// Set where the pool's VMs can differ from one cloud to the next.
        #[serde(skip_serializing_if = "Option::is_none")]
        cloud: Option<CloudName>,
        #[serde(flatten)]
        learned: LearnedShape,
    },
    EndRefresh {
        pool: PoolName,
    },
    /// Marks the order of `oneburst pool retry` as carried out. The plan's memory has no failure of the pool.
    EndBackOff {
        pool: PoolName,
    },
    /// Chooses the pools that Slurm is configured with.
    SetPools {
        pools: BTreeSet<PoolName>,
    },
    /// Lets a VM mount the controller's `/home`.
    Export {
        vm: VmId,
        address: Ipv4Addr,
    },
    /// Tells a worker to start slurmd, or to restart it, which makes it register with slurmctld.
    Register {
        vm: VmId,
    },
    /// Takes away a VM's right to mount the controller's `/home`.
    Unexport {
        vm: VmId,
    },
    /// Takes `/home` from a VM that may still run its jobs, and shuts it out of the cluster until it has booted again.
    Fence {
        vm: VmId,
    },
    /// Asks for `to - from` more VMs, provided that the pool still has `from`.
    Grow {
        pool: PoolName,
        #[serde(skip_serializing_if = "Option::is_none")]
        cloud: Option<CloudName>,
        from: u32,
        to: u32,
    },
    /// Tells the provider to stop waiting for a VM to report.
    MarkReady {
        vm: VmId,
    },
    Terminate {
        vm: VmId,
        hard: bool,
    },
    /// Terminates a VM that is in no pool, by the cloud's own id.
    Discard {
        cloud: CloudName,
        #[serde(rename = "cloud_vm")]
        id: u32,
    },
    /// Writes a VM's context and attributes anew, as after a change of the controller's address.
    UpdateRecord {
        vm: VmId,
    },
    PowerOff {
        vm: VmId,
    },
    PowerOn {
        vm: VmId,
    },
    /// Tells a VM to stay out of the cluster.
    Park {
        vm: VmId,
    },
    Suspend {
        vm: VmId,
    },
    /// Lets a parked VM join again, and resumes it if it is off.
    Wake {
        vm: VmId,
    },
}

impl Action {
    /// The action's name in the JSON: `drain`, `grow` and so on.
    pub fn kind(&self) -> String {
        serde_json::json!(self)["action"].as_str().unwrap_or_default().to_owned()
    }

    /// Whether the provider is asked to change a VM that exists. Such a request is withdrawn when its reason goes. A
    /// `Grow` need not be: the provider checks, just before it sends one, that the pool is as it was.
    pub fn changes_a_vm(&self) -> bool {
        matches!(
            self,
            Self::MarkReady { .. }
                | Self::Terminate { .. }
                | Self::Discard { .. }
                | Self::UpdateRecord { .. }
                | Self::PowerOff { .. }
                | Self::PowerOn { .. }
                | Self::Park { .. }
                | Self::Suspend { .. }
                | Self::Wake { .. }
        )
    }

    /// The VM of a pool that the action is about.
    pub fn vm(&self) -> Option<VmId> {
        let (Self::Export { vm, .. }
        | Self::Register { vm }
        | Self::UpdateRecord { vm }
        | Self::Unexport { vm }
        | Self::Fence { vm }
        | Self::MarkReady { vm }
        | Self::Terminate { vm, .. }
        | Self::PowerOff { vm }
        | Self::PowerOn { vm }
        | Self::Park { vm }
        | Self::Suspend { vm }
        | Self::Wake { vm }) = self
        else {
            return None;
        };
        Some(*vm)
    }

    pub(crate) fn in_words(&self, cloud: Option<&Listing>) -> String {
        match self.vm().zip(cloud) {
            Some((vm, cloud)) => self.to_string().replacen(&format!("VM {vm}"), &cloud.name_of(vm), 1),
            None => self.to_string(),
        }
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
            Self::Evict { node, .. } => write!(f, "evict node {node}"),
            Self::Requeue { job, .. } => write!(f, "requeue job {job}"),
            Self::Export { vm, address } => write!(f, "export /home to VM {vm} at {address}"),
            Self::Register { vm } => write!(f, "tell VM {vm} to register with Slurm"),
            Self::Discard { cloud, id } => write!(f, "terminate VM {id} of cloud {cloud} hard"),
            Self::Delete { node } => write!(f, "delete node {node}"),
            Self::RestorePlaceholder { node } => write!(f, "put placeholder {node} back"),
            Self::Hasten { job } => write!(f, "let job {job} start now"),
            Self::Release { job } => write!(f, "release job {job}"),
            Self::Free { job } => write!(f, "free job {job}"),
            Self::ForgetNodes { job, nodes, .. } if nodes.required.is_none() && nodes.excluded.is_none() => {
                write!(f, "let job {job} run on VMs with GPUs")
            }
            Self::ForgetNodes { job, .. } => write!(f, "let job {job} do without the retired nodes that it names"),
            Self::CancelInteractive { host, .. } => write!(f, "cancel any job whose srun or salloc ran on {host}"),
            Self::SetPreemptMode { partition, mode } => write!(f, "set PreemptMode of partition {partition} to {mode}"),
            Self::Learn { pool, cloud, learned } => {
                write!(f, "take {} as the shape of {}", learned.shape.summary(), subpool(pool, cloud).in_words())
            }
            Self::EndRefresh { pool } => write!(f, "end the refresh of pool {pool}"),
            Self::EndBackOff { pool } => write!(f, "end the back-off of pool {pool}"),
            Self::SetPools { pools } if pools.is_empty() => write!(f, "configure Slurm with no pool"),
            Self::SetPools { pools } => {
                let names: Vec<_> = pools.iter().map(PoolName::as_str).collect();
                write!(f, "configure Slurm with {} ({})", count(names.len(), "pool"), names.join(", "))
            }
            Self::Unexport { vm } => write!(f, "stop exporting /home to VM {vm}"),
            Self::Fence { vm } => write!(f, "fence VM {vm}"),
            Self::Grow { pool, cloud, from, to } => {
                write!(f, "ask for {} of {}", count(to - from, "VM"), subpool(pool, cloud).in_words())
            }
            Self::MarkReady { vm } => write!(f, "mark VM {vm} READY"),
            Self::Terminate { vm, hard } => write!(f, "terminate VM {vm}{}", if *hard { " hard" } else { "" }),
            Self::UpdateRecord { vm } => write!(f, "update the cloud's record of VM {vm}"),
            Self::PowerOff { vm } => write!(f, "power off VM {vm}"),
            Self::PowerOn { vm } => write!(f, "resume VM {vm}"),
            Self::Park { vm } => write!(f, "park VM {vm}"),
            Self::Suspend { vm } => write!(f, "suspend VM {vm}"),
            Self::Wake { vm } => write!(f, "wake VM {vm}"),
        }
    }
}

pub(crate) fn subpool(pool: &PoolName, cloud: &Option<CloudName>) -> Subpool {
    Subpool { pool: pool.clone(), cloud: cloud.clone() }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.what, self.reason)
    }
}

/// What came of a step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Slurm or the cloud has done it, or has taken it on.
    Done,
    /// It was refused, or could not be done, for this cause.
    Failed(String),
    /// It was sent and no answer came, so it may have been done.
    Unknown(String),
    /// It was not sent, since the world had changed by its turn.
    Skipped(String),
}

impl Outcome {
    /// The word for it in events and metrics.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Failed(_) => "failed",
            Self::Unknown(_) => "unknown",
            Self::Skipped(_) => "skipped",
        }
    }

    pub fn cause(&self) -> Option<&str> {
        match self {
            Self::Done => None,
            Self::Failed(cause) | Self::Unknown(cause) | Self::Skipped(cause) => Some(cause),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct StepResult {
    pub action: Action,
    pub outcome: Outcome,
    /// When the plan that asked for the step was made.
    pub planned_at: Moment,
    pub ended_at: Moment,
}
