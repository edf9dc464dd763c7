//! What some of a job's tasks take from one node, as Slurm's cons_tres counts it.
//!
//! `make test-differential` holds these rules to real Slurm.

use oneburst_slurm::{Layout, Memory, Partition, QosOptions, Request, Resources, Scheduling, Selection, Shape, Unit};

use crate::snapshot::Queue;

/// A request, under the rules of one of its partitions and one of its QOS.
#[derive(Clone, Copy)]
pub(super) struct Fit<'a> {
    pub request: &'a Request,
    pub partition: &'a Partition,
    pub qos: &'a str,
    pub qos_options: QosOptions,
    /// The most nodes that the limits of its association and QOS let it have.
    pub most_nodes: Option<u32>,
    selection: Selection,
    default_memory: Memory,
}

impl<'a> Fit<'a> {
    pub fn new(request: &'a Request, partition: &'a Partition, scheduling: &Scheduling) -> Self {
        let selection = partition.selection.unwrap_or(scheduling.selection);
        let default_memory = partition.default_memory.unwrap_or(scheduling.default_memory);
        Self {
            request,
            partition,
            qos: "",
            qos_options: QosOptions::default(),
            most_nodes: None,
            selection,
            default_memory,
        }
    }

    pub fn under(self, qos: &'a str, queue: &Queue) -> Self {
        Self { qos, qos_options: queue.accounting_limits.options_of(qos), ..self }
    }

    pub fn on_at_most(self, most_nodes: Option<u32>) -> Self {
        Self { most_nodes, ..self }
    }

    /// A QOS can waive the partition's `MaxNodes`, but only for a job that has a limit of its own.
    pub fn partition_max_nodes(&self) -> Option<u32> {
        let is_waived = self.qos_options.waives_max_nodes && self.request.max_nodes.is_some();
        if is_waived { None } else { self.partition.max_nodes }
    }

    pub fn is_exclusive(&self) -> bool {
        self.request.exclusive || self.partition.exclusive
    }

    /// Whether the job can only have nodes that are on a switch, as no VM is.
    pub fn needs_a_switch(&self, scheduling: &Scheduling) -> bool {
        self.request.asks_for_switches && scheduling.has_switches && !self.partition.picks_least_loaded
    }

    /// Whether the job can only start on a node that has no other.
    pub fn needs_an_empty_node(&self) -> bool {
        self.is_exclusive() || (self.selection.counts_memory && self.memory() == Memory::WholeNode)
    }

    /// What the job would have in this partition, if it had no memory for its GPUs.
    fn own_or_default_memory(&self) -> Memory {
        if self.request.has_default_memory { self.default_memory } else { self.request.memory }
    }

    fn memory(&self) -> Memory {
        if matches!(self.request.memory, Memory::PerGpu(_)) {
            self.request.memory
        } else {
            self.own_or_default_memory()
        }
    }

    /// Whether the partition's `MaxMemPerNode` turns the job away. Slurm goes by a guess at its CPUs on one node.
    pub fn asks_too_much_memory(&self) -> bool {
        let Request { tasks, max_nodes, tasks_per_node, cpus_per_task, min_cpus_per_node, .. } = *self.request;
        let tasks = tasks_per_node.unwrap_or(1).max(max_nodes.map_or(1, |nodes| tasks.div_ceil(nodes)));
        let asked = match self.own_or_default_memory() {
            Memory::PerNode(mib) => mib,
            Memory::PerCpu(mib) => {
                mib.saturating_mul(tasks.saturating_mul(cpus_per_task).max(min_cpus_per_node).into())
            }
            Memory::PerGpu(_) | Memory::WholeNode => 0,
        };
        self.partition.max_memory_per_node_mib.is_some_and(|most| asked > most)
    }

    /// Whether a node of this shape can have any part of the job.
    pub fn suits(&self, shape: &Shape) -> bool {
        let Request { layout, gpus, .. } = self.request;
        let threads_of_a_socket = shape.cores_per_socket * shape.threads_per_core;
        let named_memory = if let Memory::PerNode(mib) | Memory::PerCpu(mib) = self.memory() { mib } else { 0 };
        layout.min_sockets <= Some(shape.sockets)
            && layout.min_cores_per_socket <= Some(self.usable_cores_per_socket(shape))
            && self.least_free_cpus(shape) <= self.usable_cores(shape) * shape.threads_per_core
            && layout.threads_per_core <= Some(shape.threads_per_core)
            && layout.tasks_per_socket <= Some(threads_of_a_socket)
            && self.request.tmp_disk_mib <= shape.tmp_disk_mib
            && named_memory <= shape.memory_mib
            && (!gpus.any() || shape.gpu_count(gpus.kind.as_ref()) > 0)
            && (gpus.per_socket == 0 || self.gpus_for_sockets(shape) > 0)
    }

