//! Judges a setup against the site, for `attach check` and `config check`. It changes nothing.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;

use oneburst_appliance::process;
use oneburst_cluster::Attach;
use oneburst_model::PoolName;
use oneburst_services::ClusterServices;
use oneburst_slurm::Slurm;
use serde::Serialize;

use super::finding::{Finding, Level};
use super::installation::{self, Process};
use super::obstacles::Survey;
use super::own_file::OwnFile;
use super::partitions::Written;
use super::reading::{Reading, SiteFiles};
use super::site_conf::{OWN_FILE, SiteConf};
use super::vm_conf::VmConf;
use super::{hosts, key, loaded, pmix, unknown_users, validation, vm_trial};
use crate::config::Setup;
use crate::config::slurm_files::is_ours;
use crate::store::attachment::Attachment;

#[derive(Default, Serialize)]
pub struct SiteReview {
    pub findings: Vec<Finding>,
    /// These are unset if the site cannot be read.
    pub cluster: Option<String>,
    pub address: Option<Ipv4Addr>,
    pub file: Option<PathBuf>,
    /// What would be written to the `file`.
    pub content: Option<OwnFile>,
    pub has_include_line: bool,
    pub is_configless: bool,
    pub backup_controllers: Vec<String>,
    #[serde(skip)]
    pub uses_auth_slurm: bool,
    #[serde(skip)]
    pub earlier: OwnFile,
    #[serde(skip)]
    pub attachment: Attachment,
}

impl SiteReview {
    /// `pools` are those that the file is to have, beside the setup's own.
    pub async fn of(setup: &Setup, attach: &Attach, pools: &BTreeSet<PoolName>) -> Self {
        let mut review = Self::default();
        review
            .findings
            .extend(ClusterServices::input_error(&setup.config).map(|error| Finding::obstacle("input", error)));
        if setup.config.pools.is_empty() {
            review
                .findings
                .push(Finding::obstacle("pools", "there is no pool").with_setting("[pools.cloud]\n    max = 8"));
        }
        if let Err(finding) = review.read_the_site(setup, attach, pools).await {
            review.findings.push(*finding);
        }
        review.findings.sort_by_key(|finding| finding.level);
        review
    }

    pub fn has_obstacle(&self) -> bool {
        self.findings.iter().any(Finding::is_obstacle)
    }

    /// Ends at an obstacle that hides all others.
    async fn read_the_site(
        &mut self,
        setup: &Setup,
        attach: &Attach,
        pools: &BTreeSet<PoolName>,
    ) -> Result<(), Box<Finding>> {
        let config = &setup.config;
        let files = match SiteFiles::read(attach, None) {
            Ok(files) => files,
            Err(error) => return Err(unreadable(attach, &error).await.into()),
        };
        let site = &files.conf;
        let slurmctld = Process::find(site.get("SlurmUser").unwrap_or("root"));
        self.attachment = Attachment::new(attach, installation::commands(attach, slurmctld, None));
        self.file = Some(site.own_file());
        self.has_include_line = site.own_includes().next().is_some();
        self.is_configless = site.has_option("SlurmctldParameters", "enable_configless");
        self.uses_auth_slurm = site.uses_auth_slurm();
        self.backup_controllers = site.controllers().into_iter().skip(1).map(|(name, _)| name).collect();
        self.earlier = earlier_file(site, self.has_include_line)?;
        let pools = pools | &config.pools.keys().cloned().collect();
        let content = OwnFile::new(setup, &pools, &self.earlier.shapes(), site, &self.earlier);
        self.content = content.map_err(|error| self.findings.push(Finding::obstacle("partitions", error))).ok();
        self.findings.extend(
            [key::obstacle(attach, site).await, port_in_use(attach), no_commands(attach)].into_iter().flatten(),
        );
        if slurmctld.is_none() {
            let finding = Finding::obstacle("slurmctld", "no slurmctld runs on this host");
            return Err(finding.advising("Start it, or run this command on the host of the primary slurmctld.").into());
        }

        let slurm = self.attachment.slurm();
        let reading = Reading::take(&slurm, files.clone()).await.map_err(|error| {
            let advice =
                "If Slurm's commands are not beside slurmctld or on the PATH, name their folder in `slurm_bin`.";
            Finding::obstacle("slurmctld", format!("{error:#}")).advising(advice)
        })?;
        let live = &reading.live;
        let partitions = &reading.partitions;
        self.cluster = live.get("ClusterName").map(str::to_owned);
        self.findings.extend(Survey { config, attach, site, live, partitions, own_file: &self.earlier }.findings());
        self.findings.extend(no_json(&slurm).await);
        self.findings.extend(pmix::finding(config, attach, site, &self.attachment).await);
        self.findings.extend(unknown_users::finding(config, attach, site, &slurm).await);
        self.findings.extend(losses_at_a_reconfigure(&reading, &self.earlier, &self.attachment).await);
        let address = hosts::own_address(attach, site).await.map_err(|error| {
            Finding::obstacle("address", format!("cannot tell this host's address: {error:#}"))
                .advising("Set `address`.")
        })?;
        self.address = Some(address);
        let vm_conf = VmConf::new(config, attach, site, address, "root").map_err(|error| {
            let advice = "Correct `copy`, or put that in the image and name it in `in_image`.";
            Finding::obstacle("copy", format!("{error:#}")).advising(advice)
        })?;
        // Another obstacle would most likely be named again, in Slurm's words.
        if self.has_obstacle() {
            return Ok(());
        }
        self.findings.extend(vm_trial::finding(&vm_conf, attach, site, &self.attachment).await);
        if let Some(content) = &self.content
            && let Err(error) = validation::validate(content, site, &self.attachment).await
        {
            let finding = Finding::obstacle("partitions", format!("Slurm would reject {OWN_FILE}: {error:#}"));
            self.findings.push(finding.advising("Correct the [partitions] tables."));
        }
        Ok(())
    }
}

