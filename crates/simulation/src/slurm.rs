//! A model of Slurm. Its scheduler shares no code with the planner's packer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use oneburst_slurm::{
    GpuRequest, Job, JobId, JobState, Memory, Node, NodeName, Request, Reservation, Resources, Shape,
};
use serde::Deserialize;

/// What a job needs on each of its nodes.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Submission {
    pub copies: u32,
    pub nodes: u32,
    pub cpus: u32,
    pub gpus: u32,
    pub seconds: u32,
    pub held: bool,
}

impl Default for Submission {
    fn default() -> Self {
        Self { copies: 1, nodes: 1, cpus: 1, gpus: 0, seconds: 20, held: false }
    }
}

pub struct Queued {
    pub job: Job,
    need: Submission,
    left: u32,
}

#[derive(Default)]
pub struct Slurm {
    pub nodes: BTreeMap<NodeName, Node>,
    pub jobs: Vec<Queued>,
    pub reservations: Vec<Reservation>,
    last_job: u32,
}

pub fn node(name: &str, extra: String, shape: Shape, now: u64) -> Node {
    Node {
        name: name.parse().unwrap(),
        address: String::new(),
        state: Default::default(),
        reason: String::new(),
        reason_by: "root".into(),
        features: Vec::new(),
        allocated: Resources::default(),
        last_busy: now,
        slurmd_started: now,
        extra,
        shape,
    }
}

impl Slurm {
    pub fn submit(&mut self, need: &Submission, now: u64) {
        let request = Arc::new(Request {
            partitions: vec!["all".into()],
            min_nodes: need.nodes,
            max_nodes: Some(need.nodes),
            tasks: need.nodes,
            cpus_per_task: need.cpus,
            memory: Memory::PerNode(1),
            gpus: GpuRequest { per_node: need.gpus, ..GpuRequest::default() },
            ..Request::default()
        });
        for _ in 0..need.copies {
            self.last_job += 1;
            let job = Job {
                id: JobId(self.last_job),
                priority: (!need.held).into(),
                reason: if need.held { "JobHeldUser" } else { "Resources" }.into(),
                submitted: now,
                request: Arc::clone(&request),
                ..Job::default()
            };
            self.jobs.push(Queued { job, need: need.clone(), left: need.seconds });
        }
    }

    pub fn has_job_on(&self, node: &NodeName) -> bool {
        self.jobs.iter().any(|it| it.job.nodes.iter().any(|name| name == node.as_str()))
    }

    pub fn is_reserved(&self, node: &NodeName) -> bool {
        self.reservations.iter().any(|it| it.nodes.contains(node.as_str()))
    }

    pub fn reserve(&mut self, nodes: BTreeSet<String>, start: u64, seconds: u64) {
        let name = format!("r{}", self.reservations.len() + 1);
        self.reservations.push(Reservation { name, nodes, start, end: start + seconds, ..Reservation::default() });
    }

    /// Gives a reservation other nodes, unless a new one has a job. Jobs here have no time limit, so any would overlap.
    pub fn move_reservation(&mut self, name: &str, nodes: &[String]) {
        let index = self.reservations.iter().position(|it| it.name == name).unwrap();
        let mut new = nodes.iter().filter(|node| !self.reservations[index].nodes.contains(*node));
        if !new.any(|node| self.has_job_on(&node.parse().unwrap())) {
            self.reservations[index].nodes = nodes.iter().cloned().collect();
        }
    }

    pub fn set_down(&mut self, name: &NodeName, reason: &str, now: u64) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        (node.state.down, node.reason) = (true, reason.to_owned());
        for it in self.jobs.iter_mut().filter(|it| it.job.nodes.iter().any(|node| node == name.as_str())) {
            let restarts = it.job.restarts + 1;
            let job = Job { state: JobState::Pending, nodes: Vec::new(), restarts, submitted: now, ..it.job.clone() };
            (it.job, it.left) = (Job { eligible: Some(now + 121), ..job }, it.need.seconds);
        }
        self.count_allocations(now);
    }

    /// A job gets on only while every one of its nodes is alive.
    pub fn run_for_a_second(&mut self, is_alive: impl Fn(&Node) -> bool, now: u64) {
        for it in self.jobs.iter_mut().filter(|it| it.job.state == JobState::Running) {
            it.left -= u32::from(it.job.nodes.iter().all(|name| is_alive(&self.nodes[&name.parse().unwrap()])));
        }
        self.jobs.retain(|it| it.left > 0);
        self.reservations.retain(|it| it.end > now);
        self.count_allocations(now);
    }

    /// Starts whatever fits, lightest nodes first.
    pub fn schedule(&mut self, now: u64) {
        for index in 0..self.jobs.len() {
            let Queued { job, need, .. } = &self.jobs[index];
            if job.state != JobState::Pending || job.priority == 0 || job.eligible > Some(now) {
                continue;
            }
            let fits = |node: &&Node| {
                let (all, used) = (node.shape.resources(), node.allocated);
                let is_suspended = used.cpus == 0 && self.has_job_on(&node.name);
                let is_open = node.state == Default::default() && !is_suspended && !self.is_reserved(&node.name);
                is_open && used.cpus + need.cpus <= all.cpus && used.gpus + need.gpus <= all.gpus
            };
            let mut free: Vec<_> = self.nodes.values().filter(fits).collect();
            free.sort_by_key(|node| node.shape.weight());
            if let Some(chosen) = free.get(..need.nodes as usize) {
                let nodes = chosen.iter().map(|node| node.name.to_string()).collect();
                (self.jobs[index].job.nodes, self.jobs[index].job.state) = (nodes, JobState::Running);
                self.count_allocations(now);
            }
        }
    }

    /// As in Slurm, a suspended job does not show on its node.
    pub fn count_allocations(&mut self, now: u64) {
        for node in self.nodes.values_mut() {
            let is_here =
                |it: &&Queued| it.job.state == JobState::Running && it.job.nodes.contains(&node.name.to_string());
            let (cpus, gpus) =
                self.jobs.iter().filter(is_here).fold((0, 0), |sum, it| (sum.0 + it.need.cpus, sum.1 + it.need.gpus));
            node.allocated = Resources { cpus, gpus, memory_mib: 0 };
            if cpus > 0 {
                node.last_busy = now;
            }
        }
    }
}
