//! What the agent leaves for the dashboard's thread to read.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use oneburst_planner::{Explanations, WorkerSummary};

use super::history::History;
use crate::store::report::Report;

#[derive(Default)]
pub struct DashboardData {
    /// As every user may see it, since any of them can reach the controller's loopback.
    pub report: Report,
    pub nodes: Vec<WorkerSummary>,
    /// The waiting jobs in Slurm's order, each with its `why`.
    pub waiting: Explanations,
    pub history: History,
    /// Why the history's file could not be read, until it has been written.
    pub history_error: Option<String>,
    /// How many steps of each kind were planned since the agent started.
    pub decisions: BTreeMap<String, u64>,
    /// How many attempts at steps have ended since then, by kind and by outcome.
    pub outcomes: BTreeMap<(String, &'static str), u64>,
    pub trouble: Option<String>,
}

pub struct Shared(Mutex<DashboardData>);

impl From<DashboardData> for Shared {
    fn from(data: DashboardData) -> Self {
        Self(data.into())
    }
}

impl Shared {
    /// A page that fails must not take the agent with it.
    pub fn lock(&self) -> MutexGuard<'_, DashboardData> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
