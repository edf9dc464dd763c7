//! Has the installed Slurm read a configuration, and start with it where it can do no harm.

use std::collections::BTreeSet;
use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::Context;
use oneburst_appliance::RUN_DIR;
use oneburst_appliance::files::{self, PRIVATE_DIR, PUBLIC, PUBLIC_DIR};
use oneburst_model::CONTROLLER_HOST;
use oneburst_slurm::validate::{Trial, try_controller};
use oneburst_slurm::{ConfLine, Slurm};
use tempfile::TempDir;

use super::installed;
use super::slurm_conf::Sources;
use super::slurm_files::{MAIN_FILE, SLURM_DIR, SlurmFiles};
use super::{conf_file, is_one_of};

/// Settings with which a trial would act on the world, or not say that it runs.
const LEFT_OUT: [&str; 8] = [
    "JobCompLoc",
    "JobCompType",
    "SlurmctldDebug",
    "SlurmctldLogFile",
    "SlurmctldPidFile",
    "SlurmctldPrimaryOffProg",
    "SlurmctldPrimaryOnProg",
    "StateSaveLocation",
];
/// Settings that need slurmdbd, which a trial cannot reach. So do the keys that begin with `AccountingStor`.
const OF_ACCOUNTING: [&str; 5] = ["AllowQos", "DenyQos", "PriorityWeightTRES", "QOS", "TRESBillingWeights"];

/// A slurmctld with no state logs errors whatever its configuration. These words mark the others.
const OF_SETTINGS: [&str; 8] =
    ["invalid", "ignor", "defunct", "unrecognized", "parse", "bad ", "cannot find", "unable to process"];
/// Debian's defaults draw complaints about these.
const OF_PACKAGES: [&str; 2] = ["mailprog", "glob parsing"];
/// What oneburst's own `PrologFlags` draws where VMs have no cgroups.
const OF_ADOPTION: &str = "for pam_slurm_adopt";

/// What Slurm makes of a configuration.
pub enum Finding {
    /// Slurm will not run with it. This is only its first objection.
    Objection(String),
    Remarks {
        errors: Vec<String>,
        warnings: Vec<String>,
    },
}

impl Finding {
    pub fn is_clean(&self) -> bool {
        matches!(self, Self::Remarks { errors, warnings } if errors.is_empty() && warnings.is_empty())
    }

    fn untried(why: &str) -> Self {
        Self::Remarks { errors: Vec::new(), warnings: vec![format!("slurmctld was not tried with it: {why}")] }
    }
}

pub struct Trier<'a> {
    pub slurm: &'a Slurm,
    pub accounting: bool,
}

impl Trier<'_> {
    pub async fn try_out(&self, sources: &Sources<'_>) -> anyhow::Result<Finding> {
        let candidate = sources.files()?;
        let scratch = lay_out(&candidate).context("cannot lay out its files")?;
        let (dir, conf) = (scratch.path(), scratch.path().join(MAIN_FILE));
        let tidy = |said: &str| {
            said.split("; scontrol: fatal").next().unwrap_or(said).replace(&format!("{}/", dir.display()), "")
        };
        match self.slurm.check_syntax(&conf).await {
            Err(oneburst_slurm::Error::Failed { said, .. }) => return Ok(Finding::Objection(tidy(&said))),
            checked => checked?,
        }
        let has_database = self.accounting || has_slurmdbd(&candidate);
        // The trial runs without the database, and slurmctld says so of each setting that needs one.
        let is_of_settings = |said: &&String| is_of_settings(said) && !(has_database && said.contains("SlurmDBD"));
        Ok(match start(&candidate, has_database, dir).await? {
            Trial::Ran(said) => {
                let remarks: BTreeSet<_> = said.iter().filter(is_of_settings).collect();
                let remarks = remarks.into_iter().map(|said| format!("slurmctld says: {}", tidy(said)));
                // With an invalid value, Slurm would go on without it.
                let (errors, warnings) = remarks.partition(|said| said.to_lowercase().contains("invalid"));
                Finding::Remarks { errors, warnings }
            }
            Trial::Failed(said) if !can_start_at_all().await? => match said.is_empty() {
                true => Finding::untried("it ends at once, and gives no reason"),
                false => Finding::untried(&said.join("; ")),
            },
            Trial::Failed(mut said) => {
                let last = said.pop().unwrap_or_else(|| "it gives no reason".to_owned());
                let causes: Vec<_> = said.iter().filter(is_of_settings).chain([&last]).map(String::as_str).collect();
                Finding::Objection(tidy(&causes.join("; ")))
            }
            Trial::Impossible(why) => Finding::untried(&why),
        })
    }
}

