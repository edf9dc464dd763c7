//! What a pending job asks for.

use std::collections::BTreeMap;

use crate::{Constraint, GpuType, NO_GPU_FEATURE, Version};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// The job's partitions. It runs in whichever can start it first.
    pub partitions: Vec<String>,
    pub min_nodes: u32,
    pub max_nodes: Option<u32>,
    pub tasks: u32,
    pub cpus_per_task: u32,
    pub tasks_per_node: Option<u32>,
    pub min_cpus_per_node: u32,
    pub one_thread_per_core: bool,
    pub memory: Memory,
    pub gpus: GpuRequest,
    pub exclusive: bool,
    /// `None` if it cannot be read.
    pub constraint: Option<Constraint>,
    /// Set while [`NO_GPU_FEATURE`] keeps the job off VMs with GPUs, to the text of its constraint without that.
    pub own_constraint: Option<String>,
    /// Licences, and how many of each. The job needs all of them, unless `any_licence` is set.
    pub licences: Vec<(String, u32)>,
    /// One of `licences` will do, as with `-L "a|b"` from Slurm 25.05 on.
    pub any_licence: bool,
    pub reservation: Option<String>,
    pub required_nodes: Vec<String>,
    pub excluded_nodes: Vec<String>,
    pub minutes: Option<u64>,
    /// The shortest time limit that the job would start with.
    pub min_minutes: Option<u64>,
    /// What `--prefer` asks for. Slurm tries it in place of `constraint`, and falls back on that.
    pub preference: Option<Constraint>,
    pub layout: Layout,
    pub tmp_disk_mib: u64,
    /// The only numbers of nodes that will do, as with `-N 2,4`. Empty if any in the range will.
    pub node_counts: Vec<u32>,
    /// The user gave the number of tasks, so the job cannot have more nodes than that.
    pub has_exact_tasks: bool,
    /// `memory` is the default of one of the job's partitions, and another would apply its own.
    pub has_default_memory: bool,
    /// It has `--switches`, and nothing that makes Slurm pass over that.
    pub asks_for_switches: bool,
    pub owner: Owner,
    /// The host on which it was submitted.
    pub submitted_from: String,
    /// The number of tasks that Slurm has on record, if its release would work that out again at any change to the job.
    pub recorded_tasks: Option<u32>,
}

/// What a job asks of a node's sockets, cores and threads. `None` stands for "not asked".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub min_sockets: Option<u32>,
    pub min_cores_per_socket: Option<u32>,
    /// The least that a core must have, and the most that the job uses of it.
    pub threads_per_core: Option<u32>,
    pub tasks_per_socket: Option<u32>,
    pub tasks_per_core: Option<u32>,
    /// What `--core-spec` and `--thread-spec` leave to the system on each node.
    pub system_cores: Option<u32>,
    pub system_threads: Option<u32>,
}

/// Whose limits a job counts against.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Owner {
    pub uid: u32,
    pub account: String,
    /// A waiting job may name several, with commas between them.
    pub qos: String,
}

/// The memory that a job asks for, in MiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    PerNode(u64),
    PerCpu(u64),
    PerGpu(u64),
    WholeNode,
}

/// Zero stands for "not asked".
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuRequest {
    pub kind: Option<GpuType>,
    pub per_job: u32,
    pub per_node: u32,
    pub per_task: u32,
    pub cpus_per_gpu: u32,
    /// `per_node` is at least as many.
    pub per_socket: u32,
    pub tasks_per_gpu: u32,
    /// The memory that must be free for each GPU. A default of `DefMemPerGPU` holds even beside the job's own `--mem`.
    pub memory_mib: u64,
    /// The job may use only the CPUs of its GPUs' sockets.
    pub enforces_binding: bool,
}

impl GpuRequest {
    pub fn any(&self) -> bool {
        self.per_job > 0 || self.per_node > 0 || self.per_task > 0
    }
}

impl Default for Request {
    /// One task on one CPU.
    fn default() -> Self {
        Self {
            partitions: Vec::new(),
            min_nodes: 1,
            max_nodes: None,
            tasks: 1,
            cpus_per_task: 1,
            tasks_per_node: None,
            min_cpus_per_node: 1,
            one_thread_per_core: false,
            memory: Memory::PerCpu(1),
            gpus: GpuRequest::default(),
            exclusive: false,
            constraint: Some(Constraint::None),
            own_constraint: None,
            licences: Vec::new(),
            any_licence: false,
            reservation: None,
            required_nodes: Vec::new(),
            excluded_nodes: Vec::new(),
            minutes: None,
            min_minutes: None,
            preference: None,
            layout: Layout::default(),
            tmp_disk_mib: 0,
            node_counts: Vec::new(),
            has_exact_tasks: false,
            has_default_memory: false,
            asks_for_switches: false,
            owner: Owner::default(),
            submitted_from: String::new(),
            recorded_tasks: None,
        }
    }
}

