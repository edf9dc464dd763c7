//! The controller agent. Each turn of its loop keeps the daemons up, observes, plans, applies and reports.
//!
//! Only [`apply`] changes Slurm, the cloud or the exports. Whatever takes long goes on in the background or over many
//! turns, so that a dead VM is reaped within seconds whatever else is under way.

mod apply;
mod boot_notice;
mod context_watch;
mod data_copies;
pub(crate) mod firewall;
mod greeting;
mod joins;
pub(crate) mod observe;
mod pace;
mod persistent_state;
mod publish;
mod report;
mod rollout;
mod services;
mod standby;
mod start;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use oneburst_appliance::{clock, process};
use oneburst_model::Problem;
use oneburst_planner::{Memory, plan};

use crate::changes::config_rollout::Configuration;
use crate::changes::upgrade_check::UpgradeCheck;
use crate::mode::Mode;
use crate::provider::Provider;
use crate::serve::dashboard::Dashboard;
use crate::serve::socket::{Caller, CommandSocket, Request};
use crate::slurmctld::{QueueObserver, SlurmctldState};
use crate::store::report::Report;
use crate::usage::Meter;
use crate::workers::{Authority, Workers};
use apply::Applier;
use context_watch::ContextWatch;
use data_copies::DataCopies;
use joins::Joins;
use pace::{Cause, Pace, Urgency};
use services::Services;
pub use start::run;

struct Agent<P> {
    mode: Mode,
    context: ContextWatch,
    configuration: Configuration,
    /// The `oneburst config apply` that waits for the rollout under way.
    rollout_caller: Option<Caller>,
    upgrade_check: UpgradeCheck,
    data_copies: DataCopies,
    has_asked_for_a_reboot: bool,

    provider: Rc<P>,
    queue: QueueObserver,
    services: Services,
    workers: Workers,
    authority: Arc<Authority>,
    joins: Joins,
    /// The addresses of the nodes that are no VMs of oneburst's, as of the last reading of Slurm.
    other_nodes: oneburst_appliance::firewall::Members,

    memory: Memory,
    applier: Applier<P>,
    meter: Meter,
    pace: Pace,

    commands: CommandSocket,
    dashboard: Dashboard,
    report: Report,
    /// As the last plan said.
    awaits_probes: bool,
    /// What this turn has found wrong so far.
    problems: Vec<Problem>,
    /// What the last turn found wrong, so that only new problems are logged.
    earlier_problems: Vec<Problem>,
}

impl<P: Provider> Agent<P> {
    async fn run(mut self) -> anyhow::Result<()> {
        while !oneburst_services::is_restore_staged() {
            self.answer_restore().await;
            process::report_alive(self.report.problems.first().map_or("running", String::as_str));
            let urgency = self.turn().await?;
            self.wait_for_next_turn(urgency).await;
        }
        tracing::info!("a backup waits to be restored; ending, to be started again");
        self.services.stop().await;
        Ok(())
    }

    async fn turn(&mut self) -> anyhow::Result<Urgency> {
        self.keep_host().await?;

        let mut observation = self.observe().await;
        self.publish(observation.snapshot.queue.is_some());

        let now = clock::now();
        let snapshot = &mut observation.snapshot;
        let config = &self.configuration.accepted().config;
        self.report.spending = self.meter.count(snapshot, config, now);
        snapshot.over_budget = self.report.spending.over_budget;
        let mut plan = plan(snapshot, config, &self.memory, now);
        self.meter.inquire(&self.provider, now);
        self.meter.follow(&plan, snapshot, config, self.report.private.usage, now);

        self.applier.review(&plan, now.steady);
        let has_new_steps = self.apply(&mut plan, now).await;
        if let Some(summary) = &plan.summary {
            self.provider.inspect(&plan.inspect);
            self.follow_orders(summary);
        }
        if plan.read_cloud_soon {
            self.provider.hurry();
        }
        if let Some(queue) = &observation.snapshot.queue {
            self.have_starts_saved(&queue.jobs).await;
        }
        let rollout_has_moved = self.step_rollout(&observation).await;

        let slurm_should_answer = observation.snapshot.queue.is_none() && self.slurmctld().is_running;
        let urgency = if has_new_steps || rollout_has_moved {
            Urgency::Now
        } else if plan.read_queue_soon || slurm_should_answer || self.configuration.awaits_a_reading() {
            Urgency::Soon
        } else {
            Urgency::None
        };
        let awaits_nodes = plan.awaits_nodes;
        self.awaits_probes = plan.awaits_probes;
        self.write_report(plan, observation.snapshot.queue.as_ref());
        self.joins.follow_turn(observation.snapshot, awaits_nodes);
        Ok(urgency)
    }

