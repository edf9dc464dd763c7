//! Removes the nodes of VMs that are gone.
//!
//! A node whose VM is missing is drained at once. When a second reading agrees it is set down, which requeues its
//! jobs, and deleted. A silent node whose VM still runs is left to Slurm's own timeout.

use std::collections::HashSet;

use oneburst_appliance::Mark;
use oneburst_slurm::Node;

use super::view::{View, Worker};
use super::{Action, Plan};

pub(super) fn reap(view: &View, plan: &mut Plan) {
    let mut deleted = HashSet::new();
    for worker in view.workers().chain(view.strays.iter().filter(|stray| !stray.listed)) {
        let first_reading = plan.memory.vm(worker.id).gone_at.take();
        let Some(node) = worker.node else { continue };
        let Some(reading) = worker.seen_dead_at else {
            // Either the listing is older than the node, or the VM is back.
            plan.read_cloud_soon |= !worker.listed;
            give_back(worker, node, plan);
            continue;
        };
        let first_reading = *plan.memory.vm(worker.id).gone_at.insert(first_reading.unwrap_or(reading));
        let fate = match worker.state().filter(|_| worker.listed) {
            Some(state) => format!("its VM {} is {state}", worker.id),
            None => format!("its VM {} is no longer in the service", worker.id),
        };
        if reading > first_reading {
            remove(view, worker, node, &fate, &mut deleted, plan);
        } else {
            plan.read_cloud_soon = true;
            if !node.state.drain && !node.state.down {
                plan.step(Action::Drain { node: node.name.clone(), mark: Mark::Missing }, fate);
            }
        }
    }
    for stray in view.strays.iter().filter(|stray| stray.listed) {
        if let Some(node) = stray.node.filter(|node| node.state.down && !Mark::set_by_administrator(node)) {
            remove(view, stray, node, &format!("its VM {} has another name now", stray.id), &mut deleted, plan);
        }
    }
}

fn give_back(worker: &Worker, node: &Node, plan: &mut Plan) {
    if worker.mark == Some(Mark::Missing) && worker.listed && worker.detail.is_some() {
        plan.step(Action::Resume { node: node.name.clone() }, format!("its VM {} is there after all", worker.id));
    }
}

fn remove<'a>(
    view: &View,
    worker: &Worker,
    node: &'a Node,
    fate: &str,
    deleted: &mut HashSet<&'a str>,
    plan: &mut Plan,
) {
    if !node.state.down || worker.has_work() {
        let jobs = if worker.jobs > 0 {
            format!("; this requeues {}", super::count(worker.jobs, "job"))
        } else {
            String::new()
        };
        plan.step(Action::Down { node: node.name.clone() }, format!("{fate}{jobs}"));
    }
    if !worker.is_reserved() && !is_last_of_a_reservation(view, node, deleted) {
        deleted.insert(node.name.as_str());
        plan.step(Action::Delete { node: node.name.clone() }, fate);
    }
}

/// Slurm purges a reservation that loses its last node.
fn is_last_of_a_reservation(view: &View, node: &Node, deleted: &HashSet<&str>) -> bool {
    let stays = |other: &String| other != node.name.as_str() && !deleted.contains(other.as_str());
    view.queue.reservations.iter().any(|it| it.nodes.contains(node.name.as_str()) && !it.nodes.iter().any(stays))
}