impl Request {
    pub(crate) const COLUMN_COUNT: usize = 35;

    /// The time limit that decides whether the job can start now.
    pub fn least_minutes(&self) -> Option<u64> {
        self.min_minutes.or(self.minutes)
    }

    /// The squeue columns that `from_columns` takes.
    pub(crate) fn columns(version: Version) -> [&'static str; Self::COLUMN_COUNT] {
        [
            "Partition",
            "MaxNodes",
            "NumTasks",
            "cpus-per-task",
            "NTPerNode",
            "MinCpus",
            "Threads",
            "MinMemory",
            "tres-alloc",
            "tres-per-job",
            "tres-per-node",
            "tres-per-socket",
            "tres-per-task",
            "cpus-per-tres",
            "mem-per-tres",
            sharing_column(version).0,
            "Feature",
            "Licenses",
            "Reservation",
            "ReqNodes",
            "ExcNodes",
            "TimeLimit",
            "MinTime",
            "Prefer",
            "Sockets",
            "Cores",
            "NTPerSocket",
            "NTPerCore",
            "CoreSpec",
            "MinTmpDisk",
            "UserId",
            "Account",
            "QOS",
            "AllocNodes",
            "ReqSwitch",
        ]
    }

    pub(crate) fn from_columns(version: Version, columns: &[&str; Self::COLUMN_COUNT]) -> Self {
        let [partition, max_nodes, tasks, cpus_per_task, tasks_per_node, min_cpus, threads, memory, total, rest @ ..] =
            *columns;
        let [per_job, per_node, per_socket, per_task, cpus_per_gpu, memory_per_gpu, rest @ ..] = rest;
        let [sharing, constraint, licences, reservation, required, excluded, time, rest @ ..] = rest;
        let [min_time, prefer, sockets, cores, tasks_per_socket, tasks_per_core, spared, tmp_disk, rest @ ..] = rest;
        let [uid, account, qos, submitted_from, switches] = rest;
        let own_constraint = match constraint.strip_suffix(NO_GPU_FEATURE) {
            Some("") => Some(""),
            before => before.and_then(|before| before.strip_suffix('&')),
        };

        let total = |key: &str| total.split(',').find_map(|pair| pair.strip_prefix(key)).unwrap_or_default();
        // NumNodes is a guess from the known shapes. The total holds the number that the user gave.
        let min_nodes = count(total("node=")).unwrap_or(1);
        let (cpus, cpus_per_task) = (count(total("cpu=")).unwrap_or(1), count(cpus_per_task).unwrap_or(1));
        let [per_job, per_node, per_socket, per_task] = [per_job, per_node, per_socket, per_task].map(gpus);
        let memory_per_gpu = u64::from(gpus(memory_per_gpu).1);
        let memory = match (mib(memory), memory_per_gpu) {
            (_, each @ 1..) => Memory::PerGpu(each),
            (0, _) => Memory::WholeNode,
            // squeue does not say which it is, but the total tells wherever the two differ.
            (each, _) if cpus != min_nodes && mib(total("mem=")) == each.saturating_mul(cpus.into()) => {
                Memory::PerCpu(each)
            }
            (each, _) => Memory::PerNode(each),
        };
        // A job that names no number of tasks shows one for each node.
        let shows_no_tasks = count(tasks) <= Some(min_nodes);
        let on_every_node = count(tasks_per_node).filter(|_| shows_no_tasks).unwrap_or(0).saturating_mul(min_nodes);
        Self {
            partitions: partition.split_terminator(',').map(str::to_owned).collect(),
            min_nodes,
            max_nodes: count(max_nodes).map(|most| most.max(min_nodes)),
            // An overcommitted job has more tasks than CPUs.
            tasks: count(tasks).unwrap_or(1).max(on_every_node).min(cpus.div_ceil(cpus_per_task)),
            cpus_per_task,
            tasks_per_node: count(tasks_per_node),
            min_cpus_per_node: count(min_cpus).unwrap_or(1),
            one_thread_per_core: threads == "1",
            memory,
            gpus: GpuRequest {
                per_job: per_job.1,
                per_node: per_node.1.max(per_socket.1),
                per_task: per_task.1,
                cpus_per_gpu: gpus(cpus_per_gpu).1,
                per_socket: per_socket.1,
                memory_mib: memory_per_gpu,
                kind: per_job.0.or(per_node.0).or(per_socket.0).or(per_task.0),
                ..GpuRequest::default()
            },
            exclusive: sharing_column(version).1 == sharing,
            constraint: Constraint::parse(own_constraint.unwrap_or(constraint)),
            own_constraint: own_constraint.map(str::to_owned),
            licences: licences.split_terminator([',', ';', '|']).map(licence).collect(),
            any_licence: licences.contains('|'),
            reservation: Some(reservation.to_owned()).filter(|name| !name.is_empty()),
            required_nodes: crate::hostlist::expand(required).unwrap_or_default(),
            excluded_nodes: crate::hostlist::expand(excluded).unwrap_or_default(),
            minutes: minutes(time),
            min_minutes: minutes(min_time).filter(|minutes| *minutes > 0),
            preference: Constraint::parse(prefer).filter(|preference| *preference != Constraint::None),
            layout: Layout {
                threads_per_core: count(threads),
                min_sockets: count(sockets),
                min_cores_per_socket: count(cores),
                tasks_per_socket: count(tasks_per_socket),
                tasks_per_core: count(tasks_per_core),
                system_cores: count(spared),
                system_threads: spared.strip_suffix(" Threads").and_then(count),
            },
            tmp_disk_mib: mib(tmp_disk),
            asks_for_switches: count(switches).is_some(),
            owner: Owner { uid: uid.parse().unwrap_or(0), account: account.to_owned(), qos: qos.to_lowercase() },
            submitted_from: submitted_from.to_owned(),
            recorded_tasks: count(tasks).filter(|_| version < Version::WITH_STEADY_TASKS),
            ..Self::default()
        }
    }
}

