//! What workers are told of the site's Slurm, kept up with the files that are in force.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::Context;
use oneburst_cluster::{Attach, Config};
use oneburst_model::record::{SlurmRelease, SlurmdPaths};
use oneburst_model::site_slurm::{SiteIds, SiteSlurm};
use oneburst_slurm::Version;
use serde::{Deserialize, Serialize};

use super::finding::Finding;
use super::hosts::{self, Hosts};
use super::obstacles::{ALL_NODES, Survey};
use super::own_file::OwnFile;
use super::people::People;
use super::reading::{Reading, SiteFiles, Stamp};
use super::vm_conf::VmConf;

#[derive(Clone, Serialize, Deserialize)]
pub struct Offer {
    pub address: Ipv4Addr,
    pub release: SlurmRelease,
    pub paths: SlurmdPaths,
    pub slurm: SiteSlurm,
}

/// What the last offer was made from.
struct Basis {
    config: Config,
    files: Rc<SiteFiles>,
    loaded_at: Option<u64>,
    hosts: Vec<(Ipv4Addr, String)>,
    people: SiteIds,
    copies: Stamp,
}

/// Makes a new [`Offer`] whenever something that it is made from has changed.
#[derive(Default)]
pub struct OfferMaker {
    hosts: Hosts,
    people: People,
    basis: Option<Basis>,
    obstacle: Option<String>,
    remarks: Vec<String>,
}

impl OfferMaker {
    /// Why a new VM would not work with the site as it is now.
    pub fn obstacle(&self) -> Option<&str> {
        self.obstacle.as_deref()
    }

    pub fn remarks(&self) -> &[String] {
        &self.remarks
    }

    /// `None` if the last offer is to stand: nothing has changed, or the change is one that VMs cannot follow.
    pub async fn offer(
        &mut self,
        config: &Config,
        attach: &Attach,
        reading: &Reading,
        own_file: &OwnFile,
        bin: Option<PathBuf>,
    ) -> Option<Offer> {
        let site = reading.conf();
        let live = &reading.live;
        let loaded_at = reading.live.number("BOOT_TIME");
        let hosts = self.hosts.addresses(config, site).await;
        let people = self.people.with_system_ids().await;
        let is_same = |basis: &Basis| {
            (&basis.config, basis.loaded_at, &basis.hosts) == (config, loaded_at, &hosts)
                && Rc::ptr_eq(&basis.files, &reading.files)
                && basis.people == people
                && basis.copies.is_current()
        };
        if self.basis.as_ref().is_some_and(is_same) {
            return None;
        }
        let survey = Survey { config, attach, site, live, partitions: &reading.partitions, own_file };
        let obstacles = survey.findings().into_iter().filter(Finding::is_obstacle);
        let (harmless, grave): (Vec<_>, Vec<_>) = obstacles.partition(|finding| finding.topic == ALL_NODES);
        self.remarks = harmless.iter().chain(grave.iter().skip(1)).map(Finding::on_one_line).collect();
        let made = match grave.first() {
            Some(finding) => Err(anyhow::Error::msg(finding.on_one_line())),
            None => make(config, attach, reading, hosts.clone(), people.clone(), bin).await,
        };
        self.obstacle = made.as_ref().err().map(|error| format!("VMs cannot follow the site's settings: {error:#}"));
        self.basis = made.as_ref().ok().map(|(_, sources)| Basis {
            config: config.clone(),
            files: Rc::clone(&reading.files),
            loaded_at,
            hosts,
            people,
            copies: Stamp::of(sources.iter().cloned()),
        });
        made.ok().map(|(offer, _)| offer)
    }
}

/// Also returns the files that were copied.
async fn make(
    config: &Config,
    attach: &Attach,
    reading: &Reading,
    hosts: Vec<(Ipv4Addr, String)>,
    people_with_system_ids: SiteIds,
    bin: Option<PathBuf>,
) -> anyhow::Result<(Offer, Vec<PathBuf>)> {
    let site = reading.conf();
    let live = &reading.live;
    let unsaid = |key| format!("slurmctld does not say what {key} is");
    let port = |key| live.number(key).with_context(|| unsaid(key));
    let address = hosts::own_address(attach, site).await?;
    let slurm_user = live.user("SlurmUser").with_context(|| unsaid("SlurmUser"))?;
    let VmConf { settings, files, paths, sources, .. } = VmConf::new(config, attach, site, address, &slurm_user.0)?;
    let slurm = SiteSlurm {
        head: site.controllers().into_iter().next().with_context(|| unsaid("SlurmctldHost"))?.0,
        slurmctld_port: port("SlurmctldPort")?,
        slurmd_port: port("SlurmdPort")?,
        slurm_user,
        bin,
        settings,
        files,
        hosts,
        people_with_system_ids,
    };
    let release = Version::at_end_of(live.get("SLURM_VERSION").unwrap_or_default())?.year_and_month();
    Ok((Offer { address, release, paths, slurm }, sources))
}
