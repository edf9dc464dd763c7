//! Commands that change Slurm's state.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::time::Duration;

use super::Slurm;
use super::queue::column_end;
use crate::node::NOWHERE;
use crate::{Error, JobHandle, JobId, NamedNodes, NodeName, Result, hostlist};

/// The most nodes or jobs in one command, since Linux takes 128 KiB in one argument.
const BATCH: usize = 1000;
/// slurmctld answers a reconfigure only when its successor has read all state and met the database.
const RECONFIGURE_TIMEOUT: Duration = Duration::from_secs(90);
/// Slurm 24.11 without accounting keeps a node's reason until its next job, and a drain of its own would go under it.
const IN_SERVICE: &str = "reason=oneburst: in service";

/// The handle by which Slurm is changed. A plain [`Slurm`] can only read, and a test lists the places that make one of
/// these.
pub struct SlurmWriter(Slurm);

impl Deref for SlurmWriter {
    type Target = Slurm;

    fn deref(&self) -> &Slurm {
        &self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeChange<'a> {
    /// No new jobs; running ones go on.
    Drain {
        reason: &'a str,
    },
    /// Requeues its jobs at once.
    Down {
        reason: &'a str,
    },
    /// Like `Down`, for a node on which nothing of those jobs runs any more.
    ///
    /// Slurm goes on trying to kill them at the node's address for ten seconds. A slurmd that comes up there meanwhile
    /// would kill the job's next run, which then has FAILED. So the node loses its address, until it registers again.
    Abandon {
        reason: &'a str,
    },
    /// Ends a drain. The node counts as silent until it has registered again, a second or two later.
    Resume,
    /// Ends the drain of a node that cannot have a job, and unlike `Resume` makes it usable at once.
    Open {
        cpu_bind: Option<&'a str>,
    },
    Future,
    Delete,
}

impl SlurmWriter {
    pub fn new(slurm: Slurm) -> Self {
        Self(slurm)
    }

    /// Changes all of `nodes`. When Slurm refuses one, it may have changed the others.
    pub async fn change(&self, nodes: &[&NodeName], change: NodeChange<'_>) -> Result<()> {
        let state = |state: &str| format!("state={state}");
        let (verb, settings) = match change {
            NodeChange::Drain { reason } => ("update", vec![state("drain"), format!("reason={reason}")]),
            NodeChange::Down { reason } | NodeChange::Abandon { reason } => {
                ("update", vec![state("down"), format!("reason={reason}")])
            }
            NodeChange::Resume => ("update", vec![state("resume"), IN_SERVICE.into()]),
            NodeChange::Open { cpu_bind } => {
                let binding = cpu_bind.map(|bind| format!("cpubind={bind}"));
                ("update", binding.into_iter().chain([state("idle"), IN_SERVICE.into()]).collect())
            }
            NodeChange::Future => ("update", vec![state("future")]),
            NodeChange::Delete => ("delete", Vec::new()),
        };
        for batch in nodes.chunks(BATCH) {
            let names = batch.iter().map(|name| name.as_str()).collect::<Vec<_>>().join(",");
            let nowhere = || format!("nodeaddr={}", vec![NOWHERE; batch.len()].join(","));
            let addresses = matches!(change, NodeChange::Abandon { .. }).then(nowhere);
            let target = [verb.to_owned(), format!("nodename={names}")];
            self.run("scontrol", target.iter().chain(&addresses).chain(&settings)).await?;
        }
        Ok(())
    }

    /// Makes a node that has no machine and takes no job.
    pub async fn create_stand_in(&self, name: &NodeName) -> Result<()> {
        let (name, address) = (format!("nodename={name}"), format!("nodeaddr={NOWHERE}"));
        self.run("scontrol", ["create", &name, &address, "cpus=1", "state=future"]).await.map(drop)
    }

    /// Lets pending jobs start now, whatever their begin time.
    pub async fn hasten(&self, jobs: &[&JobHandle]) -> Result<()> {
        self.update_jobs(jobs, &["starttime=now".to_owned()]).await
    }

    /// Has slurmctld save all its jobs. No command does only that, so this updates a job that runs, in a field that counts
    /// only before a start.
    pub async fn prompt_a_save(&self, running: JobId) -> Result<()> {
        self.run("scontrol", ["update", &format!("jobid={running}"), "delayboot=0"]).await.map(drop)
    }

    /// This cannot keep a job's [number of tasks](JobHandle::tasks_to_keep).
    pub async fn release(&self, jobs: &[&JobHandle]) -> Result<()> {
        let names: Vec<_> = jobs.iter().map(|job| job.name.as_str()).collect();
        for batch in names.chunks(BATCH) {
            self.run("scontrol", ["release", &batch.join(",")]).await?;
        }
        Ok(())
    }

    /// Slurm refuses any change to a job that names a node which does not exist, this one included.
    pub async fn rename_nodes_of(&self, jobs: &[&JobHandle], nodes: &NamedNodes) -> Result<()> {
        let settings = [
            nodes.required.as_ref().map(|names| format!("reqnodelist={}", names.join(","))),
            nodes.excluded.as_ref().map(|names| format!("excnodelist={}", names.join(","))),
            nodes.feature.as_ref().map(|feature| format!("features={feature}")),
        ];
        self.update_jobs(jobs, &Vec::from_iter(settings.into_iter().flatten())).await
    }

    /// Changes these settings of waiting jobs, and nothing else about them.
    async fn update_jobs(&self, jobs: &[&JobHandle], settings: &[String]) -> Result<()> {
        let mut names_by_tasks: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for job in jobs {
            names_by_tasks.entry(job.tasks_to_keep).or_default().push(job.name.as_str());
        }
        for (tasks, names) in names_by_tasks {
            let tasks = tasks.map(|tasks| format!("numtasks={tasks}"));
            for batch in names.chunks(BATCH) {
                let target = ["update".to_owned(), format!("jobid={}", batch.join(","))];
                self.run("scontrol", target.iter().chain(settings).chain(&tasks)).await?;
            }
        }
        Ok(())
    }