    /// Slurm gives `--gpus-per-socket` on each socket that the job asks for and that has so many. A node's record does
    /// not say where its GPUs are, so they are taken to be spread evenly.
    fn gpus_for_sockets(&self, shape: &Shape) -> u32 {
        let (each, gpus) = (self.request.gpus.per_socket, shape.gpu_count(self.request.gpus.kind.as_ref()));
        let sockets = gpus.saturating_sub(each.saturating_sub(1).saturating_mul(shape.sockets)).min(shape.sockets);
        each * sockets.min(self.request.layout.min_sockets.unwrap_or(1))
    }

    /// The tasks that a node must have room for, even if fewer are left to place.
    pub fn least_tasks(&self) -> u32 {
        let Request { tasks_per_node, layout, .. } = self.request;
        tasks_per_node.or(layout.tasks_per_socket).or(layout.tasks_per_core).unwrap_or(1)
    }

    /// The sockets and cores that a job demands of a node must be free, though it may take fewer.
    pub fn least_free_cpus(&self, shape: &Shape) -> u32 {
        let Layout { min_sockets, min_cores_per_socket, .. } = self.request.layout;
        min_sockets
            .unwrap_or(1)
            .saturating_mul(min_cores_per_socket.unwrap_or(1))
            .saturating_mul(shape.threads_per_core)
    }

    /// The CPUs that the partition's limits keep its jobs from having, all together.
    pub fn barred_cpus(&self, shape: &Shape) -> u32 {
        let by_sockets = shape.sockets * self.usable_cores_per_socket(shape) * shape.threads_per_core;
        let by_node =
            self.partition.max_cpus_per_node.map_or(u32::MAX, |it| it.next_multiple_of(shape.threads_per_core));
        if self.is_exclusive() || self.selection.unit == Unit::Socket {
            0
        } else {
            shape.cpus() - by_sockets.min(by_node)
        }
    }

    fn usable_cores_per_socket(&self, shape: &Shape) -> u32 {
        shape.cores_per_socket.min(self.partition.max_cpus_per_socket.unwrap_or(u32::MAX) / shape.threads_per_core)
    }

    /// How many threads of each core count as the job's CPUs.
    fn usable_threads(&self, shape: &Shape) -> u32 {
        let Request { layout, cpus_per_task, .. } = self.request;
        let for_tasks = layout.tasks_per_core.map(|tasks| tasks.saturating_mul(*cpus_per_task));
        [layout.threads_per_core, for_tasks].into_iter().flatten().fold(shape.threads_per_core, u32::min)
    }

    /// What `tasks` take, with `job_gpus` of those that the job asks for as a whole. `None` if no node of this shape
    /// may have them.
    pub fn cost(&self, shape: &Shape, tasks: u32, job_gpus: u32) -> Option<Resources> {
        let (asked, usable) = (&self.request.gpus, shape.gpu_count(self.request.gpus.kind.as_ref()));
        let for_tasks = if asked.tasks_per_gpu > 0 { tasks.div_ceil(asked.tasks_per_gpu) } else { 0 };
        let gpus = job_gpus.max(asked.per_node).max(asked.per_task.saturating_mul(tasks)).max(for_tasks);
        let gpus = if asked.per_socket > 0 { gpus.max(self.gpus_for_sockets(shape)) } else { gpus };
        let gpus = Some(gpus).filter(|gpus| *gpus <= usable)?;
        // A job that has the node to itself gets every GPU, and must have the CPUs and the memory for each.
        let gpus = if self.is_exclusive() && asked.any() { usable } else { gpus };
        let cores = self.cores(shape, tasks, gpus)?;
        let cores = if self.is_exclusive() { self.usable_cores(shape) } else { cores };
        let for_gpus = asked.memory_mib.saturating_mul(gpus.into());
        let counted_cpus = match self.selection.unit {
            Unit::Cpu if !self.is_exclusive() => self.asked_cpus(tasks, gpus),
            _ => cores * self.request.layout.threads_per_core.unwrap_or(shape.threads_per_core),
        };
        let memory_mib = match self.memory() {
            _ if !self.selection.counts_memory => 0,
            Memory::PerNode(mib) => mib.max(for_gpus),
            Memory::PerCpu(mib) => mib.saturating_mul(counted_cpus.into()).max(for_gpus),
            Memory::PerGpu(mib) => mib.saturating_mul(gpus.into()),
            Memory::WholeNode => shape.memory_mib.max(for_gpus),
        };
        Some(Resources { cpus: cores * shape.threads_per_core, memory_mib, gpus })
    }

