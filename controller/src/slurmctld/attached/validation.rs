//! Has the site's Slurm judge a text of oneburst's file, before that goes anywhere near slurmctld.

use anyhow::{Context, bail};
use oneburst_slurm::Slurm;

use super::own_file::OwnFile;
use super::rehearsal::{Rehearsal, base_conf};
use super::site_conf::{INCLUDE_LINE, OWN_FILE, SiteConf};
use crate::config::{conf_file, is_one_of};
use crate::slurmctld::trial::{Outcome, without_keys};
use crate::store::attachment::Attachment;

const QOS_KEYS: [&str; 3] = ["QOS", "AllowQos", "DenyQos"];

/// The error says why Slurm would reject the file.
pub async fn validate(candidate: &OwnFile, site: &SiteConf, attachment: &Attachment) -> anyhow::Result<()> {
    let slurm = &attachment.slurm();
    let rehearsal = Rehearsal::new(attachment)?;
    let trial = &rehearsal.trial;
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

    let start = async |own_text: &str| {
        let conf = base_conf(site) + &without_keys(own_text, |key| is_one_of(key, &QOS_KEYS))?;
        rehearsal.start(&conf).await
    };
    let Outcome::Failed(errors) = start(&candidate.0).await? else { return Ok(()) };
    // If it fails without oneburst's lines too, the fault is the trial's.
    if let Outcome::Running { .. } = start("MaxNodeCount=1").await? {
        bail!(errors[errors.len().saturating_sub(2)..].join("; "));
    }
    Ok(())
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