    /// It lasts until the next reconfigure.
    pub async fn set_preempt_mode(&self, partition: &str, mode: &str) -> Result<()> {
        let args = ["update", &format!("partitionname={partition}"), &format!("preemptmode={mode}")];
        self.run("scontrol", args).await.map(drop)
    }

    /// Opens or closes a partition to new jobs, until the next reconfigure. The jobs that it has are not affected.
    pub async fn set_takes_jobs(&self, partition: &str, takes_jobs: bool) -> Result<()> {
        let state = if takes_jobs { "state=up" } else { "state=drain" };
        self.run("scontrol", ["update", &format!("partitionname={partition}"), state]).await.map(drop)
    }

    /// Makes slurmctld, and through it every slurmd, read the configuration again. Jobs go on.
    pub async fn reconfigure(&self) -> Result<()> {
        self.with_limit(self.limit.max(RECONFIGURE_TIMEOUT)).run("scontrol", ["reconfigure"]).await.map(drop)
    }

    /// Requeues a job that runs on the node. One that cannot be requeued is cancelled, and its srun shows the `notice`.
    pub async fn requeue_or_cancel(&self, job: JobId, node: &NodeName, notice: &str) -> Result<()> {
        // For the id of an array Slurm would act on every task, so a task is named as such.
        // squeue refuses to pick jobs by a node that has been deleted.
        let rows = self.run("squeue", ["--all", "--noheader", "--states=RUNNING", "--format=%A %i %N"]).await?;
        let row = rows.lines().find_map(|row| row.trim().strip_prefix(&format!("{job} "))?.split_once(' '));
        let Some((name, nodes)) = row else { return Ok(()) };
        if !hostlist::expand(nodes)?.iter().any(|name| name == node.as_str()) {
            return Ok(());
        }
        if self.run("scontrol", ["requeue", name]).await.is_ok() {
            return Ok(());
        }
        // It fails for a job that has no srun.
        self.run("scontrol", ["notify", &job.to_string(), notice]).await.ok();
        self.run("scancel", ["--state=RUNNING", name]).await.map(drop)
    }

    /// Cancels the jobs, running or waiting, that an `srun` or `salloc` on that host had asked for by that Unix time.
    pub async fn cancel_interactive_jobs(&self, host: &NodeName, submitted_by: u64) -> Result<()> {
        let end = column_end();
        let columns = INTERACTIVE_COLUMNS.map(|column| format!("{column}:{end}")).join(",");
        let rows = self.run("squeue", ["--all", "--noheader", &format!("--Format={columns}")]).await?;
        let jobs = interactive_jobs(&rows, &end, host.as_str(), submitted_by);
        for batch in jobs.chunks(BATCH) {
            self.run("scancel", ["--quiet"].iter().chain(batch)).await?;
        }
        Ok(())
    }

    /// Takes the settings of `scontrol create reservation`, and returns the reservation's name.
    pub async fn reserve(&self, settings: &[(&str, &str)]) -> Result<String> {
        let settings = settings.iter().map(|(key, value)| format!("{key}={value}"));
        let said = self.run("scontrol", ["create".into(), "reservation".into()].into_iter().chain(settings)).await?;
        let name = said.lines().find_map(|line| line.strip_prefix("Reservation created: "));
        name.map(str::to_owned).ok_or_else(|| Error::unreadable("scontrol's answer", said))
    }

    /// Fails if a job on one of the nodes would overlap it.
    pub async fn move_reservation(&self, name: &str, nodes: &[String]) -> Result<()> {
        let args = ["update", &format!("reservationname={name}"), &format!("nodes={}", nodes.join(","))];
        self.run("scontrol", args).await.map(drop)
    }

    pub async fn cancel_reservation(&self, name: &str) -> Result<()> {
        self.run("scontrol", ["delete", &format!("reservationname={name}")]).await.map(drop)
    }
}

const INTERACTIVE_COLUMNS: [&str; 5] = ["JobID", "BatchFlag", "AllocNodes", "SubmitTime", "Command"];

/// The ids in those `rows`. A job of `salloc --no-shell` has no command, and is meant to outlive its `salloc`.
fn interactive_jobs<'a>(rows: &'a str, end: &str, host: &str, submitted_by: u64) -> Vec<&'a str> {
    let columns: Vec<_> = rows.split(end).map(str::trim).collect();
    let id_if_meant = |row: &[&'a str]| {
        let &[id, is_batch, from, submitted, command] = row else { return None };
        let is_interactive = is_batch == "0" && !["", "(null)", "N/A"].contains(&command);
        let is_early_enough = submitted.parse().is_ok_and(|submitted: u64| submitted <= submitted_by);
        (is_interactive && is_early_enough && from.split('.').next() == Some(host)).then_some(id)
    };
    columns.chunks(INTERACTIVE_COLUMNS.len()).filter_map(id_if_meant).collect()
}

pub(crate) fn id_list(jobs: &[JobId]) -> String {
    jobs.iter().map(JobId::to_string).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_job_whose_command_ran_on_the_host_by_then_is_interactive() {
        let rows = "1|0|login-3|100|sleep|\n2|1|login-3|100|job.sh|\n3|0|login-30|100|bash|\n4|0|login-3|101|bash|\n\
                    5|0|login-3|100|(null)|\n6|0|login-3.example.org|99|two\nlines|\n";
        assert_eq!(interactive_jobs(rows, "|", "login-3", 100), ["1", "6"]);
    }
}
