//! Works out what each VM's time goes to at the moment.

use std::collections::{BTreeMap, HashMap};

use oneburst_planner::{WorkerState, WorkerSummary};
use oneburst_slurm::{Job, JobState};

use super::open_vm::Shares;
use super::rows::Use;

/// The CPUs that each user and account has on each node.
pub struct NodeShares<'a>(HashMap<&'a str, BTreeMap<(u32, &'a str), f64>>);

impl<'a> NodeShares<'a> {
    pub fn of(jobs: &'a [Job]) -> Self {
        let mut nodes: HashMap<_, BTreeMap<_, f64>> = HashMap::new();
        for job in jobs.iter().filter(|job| job.state != JobState::Pending) {
            let request = &job.request;
            let cpus = f64::from(request.tasks.max(1)) * f64::from(request.cpus_per_task.max(1));
            for node in &job.nodes {
                let owner = (request.owner.uid, request.owner.account.as_str());
                *nodes.entry(node.as_str()).or_default().entry(owner).or_default() += cpus / job.nodes.len() as f64;
            }
        }
        Self(nodes)
    }

    /// A busy VM is charged whole to its jobs, by their CPUs.
    pub fn uses_of(&self, worker: &WorkerSummary) -> Shares {
        match (worker.state, worker.node.as_ref().and_then(|node| self.0.get(node.as_str()))) {
            (WorkerState::Busy, Some(owners)) => {
                let all: f64 = owners.values().sum();
                let share = |(&(uid, account), cpus): (&(u32, &str), &f64)| {
                    (Use::Job { uid, account: account.to_owned() }, cpus / all)
                };
                owners.iter().map(share).collect()
            }
            (WorkerState::Booting, _) => vec![(Use::Boot, 1.0)],
            _ => vec![(Use::Idle, 1.0)],
        }
    }
}
