//! Rules of demand that the model's jobs are too plain to reach.

use std::sync::Arc;
use std::time::Duration;

use oneburst_cluster::Config;
use oneburst_model::{Mark, NodeTag, PoolName, Time, VmId};
use oneburst_planner::{Action, Memory, Plan, Queue, Snapshot, plan};
use oneburst_simulation::cloud::SERVICE;
use oneburst_simulation::slurm;
use oneburst_slurm::{Constraint, GpuRequest, Job, JobId, JobState, Memory as Ram, Node, Request};

use crate::cluster::{START, config};
use crate::readings::{clocks, listing, partition_of_all, shape, shapes};

/// A cluster whose shapes are known, and in which nothing happens but what a test does.
struct StaticCluster {
    config: Config,
    now: Time,
    memory: Memory,
    vms: Vec<(VmId, PoolName)>,
    nodes: Vec<Node>,
    jobs: Vec<Job>,
}

impl StaticCluster {
    fn new(cluster_file: &str) -> Self {
        Self {
            config: config(cluster_file),
            now: START,
            memory: Memory::default(),
            vms: Vec::new(),
            nodes: Vec::new(),
            jobs: Vec::new(),
        }
    }

    fn submit(&mut self, request: Request) {
        let request = Arc::new(Request { partitions: vec!["all".into()], ..request });
        self.jobs.push(Job { id: JobId(self.jobs.len() as u32 + 1), priority: 1, request, ..Job::default() });
    }

    fn add_vm(&mut self, pool: &str) -> NodeTag {
        let tag = NodeTag { service: SERVICE, vm: VmId(self.vms.len() as u32 + 2), pool: pool.parse().unwrap() };
        self.vms.push((tag.vm, tag.pool.clone()));
        tag
    }

    fn add_idle_node(&mut self, pool: &str) {
        let tag = self.add_vm(pool);
        let shape = shape(&self.config, &tag.pool);
        self.nodes.push(slurm::node(&format!("n{}", tag.vm), tag.to_string(), shape, self.now.secs()));
    }

    fn plan_after(&mut self, millis: u64) -> Plan {
        self.now = self.now + Duration::from_millis(millis);
        let now = clocks(self.now);
        let queue = Queue {
            read_at: now.steady,
            nodes: self.nodes.clone(),
            jobs: self.jobs.clone(),
            partitions: partition_of_all(),
            ..Queue::default()
        };
        let snapshot = Snapshot {
            cloud: Some(listing(&self.config, &self.vms, now)),
            pools: Some(self.config.pools.keys().cloned().collect()),
            queue: Some(queue),
            shapes: shapes(&self.config),
            ..Snapshot::default()
        };
        let plan = plan(&snapshot, &self.config, &self.memory, now);
        self.memory = plan.memory.clone();
        plan
    }

    /// For each pool, in order of name.
    fn wanted(&mut self) -> Vec<u32> {
        self.plan_after(0).summary.unwrap().pools.iter().map(|pool| pool.wanted).collect()
    }
}

const POOLS: &str = "pools.a = { max = 9, cpus = 4 }\npools.b = { max = 1, cpus = 16, features = ['big'] }\npools.g = { max = 9, gpus = 4 }";

fn wanted_for(request: Request) -> Vec<u32> {
    let mut cluster = StaticCluster::new(POOLS);
    cluster.submit(request);
    cluster.wanted()
}

#[test]
fn a_job_takes_the_lightest_pools_that_meet_all_that_it_asks() {
    let one = Request::default;
    let gpus = |gpus: GpuRequest| Request { gpus, ..one() };
    let (typed, none) = (|kind: &str| kind.parse().ok(), GpuRequest::default);
    for (request, expected) in [
        (Request { tasks: 3, cpus_per_task: 3, ..one() }, [3, 0, 0]),
        (Request { tasks: 7, tasks_per_node: Some(2), ..one() }, [4, 0, 0]),
        (Request { tasks: 18, max_nodes: Some(2), ..one() }, [1, 1, 0]),
        (Request { min_cpus_per_node: 5, ..one() }, [0, 1, 0]),
        (Request { tasks: 4, memory: Ram::PerCpu(4096), ..one() }, [2, 0, 0]),
        (Request { min_nodes: 2, constraint: Constraint::parse("[big|g]"), ..one() }, [0, 0, 2]),
        (Request { constraint: Constraint::parse("one&(big|g)"), ..one() }, [0, 1, 0]),
        (gpus(GpuRequest { per_job: 9, kind: typed("h100"), ..none() }), [0, 0, 3]),
        (gpus(GpuRequest { per_job: 4, cpus_per_gpu: 2, ..none() }), [0, 0, 2]),
        (Request { memory: Ram::PerGpu(8192), ..gpus(GpuRequest { per_job: 2, ..none() }) }, [0, 0, 2]),
        (gpus(GpuRequest { per_node: 1, kind: typed("a100"), ..none() }), [0, 0, 0]),
        (Request { min_nodes: 20, ..one() }, [0, 0, 0]),
    ] {
        assert_eq!(wanted_for(request.clone()), expected, "{request:?}");
    }
}

