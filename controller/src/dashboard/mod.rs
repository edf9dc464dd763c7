//! The read-only dashboard, and the same data as JSON and as metrics.
//!
//! It has a thread of its own, so it can say that the agent's loop is stuck, and its visitors never slow that loop.

mod access;
mod board;
mod chart;
mod history;
mod metrics;
mod page;
mod routes;
mod server;
mod view;

use std::path::Path;
use std::sync::Arc;

use oneburst_cluster::Dashboard as Settings;
use tokio::sync::watch;

use crate::config::Setup;
use crate::plan::{Plan, Step};
use crate::store::{self, report::Report};
use board::{Board, Privacy, Shared};
use history::History;

/// The agent's end.
pub struct Dashboard {
    board: Arc<Shared>,
    settings: watch::Sender<Settings>,
}

impl Dashboard {
    pub fn start(setup: &Setup) -> std::io::Result<Self> {
        let board = Arc::new(Shared::from(Board { history: History::load(Path::new(store::DIR)), ..Board::default() }));
        let (settings, followed) = watch::channel(setup.config.dashboard.clone());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let served = Arc::clone(&board);
        std::thread::Builder::new().spawn(move || runtime.block_on(server::run(served, followed)))?;
        Ok(Self { board, settings })
    }

    /// Why it is not being served.
    pub fn trouble(&self) -> Option<String> {
        self.board.lock().trouble.clone()
    }

    pub fn count(&self, steps: &[Step]) {
        let mut board = self.board.lock();
        for step in steps {
            *board.decisions.entry(step.action.kind()).or_default() += 1;
        }
    }

    /// A plan that knew too little leaves the last nodes and jobs on show, under a report that says it is stale.
    pub fn show(&self, setup: &Setup, report: &Report, plan: Plan) {
        let wanted = &setup.config.dashboard;
        self.settings.send_if_modified(|settings| std::mem::replace(settings, wanted.clone()) != *wanted);
        let mut board = self.board.lock();
        board.privacy = Privacy::from_setting(setup.site().get("PrivateData").unwrap_or_default());
        board.report = report.clone();
        let Some(summary) = plan.summary else { return };
        board.nodes = plan.workers;
        board.waiting = plan.explanations.iter().take(view::MOST_JOBS).map(|(job, why)| (job, why.into())).collect();
        if board.history.note(report.written_at_ms, &summary) {
            // A full disk is reported where it matters more.
            board.history.save(Path::new(store::DIR)).ok();
        }
    }
}
