//! What the installed Slurm makes of a configuration for a managed slurmctld.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Context;
use oneburst_appliance::RUN_DIR;
use oneburst_appliance::files::{self, PUBLIC_DIR};
use oneburst_appliance::process::find_program;
use oneburst_model::CONTROLLER_HOST;
use oneburst_slurm::Slurm;

use super::is_one_of;
use super::slurm_conf::Sources;
use super::slurm_files::{MAIN_FILE, SlurmFiles};
use crate::slurmctld::trial::{Network, Outcome, START_TIMEOUT, Trial, without_keys};

/// Settings that need slurmdbd, which a trial cannot reach. So do the keys that begin with `AccountingStor`.
const DATABASE_KEYS: [&str; 5] = ["AllowQos", "DenyQos", "PriorityWeightTRES", "QOS", "TRESBillingWeights"];

/// A slurmctld with no state logs errors whatever its configuration. These words mark the errors that are
/// about a setting.
const SETTING_ERROR_WORDS: [&str; 8] =
    ["invalid", "ignor", "defunct", "unrecognized", "parse", "bad ", "cannot find", "unable to process"];
/// Debian's defaults draw complaints about these.
const PACKAGE_NOISE: [&str; 2] = ["mailprog", "glob parsing"];
/// What oneburst's own `PrologFlags` draws where VMs have no cgroups.
const ADOPTION_NOISE: &str = "for pam_slurm_adopt";

pub enum SlurmVerdict {
    /// Slurm will not run with the configuration. This is only its first objection.
    Objection(String),
    /// Slurm runs with it, and has logged these complaints.
    Remarks { errors: Vec<String>, warnings: Vec<String> },
}

impl SlurmVerdict {
    pub fn is_clean(&self) -> bool {
        matches!(self, Self::Remarks { errors, warnings } if errors.is_empty() && warnings.is_empty())
    }

    fn untried(why: &str) -> Self {
        Self::Remarks { errors: Vec::new(), warnings: vec![format!("slurmctld was not tried with it: {why}")] }
    }
}

pub struct SlurmJudge<'a> {
    pub slurm: &'a Slurm,
    /// Whether the cluster has the controller's own slurmdbd.
    pub accounting: bool,
}

impl SlurmJudge<'_> {
    /// Has Slurm parse the configuration, and then start a trial slurmctld with it.
    pub async fn verdict_on(&self, sources: &Sources<'_>) -> anyhow::Result<SlurmVerdict> {
        let candidate = sources.files()?;
        let trial = lay_out(&candidate).context("cannot lay out its files")?;
        let mut conf = candidate.text(MAIN_FILE).to_owned();
        if let Some(objection) = trial.syntax_error(self.slurm, &conf).await? {
            return Ok(SlurmVerdict::Objection(objection));
        }
        let has_database = self.accounting || has_slurmdbd(&candidate);
        if has_database {
            conf = without_keys(&conf, needs_database)?;
        }
        // The trial runs without the database, and slurmctld says so of each setting that needs one.
        let is_relevant = |error: &&String| is_about_a_setting(error) && !(has_database && error.contains("SlurmDBD"));
        Ok(match start(&trial, &conf).await? {
            Outcome::Running { errors, .. } => {
                let remarks: BTreeSet<_> = errors.iter().filter(is_relevant).collect();
                let remarks = remarks.into_iter().map(|error| format!("slurmctld says: {error}"));
                // With an invalid value, Slurm would go on without it.
                let (errors, warnings) = remarks.partition(|remark| remark.to_lowercase().contains("invalid"));
                SlurmVerdict::Remarks { errors, warnings }
            }
            Outcome::Failed(errors) if !can_start_at_all().await? => {
                let why = if errors.is_empty() { "it ends at once, and gives no reason" } else { &errors.join("; ") };
                SlurmVerdict::untried(why)
            }
            Outcome::Failed(mut errors) => {
                let last = errors.pop().unwrap_or_else(|| "it gives no reason".to_owned());
                let causes: Vec<_> = errors.iter().filter(is_relevant).chain([&last]).map(String::as_str).collect();
                SlurmVerdict::Objection(causes.join("; "))
            }
            Outcome::Impossible(why) => SlurmVerdict::untried(&why),
        })
    }
}

fn has_slurmdbd(candidate: &SlurmFiles) -> bool {
    candidate.values_of("AccountingStorageType").iter().any(|kind| kind.ends_with("slurmdbd"))
}

fn needs_database(key: &str) -> bool {
    is_one_of(key, &DATABASE_KEYS) || key.to_lowercase().starts_with("accountingstor")
}

fn is_about_a_setting(error: &str) -> bool {
    let error = error.to_lowercase();
    let is_expected = PACKAGE_NOISE.iter().chain([&ADOPTION_NOISE]).any(|words| error.contains(words));
    SETTING_ERROR_WORDS.iter().any(|word| error.contains(word)) && !is_expected
}

/// A trial with the candidate's files, beside whatever else Slurm's folder holds.
fn lay_out(candidate: &SlurmFiles) -> anyhow::Result<Trial> {
    files::make_dir(RUN_DIR, PUBLIC_DIR)?;
    let trial = Trial::new(Path::new(RUN_DIR), "slurm")?;
    for (name, text) in &candidate.0 {
        // The file that gres.conf includes is missing until the first start.
        trial.write(name, if name == "gres.conf" { "" } else { text })?;
    }
    trial.link_other_slurm_files()?;
    Ok(trial)
}

async fn start(trial: &Trial, conf: &str) -> anyhow::Result<Outcome> {
    let slurmctld = find_program("slurmctld", None).context("slurmctld is not installed")?;
    trial.start(&slurmctld, conf, Network::Isolated, START_TIMEOUT).await
}

/// If the barest configuration fails too, the fault lies with the trial and must not keep a cluster from starting.
async fn can_start_at_all() -> anyhow::Result<bool> {
    let trial = lay_out(&SlurmFiles([("cgroup.conf".to_owned(), String::new())].into()))?;
    let conf = format!("ClusterName=trial\nSlurmctldHost={CONTROLLER_HOST}\nSlurmUser=slurm\nMaxNodeCount=1\n");
    Ok(matches!(start(&trial, &conf).await?, Outcome::Running { .. }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trial_keeps_off_the_database() {
        let conf = "AccountingStorageType=accounting_storage/slurmdbd\nPartitionName=p QOS=real MaxTime=5\n";
        assert_eq!(without_keys(conf, needs_database).unwrap().trim(), "PartitionName=p MaxTime=5");
    }
}
