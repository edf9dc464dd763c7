//! Asks the planner about the real queue, as if the cluster had only the VMs that it has asked for.

use std::collections::{BTreeMap, BTreeSet};

use oneburst::config::file_record::FileRecord;
use oneburst::config::slurm_files::STATE_DIR;
use oneburst::slurmctld::QueueObserver;
use oneburst_cluster::{ClusterFile, Config};
use oneburst_model::cloud::{Intake, Listing, Role};
use oneburst_model::{Moment, Now, PoolName, Time};
use oneburst_planner::{Memory, Plan, Queue, Shapes, Snapshot, plan};
use oneburst_slurm::{Node, Slurm};

use crate::cluster::Cluster;

/// How many VMs of each pool.
pub type Vms = BTreeMap<PoolName, u32>;

pub struct Planner {
    runtime: tokio::runtime::Runtime,
    observer: QueueObserver,
    config: Config,
    shapes: Shapes,
    /// Each pool's nodes, as they were when all were idle.
    nodes: BTreeMap<PoolName, Vec<Node>>,
}

impl Planner {
    pub fn new(cluster: &Cluster) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (record, mut observer) = (FileRecord::load().unwrap(), QueueObserver::for_slurm(Slurm::local(), STATE_DIR));
        observer.follow_files(record.in_force());
        let mut nodes: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for node in runtime.block_on(observer.read()).unwrap().nodes {
            nodes.entry(node.tag().unwrap().pool).or_default().push(node);
        }
        let config = ClusterFile::parse(&cluster.file(false)).unwrap().config;
        Self { runtime, observer, config, shapes: record.in_force().shapes(), nodes }
    }

    pub fn at_max(&self) -> Vms {
        self.nodes.iter().map(|(pool, nodes)| (pool.clone(), nodes.len() as u32)).collect()
    }

    fn nodes_of<'a>(&'a self, vms: &'a Vms) -> impl Iterator<Item = &'a Node> {
        vms.iter().flat_map(|(pool, count)| &self.nodes[pool][..*count as usize])
    }

    pub fn names_of(&self, vms: &Vms) -> BTreeSet<String> {
        self.nodes_of(vms).map(|node| node.name.to_string()).collect()
    }

    pub fn read_queue(&mut self) -> Queue {
        self.runtime.block_on(self.observer.read()).unwrap()
    }

    /// The plan at `second`, for a cluster that has `vms` and all of them idle.
    pub fn plan(&self, queue: &Queue, vms: &Vms, memory: &Memory, second: u64) -> Plan {
        let submitted = queue.jobs.iter().map(|job| job.submitted).max().unwrap_or_default();
        let now = Now { wall: Time::from_secs(submitted + 1 + second), steady: Moment((1 + second) * 1000) };
        let role = |pool: &PoolName| {
            let tags = self.nodes_of(vms).filter_map(Node::tag).filter(|tag| tag.pool == *pool);
            (pool.to_string(), Role { vms: tags.map(|tag| tag.vm).collect(), ..Role::default() })
        };
        let cloud = Listing {
            read_at: now.steady,
            service: self.nodes.values().flatten().find_map(Node::tag).unwrap().service,
            source: "the test",
            complete: true,
            roles: self.nodes.keys().map(role).collect(),
            details: BTreeMap::new(),
            intake: Intake::Busy { wait: "the test gives them" },
            abilities: Default::default(),
            leftovers: Vec::new(),
            state_name: String::new(),
            clouds: BTreeMap::new(),
        };
        let snapshot = Snapshot {
            cloud: Some(cloud),
            queue: Some(Queue { read_at: now.steady, nodes: self.nodes_of(vms).cloned().collect(), ..queue.clone() }),
            pools: Some(self.nodes.keys().cloned().collect()),
            shapes: self.shapes.clone(),
            ..Snapshot::default()
        };
        plan(&snapshot, &self.config, memory, now)
    }
}

/// The VMs that a plan would ask for.
pub fn wanted_by(plan: &Plan) -> Vms {
    let pools = plan.summary.iter().flat_map(|summary| &summary.pools);
    pools.filter(|pool| pool.wanted > 0).map(|pool| (pool.name.clone(), pool.wanted)).collect()
}
