//! Sorts a plan's actions by who carries them out.

use std::net::Ipv4Addr;

use oneburst_model::{CpuBind, Mark, PoolName, Subpool, VmId};
use oneburst_planner::Action;
use oneburst_slurm::{JobId, NodeChange, NodeName};

use super::supervisor::Reconfiguration;
use crate::provider::Request;
use crate::slurmctld::Change;

pub(super) enum Task<'a> {
    Cloud(Request),
    Slurm(Change<'a>),
    Reconfigure(Reconfiguration),
    EndRefresh(&'a PoolName),
    Evict { node: &'a NodeName, reason: &'a str },
    Requeue { job: JobId, node: &'a NodeName },
    Register(VmId),
    Export(VmId, Ipv4Addr),
    Unexport(VmId),
}

impl<'a> Task<'a> {
    /// Every action is named here, so that the compiler finds a new one.
    pub fn of(action: &'a Action) -> Self {
        let change_node = |node, change| Self::Slurm(Change::Node(node, change));
        match action {
            Action::Drain { node, mark } => change_node(node, NodeChange::Drain { reason: mark.reason() }),
            Action::Resume { node } => change_node(node, NodeChange::Resume),
            Action::Open { node, cpu_bind } => {
                change_node(node, NodeChange::Open { cpu_bind: cpu_bind.map(CpuBind::as_str) })
            }
            Action::Down { node } => change_node(node, NodeChange::Abandon { reason: Mark::Missing.reason() }),
            Action::Delete { node } => change_node(node, NodeChange::Delete),
            Action::RestorePlaceholder { node } => change_node(node, NodeChange::Future),
            Action::MoveReservation { reservation, nodes } => {
                Self::Slurm(Change::MoveReservation { name: reservation, nodes })
            }
            Action::Hasten { job } => Self::Slurm(Change::Hasten { job }),
            Action::Release { job } => Self::Slurm(Change::Release { job }),
            Action::ForgetNodes { job, nodes, missing } => Self::Slurm(Change::NamedNodes { job, nodes, missing }),
            Action::SetPreemptMode { partition, mode } => Self::Slurm(Change::PreemptMode { partition, mode }),
            Action::Free { job } => Self::Reconfigure(Reconfiguration::Free(*job)),
            Action::Learn { pool, cloud, learned } => {
                let subpool = Subpool { pool: pool.clone(), cloud: cloud.clone() };
                Self::Reconfigure(Reconfiguration::Learn(subpool, learned.clone()))
            }
            Action::SetPools { pools } => Self::Reconfigure(Reconfiguration::SetPools(pools.clone())),
            Action::EndRefresh { pool } => Self::EndRefresh(pool),
            Action::Evict { node, reason } => Self::Evict { node, reason },
            Action::Requeue { job, node } => Self::Requeue { job: *job, node },
            Action::Register { vm } => Self::Register(*vm),
            Action::Export { vm, address } => Self::Export(*vm, *address),
            Action::Unexport { vm } => Self::Unexport(*vm),
            Action::Grow { pool, cloud, from, to } => {
                Self::Cloud(Request::Grow { pool: pool.clone(), cloud: cloud.clone(), from: *from, to: *to })
            }
            Action::MarkReady { vm } => Self::Cloud(Request::MarkReady(*vm)),
            Action::Terminate { vm, hard } => Self::Cloud(Request::Terminate { vm: *vm, hard: *hard }),
            Action::PowerOff { vm } => Self::Cloud(Request::PowerOff(*vm)),
            Action::PowerOn { vm } => Self::Cloud(Request::PowerOn(*vm)),
            Action::Park { vm } => Self::Cloud(Request::Park(*vm)),
            Action::Suspend { vm } => Self::Cloud(Request::Suspend(*vm)),
            Action::Wake { vm } => Self::Cloud(Request::Wake(*vm)),
            Action::Discard { cloud, id } => Self::Cloud(Request::Discard { cloud: cloud.clone(), id: *id }),
            Action::UpdateRecord { vm } => Self::Cloud(Request::UpdateRecord(*vm)),
        }
    }
}
