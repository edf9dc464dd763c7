//! How the planner's time and memory grow with the cluster.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use oneburst_cluster::{ClusterFile, Config};
use oneburst_model::{Moment, NodeTag, Now, ServiceId, Time, VmId};
use oneburst_onegate::ServiceState;
use oneburst_onegate::oneflow::{Role, Service};
use oneburst_planner::{LearnedShape, Memory, Queue, Snapshot, plan};
use oneburst_slurm::{GpuRequest, Job, JobId, JobState, Node, Partition, Request, Resources, Shape};

struct Counting;

static IN_USE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(IN_USE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        IN_USE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const NOW: Now = Now { wall: Time(1_800_000_000_000), steady: Moment(1_800_000_000_000) };

/// Three pools at half their `max`, with a job on each node. The jobs that wait come in groups of ten alike.
fn cluster(nodes: u32, jobs: u32) -> (Snapshot, Config) {
    let pools = [("small", 8, 0, nodes * 6 / 10), ("large", 64, 0, nodes * 3 / 10), ("gpu", 32, 4, nodes / 10)];
    let file: String = pools.iter().map(|(name, .., count)| format!("pools.{name}.max = {}\n", count * 2)).collect();
    let (mut random, service) = (fastrand::Rng::with_seed(1), ServiceId(1));
    let partition = Partition { name: "all".into(), up: true, node_sets: vec!["ALL".into()], ..Partition::default() };
    let mut queue = Queue { read_at: NOW.steady, partitions: vec![partition], ..Queue::default() };
    let (mut snapshot, mut roles) = (Snapshot::default(), std::collections::BTreeMap::new());
    for (name, cpus, gpus, count) in pools {
        let (pool, first) = (name.parse::<oneburst_model::PoolName>().unwrap(), queue.nodes.len() as u32);
        let gpus = Vec::from_iter((gpus > 0).then_some((None, gpus)));
        let shape = Shape {
            sockets: 1,
            cores_per_socket: cpus,
            threads_per_core: 1,
            memory_mib: u64::from(cpus) * 4096,
            gpus,
            tmp_disk_mib: 0,
        };
        let vms: Vec<_> = (first..first + count).map(VmId).collect();
        for vm in &vms {
            let name = format!("{name}-{vm}");
            queue.jobs.push(Job {
                id: JobId(vm.0),
                state: JobState::Running,
                nodes: vec![name.clone()],
                ..Job::default()
            });
            queue.nodes.push(Node {
                name: name.parse().unwrap(),
                extra: NodeTag { service, vm: *vm, pool: pool.clone() }.to_string(),
                shape: shape.clone(),
                allocated: Resources {
                    cpus: random.u32(1..=cpus),
                    memory_mib: random.u64(..shape.memory_mib),
                    gpus: 0,
                },
                address: String::new(),
                state: Default::default(),
                reason: String::new(),
                reason_by: String::new(),
                features: Vec::new(),
                last_busy: 0,
                slurmd_started: 0,
            });
        }
        snapshot.shapes.insert(pool.clone().into(), LearnedShape { shape, from: VmId(0) });
        snapshot.pools.get_or_insert_default().insert(pool.clone());
        roles.insert(pool.to_string(), Role { state: ServiceState::Running, cardinality: count, vms });
    }
    let mut request = Arc::default();
    for id in nodes..jobs {
        if id % 10 == 0 {
            let min_nodes = if random.u32(..10) == 0 { random.u32(2..16) } else { 1 };
            request = Arc::new(Request {
                partitions: vec!["all".into()],
                min_nodes,
                tasks: min_nodes,
                cpus_per_task: 1 << random.u32(..5),
                memory: oneburst_slurm::Memory::PerCpu(random.u64(100..6000)),
                gpus: GpuRequest { per_node: (random.u32(..10) == 0).into(), ..GpuRequest::default() },
                ..Request::default()
            });
        }
        queue.jobs.push(Job { id: JobId(id), priority: jobs - id, request: Arc::clone(&request), ..Job::default() });
    }
    let details = Default::default();
    let service =
        Service { read_at: NOW.steady, id: service, state: ServiceState::Running, complete: true, roles, details };
    snapshot.cloud = Some(service.listing());
    (Snapshot { queue: Some(queue), ..snapshot }, ClusterFile::parse(&file).unwrap().config)
}

/// Milliseconds for one plan, and the most MiB that it holds beside its snapshot.
fn measure((snapshot, config): &(Snapshot, Config)) -> (f64, f64) {
    let before = IN_USE.load(Relaxed);
    PEAK.store(before, Relaxed);
    let began = Instant::now();
    let plan = plan(snapshot, config, &Memory::default(), NOW);
    let took = began.elapsed();
    assert!(plan.summary.unwrap().pools.iter().all(|pool| pool.wanted > 0));
    (took.as_secs_f64() * 1000.0, (PEAK.load(Relaxed) - before) as f64 / f64::from(1 << 20))
}

fn main() {
    let (small, large) = (cluster(500, 10_000), cluster(5000, 100_000));
    let samples: (Vec<_>, Vec<_>) = (0..31).map(|_| (measure(&small), measure(&large))).unzip();
    let [(small_ms, small_mib), (large_ms, large_mib)] = [samples.0, samples.1].map(|mut samples| {
        samples.sort_by(|a, b| a.0.total_cmp(&b.0));
        samples[samples.len() / 2]
    });
    let what = "Planning 5,000 nodes and 100,000 jobs, against a tenth of both";
    println!("{what}: {large_ms:.1} ms against {small_ms:.1} ms, {:.1}x (target: at most 12x)", large_ms / small_ms);
    println!(
        "{what}: {large_mib:.1} MiB against {small_mib:.1} MiB, {:.1}x (target: at most 12x)",
        large_mib / small_mib
    );
}
