//! Times the tasks of job arrays. Those that have finished tell how long the others will take.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use oneburst_model::Moment;
use oneburst_slurm::{Job, JobId, JobState};

use crate::snapshot::Queue;

/// A task that is first seen after a longer gap between readings may have started at any time.
const LONGEST_GAP: Duration = Duration::from_secs(8);
/// By how much the pauses between readings can put a task's time off.
const READING_ERROR: Duration = Duration::from_secs(2);
/// What Slurm takes between the end of one task and the start of the next on its CPUs.
const CHANGEOVER: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ArrayTimes {
    read_at: Option<Moment>,
    arrays: BTreeMap<JobId, Array>,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Array {
    running: BTreeMap<JobId, Run>,
    /// How many tasks were seen from start to end, and what they took together.
    timed: u32,
    took: Duration,
    /// When a task first ran, or had a free node.
    began: Option<Moment>,
    /// What a task is expected to take, once one has been timed.
    estimate: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Run {
    first_seen: Moment,
    is_timed: bool,
}

impl ArrayTimes {
    /// Takes in a reading of the queue.
    pub fn observe(&mut self, queue: &Queue) {
        let read_at = queue.read_at;
        let is_timed = self.read_at.replace(read_at).is_some_and(|last| read_at.since(last) <= LONGEST_GAP);
        let (mut present, mut running) = (HashSet::new(), HashSet::new());
        for (job, tasks) in queue.jobs.iter().filter_map(|job| Some((job, job.array?))) {
            present.insert(tasks.array);
            if matches!(job.state, JobState::Running | JobState::Suspended) {
                let array = self.arrays.entry(tasks.array).or_default();
                array.began.get_or_insert(read_at);
                array.running.entry(job.id).or_insert(Run { first_seen: read_at, is_timed });
                running.insert(job.id);
            }
        }
        self.arrays.retain(|id, _| present.contains(id));
        for array in self.arrays.values_mut() {
            for (_, run) in array.running.iter().filter(|(id, run)| run.is_timed && !running.contains(id)) {
                array.timed += 1;
                array.took += read_at.since(run.first_seen);
            }
            array.running.retain(|id, _| running.contains(id));
            // A task that outlasts the mean shows that the mean cannot be trusted.
            let longest = array.running.values().map(|run| read_at.since(run.first_seen)).max().unwrap_or_default();
            array.estimate = array.took.checked_div(array.timed).map(|mean| (mean + CHANGEOVER).max(longest));
        }
    }

    fn of(&self, job: &Job) -> Option<&Array> {
        self.arrays.get(&job.array?.array)
    }

    /// How long one task of the job's array is expected to hold its share of a node.
    pub fn task_time(&self, job: &Job) -> Option<Duration> {
        self.of(job)?.estimate
    }

    /// How much longer a task that runs is expected to. Of one that is well past the mean, nothing is expected.
    pub fn time_left(&self, job: &Job, now: Moment) -> Option<Duration> {
        let array = self.of(job)?;
        let so_far = now.since(array.running.get(&job.id).filter(|run| run.is_timed)?.first_seen);
        let is_overdue = so_far > array.took.checked_div(array.timed)? * 3 / 2 + READING_ERROR;
        array.estimate.filter(|_| !is_overdue).map(|estimate| estimate.saturating_sub(so_far))
    }

    /// Notes that a task of the job's array has a free node, and so is about to run.
    pub fn note_start(&mut self, job: &Job, now: Moment) {
        if let Some(tasks) = job.array {
            self.arrays.entry(tasks.array).or_default().began.get_or_insert(now);
        }
    }

    /// For how long the array's first tasks have run, while none of them has finished.
    pub fn untimed_for(&self, job: &Job, now: Moment) -> Option<Duration> {
        self.of(job).filter(|array| array.timed == 0)?.began.map(|began| now.since(began))
    }
}