    /// What Slurm's accounting charges for `tasks` that have this `cost`.
    pub fn charge(&self, shape: &Shape, tasks: u32, cost: Resources) -> Resources {
        if self.is_exclusive() {
            Resources { gpus: shape.gpu_count(None), ..cost }
        } else if self.selection.unit == Unit::Cpu {
            Resources { cpus: self.asked_cpus(tasks, cost.gpus), ..cost }
        } else {
            cost
        }
    }

    fn usable_cores(&self, shape: &Shape) -> u32 {
        let layout = &self.request.layout;
        let for_the_system = layout.system_cores.or(layout.system_threads.map(|it| it / shape.threads_per_core));
        (shape.sockets * self.usable_cores_per_socket(shape)).saturating_sub(for_the_system.unwrap_or(0))
    }

    fn asked_cpus(&self, tasks: u32, gpus: u32) -> u32 {
        let for_gpus = gpus.saturating_mul(self.request.gpus.cpus_per_gpu);
        tasks.saturating_mul(self.request.cpus_per_task).max(for_gpus).max(self.request.min_cpus_per_node)
    }

    /// The cores that Slurm allocates. A core is never shared between jobs.
    fn cores(&self, shape: &Shape, tasks: u32, gpus: u32) -> Option<u32> {
        let Request { layout, cpus_per_task, .. } = *self.request;
        let threads = self.usable_threads(shape);
        let cpus = self.asked_cpus(tasks, gpus);
        let apart = tasks.saturating_mul(cpus_per_task.div_ceil(threads));
        let cores = cpus.div_ceil(threads).max(if layout.tasks_per_core == Some(1) { apart } else { 0 });

        let per_socket = self.usable_cores_per_socket(shape).max(1);
        let sockets = cores.div_ceil(per_socket).max(layout.tasks_per_socket.map_or(1, |each| tasks.div_ceil(each)));
        let near_gpus = shape.gpu_count(None).min(shape.sockets);
        let usable_sockets =
            if self.request.gpus.enforces_binding && gpus > 0 { gpus.min(near_gpus) } else { shape.sockets };
        let limited_cpus = if self.is_exclusive() { self.usable_cores(shape) * shape.threads_per_core } else { cpus };
        let fits = cores <= self.usable_cores(shape)
            && cpus.saturating_add(layout.system_threads.unwrap_or(0)) <= shape.cpus()
            && sockets <= usable_sockets
            && self.partition.max_cpus_per_node.is_none_or(|most| limited_cpus <= most);
        // Slurm deals the cores of one-CPU tasks round all the sockets.
        let is_dealt = cpus_per_task == 1 && layout.tasks_per_socket.is_none() && gpus == 0;
        let sockets = if is_dealt { cores.min(shape.sockets) } else { sockets };
        fits.then(|| if self.selection.unit == Unit::Socket { sockets * shape.cores_per_socket } else { cores })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The CPUs that a request's tasks take from a node of two sockets, each with three cores of two threads.
    fn cpus_taken(unit: Unit, request: Request) -> Option<u32> {
        let shape = Shape {
            sockets: 2,
            cores_per_socket: 3,
            threads_per_core: 2,
            memory_mib: 99,
            gpus: vec![],
            tmp_disk_mib: 0,
        };
        let scheduling = Scheduling { selection: Selection { unit, counts_memory: true }, ..Scheduling::default() };
        let cost = Fit::new(&request, &Partition::default(), &scheduling).cost(&shape, request.tasks, 0);
        cost.map(|cost| cost.cpus)
    }

    #[test]
    fn by_the_socket_tasks_of_one_cpu_take_every_socket_and_a_larger_task_only_one() {
        assert_eq!(cpus_taken(Unit::Socket, Request { tasks: 4, ..Request::default() }), Some(12));
        assert_eq!(cpus_taken(Unit::Socket, Request { cpus_per_task: 4, ..Request::default() }), Some(6));
    }

    #[test]
    fn a_thread_that_is_kept_for_the_system_runs_no_task() {
        let layout = Layout { system_threads: Some(1), ..Layout::default() };
        let taken = [11, 12].map(|tasks| cpus_taken(Unit::Core, Request { tasks, layout, ..Request::default() }));
        assert_eq!(taken, [Some(12), None]);
    }

    #[test]
    fn a_partition_that_picks_its_least_loaded_nodes_passes_over_switches() {
        let request = Request { asks_for_switches: true, ..Request::default() };
        let scheduling = Scheduling { has_switches: true, ..Scheduling::default() };
        for picks_least_loaded in [false, true] {
            let partition = Partition { picks_least_loaded, ..Partition::default() };
            assert_eq!(Fit::new(&request, &partition, &scheduling).needs_a_switch(&scheduling), !picks_least_loaded);
        }
    }
}
