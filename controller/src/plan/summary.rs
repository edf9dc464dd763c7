//! The cluster in figures, for `oneburst status`.

use oneburst_cluster::PoolName;
use oneburst_onegate::{ServiceId, VmId};
use oneburst_slurm::JobState;
use serde::{Deserialize, Serialize};

use super::grow::Wanted;
use super::view::{Phase, PoolView, View};
use super::{Action, Plan, advice};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// Slurm knows every pool that can be known, and so accepts each job that one of them could run.
    pub ready: bool,
    pub service: Option<ServiceId>,
    pub service_state: Option<String>,
    pub pools: Vec<PoolSummary>,
    pub running_jobs: usize,
    pub pending_jobs: usize,
    /// The commonest reasons to wait, and for how many jobs each holds.
    pub waiting: Vec<(usize, String)>,
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolSummary {
    pub name: PoolName,
    pub min: u32,
    pub max: Option<u32>,
    pub shape: Option<String>,
    pub vms: u32,
    pub idle: u32,
    pub busy: u32,
    pub booting: u32,
    pub leaving: u32,
    /// Drained, silent, powered off or lost.
    pub unavailable: u32,
    /// VMs that it has yet to ask for.
    pub wanted: u32,
    pub newest_vm: Option<VmId>,
    pub paused: bool,
    pub refreshing: bool,
    pub backing_off: bool,
}

pub(super) fn summarise(view: &View, wanted: &[Wanted], plan: &Plan) -> Summary {
    let is_known = |pool: &PoolView| {
        let scouting = plan.memory.pools.get(pool.name).is_some_and(|memo| memo.scouting);
        let hindered = pool.orders.paused || plan.memory.failure(pool.name).is_some();
        hindered || !(scouting || (pool.needs_shape() && pool.learned.is_none()))
    };
    let learning = plan.steps.iter().any(|step| matches!(step.action, Action::Learn { .. }));
    let pending = view.queue.jobs.iter().filter(|job| job.state == JobState::Pending);
    Summary {
        ready: !learning && view.pools.iter().all(is_known),
        service: Some(view.cloud.service),
        service_state: Some(view.cloud.state.to_string()),
        pools: view.pools.iter().zip(wanted).map(|(pool, wanted)| pool_summary(view, pool, wanted, plan)).collect(),
        running_jobs: view.queue.jobs.len() - pending.clone().count(),
        pending_jobs: pending.map(|job| job.array.map_or(1, |tasks| tasks.count as usize)).sum(),
        waiting: plan.explanations.commonest(4),
        problems: advice::problems(view, &plan.memory),
    }
}

fn pool_summary(view: &View, pool: &PoolView, wanted: &Wanted, plan: &Plan) -> PoolSummary {
    let idle = pool.workers.iter().filter(|worker| worker.is_idle()).count() as u32;
    PoolSummary {
        name: pool.name.clone(),
        min: pool.settings.min,
        max: pool.settings.max,
        shape: pool.learned.map(|learned| learned.shape.summary()),
        vms: pool.live(),
        idle,
        busy: pool.count(&[Phase::Usable]) - idle,
        booting: pool.count(&[Phase::Coming]),
        leaving: pool.count(&[Phase::Leaving, Phase::Draining]),
        unavailable: pool.count(&[Phase::Kept, Phase::Faulted, Phase::Silent, Phase::Off]),
        wanted: wanted.vms,
        newest_vm: pool.role.vms.iter().copied().chain(pool.learned.map(|learned| learned.from)).max(),
        paused: pool.orders.paused,
        refreshing: pool.orders.refresh.is_some(),
        backing_off: plan.memory.is_backing_off(pool.name, view.now),
    }
}
