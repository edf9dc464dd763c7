//! Slurm shows that a limit of an association or a QOS holds a job back only once a node exists.
//!
//! So while there is none, VMs are booted only for the jobs that are surely within every limit. The others get one VM
//! between them, if none is coming anyway, and Slurm's own reasons decide from then on.

use oneburst_slurm::{AccountingLimit, Amounts, Memory, Request};

use crate::snapshot::Queue;

pub(super) struct HiddenLimits<'a> {
    queue: &'a Queue,
    /// Each limit, and what is left of it. With no node, no job has any.
    left: Vec<(&'a AccountingLimit, Amounts)>,
}

impl<'a> HiddenLimits<'a> {
    pub fn new(queue: &'a Queue, has_nodes: bool) -> Self {
        let limits = queue.accounting_limits.iter().filter(|_| !has_nodes);
        Self { queue, left: limits.map(|limit| (limit, limit.together)).collect() }
    }

    pub fn may_hold_back(&self, request: &Request) -> bool {
        let is_exceeded = |limit: &AccountingLimit, left: Amounts| {
            let is_too_long = limit.max_minutes.zip(request.least_minutes()).is_some_and(|(most, asked)| asked > most);
            limit.has_others || is_too_long || [left, limit.each_job].iter().any(|it| it.less(usage(request)).is_none())
        };
        self.left.iter().any(|(limit, left)| holds(self.queue, limit, request) && is_exceeded(limit, *left))
    }

    pub fn admit(&mut self, request: &Request) {
        for (_, left) in self.left.iter_mut().filter(|(limit, _)| holds(self.queue, limit, request)) {
            *left = left.less(usage(request)).unwrap_or_default();
        }
    }
}

fn holds(queue: &Queue, limit: &AccountingLimit, request: &Request) -> bool {
    let partitions = queue.partitions.iter().filter(|partition| request.partitions.contains(&partition.name));
    limit.holds_for(&request.owner, &partitions.filter_map(|it| it.qos.as_deref()).collect::<Vec<_>>())
}

fn usage(request: &Request) -> Amounts {
    let (nodes, tasks, asked) = (u64::from(request.min_nodes), u64::from(request.tasks), &request.gpus);
    let cpus = tasks * u64::from(request.cpus_per_task);
    let gpus = (u64::from(asked.per_node) * nodes).max(u64::from(asked.per_task) * tasks).max(asked.per_job.into());
    let memory_mib = match request.memory {
        Memory::PerNode(mib) => mib.saturating_mul(nodes),
        Memory::PerCpu(mib) => mib.saturating_mul(cpus),
        Memory::PerGpu(mib) => mib.saturating_mul(gpus),
        Memory::WholeNode => 0,
    };
    Amounts { jobs: 1, nodes, cpus, gpus, memory_mib }
}
