//! Reads the queue, and fills in what squeue's columns cannot tell.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::control::id_list;
use super::{JSON, Slurm};
use crate::json::{Errors, Number, from_json};
use crate::{Job, JobId, JobState, NodeName, Request, Result, hostlist};

/// JSON costs half a millisecond a job. The rest wait for later reads, and count as unable to spread until then.
const LOOKUPS_PER_READ: usize = 500;

/// Users choose some of squeue's text, so its columns end in something that they cannot guess.
pub(crate) fn column_end() -> String {
    ['\u{1f}'].into_iter().chain(std::iter::repeat_with(fastrand::alphabetic).take(6)).collect()
}

impl Slurm {
    /// The jobs that `selection` names (`12`, `12_3`, `12+1`), or every live job.
    pub async fn jobs(&self, selection: Option<&str>) -> Result<Vec<Job>> {
        let end = column_end();
        let version = self.client_version().await?;
        let format = format!("--Format={}", Job::format_for(version, &end));
        let selection = selection.map(|jobs| format!("--jobs={jobs}"));
        let args = ["--all", "--noheader", "--noconvert", "--sort=-Q,i", &format];
        match self.run("squeue", args.into_iter().chain(selection.as_deref())).await {
            Err(error) if selection.is_some() && error.says("Invalid job id") => Ok(Vec::new()),
            rows => Job::parse_all_from(version, &rows?, &end),
        }
    }

    pub async fn jobs_on(&self, node: &NodeName) -> Result<BTreeSet<JobId>> {
        let ids = self.run("squeue", ["--all", "--noheader", "--format=%A", &format!("--nodelist={node}")]).await?;
        Ok(ids.lines().filter_map(|id| id.trim().parse().ok()).map(JobId).collect())
    }

    /// Every node that the jobs started on. For one that is completing, squeue's columns give only those it waits for.
    pub async fn nodes_given_to(&self, jobs: &[JobId]) -> Result<BTreeSet<NodeName>> {
        let details: Vec<serde_json::Value> = self.details_of(jobs).await?;
        let mut names = BTreeSet::new();
        for list in details.iter().filter_map(|job| job.pointer("/job_resources/nodes/list")?.as_str()) {
            names.extend(hostlist::expand(list)?.iter().filter_map(|name| name.parse::<NodeName>().ok()));
        }
        Ok(names)
    }

    async fn details_of<T: DeserializeOwned>(&self, jobs: &[JobId]) -> Result<Vec<T>> {
        #[derive(Deserialize)]
        struct Reply<T> {
            jobs: Vec<T>,
            errors: Errors,
        }
        let json = self.run("squeue", ["--all", JSON, &format!("--jobs={}", id_list(jobs))]).await?;
        Ok(from_json("Slurm's details of jobs", &json, |reply: &Reply<T>| &reply.errors)?.jobs)
    }
}

/// In its columns squeue gives a guess as the node limit of a job that has none, so `-n8` can look like `-N1 -n8`.
/// This reader asks once for the JSON of each job where that matters.
#[derive(Default)]
pub struct QueueReader {
    known: HashMap<JobId, Lookup>,
}

struct Lookup {
    /// What the columns said then. A job that was changed since is looked up again.
    shown: Arc<Request>,
    exact: Arc<Request>,
}

impl QueueReader {
    pub async fn read(&mut self, slurm: &Slurm) -> Result<Vec<Job>> {
        let mut jobs = slurm.jobs(None).await?;
        let mut earlier = std::mem::take(&mut self.known);
        let mut unknown = Vec::new();
        for job in jobs.iter().filter(|job| job.state == JobState::Pending && may_spread(&job.request)) {
            match earlier.remove(&job.id).filter(|lookup| lookup.shown == job.request) {
                Some(lookup) => drop(self.known.insert(job.id, lookup)),
                None if unknown.len() < LOOKUPS_PER_READ => unknown.push(job),
                None => {}
            }
        }
        if !unknown.is_empty() {
            self.look_up(slurm, &unknown).await?;
        }
        for job in &mut jobs {
            if let Some(lookup) = self.known.get(&job.id) {
                job.request = Arc::clone(&lookup.exact);
            }
        }
        Ok(jobs)
    }

    async fn look_up(&mut self, slurm: &Slurm, jobs: &[&Job]) -> Result<()> {
        #[derive(Deserialize)]
        struct Record {
            job_id: JobId,
            max_nodes: Number,
            #[serde(default)]
            tasks_per_tres: Number,
        }
        let details: Vec<Record> = slurm.details_of(&jobs.iter().map(|job| job.id).collect::<Vec<_>>()).await?;
        let records: HashMap<_, _> = details.iter().map(|record| (record.job_id, record)).collect();
        let count = |number: Number| number.finite().and_then(|n| u32::try_from(n).ok()).filter(|n| *n > 0);
        for job in jobs {
            let mut exact = Request::clone(&job.request);
            if let Some(record) = records.get(&job.id) {
                exact.max_nodes = count(record.max_nodes);
                if let Some(tasks_per_gpu) = count(record.tasks_per_tres).filter(|_| !exact.gpus.any()) {
                    exact.gpus.per_job = exact.tasks.div_ceil(tasks_per_gpu);
                }
            }
            self.known.insert(job.id, Lookup { shown: Arc::clone(&job.request), exact: exact.into() });
        }
        Ok(())
    }
}

fn may_spread(request: &Request) -> bool {
    request.tasks.max(request.gpus.per_job) > request.min_nodes
}
