//! The fallback for jobs that the packer has misjudged.
//!
//! A job has stalled when it fits on free nodes and Slurm does not start it. It is then given more whole nodes, round by
//! round: as many again of the same pool, twice as many of each of two other pools, and three times as many of the same
//! pool. If none of that starts it, it is set aside.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use oneburst_model::{Mark, Moment};
use oneburst_slurm::{Job, JobId};

use super::Wait;
use super::eligible::{SET_ASIDE_FOR, is_limit};
use crate::memory::{Memory, SetAside, Stall};
use crate::view::View;

/// Only so many jobs are given more nodes at a time, since whatever holds one back may hold thousands.
const MOST_JOBS: usize = 4;
const MOST_OTHER_POOLS: usize = 2;
const MARGIN: Duration = Duration::from_secs(20);

/// How long Slurm gets to start a job on the nodes that it has.
pub(super) fn start_timeout(view: &View) -> Duration {
    MARGIN + 2 * view.queue.scheduling.backfill_interval
}

/// A job that fits on free nodes.
pub(super) struct Fitting<'a> {
    pub job: &'a Job,
    pub pool: usize,
    pub nodes: u32,
    /// The place of its entry in `Demand::waits`.
    pub entry: usize,
}

pub(super) struct StalledJobFallback {
    earlier: BTreeMap<(JobId, u32), Stall>,
    now: Moment,
    start_timeout: Duration,
    free_places: usize,
    /// When the first of the jobs that this plan gives up on had stalled.
    given_up: Option<Moment>,
}

impl StalledJobFallback {
    /// `None` during a roll call, when no job starts anywhere.
    pub fn new(view: &View, memory: &mut Memory) -> Option<Self> {
        let earlier = std::mem::take(&mut memory.stalls);
        let being_served = earlier.values().filter(|stall| stall.round > 0).count();
        view.workers().all(|worker| !matches!(worker.mark, Some(Mark::RollCall | Mark::Clearing))).then(|| Self {
            earlier,
            now: view.now,
            start_timeout: start_timeout(view),
            free_places: MOST_JOBS.saturating_sub(being_served),
            given_up: None,
        })
    }

    /// Says what the job waits for. `open_pools` lists those that it could run in. `give` finds whole nodes of a pool
    /// for it, and says whether any of them is still to come.
    pub fn handle(
        &mut self,
        fitting: &Fitting,
        open_pools: impl Fn() -> Vec<usize>,
        give: impl FnOnce(usize, u32) -> bool,
        memory: &mut Memory,
    ) -> Wait {
        let (job, now) = (fitting.job, self.now);
        let key = (job.id, job.array.map_or(0, |tasks| tasks.first));
        let mut stall = self.earlier.get(&key).copied().unwrap_or(Stall { began: now, since: now, round: 0 });
        let is_overdue = now.since(stall.since) >= self.start_timeout;
        // A job that has waited for a place all the while is most likely held back by the same cause.
        if stall.round == 0 && self.given_up.is_some_and(|began| stall.began <= began + self.start_timeout) {
            return self.give_up(job, stall, memory);
        } else if is_overdue && is_limit(&job.reason) {
            // Slurm names a limit that the packer has not foreseen, and more nodes would not lift it.
            return self.give_up(job, stall, memory);
        } else if is_overdue && (stall.round > 0 || self.free_places > 0) {
            self.free_places -= usize::from(stall.round == 0);
            stall = Stall { since: now, round: stall.round + 1, ..stall };
        }
        let wait = match stall.round.checked_sub(1) {
            None if now.since(stall.since) < self.start_timeout / 2 => Wait::Starting,
            None => Wait::Stalled(Arc::clone(&job.reason)),
            Some(round) => {
                let Some((pool, nodes)) = rounds(fitting, open_pools()).nth(round) else {
                    return self.give_up(job, stall, memory);
                };
                if give(pool, nodes) {
                    stall.since = now;
                }
                Wait::GivenMore { reason: Arc::clone(&job.reason), pool, nodes }
            }
        };
        memory.stalls.insert(key, stall);
        wait
    }

    fn give_up(&mut self, job: &Job, stall: Stall, memory: &mut Memory) -> Wait {
        if !is_limit(&job.reason) {
            self.given_up.get_or_insert(stall.began);
        }
        memory.unused_vms.note_stall(job, stall.began, self.now);
        let reason = Arc::clone(&job.reason);
        memory.set_aside.insert(job.id, SetAside { until: self.now + SET_ASIDE_FOR, reason: Arc::clone(&reason) });
        Wait::SetAside(reason)
    }
}

/// The pool and the number of further nodes of each round.
fn rounds(fitting: &Fitting, open_pools: Vec<usize>) -> impl Iterator<Item = (usize, u32)> {
    let Fitting { pool, nodes, .. } = *fitting;
    let others = open_pools.into_iter().filter(move |other| *other != pool).take(MOST_OTHER_POOLS);
    [(pool, nodes)].into_iter().chain(others.map(move |other| (other, 2 * nodes))).chain([(pool, 3 * nodes)])
}
