//! Serves joining workers between the loop's turns.
//!
//! A whole turn reads all of Slurm, within a budget of CPU time, so a worker would wait too long for one and a crowd
//! would cost too much. A join takes only an export and the opening of a node, which [`plan_joins`] decides from the
//! last turn's snapshot, the latest reports and one cheap command.

use std::time::{Duration, Instant};

use oneburst_appliance::clock;
use oneburst_model::Mark;
use oneburst_planner::{Snapshot, plan_joins};

use super::Agent;
use crate::provider::Provider;

/// Past this a whole turn takes over, which also restarts a slurmctld that has ended.
const SLURM_TIMEOUT: Duration = Duration::from_secs(5);
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Joins {
    /// The last whole turn's.
    snapshot: Snapshot,
    /// Whether some worker may wait for a step.
    pub are_waiting: bool,
    /// The end of the pause after Slurm was last asked for their nodes.
    paused_until: Option<Instant>,
}

impl Joins {
    /// Takes a whole turn's snapshot, and its plan's word on whether a node is about to show in Slurm.
    pub fn follow_turn(&mut self, snapshot: Snapshot, awaits_nodes: bool) {
        self.snapshot = snapshot;
        self.are_waiting |= awaits_nodes;
    }

    /// The time until the workers that wait are to be served. `None` if none waits.
    pub fn due_in(&self) -> Option<Duration> {
        let pause = self.paused_until.map(|until| until.saturating_duration_since(Instant::now()));
        self.are_waiting.then(|| pause.unwrap_or_default())
    }
}

impl<P: Provider> Agent<P> {
    /// Takes the steps that joining workers wait for. Says whether one of them needs a whole turn.
    pub(super) async fn serve_joins(&mut self) -> bool {
        let began = Instant::now();
        self.joins.snapshot.reports = self.workers.reports();
        self.joins.snapshot.exports = self.services.export_clients();
        self.joins.snapshot.exports_home = self.services.exports_home();
        let config = &self.configuration.accepted().config;
        let mut now = clock::now();
        let mut plan = plan_joins(&self.joins.snapshot, &[], config, &self.memory, now);
        let asks_slurm = plan.awaits_nodes;
        if asks_slurm {
            let slurm = self.slurmctld().slurm.with_limit(SLURM_TIMEOUT);
            let Ok(joining) = slurm.nodes_drained_for(Mark::Joining.reason()).await else {
                self.joins.are_waiting = false;
                return true;
            };
            now = clock::now();
            plan = plan_joins(&self.joins.snapshot, &joining, config, &self.memory, now);
        }
        if !plan.steps.is_empty() {
            self.apply(&mut plan, now).await;
        }
        self.joins.are_waiting = plan.awaits_nodes;
        if asks_slurm {
            // The busier this machine is, the more nodes share a command.
            self.joins.paused_until = Some(Instant::now() + began.elapsed().max(SHORTEST_PAUSE));
        }
        plan.read_queue_soon
    }
}
