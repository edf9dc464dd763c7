//! Has the site's Slurm judge a text of oneburst's file, before that goes anywhere near slurmctld.

use std::path::Path;

use anyhow::{Context, bail};
use oneburst_appliance::process::find_program;
use oneburst_slurm::{ConfLine, Slurm};

use super::own_file::OwnFile;
use super::site_conf::{INCLUDE_LINE, OWN_FILE, SiteConf};
use crate::config::{conf_file, is_one_of};
use crate::slurmctld::trial::{Network, Outcome, START_TIMEOUT, Trial, without_keys};

/// The site's settings that bear on oneburst's lines. With any other, a trial could run the site's programs.
const COPIED_KEYS: [&str; 6] =
    ["GresTypes", "MaxNodeCount", "PluginDir", "PreemptMode", "SelectType", "SelectTypeParameters"];
const QOS_KEYS: [&str; 3] = ["QOS", "AllowQos", "DenyQos"];

/// `bin` is the folder of Slurm's commands. The error says why Slurm would reject the file.
pub async fn validate(candidate: &OwnFile, site: &SiteConf, slurm: &Slurm, bin: Option<&Path>) -> anyhow::Result<()> {
    let trial = Trial::new(&std::env::temp_dir(), "root")?;
    trial.write(OWN_FILE, &candidate.0)?;
    let mut site_lines: Vec<_> = site
        .lines
        .iter()
        .map(|line| if line.is("Include") { INCLUDE_LINE.into() } else { line.to_conf_line().to_string() })
        .collect();
    site_lines.extend(site.own_includes().next().is_none().then(|| INCLUDE_LINE.to_owned()));
    if let Some(objection) = trial.syntax_error(slurm, &(site_lines.join("\n") + "\n")).await? {
        bail!(objection);
    }
    check_qos(candidate, slurm).await?;

    let sbin = bin.map(|bin| bin.with_file_name("sbin"));
    let Some(slurmctld) = find_program("slurmctld", sbin.as_deref()) else { return Ok(()) };
    trial.write("cgroup.conf", "")?;
    let start = async |own_text: &str| {
        let conf = base_conf(site) + &without_keys(own_text, |key| is_one_of(key, &QOS_KEYS))?;
        trial.start(&slurmctld, &conf, Network::Isolated, START_TIMEOUT).await
    };
    let Outcome::Failed(errors) = start(&candidate.0).await? else { return Ok(()) };
    // If it fails without oneburst's lines too, the fault is the trial's.
    if let Outcome::Running { .. } = start("MaxNodeCount=1").await? {
        bail!(errors[errors.len().saturating_sub(2)..].join("; "));
    }
    Ok(())
}

/// The least slurm.conf under which oneburst's lines mean what they would at the site.
fn base_conf(site: &SiteConf) -> String {
    let copied = COPIED_KEYS.into_iter().filter_map(|key| Some(ConfLine::new(key, site.get(key)?)));
    // The other kind needs the database.
    let preemption = site.get("PreemptType").map(|_| ConfLine::new("PreemptType", "preempt/partition_prio"));
    let lines: String = copied.chain(preemption).map(|line| format!("{line}\n")).collect();
    format!("ClusterName=trial\nSlurmctldHost=localhost\nSlurmUser=root\n{lines}")
}

/// slurmctld will not start with a partition whose QOS does not exist, and a trial has no database.
async fn check_qos(candidate: &OwnFile, slurm: &Slurm) -> anyhow::Result<()> {
    let pairs = conf_file::parse(&candidate.0).unwrap_or_default().concat();
    let lists = pairs.iter().filter(|(key, _)| is_one_of(key, &QOS_KEYS));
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
