//! Fits a site's settings to this VM's Slurm, which may be older or built otherwise. That Slurm is asked what it takes.

use std::collections::BTreeSet;
use std::path::Path;

use oneburst_appliance::Error;
use oneburst_appliance::files::{self, PRIVATE_DIR, PUBLIC};
use oneburst_appliance::guest::system;
use oneburst_appliance::process::find_program;
use oneburst_model::printable;
use oneburst_model::program::{self, USUAL_LIMIT};
use oneburst_model::site_slurm::{CONF_DIR, value_of};
use oneburst_slurm::Slurm;

use crate::obstacle::Obstacle;

pub const CGROUP_CONF: &str = "cgroup.conf";
const HEADER: &str = "# The site's settings, written by oneburst's agent, and written again whenever they change.\n";
/// Limit on the keys that are left out of one file. Each costs a process.
const MAX_UNKNOWN_KEYS: usize = 50;
/// A key that no release knows. At the end of cgroup.conf, it ends slurmd before that has done anything but read.
const STOP_KEY: &str = "EndOfTrial";

/// The text of slurm.conf, less the keys that this VM's Slurm is too old for, and a `PluginDir` that is not here.
pub async fn slurm_conf(slurm: &Slurm, settings: &[String]) -> Result<String, Obstacle> {
    let is_elsewhere = |dirs: &str| dirs.split(':').any(|dir| !Path::new(dir).is_dir());
    let mut lines = settings.to_vec();
    lines.retain(|line| !value_of(line, "PluginDir").is_some_and(is_elsewhere));

    let candidate = Path::new(CONF_DIR).join("slurm.conf.candidate");
    let fitted = fit_slurm_conf(slurm, &candidate, lines).await;
    std::fs::remove_file(&candidate).ok();
    fitted
}

async fn fit_slurm_conf(slurm: &Slurm, candidate: &Path, mut lines: Vec<String>) -> Result<String, Obstacle> {
    for _ in 0..MAX_UNKNOWN_KEYS {
        files::write(candidate, text_of(&lines), PUBLIC)?;
        match slurm.check_syntax(candidate).await {
            Err(error) => leave_out_unknown_key(&mut lines, &error.to_string())?,
            Ok(()) => {
                let names_pmix = |line: &String| value_of(line, "MpiDefault").is_some_and(is_pmix);
                if lines.iter().any(names_pmix) {
                    fit_pmix(&mut lines, &slurm.configured_by(candidate).pmix_plugins().await?);
                }
                return Ok(text_of(&lines));
            }
        }
    }
    Err(too_many_unknown_keys())
}

/// The text of cgroup.conf, less the keys that this VM's Slurm is too old for. Only a daemon reads that file. `sbin` is
/// the folder to look for slurmd in first.
pub async fn cgroup_conf(sbin: Option<&Path>, site_text: &str) -> Result<String, Obstacle> {
    let slurmd = find_program("slurmd", sbin).unwrap_or_else(|| "slurmd".into());
    let folder = system::in_run("cgroup-trial");
    let slurm_conf = folder.join("slurm.conf");
    files::make_dir(&folder, PRIVATE_DIR)?;
    files::write(&slurm_conf, "ClusterName=trial\nSlurmctldHost=localhost\nNodeName=trial\n", PUBLIC)?;

    let mut lines: Vec<_> = site_text.lines().map(str::to_owned).collect();
    for _ in 0..MAX_UNKNOWN_KEYS {
        files::write(folder.join(CGROUP_CONF), format!("{}{STOP_KEY}=yes\n", text_of(&lines)), PUBLIC)?;
        let mut command = program::command(&slurmd);
        command.args(["-G", "-N", "trial", "-f"]).arg(&slurm_conf).env("SLURM_CONF", &slurm_conf);
        match program::run(&mut command, USUAL_LIMIT).await {
            Err(program::Error::Failed { complaint, .. })
                if unknown_key(&complaint).is_some_and(|key| key != STOP_KEY) =>
            {
                leave_out_unknown_key(&mut lines, &complaint)?;
            }
            // Any other fault is for the real slurmd to name.
            Ok(_) | Err(program::Error::Failed { .. }) => return Ok(text_of(&lines)),
            Err(error) => return Err(Error::running("slurmd")(error).into()),
        }
    }
    Err(too_many_unknown_keys())
}

fn text_of(lines: &[String]) -> String {
    lines.iter().fold(HEADER.to_owned(), |text, line| text + line + "\n")
}

/// The first key that Slurm's parser has complained of.
fn unknown_key(complaint: &str) -> Option<&str> {
    let (_, rest) = complaint.split_once("unrecognized key: ")?;
    rest.split(|c: char| c == ';' || c.is_whitespace()).next()
}

fn leave_out_unknown_key(lines: &mut Vec<String>, complaint: &str) -> Result<(), Obstacle> {
    let key = unknown_key(complaint).ok_or_else(|| Obstacle::SiteSettings(printable(complaint)))?;
    tracing::warn!("the site sets {key}, which this VM's Slurm does not know, so it is left out");
    lines.retain(|line| value_of(line, key).is_none());
    Ok(())
}

fn too_many_unknown_keys() -> Obstacle {
    Obstacle::SiteSettings(format!("more than {MAX_UNKNOWN_KEYS} of the keys are unknown to it"))
}

fn is_pmix(plugin: &str) -> bool {
    plugin.contains("pmix")
}

/// With a default plugin that it lacks, srun on this VM would start no step at all. So it gets its own PMIx, or none.
fn fit_pmix(lines: &mut Vec<String>, own_plugins: &BTreeSet<String>) {
    let is_lacking = |plugin: &str| is_pmix(plugin) && !own_plugins.iter().any(|own| own.starts_with(plugin));
    let count = lines.len();
    lines.retain(|line| !value_of(line, "MpiDefault").is_some_and(is_lacking));
    if lines.len() < count {
        let plugin = own_plugins.last().map_or("none", String::as_str);
        tracing::warn!("this VM's Slurm lacks the site's MpiDefault, and has {plugin} instead");
        lines.push(format!("MpiDefault={plugin}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_default_pmix_that_this_vm_lacks_gives_way_to_its_own_or_to_none() {
        let fitted = |plugin: &str, own: &[&str]| {
            let mut lines = vec![format!("mpidefault={plugin}")];
            fit_pmix(&mut lines, &own.iter().map(ToString::to_string).collect());
            lines.concat()
        };
        assert_eq!(fitted("pmix", &["pmix_v5"]), "mpidefault=pmix");
        assert_eq!(fitted("pmix_v4", &["pmix_v4", "pmix_v5"]), "mpidefault=pmix_v4");
        assert_eq!(fitted("pmix_v4", &["pmix_v5"]), "MpiDefault=pmix_v5");
        assert_eq!(fitted("pmix", &[]), "MpiDefault=none");
        assert_eq!(fitted("pmi2", &[]), "mpidefault=pmi2");
    }
}
