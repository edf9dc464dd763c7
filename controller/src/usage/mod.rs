//! What the workers have cost, and whether that is within the budget.

pub mod record;
mod tally;
#[cfg(test)]
mod tests;
mod uses;

use std::path::PathBuf;
use std::time::Duration;

use oneburst_appliance::files::{self, PRIVATE_DIR, PUBLIC_DIR};
use oneburst_cluster::Config;
use oneburst_model::{Moment, Now, Problem, Time};
use oneburst_planner::{Action, Plan, Snapshot};

use crate::store::report::Spending;
use record::{Exhaustion, OpenFile};
use tally::Tally;

const SAVE_INTERVAL: Duration = Duration::from_secs(10);
/// The open file is written often, so it is kept small.
const MAX_OPEN_ROWS: usize = 500;
/// Ending a VM takes time, which costs. So the budget runs out this much early, though by a fiftieth at most.
const TIME_TO_END_A_VM: Duration = Duration::from_secs(60);
const LARGEST_MARGIN: f64 = 0.02;

pub struct Meter {
    dir: PathBuf,
    tally: Tally,
    closed: Vec<Time>,
    /// The start of a month, and what the closed files hold of its cost.
    closed_cost: Option<(Time, f64)>,
    exhaustion: Option<Exhaustion>,
    saved_at: Moment,
    /// A record that is there and cannot be read is not written over.
    load_error: Option<String>,
    read_errors: Vec<String>,
    save_error: Option<String>,
}

impl Meter {
    pub fn open(dir: impl Into<PathBuf>, now: Now) -> Self {
        let dir = dir.into();
        let loaded = OpenFile::load_or_set_aside(&dir);
        let load_error = loaded.as_ref().err().map(|error| format!("usage is not recorded: {error:#}"));
        let file = loaded.unwrap_or_default();
        Self {
            dir,
            tally: Tally::from_file(&file, now),
            closed: file.closed,
            closed_cost: None,
            exhaustion: file.exhaustion,
            saved_at: Moment::default(),
            load_error,
            read_errors: Vec::new(),
            save_error: None,
        }
    }

    /// Counts the time up to the snapshot's listing, and says how the month stands.
    pub fn count(&mut self, snapshot: &Snapshot, config: &Config, now: Now) -> Spending {
        let listing = snapshot.cloud.as_ref().filter(|listing| listing.complete && !snapshot.cloud_failed);
        if let Some((listing, pools)) = listing.zip(snapshot.pools.as_ref()) {
            self.tally.count(listing, pools.iter(), config, now);
        }
        let month = config.time_zone.start_of_month(now.wall);
        let cost = self.closed_cost_since(month) + self.tally.cost_since(month);
        let margin = self.tally.cost_an_hour(config) * TIME_TO_END_A_VM.as_secs_f64() / 3600.0;
        // The margin shrinks as the VMs go, which must not bring them back.
        let has_run_out = |exhaustion: &Exhaustion| {
            self.exhaustion == Some(*exhaustion)
                || cost + margin.min(exhaustion.limit * LARGEST_MARGIN) >= exhaustion.limit
        };
        let exhaustion = config.budget.monthly.map(|limit| Exhaustion { month, limit }).filter(has_run_out);
        self.tally.has_news |= std::mem::replace(&mut self.exhaustion, exhaustion) != exhaustion;
        Spending { month_cost: cost, monthly_budget: config.budget.monthly, over_budget: exhaustion.is_some() }
    }

    /// To be called before the plan's steps are taken. With `is_private`, only root can read the record.
    pub fn follow(&mut self, plan: &Plan, snapshot: &Snapshot, config: &Config, is_private: bool, now: Now) {
        if let Some(queue) = snapshot.queue.as_ref().filter(|_| plan.summary.is_some()) {
            self.tally.note_uses(&plan.workers, &queue.jobs);
        }
        for step in &plan.steps {
            if let Action::Grow { pool, .. } = &step.action {
                self.tally.note_request(pool, now.steady);
            }
        }
        let is_due = std::mem::take(&mut self.tally.has_news) || now.steady.since(self.saved_at) >= SAVE_INTERVAL;
        if is_due && self.load_error.is_none() {
            self.saved_at = now.steady;
            let saved = self.save(config, is_private, now);
            self.save_error = saved.err().map(|error| format!("cannot save the usage record: {error:#}"));
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.load_error.iter().chain(&self.read_errors).chain(&self.save_error).cloned().map(Problem::new)
    }

    fn closed_cost_since(&mut self, month: Time) -> f64 {
        if self.closed_cost.is_none_or(|(known, _)| known != month) {
            let mut cost = 0.0;
            self.read_errors = record::visit_closed(&self.dir, &self.closed, month, |row| cost += row.cost);
            self.closed_cost = Some((month, cost));
        }
        self.closed_cost.map_or(0.0, |(_, cost)| cost)
    }

    fn save(&mut self, config: &Config, is_private: bool, now: Now) -> anyhow::Result<()> {
        files::make_dir(&self.dir, if is_private { PRIVATE_DIR } else { PUBLIC_DIR })?;
        let mut file = self.tally.to_file(now);
        file.closed = self.closed.clone();
        file.exhaustion = self.exhaustion;
        file.time_zone = Some(config.time_zone.to_string());
        // An empty cluster's file then stays the same, and is not written again.
        let is_at_rest = !self.tally.has_vms() && file.asked_at.values().all(|at| now.wall.since(*at) > SAVE_INTERVAL);
        file.listed_at.take_if(|_| is_at_rest);
        if file.rows.len() > MAX_OPEN_ROWS {
            file.close_rows(&self.dir)?;
        }
        file.save(&self.dir)?;
        if file.closed != self.closed {
            self.tally.forget_rows();
            self.closed = file.closed;
            self.closed_cost = None;
        }
        Ok(())
    }
}
