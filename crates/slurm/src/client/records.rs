//! Commands that read nodes, partitions, licences and reservations.

use serde::Deserialize;

use super::Slurm;
use crate::json::{Errors, from_json};
use crate::{Error, Licence, Node, NodeName, Partition, Reservation, Result, Scheduling, hostlist};

impl Slurm {
    /// Every node but those in the state FUTURE.
    pub async fn nodes(&self) -> Result<Vec<Node>> {
        Node::parse_all(&self.run_for_json("scontrol", &["--all", "show", "nodes"]).await?)
    }

    pub async fn node(&self, name: &NodeName) -> Result<Option<Node>> {
        let json = self.run_for_json("scontrol", &["--all", "--future", "show", "node", name.as_str()]).await?;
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

    pub async fn licences(&self) -> Result<Vec<Licence>> {
        #[derive(Deserialize)]
        struct Reply {
            licenses: Vec<Licence>,
            errors: Errors,
        }
        let json = self.run_for_json("scontrol", &["show", "licenses"]).await?;
        Ok(from_json("Slurm's list of licences", &json, |reply: &Reply| &reply.errors)?.licenses)
    }

    pub async fn reservations(&self) -> Result<Vec<Reservation>> {
        Reservation::parse_all(&self.run_for_json("scontrol", &["show", "reservations"]).await?)
    }

    /// Why a worker has failed the job before it began, if one has. Slurm forgets a job some minutes after its end.
    pub async fn cause_of_failure(&self, job: &str) -> Option<String> {
        let args = ["--all", "--noheader", "--states=FAILED", "--Format=admin_comment:", &format!("--jobs={job}")];
        let comments = self.run("squeue", args).await.ok()?;
        comments.lines().find_map(|comment| comment.strip_prefix("oneburst: ")).map(str::to_owned)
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

    pub async fn ping(&self) -> Result<()> {
        self.run("scontrol", ["ping"]).await.map(drop)
    }

    /// Has Slurm's own parser read a slurm.conf.
    pub async fn check_syntax(&self, file: &std::path::Path) -> Result<()> {
        let file = std::path::absolute(file).map_err(|error| Error::unreadable("the path of a slurm.conf", error))?;
        self.configured_by(file).run("scontrol", ["show", "hostnames", "a"]).await.map(drop)
    }
}
