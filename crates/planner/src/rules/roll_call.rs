//! The roll call keeps new jobs off the nodes until a slurmctld that has just started knows what runs there.
//!
//! slurmctld saves its state every five seconds, so after a crash it has forgotten some starts and ends. It would start
//! such a job again on a node that has just killed its first run, which makes it FAIL. And it would take a job that has
//! ended for a running one until the node next registers, half an hour later.

use std::collections::BTreeSet;

use oneburst_model::{Mark, Moment, ServiceId};
use oneburst_slurm::Node;

use crate::action::{Action, Step};
use crate::draft::Draft;
use crate::memory::RollCall;
use crate::snapshot::Slurmctld;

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
    if slurmctld.may_miss_jobs(now) {
        return;
    }
    let taken_out = |step: &Step| match &step.action {
        Action::Drain { node, .. } | Action::Down { node } | Action::Evict { node, .. } | Action::Delete { node } => {
            Some(node.clone())
        }
        _ => None,
    };
    let taken_out: BTreeSet<_> = draft.steps.iter().filter_map(taken_out).collect();
    let is_due =
        |node: &&Node| matches!(node.mark(), Some(Mark::RollCall | Mark::Clearing)) && !taken_out.contains(&node.name);
    for node in nodes.iter().filter(is_due) {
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
