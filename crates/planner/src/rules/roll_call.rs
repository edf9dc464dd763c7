//! The roll call keeps new jobs off the nodes until a slurmctld that has just started knows what runs there.
//!
//! slurmctld saves its state every five seconds, so after a crash it has forgotten some starts and ends. It would start
//! such a job again on a node that has just killed its first run, which makes it FAIL. And it would take a job that has
//! ended for a running one until the node next registers, half an hour later.

use std::time::Duration;

use oneburst_model::{Mark, Moment, ServiceId};
use oneburst_slurm::Node;

use crate::action::{Action, Step};
use crate::draft::Draft;
use crate::memory::RollCall;
use crate::snapshot::Slurmctld;

/// Slurm misses no job until `BatchStartTimeout` and ten seconds have passed since it loaded its state.
const MARGIN: Duration = Duration::from_secs(12);
const LONGEST: Duration = Duration::from_secs(120);

pub(crate) fn is_on(slurmctld: Slurmctld, now: Moment) -> bool {
    now.since(slurmctld.loaded_at) <= (slurmctld.batch_start_timeout + MARGIN).min(LONGEST)
}

/// Drains the nodes that were in service when slurmctld started, until each is seen drained.
/// With no `service` known, as when the cloud is down at boot, any worker of oneburst's counts as this cluster's.
pub(crate) fn begin(nodes: &[Node], service: Option<ServiceId>, slurmctld: Slurmctld, draft: &mut Draft) {
    let Some(recovered_at) = slurmctld.recovered_at else { return };
    let earlier = draft.memory.roll_call.take().filter(|roll_call| roll_call.recovered_at == recovered_at);
    let is_due = |node: &&Node| {
        earlier.as_ref().is_none_or(|roll_call| roll_call.to_drain.contains(&node.name))
            && !(node.state.drain || node.state.down)
            && node.tag().is_some_and(|tag| service.is_none_or(|own| own == tag.service))
    };
    let mut roll_call = RollCall { recovered_at, to_drain: Default::default() };
    for node in nodes.iter().filter(is_due) {
        let reason = "slurmctld has started, so no job starts there until it has said what it runs";
        draft.step(Action::Drain { node: node.name.clone(), mark: Mark::RollCall }, reason);
        roll_call.to_drain.insert(node.name.clone());
    }
    draft.memory.roll_call = Some(roll_call);
}

/// Resumes the nodes once the roll call is over. One that still has steps of a forgotten job waits for those to end.
pub(crate) fn end(nodes: &[Node], slurmctld: Slurmctld, draft: &mut Draft, now: Moment) {
    for node in nodes.iter().filter(|node| matches!(node.mark(), Some(Mark::RollCall | Mark::Clearing))) {
        let is_drained_anew =
            |step: &Step| matches!(&step.action, Action::Drain { node: name, .. } if *name == node.name);
        if is_on(slurmctld, now) || draft.steps.iter().any(is_drained_anew) {
            continue;
        }
        let name = node.name.clone();
        if !node.tag().is_some_and(|tag| draft.memory.has_stray_steps(tag.vm, now)) {
            // A resume makes the node register, and Slurm then requeues the jobs that are not there.
            draft.step(Action::Resume { node: name }, "the roll call is over");
        } else if node.mark() == Some(Mark::RollCall) {
            let reason = "it still has steps of a job that slurmctld has forgotten";
            draft.step(Action::Drain { node: name, mark: Mark::Clearing }, reason);
        }
    }
}
