//! Jobs, read from squeue's columns. Its JSON takes fifty times as long, and gigabytes for a long queue.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use crate::{Error, JobId, Request, Result, Version, hostlist};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum JobState {
    #[default]
    Pending,
    Running,
    Suspended,
    /// Starting, completing, or in any other state that keeps it in the queue.
    Passing,
}

/// The tasks of a job array that one row stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArrayTasks {
    pub array: JobId,
    pub first: u32,
    pub count: u32,
    /// The `10` of `1-100%10`.
    pub throttle: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Job {
    pub id: JobId,
    pub state: JobState,
    /// Zero for a held job.
    pub priority: u32,
    pub array: Option<ArrayTasks>,
    /// The leader of the heterogeneous job that it is a part of.
    pub leader: Option<JobId>,
    pub nodes: Vec<String>,
    /// The node that runs its batch script, once it has started. `None` for an allocation of salloc or srun, and for any
    /// part of a heterogeneous job but the first.
    pub script_host: Option<String>,
    /// When it was submitted, or last requeued.
    pub submitted: u64,
    /// When the job may first start. Slurm gives no time while it is held or waits for another job.
    pub eligible: Option<u64>,
    /// When its time limit runs out, once it has started.
    pub ends: Option<u64>,
    pub restarts: u32,
    pub dependency: Option<String>,
    pub reason: Arc<str>,
    /// Shared between jobs that ask for the same.
    pub request: Arc<Request>,
}

const OWN_COLUMNS: [&str; 15] = [
    "JobID",
    "State",
    "PriorityLong",
    "ArrayJobID",
    "ArrayTaskID",
    "HetJobID",
    "NodeList",
    "SubmitTime",
    "EligibleTime",
    "EndTime",
    "RestartCnt",
    "Dependency",
    "Reason",
    "BatchFlag",
    "BatchHost",
];

/// A waiting job, as `scontrol update` must be given it. It is shown, and serialized, as its name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(transparent)]
pub struct JobHandle {
    /// An array's last task is named as such, since its bare id would stand for the whole array.
    pub name: String,
    /// Unless a change names this number of tasks, Slurm sets it to the job's nodes times its tasks per node or per GPU.
    #[serde(skip)]
    pub tasks_to_keep: Option<u32>,
}

impl From<&str> for JobHandle {
    fn from(name: &str) -> Self {
        Self { name: name.to_owned(), tasks_to_keep: None }
    }
}

impl fmt::Display for JobHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// The nodes that a waiting job is to name from now on. `None` leaves a list as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct NamedNodes {
    pub required: Option<Vec<String>>,
    pub excluded: Option<Vec<String>>,
    /// Its new constraint, such as a feature in place of the nodes that are no longer required.
    pub feature: Option<String>,
}

impl Job {
    /// The value of `--Format` for this release's squeue, which [`Self::parse_rows`] reads. `end` closes every column.
    pub fn format(version: Version, end: &str) -> String {
        let columns = OWN_COLUMNS.into_iter().chain(Request::columns(version));
        columns.map(|column| format!("{column}:{end}")).collect::<Vec<_>>().join(",")
    }

