//! Rules of demand that the model's jobs are too plain to reach.

use std::sync::Arc;
use std::time::Duration;

use oneburst_model::{NodeTag, VmId, VmState};
use oneburst_planner::{Action, LearnedShape, Memory, Plan, Queue, Snapshot, plan};
use oneburst_simulation::oneflow::SERVICE;
use oneburst_simulation::{World, slurm};
use oneburst_slurm::{AccountingLimit, Constraint, GpuRequest, Job, JobId, Memory as Ram, Owner, Partition, Request};

use crate::world;

/// A cluster whose shapes are known, planned over by hand.
struct Desk {
    world: World,
    memory: Memory,
    jobs: Vec<Job>,
    accounting_limits: Vec<AccountingLimit>,
}

impl Desk {
    fn new(cluster_file: &str) -> Self {
        let mut world = world(cluster_file);
        let learned = |pool| LearnedShape { shape: world.shape(pool), from: VmId(0) };
        world.shapes = world.config.pools.keys().map(|pool| (pool.clone().into(), learned(pool))).collect();
        world.flow.tick(&world.faults);
        Self { world, memory: Memory::default(), jobs: Vec::new(), accounting_limits: Vec::new() }
    }

    fn submit(&mut self, request: Request) {
        let request = Arc::new(Request { partitions: vec!["all".into()], ..request });
        self.jobs.push(Job { id: JobId(self.jobs.len() as u32 + 1), priority: 1, request, ..Job::default() });
    }

    fn add_idle_node(&mut self, pool: &str) {
        let (world, pool) = (&mut self.world, pool.parse().unwrap());
        world.flow.add(&pool, 1);
        let mut entry = world.flow.vms.last_entry().unwrap();
        (entry.get_mut().state, entry.get_mut().ready) = (VmState::Running, true);
        let tag = NodeTag { service: SERVICE, vm: *entry.key(), pool: pool.clone() };
        let node = slurm::node(&format!("n{}", tag.vm), tag.to_string(), world.shape(&pool), world.now.secs());
        world.slurm.nodes.insert(node.name.clone(), node);
        world.flow.tick(&world.faults);
    }

