//! What the emulator tells its administrator.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;
use std::time::Duration;

use oneburst_model::{ServiceId, VmId, VmState};
use oneburst_onegate::ServiceState;
use serde::{Deserialize, Serialize};

use super::Size;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceInfo {
    pub id: ServiceId,
    pub name: String,
    pub state: ServiceState,
    /// Whether OneFlow would notice a VM that dies. A real one does not tell.
    pub watched: bool,
    pub roles: Vec<RoleInfo>,
}

impl ServiceInfo {
    pub fn role(&self, name: &str) -> Option<&RoleInfo> {
        self.roles.iter().find(|role| role.name == name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoleInfo {
    pub name: String,
    pub state: ServiceState,
    pub cardinality: u32,
    /// Oldest first, with the dead VMs that OneFlow has not noticed.
    pub nodes: Vec<NodeInfo>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeInfo {
    pub id: VmId,
    /// The name that the VM was created with.
    pub name: String,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct VmInfo {
    pub id: VmId,
    pub service: Option<ServiceId>,
    /// For a VM outside any service, its `ROLE_NAME` if it has one.
    pub role: String,
    pub name: String,
    /// The name that it was created with, which its guest keeps as its host name.
    pub first_name: String,
    pub address: Ipv4Addr,
    pub size: Size,
    /// The ids of its disks' images.
    pub images: Vec<u32>,
    pub state: VmState,
    /// The state as OpenNebula names it, such as `UNKNOWN`.
    pub state_name: String,
    /// Counted from the emulator's start, as in the journal.
    pub created: Duration,
    pub ended: Option<Duration>,
    /// The plain values of its `USER_TEMPLATE`.
    pub attributes: BTreeMap<String, String>,
}

impl fmt::Debug for VmInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VmInfo")
            .field("id", &self.id)
            .field("name", &self.name)
            .field("address", &self.address)
            .field("state", &self.state_name)
            .field("attributes", &self.attributes.keys())
            .finish_non_exhaustive()
    }
}
