//! What a worker remembers until it reboots, so that neither a restart of the agent nor leaving needs OneGate.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use oneburst_appliance::RUN_DIR;
use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::files::{self, PRIVATE};
use oneburst_model::site_slurm::SLURM_CONF;
use oneburst_model::{CONTROLLER_HOST, CpuBind, Mark, NodeTag};
use oneburst_slurm::{NodeName, Shape, Slurm};
use serde::{Deserialize, Serialize};

use crate::site_slurm::Installed;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub node: NodeName,
    pub tag: NodeTag,
    pub controller: Ipv4Addr,
    pub shape: Shape,
    pub features: Vec<String>,
    /// The place of its cloud among the pool's. Slurm fills the nodes of an earlier cloud first, so the last falls idle.
    #[serde(default)]
    pub cloud_rank: u32,
    pub cpu_bind: Option<CpuBind>,
    /// Whether the pool has a booking. The controller then opens the node, once the booking is in place.
    #[serde(default)]
    pub awaits_booking: bool,
    /// Whether the controller tells every VM the nodes' names. The node then opens only once that is done.
    #[serde(default)]
    pub awaits_names: bool,
    /// How many GPUs the VM has, where MIG makes that fewer than its shape's.
    #[serde(default)]
    pub whole_gpus: Option<u32>,
    /// The site's `SlurmdLogFile`.
    #[serde(default)]
    pub slurmd_log: Option<String>,
    /// With a site's own Slurm: the revision of the key and the configuration that slurmd runs with.
    #[serde(default)]
    pub revision: Option<String>,
    #[serde(default)]
    pub feed_port: Option<u16>,
    /// How many VMs the service had. Workers of a large one ask less often.
    pub peers: usize,
}

fn path(name: &str) -> PathBuf {
    Path::new(RUN_DIR).join(name)
}

impl Membership {
    pub fn load() -> Option<Self> {
        serde_json::from_slice(&std::fs::read(path("membership.json")).ok()?).ok()
    }

    pub fn save(&self) -> oneburst_appliance::Result<()> {
        let json = serde_json::to_vec(self).expect("it has no map");
        files::write(path("membership.json"), json, PRIVATE).map(drop)
    }

    pub fn slurmd(&self) -> Daemon {
        let Self { shape, features, .. } = self;
        let mark = if self.awaits_booking { Mark::Booking } else { Mark::Joining };
        let (features, weight, reason) = (features.join(","), shape.weight() + self.cloud_rank, mark.reason());
        let conf = format!("{shape} Feature={features} Weight={weight} State=DRAIN Reason=\"{reason}\"");
        let site = Installed::load();
        let [option, source] = if site.is_some() { ["-f", SLURM_CONF] } else { ["--conf-server", CONTROLLER_HOST] };
        let args = ["-Z", option, source, "--conf", &conf, "--extra", &self.tag.to_string()];
        let slurmd = Daemon::slurmd(args.map(str::to_owned).to_vec()).logging_to(self.slurmd_log.as_ref());
        slurmd.installed_in(site.and_then(|site| site.sbin()))
    }
}

pub fn slurm() -> Slurm {
    Installed::load()
        .map_or_else(|| Slurm::served_by(CONTROLLER_HOST), |site| site.slurm())
        .with_limit(Duration::from_secs(20))
}

/// Has the next join begin from nothing.
pub fn forget() {
    std::fs::remove_file(path("membership.json")).ok();
}

/// Keeps the agent from joining again, as it otherwise would on finding its node gone.
pub fn mark_as_leaving() -> oneburst_appliance::Result<()> {
    files::write(path("leaving"), "", PRIVATE).map(drop)
}

pub fn is_leaving() -> bool {
    path("leaving").exists()
}

/// An agent that is started after a `leave` is meant to join. One that finds its node in place does not join, and so
/// takes up following the site here.
pub fn forget_leaving() {
    oneburst_services::worker::resume();
    std::fs::remove_file(path("leaving")).ok();
}
