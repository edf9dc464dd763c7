//! What the agent tells `status` and `why`. The public files hold what any user may see, and what they leave out is in
//! [`private_reports`].

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use anyhow::Context;
use oneburst_appliance::RUN_DIR;
use oneburst_appliance::files::{self, PUBLIC};
use oneburst_appliance::private_reports::{self, ByUser, OWN_REASONS, STATUS, WHY};
use oneburst_appliance::software::without_output;
use oneburst_model::standby::Standby;
use oneburst_model::{Time, count};
use oneburst_planner::{Explanations, Summary};
use oneburst_slurm::{Job, JobId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::privacy::Privacy;

const ROOT: u32 = 0;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub cluster: String,
    pub written_at_ms: Time,
    /// What the provider reads, as messages name it.
    pub source: String,
    /// The reading of the `source`, whichever that is.
    pub onegate: Reading,
    pub slurm: Reading,
    #[serde(flatten)]
    pub summary: Summary,
    pub spending: Spending,
    /// Present where the controller's host has the only current copy of the data disks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_copy: Option<DataCopyAge>,
    /// Present where the controller is to have one, or still has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standby: Option<Standby>,
    pub problems: Vec<String>,
    /// What is worth knowing, and does not make the cluster degraded.
    pub warnings: Vec<String>,
    /// On a site's own Slurm: the partitions that VMs join.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partitions: Option<BTreeSet<String>>,
    /// What only root sees.
    pub private: Privacy,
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

impl Report {
    /// Whether the cluster is a OneFlow service.
    pub fn has_a_service(&self) -> bool {
        self.source == "OneGate"
    }

    /// What users other than root may see of it. The counts stay.
    pub fn for_every_user(&self) -> Self {
        let mut report = self.clone();
        if self.private.hides_reasons() {
            report.summary.waiting.clear();
        }
        for (_, reason) in &mut report.summary.waiting {
            *reason = without_output(reason).into_owned();
        }
        if self.private.reservations {
            report.summary.bookings.clear();
        }
        for (sentences, noun) in [(&mut report.problems, "problem"), (&mut report.warnings, "warning")] {
            let before = sentences.len();
            *sentences = sentences.iter().filter_map(|sentence| self.private.public_sentence(sentence)).collect();
            if sentences.len() < before {
                let hidden = count(before - sentences.len(), noun);
                sentences.push(format!("{hidden} that `oneburst status` names only to root, since PrivateData is set"));
            }
        }
        report
    }

    pub fn save(&self) -> anyhow::Result<()> {
        save(STATUS, serde_json::to_string(self)?, serde_json::to_string(&self.for_every_user())?)
    }

    /// As much as this user may see.
    pub fn load() -> anyhow::Result<Self> {
        load(STATUS)
    }
}

/// `jobs` tells whose each job is.
pub fn save_explanations(explanations: &Explanations, jobs: &[Job], private: Privacy) -> anyhow::Result<()> {
    let whole = serde_json::to_string(explanations)?;
    if !private.hides_reasons() && without_output(&whole) == whole {
        private_reports::write(OWN_REASONS, &ByUser::new())?;
        return save(WHY, whole.clone(), whole);
    }
    let owners: HashMap<_, _> = jobs.iter().map(|job| (job.id, job.request.owner.uid)).collect();
    let mut by_owner: BTreeMap<u32, BTreeMap<&str, Vec<JobId>>> = BTreeMap::new();
    for (job, reason) in explanations.iter() {
        if let Some(uid) = owners.get(&job).filter(|uid| **uid != ROOT) {
            by_owner.entry(*uid).or_default().entry(reason).or_default().push(job);
        }
    }
    let mut texts = ByUser::new();
    for (uid, reasons) in by_owner {
        let told: Vec<_> = reasons.into_iter().map(|(reason, jobs)| (private.reason_for_owner(reason), jobs)).collect();
        texts.insert(uid, serde_json::to_string(&told)?);
    }
    private_reports::write(OWN_REASONS, &texts)?;
    save(WHY, whole, serde_json::to_string(&Explanations::default())?)
}

/// All of them for root. For another user they are empty while any is private.
pub fn load_explanations() -> anyhow::Result<Explanations> {
    load(WHY)
}

/// Why a job waits, if the agent has said so and this user may know.
pub fn load_reason(job: JobId) -> anyhow::Result<Option<String>> {
    let own = std::fs::read(private_reports::path(OWN_REASONS, nix::unistd::geteuid().as_raw())).unwrap_or_default();
    let own: Vec<(String, Vec<JobId>)> = serde_json::from_slice(&own).unwrap_or_default();
    match own.into_iter().find(|(_, jobs)| jobs.contains(&job)) {
        Some((reason, _)) => Ok(Some(reason)),
        None => Ok(load_explanations()?.of(job).map(str::to_owned)),
    }
}

fn save(name: &str, whole: String, public: String) -> anyhow::Result<()> {
    private_reports::write(name, &ByUser::from_iter((whole != public).then_some((ROOT, whole))))?;
    Ok(files::write(Path::new(RUN_DIR).join(name), public, PUBLIC).map(drop)?)
}

fn load<T: DeserializeOwned>(name: &str) -> anyhow::Result<T> {
    let path = Path::new(RUN_DIR).join(name);
    let json =
        std::fs::read(private_reports::path(name, ROOT)).or_else(|_| std::fs::read(&path)).with_context(|| {
            format!("cannot read {}: this is not the controller VM, or its agent has not started", path.display())
        })?;
    serde_json::from_slice(&json)
        .with_context(|| format!("{} is from another release: restart the agent", path.display()))
}
