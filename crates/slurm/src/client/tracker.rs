//! Follows a long queue by reading only what has changed.
//!
//! slurmctld lists every job's state at a small part of the cost of their records, and gives one job's record cheaply.
//! What changes without a change of state, such as a hold or a priority, shows at the next whole reading.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant};

use super::Slurm;
use crate::{Error, Job, JobId, Result};

/// A shorter queue is always read whole.
const LONG_QUEUE: usize = 2000;
/// Each is a process. With more changes than this, a whole reading is the cheaper way.
const MOST_LOOKUPS: usize = 25;
/// Whole readings that no change has called for take one part in so many of the time.
const PAUSE_PER_READING: u32 = 33;
/// How long Slurm may take to clear the dependency on a job that has started or ended.
const DEPENDENCY_DELAY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct QueueTracker {
    /// Empty while the queue is short.
    jobs: Vec<Job>,
    /// What squeue printed of each job's state just before `jobs` was brought up to date.
    states: HashMap<JobId, State>,
    /// Jobs whose dependency may be about to clear, and until when.
    dependants: HashMap<JobId, Instant>,
    /// `None` if the next reading must be a whole one.
    whole_reading_due: Option<Instant>,
    was_routine: bool,
}

#[derive(PartialEq)]
struct State {
    /// The id that has squeue print its record. An array's tasks come together.
    selection: JobId,
    text: Box<str>,
}

impl QueueTracker {
    /// Has the next reading be a whole one, since jobs have been changed in a way that their states do not show.
    pub fn forget(&mut self) {
        self.whole_reading_due = None;
    }

    /// Whether the last reading was a whole one only because that was due. Those have a budget of their own.
    pub fn was_routine(&self) -> bool {
        self.was_routine
    }

    /// Every live job, in no particular order.
    pub async fn read(&mut self, slurm: &Slurm) -> Result<Vec<Job>> {
        let (due, began) = (self.whole_reading_due.take(), Instant::now());
        self.was_routine = due.is_some_and(|due| due <= began);
        let states = if self.jobs.is_empty() { None } else { Some(parse_states(&slurm.job_states().await?)?) };
        if let Some(states) = states.as_ref().filter(|_| due.is_some() && !self.was_routine)
            && self.catch_up(slurm, states).await?
        {
            self.whole_reading_due = due;
        } else {
            let jobs = slurm.jobs(None).await?;
            if jobs.len() < LONG_QUEUE {
                *self = Self::default();
                return Ok(jobs);
            }
            self.jobs = jobs;
            self.whole_reading_due = states.as_ref().map(|_| Instant::now() + began.elapsed() * PAUSE_PER_READING);
        }
        self.states = states.unwrap_or_default();
        Ok(self.jobs.clone())
    }

    /// Reads the jobs that differ from these `states`, unless they are too many. Says whether it has.
    async fn catch_up(&mut self, slurm: &Slurm, states: &HashMap<JobId, State>) -> Result<bool> {
        let changed: HashMap<_, _> = states.iter().filter(|(id, state)| self.states.get(id) != Some(state)).collect();
        let gone = self.states.iter().filter(|(id, _)| !states.contains_key(id));
        let moved_on = changed.iter().map(|(id, state)| (*id, *state)).filter(|(id, _)| self.states.contains_key(id));
        let awaited: HashSet<_> = gone.chain(moved_on).flat_map(|(id, state)| [*id, state.selection]).collect();
        self.note_dependants(&awaited);

        let dependants = self.dependants.keys().filter_map(|id| states.get(id));
        let selections: BTreeSet<_> = changed.values().copied().chain(dependants).map(|it| it.selection).collect();
        if selections.len() > MOST_LOOKUPS {
            return Ok(false);
        }
        let mut fresh = HashMap::new();
        for selection in selections {
            fresh.extend(slurm.jobs(Some(&selection.to_string())).await?.into_iter().map(|job| (job.id, job)));
        }
        self.dependants.retain(|id, _| fresh.get(id).is_some_and(|job| job.dependency.is_some()));
        self.jobs.retain(|job| {
            states.contains_key(&job.id) && !changed.contains_key(&job.id) && !fresh.contains_key(&job.id)
        });
        self.jobs.extend(fresh.into_values());
        Ok(true)
    }

    fn note_dependants(&mut self, awaited: &HashSet<JobId>) {
        let now = Instant::now();
        self.dependants.retain(|_, until| *until > now);
        let waits_for_one = |job: &&Job| {
            let numbers = job.dependency.iter().flat_map(|text| text.split(|c: char| !c.is_ascii_digit()));
            !awaited.is_empty()
                && numbers.filter_map(|number| number.parse().ok()).any(|id| awaited.contains(&JobId(id)))
        };
        self.dependants.extend(self.jobs.iter().filter(waits_for_one).map(|job| (job.id, now + DEPENDENCY_DELAY)));
    }
}

impl Slurm {
    async fn job_states(&self) -> Result<String> {
        self.run("squeue", ["--only-job-state", "--noheader", "--format=%A %F %t %K"]).await
    }
}

fn parse_states(rows: &str) -> Result<HashMap<JobId, State>> {
    let state = |row: &str| {
        let (id, text) = row.trim().split_once(' ')?;
        let (array, text) = text.split_once(' ')?;
        let id = id.parse().ok()?;
        let selection = JobId(array.parse().ok().filter(|array| *array > 0).unwrap_or(id));
        Some((JobId(id), State { selection, text: text.into() }))
    };
    let states: Option<_> = rows.lines().map(state).collect();
    states.ok_or_else(|| Error::unreadable("Slurm's list of jobs' states", "a row begins with no job id"))
}
