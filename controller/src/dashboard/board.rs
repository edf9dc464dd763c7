//! What the agent leaves for the dashboard's thread to read.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use oneburst_slurm::JobId;
use serde::Serialize;

use super::history::History;
use crate::plan::WorkerSummary;
use crate::store::report::Report;

#[derive(Default)]
pub struct Board {
    pub report: Report,
    pub nodes: Vec<WorkerSummary>,
    /// The first waiting jobs, each with its `why`.
    pub waiting: Vec<(JobId, String)>,
    pub privacy: Privacy,
    pub history: History,
    /// Since the agent started, by kind.
    pub decisions: BTreeMap<String, u64>,
    pub trouble: Option<String>,
}

pub struct Shared(Mutex<Board>);

impl From<Board> for Shared {
    fn from(board: Board) -> Self {
        Self(board.into())
    }
}

impl Shared {
    /// A page that fails must not take the agent with it.
    pub fn lock(&self) -> MutexGuard<'_, Board> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What Slurm's `PrivateData` keeps from ordinary users, any of whom can reach the controller's loopback.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Privacy {
    pub jobs: bool,
    pub nodes: bool,
    pub reservations: bool,
}

impl Privacy {
    pub fn from_setting(private_data: &str) -> Self {
        // Slurm looks for these stems anywhere in the value.
        let hides = |stem| private_data.to_ascii_lowercase().contains(stem) || private_data.eq_ignore_ascii_case("all");
        Self { jobs: hides("job"), nodes: hides("node"), reservations: hides("reservation") }
    }
}
