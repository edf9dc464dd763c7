//! The steps that change Slurm.

use oneburst_appliance::Mark;
use oneburst_cluster::CpuBind;
use oneburst_slurm::{NodeChange, NodeName, Slurm};

use crate::plan::{Action, Step};

/// Steps of one kind share a command, so that losing hundreds of VMs costs no more than losing one.
pub async fn apply_to_slurm(slurm: &Slurm, steps: &[Step]) {
    let mut changes: Vec<(NodeChange, Vec<&NodeName>)> = Vec::new();
    let (mut hasten, mut release, mut outcomes) = (Vec::new(), Vec::new(), Vec::new());
    for step in steps {
        let (node, change) = match &step.action {
            Action::Drain { node, mark } => (node, NodeChange::Drain { reason: mark.reason() }),
            Action::Resume { node } => (node, NodeChange::Resume),
            Action::Open { node, cpu_bind } => (node, NodeChange::Open { cpu_bind: cpu_bind.map(CpuBind::as_str) }),
            Action::MoveReservation { reservation, nodes } => {
                outcomes.push(slurm.move_reservation(reservation, nodes).await);
                continue;
            }
            Action::Down { node } => (node, NodeChange::Abandon { reason: Mark::Missing.reason() }),
            Action::Delete { node } => (node, NodeChange::Delete),
            Action::RestorePlaceholder { node } => (node, NodeChange::Future),
            Action::Hasten { job } => {
                hasten.push(job.clone());
                continue;
            }
            Action::Release { job } => {
                release.push(job.clone());
                continue;
            }
            _ => continue,
        };
        match changes.iter_mut().find(|(known, _)| *known == change) {
            Some((_, nodes)) => nodes.push(node),
            None => changes.push((change, vec![node])),
        }
    }
    // Slurm deletes no node that still has a job.
    changes.sort_by_key(|(change, _)| *change == NodeChange::Delete);
    for (change, nodes) in changes {
        outcomes.push(slurm.change(&nodes, change).await);
    }
    outcomes.extend([slurm.hasten(&hasten).await, slurm.release(&release).await]);
    for error in outcomes.into_iter().filter_map(Result::err) {
        tracing::warn!("{error}");
    }
}
