//! The roll call keeps new jobs off the nodes until a slurmctld that has just started knows what runs there.
//!
//! slurmctld saves its state every five seconds, so after a crash it has forgotten some starts and ends. It would start
//! such a job again on a node that has just killed its first run, which makes it FAIL. And it would take a job that has
//! ended for a running one until the node next registers, half an hour later.

use std::time::Duration;

use oneburst_model::{Mark, Moment, ServiceId};
use oneburst_slurm::Node;

use crate::action::Action;
use crate::draft::Draft;
use crate::memory::RollCall;
use crate::snapshot::Slurmctld;

/// Slurm misses no job until `BatchStartTimeout` and ten seconds have passed since it loaded its state.
const MARGIN: Duration = Duration::from_secs(12);
const LONGEST: Duration = Duration::from_secs(120);

/// Drains the nodes that were in service when slurmctld started, until each is seen drained, and resumes them in time.
/// With no `service` known, as when the cloud is down at boot, any worker of oneburst's counts as this cluster's.
pub(crate) fn hold(
    nodes: &[Node],
    service: Option<ServiceId>,
    slurmctld: impl Into<Option<Slurmctld>>,
    draft: &mut Draft,
    now: Moment,
) {
    let Some(slurmctld) = slurmctld.into() else { return };
    if let Some(recovered_at) = slurmctld.recovered_at {
        drain(nodes, service, recovered_at, draft);
    }
    if now.since(slurmctld.loaded_at) > (slurmctld.batch_start_timeout + MARGIN).min(LONGEST) {
        // A resume makes the node register, and Slurm then requeues the jobs that are not there.
        for node in nodes.iter().filter(|node| node.mark() == Some(Mark::RollCall)) {
            draft.step(Action::Resume { node: node.name.clone() }, "the roll call is over");
        }
    }
}

fn drain(nodes: &[Node], service: Option<ServiceId>, recovered_at: Moment, draft: &mut Draft) {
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
