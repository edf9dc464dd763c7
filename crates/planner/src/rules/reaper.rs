//! Removes the nodes of VMs that are gone or lost.
//!
//! Such a node is drained at once. When a second reading agrees, and its VM can do no harm, it is set down, which
//! requeues its jobs, and deleted.

use std::collections::HashSet;

use oneburst_model::{Mark, VmState, count};
use oneburst_slurm::Node;

use super::fencing;
use crate::action::Action;
use crate::draft::Draft;
use crate::view::{View, Worker};

pub(crate) fn reap(view: &View, draft: &mut Draft) {
    let mut deleted = HashSet::new();
    for worker in view.workers().chain(view.orphans.iter().filter(|orphan| !orphan.is_listed)) {
        let first_reading = draft.memory.vm(worker.id).gone_at.take();
        let Some(node) = worker.node.filter(|_| worker.is_cloud_readable) else { continue };
        let Some(reading) = worker.seen_dead_at else {
            // Either the listing is older than the node, or the VM is back.
            draft.read_cloud_soon |= !worker.is_listed;
            resume_if_back(view, worker, node, draft);
            continue;
        };
        let first_reading = *draft.memory.vm(worker.id).gone_at.insert(first_reading.unwrap_or(reading));
        let fate = match worker.state().filter(|_| worker.is_listed) {
            Some(VmState::Running) => format!("its {} has fallen silent", view.cloud.name_of(worker.id)),
            Some(state) => format!("its {} is {state}", view.cloud.name_of(worker.id)),
            None if view.cloud.abilities.makes_roles => "its VM is gone".to_owned(),
            None => format!("its VM {} is no longer in the service", worker.id),
        };
        if reading > first_reading {
            if fencing::ensure_harmless(worker, &fate, draft) {
                remove(view, worker, node, &fate, &mut deleted, draft);
            }
        } else {
            draft.read_cloud_soon = true;
            if !node.state.drain && !node.state.down {
                draft.step(Action::Drain { node: node.name.clone(), mark: Mark::Missing }, fate);
            }
        }
    }
    for orphan in view.orphans.iter().filter(|orphan| orphan.is_listed) {
        if let Some(node) = orphan.node.filter(|node| node.state.down && !node.set_by_administrator()) {
            remove(view, orphan, node, &format!("its VM {} has another name now", orphan.id), &mut deleted, draft);
        }
    }
}

/// With `[state]`, Slurm's state may come from a service that has been destroyed, with all its VMs.
pub(crate) fn reap_earlier_deployments(view: &View, draft: &mut Draft) {
    let is_earlier = |node: &&Node| node.tag().is_some_and(|tag| tag.service != view.cloud.service);
    for node in view.queue.nodes.iter().filter(|_| view.config.state.is_some()).filter(is_earlier) {
        let reason = "it is of an earlier deployment";
        if !node.state.down {
            draft.step(Action::Down { node: node.name.clone() }, reason);
        }
        if !is_last_of_a_reservation(view, node, &HashSet::new()) {
            draft.step(Action::Delete { node: node.name.clone() }, reason);
        }
    }
}

fn resume_if_back(view: &View, worker: &Worker, node: &Node, draft: &mut Draft) {
    // A node that has lost its address must register first.
    if worker.mark == Some(Mark::Missing) && worker.is_listed && worker.detail.is_some() && !node.is_abandoned() {
        draft.step(
            Action::Resume { node: node.name.clone() },
            format!("its {} is there after all", view.cloud.name_of(worker.id)),
        );
    }
}

fn remove<'a>(
    view: &View,
    worker: &Worker,
    node: &'a Node,
    fate: &str,
    deleted: &mut HashSet<&'a str>,
    draft: &mut Draft,
) {
    if !node.state.down || worker.has_work() {
        let jobs = if worker.load.jobs > 0 {
            format!("; this requeues {}", count(worker.load.jobs, "job"))
        } else {
            String::new()
        };
        draft.step(Action::Down { node: node.name.clone() }, format!("{fate}{jobs}"));
    }
    if !worker.is_reserved() && !worker.is_required && !is_last_of_a_reservation(view, node, deleted) {
        deleted.insert(node.name.as_str());
        draft.step(Action::Delete { node: node.name.clone() }, fate);
    }
}

/// Slurm purges a reservation that loses its last node.
pub(super) fn is_last_of_a_reservation(view: &View, node: &Node, deleted: &HashSet<&str>) -> bool {
    let stays = |other: &String| other != node.name.as_str() && !deleted.contains(other.as_str());
    view.queue.reservations.iter().any(|it| it.nodes.contains(node.name.as_str()) && !it.nodes.iter().any(stays))
}
