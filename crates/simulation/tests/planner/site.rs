//! The planner on a site's own Slurm.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use oneburst_cluster::Config;
use oneburst_model::Time;
use oneburst_planner::{Action, Memory, Plan, Queue, Snapshot, plan};
use oneburst_simulation::slurm;
use oneburst_slurm::{
    Access, AccountingLimits, Admission, Job, JobId, JobState, Node, Owner, Partition, Request, Scheduling,
};

use crate::cluster::{START, config};
use crate::readings::{clocks, listing, shape, shapes};

/// Two static nodes in `batch`, and the pool `cloud`, which has no VM yet. All have two CPUs.
struct Site {
    config: Config,
    now: Time,
    memory: Memory,
    nodes: Vec<Node>,
    jobs: Vec<Job>,
    /// Who may run in the partition `cloud`.
    access: Access,
    limits: AccountingLimits,
}

impl Site {
    fn new(burst_after: &str) -> Self {
        let mut config = config(&format!("pools.cloud = {{ max = 9, cpus = 2, burst_after = '{burst_after}' }}"));
        config.attach = Some(Default::default());
        let shape = shape(&config, &"cloud".parse().unwrap());
        let nodes = ["site1", "site2"].map(|name| slurm::node(name, String::new(), shape.clone(), 0)).into();
        Self {
            config,
            now: START,
            memory: Memory::default(),
            nodes,
            jobs: Vec::new(),
            access: Access::default(),
            limits: AccountingLimits::default(),
        }
    }

    /// A job of whole nodes.
    fn submit(&mut self, partitions: &str, nodes: u32) -> &mut Job {
        let request = Request {
            partitions: partitions.split(',').map(Into::into).collect(),
            min_nodes: nodes,
            tasks: 2 * nodes,
            owner: Owner { uid: 1000, account: "physics".into(), qos: "normal".into() },
            ..Request::default()
        };
        let (id, submitted) = (JobId(self.jobs.len() as u32 + 1), self.now.secs());
        self.jobs.push(Job { id, priority: 1, submitted, request: Arc::new(request), ..Job::default() });
        self.jobs.last_mut().unwrap()
    }

    fn occupy(&mut self, index: usize) {
        self.nodes[index].allocated.cpus = 2;
        let node = self.nodes[index].name.to_string();
        let job = self.submit("batch", 1);
        (job.state, job.nodes) = (JobState::Running, vec![node]);
    }

    fn plan_after(&mut self, seconds: u64) -> Plan {
        self.now = self.now + Duration::from_secs(seconds);
        let now = clocks(self.now);
        let open = |name: &str| Partition { name: name.into(), up: true, ..Partition::default() };
        let partitions = vec![
            Partition { nodes: "site[1-2]".into(), ..open("batch") },
            Partition { node_sets: vec!["cloud".into()], access: self.access.clone(), ..open("cloud") },
        ];
        let (site_nodes, jobs) = (self.nodes.clone(), self.jobs.clone());
        let snapshot = Snapshot {
            cloud: Some(listing(&self.config, &[], now)),
            pools: Some(self.config.pools.keys().cloned().collect()),
            queue: Some(Queue {
                read_at: now.steady,
                site_nodes,
                jobs,
                partitions,
                scheduling: Scheduling {
                    enforces_associations: true,
                    enforces_limits: true,
                    has_switches: true,
                    ..Scheduling::default()
                },
                groups: [(1000, Vec::new())].into(),
                accounting_limits: self.limits.clone(),
                ..Queue::default()
            }),
            shapes: shapes(&self.config),
            ..Snapshot::default()
        };
        let plan = plan(&snapshot, &self.config, &self.memory, now);
        self.memory = plan.memory.clone();
        plan
    }

    fn wanted_after(&mut self, seconds: u64) -> u32 {
        self.plan_after(seconds).summary.unwrap().pools[0].wanted
    }
}

#[test]
fn only_what_the_sites_free_nodes_cannot_hold_gets_vms() {
    let mut site = Site::new("0s");
    site.occupy(0);
    let wanted = ["batch,cloud", "batch,cloud", "batch", "cloud"].map(|partitions| {
        site.submit(partitions, 1);
        site.wanted_after(0)
    });
    assert_eq!(wanted, [0, 1, 1, 2]);
}

#[test]
fn a_job_of_the_sites_that_is_ahead_takes_the_free_node_first() {
    let mut site = Site::new("0s");
    site.submit("batch", 2).priority = 9;
    site.submit("batch,cloud", 1);
    assert_eq!(site.wanted_after(0), 1);
}