async fn unreadable(attach: &Attach, error: &anyhow::Error) -> Finding {
    let finding = Finding::obstacle("slurm-conf", format!("{error:#}"));
    let bin = installation::commands(attach, Process::find("slurm"), None).unwrap_or_default();
    let live = if attach.slurm_conf.exists() {
        return finding;
    } else {
        Slurm::local().installed_in(bin).with_limit(std::time::Duration::from_secs(10)).settings().await
    };
    let path = live.as_ref().ok().and_then(|live| live.get("SLURM_CONF")).unwrap_or("/PATH/TO/slurm.conf");
    finding.advising("Say where the site keeps it.").with_setting(format!("slurm_conf = {path:?}"))
}

fn earlier_file(site: &SiteConf, is_included: bool) -> Result<OwnFile, Box<Finding>> {
    let path = site.own_file();
    let finding = match std::fs::read_to_string(&path) {
        Ok(text) if is_ours(&text) || text.trim().is_empty() => return Ok(OwnFile(text)),
        Err(_) if !path.exists() && !is_included => return Ok(OwnFile::default()),
        Err(_) if !path.exists() => {
            let problem = format!(
                "{} is included and is not there, so each of Slurm's commands hangs for a minute",
                path.display()
            );
            Finding::obstacle("include", problem).advising(format!("Run `touch {}`.", path.display()))
        }
        _ => Finding::obstacle("name", format!("{} is there, and is not oneburst's", path.display()))
            .advising("Rename it."),
    };
    Err(finding.into())
}

fn no_commands(attach: &Attach) -> Option<Finding> {
    let folder = attach.slurm_bin.as_ref().filter(|folder| !folder.join("scontrol").exists())?;
    let finding = Finding::obstacle("slurmctld", format!("{} has no scontrol", folder.display()));
    Some(finding.advising("Correct `slurm_bin`, or take it out."))
}

fn port_in_use(attach: &Attach) -> Option<Finding> {
    let is_free = |port: &u16| TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port)).is_ok();
    if process::agent_runs() || is_free(&attach.port) {
        return None;
    }
    let problem = format!("oneburst needs the port {}, and another program has it", attach.port);
    // Clear of the ports that Slurm's daemons have by default.
    let free = (attach.port.saturating_add(100)..u16::MAX).find(is_free)?;
    Some(Finding::obstacle("port", problem).with_setting(format!("port = {free}")))
}

/// Nodes can be read only as JSON, which a Slurm that was built without json-c cannot write.
async fn no_json(slurm: &Slurm) -> Option<Finding> {
    let problem = format!("Slurm's commands give no JSON that oneburst can read: {}", slurm.licences().await.err()?);
    let advice = "Install Slurm's data_parser and serializer plugins on this host. If you build Slurm yourself, it \
                  makes them where it finds json-c.";
    Some(Finding::obstacle("json", problem).advising(advice))
}

/// The administrator is about to reconfigure, for the `Include` line.
async fn losses_at_a_reconfigure(reading: &Reading, own_file: &OwnFile, attachment: &Attachment) -> Vec<Finding> {
    let warning = |problem: String| Finding::new(Level::Warning, "reconfigure", problem);
    if !loaded::hash_matches(&reading.live) {
        return vec![warning(
            "Slurm's files have changed since slurmctld read them, and a reconfigure puts that in force".into(),
        )];
    }
    let written = match Written::of(reading, &own_file.0, attachment).await {
        Ok(written) => written,
        Err(error) => {
            let advice = "The agent will leave each reconfigure to you, and `oneburst status` will ask for it.";
            return vec![warning(format!("{error:#}")).advising(advice)];
        }
    };
    let differences = written.differences(&reading.partitions, &own_file.pools(), &[]).into_iter();
    let advice = "Put it in the files. Until then the agent never reconfigures Slurm by itself.";
    differences
        .map(|difference| warning(format!("{difference}, and a reconfigure undoes that")).advising(advice))
        .collect()
}
