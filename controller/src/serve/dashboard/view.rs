//! Everything that the dashboard shows, less what `PrivateData` hides. The page and the JSON are both made from it.

use std::collections::HashMap;
use std::sync::Arc;

use oneburst_appliance::software::without_output;
use oneburst_model::{PoolName, Time};
use oneburst_planner::WorkerSummary;
use oneburst_slurm::{JobId, JobLabel};
use serde::Serialize;

use super::data::DashboardData;
use super::history::{History, Minute, Usage};
use crate::health::Status;
use crate::store::events::Event;

const HOUR_MS: f64 = 3_600_000.0;

#[derive(Serialize)]
pub struct View {
    pub now_ms: Time,
    #[serde(flatten)]
    pub status: Status,
    /// False if Slurm has not said which jobs wait. The jobs are then the last that were known.
    pub jobs_are_known: bool,
    // A request gets its own selection of these three.
    #[serde(skip)]
    pub nodes: Vec<WorkerSummary>,
    #[serde(skip)]
    pub jobs: Vec<WaitingJob>,
    /// The latest first.
    #[serde(skip)]
    pub events: Vec<Event>,
    pub history: Vec<PoolDay>,
}

/// The latest labels that Slurm has given.
#[derive(Default)]
pub struct Labels {
    pub by_job: HashMap<JobId, JobLabel>,
    /// False if Slurm has been asked again since, and has not answered.
    pub are_current: bool,
}

#[derive(Serialize)]
pub struct WaitingJob {
    /// Slurm's own number, which stays while an array's label changes.
    #[serde(skip)]
    pub key: JobId,
    #[serde(flatten)]
    pub label: JobLabel,
    pub why: Arc<str>,
}

#[derive(Serialize)]
pub struct PoolDay {
    pub pool: PoolName,
    pub busy_vm_hours: f64,
    /// Every other hour of a VM, booting included.
    pub idle_vm_hours: f64,
    pub samples: Vec<Sample>,
}

/// Means over one minute, in VMs.
#[derive(Serialize)]
pub struct Sample {
    pub at_ms: u64,
    pub demand: f64,
    pub vms: f64,
    pub busy: f64,
}

impl View {
    /// A job that has no label is not shown.
    pub fn of(data: &DashboardData, labels: &Labels, mut events: Vec<Event>, now: Time) -> Self {
        let mut sentences = HashMap::new();
        let job = |(id, why): (JobId, &str)| {
            let why = Arc::clone(sentences.entry(why.as_ptr()).or_insert_with(|| without_output(why).into()));
            Some(WaitingJob { key: id, label: labels.by_job.get(&id)?.clone(), why })
        };
        events.reverse();
        let status = Status::of(data.report.clone(), now);
        let mut view = Self {
            now_ms: now,
            history: status.report.summary.pools.iter().map(|pool| day(&data.history, &pool.name)).collect(),
            jobs_are_known: status.queue_is_known && labels.are_current,
            status,
            nodes: data.nodes.clone(),
            jobs: data.waiting.iter().filter_map(job).collect(),
            events,
        };
        view.hide_what_is_private();
        view
    }

    fn hide_what_is_private(&mut self) {
        let private = self.status.report.private;
        if private.hides_reasons() {
            self.jobs.clear();
        }
        if private.nodes {
            self.nodes.clear();
        }
        for remark in self.nodes.iter_mut().map(|node| &mut node.remark) {
            *remark = remark.as_deref().and_then(|remark| private.public_sentence(remark));
        }
        // An event is shown whole or not at all. One that an earlier release logged may quote the output of `setup`.
        self.events.retain(|event| {
            let text = event.to_string();
            let is_of_a_private_job = private.jobs && event.details.contains_key("job");
            !private.events && !is_of_a_private_job && private.public_sentence(&text) == Some(text)
        });
    }
}

fn day(history: &History, pool: &PoolName) -> PoolDay {
    let minutes = || history.minutes.iter().filter_map(|minute| Some((minute, *minute.pools.get(pool)?)));
    let mut total = Usage::default();
    minutes().for_each(|(_, used)| total.add(used, 1));
    let sample = |(minute, used): (&Minute, Usage)| {
        let mean = |millis: u64| (100.0 * millis as f64 / minute.watched_ms.max(1) as f64).round() / 100.0;
        Sample { at_ms: minute.start_ms, demand: mean(used.demand), vms: mean(used.vms), busy: mean(used.busy) }
    };
    PoolDay {
        pool: pool.clone(),
        busy_vm_hours: total.busy as f64 / HOUR_MS,
        idle_vm_hours: total.vms.saturating_sub(total.busy) as f64 / HOUR_MS,
        samples: minutes().map(sample).collect(),
    }
}