#[test]
fn burst_after_holds_back_only_a_job_that_the_site_could_run() {
    let mut site = Site::new("10m");
    (0..2).for_each(|index| site.occupy(index));
    site.submit("batch,cloud", 2);
    assert_eq!(site.wanted_after(0), 0);
    site.submit("batch,cloud", 3);
    site.submit("cloud", 1);
    assert_eq!([site.wanted_after(599), site.wanted_after(1)], [4, 6]);
}

#[test]
fn a_job_bursts_past_nodes_that_are_drained_or_that_slurm_does_not_give_it() {
    let mut site = Site::new("0s");
    site.submit("batch,cloud", 2);
    assert_eq!([site.wanted_after(0), site.wanted_after(5), site.wanted_after(120)], [0, 0, 2]);

    let mut site = Site::new("0s");
    site.nodes[0].state.drain = true;
    site.submit("batch,cloud", 2);
    assert_eq!(site.wanted_after(0), 2);
}

#[test]
fn a_job_that_may_not_run_on_vms_boots_none_and_waits_for_the_site() {
    let others = || Admission::Only(vec!["other".into()]);
    for (access, cause) in [
        (Access { accounts: others(), ..Access::default() }, "partition cloud does not admit its account"),
        (Access { qos: others(), ..Access::default() }, "partition cloud does not admit its QOS"),
        (Access { groups: vec!["other".into()], ..Access::default() }, "partition cloud is for other groups"),
        (Access::default(), "it has --switches"),
    ] {
        // With a free node that Slurm does not give it, the job is packed onto VMs alone after a while.
        for busy in [1, 2] {
            let mut site = Site::new("0s");
            site.access = access.clone();
            (0..busy).for_each(|index| site.occupy(index));
            let job = site.submit("batch,cloud", 1);
            Arc::make_mut(&mut job.request).asks_for_switches = access == Access::default();
            let id = job.id;
            assert_eq!([site.wanted_after(0), site.wanted_after(120)], [0, 0], "{cause}");
            let plan = site.plan_after(1);
            let why = plan.explanations.of(id).unwrap();
            assert!(why.starts_with(&format!("Waits for the site's own nodes, and boots nothing: {cause}")), "{why}");
        }
    }
}

#[test]
fn the_default_memory_that_slurm_shows_from_another_partition_does_not_rule_the_sites_nodes_out() {
    let mut site = Site::new("0s");
    let request = Arc::make_mut(&mut site.submit("batch,cloud", 1).request);
    request.memory = oneburst_slurm::Memory::PerNode(1 << 20);
    request.has_default_memory = true;
    assert!(site.plan_after(0).explanations.of(JobId(1)).unwrap().starts_with("The site's own nodes have room"));
}

#[test]
fn jobs_on_the_sites_nodes_use_up_the_same_limits_as_those_on_vms() {
    for (busy, expected) in [(0, 0), (1, 0), (2, 1)] {
        let mut site = Site::new("0s");
        site.limits =
            AccountingLimits::parse("ClusterName=a Account=physics UserName=ada(1000) Partition=\nMaxJobs=1(0)");
        (0..busy).for_each(|index| site.occupy(index));
        for _ in 0..3 {
            site.submit("batch,cloud", 1);
        }
        assert_eq!(site.wanted_after(0), expected);
    }
}

#[test]
fn whatever_befalls_the_sites_nodes_and_jobs_the_only_step_is_to_grow() {
    for seed in 0..200 {
        let (mut site, mut rng) = (Site::new("0s"), Rng::with_seed(seed));
        for _ in 0..8 {
            let (now, node) = (site.now.secs(), &mut site.nodes[rng.usize(..2)]);
            (node.state.down, node.state.drain, node.state.silent) = (rng.bool(), rng.bool(), rng.bool());
            node.reason = rng.choice(["", "Not responding", "oneburst: idle"]).unwrap().into();
            let job = site.submit(rng.choice(["batch", "batch,cloud"]).unwrap(), rng.u32(1..4));
            job.reason = rng.choice(["BeginTime", "BadConstraints", "launch failed requeued held"]).unwrap().into();
            (job.restarts, job.priority, job.eligible) = (rng.u32(..3), rng.u32(..2), Some(now + rng.u64(..2) * 120));
            for step in site.plan_after(rng.u64(..40)).steps {
                assert!(matches!(step.action, Action::Grow { .. }), "seed {seed}: {:?}", step.action);
            }
        }
    }
}
