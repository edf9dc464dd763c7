//! The pools of a cluster file as the model has them, and what a job asks of them.

use std::collections::BTreeMap;

use oneburst_cluster::Config;
use oneburst_model::PoolName;
use oneburst_slurm::{ArrayTasks, GpuRequest, Job, JobId, Memory, Partition, Request, Resources, Shape};

use crate::slurm::{Host, Need, Queued};
use crate::trace::TraceJob;

const EVERY_POOL: &str = "all";
/// What a node has where memory is not counted.
const AMPLE_MIB: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error(
    "pool {0} has a `template` and no `cpus`, so the size of its VMs is unknown: give it `cpus` for the simulation"
)]
pub struct UnknownSize(PoolName);

#[derive(Clone, Debug, PartialEq)]
pub struct Hardware {
    pub(crate) pools: Vec<PoolHardware>,
    /// Each partition's pools, by their places in `pools`.
    partitions: BTreeMap<String, Vec<usize>>,
    /// Jobs' memory counts only if every pool says how much it has.
    counts_memory: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PoolHardware {
    pub name: PoolName,
    pub shape: Shape,
    pub most_vms: u32,
    pub node_set: String,
    /// What an hour of one VM costs.
    pub price: f64,
}

impl PoolHardware {
    /// The part of one VM that `share` takes, by the resource of which it takes the most.
    pub fn fraction_taken_by(&self, share: Resources) -> f64 {
        let size = self.shape.resources();
        let fraction = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
        fraction(share.cpus.into(), size.cpus.into())
            .max(fraction(share.gpus.into(), size.gpus.into()))
            .max(fraction(share.memory_mib, size.memory_mib))
    }
}

impl Hardware {
    /// A pool that does not say how many CPUs its VMs have gets `usual_cpus`.
    pub fn new(config: &Config, usual_cpus: u32) -> Result<Self, UnknownSize> {
        let counts_memory = config.worker_pools().all(|(_, pool)| pool.memory.is_some());
        let mut pools = Vec::new();
        for (name, pool) in config.worker_pools() {
            let cpus = pool.cpus.or(pool.template.is_none().then_some(usual_cpus));
            let shape = Shape {
                sockets: 1,
                cores_per_socket: cpus.ok_or_else(|| UnknownSize(name.clone()))?,
                threads_per_core: 1,
                memory_mib: pool.memory.filter(|_| counts_memory).map_or(AMPLE_MIB, |size| size.mib()),
                gpus: (pool.gpus > 0).then_some((None, pool.gpus)).into_iter().collect(),
                tmp_disk_mib: 0,
            };
            pools.push(PoolHardware {
                name: name.clone(),
                shape,
                most_vms: pool.largest_size(),
                node_set: name.node_set(),
                price: pool.price,
            });
        }
        let places = |names: &[PoolName]| -> Vec<_> {
            (0..pools.len()).filter(|place| names.is_empty() || names.contains(&pools[*place].name)).collect()
        };
        let mut partitions: BTreeMap<_, _> =
            (0..pools.len()).map(|it| (pools[it].name.to_string(), vec![it])).collect();
        for (name, partition) in &config.partitions {
            if !partition.pools.is_empty() {
                partitions.insert(name.clone(), places(&partition.pools));
            }
        }
        partitions.entry(EVERY_POOL.to_owned()).or_insert_with(|| places(&[]));
        Ok(Self { pools, partitions, counts_memory })
    }

    pub fn most_vms(&self) -> u32 {
        self.pools.iter().map(|pool| pool.most_vms).sum()
    }

    /// A job of a partition that the cluster file does not know may run in any pool.
    fn partition_of(&self, job: &TraceJob) -> (&String, &Vec<usize>) {
        let known = self.partitions.get_key_value(&job.partition);
        known.or_else(|| self.partitions.get_key_value(EVERY_POOL)).expect("that one is always there")
    }

    /// A role that the cluster file does not name has VMs like those of the first pool.
    pub fn shape_of(&self, pool: &PoolName) -> &Shape {
        &self.pools.iter().find(|it| it.name == *pool).unwrap_or(&self.pools[0]).shape
    }

