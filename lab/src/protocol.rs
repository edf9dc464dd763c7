//! What the commands ask of a lab's daemon, and its answers. The reports are also what `--json` prints.

use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use oneburst_emulator::{Size, VmAction};
use oneburst_model::VmId;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cloud_options::CloudOptions;
use crate::cut::{Party, Way};
use crate::fault::{Fault, ScopedFault};
use crate::registry::{LIMIT, Lab};
use crate::vm::hardware::Topology;
use crate::vm::{Disk, Environment};

/// The host's path of each agent, by its name.
pub type Agents = BTreeMap<String, PathBuf>;

/// The daemon's first message. The cluster file may hold passwords, so this has no `Debug`.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub lab: Lab,
    /// The Debian root.
    pub image: PathBuf,
    /// The roots of pools that have another, by pool.
    pub pool_images: BTreeMap<String, PathBuf>,
    /// A folder of the host that is laid over each root.
    pub layer: Option<PathBuf>,
    /// The real OpenNebula servers to run. If unset, OpenNebula is emulated.
    pub real_servers: Option<RealServers>,
    /// The path of each agent, by its name.
    pub agents: Agents,
    /// An empty lab has none.
    pub cluster_file: Option<String>,
    /// The clouds of the cluster file. With any, the daemon only starts them, and `up` deploys the cluster.
    pub clouds: Vec<String>,
    /// With a site, nothing is deployed.
    pub site: Option<SitePlan>,
    pub cloud_options: CloudOptions,
    pub boot_delay: Duration,
    /// The text of a script, by pool.
    pub boot_scripts: BTreeMap<String, String>,
    /// By pool.
    pub topologies: BTreeMap<String, Topology>,
    pub faults: Vec<ScopedFault>,
    /// An inherited descriptor for the process that the lab is to end with.
    pub owner: Option<i32>,
}

impl Plan {
    /// What a VM of `role` has under its agents, topmost first.
    pub fn layers_of(&self, role: &str) -> impl Iterator<Item = PathBuf> {
        self.layer.iter().chain([self.pool_images.get(role).unwrap_or(&self.image)]).cloned()
    }

    pub fn runs_qemu(&self) -> bool {
        self.real_servers.as_ref().is_some_and(|servers| servers.qemu_image.is_some())
    }
}

#[derive(Serialize, Deserialize)]
pub struct SitePlan {
    pub nodes: u32,
    pub munge_key: Vec<u8>,
    pub slurm_lines: String,
}

#[derive(Serialize, Deserialize)]
pub struct RealServers {
    /// Where they are installed.
    pub prefix: PathBuf,
    /// The image that OpenNebula's own QEMU driver boots. Without one, the lab is the hypervisor.
    pub qemu_image: Option<PathBuf>,
}

/// Each `vm` is as the user typed it.
#[derive(Serialize, Deserialize)]
pub enum Request {
    Locate { vm: String },
    Vms,
    Service,
    Requests,
    Attribute { vm: String, key: String },
    SetAttribute { vm: String, key: String, value: String },
    Scale { pool: String, cardinality: u32 },
    Resize { pool: String, change: Resize },
    Act { vm: String, action: VmAction },
    Rename { vm: String, name: String },
    ChangeAgents(Agents),
    RunBackups,
    Kill { vm: String },
    Crash { vm: String },
    SetFrozen { vm: String, is_frozen: bool },
    Cut { vm: String, parties: Vec<Party>, way: Way },
    Readdress { vm: String },
    StartFault(ScopedFault),
    EndFault { fault: Fault, cloud: Option<String> },
    Recover,
    RestartFlow,
    Instantiate(Instantiation),
}

pub const NOT_EMPTY: &str = "this lab has a cluster of its own; start another with `up --empty`";

#[derive(Serialize, Deserialize)]
pub struct Instantiation {
    pub service_template: serde_json::Value,
    pub vm_templates: Vec<String>,
    pub inputs: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub struct Resize {
    pub cpus: Option<u32>,
    pub memory_mib: Option<u64>,
    pub gpus: Option<u32>,
    pub vm_name: Option<String>,
}

impl Resize {
    pub fn applied_to(&self, old: Size) -> Size {
        Size {
            cpus: self.cpus.unwrap_or(old.cpus),
            memory_mib: self.memory_mib.unwrap_or(old.memory_mib),
            gpus: self.gpus.unwrap_or(old.gpus),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Location {
    pub ip: Ipv4Addr,
    pub disk: Disk,
    /// The folder that stands for a controller's state disk.
    pub state: Option<PathBuf>,
    /// The id of a running VM's first process, as the daemon sees it.
    pub pid: Option<u32>,
    pub environment: Environment,
}

#[derive(Serialize, Deserialize)]
pub struct VmReport {
    /// The lab's own, which no VM of another cloud has.
    pub id: VmId,
    /// None with OneFlow.
    pub cloud: Option<String>,
    /// What its own cloud knows it by.
    pub id_in_cloud: VmId,
    pub role: String,
    pub hostname: String,
    pub ip: Ipv4Addr,
    /// As OpenNebula names it.
    pub state: String,
    /// When its first boot began, in Unix time.
    pub started_ms: Option<u64>,
    /// When OpenNebula made it, and when it became DONE.
    pub created_ms: u64,
    pub ended_ms: Option<u64>,
}

impl VmReport {
    pub fn is_live(&self) -> bool {
        self.state != "DONE"
    }
}

#[derive(Serialize, Deserialize)]
pub struct ServiceReport {
    pub state: String,
    pub roles: Vec<RoleReport>,
}

#[derive(Serialize, Deserialize)]
pub struct RoleReport {
    pub name: String,
    pub state: String,
    pub cardinality: u32,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RequestsReport {
    /// How many requests there have been, including those that are too old to be listed.
    pub total: u64,
    pub requests: VecDeque<RequestReport>,
}

/// A call to oned has its method as its `path`, and the `status` 400 if oned has refused it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RequestReport {
    pub at_ms: u64,
    pub vm: Option<VmId>,
    pub method: String,
    pub path: String,
    pub status: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cardinality: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cloud: Option<String>,
    /// The VM that a call to oned acts on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<VmId>,
}

impl Lab {
    /// Sends a request to the lab's daemon, and waits for its answer.
    pub fn ask<T: DeserializeOwned>(&self, request: Request) -> anyhow::Result<T> {
        self.channel()?.ask(&request, LIMIT)
    }
}
