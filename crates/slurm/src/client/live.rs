//! What slurmctld runs with, as it prints that. On a site's own Slurm it can differ from what the files say.

use std::collections::BTreeSet;

use super::Slurm;
use crate::{Node, NodeName, Result};

/// Linux takes 128 KiB in one argument.
const NAMES_IN_A_COMMAND: usize = 1500;

/// The keys and values of the whole configuration, or of one partition.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LiveConfig(Vec<(String, String)>);

impl LiveConfig {
    /// Reads the output of `scontrol show config`.
    pub fn of_config(text: &str) -> Self {
        Self::of(text.lines())
    }

    /// Reads a line of `scontrol --oneliner show partitions`.
    pub fn of_partition(line: &str) -> Self {
        Self::of(line.split(' '))
    }

    fn of<'a>(pairs: impl Iterator<Item = &'a str>) -> Self {
        let pairs = pairs.filter_map(|pair| pair.split_once('='));
        Self(pairs.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned())).collect())
    }

    /// `None` too for a key that is printed without a value. Keys match in any letter case.
    pub fn get(&self, key: &str) -> Option<&str> {
        let (_, value) = self.0.iter().find(|(known, _)| known.eq_ignore_ascii_case(key))?;
        Some(value.as_str()).filter(|value| !["", "(null)", "N/A"].contains(value))
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(key, _)| key.as_str())
    }

    /// Gives a key another value, or takes it away.
    pub fn set(&mut self, key: &str, value: Option<&str>) {
        self.0.retain(|(known, _)| !known.eq_ignore_ascii_case(key));
        self.0.extend(value.map(|value| (key.to_owned(), value.to_owned())));
    }

    /// The number that a value such as `6817-6820` or `10 sec` begins with.
    pub fn number<T: std::str::FromStr>(&self, key: &str) -> Option<T> {
        self.get(key)?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    }

    /// The two parts of a value such as `slurm(64030)`.
    pub fn user(&self, key: &str) -> Option<(String, u32)> {
        let (name, uid) = self.get(key)?.strip_suffix(')')?.split_once('(')?;
        Some((name.to_owned(), uid.parse().ok()?))
    }
}

impl Slurm {
    pub async fn settings(&self) -> Result<LiveConfig> {
        Ok(LiveConfig::of_config(&self.run("scontrol", ["show", "config"]).await?))
    }

    pub async fn partition_settings(&self) -> Result<Vec<LiveConfig>> {
        let text = self.run("scontrol", ["--all", "--oneliner", "show", "partitions"]).await?;
        Ok(text.lines().filter(|line| line.starts_with("PartitionName=")).map(LiveConfig::of_partition).collect())
    }

    /// The PMIx plugins that srun has, such as `pmix_v5`, in order. The last is the one that `pmix` stands for.
    pub async fn pmix_plugins(&self) -> Result<BTreeSet<String>> {
        let text = self.run("srun", ["--mpi=list"]).await?;
        let words = text.split(|c: char| c.is_whitespace() || c == ',');
        Ok(words.filter(|word| word.starts_with("pmix_v")).map(str::to_owned).collect())
    }

    /// The names of the users who have a job in the queue.
    pub async fn job_owners(&self) -> Result<BTreeSet<String>> {
        let rows = self.run("squeue", ["--all", "--noheader", "--format=%u"]).await?;
        Ok(rows.lines().map(|row| row.trim().to_owned()).collect())
    }

    /// The names of the users in Slurm's accounting.
    pub async fn accounting_users(&self) -> Result<BTreeSet<String>> {
        let text = self.run("scontrol", ["show", "assoc_mgr", "flags=users"]).await?;
        let name = |line: &str| Some(line.strip_prefix("UserName=")?.split_once('(')?.0.to_owned());
        Ok(text.lines().filter_map(name).collect())
    }

    /// The names of the QOS that slurmctld knows, in lower case.
    pub async fn qos_names(&self) -> Result<BTreeSet<String>> {
        let text = self.run("scontrol", ["show", "assoc_mgr", "flags=qos"]).await?;
        let name = |line: &str| Some(line.strip_prefix("QOS=")?.split_once('(')?.0.to_lowercase());
        Ok(text.lines().filter_map(name).collect())
    }

    /// The nodes that have a tag of oneburst's, or a name that `is_ours` picks. The JSON of thousands of other nodes
    /// would take ten times as long as their text.
    pub async fn own_nodes(&self, is_ours: impl Fn(&str) -> bool) -> Result<Vec<Node>> {
        let text = self.run("scontrol", ["--all", "--oneliner", "show", "nodes"]).await?;
        let name = |line: &str| {
            let name = line.strip_prefix("NodeName=")?.split(' ').next()?;
            (is_ours(name) || line.contains(" Extra=oneburst/")).then(|| name.parse::<NodeName>().ok())?
        };
        let names: Vec<_> = text.lines().filter_map(name).collect();
        let mut nodes = match names.len() {
            0 => return Ok(Vec::new()),
            1..NAMES_IN_A_COMMAND => {
                let list = names.iter().map(NodeName::as_str).collect::<Vec<_>>().join(",");
                Node::parse_all(&self.run_for_json("scontrol", &["--all", "show", "nodes", &list]).await?)?
            }
            _ => self.nodes().await?,
        };
        nodes.retain(|node| is_ours(node.name.as_str()) || node.tag().is_some());
        Ok(nodes)
    }

    /// Whether there is any reservation, at a tenth of the cost of reading them.
    pub async fn has_reservations(&self) -> Result<bool> {
        Ok(self.run("scontrol", ["show", "reservations"]).await?.contains("ReservationName="))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_slurmctld_prints_them() {
        let config = "Configuration data as of 1\nSlurmUser               = slurm(990)\nProlog = (null)\n\
                      SlurmctldPort           = 6817-6820\nSchedulerParameters     = a=1,b\n";
        let settings = LiveConfig::of_config(config);
        assert_eq!((settings.user("slurmuser"), settings.get("Prolog")), (Some(("slurm".to_owned(), 990)), None));
        assert_eq!(
            (settings.number("SlurmctldPort"), settings.get("SchedulerParameters")),
            (Some(6817), Some("a=1,b"))
        );
    }
}