    /// Reads every row or none: a job that was overlooked could lose its node.
    pub fn parse_rows(version: Version, rows: &str, end: &str) -> Result<Vec<Self>> {
        let width = OWN_COLUMNS.len() + Request::COLUMN_COUNT;
        let wrong = |problem: &str| Error::unreadable("Slurm's list of jobs", problem);
        let mut columns = rows.split(end).map(|column| match column.trim_start_matches('\n') {
            "N/A" | "(null)" => "",
            text => text,
        });
        let (mut jobs, mut requests, mut reasons) = (Vec::new(), HashMap::new(), HashMap::new());
        loop {
            let mut row = Vec::with_capacity(width);
            row.extend(columns.by_ref().take(width));
            let Some((own, asked)) = row.split_first_chunk().filter(|_| row.len() == width) else {
                return if row == [""] { Ok(jobs) } else { Err(wrong("the last row is cut short")) };
            };
            let [
                id,
                state,
                priority,
                array,
                tasks,
                leader,
                nodes,
                submitted,
                eligible,
                ends,
                restarts,
                dependency,
                reason,
                batch_flag,
                batch_host,
            ] = *own;
            // The flag counts up as the job is requeued.
            let has_a_script = batch_flag != "0" && ["", "0", id].contains(&leader);
            jobs.push(Self {
                id: JobId(id.parse().map_err(|_| wrong("a row begins with no job id"))?),
                state: match state {
                    "PENDING" | "REQUEUE_HOLD" | "SPECIAL_EXIT" | "RESV_DEL_HOLD" => JobState::Pending,
                    "RUNNING" => JobState::Running,
                    "SUSPENDED" | "STOPPED" => JobState::Suspended,
                    _ => JobState::Passing,
                },
                priority: priority.parse().unwrap_or(0),
                array: array_tasks(array, tasks),
                leader: leader.parse().ok().filter(|leader| *leader > 0).map(JobId),
                nodes: hostlist::expand(nodes)?,
                script_host: (state == "RUNNING" && has_a_script).then(|| batch_host.to_owned()),
                submitted: submitted.parse().unwrap_or(0),
                eligible: eligible.parse().ok(),
                ends: ends.parse().ok(),
                restarts: restarts.parse().unwrap_or(0),
                dependency: Some(dependency.to_owned()).filter(|text| !text.is_empty()),
                reason: Arc::clone(reasons.entry(reason).or_insert_with(|| reason.into())),
                request: Arc::clone(requests.entry(asked.to_vec()).or_insert_with(|| request(version, asked).into())),
            });
        }
    }

    /// Whether it depends on jobs that have ended in a way that can never meet its dependency.
    pub fn has_failed_dependency(&self) -> bool {
        // Slurm writes `,` between conditions that must all be met, and `?` between alternatives.
        self.dependency.as_ref().is_some_and(|text| text.split('?').all(|part| part.contains("(failed)")))
    }

    /// How scontrol must be told this job, to change it while it waits.
    pub fn handle(&self) -> JobHandle {
        let name = match self.array {
            Some(ArrayTasks { array, first, count: 1, .. }) => format!("{array}_{first}"),
            _ => self.id.to_string(),
        };
        let Request { min_nodes, tasks_per_node, gpus, recorded_tasks, .. } = &*self.request;
        let each = tasks_per_node.unwrap_or(gpus.tasks_per_gpu);
        let would_change = |tasks: &u32| each > 0 && *tasks != min_nodes.saturating_mul(each);
        JobHandle { name, tasks_to_keep: recorded_tasks.filter(would_change) }
    }
}

fn request(version: Version, columns: &[&str]) -> Request {
    Request::from_columns(version, columns.try_into().expect("the row is whole"))
}

/// From `7`, `1,5,9-12` or `1-100:3%5`.
fn array_tasks(array: &str, tasks: &str) -> Option<ArrayTasks> {
    let (ranges, throttle) = tasks.split_once('%').map_or((tasks, None), |(ranges, most)| (ranges, most.parse().ok()));
    let mut all = ArrayTasks { array: JobId(array.parse().ok()?), first: u32::MAX, count: 0, throttle };
    for range in ranges.split(',') {
        let TaskRange { first, last, step } = TaskRange::parse(range)?;
        all.first = all.first.min(first);
        all.count = all.count.saturating_add(last.checked_sub(first)?.checked_div(step)?).saturating_add(1);
    }
    Some(all)
}

/// Some tasks of a job array, as in `7`, `9-12` or `1-100:3`.
pub(crate) struct TaskRange {
    pub first: u32,
    pub last: u32,
    pub step: u32,
}

impl TaskRange {
    pub fn parse(text: &str) -> Option<Self> {
        let (range, step) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(Self { first: first.parse().ok()?, last: last.parse().ok()?, step: step.parse().ok()? })
    }
}
