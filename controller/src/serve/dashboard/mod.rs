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
mod search;
mod selection;
mod server;
mod view;
mod wording;

use std::path::Path;
use std::sync::Arc;

use oneburst_cluster::Dashboard as DashboardConfig;
use oneburst_planner::{Plan, Step, StepResult};
use tokio::sync::watch;

use crate::config::Setup;
use crate::store;
use crate::store::report::Report;
use data::{DashboardData, Shared};
use history::History;

/// The agent's end.
pub struct Dashboard {
    data: Arc<Shared>,
    settings: watch::Sender<DashboardConfig>,
}

impl Dashboard {
    pub fn start(setup: &Setup) -> std::io::Result<Self> {
        let loaded = History::load(Path::new(store::DIR));
        let history_error = loaded.as_ref().err().map(|error| format!("the dashboard's history is not kept: {error}"));
        let history = loaded.unwrap_or_default();
        let data = Arc::new(Shared::from(DashboardData { history, history_error, ..DashboardData::default() }));
        let (settings, followed) = watch::channel(setup.config.dashboard.clone());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let served = Arc::clone(&data);
        std::thread::Builder::new().spawn(move || runtime.block_on(server::run(served, followed)))?;
        Ok(Self { data, settings })
    }

    /// Why the dashboard is not being served, or its history cannot be read.
    pub fn trouble(&self) -> Option<String> {
        let data = self.data.lock();
        data.trouble.clone().or_else(|| data.history_error.clone())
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
        // A full disk is reported where it matters more.
        if data.history.note(report.written_at_ms, &summary) && data.history.save(Path::new(store::DIR)).is_ok() {
            data.history_error = None;
        }
    }
}