    fn plan_after(&mut self, millis: u64) -> Plan {
        let world = &mut self.world;
        world.now = world.now + Duration::from_millis(millis);
        let now = world.clocks();
        let partitions =
            vec![Partition { name: "all".into(), up: true, node_sets: vec!["ALL".into()], ..Partition::default() }];
        let nodes = world.slurm.nodes.values().cloned().collect();
        let (jobs, accounting_limits) = (self.jobs.clone(), self.accounting_limits.clone());
        let snapshot = Snapshot {
            cloud: Some(world.flow.service(world.roles.iter(), now.steady).listing()),
            pools: Some(world.pools.clone()),
            queue: Some(Queue { read_at: now.steady, nodes, jobs, partitions, accounting_limits, ..Queue::default() }),
            shapes: world.shapes.clone(),
            ..Snapshot::default()
        };
        let plan = plan(&snapshot, &world.config, &self.memory, now);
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
    let mut desk = Desk::new(POOLS);
    desk.submit(request);
    desk.wanted()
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
    let mut desk = Desk::new("pools.a = { max = 99, cpus = 4 }");
    for _ in 0..100 {
        desk.submit(Request::default());
        assert_eq!(desk.plan_after(60).steps, []);
    }
    assert_eq!(
        desk.plan_after(1000).steps[0].action,
        Action::Grow { pool: "a".parse().unwrap(), cloud: None, from: 0, to: 25 }
    );
}

#[test]
fn a_limit_that_only_a_node_reveals_costs_one_vm_and_is_remembered() {
    let mut desk = Desk::new("pools.a = { max = 9, idle_timeout = '1s' }");
    desk.accounting_limits = AccountingLimit::parse_all("QOS=normal(1) MaxTRESPU=node=5");
    let owner = Owner { qos: "normal".into(), ..Owner::default() };
    desk.submit(Request { min_nodes: 5, owner: owner.clone(), ..Request::default() });
    assert_eq!(desk.wanted(), [5], "within the limit, it gets all its VMs at once");
    desk.jobs.clear();
    desk.submit(Request { min_nodes: 6, owner, ..Request::default() });
    assert_eq!(desk.wanted(), [1]);

    desk.add_idle_node("a");
    assert_eq!(desk.wanted(), [0], "Slurm has not scheduled since the node came");
    desk.jobs[0].reason = "QOSMaxNodePerUserLimit".into();
    desk.plan_after(3000);
    assert_eq!(desk.wanted(), [0]);

    desk.world.flow.vms.clear();
    desk.world.slurm.nodes.clear();
    desk.jobs[0].reason = "ReqNodeNotAvail".into();
    assert_eq!(desk.wanted(), [0]);
    assert!(desk.plan_after(0).explanations.of(JobId(1)).unwrap().contains("QOSMaxNodePerUserLimit"));
}

#[test]
fn a_job_for_which_slurm_names_no_limit_gets_the_rest_of_its_vms_soon_after_the_first() {
    let mut desk = Desk::new("pools.a = { max = 9, idle_timeout = '1s' }");
    desk.accounting_limits = AccountingLimit::parse_all("QOS=normal(1) MaxTRESPU=node=5");
    let owner = Owner { qos: "normal".into(), ..Owner::default() };
    desk.submit(Request { min_nodes: 6, owner, ..Request::default() });
    assert_eq!(desk.wanted(), [1]);
    desk.add_idle_node("a");
    for millis in [0, 2000] {
        assert_eq!(desk.plan_after(millis).steps, [], "the first node stays, and no other is asked for");
    }
    let steps = desk.plan_after(1000).steps;
    assert_eq!(steps[0].action, Action::Grow { pool: "a".parse().unwrap(), cloud: None, from: 1, to: 6 });
}

#[test]
fn demand_stays_the_same_while_its_vms_boot() {
    let mut desk = Desk::new("pools.a = { max = 9 }");
    desk.submit(Request { min_nodes: 3, ..Request::default() });
    let demand = |desk: &mut Desk| desk.plan_after(0).summary.unwrap().pools[0].demand;
    assert_eq!(demand(&mut desk), 3);
    desk.world.flow.add(&"a".parse().unwrap(), 4);
    assert_eq!(demand(&mut desk), 3);
}

#[test]
fn a_job_that_slurm_never_starts_gets_more_vms_up_to_a_bound_and_is_then_set_aside() {
    let mut desk = Desk::new("pools.a = { max = 9, idle_timeout = '10s' }\npools.b = { max = 9, cpus = 8 }");
    desk.add_idle_node("a");
    desk.submit(Request::default());
    desk.jobs[0].reason = "Resources".into();
    let (mut given, mut whys) = (Vec::new(), Vec::new());
    let problem = (0..200).find_map(|_| {
        let plan = desk.plan_after(1000);
        whys.push(plan.explanations.of(JobId(1)).unwrap().split(['(', ',']).next().unwrap().trim().to_owned());
        for pool in plan.summary.unwrap().pools.iter().filter(|pool| pool.wanted > 0) {
            given.push(format!("{} of {}", pool.wanted, pool.name));
            (0..pool.wanted).for_each(|_| desk.add_idle_node(pool.name.as_str()));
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
    assert!((0..20).any(|_| desk.plan_after(1000).steps.iter().any(|it| matches!(it.action, Action::Drain { .. }))));
}

#[test]
fn a_thousand_jobs_that_slurm_never_starts_cost_the_vms_of_four() {
    let mut desk = Desk::new("pools.a = { max = 999, cpus = 1000 }");
    desk.add_idle_node("a");
    (0..1000).for_each(|_| desk.submit(Request::default()));
    for _ in 0..100 {
        let wanted = desk.plan_after(2000).summary.unwrap().pools[0].wanted;
        (0..wanted).for_each(|_| desk.add_idle_node("a"));
    }
    assert_eq!(desk.world.slurm.nodes.len(), 1 + 4 * 3);
    assert!(desk.plan_after(0).problems.iter().any(|problem| problem.text.contains("like 999 others")));
}
