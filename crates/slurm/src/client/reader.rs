//! Fills in what squeue's columns cannot tell of a request.
//!
//! The columns give a guess as the node limit of a job that has none, so `-n8` can look like `-N1 -n8`. They do not say
//! whether a job of one CPU asks for memory by the CPU or by the node, and lack some options of GPUs altogether. The
//! reader asks once for the JSON of each job where that matters.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::Slurm;
use crate::json::Number;
use crate::{Job, JobId, JobState, Memory, Request, Result, Version, hostlist};

/// JSON costs half a millisecond a job. The rest wait for later reads, and go by their columns until then.
const LOOKUPS_PER_READ: usize = 500;
/// For its JSON squeue asks slurmdbd too, and waits for one that is frozen.
const LOOKUP_LIMIT: Duration = Duration::from_secs(8);
const PAUSE_AFTER_A_FAILURE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct QueueReader {
    known: HashMap<JobId, Lookup>,
    failed_at: Option<Instant>,
    rounds_cpus_up: bool,
}

struct Lookup {
    /// What the columns said then. A job that was changed since is looked up again.
    shown: Arc<Request>,
    exact: Arc<Request>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Record {
    job_id: JobId,
    flags: Vec<String>,
    max_nodes: Number,
    tasks: Number,
    tasks_per_tres: Number,
    memory_per_cpu: Number,
    memory_per_node: Number,
    job_size_str: Vec<String>,
}

impl QueueReader {
    /// Says whether any job may be given more CPUs than it asks for: a whole core, socket or node.
    pub fn expect_rounding(&mut self, rounds_cpus_up: bool) {
        self.rounds_cpus_up = rounds_cpus_up;
    }

    pub async fn read(&mut self, slurm: &Slurm) -> Result<Vec<Job>> {
        self.complete(slurm, slurm.jobs(None).await?, |_| true).await
    }

    /// Takes jobs as [`Slurm::jobs`] gives them, and fills in those that `matters` picks.
    pub async fn complete(
        &mut self,
        slurm: &Slurm,
        mut jobs: Vec<Job>,
        matters: impl Fn(&Job) -> bool,
    ) -> Result<Vec<Job>> {
        let mut earlier = std::mem::take(&mut self.known);
        let mut unknown = Vec::new();
        let rounds_cpus_up = self.rounds_cpus_up;
        let is_due =
            |it: &&Job| it.state == JobState::Pending && is_in_doubt(&it.request, rounds_cpus_up) && matters(it);
        for job in jobs.iter().filter(is_due) {
            match earlier.remove(&job.id).filter(|lookup| lookup.shown == job.request) {
                Some(lookup) => drop(self.known.insert(job.id, lookup)),
                None if unknown.len() < LOOKUPS_PER_READ => unknown.push(job),
                None => {}
            }
        }
        if !unknown.is_empty() && self.failed_at.is_none_or(|at| at.elapsed() > PAUSE_AFTER_A_FAILURE) {
            // The columns are right for most jobs, and the planner's net catches the others.
            self.failed_at = self.look_up(slurm, &unknown).await.err().map(|_| Instant::now());
        }
        for job in &mut jobs {
            if let Some(lookup) = self.known.get(&job.id) {
                job.request = Arc::clone(&lookup.exact);
            }
        }
        Ok(jobs)
    }

