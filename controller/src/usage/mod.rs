//! What the workers have cost, and whether that is within the budget.
//!
//! A past month's bill never changes. So the record holds all that a bill is made of: each row has its price, users'
//! names are kept as they were, and nothing is added to a month once it is closed.
//!
//! | Module | Job |
//! |---|---|
//! | `tally`, `open_vm`, `uses` | Turn listings and Slurm's jobs into rows |
//! | `rows`, `prices`, `names`, `history` | What the record holds |
//! | `record` | Its files |
//! | `statement` | Add it up for `oneburst usage` |

mod history;
mod inquiry;
mod names;
mod open_vm;
mod prices;
pub mod record;
mod rows;
pub mod statement;
mod tally;
#[cfg(test)]
mod tests;
mod uses;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use oneburst_appliance::files::{self, PRIVATE_DIR, PUBLIC_DIR};
use oneburst_cluster::Config;
use oneburst_model::{Moment, Now, Problem, Time};
use oneburst_planner::{Action, Plan, Snapshot};

use crate::provider::{Lifetimes, Provider};
use crate::store::report::Spending;
use inquiry::Inquiry;
use names::{Found, Names};
use record::{Exhaustion, OpenFile};
use rows::{Rows, start_of_quarter};
use tally::Tally;

const SAVE_INTERVAL: Duration = Duration::from_secs(10);
/// The open file is written often, so its rows move to a closed one when they are more than this.
const MAX_OPEN_ROWS: usize = 500;
/// Each file names all its users again. So however many there are, a closed one spans at least this long.
const SHORTEST_FILE: Duration = Duration::from_secs(4 * 3600);
/// How long the agent has, after a month's end or its own start, to count what is left of that month.
const TIME_TO_CLOSE_A_MONTH: Duration = Duration::from_secs(5 * 60);
/// How often the name of a user who runs jobs is looked up.
const NAME_LOOKUP_INTERVAL: Duration = Duration::from_secs(10 * 60);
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

    /// `None` until the users of the closed files have been looked up, as a record of version 1 needs once.
    names: Option<Names>,
    are_names_saved: bool,
    looked_up_at: BTreeMap<u32, Moment>,
    name_inquiry: Inquiry<Found>,
    cloud_inquiry: Inquiry<Lifetimes>,

    opened_at: Moment,
    saved_at: Moment,
    /// A record that is there and cannot be read is not written over.
    load_error: Option<String>,
    read_errors: Vec<String>,
    save_error: Option<String>,
}

impl Meter {
    pub fn open(dir: impl Into<PathBuf>, now: Now) -> Self {
        let dir = dir.into();
        let loaded = load(&dir);
        let load_error = loaded.as_ref().err().map(|error| format!("usage is not recorded: {error:#}"));
        let (file, names) = loaded.unwrap_or_default();
        Self {
            dir,
            tally: Tally::from_file(&file, now),
            closed: file.closed,
            closed_cost: None,
            exhaustion: file.exhaustion,
            names,
            are_names_saved: true,
            looked_up_at: BTreeMap::new(),
            name_inquiry: Inquiry::new(),
            cloud_inquiry: Inquiry::new(),
            opened_at: now.steady,
            saved_at: Moment::default(),
            load_error,
            read_errors: Vec::new(),
            save_error: None,
        }
    }

    /// Counts the time up to the snapshot's listing, and says how the month stands.
    pub fn count(&mut self, snapshot: &Snapshot, config: &Config, now: Now) -> Spending {
        self.tally.has_news |= self.tally.prices.follow(config, now.wall);
        let listing = snapshot.cloud.as_ref().filter(|listing| listing.complete && !snapshot.cloud_failed);
        if let Some((listing, pools)) = listing.zip(snapshot.pools.as_ref()) {
            self.tally.count(listing, pools, now);
        }
        let month = config.time_zone.start_of_month(now.wall);
        if now.wall.since(month).min(now.steady.since(self.opened_at)) >= TIME_TO_CLOSE_A_MONTH {
            self.tally.closed_until = month;
            self.are_names_saved &= !self.names.as_mut().is_some_and(|names| names.close_until(month));
        }

        let cost = self.closed_cost_since(month) + self.tally.rows.cost_since(month);
        let margin = self.tally.cost_an_hour(now.wall) * TIME_TO_END_A_VM.as_secs_f64() / 3600.0;
        // The margin shrinks as the VMs go, which must not bring them back.
        let has_run_out = |exhaustion: &Exhaustion| {
            self.exhaustion == Some(*exhaustion)
                || cost + margin.min(exhaustion.limit * LARGEST_MARGIN) >= exhaustion.limit
        };
        let exhaustion = config.budget.monthly.map(|limit| Exhaustion { month, limit }).filter(has_run_out);
        self.tally.has_news |= std::mem::replace(&mut self.exhaustion, exhaustion) != exhaustion;
        Spending { month_cost: cost, monthly_budget: config.budget.monthly, over_budget: exhaustion.is_some() }
    }

