//! The read-only dashboard, and the same data as JSON and as metrics.
//!
//! It has a thread of its own, so it can say that the agent's loop is stuck, and its visitors never slow that loop.

mod access;
mod chart;
mod data;
mod history;
mod metrics;
mod page;
mod routes;
mod selection;
mod server;
mod view;

use std::path::Path;
use std::sync::Arc;

use oneburst_cluster::Dashboard as Settings;
use oneburst_planner::{Plan, Step, StepResult};
use tokio::sync::watch;

use crate::config::Setup;
use crate::store;
use crate::store::report::Report;
use data::{DashboardData, Shared};
pub use history::History;

/// The agent's end.
pub struct Dashboard {
    data: Arc<Shared>,
    settings: watch::Sender<Settings>,
}

impl Dashboard {
    pub fn start(setup: &Setup) -> std::io::Result<Self> {
        let data = Arc::new(Shared::from(DashboardData {
            history: History::load(Path::new(store::DIR)),
            ..DashboardData::default()
        }));
        let (settings, followed) = watch::channel(setup.config.dashboard.clone());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let served = Arc::clone(&data);
        std::thread::Builder::new().spawn(move || runtime.block_on(server::run(served, followed)))?;
        Ok(Self { data, settings })
    }

    /// Why the dashboard is not being served.
    pub fn trouble(&self) -> Option<String> {
        self.data.lock().trouble.clone()
    }

    pub fn count_decision(&self, step: &Step) {
        *self.data.lock().decisions.entry(step.action.kind()).or_default() += 1;
    }

    pub fn count_outcome(&self, result: &StepResult) {
        *self.data.lock().outcomes.entry((result.action.kind(), result.outcome.name())).or_default() += 1;
    }

    /// A plan that knew too little leaves the last nodes and jobs on show, under a report that says it is stale.
    pub fn show(&self, setup: &Setup, report: &Report, plan: Plan) {
        let wanted = &setup.config.dashboard;
        self.settings.send_if_modified(|settings| std::mem::replace(settings, wanted.clone()) != *wanted);
        let mut data = self.data.lock();
        data.report = report.for_every_user();
        let Some(summary) = plan.summary else { return };
        data.nodes = plan.workers;
        data.waiting = plan.explanations;
        if data.history.note(report.written_at_ms, &summary) {
            // A full disk is reported where it matters more.
            data.history.save(Path::new(store::DIR)).ok();
        }
    }
}
