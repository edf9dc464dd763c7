//! The planner: a pure function from what is known to what should be done, and why.
//!
//! It does no I/O and reads no clock. [`plan`] takes a [`Snapshot`] of Slurm and the cloud, and the [`Memory`] that the
//! last plan left. The rules are named functions, which run in the order that `plan` lists them.

mod action;
mod demand;
mod draft;
mod memory;
mod report;
mod rules;
mod snapshot;
mod view;
mod worker_report;

use std::collections::BTreeSet;

use oneburst_cluster::Config;
use oneburst_model::{Now, Problem, VmId};
use oneburst_slurm::Node;

pub use action::{Action, LearnedShape, Outcome, Step, StepResult};
use draft::Draft;
pub use memory::{Memory, StoredMemory};
pub use report::{BookingSummary, Explanations, PoolSummary, Summary, WorkerState, WorkerSummary};
pub use rules::pools::pools_named_by;
use rules::{bookings, exports, failures, grow, jobs, pools, reaper, refresh, results, roll_call, shapes};
use rules::{named_nodes, parking, placement, preemption, shrink, terminate, unblock};
pub use snapshot::{Orders, Queue, Refresh, Shapes, Slurmctld, Snapshot};
use view::View;
pub use view::site::{site_nodes_of, takes_vms_of};
pub use worker_report::{Reports, WorkerReport};

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// To be stored before any step is taken, and given to the next plan.
    pub memory: Memory,
    /// `None` unless both Slurm and the cloud have been read.
    pub summary: Option<Summary>,
    pub problems: Vec<Problem>,
    pub explanations: Explanations,
    pub workers: Vec<WorkerSummary>,
    /// The VMs whose own records are worth reading.
    pub inspect: BTreeSet<VmId>,
    /// The actions under way whose reason has gone. They must not be sent if they are still waiting their turn.
    pub withdrawn: Vec<Action>,
    /// Some rule waits only for a second reading of the cloud.
    pub read_cloud_soon: bool,
    /// Some rule waits only for a second reading of Slurm.
    pub read_queue_soon: bool,
    /// A worker has just started slurmd, and its node is to be opened as soon as Slurm shows it.
    pub awaits_nodes: bool,
}

pub fn plan(snapshot: &Snapshot, config: &Config, memory: &Memory, now: Now) -> Plan {
    let mut draft = Draft::new(memory);
    let mut plan = Plan::default();
    results::take_in(snapshot, &mut draft.memory, now.steady);
    if let Some(queue) = &snapshot.queue {
        let service = snapshot.cloud.as_ref().map(|cloud| cloud.service);
        roll_call::hold(&queue.nodes, service, snapshot.slurmctld, &mut draft, now.steady);
    }
    let mut pool_names = pools::choose(snapshot, config, &mut draft, now.steady);
    pool_names.extend(config.pools.iter().filter(|(_, pool)| pool.is_login).map(|(name, _)| name.clone()));
    exports::withdraw_unlisted(snapshot, &mut draft, now.steady);
    if let Some(view) = View::new(snapshot, &pool_names, config, &mut draft.memory, now) {
        plan = plan_with_view(view, snapshot, &mut draft);
    }
    plan.problems.extend(results::failing_steps(&draft.memory, snapshot.cloud.as_ref()));
    plan.withdrawn = results::withdrawn(snapshot, &draft);
    if let Some(cloud) = &snapshot.cloud {
        draft.steps.iter_mut().for_each(|step| step.locate(cloud));
    }
    finish(draft, plan)
}

/// The roll call alone, for the moment after slurmctld has started, when reading the whole queue would take too long.
pub fn plan_roll_call(nodes: &[Node], slurmctld: Slurmctld, memory: &Memory, now: Now) -> Plan {
    let mut draft = Draft::new(memory);
    roll_call::hold(nodes, None, slurmctld, &mut draft, now.steady);
    finish(draft, Plan::default())
}

/// Runs the rules that need both Slurm and the cloud, and returns what the plan reports.
fn plan_with_view(mut view: View, snapshot: &Snapshot, draft: &mut Draft) -> Plan {
    shapes::learn(&view, draft);
    shapes::restore_placeholders(&view, draft);
    jobs::note_runs_on_vms(&view, draft);
    jobs::cut_requeue_delays(&view, draft);
    jobs::release_after_a_failed_launch(&view, draft);
    jobs::release_when_a_node_joins(&view, draft);
    jobs::free_stranded(&view, draft);
    jobs::delete_stand_ins(&view, draft);
    jobs::delete_remade_nodes(&view, draft);

    // Unknown is not empty: every rule that touches a VM or removes its node needs a current listing.
    if view.listing_is_current {
        reaper::reap(&view, draft);
        reaper::reap_earlier_deployments(&view, draft);
        grow::settle_requests(&view, draft);
        parking::attend(&mut view, draft);
        placement::note_moving_queues(&view, &mut draft.memory);
        failures::withdraw(&mut view, draft);
    }
    let mut moves = bookings::Moves::default();
    bookings::fill(&mut view, &mut moves, draft);
    let demand = demand::measure(&view, &mut draft.memory);
    draft.read_queue_soon |= demand.times_an_array;
    grow::note_hidden_limits(&view, &demand, &mut draft.memory);
    let requests = grow::wanted(&view, &demand, &draft.memory);
    let wanted: Vec<u32> = requests.iter().map(|of_a_pool| of_a_pool.iter().map(|it| it.vms).sum()).collect();
    if view.listing_is_current {
        unblock::unblock(&mut view, &wanted, draft);
        refresh::replace_outdated(&mut view, draft);
    }
    shrink::release_idle(&mut view, &demand, draft);
    named_nodes::forget_retired(&view, draft);
    preemption::prefer_growing(&view, &snapshot.preemptible, &demand, draft);
    if view.listing_is_current {
        terminate::terminate_drained(&view, draft);
        bookings::vacate(&view, &mut moves);
        parking::wake_or_park(&view, &requests, draft);
        grow::ask(&view, &demand, &requests, draft);
    }
    moves.add_to(draft);

    let explanations = report::explain(&view, &demand, &draft.memory);
    Plan {
        summary: Some(report::summarise(&view, &demand, &wanted, draft, &explanations)),
        problems: report::problems(&view, &demand, &wanted, &draft.memory),
        workers: report::workers(&view),
        inspect: view.workers().filter(|worker| worker.is_in_flux()).map(|worker| worker.id).collect(),
        explanations,
        ..Plan::default()
    }
}

fn finish(draft: Draft, report: Plan) -> Plan {
    let Draft { steps, memory, read_cloud_soon, read_queue_soon, justified: _ } = draft;
    Plan { steps, memory, read_cloud_soon, read_queue_soon, ..report }
}
