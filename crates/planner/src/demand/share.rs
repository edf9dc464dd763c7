//! Shares a job's tasks and GPUs out among nodes, one node at a time.

use oneburst_model::Time;
use oneburst_slurm::{Constraint, Request, Resources, Shape};

use super::capacity_index::Capacity;
use super::fit::Fit;

/// Slurm plans with this for a job that has no time limit.
const A_YEAR_IN_MINUTES: u64 = 365 * 24 * 60;

pub(super) fn end_of(request: &Request, start: Time) -> u64 {
    start.secs() + request.least_minutes().unwrap_or(A_YEAR_IN_MINUTES) * 60
}

/// One of the ways in which a request leaves Slurm a choice.
#[derive(Clone, Copy)]
pub(super) struct Variant<'a> {
    pub fit: Fit<'a>,
    /// The job's constraint, or its preference.
    pub constraint: &'a Constraint,
    /// Of `[a|b]`, the one that all nodes are to have.
    pub alternative: Option<&'a Constraint>,
    /// One of the request's `node_counts`.
    pub nodes: Option<u32>,
}

/// A job, or a part of one that needs nodes of its own, with what is still to be placed.
#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    pub fit: Fit<'a>,
    /// What its nodes must meet: the job's constraint, the chosen alternative, and a counted feature.
    constraints: [Option<&'a Constraint>; 3],
    /// When it would end if it started now.
    end: u64,
    tasks: u32,
    gpus: u32,
    least_nodes: u32,
    most_nodes: u32,
}

impl<'a> Part<'a> {
    /// Splits a request by its counted features (`[a*2&b*1]`). The nodes that it names are already provided for.
    pub fn of(Variant { fit, constraint, alternative, nodes }: Variant<'a>, now: Time) -> Vec<Self> {
        let request = fit.request;
        // Every node has at least one of the job's tasks, and one of its GPUs.
        let limits = [
            nodes.or(request.max_nodes),
            fit.partition_max_nodes(),
            fit.most_nodes,
            Some(request.tasks.max(request.min_nodes)).filter(|_| request.has_exact_tasks),
            Some(request.gpus.per_job).filter(|gpus| *gpus > 0),
        ];
        let mut rest = Self {
            fit,
            constraints: [Some(constraint), alternative, None],
            end: end_of(request, now),
            tasks: request.tasks,
            gpus: request.gpus.per_job,
            least_nodes: nodes.unwrap_or(request.min_nodes),
            most_nodes: limits.into_iter().flatten().min().unwrap_or(u32::MAX),
        };
        rest.split_off(request.required_nodes.len() as u32);
        let counted = |(feature, nodes)| Self {
            constraints: [Some(constraint), alternative, Some(feature)],
            ..rest.split_off(nodes)
        };
        let mut parts: Vec<_> = constraint.counted().into_iter().map(counted).collect();
        parts.push(rest);
        parts
    }

    fn split_off(&mut self, nodes: u32) -> Self {
        let share =
            |total: u32| (u64::from(total) * u64::from(nodes) / u64::from(self.least_nodes.max(nodes).max(1))) as u32;
        let most_nodes = nodes.min(self.most_nodes);
        let part = Self { tasks: share(self.tasks), gpus: share(self.gpus), least_nodes: nodes, most_nodes, ..*self };
        self.advance(nodes, part.tasks, part.gpus);
        part
    }

    fn advance(&mut self, nodes: u32, tasks: u32, gpus: u32) {
        self.tasks = self.tasks.saturating_sub(tasks);
        self.gpus = self.gpus.saturating_sub(gpus);
        self.least_nodes = self.least_nodes.saturating_sub(nodes);
        self.most_nodes = self.most_nodes.saturating_sub(nodes);
    }

    pub fn is_placed(&self) -> bool {
        self.tasks == 0 && self.gpus == 0 && self.least_nodes == 0
    }