fn has_slurmdbd(candidate: &SlurmFiles) -> bool {
    candidate.values_of("AccountingStorageType").iter().any(|kind| kind.ends_with("slurmdbd"))
}

async fn start(candidate: &SlurmFiles, has_database: bool, dir: &Path) -> anyhow::Result<Trial> {
    let conf = dir.join(MAIN_FILE);
    files::write(&conf, confined(candidate, has_database, dir).map_err(anyhow::Error::msg)?, PUBLIC)?;
    files::make_dir(dir.join("state"), PRIVATE_DIR.owned_by("slurm"))?;
    // Under its own name, the agent could take it for the real one.
    let slurmctld = dir.join("slurmctld-trial");
    symlink(installed::program("slurmctld").context("slurmctld is not installed")?, &slurmctld)?;
    Ok(try_controller(&slurmctld, &conf).await?)
}

/// If the barest configuration fails too, the fault lies with the trial and must not keep a cluster from starting.
async fn can_start_at_all() -> anyhow::Result<bool> {
    let conf = format!("ClusterName=trial\nSlurmctldHost={CONTROLLER_HOST}\nSlurmUser=slurm\nMaxNodeCount=1\n");
    let bare = SlurmFiles([(MAIN_FILE.to_owned(), conf), ("cgroup.conf".to_owned(), String::new())].into());
    Ok(matches!(start(&bare, false, lay_out(&bare)?.path()).await?, Trial::Ran(_)))
}

fn is_of_settings(said: &str) -> bool {
    let said = said.to_lowercase();
    let is_expected = OF_PACKAGES.iter().chain([&OF_ADOPTION]).any(|word| said.contains(word));
    OF_SETTINGS.iter().any(|word| said.contains(word)) && !is_expected
}

/// The candidate, beside whatever else Slurm's folder holds.
fn lay_out(candidate: &SlurmFiles) -> anyhow::Result<TempDir> {
    files::make_dir(RUN_DIR, PUBLIC_DIR)?;
    let scratch = tempfile::Builder::new().prefix("trial-").tempdir_in(RUN_DIR)?;
    let dir = scratch.path();
    std::fs::set_permissions(dir, Permissions::from_mode(PUBLIC_DIR.mode))?;
    for (name, text) in &candidate.0 {
        // The file that gres.conf includes is missing until the first start.
        files::write(dir.join(name), if name == "gres.conf" { "" } else { text }, PUBLIC)?;
    }
    for entry in std::fs::read_dir(SLURM_DIR).into_iter().flatten().flatten() {
        let name = entry.file_name();
        if !dir.join(&name).exists() && name != "state" {
            symlink(entry.path(), dir.join(name))?;
        }
    }
    Ok(scratch)
}

/// The candidate's slurm.conf, for a slurmctld that keeps to `dir`.
fn confined(candidate: &SlurmFiles, has_database: bool, dir: &Path) -> Result<String, String> {
    let needs_database = |key: &str| is_one_of(key, &OF_ACCOUNTING) || key.to_lowercase().starts_with("accountingstor");
    let is_left_out = |key: &str| {
        is_one_of(key, &LEFT_OUT) || key.to_lowercase().starts_with("slurmsched") || has_database && needs_database(key)
    };
    let own = [("StateSaveLocation", "state"), ("SlurmctldPidFile", "state/pid"), ("SlurmctldLogFile", "state/log")];
    let mut lines = Vec::from(own.map(|(key, path)| ConfLine::new(key, dir.join(path).display())));
    for pairs in conf_file::parse(candidate.text(MAIN_FILE))? {
        let kept = pairs.iter().filter(|(key, _)| !is_left_out(key));
        lines.push(kept.fold(ConfLine::default(), |line, (key, value)| line.with(key, value)));
    }
    Ok(lines.iter().map(|line| format!("{line}\n")).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trial_keeps_off_the_real_state_and_the_database() {
        let text = "statesavelocation=/real\nSlurmctldPrimaryOnProg=/real\nAccountingStorageType=accounting_storage/slurmdbd\n\
                    PartitionName=p QOS=real MaxTime=5\n";
        let candidate = SlurmFiles([(MAIN_FILE.to_owned(), text.to_owned())].into());
        let confined = confined(&candidate, has_slurmdbd(&candidate), Path::new("/trial")).unwrap();
        assert!(!confined.contains("real") && !confined.contains("slurmdbd"), "{confined}");
        assert!(
            confined.contains("StateSaveLocation=/trial/state\n") && confined.contains("PartitionName=p MaxTime=5\n")
        );
    }
}
