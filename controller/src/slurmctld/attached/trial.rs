//! Has the site's Slurm judge a text of oneburst's file, before that goes anywhere near slurmctld.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use oneburst_appliance::files::{self, PRIVATE, PRIVATE_DIR};
use oneburst_slurm::validate::{Trial, try_controller};
use oneburst_slurm::{ConfLine, Slurm};

use super::own_file::OwnFile;
use super::site_conf::{INCLUDE_LINE, OWN_FILE, SiteConf};
use crate::config::conf_file;

/// The site's settings that bear on oneburst's lines. With any other, a trial could run the site's programs.
const FOR_THE_TRIAL: [&str; 6] =
    ["GresTypes", "MaxNodeCount", "PluginDir", "PreemptMode", "SelectType", "SelectTypeParameters"];
const QOS_KEYS: [&str; 3] = ["QOS", "AllowQos", "DenyQos"];

/// `bin` is the folder of Slurm's commands. The error says why Slurm would reject the file.
pub async fn try_out(candidate: &OwnFile, site: &SiteConf, slurm: &Slurm, bin: Option<&Path>) -> anyhow::Result<()> {
    let scratch = tempfile::Builder::new().prefix("oneburst-trial-").tempdir()?;
    let (dir, conf) = (scratch.path(), scratch.path().join("slurm.conf"));
    let tidy =
        |said: &str| said.split("; scontrol: fatal").next().unwrap_or(said).replace(&format!("{}/", dir.display()), "");
    files::write(dir.join(OWN_FILE), &candidate.0, PRIVATE)?;

    let mut whole: Vec<_> = site
        .lines
        .iter()
        .map(|it| if it.is("Include") { INCLUDE_LINE.into() } else { it.to_conf_line().to_string() })
        .collect();
    whole.extend(site.own_includes().next().is_none().then(|| INCLUDE_LINE.to_owned()));
    files::write(&conf, whole.join("\n") + "\n", PRIVATE)?;
    match slurm.check_syntax(&conf).await {
        Err(oneburst_slurm::Error::Failed { said, .. }) => bail!(tidy(&said)),
        checked => checked?,
    }
    check_qos(candidate, slurm).await?;

    let Some(program) = slurmctld_beside(bin) else { return Ok(()) };
    // Under its own name, it could be taken for the real one.
    let link = dir.join("slurmctld-trial");
    symlink(program, &link)?;
    files::make_dir(dir.join("state"), PRIVATE_DIR)?;
    files::write(dir.join("cgroup.conf"), "", PRIVATE)?;
    let start = async |own_text: &str| {
        files::write(&conf, alone(site, dir) + &without_qos(own_text), PRIVATE)?;
        anyhow::Ok(try_controller(&link, &conf).await?)
    };
    // If it fails without oneburst's lines too, the fault is the trial's.
    match start(&candidate.0).await? {
        Trial::Failed(said) if matches!(start("MaxNodeCount=1").await?, Trial::Ran(_)) => {
            bail!(tidy(&said[said.len().saturating_sub(2)..].join("; ")))
        }
        _ => Ok(()),
    }
}

fn slurmctld_beside(bin: Option<&Path>) -> Option<PathBuf> {
    let folders =
        bin.map(|bin| bin.with_file_name("sbin")).into_iter().chain(["/usr/local/sbin".into(), "/usr/sbin".into()]);
    folders.map(|folder| folder.join("slurmctld")).find(|path| path.exists())
}

/// A slurm.conf that keeps to `dir`.
fn alone(site: &SiteConf, dir: &Path) -> String {
    let places = [("StateSaveLocation", "state"), ("SlurmctldPidFile", "state/pid"), ("SlurmctldLogFile", "state/log")];
    let places = places.map(|(key, path)| ConfLine::new(key, dir.join(path).display()));
    let copied = FOR_THE_TRIAL.into_iter().filter_map(|key| Some(ConfLine::new(key, site.get(key)?)));
    // The other kind needs the database.
    let preemption = site.get("PreemptType").map(|_| ConfLine::new("PreemptType", "preempt/partition_prio"));
    let lines: String = places.into_iter().chain(copied).chain(preemption).map(|line| format!("{line}\n")).collect();
    format!("ClusterName=trial\nSlurmctldHost=localhost\nSlurmUser=root\n{lines}")
}

fn without_qos(text: &str) -> String {
    let is_kept = |word: &&str| {
        !word.split_once('=').is_some_and(|(key, _)| QOS_KEYS.iter().any(|it| it.eq_ignore_ascii_case(key)))
    };
    text.lines().map(|line| line.split(' ').filter(is_kept).collect::<Vec<_>>().join(" ") + "\n").collect()
}

/// slurmctld will not start with a partition whose QOS does not exist, and a trial has no database.
async fn check_qos(candidate: &OwnFile, slurm: &Slurm) -> anyhow::Result<()> {
    let pairs = conf_file::parse(&candidate.0).unwrap_or_default().concat();
    let lists = pairs.iter().filter(|(key, _)| QOS_KEYS.iter().any(|known| known.eq_ignore_ascii_case(key)));
    let named: Vec<_> = lists.flat_map(|(_, list)| list.split_terminator(',')).collect();
    if named.is_empty() {
        return Ok(());
    }
    let known = slurm.qos_names().await.context("cannot ask which QOS there are")?;
    match named.iter().find(|name| !known.contains(&name.to_lowercase()) && !name.eq_ignore_ascii_case("ALL")) {
        Some(name) => bail!("there is no QOS {name}"),
        None => Ok(()),
    }
}
