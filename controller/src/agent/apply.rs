//! Carries out a plan. It makes no choices and repeats no step: the next plan hears what failed, and asks again.

use std::collections::BTreeSet;
use std::path::Path;

use oneburst_appliance::clock;
use oneburst_model::{CpuBind, Mark, Moment, Now, PoolName, Problem, Subpool, VmId};
use oneburst_planner::{Action, LearnedShape, Outcome, Plan, Queue, Step, StepResult};
use oneburst_slurm::{JobId, NodeChange};

use super::Agent;
use crate::provider::{Provider, Request};
use crate::slurmctld::{Change, apply_changes, free_stranded};
use crate::store::{self, orders, state};

/// An action, by who carries it out.
enum Task<'a> {
    Cloud(Request),
    Slurm(Change<'a>),
    Free(JobId),
    Learn(Subpool, &'a LearnedShape),
    SetPools(&'a BTreeSet<PoolName>),
    EndRefresh(&'a PoolName),
    Unexport(VmId),
    Unsupported,
}

impl<'a> Task<'a> {
    /// Every action is named here, so that the compiler finds a new one.
    fn of(action: &'a Action) -> Self {
        let change_node = |node, change| Self::Slurm(Change::Node(node, change));
        match action {
            Action::Drain { node, mark } => change_node(node, NodeChange::Drain { reason: mark.reason() }),
            Action::Resume { node } => change_node(node, NodeChange::Resume),
            Action::Open { node, cpu_bind } => {
                change_node(node, NodeChange::Open { cpu_bind: cpu_bind.map(CpuBind::as_str) })
            }
            Action::Down { node } => change_node(node, NodeChange::Abandon { reason: Mark::Missing.reason() }),
            Action::Delete { node } => change_node(node, NodeChange::Delete),
            Action::RestorePlaceholder { node } => change_node(node, NodeChange::Future),
            Action::MoveReservation { reservation, nodes } => {
                Self::Slurm(Change::MoveReservation { name: reservation, nodes })
            }
            Action::Hasten { job } => Self::Slurm(Change::Hasten { job }),
            Action::Release { job } => Self::Slurm(Change::Release { job }),
            Action::ForgetNodes { job, nodes, missing } => Self::Slurm(Change::NamedNodes { job, nodes, missing }),
            Action::SetPreemptMode { partition, mode } => Self::Slurm(Change::PreemptMode { partition, mode }),
            Action::Evict { .. }
            | Action::Requeue { .. }
            | Action::Export { .. }
            | Action::Register { .. }
            | Action::Discard { .. } => Self::Unsupported,
            Action::Free { job } => Self::Free(*job),
            Action::Learn { pool, cloud, learned } => {
                Self::Learn(Subpool { pool: pool.clone(), cloud: cloud.clone() }, learned)
            }
            Action::SetPools { pools } => Self::SetPools(pools),
            Action::EndRefresh { pool } => Self::EndRefresh(pool),
            Action::Unexport { vm } => Self::Unexport(*vm),
            Action::Grow { pool, cloud, from, to } => {
                Self::Cloud(Request::Grow { pool: pool.clone(), cloud: cloud.clone(), from: *from, to: *to })
            }
            Action::MarkReady { vm } => Self::Cloud(Request::MarkReady(*vm)),
            Action::Terminate { vm, hard } => Self::Cloud(Request::Terminate { vm: *vm, hard: *hard }),
            Action::PowerOff { vm } => Self::Cloud(Request::PowerOff(*vm)),
            Action::PowerOn { vm } => Self::Cloud(Request::PowerOn(*vm)),
            Action::Park { vm } => Self::Cloud(Request::Park(*vm)),
            Action::Suspend { vm } => Self::Cloud(Request::Suspend(*vm)),
            Action::Wake { vm } => Self::Cloud(Request::Wake(*vm)),
        }
    }
}

impl<P: Provider> Agent<P> {
    /// Takes over the plan's memory and carries out its steps. Says whether any step is new since the last plan.
    pub(super) async fn apply(&mut self, plan: &mut Plan, queue: Option<&Queue>, now: Now) -> bool {
        // First what must be known if the agent dies before the steps are done.
        self.memory = std::mem::take(&mut plan.memory);
        self.problems.extend(state::save(Path::new(store::DIR), &self.memory, now).err().map(Problem::from_error));
        let new_steps = self.journal.record_steps(&plan.steps, now);
        new_steps.iter().for_each(|step| self.dashboard.count_decision(step));

        if new_steps.iter().any(|step| matches!(step.action, Action::Grow { .. })) {
            self.pace.note_request_for_vms();
        }

        let outcomes = self.carry_out(&plan.steps, queue, now.steady).await;
        let ended_at = clock::steady();
        let result = |(action, outcome): (&Action, _)| StepResult {
            action: action.clone(),
            outcome,
            planned_at: now.steady,
            ended_at,
        };
        self.take_results(outcomes.into_iter().map(result).collect());
        !new_steps.is_empty()
    }

    /// Logs and counts results, and keeps them for the next plan.
    pub(super) fn take_results(&mut self, results: Vec<StepResult>) {
        self.journal.record_results(&results);
        results.iter().for_each(|result| self.dashboard.count_outcome(result));
        self.results.extend(results);
    }

    /// Returns the outcomes of all steps but the cloud's, which go on in the background.
    async fn carry_out<'a>(
        &mut self,
        steps: &'a [Step],
        queue: Option<&Queue>,
        planned_at: Moment,
    ) -> Vec<(&'a Action, Outcome)> {
        let mut outcomes = Vec::new();
        let mut changes = Vec::new();
        let mut stranded = Vec::new();
        let mut in_slurm_conf = Vec::new();
        for step @ Step { action, .. } in steps {
            match Task::of(action) {
                Task::Cloud(request) => self.executor.start(step, request, planned_at),
                Task::Slurm(change) => changes.push((action, change)),
                Task::Unsupported => outcomes.push((action, Outcome::Failed("the agent cannot do that".to_owned()))),
                Task::Free(job) => stranded.push((action, job)),
                Task::Learn(pool, learned) => {
                    self.slurmctld.learn(pool, learned);
                    in_slurm_conf.push(action);
                }
                Task::SetPools(pools) => {
                    self.slurmctld.set_pools(pools.clone());
                    in_slurm_conf.push(action);
                }
                Task::EndRefresh(pool) => {
                    outcomes.push((action, outcome_of(orders::end_refresh(Path::new(store::DIR), pool))))
                }
                Task::Unexport(vm) => {
                    self.site.unexport(vm);
                    outcomes.push((action, Outcome::Done));
                }
            }
        }
        let is_of_a_job =
            |it: &Change| matches!(it, Change::Hasten { .. } | Change::Release { .. } | Change::NamedNodes { .. });
        if !stranded.is_empty() || changes.iter().any(|(_, change)| is_of_a_job(change)) {
            self.queue.tracker.forget();
        }
        // Before any more nodes are deleted, since freeing goes by the nodes that were read.
        if let Some(queue) = queue.filter(|_| !stranded.is_empty()) {
            let jobs: Vec<_> = stranded.iter().map(|(_, job)| *job).collect();
            let outcome = match self.slurmctld.check_reconfigure().await {
                Ok(()) => free_stranded(&self.slurm, &jobs, &queue.nodes).await,
                Err(cause) => Outcome::Failed(format!("that takes a reconfigure, and {cause:#}")),
            };
            self.slurmctld.note_reconfigure();
            outcomes.extend(stranded.iter().map(|(action, _)| (*action, outcome.clone())));
        }
        let (actions, changes): (Vec<_>, Vec<_>) = changes.into_iter().unzip();
        outcomes.extend(actions.into_iter().zip(apply_changes(&self.slurm, &changes).await));
        if !in_slurm_conf.is_empty() {
            let outcome = outcome_of(self.reconcile_slurmctld().await);
            outcomes.extend(in_slurm_conf.into_iter().map(|action| (action, outcome.clone())));
        }
        outcomes
    }
}

fn outcome_of<T>(result: anyhow::Result<T>) -> Outcome {
    result.map_or_else(|error| Outcome::Failed(format!("{error:#}")), |_| Outcome::Done)
}