#[test]
fn jobs_from_a_loop_around_sbatch_share_one_request() {
    let mut cluster = StaticCluster::new("pools.a = { max = 99, cpus = 4 }");
    for _ in 0..100 {
        cluster.submit(Request::default());
        assert_eq!(cluster.plan_after(60).steps, []);
    }
    assert_eq!(
        cluster.plan_after(1000).steps[0].action,
        Action::Grow { pool: "a".parse().unwrap(), cloud: None, from: 0, to: 25 }
    );
}

#[test]
fn demand_stays_the_same_while_its_vms_boot() {
    let mut cluster = StaticCluster::new("pools.a = { max = 9 }");
    cluster.submit(Request { min_nodes: 3, ..Request::default() });
    let demand = |cluster: &mut StaticCluster| cluster.plan_after(0).summary.unwrap().pools[0].demand;
    assert_eq!(demand(&mut cluster), 3);
    (0..4).for_each(|_| drop(cluster.add_vm("a")));
    assert_eq!(demand(&mut cluster), 3);
}

#[test]
fn a_job_that_slurm_never_starts_gets_more_vms_up_to_a_bound_and_is_then_set_aside() {
    let mut cluster =
        StaticCluster::new("pools.a = { max = 9, idle_timeout = '10s' }\npools.b = { max = 9, cpus = 8 }");
    cluster.add_idle_node("a");
    cluster.submit(Request::default());
    cluster.jobs[0].reason = "Resources".into();
    let (mut given, mut whys) = (Vec::new(), Vec::new());
    let problem = (0..200).find_map(|_| {
        let plan = cluster.plan_after(1000);
        whys.push(plan.explanations.of(JobId(1)).unwrap().split(['(', ',']).next().unwrap().trim().to_owned());
        for pool in plan.summary.unwrap().pools.iter().filter(|pool| pool.wanted > 0) {
            given.push(format!("{} of {}", pool.wanted, pool.name));
            (0..pool.wanted).for_each(|_| cluster.add_idle_node(pool.name.as_str()));
        }
        plan.problems.into_iter().find(|problem| problem.text.contains("set aside"))
    });
    assert_eq!(given, ["1 of a", "2 of b", "2 of a"]);
    assert!(problem.unwrap().text.starts_with("the waiting job 1 is set aside and boots nothing: Slurm did not start"));
    whys.dedup();
    assert_eq!(
        whys[..3],
        [
            "There are free nodes for it",
            "By its request it fits on free nodes",
            "Slurm has not started it on the nodes that seemed enough"
        ]
    );
    assert!((0..20).any(|_| cluster.plan_after(1000).steps.iter().any(|it| matches!(it.action, Action::Drain { .. }))));
}

#[test]
fn a_thousand_jobs_that_slurm_never_starts_cost_the_vms_of_four() {
    let mut cluster = StaticCluster::new("pools.a = { max = 999, cpus = 1000 }");
    cluster.add_idle_node("a");
    (0..1000).for_each(|_| cluster.submit(Request::default()));
    for _ in 0..100 {
        let wanted = cluster.plan_after(2000).summary.unwrap().pools[0].wanted;
        (0..wanted).for_each(|_| cluster.add_idle_node("a"));
    }
    assert_eq!(cluster.nodes.len(), 1 + 4 * 3);
    assert!(cluster.plan_after(0).problems.iter().any(|problem| problem.text.contains("like 999 others")));
}

#[test]
fn a_node_that_got_a_job_before_its_drain_is_resumed_when_that_has_had_time_to_launch_or_has_ended() {
    for has_ended in [false, true] {
        let mut cluster = StaticCluster::new(POOLS);
        cluster.add_idle_node("a");
        cluster.nodes[0].state.drain = true;
        cluster.nodes[0].reason = Mark::Idle.reason().into();
        cluster.submit(Request::default());
        cluster.jobs[0].state = JobState::Running;
        cluster.jobs[0].nodes = vec!["n2".into()];
        let is_resumed = |plan: Plan| plan.steps.iter().any(|step| matches!(step.action, Action::Resume { .. }));
        assert!(!is_resumed(cluster.plan_after(0)) && !is_resumed(cluster.plan_after(2000)));
        cluster.jobs.retain(|_| !has_ended);
        assert!(is_resumed(cluster.plan_after(if has_ended { 1 } else { 3000 })));
    }
}
