//! What keeps jobs from starting however many nodes there are: partitions' limits, and licences.

use serde::Deserialize;

use crate::command::{Errors, JSON, Number, from_json};
use crate::{Result, Slurm};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Partition {
    pub name: String,
    /// Whether it starts jobs. One that is draining still starts those it has.
    pub up: bool,
    /// The node sets that make it up; `ALL` stands for every node.
    pub node_sets: Vec<String>,
    pub max_minutes: Option<u64>,
    pub min_nodes: u32,
    pub max_nodes: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Licence {
    #[serde(rename = "LicenseName")]
    pub name: String,
    #[serde(rename = "Free")]
    pub free: u32,
    /// How many of the free ones only jobs in a reservation may have.
    #[serde(rename = "Reserved")]
    pub reserved: u32,
}

impl Partition {
    /// Reads the output of `scontrol show partitions --json`.
    pub fn parse_all(json: &str) -> Result<Vec<Self>> {
        #[derive(Deserialize)]
        struct Reply {
            partitions: Vec<serde_json::Value>,
            errors: Errors,
        }
        let reply = from_json("Slurm's list of partitions", json, |reply: &Reply| &reply.errors)?;
        let limit = |json| Number::deserialize(json).ok().and_then(Number::finite);
        let partitions = reply.partitions.iter().map(|it| Self {
            name: it["name"].as_str().unwrap_or_default().to_owned(),
            up: matches!(it["partition"]["state"][0].as_str(), Some("UP" | "DRAIN")),
            node_sets: it["node_sets"].as_str().unwrap_or_default().split_terminator(',').map(Into::into).collect(),
            max_minutes: limit(&it["maximums"]["time"]),
            min_nodes: u32::deserialize(&it["minimums"]["nodes"]).unwrap_or(0),
            max_nodes: limit(&it["maximums"]["nodes"]).and_then(|nodes| nodes.try_into().ok()),
        });
        Ok(partitions.collect())
    }
}

impl Slurm {
    pub async fn partitions(&self) -> Result<Vec<Partition>> {
        Partition::parse_all(&self.run("scontrol", ["--all", JSON, "show", "partitions"]).await?)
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
}
