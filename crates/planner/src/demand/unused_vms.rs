//! Bounds the VMs of a job that Slurm does not start, whatever the cause.
//!
//! A job has had VMs in vain when the fallback for stalled jobs gives up on it, or when a VM that booted for it goes
//! without having run anything. After a few such times it gets no more.

use std::collections::{BTreeMap, HashMap};

use oneburst_model::{Mark, Moment, VmId};
use oneburst_slurm::{Job, JobId, JobState};

use super::{Demand, Wait};
use crate::view::{Phase, View};

pub(crate) const MOST_TIMES_IN_VAIN: u32 = 3;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct UnusedVms {
    /// The VMs that have yet to run a job.
    boots: BTreeMap<VmId, Boot>,
    counts: BTreeMap<JobId, Count>,
}

/// Tells one wait of a job from the next. It changes when a task of its array starts, when it is requeued, and when it
/// is held and released.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Spell {
    first_task: Option<u32>,
    eligible: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Boot {
    job: JobId,
    spell: Spell,
    began: Moment,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Count {
    spell: Spell,
    times: u32,
    last_at: Moment,
}

impl Spell {
    fn of(job: &Job) -> Self {
        Self { first_task: job.array.map(|tasks| tasks.first), eligible: job.eligible }
    }
}

impl UnusedVms {
    /// Forgets the jobs that no longer wait as they did.
    pub(super) fn follow_queue(&mut self, view: &View) {
        if self.boots.is_empty() && self.counts.is_empty() {
            return;
        }
        let waiting = view.queue.jobs.iter().filter(|job| job.state == JobState::Pending && job.priority > 0);
        let spells: HashMap<_, _> = waiting.map(|job| (job.id, Spell::of(job))).collect();
        self.boots.retain(|_, boot| spells.get(&boot.job) == Some(&boot.spell));
        self.counts.retain(|job, count| spells.get(job) == Some(&count.spell));
    }

    pub(super) fn has_had_enough(&self, job: &Job) -> bool {
        self.counts.get(&job.id).is_some_and(|count| count.times >= MOST_TIMES_IN_VAIN)
    }

    /// `job` is the first that counts on the booting VM.
    pub(super) fn note_boot(&mut self, vm: VmId, job: &Job, now: Moment) {
        let began = self.boots.get(&vm).map_or(now, |boot| boot.began);
        self.boots.insert(vm, Boot { job: job.id, spell: Spell::of(job), began });
    }

    pub(super) fn note_stall(&mut self, job: &Job, began: Moment, now: Moment) {
        self.count(Boot { job: job.id, spell: Spell::of(job), began }, now);
    }

    /// Counts each VM that is going for idleness. A job that has found the pool full or a limit used up is not to blame
    /// for that, and one that has stalled is counted when the fallback ends.
    pub(super) fn note_idle_vms(&mut self, view: &View, demand: &Demand) {
        if self.boots.is_empty() {
            return;
        }
        let mut boots = std::mem::take(&mut self.boots);
        let may_be_used = view.workers().filter(|it| matches!(it.phase, Phase::Starting | Phase::Usable));
        for worker in may_be_used.filter(|worker| !worker.has_work()) {
            let Some(boot) = boots.remove(&worker.id) else { continue };
            let is_to_blame = |(job, wait): &(JobId, Wait)| {
                *job == boot.job && matches!(wait, Wait::Booting { .. } | Wait::SetAside(_))
            };
            if worker.mark != Some(Mark::Idle) || demand.needed.contains(&worker.id) {
                self.boots.insert(worker.id, boot);
            } else if demand.waits.iter().any(is_to_blame) {
                self.count(boot, view.now);
            }
        }
    }

    /// VMs that came together count once.
    fn count(&mut self, Boot { job, spell, began }: Boot, now: Moment) {
        let count = self.counts.entry(job).or_insert(Count { spell, times: 1, last_at: now });
        if began > count.last_at {
            *count = Count { spell, times: count.times + 1, last_at: now };
        }
    }
}