    async fn look_up(&mut self, slurm: &Slurm, jobs: &[&Job]) -> Result<()> {
        let ids: Vec<_> = jobs.iter().map(|job| job.id).collect();
        let details: Vec<Record> = slurm.with_limit(LOOKUP_LIMIT).details_of(&ids).await?;
        let records: HashMap<_, _> = details.iter().map(|record| (record.job_id, record)).collect();
        let version = slurm.client_version().await?;
        let mut last: Option<Arc<Request>> = None;
        for job in jobs {
            let mut exact = Request::clone(&job.request);
            records.get(&job.id).into_iter().for_each(|record| record.correct(&mut exact, version));
            // The planner packs a run of jobs faster if they share their request.
            let exact = last.filter(|last| **last == exact).unwrap_or_else(|| exact.into());
            last = Some(Arc::clone(&exact));
            self.known.insert(job.id, Lookup { shown: Arc::clone(&job.request), exact });
        }
        Ok(())
    }
}

impl Record {
    fn correct(&self, request: &mut Request, version: Version) {
        let count = |number: Number| number.finite().and_then(|n| u32::try_from(n).ok()).filter(|n| *n > 0);
        let has = |flag: &str| self.flags.iter().any(|known| known == flag);
        request.max_nodes = count(self.max_nodes);
        request.has_exact_tasks = has("EXACT_TASK_COUNT_REQUESTED");
        let has_one_node = request.max_nodes.unwrap_or(request.min_nodes.max(request.tasks)) == 1;
        let skips_topology = has("SPREAD_JOB") || (has_one_node && version >= Version::WITH_ONE_NODE_SHORTCUT);
        request.asks_for_switches &= !skips_topology;
        // Later releases give a job that has no limit its number of tasks, and hold no partition's `MaxNodes` to that.
        if version > Version::OLDEST && request.has_exact_tasks && request.max_nodes > Some(request.min_nodes) {
            request.max_nodes.take_if(|most| Some(*most) == count(self.tasks));
        }
        request.gpus.enforces_binding = has("GRES_BINDING_ENFORCED");
        if let Some(tasks_per_gpu) = count(self.tasks_per_tres) {
            request.gpus.tasks_per_gpu = tasks_per_gpu;
            if !request.gpus.any() {
                request.gpus.per_job = request.tasks.div_ceil(tasks_per_gpu);
            }
        }
        let has_own_memory = has("EXACT_MEMORY_REQUESTED");
        request.has_default_memory = !has_own_memory;
        if has_own_memory || request.gpus.memory_mib == 0 {
            request.memory = match (self.memory_per_cpu.finite(), self.memory_per_node.finite()) {
                (Some(mib @ 1..), _) => Memory::PerCpu(mib),
                (_, Some(mib @ 1..)) => Memory::PerNode(mib),
                _ => Memory::WholeNode,
            };
        }
        let counts = hostlist::expand(&format!("[{}]", self.job_size_str.join(","))).unwrap_or_default();
        // A partition's `MinNodes` raises the job's own minimum.
        let counts = counts.iter().filter_map(|count| count.parse().ok());
        request.node_counts = counts.filter(|count| *count >= request.min_nodes).collect();
    }
}

fn is_in_doubt(request: &Request, rounds_cpus_up: bool) -> bool {
    let may_spread = request.tasks > request.min_nodes || request.max_nodes > Some(request.min_nodes);
    let gets_more_cpus = rounds_cpus_up || request.exclusive || request.min_cpus_per_node > request.cpus_per_task;
    let may_be_per_cpu = matches!(request.memory, Memory::PerNode(_)) && gets_more_cpus;
    may_spread || may_be_per_cpu || request.gpus.any() || request.partitions.len() > 1 || request.asks_for_switches
}

#[cfg(test)]
mod tests {
    use super::*;

    fn corrected(version: Version, flag: &str, max_nodes: u32, tasks: u32, mut request: Request) -> Request {
        let number = |number| serde_json::json!({ "set": true, "infinite": false, "number": number });
        let record = serde_json::json!({ "flags": [flag], "max_nodes": number(max_nodes), "tasks": number(tasks) });
        serde_json::from_value::<Record>(record).unwrap().correct(&mut request, version);
        request
    }

    #[test]
    fn switches_do_not_bind_a_spread_job_nor_in_later_releases_a_job_of_one_node() {
        let [old, new] = [Version::OLDEST, Version::WITH_ONE_NODE_SHORTCUT];
        for (version, flag, nodes, is_bound) in
            [(old, "", 1, true), (old, "SPREAD_JOB", 2, false), (new, "", 1, false), (new, "", 2, true)]
        {
            let request = Request { asks_for_switches: true, min_nodes: nodes, ..Request::default() };
            assert_eq!(corrected(version, flag, nodes, nodes, request).asks_for_switches, is_bound, "{version} {flag}");
        }
    }

    #[test]
    fn the_limit_on_nodes_that_later_releases_imply_is_none_for_an_overcommitted_job_too() {
        let request = corrected(Version::new(26, 5), "EXACT_TASK_COUNT_REQUESTED", 2, 2, Request::default());
        assert_eq!(request.max_nodes, None);
    }
}