    /// Brings this machine into line with the configuration. The firewall comes before the daemons, so that none is
    /// ever open to the network.
    async fn keep_host(&mut self) -> anyhow::Result<()> {
        anyhow::ensure!(!self.workers.has_crashed(), "the listener for workers has crashed");
        self.follow_context();
        self.keep_mirror().await?;
        let full_disk = if self.mode.owns_host() { crate::store::disk_reserve::maintain() } else { None };
        self.services.follow(&self.configuration.wanted().config, &self.workers).await?;
        self.keep_firewall().await;
        self.keep_slurmctld().await;
        self.problems.extend(self.services.troubles().iter().map(Problem::from_error));
        self.problems.extend(self.workers.problems().iter().map(Problem::from_error));
        self.follow_private_data();
        self.problems.extend(full_disk.map(Problem::new));
        self.problems.extend(self.configuration.problem());
        Ok(())
    }

    /// Serves what takes no whole turn, until one is due.
    async fn wait_for_next_turn(&mut self, urgency: Urgency) {
        self.pace.end_turn();
        let mut workers_need_a_turn = false;
        loop {
            let news = self.workers.take_news();
            if news.cloud {
                self.provider.hurry();
            }
            workers_need_a_turn |= news.reports || news.cloud || (news.probes && self.awaits_probes);
            self.joins.are_waiting |= news.joins;
            if self.joins.due_in() == Some(Duration::ZERO) {
                workers_need_a_turn |= self.serve_joins().await;
                self.pace.exempt_work_so_far();
            }
            if let Some(caller) = self.commands.begin(Request::ShowWorkers).await {
                caller.answer(&self.worker_facts());
            }
            if self.pace.begin_turn(urgency, self.cause(workers_need_a_turn)) {
                return;
            }
            let interval = if urgency == Urgency::None { pace::IDLE_POLL_INTERVAL } else { pace::POLL_INTERVAL };
            let pause = self.joins.due_in().unwrap_or(Duration::MAX).min(interval);
            tokio::time::timeout(pause, self.workers.changed()).await.ok();
        }
    }

    /// What has happened since the last turn.
    fn cause(&self, workers_need_a_turn: bool) -> Cause {
        let has_a_caller = (!self.configuration.is_rolling_out() && self.commands.has_caller(Request::ApplyConfig))
            || oneburst_services::is_restore_staged();
        Cause {
            has_news: workers_need_a_turn
                || self.provider.has_news()
                || self.services.has_news()
                || self.applier.slurmctld.has_news()
                || self.configuration.has_news()
                || self.upgrade_check.has_news(),
            has_work: has_a_caller || self.queue.may_have_new_jobs(),
            has_change: self.queue.may_have_changed(),
        }
    }

    fn slurmctld(&self) -> &SlurmctldState {
        self.applier.slurmctld.state()
    }

    /// Answers `oneburst restore` once the restored services have been tried. No backup may be staged.
    async fn answer_restore(&self) {
        if self.services.is_settled()
            && let Some(caller) = self.commands.begin(Request::FinishRestore).await
        {
            caller.answer(&self.services.troubles());
        }
    }
}
