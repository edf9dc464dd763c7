//! What a node remembers until it reboots, so that neither restarting slurmd nor leaving needs the controller's agent.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::files::{self, PRIVATE};
use oneburst_appliance::guest::{self, system};
use oneburst_model::site_slurm::SLURM_CONF;
use oneburst_model::{CONTROLLER_HOST, Mark, NodeTag, Subpool};
use oneburst_slurm::{NO_GPU_FEATURE, Node, NodeName, Shape, Slurm};
use serde::{Deserialize, Serialize};

use crate::hardware::Hardware;
use crate::shared::Assigned;
use crate::site_slurm::Installed;

const MEMBERSHIP_FILE: &str = "membership.json";
/// Exists from `oneburst-worker leave` until the agent next starts.
const LEAVING_FILE: &str = "leaving";
const SLURM_TIMEOUT: Duration = Duration::from_secs(20);

/// What slurmd is started with. The file may be from an earlier release, whose package was upgraded under running jobs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub node: NodeName,
    pub tag: NodeTag,
    pub controller: Ipv4Addr,
    pub shape: Shape,
    features: Vec<String>,
    /// The place of its cloud among the pool's. Slurm fills the nodes of an earlier cloud first, so the last falls idle.
    #[serde(default)]
    cloud_rank: u32,
    /// How many GPUs the VM has, where MIG makes that fewer than its shape's.
    #[serde(default)]
    whole_gpus: Option<u32>,
    /// The configured `SlurmdLogFile`.
    #[serde(default)]
    slurmd_log: Option<String>,
}

impl Membership {
    pub fn new(assigned: &Assigned, hardware: &Hardware) -> Self {
        let gpu_files: BTreeSet<_> = hardware.devices.iter().map(|gpu| &gpu.file).collect();
        Self::with_hardware(assigned, hardware.shape.clone(), Some(gpu_files.len() as u32))
    }

    /// The same machine under a later assignment. Its hardware is not measured again, so a node whose GPU has failed can
    /// still follow the controller to a new key or address, and finish its jobs.
    pub fn reassigned(&self, assigned: &Assigned) -> Self {
        Self::with_hardware(assigned, self.shape.clone(), self.whole_gpus)
    }

    fn with_hardware(assigned: &Assigned, shape: Shape, whole_gpus: Option<u32>) -> Self {
        let Assigned { tag, cloud, name, settings, .. } = assigned;
        let subpool = Subpool { pool: tag.pool.clone(), cloud: cloud.clone() };
        let mut features = subpool.features(&settings.pool.features);
        if settings.site_slurm.is_some() {
            features.push(tag.pool.vm_set());
        } else if shape.gpus.is_empty() {
            features.push(NO_GPU_FEATURE.to_owned());
        }
        let cloud_rank = settings.pool.clouds.iter().position(|other| Some(other) == cloud.as_ref());
        Self {
            node: name.clone(),
            tag: tag.clone(),
            controller: assigned.route.controller,
            shape,
            features,
            cloud_rank: cloud_rank.unwrap_or(0) as u32,
            whole_gpus,
            slurmd_log: settings.slurmd_paths.on(name.as_str()).log_file,
        }
    }

    pub fn load() -> Option<Self> {
        system::load(system::in_run(MEMBERSHIP_FILE))
    }

    pub fn save(&self) -> guest::Result<()> {
        system::save(system::in_run(MEMBERSHIP_FILE), self)
    }

    /// Has the next join begin from nothing.
    pub fn forget() -> guest::Result<()> {
        system::remove(system::in_run(MEMBERSHIP_FILE))
    }

    pub fn physical_gpus(&self) -> u32 {
        self.whole_gpus.unwrap_or_else(|| self.shape.gpu_count(None))
    }

    /// A node that Slurm lacks registers drained, and the controller opens it. One that Slurm has keeps its state.
    pub fn slurmd(&self) -> Daemon {
        let shape = &self.shape;
        let features = self.features.join(",");
        let weight = shape.weight() + self.cloud_rank;
        let reason = Mark::Joining.reason();
        let conf = format!("{shape} Feature={features} Weight={weight} State=DRAIN Reason=\"{reason}\"");
        let site = Installed::load();
        let [option, source] = if site.is_some() { ["-f", SLURM_CONF] } else { ["--conf-server", CONTROLLER_HOST] };
        let args = ["-Z", option, source, "--conf", &conf, "--extra", &self.tag.to_string()];
        let slurmd = Daemon::slurmd(args.map(str::to_owned).to_vec()).logging_to(self.slurmd_log.as_ref());
        slurmd.installed_in(site.and_then(|site| site.sbin()))
    }

    /// Slurm's record of this VM. A record under the same name may be another VM's.
    pub async fn own_node(&self) -> oneburst_slurm::Result<Option<Node>> {
        let node = slurm().node(&self.node).await?;
        Ok(node.filter(|node| node.tag().as_ref() == Some(&self.tag)))
    }
}

pub fn slurm() -> Slurm {
    Installed::load().map_or_else(|| Slurm::served_by(CONTROLLER_HOST), |site| site.slurm()).with_limit(SLURM_TIMEOUT)
}

/// Keeps the agent from starting slurmd again, which would make the node anew.
pub fn mark_as_leaving() -> oneburst_appliance::Result<()> {
    files::write(system::in_run(LEAVING_FILE), "", PRIVATE).map(drop)
}

pub fn is_leaving() -> bool {
    system::in_run(LEAVING_FILE).exists()
}

pub fn forget_leaving() -> guest::Result<()> {
    system::remove(system::in_run(LEAVING_FILE))
}
