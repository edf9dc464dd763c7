//! Asks the planner about the real queue, as if the cluster had only the VMs that it has asked for.

use std::collections::{BTreeMap, BTreeSet};

use oneburst::config::file_record::FileRecord;
use oneburst::config::slurm_files::STATE_DIR;
use oneburst::slurmctld::QueueObserver;
use oneburst_cluster::{ClusterFile, Config};
use oneburst_model::cloud::{Intake, Listing, Role};
use oneburst_model::{Moment, Now, PoolName, Subpool, Time};
use oneburst_planner::{Action, LearnedShape, Memory, Plan, Queue, Shapes, Snapshot, plan};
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
    /// The same of the site's own.
    site_nodes: Vec<Node>,
    /// How many of those are in service. The others stand for nodes that have other jobs.
    pub free_site_nodes: usize,
}

impl Planner {
    pub fn new(cluster: &Cluster) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let mut config = ClusterFile::parse(&cluster.file(false)).unwrap().config;
        config.attach = cluster.is_attached.then(Default::default);
        let mut observer = QueueObserver::for_slurm(Slurm::local(), STATE_DIR);
        if cluster.is_attached {
            observer.follow_site(config.pools.keys().cloned().collect());
        } else {
            observer.follow_files(FileRecord::load().unwrap().in_force());
        }
        let mut nodes: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let (mut site_nodes, mut shapes) = (Vec::new(), Shapes::new());
        for node in runtime.block_on(Slurm::local().nodes()).unwrap() {
            let Some(tag) = node.tag() else {
                site_nodes.push(node);
                continue;
            };
            shapes.insert(Subpool::from(tag.pool.clone()), LearnedShape { shape: node.shape.clone(), from: tag.vm });
            nodes.entry(tag.pool).or_default().push(node);
        }
        // The first reading learns how Slurm counts, which says what later ones must look up.
        runtime.block_on(observer.read()).unwrap();
        Self { runtime, observer, config, shapes, nodes, free_site_nodes: site_nodes.len(), site_nodes }
    }

    pub fn at_max(&self) -> Vms {
        self.nodes.iter().map(|(pool, nodes)| (pool.clone(), nodes.len() as u32)).collect()
    }

    fn nodes_of<'a>(&'a self, vms: &'a Vms) -> impl Iterator<Item = &'a Node> {
        vms.iter().flat_map(|(pool, count)| &self.nodes[pool][..*count as usize])
    }

    /// The nodes of these VMs, and the site's free ones.
    pub fn names_of(&self, vms: &Vms) -> BTreeSet<String> {
        let on_the_site = &self.site_nodes[..self.free_site_nodes];
        self.nodes_of(vms).chain(on_the_site).map(|node| node.name.to_string()).collect()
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
        let mut site_nodes = self.site_nodes.clone();
        for node in &mut site_nodes[self.free_site_nodes..] {
            node.state.drain = true;
        }
        let nodes = self.nodes_of(vms).cloned().collect();
        let snapshot = Snapshot {
            cloud: Some(cloud),
            queue: Some(Queue { read_at: now.steady, nodes, site_nodes, ..queue.clone() }),
            pools: Some(self.nodes.keys().cloned().collect()),
            shapes: self.shapes.clone(),
            ..Snapshot::default()
        };
        plan(&snapshot, &self.config, memory, now)
    }
}

/// The settings of `scontrol update` by which a plan lets the jobs onto VMs with GPUs, if it does.
pub fn update_made_by(plan: &Plan) -> Option<Vec<String>> {
    plan.steps.iter().find_map(|step| {
        let Action::ForgetNodes { job, nodes, .. } = &step.action else { return None };
        let tasks = job.tasks_to_keep.map(|tasks| format!("numtasks={tasks}"));
        Some(tasks.into_iter().chain([format!("features={}", nodes.feature.as_ref()?)]).collect())
    })
}

/// The VMs that a plan would ask for.
pub fn wanted_by(plan: &Plan) -> Vms {
    let pools = plan.summary.iter().flat_map(|summary| &summary.pools);
    pools.filter(|pool| pool.wanted > 0).map(|pool| (pool.name.clone(), pool.wanted)).collect()
}
