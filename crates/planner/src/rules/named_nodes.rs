//! Changes which nodes waiting jobs may have: takes retired nodes out of their `-w` and `-x`, and lets them onto GPU VMs.
//!
//! Slurm fails a job whose required node is unknown at its next reconfigure, and refuses to release or change one that
//! excludes such a node. So the job is changed before the node is deleted, and a node that a job requires stays until
//! then.

use std::collections::{BTreeSet, HashMap};

use oneburst_model::PoolName;
use oneburst_slurm::{Constraint, Job, JobState, NamedNodes, NodeName, Request};

use crate::action::Action;
use crate::demand::Demand;
use crate::draft::Draft;
use crate::view::slots::is_placeholder;
use crate::view::{Phase, View};

/// Each different change is a command of its own.
const MOST_JOBS_IN_A_PLAN: usize = 200;

pub(crate) fn forget_retired(view: &View, draft: &mut Draft) {
    let names_any = |request: &Request| !request.required_nodes.is_empty() || !request.excluded_nodes.is_empty();
    let mut jobs =
        view.queue.jobs.iter().filter(|it| it.state == JobState::Pending && names_any(&it.request)).peekable();
    if jobs.peek().is_none() {
        return;
    }
    let nodes = Nodes::new(view);
    for action in jobs.filter_map(|job| nodes.change_to(job)).take(MOST_JOBS_IN_A_PLAN) {
        draft.step(action, "Slurm would fail it, or never start it, once such a node is gone");
    }
}

/// Takes the submit filter's feature out of the constraint of each job that only VMs with GPUs can run.
pub(crate) fn allow_gpu_vms(demand: &Demand, draft: &mut Draft) {
    for (job, constraint) in demand.need_gpu_vms.iter().take(MOST_JOBS_IN_A_PLAN) {
        let nodes = NamedNodes { feature: Some(constraint.clone()), ..NamedNodes::default() };
        let action = Action::ForgetNodes { job: job.clone(), nodes, missing: Vec::new() };
        draft.step(action, "it uses no GPU, but the pools without GPUs cannot run it");
    }
}

struct Nodes<'a> {
    view: &'a View<'a>,
    /// Every node, with its pool if it is about to be deleted.
    known: HashMap<&'a str, Option<PoolName>>,
}

impl<'a> Nodes<'a> {
    fn new(view: &'a View<'a>) -> Self {
        let mut known: HashMap<_, _> = view.queue.nodes.iter().map(|node| (node.name.as_str(), None)).collect();
        for worker in view.workers().chain(&view.orphans) {
            let Some(node) = worker.node else { continue };
            if worker.phase == Phase::Leaving || (node.state.down && matches!(worker.phase, Phase::Gone | Phase::Off)) {
                known.insert(node.name.as_str(), node.tag().map(|tag| tag.pool));
            }
        }
        Self { view, known }
    }

    fn is_missing(&self, name: &str) -> bool {
        self.view.is_own_name(name)
            && !self.known.contains_key(name)
            && !self.view.pools.iter().any(|it| is_placeholder(it.name, &it.settings, name))
    }

    fn retiring_from(&self, name: &str) -> Option<&PoolName> {
        self.known.get(name)?.as_ref()
    }

    /// The list without its retired nodes, if it has any.
    fn shortened(&self, names: &[String]) -> Option<Vec<String>> {
        let stays = |name: &&String| !self.is_missing(name) && self.retiring_from(name).is_none();
        Some(names.iter().filter(stays).cloned().collect::<Vec<_>>()).filter(|kept| kept.len() < names.len())
    }

    fn change_to(&self, job: &Job) -> Option<Action> {
        let Request { required_nodes, excluded_nodes, constraint, min_nodes, .. } = &*job.request;
        // A job that named all its nodes stays on their kind of hardware.
        let pools: BTreeSet<_> = required_nodes.iter().map(|name| self.retiring_from(name)).collect();
        let is_whole = pools.len() == 1 && required_nodes.len() >= *min_nodes as usize;
        let pool = pools.into_iter().flatten().next().filter(|_| is_whole && *constraint == Some(Constraint::None));
        let nodes = NamedNodes {
            required: self.shortened(required_nodes),
            excluded: self.shortened(excluded_nodes),
            feature: pool.map(PoolName::to_string),
        };
        let missing = required_nodes.iter().chain(excluded_nodes).filter(|name| self.is_missing(name));
        let missing = missing.filter_map(|name| name.parse::<NodeName>().ok()).collect();
        (nodes != NamedNodes::default()).then(|| Action::ForgetNodes { job: job.handle(), nodes, missing })
    }
}
