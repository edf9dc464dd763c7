//! Submits the jobs of a history as they arrive, has slurmctld schedule when it would, and counts what comes of it.

use oneburst_model::Time;
use oneburst_slurm::{JobId, Resources};

use super::tally::{Figures, Tally};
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
                let nodes: f64 =
                    job.shares.iter().map(|(key, share)| largest_fraction(*share, slurm.hosts[key].size)).sum();
                self.tally.count_start(now.since(in_trace(self.jobs, job).arrives), job.run_time.as_secs_f64() * nodes);
                news.job_started = true;
            });
        }
        while let Some(job) = self.jobs.get(self.arrived).filter(|job| job.arrives <= now) {
            self.arrived += 1;
            news.job_arrived = true;
            if self.hardware.can_run(job) {
                slurm.waiting.push_back(self.hardware.queued(JobId(self.arrived as u32), job));
            } else {
                self.tally.too_large.push(job.line);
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
    pub fn count(&mut self, now: Time, vms: u32, slurm: &mut Slurm) {
        if std::mem::take(&mut slurm.has_new_capacity) {
            self.ask_for_a_pass(now);
        }
        self.tally.count_vms(now, vms, slurm.hosts.values().filter(|host| host.jobs > 0).count() as u32);
    }

    /// For a job that no change to the cluster has started.
    pub fn give_up_on_first(&mut self, slurm: &mut Slurm) {
        self.tally.too_large.extend(slurm.waiting.pop_front().map(|job| in_trace(self.jobs, &job).line));
    }

    pub fn finish(mut self, slurm: Slurm) -> Figures {
        self.tally.too_large.extend(slurm.waiting.iter().map(|job| in_trace(self.jobs, job).line));
        self.tally.finish()
    }
}

fn in_trace<'a>(jobs: &'a [TraceJob], job: &Queued) -> &'a TraceJob {
    &jobs[job.record.id.0 as usize - 1]
}

fn largest_fraction(share: Resources, node: Resources) -> f64 {
    let fraction = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
    fraction(share.cpus.into(), node.cpus.into())
        .max(fraction(share.gpus.into(), node.gpus.into()))
        .max(fraction(share.memory_mib, node.memory_mib))
}
