//! The steps that change Slurm's nodes, jobs and reservations.

use oneburst_planner::Outcome;
use oneburst_slurm::{Error, JobHandle, NamedNodes, NodeChange, NodeName, SlurmWriter};

pub enum Change<'a> {
    Node(&'a NodeName, NodeChange<'a>),
    MoveReservation { name: &'a str, nodes: &'a [String] },
    Hasten { job: &'a JobHandle },
    Release { job: &'a JobHandle },
    NamedNodes { job: &'a JobHandle, nodes: &'a NamedNodes, missing: &'a [NodeName] },
    PreemptMode { partition: &'a str, mode: &'a str },
}

/// Changes of one kind, which share a command.
enum Batch<'a> {
    MoveReservation { name: &'a str, nodes: &'a [String] },
    Nodes(NodeChange<'a>, Vec<&'a NodeName>),
    Hasten(Vec<&'a JobHandle>),
    Release(Vec<&'a JobHandle>),
    NamedNodes { jobs: Vec<&'a JobHandle>, nodes: &'a NamedNodes, missing: &'a [NodeName] },
    PreemptMode { partition: &'a str, mode: &'a str },
}

/// Returns what came of each change, in their order. Losing hundreds of VMs costs no more commands than losing one.
pub async fn apply_changes(slurm: &SlurmWriter, changes: &[Change<'_>]) -> Vec<Outcome> {
    let mut batches: Vec<(Batch, Vec<usize>)> = Vec::new();
    for (index, change) in changes.iter().enumerate() {
        match batches.iter_mut().find_map(|(batch, members)| batch.take(change).then_some(members)) {
            Some(members) => members.push(index),
            None => batches.push((Batch::of(change), vec![index])),
        }
    }
    batches.sort_by_key(|(batch, _)| batch.rank());
    let mut outcomes = vec![Outcome::Done; changes.len()];
    for (batch, members) in batches {
        let outcome = outcome(batch.run(slurm).await, members.len());
        members.into_iter().for_each(|index| outcomes[index] = outcome.clone());
    }
    outcomes
}

/// What came of each of the `steps` that shared a command.
pub(super) fn outcome(result: Result<(), Error>, steps: usize) -> Outcome {
    match result {
        Ok(()) => Outcome::Done,
        Err(error @ Error::TimedOut { .. }) => Outcome::Unknown(error.to_string()),
        // When Slurm refuses one of several, it may have changed the others.
        Err(error @ Error::Failed { .. }) if steps > 1 => Outcome::Unknown(error.to_string()),
        Err(error) if error.says("Invalid node name") => Outcome::Skipped("the node has gone meanwhile".to_owned()),
        Err(error) => Outcome::Failed(error.to_string()),
    }
}

impl<'a> Batch<'a> {
    fn of(change: &Change<'a>) -> Self {
        match *change {
            Change::Node(node, change) => Self::Nodes(change, vec![node]),
            Change::MoveReservation { name, nodes } => Self::MoveReservation { name, nodes },
            Change::Hasten { job } => Self::Hasten(vec![job]),
            Change::Release { job } => Self::Release(vec![job]),
            Change::NamedNodes { job, nodes, missing } => Self::NamedNodes { jobs: vec![job], nodes, missing },
            Change::PreemptMode { partition, mode } => Self::PreemptMode { partition, mode },
        }
    }

    /// Adds a change that is of this batch's kind, and says whether it is.
    fn take(&mut self, change: &Change<'a>) -> bool {
        match (self, change) {
            (Self::Nodes(kind, nodes), Change::Node(node, change)) if kind == change => nodes.push(node),
            (Self::Hasten(jobs), Change::Hasten { job }) | (Self::Release(jobs), Change::Release { job }) => {
                jobs.push(job)
            }
            (
                Self::NamedNodes { jobs, nodes, missing },
                Change::NamedNodes { job, nodes: same, missing: same_missing },
            ) if (*nodes, *missing) == (*same, *same_missing) => jobs.push(job),
            _ => return false,
        }
        true
    }

    /// A reservation or a job lets go of a node before that is deleted, and Slurm deletes no node that still has a job.
    fn rank(&self) -> u8 {
        match self {
            Self::MoveReservation { .. } | Self::NamedNodes { .. } | Self::PreemptMode { .. } => 0,
            Self::Nodes(NodeChange::Delete, _) => 2,
            Self::Nodes(..) => 1,
            Self::Hasten(_) | Self::Release(_) => 3,
        }
    }

    async fn run(&self, slurm: &SlurmWriter) -> Result<(), Error> {
        match self {
            Self::MoveReservation { name, nodes } => slurm.move_reservation(name, nodes).await,
            Self::Nodes(change, nodes) => slurm.change(nodes, *change).await,
            Self::Hasten(jobs) => slurm.hasten(jobs).await,
            Self::Release(jobs) => slurm.release(jobs).await,
            Self::NamedNodes { jobs, nodes, missing } => {
                with_stand_ins(slurm, missing, slurm.rename_nodes_of(jobs, nodes)).await
            }
            Self::PreemptMode { partition, mode } => slurm.set_preempt_mode(partition, mode).await,
        }
    }
}

/// Has the `missing` nodes exist for as long as `work` takes.
async fn with_stand_ins(
    slurm: &SlurmWriter,
    missing: &[NodeName],
    work: impl Future<Output = Result<(), Error>>,
) -> Result<(), Error> {
    let mut made = Vec::new();
    for name in missing {
        // This fails for a node that has come back under its name, which serves just as well.
        made.extend(slurm.create_stand_in(name).await.ok().map(|()| name));
    }
    work.await.and(slurm.change(&made, NodeChange::Delete).await)
}