fn count(text: &str) -> Option<u32> {
    text.parse().ok().filter(|count| *count > 0)
}

/// The column that says whether a job has its nodes to itself, and the value that says so. `TOPO` does not: with no
/// topology, such a job shares its nodes.
fn sharing_column(version: Version) -> (&'static str, &'static str) {
    if version >= Version::WITH_EXCLUSIVE_COLUMN { ("Exclusive", "NODE") } else { ("OverSubscribe", "NO") }
}

/// From `gres/gpu`, `gres/gpu:a100:2`, `cpu=4,gres/gpu=1` and the like.
fn gpus(list: &str) -> (Option<GpuType>, u32) {
    let gpu = |item: &str| {
        let mut words = item.trim_start_matches("gres").trim_start_matches(['/', ':']).split([':', '=']);
        (words.next()? == "gpu").then_some(())?;
        Some(words.fold((None, 1), |(kind, count), word| match word.parse() {
            Ok(count) => (kind, count),
            Err(_) => (word.parse().ok(), count),
        }))
    };
    // Of two counts for one type the last holds, and a count with a type replaces one without.
    let mut counts: BTreeMap<_, _> = list.split(',').filter_map(gpu).collect();
    if counts.len() > 1 {
        counts.remove(&None);
    }
    counts.into_iter().fold((None, 0), |(kind, sum), (next, count)| (kind.or(next), u32::saturating_add(sum, count)))
}

fn licence(item: &str) -> (String, u32) {
    let (name, count) = item.split_once([':', '*', '=']).unwrap_or((item, "1"));
    (name.to_owned(), count.parse().unwrap_or(1))
}

fn mib(size: &str) -> u64 {
    let number = size.trim_end_matches(char::is_alphabetic);
    let power = ["M", "G", "T", "P"].iter().position(|unit| *unit == &size[number.len()..]).unwrap_or(0);
    (number.parse::<f64>().unwrap_or(0.0) * 1024_f64.powi(power as i32)).round() as u64
}

/// From `[days-][hours:]minutes:seconds`.
pub(crate) fn minutes(time: &str) -> Option<u64> {
    let fields = time.rsplit([':', '-']).zip([1, 60, 3600, 86_400]);
    let seconds =
        fields.map(|(field, unit)| Some(u64::from(field.parse::<u32>().ok()?) * unit)).sum::<Option<u64>>()?;
    Some(seconds.div_ceil(60))
}
