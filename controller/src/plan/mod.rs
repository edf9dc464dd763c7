//! The planner: a pure function from what is known to what should be done, and why.

mod action;
mod advice;
mod bookings;
mod demand;
mod explain;
mod failures;
mod grow;
mod jobs;
mod memory;
mod oneflow;
mod reaper;
mod refresh;
mod shapes;
mod shrink;
mod summary;
mod terminate;
mod view;

use std::collections::BTreeSet;

use oneburst_cluster::Config;
use oneburst_onegate::VmId;

pub use action::{Action, Step};
pub use bookings::placeholder;
pub use explain::Explanations;
pub use memory::Memory;
pub use summary::{BookingSummary, PoolSummary, Summary, WorkerSummary};

use crate::snapshot::Snapshot;
use crate::time::Time;
use view::{Phase, View};

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// To be kept before any step is taken, and given to the next plan.
    pub memory: Memory,
    /// `None` if too little is known to say anything.
    pub summary: Option<Summary>,
    pub explanations: Explanations,
    pub workers: Vec<WorkerSummary>,
    /// The VMs whose own records are worth reading.
    pub inspect: BTreeSet<VmId>,
    /// Something waits only for a second reading of OneGate.
    pub read_cloud_soon: bool,
    /// Something waits only for a second reading of Slurm.
    pub read_queue_soon: bool,
}

impl Plan {
    fn step(&mut self, action: Action, reason: impl Into<String>) {
        self.steps.push(Step { action, reason: reason.into() });
    }
}

pub fn plan(snapshot: &Snapshot, config: &Config, memory: &Memory, now: Time) -> Plan {
    let mut plan = Plan { memory: memory.clone(), ..Plan::default() };
    let (Some(cloud), Some(queue)) = (&snapshot.cloud, &snapshot.queue) else { return plan };
    let mut view = View::new(snapshot, cloud, queue, config, &mut plan.memory, now);

    shapes::learn(&view, &mut plan);
    shapes::restore_placeholders(&view, &mut plan);
    jobs::cut_requeue_delays(&view, &mut plan);
    jobs::release_after_a_failed_launch(&view, &mut plan);
    jobs::release_when_a_node_joins(&view, &mut plan);
    jobs::free_stranded(&view, &mut plan);
    jobs::delete_stand_ins(&view, &mut plan);

    // Unknown is not empty: every rule that touches a VM or removes its node needs a current listing.
    if view.sure {
        reaper::reap(&view, &mut plan);
        grow::settle_request(&view, snapshot.answer.as_ref(), &mut plan);
        failures::withdraw(&mut view, &mut plan);
    }
    let mut moves = bookings::Moves::default();
    bookings::fill(&mut view, &mut moves, &mut plan);
    let demand = demand::measure(&view, &mut plan.memory);
    let wanted = grow::wanted(&view, &demand, &plan.memory);
    if view.sure {
        oneflow::unblock(&mut view, &wanted, &mut plan);
        refresh::replace_outdated(&mut view, &mut plan);
    }
    shrink::release_idle(&mut view, &demand, &mut plan);
    if view.sure {
        terminate::see_off(&view, &mut plan);
        bookings::vacate(&view, &mut moves);
        grow::ask(&view, &demand, &wanted, &mut plan);
    }
    moves.add_to(&mut plan);

    let is_in_flux = |phase| !matches!(phase, Phase::Usable | Phase::Kept | Phase::Faulted | Phase::Draining);
    plan.inspect = view.workers().filter(|it| it.listed && is_in_flux(it.phase)).map(|it| it.id).collect();
    plan.explanations = explain::explain(&view, &demand, &plan.memory);
    plan.summary = Some(summary::summarise(&view, &demand, &wanted, &plan));
    plan.workers = summary::workers(&view);
    plan
}

/// `1 VM`, `3 VMs`.
pub(crate) fn count<N: TryInto<u64>>(number: N, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
