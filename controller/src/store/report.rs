//! What the agent tells `status` and `why`. Any user can read it, so it holds no secret and no job's name.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Context;
use oneburst_appliance::RUN_DIR;
use oneburst_appliance::files::{self, PUBLIC};
use oneburst_model::Time;
use oneburst_planner::{Explanations, Summary};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub cluster: String,
    pub written_at_ms: Time,
    /// What the provider reads, as messages name it.
    #[serde(default = "onegate")]
    pub source: String,
    /// The reading of the `source`, whichever that is.
    pub onegate: Reading,
    pub slurm: Reading,
    #[serde(flatten)]
    pub summary: Summary,
    #[serde(default)]
    pub spending: Spending,
    /// Present where the controller's host has the only current copy of the data disks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data_copy: Option<DataCopyAge>,
    pub problems: Vec<String>,
    /// What is worth knowing, and does not make the cluster degraded.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// On a site's own Slurm: the partitions that VMs join.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partitions: Option<BTreeSet<String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reading {
    /// When the last reading that succeeded was taken.
    pub read_at_ms: Option<Time>,
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DataCopyAge {
    /// When the newest copy off that host was made.
    pub made_at_ms: Option<Time>,
}

/// What the workers have cost in this calendar month.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spending {
    pub month_cost: f64,
    pub monthly_budget: Option<f64>,
    pub over_budget: bool,
}

impl Spending {
    const WARNING_SHARE: f64 = 0.8;

    pub fn warning(&self) -> Option<String> {
        let limit = self.monthly_budget.filter(|limit| self.month_cost >= limit * Self::WARNING_SHARE)?;
        let text =
            format!("four fifths of the month's budget of {limit} are spent; at its end every worker is drained");
        (!self.over_budget).then_some(text)
    }

    pub fn problem(&self) -> Option<String> {
        let limit = self.monthly_budget.filter(|_| self.over_budget)?;
        Some(format!(
            "the month's budget of {limit} is spent, so workers go when their jobs end, and none is booted before next \
             month. See `oneburst usage`, and raise `monthly` under [budget] to go on"
        ))
    }
}

fn onegate() -> String {
    "OneGate".to_owned()
}

impl Report {
    /// Whether the cluster is a OneFlow service.
    pub fn has_a_service(&self) -> bool {
        self.source == onegate()
    }

    pub fn save(&self) -> anyhow::Result<()> {
        save("status.json", self)
    }

    pub fn load() -> anyhow::Result<Self> {
        load("status.json")
    }
}

pub fn save_explanations(explanations: &Explanations) -> anyhow::Result<()> {
    save("why.json", explanations)
}

pub fn load_explanations() -> anyhow::Result<Explanations> {
    load("why.json")
}

fn save(name: &str, content: &impl Serialize) -> anyhow::Result<()> {
    Ok(files::write(Path::new(RUN_DIR).join(name), serde_json::to_vec(content)?, PUBLIC).map(drop)?)
}

fn load<T: DeserializeOwned>(name: &str) -> anyhow::Result<T> {
    let path = Path::new(RUN_DIR).join(name);
    let json = std::fs::read(&path).with_context(|| {
        format!("cannot read {}: this is not the controller VM, or its agent has not started", path.display())
    })?;
    serde_json::from_slice(&json)
        .with_context(|| format!("{} is from another release: restart the agent", path.display()))
}
