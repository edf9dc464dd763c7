//! A trial slurmctld of the site's own build, which says what lines about nodes and partitions mean there.

use std::path::PathBuf;

use anyhow::{Context, bail};
use oneburst_appliance::process::find_program;
use oneburst_slurm::{ConfLine, LiveConfig};

use super::site_conf::{Line, SiteConf};
use crate::config::is_one_of;
use crate::slurmctld::SLURM_TIMEOUT;
use crate::slurmctld::trial::{Network, Outcome, START_TIMEOUT, Trial, without_keys};
use crate::store::attachment::Attachment;

/// The site's settings that bear on those lines, or that let a command reach the trial. With any other, a trial could
/// run the site's programs.
const COPIED_KEYS: [&str; 9] = [
    "AuthType",
    "CredType",
    "DisableRootJobs",
    "GresTypes",
    "MaxNodeCount",
    "PluginDir",
    "PreemptMode",
    "SelectType",
    "SelectTypeParameters",
];
/// A partition's keys that name something in the database or in topology.yaml. A trial has neither.
const UNTRIED_KEYS: [&str; 5] = ["AllowQos", "DenyQos", "QOS", "TRESBillingWeights", "Topology"];

pub struct Rehearsal {
    pub trial: Trial,
    slurmctld: Option<PathBuf>,
}

impl Rehearsal {
    pub fn new(attachment: &Attachment) -> anyhow::Result<Self> {
        let trial = Trial::new(&std::env::temp_dir(), "root")?;
        trial.write("cgroup.conf", "")?;
        let sbin = attachment.bin.as_ref().map(|bin| bin.with_file_name("sbin"));
        Ok(Self { trial, slurmctld: find_program("slurmctld", sbin.as_deref()) })
    }

    pub async fn start(&self, conf: &str) -> anyhow::Result<Outcome> {
        match &self.slurmctld {
            Some(slurmctld) => self.trial.start(slurmctld, conf, Network::Isolated, START_TIMEOUT).await,
            None => Ok(Outcome::Impossible("there is no slurmctld beside Slurm's commands".to_owned())),
        }
    }
}

/// The least slurm.conf under which lines about nodes and partitions mean what they would at the site.
pub fn base_conf(site: &SiteConf) -> String {
    let mut lines: Vec<_> = COPIED_KEYS.iter().filter_map(|key| Some(ConfLine::new(key, site.get(key)?))).collect();
    lines.extend(site.munge_socket().map(|socket| ConfLine::new("AuthInfo", format!("socket={socket}"))));
    if site.get("PreemptType").is_some_and(|plugin| !plugin.ends_with("none")) {
        // The other kind needs the database.
        lines.push(ConfLine::new("PreemptType", "preempt/partition_prio"));
    }
    // Without power saving, scontrol does not print a partition's settings for it.
    for key in ["SuspendProgram", "ResumeProgram"] {
        lines.extend(site.get(key).map(|_| ConfLine::new(key, "/bin/true")));
    }
    let lines: String = lines.iter().map(|line| format!("{line}\n")).collect();
    format!("ClusterName=trial\nSlurmctldHost=localhost\nSlurmUser=root\n{lines}")
}

/// The partitions that slurmctld would have after a reconfigure, given the text of oneburst's file.
pub async fn partitions(site: &SiteConf, own_text: &str, attachment: &Attachment) -> anyhow::Result<Vec<LiveConfig>> {
    let mut conf = base_conf(site);
    for line in &site.lines {
        if line.is("Include") {
            conf += own_text;
        } else if line.is("NodeName") {
            conf += &format!("{}\n", without_hardware(line));
        } else if line.is("NodeSet") || line.is("PartitionName") {
            conf += &format!("{}\n", line.to_conf_line());
        }
    }
    let rehearsal = Rehearsal::new(attachment)?;
    let process = match rehearsal.start(&without_keys(&conf, |key| is_one_of(key, &UNTRIED_KEYS))?).await? {
        Outcome::Running { process, .. } => process,
        Outcome::Failed(errors) => bail!("{}", errors.last().map_or("it logged no error", String::as_str)),
        Outcome::Impossible(cause) => bail!("{cause}"),
    };
    let slurm = attachment.slurm().configured_by(rehearsal.trial.conf_path()).with_limit(SLURM_TIMEOUT);
    let mut partitions = slurm.in_namespaces_of(process.id().context("it has ended")?).partition_settings().await?;

    let lines = site.partitions_with(own_text);
    for partition in &mut partitions {
        if let Some(line) = lines.iter().find(|line| partition.get("PartitionName") == Some(line.name())) {
            add_untried_keys(partition, line);
        }
    }
    Ok(partitions)
}

/// A node that is in the same NodeSets, and that slurmctld neither looks up nor calls.
fn without_hardware(node: &Line) -> ConfLine {
    let features = node.pairs.iter().filter(|(key, _)| is_one_of(key, &["Feature", "Features"]));
    let line = features.fold(ConfLine::new("NodeName", node.name()), |line, (key, value)| line.with(key, value));
    line.with("State", "FUTURE")
}

/// slurmctld prints these keys as they are written, but only one of the two lists of QOS, and that in lower case.
fn add_untried_keys(partition: &mut LiveConfig, line: &Line) {
    for key in UNTRIED_KEYS {
        let is_a_list = is_one_of(key, &["AllowQos", "DenyQos"]);
        let value = line.get(key).map(|value| if is_a_list { value.to_lowercase() } else { value.to_owned() });
        partition.set(key, value.as_deref());
    }
    if partition.get("AllowQos").is_some_and(|list| list != "all") {
        partition.set("DenyQos", None);
    } else {
        let denies_none = partition.get("DenyQos").is_none();
        partition.set("AllowQos", denies_none.then_some("ALL"));
    }
}
