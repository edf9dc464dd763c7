//! Works out how much of a job each node would take, as Slurm's cons_tres does with whole cores.

use oneburst_model::Time;
use oneburst_slurm::{Constraint, Memory, Request, Resources, Shape};

use super::capacity_index::Capacity;

/// Slurm plans with this for a job that has no time limit.
const A_YEAR_IN_MINUTES: u64 = 365 * 24 * 60;

pub(super) fn end_of(request: &Request, start: Time) -> u64 {
    start.secs() + request.minutes.unwrap_or(A_YEAR_IN_MINUTES) * 60
}

/// A job, or a part of one that needs nodes of its own, with what is still to be placed.
#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    pub request: &'a Request,
    /// What its nodes must meet besides the job's constraint: the chosen alternative, and a counted feature.
    pub also: [Option<&'a Constraint>; 2],
    /// When it would end if it started now.
    end: u64,
    tasks: u32,
    gpus: u32,
    least_nodes: u32,
    most_nodes: u32,
}

impl<'a> Part<'a> {
    /// Splits a request by its counted features (`[a*2&b*1]`). `placed` nodes of it are already provided for.
    pub fn of(request: &'a Request, alternative: Option<&'a Constraint>, placed: u32, now: Time) -> Vec<Self> {
        let mut rest = Self {
            request,
            also: [alternative, None],
            end: end_of(request, now),
            tasks: request.tasks,
            gpus: request.gpus.per_job,
            least_nodes: request.min_nodes,
            most_nodes: request.max_nodes.unwrap_or(u32::MAX),
        };
        rest.split_off(placed);
        let counted = request.constraint.iter().flat_map(Constraint::counted);
        let mut parts: Vec<_> = counted
            .map(|(feature, nodes)| Self { also: [alternative, Some(feature)], ..rest.split_off(nodes) })
            .collect();
        parts.push(rest);
        parts
    }

    fn split_off(&mut self, nodes: u32) -> Self {
        let share =
            |total: u32| (u64::from(total) * u64::from(nodes) / u64::from(self.least_nodes.max(nodes).max(1))) as u32;
        let part =
            Self { tasks: share(self.tasks), gpus: share(self.gpus), least_nodes: nodes, most_nodes: nodes, ..*self };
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

    pub fn suits(&self, shape: &Shape, features: &[String]) -> bool {
        let gpus = &self.request.gpus;
        (!gpus.any() || shape.gpu_count(gpus.kind.as_ref()) > 0)
            && self.request.constraint.as_ref().is_some_and(|constraint| constraint.allows(features))
            && self.also.iter().flatten().all(|constraint| constraint.allows(features))
    }

    /// The least that the next node must have left, so that the rest can still fit on the nodes allowed.
    pub fn least(&self, shape: &Shape) -> Option<Capacity> {
        let (tasks, gpus) = self.even_share()?;
        let whole = self.request.exclusive || self.request.memory == Memory::WholeNode;
        Some(Capacity { free: self.cost(shape, tasks, gpus)?, whole, until: self.end })
    }

    /// Puts as much as fits on a node whose room covers `least`, and returns what is left of it.
    pub fn take(&mut self, shape: &Shape, room: Capacity) -> Capacity {
        let (tasks, gpus) = self.even_share().unwrap_or_default();
        let fits = |tasks, gpus| self.cost(shape, tasks, gpus).is_some_and(|cost| room.free.covers(cost));
        // Each node that the job must still have needs a task of it, and a GPU.
        let later = self.least_nodes.saturating_sub(1);
        let gpus = largest(gpus, self.gpus.saturating_sub(later), |gpus| fits(tasks, gpus));
        let most_tasks = self.tasks.saturating_sub(later).min(self.request.tasks_per_node.unwrap_or(u32::MAX));
        let tasks = largest(tasks, most_tasks, |tasks| fits(tasks, gpus));
        let cost = self.cost(shape, tasks, gpus).filter(|_| !self.request.exclusive).unwrap_or(room.free);
        self.advance(1, tasks, gpus);
        Capacity { free: room.free.less(cost), whole: false, ..room }
    }

    fn even_share(&self) -> Option<(u32, u32)> {
        let nodes = Some(self.most_nodes).filter(|nodes| *nodes > 0)?;
        Some((self.tasks.div_ceil(nodes).max(1), self.gpus.div_ceil(nodes).max((self.request.gpus.per_job > 0).into())))
    }

    /// `None` if no node of this shape has the GPUs of the right type.
    fn cost(&self, shape: &Shape, tasks: u32, job_gpus: u32) -> Option<Resources> {
        let request = self.request;
        let gpus = job_gpus.max(request.gpus.per_node).max(request.gpus.per_task.saturating_mul(tasks));
        let asked = tasks.saturating_mul(request.cpus_per_task).max(gpus.saturating_mul(request.gpus.cpus_per_gpu));
        let threads = shape.threads_per_core;
        let cores =
            asked.max(request.min_cpus_per_node).div_ceil(if request.one_thread_per_core { 1 } else { threads });
        let cpus = cores.saturating_mul(threads);
        let memory_mib = match request.memory {
            Memory::PerNode(mib) => mib,
            Memory::PerCpu(mib) => mib.saturating_mul(if request.one_thread_per_core { cores } else { cpus }.into()),
            Memory::PerGpu(mib) => mib.saturating_mul(gpus.into()),
            Memory::WholeNode => shape.memory_mib,
        };
        (gpus <= shape.gpu_count(request.gpus.kind.as_ref())).then_some(Resources { cpus, memory_mib, gpus })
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
