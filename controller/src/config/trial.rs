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

use super::installed::{self, Installation};
use super::slurm_files::{MAIN_FILE, SLURM_DIR, SlurmFiles};
use super::{Review, conf_file, is_one_of};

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

pub async fn judge(
    slurm: &Slurm,
    candidate: &SlurmFiles,
    accounting: bool,
    installation: Option<&Installation>,
    review: &mut Review,
) -> anyhow::Result<()> {
    let scratch = lay_out(candidate).context("cannot lay out its files")?;
    let (dir, conf) = (scratch.path(), scratch.path().join(MAIN_FILE));
    let tidy = |said: &str| said.replace(&format!("{}/", dir.display()), "");
    match slurm.check_syntax(&conf).await {
        Err(oneburst_slurm::Error::Failed { said, .. }) => {
            review.errors.push(explain(&tidy(&said), installation));
            return Ok(());
        }
        checked => checked?,
    }

    match start(candidate, accounting, dir).await? {
        Trial::Ran(errors) => {
            for said in errors.iter().filter(|said| is_of_settings(said)).collect::<BTreeSet<_>>() {
                // Slurm would go on without the value.
                let is_lost = said.to_lowercase().contains("invalid");
                let findings = if is_lost { &mut review.errors } else { &mut review.warnings };
                findings.push(format!("slurmctld says: {}", tidy(said)));
            }
        }
        Trial::Failed(said) if !can_start_at_all().await? => {
            let why = if said.is_empty() { "it ends at once, and gives no reason".to_owned() } else { said.join("; ") };
            review.warnings.push(format!("slurmctld was not tried with it: {why}"));
        }
        Trial::Failed(said) => {
            let (last, earlier) = said.split_last().map_or(("it gives no reason", &[][..]), |(it, rest)| (it, rest));
            let causes = earlier.iter().map(String::as_str).filter(|said| is_of_settings(said)).chain([last]);
            review.errors.push(explain(&tidy(&causes.collect::<Vec<_>>().join("; ")), installation));
        }
        Trial::Impossible(why) => review.warnings.push(format!("slurmctld was not tried with it: {why}")),
    }
    Ok(())
}

async fn start(candidate: &SlurmFiles, accounting: bool, dir: &Path) -> anyhow::Result<Trial> {
    let conf = dir.join(MAIN_FILE);
    files::write(&conf, confined(candidate, accounting, dir).map_err(anyhow::Error::msg)?, PUBLIC)?;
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
    OF_SETTINGS.iter().any(|word| said.contains(word)) && !OF_PACKAGES.iter().any(|word| said.contains(word))
}

fn explain(said: &str, installation: Option<&Installation>) -> String {
    let unknown = said.split_once("unrecognized key: ").and_then(|(_, rest)| rest.split([';', ' ']).next());
    match unknown {
        Some(key) => {
            let nearest = installation.and_then(|it| it.nearest_keyword(key));
            let hint = nearest.map(|nearest| format!("; the nearest is {nearest}")).unwrap_or_default();
            format!("Slurm has no keyword {key} in that place{hint}")
        }
        None => format!("Slurm rejects it: {}", said.split("; scontrol: fatal").next().unwrap_or(said)),
    }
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
fn confined(candidate: &SlurmFiles, accounting: bool, dir: &Path) -> Result<String, String> {
    let has_database =
        accounting || candidate.values_of("AccountingStorageType").iter().any(|it| it.ends_with("slurmdbd"));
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
        let confined = confined(&candidate, false, Path::new("/trial")).unwrap();
        assert!(!confined.contains("real") && !confined.contains("slurmdbd"), "{confined}");
        assert!(
            confined.contains("StateSaveLocation=/trial/state\n") && confined.contains("PartitionName=p MaxTime=5\n")
        );
    }
}
