//! The planner: a pure function from what is known to what should be done, and why.
//!
//! It does no I/O and reads no clock. [`plan`] takes a [`Snapshot`] of Slurm, the cloud and the workers' reports, and the
//! [`Memory`] that the last plan left. The rules are named functions, and `stages.rs` says in which order they run.

mod action;
mod demand;
mod draft;
mod memory;
mod report;
mod rules;
mod snapshot;
mod stages;
mod stranding;
mod view;
mod worker_report;

use std::collections::BTreeSet;

use oneburst_cluster::Config;
use oneburst_model::{Now, Problem, VmId};
use oneburst_slurm::{Node, NodeName};

pub use action::{Action, LearnedShape, Outcome, Step, StepResult};
use draft::Draft;
pub use memory::{Memory, StoredMemory};
pub use report::{BookingSummary, Explanations, PoolSummary, Summary, WorkerCondition, WorkerState, WorkerSummary};
pub use rules::pools::pools_named_by;
pub use snapshot::{OLDEST_LISTING, Orders, Queue, Refresh, Shapes, Slurmctld, Snapshot};
pub use stranding::jobs_stranded_by;
pub use view::site::{site_nodes_of, takes_vms_of};
pub use worker_report::{Reports, Testimony, Unreachable, WorkerReport};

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
    /// A silent worker will be lost unless it answers, so each round of probes calls for a plan, however busy the loop is.
    pub awaits_probes: bool,
}

pub fn plan(snapshot: &Snapshot, config: &Config, memory: &Memory, now: Now) -> Plan {
    let mut draft = Draft::new(memory);
    let report = stages::run(snapshot, config, &mut draft, now);
    finish(draft, snapshot, report)
}

/// Only the steps that a joining worker waits for: its export, and the opening of its node. A whole reading of Slurm for
/// each such worker would cost too much, so the snapshot may have an earlier queue beside fresh reports and exports.
///
/// `joining` are the nodes that Slurm shows now as drained for `Mark::Joining`. They are worth reading while
/// [`Plan::awaits_nodes`] is set. [`Plan::read_queue_soon`] says that a worker needs a whole plan.
pub fn plan_joins(snapshot: &Snapshot, joining: &[NodeName], config: &Config, memory: &Memory, now: Now) -> Plan {
    let mut draft = Draft::new(memory);
    rules::exports::grant(snapshot, &mut draft);
    rules::joining::open_new(snapshot, joining, config, &mut draft, now.steady);
    finish(draft, snapshot, Plan::default())
}

/// The roll call alone, for the moment after slurmctld has started, when reading the whole queue would take too long.
pub fn plan_roll_call(nodes: &[Node], slurmctld: Slurmctld, memory: &Memory, now: Now) -> Plan {
    let mut draft = Draft::new(memory);
    rules::roll_call::begin(nodes, None, slurmctld, &mut draft);
    rules::roll_call::end(nodes, slurmctld, &mut draft, now.steady);
    finish(draft, &Snapshot::default(), Plan::default())
}

fn finish(draft: Draft, snapshot: &Snapshot, report: Plan) -> Plan {
    let Draft { mut steps, memory, read_cloud_soon, read_queue_soon, awaits_nodes, awaits_probes, still_wanted: _ } =
        draft;
    steps.retain(|step| !snapshot.under_way.contains(&step.action));
    if let Some(cloud) = &snapshot.cloud {
        steps.iter_mut().for_each(|step| step.locate(cloud));
    }
    Plan { steps, memory, read_cloud_soon, read_queue_soon, awaits_nodes, awaits_probes, ..report }
}