    /// Whether it may have several nodes, but not any number.
    pub fn has_a_node_limit(&self) -> bool {
        (2..u32::MAX / 2).contains(&self.most_nodes)
    }

    pub fn suits(&self, shape: &Shape, features: &[String]) -> bool {
        self.fit.suits(shape) && self.constraints.iter().flatten().all(|constraint| constraint.allows(features))
    }

    /// The least that the next node must have left, so that the rest can still fit on the nodes allowed.
    pub fn least(&self, shape: &Shape) -> Option<Capacity> {
        let Request { tasks, tasks_per_node, max_nodes, .. } = *self.fit.request;
        // Slurm passes over a `--ntasks-per-node` that the job's own nodes could never meet.
        let can_be_met = |each: &u32| max_nodes.is_none_or(|nodes| each.saturating_mul(nodes) >= tasks);
        let most_tasks = tasks_per_node.filter(can_be_met).unwrap_or(u32::MAX);
        let (tasks, gpus) = self.even_share().filter(|(tasks, _)| *tasks <= most_tasks)?;
        let free = self.needs(shape, tasks.max(self.fit.least_tasks()), gpus)?;
        Some(Capacity { free, whole: self.fit.needs_an_empty_node(), until: self.end })
    }

    /// What must be free for that share: its cost, and the CPUs that the partition may not use.
    fn needs(&self, shape: &Shape, tasks: u32, gpus: u32) -> Option<Resources> {
        let cost = self.fit.cost(shape, tasks, gpus)?;
        Some(Resources { cpus: (cost.cpus + self.fit.barred_cpus(shape)).max(self.fit.least_free_cpus(shape)), ..cost })
    }

    /// Puts as much as fits on a node whose room covers `least`. Returns what is left of it, and what the job is charged.
    pub fn take(&mut self, shape: &Shape, room: Capacity) -> (Capacity, Resources) {
        let request = self.fit.request;
        let (tasks, gpus) = self.even_share().unwrap_or_default();
        let fits = |tasks, gpus| self.needs(shape, tasks, gpus).is_some_and(|need| room.free.covers(need));
        // Each node that the job must still have needs a task of it, and a GPU.
        let later = self.least_nodes.saturating_sub(1);
        let tasks_for = |gpus: u32| tasks.max(gpus.saturating_mul(request.gpus.tasks_per_gpu));
        let gpus = largest(gpus, self.gpus.saturating_sub(later), |gpus| fits(tasks_for(gpus), gpus));
        let most_tasks = match request.gpus.tasks_per_gpu {
            0 => self.tasks.saturating_sub(later).min(request.tasks_per_node.unwrap_or(u32::MAX)),
            _ => tasks_for(gpus.max(request.gpus.per_node)),
        };
        let tasks = largest(tasks, most_tasks, |tasks| fits(tasks, gpus));
        let cost = self.fit.cost(shape, tasks, gpus).unwrap_or(room.free);
        let free = if self.fit.is_exclusive() { Resources::default() } else { room.free.less(cost) };
        self.advance(1, tasks, gpus);
        (Capacity { free, whole: false, ..room }, self.fit.charge(shape, tasks, cost))
    }

    fn even_share(&self) -> Option<(u32, u32)> {
        let (nodes, asked) = (Some(self.most_nodes).filter(|nodes| *nodes > 0)?, &self.fit.request.gpus);
        let gpus = self.gpus.div_ceil(nodes).max((asked.per_job > 0).into());
        Some((self.tasks.div_ceil(nodes).max(1).max(gpus.saturating_mul(asked.tasks_per_gpu)), gpus))
    }
}

/// The largest number up to `most` that fits, given that `least` does.
fn largest(mut least: u32, mut most: u32, fits: impl Fn(u32) -> bool) -> u32 {
    while least < most {
        let middle = least + (most - least).div_ceil(2);
        if fits(middle) { least = middle } else { most = middle - 1 }
    }
    least
}
