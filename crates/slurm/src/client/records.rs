//! Commands that read nodes, partitions, licences and reservations, and those that change reservations.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::{JSON, Slurm};
use crate::json::{Errors, from_json};
use crate::{
    AccountingLimit, Error, JobId, Licence, Node, NodeName, Partition, Reservation, Result, Scheduling, hostlist,
};

impl Slurm {
    /// Every node but those in the state FUTURE.
    pub async fn nodes(&self) -> Result<Vec<Node>> {
        Node::parse_all(&self.run("scontrol", ["--all", JSON, "show", "nodes"]).await?)
    }

    /// Like `node`, at half the cost when there is none: scontrol's JSON is slow to load.
    pub async fn unexpected_node(&self, name: &NodeName) -> Result<Option<Node>> {
        match self.run("scontrol", ["--all", "--future", "show", "node", name.as_str()]).await {
            Err(error) if error.says(&format!("Node {name} not found")) => Ok(None),
            Err(error) => Err(error),
            Ok(text) if text.starts_with("No nodes in the system") => Ok(None),
            Ok(_) => self.node(name).await,
        }
    }

    pub async fn node(&self, name: &NodeName) -> Result<Option<Node>> {
        let json = self.run("scontrol", ["--all", "--future", JSON, "show", "node", name.as_str()]).await?;
        Ok(Node::parse_all(&json)?.into_iter().find(|node| node.name == *name))
    }

    /// The nodes that are drained with just this reason. It costs far less than [`Self::nodes`].
    pub async fn nodes_drained_for(&self, reason: &str) -> Result<Vec<NodeName>> {
        let rows = self.run("sinfo", ["--all", "--noheader", "--states=drain", "--format=%N %E"]).await?;
        let lists = rows.lines().filter_map(|row| row.split_once(' ')).filter(|(_, given)| *given == reason);
        let names = lists.map(|(list, _)| hostlist::expand(list)).collect::<Result<Vec<_>>>()?;
        Ok(names.iter().flatten().filter_map(|name| name.parse().ok()).collect())
    }

    /// Reads the partitions as text. For JSON scontrol asks slurmdbd too, and gives nothing while the database is down.
    pub async fn partitions(&self) -> Result<Vec<Partition>> {
        Partition::parse_all(&self.run("scontrol", ["--all", "--oneliner", "show", "partitions"]).await?)
    }

    pub async fn scheduling(&self) -> Result<Scheduling> {
        Ok(Scheduling::parse(&self.run("scontrol", ["show", "config"]).await?))
    }

    pub async fn accounting_limits(&self) -> Result<Vec<AccountingLimit>> {
        Ok(AccountingLimit::parse_all(&self.run("scontrol", ["show", "assoc_mgr", "flags=assoc,qos"]).await?))
    }

    pub async fn licences(&self) -> Result<Vec<Licence>> {
        #[derive(Deserialize)]
        struct Reply {
            licenses: Vec<Licence>,
            errors: Errors,
        }
        let json = self.run("scontrol", [JSON, "show", "licenses"]).await?;
        Ok(from_json("Slurm's list of licences", &json, |reply: &Reply| &reply.errors)?.licenses)
    }

    pub async fn reservations(&self) -> Result<Vec<Reservation>> {
        Reservation::parse_all(&self.run("scontrol", [JSON, "show", "reservations"]).await?)
    }

    /// Whether a reservation that can be moved names a node that begins so. It costs little when there is none.
    pub async fn has_booking_on(&self, prefix: &str) -> Result<bool> {
        let names_one = |it: &Reservation| it.is_movable() && it.nodes.iter().any(|node| node.starts_with(prefix));
        Ok(self.run("scontrol", ["show", "reservations"]).await?.contains(prefix)
            && self.reservations().await?.iter().any(names_one))
    }

    /// Why a worker has failed the job before it began, if one has. Slurm forgets a job some minutes after its end.
    pub async fn cause_of_failure(&self, job: &str) -> Option<String> {
        let args = ["--all", "--noheader", "--states=FAILED", "--Format=admin_comment:", &format!("--jobs={job}")];
        let comments = self.run("squeue", args).await.ok()?;
        comments.lines().find_map(|comment| comment.strip_prefix("oneburst: ")).map(str::to_owned)
    }

    /// The jobs on the node that have started, and whose prolog has not ended on all of their nodes.
    pub async fn jobs_awaiting_prolog(&self, node: &NodeName) -> Result<BTreeSet<JobId>> {
        let args = ["--all", "--noheader", "--states=RUNNING", "--format=%A %r", &format!("--nodelist={node}")];
        let rows = self.run("squeue", args).await?;
        Ok(rows.lines().filter_map(|row| row.trim().strip_suffix(" Prolog")?.parse().ok()).map(JobId).collect())
    }

    /// Requeues a job that runs on the node. One that cannot be requeued is cancelled, and its srun shows the `notice`.
    pub async fn requeue_or_cancel(&self, job: JobId, node: &NodeName, notice: &str) -> Result<()> {
        // For the id of an array Slurm would act on every task, so a task is named as such.
        let args = ["--all", "--noheader", "--format=%A %i", &format!("--nodelist={node}")];
        let rows = self.run("squeue", args).await?;
        let Some(name) = rows.lines().find_map(|row| row.trim().strip_prefix(&format!("{job} "))) else {
            return Ok(());
        };
        if self.run("scontrol", ["requeue", name]).await.is_ok() {
            return Ok(());
        }
        // It fails for a job that has no srun.
        self.run("scontrol", ["notify", &job.to_string(), notice]).await.ok();
        self.run("scancel", ["--state=RUNNING", &format!("--nodelist={node}"), name]).await.map(drop)
    }

    /// Whether any job is on a node.
    pub async fn has_started_jobs(&self) -> Result<bool> {
        let states = "--states=CONFIGURING,RUNNING,SUSPENDED,STOPPED,COMPLETING";
        Ok(!self.run("squeue", ["--all", "--noheader", states, "--format=%A"]).await?.trim().is_empty())
    }

    /// Whether the user has a job on the node that is past its prolog.
    pub async fn has_running_job(&self, uid: u32, node: &NodeName) -> Result<bool> {
        let (user, nodes) = (format!("--user={uid}"), format!("--nodelist={node}"));
        let args = ["--all", "--noheader", "--states=RUNNING", "--format=%r", &user, &nodes];
        Ok(self.run("squeue", args).await?.lines().any(|reason| reason.trim() != "Prolog"))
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
