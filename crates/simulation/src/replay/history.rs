//! Submits the jobs of a history as they arrive, has slurmctld schedule when it would, and counts what comes of it.

use oneburst_model::Time;
use oneburst_slurm::JobId;

use super::tally::{Figures, Fleet, NEVER_STARTED, Tally};
use crate::hardware::Hardware;
use crate::slurm::{Queued, Slurm};
use crate::trace::TraceJob;

pub(super) struct History<'a> {
    hardware: &'a Hardware,
    /// A job's id is its place among these, counted from 1.
    jobs: &'a [TraceJob],
    arrived: usize,
    next_pass: Option<Time>,
    pub tally: Tally,
}

/// What a call of [`History::advance_to`] has done.
#[derive(Default)]
pub(super) struct News {
    pub job_arrived: bool,
    pub job_started: bool,
}

impl<'a> History<'a> {
    pub fn new(hardware: &'a Hardware, jobs: &'a [TraceJob]) -> Self {
        let began = jobs.first().map(|job| job.arrives).unwrap_or_default();
        Self { hardware, jobs, arrived: 0, next_pass: None, tally: Tally::new(began) }
    }

    pub fn began(&self) -> Time {
        self.jobs.first().map(|job| job.arrives).unwrap_or_default()
    }

    pub fn is_over(&self, slurm: &Slurm) -> bool {
        self.arrived == self.jobs.len() && slurm.jobs().next().is_none()
    }

    pub fn next_event(&self, slurm: &Slurm) -> Option<Time> {
        let arrival = self.jobs.get(self.arrived).map(|job| job.arrives);
        [arrival, slurm.next_end(), self.next_pass].into_iter().flatten().min()
    }

    pub fn advance_to(&mut self, now: Time, slurm: &mut Slurm, job_ended: bool) -> News {
        let mut news = News::default();
        if self.next_pass.take_if(|at| *at <= now).is_some() {
            slurm.has_new_capacity = false;
            slurm.schedule(now, |slurm, job| {
                self.tally.count_start(now.since(in_trace(self.jobs, job).arrives));
                for (key, share) in &job.shares {
                    let pool = self.hardware.pool_of(&slurm.hosts[key]);
                    self.tally.count_work(job.run_time.as_secs_f64() * pool.fraction_taken_by(*share), pool.price);
                }
                news.job_started = true;
            });
        }
        while let Some(job) = self.jobs.get(self.arrived).filter(|job| job.arrives <= now) {
            self.arrived += 1;
            news.job_arrived = true;
            match self.hardware.pools_for(job) {
                Ok(pools) => {
                    let mut queued = self.hardware.queued(JobId(self.arrived as u32), job);
                    queued.avoids_gpus = pools.iter().all(|place| self.hardware.pools[*place].shape.gpus.is_empty());
                    slurm.waiting.push_back(queued);
                }
                Err(cause) => self.tally.leave_out(job.line, cause),
            }
        }
        if (news.job_arrived || job_ended) && !slurm.waiting.is_empty() {
            self.ask_for_a_pass(now);
        }
        news
    }

    /// slurmctld schedules on the next full second after a change.
    fn ask_for_a_pass(&mut self, now: Time) {
        self.next_pass.get_or_insert(Time::from_secs(now.secs() + 1));
    }

    /// Takes note of how things stand once everything that happens at `now` has happened.
    pub fn count(&mut self, now: Time, fleet: Fleet, slurm: &mut Slurm) {
        if std::mem::take(&mut slurm.has_new_capacity) {
            self.ask_for_a_pass(now);
        }
        self.tally.count_vms(now, fleet, slurm.hosts.values().filter(|host| host.jobs > 0).count() as u32);
    }

    /// For a job that no change to the cluster has started.
    pub fn give_up_on_first(&mut self, slurm: &mut Slurm) {
        if let Some(job) = slurm.waiting.pop_front() {
            self.tally.leave_out(in_trace(self.jobs, &job).line, NEVER_STARTED);
        }
    }

    pub fn finish(mut self, slurm: Slurm) -> Figures {
        for job in &slurm.waiting {
            self.tally.leave_out(in_trace(self.jobs, job).line, NEVER_STARTED);
        }
        self.tally.finish()
    }
}

fn in_trace<'a>(jobs: &'a [TraceJob], job: &Queued) -> &'a TraceJob {
    &jobs[job.record.id.0 as usize - 1]
}
