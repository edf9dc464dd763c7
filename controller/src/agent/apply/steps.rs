//! Carries out each kind of step, with one command for all that can share one.

use std::fmt::Display;
use std::path::Path;

use oneburst_model::{CpuBind, Mark, Moment};
use oneburst_planner::{Action, Outcome, Step};
use oneburst_slurm::{Job, NodeChange, SlurmWriter};

use crate::agent::Agent;
use crate::provider::{Provider, Request};
use crate::slurmctld::{Change, apply_changes};
use crate::store::{self, orders};

/// What the `srun` of a job shows that could not be requeued after its launch was lost.
const LOST_LAUNCH_NOTICE: &str =
    "slurmctld restarted as it started this job, and the launch was lost. Submit the job again";

impl<P: Provider> Agent<P> {
    /// Returns the outcomes of all steps but those that go on in the background.
    pub(super) async fn carry_out<'a>(&mut self, steps: &'a [Step], planned_at: Moment) -> Vec<(&'a Action, Outcome)> {
        let slurm = SlurmWriter::new(self.slurmctld().slurm.clone());
        let mut outcomes = Vec::new();
        let mut slurm_changes = Vec::new();
        let mut exports = Vec::new();
        let mut unexports = Vec::new();
        let mut registrations = Vec::new();
        for step @ Step { action, .. } in steps {
            if self.conflicts_with_rollout(action) {
                outcomes.push((action, Outcome::Skipped("a new configuration is being tried".to_owned())));
                continue;
            }
            let mut change = |change| slurm_changes.push((Some(action), change));
            let send = |request| self.applier.executor.start(step, request, planned_at);
            // Every action is named here, so that the compiler finds a new one.
            match action {
                Action::Drain { node, mark } => change(Change::Node(node, NodeChange::Drain { reason: mark.reason() })),
                Action::Resume { node } => change(Change::Node(node, NodeChange::Resume)),
                Action::Open { node, cpu_bind } => {
                    change(Change::Node(node, NodeChange::Open { cpu_bind: cpu_bind.map(CpuBind::as_str) }));
                }
                Action::Down { node } => {
                    change(Change::Node(node, NodeChange::Abandon { reason: Mark::Missing.reason() }))
                }
                Action::Evict { node, reason } => {
                    // A node that is only down returns to service at the next word from a slurmd.
                    slurm_changes.push((None, Change::Node(node, NodeChange::Drain { reason })));
                    slurm_changes.push((Some(action), Change::Node(node, NodeChange::Abandon { reason })));
                }
                Action::Delete { node } => change(Change::Node(node, NodeChange::Delete)),
                Action::RestorePlaceholder { node } => change(Change::Node(node, NodeChange::Future)),
                Action::MoveReservation { reservation: name, nodes } => change(Change::MoveReservation { name, nodes }),
                Action::Hasten { job } => change(Change::Hasten { job }),
                Action::Release { job } => change(Change::Release { job }),
                Action::ForgetNodes { job, nodes, missing } => change(Change::NamedNodes { job, nodes, missing }),
                Action::SetPreemptMode { partition, mode } => change(Change::PreemptMode { partition, mode }),
                Action::Requeue { job, node } => {
                    outcomes.push((action, outcome_of(slurm.requeue_or_cancel(*job, node, LOST_LAUNCH_NOTICE).await)));
                }
                Action::CancelInteractive { host, submitted_by } => {
                    outcomes.push((action, outcome_of(slurm.cancel_interactive_jobs(host, submitted_by.secs()).await)));
                }
                Action::Free { .. } | Action::Learn { .. } | Action::SetPools { .. } => {
                    self.applier.slurmctld.enqueue(action, planned_at);
                }

                Action::EndRefresh { pool } => {
                    outcomes.push((action, outcome_of(orders::end_refresh(Path::new(store::DIR), pool))));
                }
                Action::EndBackOff { pool } => {
                    outcomes.push((action, outcome_of(orders::set_retry(Path::new(store::DIR), pool, false))));
                }
                Action::Register { vm } => registrations.push((action, *vm)),
                Action::Export { vm, address } => exports.push((action, (*vm, *address))),
                Action::Unexport { vm } => unexports.push((action, *vm)),
                Action::Fence { vm } => {
                    self.workers.fence(*vm).await;
                    unexports.push((action, *vm));
                }

                Action::Grow { pool, cloud, from, to } => {
                    send(Request::Grow { pool: pool.clone(), cloud: cloud.clone(), from: *from, to: *to });
                }
                Action::MarkReady { vm } => send(Request::MarkReady(*vm)),
                Action::Terminate { vm, hard } => send(Request::Terminate { vm: *vm, hard: *hard }),
                Action::PowerOff { vm } => send(Request::PowerOff(*vm)),
                Action::PowerOn { vm } => send(Request::PowerOn(*vm)),
                Action::Park { vm } => send(Request::Park(*vm)),
                Action::Suspend { vm } => send(Request::Suspend(*vm)),
                Action::Wake { vm } => send(Request::Wake(*vm)),
                Action::Discard { cloud, id } => send(Request::Discard { cloud: cloud.clone(), id: *id }),
                Action::UpdateRecord { vm } => send(Request::UpdateRecord(*vm)),
            }
        }

        // These come before Slurm's changes, which may let a job of those VMs start again.
        if !unexports.is_empty() {
            let (actions, vms): (Vec<_>, Vec<_>) = unexports.into_iter().unzip();
            let outcome = outcome_of(self.services.unexport(&vms).await);
            outcomes.extend(actions.into_iter().map(|action| (action, outcome.clone())));
        }

        let (actions, changes): (Vec<_>, Vec<_>) = slurm_changes.into_iter().unzip();
        if changes.iter().any(changes_a_job) {
            self.queue.tracker.forget();
        }
        let changed = actions.into_iter().zip(apply_changes(&slurm, &changes).await);
        outcomes.extend(changed.filter_map(|(action, outcome)| Some((action?, outcome))));

        // These come after Slurm's changes, which may clear the record that a node is to register in place of.
        for (action, vm) in registrations {
            self.workers.order_registration(vm);
            outcomes.push((action, Outcome::Done));
        }

        if !exports.is_empty() {
            let (actions, clients): (Vec<_>, Vec<_>) = exports.into_iter().unzip();
            let outcome = outcome_of(self.services.export(&clients).await);
            self.workers.set_exports(self.services.export_clients());
            outcomes.extend(actions.into_iter().map(|action| (action, outcome.clone())));
        }
        outcomes
    }

    /// A site's own slurmctld is left to its own ways.
    pub(in crate::agent) async fn have_starts_saved(&mut self, jobs: &[Job]) {
        if self.mode.owns_host() {
            let slurm = SlurmWriter::new(self.slurmctld().slurm.clone());
            self.applier.save_prompt.follow(&slurm, jobs).await;
        }
    }

    /// Whether an action, which was planned on the accepted setup, must wait for the end of a rollout.
    fn conflicts_with_rollout(&self, action: &Action) -> bool {
        match action {
            Action::SetPools { .. } => self.configuration.pools_before_switch().is_some(),
            Action::MoveReservation { .. } => self.configuration.may_remove_placeholders(),
            _ => false,
        }
    }
}

/// Whether the change alters a job without altering its state, by which the queue's tracker knows what to read again.
fn changes_a_job(change: &Change) -> bool {
    matches!(change, Change::Hasten { .. } | Change::Release { .. } | Change::NamedNodes { .. })
}

fn outcome_of(result: Result<(), impl Display>) -> Outcome {
    result.map_or_else(|error| Outcome::Failed(format!("{error:#}")), |()| Outcome::Done)
}