    /// Asks the clouds about the gaps in the record, and the directory about its users, and takes in their answers. It
    /// waits for neither.
    pub fn inquire<P: Provider>(&mut self, provider: &Rc<P>, now: Now) {
        if let Some(lifetimes) = self.cloud_inquiry.take_answer() {
            self.tally.fill_gaps(&lifetimes, self.cloud_inquiry.asked_at, now);
        }
        let vms = self.tally.vms_with_gaps();
        if !vms.is_empty() && self.cloud_inquiry.may_ask(now.steady) {
            let provider = Rc::clone(provider);
            self.cloud_inquiry.ask(async move { provider.lifetimes(&vms).await }, now.steady);
        }

        if let Some(found) = self.name_inquiry.take_answer() {
            self.take_names(found, now);
        }
        if self.name_inquiry.may_ask(now.steady)
            && let Some(lookup) = self.name_lookup(now)
        {
            self.name_inquiry.ask(lookup, now.steady);
        }
    }

    /// To be called before the plan's steps are taken. With `is_private`, only root can read the record.
    pub fn follow(&mut self, plan: &Plan, snapshot: &Snapshot, config: &Config, is_private: bool, now: Now) {
        if let Some(queue) = snapshot.queue.as_ref().filter(|_| plan.summary.is_some()) {
            self.tally.note_uses(&plan.workers, &queue.jobs, now.steady);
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

    /// Looks up those who have run jobs lately or have no name yet, unless that has just been done.
    fn name_lookup(&mut self, now: Now) -> Option<impl Future<Output = Found> + use<>> {
        self.looked_up_at.retain(|_, at| now.steady.since(*at) < NAME_LOOKUP_INTERVAL);
        let is_known = |uid: u32| self.names.as_ref().is_some_and(|names| names.knows(uid));
        let users = self.tally.rows.items().filter_map(|(item, latest)| Some((item.used_for.uid()?, latest)));
        let users = users.filter(|(uid, latest)| *latest >= start_of_quarter(now.wall) || !is_known(*uid));
        let mut uids: BTreeSet<_> =
            users.map(|(uid, _)| uid).chain(self.names.iter().flat_map(Names::unknown)).collect();
        uids.retain(|uid| !self.looked_up_at.contains_key(uid));
        if uids.is_empty() && self.names.is_some() {
            return None;
        }
        let unread_files = if self.names.is_none() { self.closed.clone() } else { Vec::new() };
        let dir = self.dir.clone();
        Some(async move {
            if !unread_files.is_empty() {
                let users = tokio::task::spawn_blocking(move || users_in(&dir, &unread_files)).await;
                uids.extend(users.unwrap_or_default());
            }
            names::look_up(uids).await
        })
    }

    fn take_names(&mut self, found: Found, now: Now) {
        self.looked_up_at.extend(found.keys().map(|uid| (*uid, now.steady)));
        let before = self.names.clone();
        self.names.get_or_insert_default().take_in(found, now.wall);
        self.are_names_saved &= self.names == before;
    }

    /// The closed files are read once, at the agent's start and at a month's.
    fn closed_cost_since(&mut self, month: Time) -> f64 {
        if self.closed_cost.is_none_or(|(known, _)| known != month) {
            let mut cost = 0.0;
            self.read_errors =
                record::visit_closed(&self.dir, &self.closed, month, |rows| cost += rows.cost_since(month));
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
        let is_full = file.rows.count() > MAX_OPEN_ROWS
            && file.rows.earliest().is_some_and(|earliest| now.wall.since(earliest) >= SHORTEST_FILE);
        let closed_rows =
            if is_full { file.close_rows(&self.dir, start_of_quarter(now.wall))? } else { Rows::default() };
        file.save(&self.dir)?;

        self.tally.rows = file.rows;
        self.closed = file.closed;
        if let Some((month, cost)) = &mut self.closed_cost {
            *cost += closed_rows.cost_since(*month);
        }
        if let Some(names) = self.names.as_ref().filter(|_| !self.are_names_saved) {
            record::save_names(&self.dir, names)?;
            self.are_names_saved = true;
        }
        Ok(())
    }
}

fn load(dir: &Path) -> anyhow::Result<(OpenFile, Option<Names>)> {
    record::set_aside_if_damaged(dir)?;
    Ok((OpenFile::load(dir)?, record::load_names(dir)?))
}

/// The users who are in the closed files. `usage` reports any file that cannot be read.
fn users_in(dir: &Path, closed: &[Time]) -> BTreeSet<u32> {
    let mut uids = BTreeSet::new();
    record::visit_closed(dir, closed, Time(0), |rows| {
        uids.extend(rows.items().filter_map(|(item, _)| item.used_for.uid()))
    });
    uids
}