    pub(crate) fn pool_of(&self, host: &Host) -> &PoolHardware {
        self.pools.iter().find(|pool| pool.node_set == host.node_set).unwrap_or(&self.pools[0])
    }

    pub(crate) fn need(&self, job: &TraceJob) -> Need {
        let nodes = job.nodes.or((job.gpus > 0).then_some(1));
        let parts = nodes.unwrap_or(job.cpus);
        let memory_mib = if self.counts_memory { job.memory_mib.div_ceil(parts.into()) } else { 0 };
        let part = Resources { cpus: job.cpus.div_ceil(parts), memory_mib, gpus: job.gpus.div_ceil(parts) };
        Need { part, parts, is_spread: nodes.is_some() }
    }

    /// The places of the pools that the job would get VMs of, or why it could not run with every pool at its `max`.
    /// As with the planner, a job without GPUs gets a pool with them only if the others are too small for it.
    pub(crate) fn pools_for(&self, job: &TraceJob) -> Result<Vec<usize>, &'static str> {
        let need = self.need(job);
        let size = |place: &usize| self.pools[*place].shape.resources();
        let parts_in = |place: &usize| u64::from(need.parts_in(size(place))) * u64::from(self.pools[*place].most_vms);
        let are_enough = |places: &Vec<usize>| places.iter().map(parts_in).sum::<u64>() >= need.parts.into();

        let partition = &self.partition_of(job).1;
        let fitting: Vec<_> = partition.iter().copied().filter(|place| parts_in(place) > 0).collect();
        let without_gpus: Vec<_> = fitting.iter().copied().filter(|place| size(place).gpus == 0).collect();
        let any_fits = !fitting.is_empty();
        if let Some(places) = [without_gpus, fitting].into_iter().find(are_enough) {
            return Ok(places);
        }
        let sizes: Vec<_> = partition.iter().filter(|place| self.pools[**place].most_vms > 0).map(size).collect();
        Err(if any_fits {
            "it needs more VMs at once than its partition's pools have at their max"
        } else if sizes.is_empty() {
            "no pool of its partition may have any VM"
        } else if sizes.iter().all(|size| size.gpus < need.part.gpus) {
            "it needs more GPUs on a node than any VM of its partition has"
        } else if sizes.iter().all(|size| size.cpus < need.part.cpus) {
            "it needs more CPUs on a node than any VM of its partition has"
        } else if sizes.iter().all(|size| size.memory_mib < need.part.memory_mib) {
            "it needs more memory on a node than any VM of its partition has"
        } else {
            "no VM of its partition has the CPUs, memory and GPUs together that it needs on a node"
        })
    }

    /// The job as Slurm has it once it is submitted.
    pub fn queued(&self, id: JobId, job: &TraceJob) -> Queued {
        let need = self.need(job);
        let record = Job {
            id,
            priority: 1,
            array: job.array.map(|id| ArrayTasks { array: JobId(id), first: job.line, count: 1, throttle: None }),
            submitted: job.arrives.secs(),
            request: self.request(job, need).into(),
            ..Job::default()
        };
        Queued::new(record, need, job.run_time, job.limit)
    }

    fn request(&self, job: &TraceJob, Need { part, parts, is_spread }: Need) -> Request {
        let memory_mib = part.memory_mib.max(1);
        Request {
            partitions: vec![self.partition_of(job).0.clone()],
            min_nodes: if is_spread { parts } else { 1 },
            max_nodes: is_spread.then_some(parts),
            tasks: parts,
            cpus_per_task: part.cpus,
            memory: if is_spread { Memory::PerNode(memory_mib) } else { Memory::PerCpu(memory_mib) },
            gpus: GpuRequest { per_node: part.gpus, ..GpuRequest::default() },
            minutes: job.limit.map(|limit| limit.as_secs().div_ceil(60).max(1)),
            ..Request::default()
        }
    }

    pub(crate) fn slurms_partitions(&self) -> Vec<Partition> {
        let partition = |(name, pools): (&String, &Vec<usize>)| Partition {
            name: name.clone(),
            up: true,
            node_sets: pools.iter().map(|place| self.pools[*place].node_set.clone()).collect(),
            ..Partition::default()
        };
        self.partitions.iter().map(partition).collect()
    }
}
