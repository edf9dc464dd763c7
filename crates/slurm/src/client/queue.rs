//! Commands that read the queue.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Slurm;
use super::control::id_list;
use crate::json::{Errors, from_json};
use crate::{Job, JobId, NodeName, Result, hostlist};

/// Users choose some of squeue's text, so its columns end in something that they cannot guess.
pub(crate) fn column_end() -> String {
    format!("\u{1f}{:x}", getrandom::u32().expect("the kernel gives random bytes") | 1 << 31)
}

impl Slurm {
    /// The jobs that `selection` names (`12`, `12_3`, `12+1`), or every live job.
    pub async fn jobs(&self, selection: Option<&str>) -> Result<Vec<Job>> {
        self.jobs_filtered(selection.map(|jobs| format!("--jobs={jobs}"))).await
    }

    /// The live jobs that name any of these partitions.
    pub async fn jobs_in(&self, partitions: &BTreeSet<String>) -> Result<Vec<Job>> {
        match partitions.iter().map(String::as_str).collect::<Vec<_>>().join(",") {
            names if names.is_empty() => Ok(Vec::new()),
            names => self.jobs_filtered(Some(format!("--partition={names}"))).await,
        }
    }

    async fn jobs_filtered(&self, selection: Option<String>) -> Result<Vec<Job>> {
        let end = column_end();
        let version = self.client_version().await?;
        let format = format!("--Format={}", Job::format(version, &end));
        let args = ["--all", "--noheader", "--noconvert", "--sort=-Q,i", &format];
        match self.run("squeue", args.into_iter().chain(selection.as_deref())).await {
            Err(error) if selection.is_some() && error.says("Invalid job id") => Ok(Vec::new()),
            rows => Job::parse_rows(version, &rows?, &end),
        }
    }

    /// Whether any job in the queue must have this node, as with `-w`.
    pub async fn is_required(&self, node: &NodeName) -> Result<bool> {
        let lists = self.run("squeue", ["--all", "--noheader", "--format=%n"]).await?;
        let mut names = lists.lines().flat_map(|list| hostlist::expand(list.trim()).unwrap_or_default());
        Ok(names.any(|name| name == node.as_str()))
    }

    /// Every node that the jobs started on. For one that is completing, squeue's columns give only those it waits for.
    pub async fn nodes_given_to(&self, jobs: &[JobId]) -> Result<BTreeSet<NodeName>> {
        let details: Vec<serde_json::Value> = self.details_of(jobs).await?;
        let mut names = BTreeSet::new();
        for list in details.iter().filter_map(given_nodes) {
            names.extend(hostlist::expand(list)?.iter().filter_map(|name| name.parse::<NodeName>().ok()));
        }
        Ok(names)
    }

    /// Whether one of these requeued jobs has nodes, though it no longer completes. It may just have started again.
    pub async fn any_has_kept_its_nodes(&self, jobs: &[JobId]) -> Result<bool> {
        let details: Vec<serde_json::Value> = self.details_of(jobs).await?;
        let is_completing = |job: &serde_json::Value| {
            job["job_state"].as_array().is_some_and(|flags| flags.iter().any(|flag| flag == "COMPLETING"))
        };
        Ok(details.iter().any(|job| !is_completing(job) && given_nodes(job).is_some_and(|list| !list.is_empty())))
    }

    pub(super) async fn details_of<T: DeserializeOwned>(&self, jobs: &[JobId]) -> Result<Vec<T>> {
        #[derive(Deserialize)]
        struct Reply<T> {
            jobs: Vec<T>,
            errors: Errors,
        }
        let json = self.run_for_json("squeue", &["--all", &format!("--jobs={}", id_list(jobs))]).await?;
        Ok(from_json("Slurm's details of jobs", &json, |reply: &Reply<T>| &reply.errors)?.jobs)
    }
}

fn given_nodes(details: &serde_json::Value) -> Option<&str> {
    details.pointer("/job_resources/nodes/list")?.as_str()
}
