//! What `deploy` tells the controller beside the cluster file.

use std::collections::{BTreeMap, BTreeSet};

use oneburst_model::persistent_state::Upgrade;
use oneburst_model::{CloudName, ServiceId};
use serde::{Deserialize, Serialize};

use crate::{Authority, Cloud, Error};

/// The context variable that holds the [`Tokens`], encoded.
pub const TOKENS_VARIABLE: &str = "ONED_TOKENS";

/// A token for each cloud, which serves the controller until it has made one of its own.
pub type Tokens = BTreeMap<CloudName, String>;

/// It holds no secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deployment {
    pub cluster: ServiceId,
    /// The cluster file's `name`, by which the register is found.
    pub name: String,
    /// The cloud that the controller runs in.
    pub home: CloudName,
    pub clouds: BTreeMap<CloudName, CloudAccess>,
    /// The clouds that `--skip-cloud` has left as they were. A controller forgets its VMs and its token there.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub skipped_clouds: BTreeSet<CloudName>,
    pub vms: VmOptions,
    /// What `start` and `upgrade` need to make the controller again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub controller: Option<ControllerVm>,
    /// For the controller and the login nodes: each network's reservation of addresses, by their ids.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub reservations: BTreeMap<String, BTreeMap<u32, u32>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upgrade: Option<Upgrade>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ControllerVm {
    pub cpus: u32,
    pub memory_mib: u64,
    /// The network on which people log in, by name or id. Login nodes are on it too.
    pub login_network: Option<String>,
    /// The id of the image that it last booted.
    pub image: Option<u32>,
}

impl Deployment {
    /// The context variable that holds it, encoded. A controller that has it uses the direct provider.
    pub const VARIABLE: &str = "ONED_DEPLOYMENT";
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CloudAccess {
    /// oned's address, as the controller reaches it.
    pub endpoint: String,
    pub user: String,
    /// The authority of oned's certificate, in PEM.
    pub authority: Option<String>,
    /// The network that was chosen for a cloud whose table names none.
    pub network: Option<u32>,
}

impl CloudAccess {
    /// Whether both name one user at one address.
    pub fn is_same_account(&self, other: &Self) -> bool {
        self.endpoint == other.endpoint && self.user == other.user
    }

    /// `secret` is a token or the password. Nothing is sent yet.
    pub fn log_in(&self, secret: &str) -> Result<Cloud, Error> {
        let authority = self.authority.as_deref().map(Authority::parse).transpose().map_err(Error::Credentials)?;
        Cloud::with_login(&self.endpoint, &self.user, secret, authority.as_ref())
    }
}

/// The options of `deploy` that shape every VM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VmOptions {
    /// By name or id, for a cloud whose table names none.
    pub image: String,
    pub disk_mib: u64,
    /// For a pool that sets none.
    pub worker_memory_mib: u64,
    pub cpu_model: String,
    /// The fields of the `PCI` attribute that asks for one GPU.
    pub gpu: serde_json::Value,
    /// The pools that boot by UEFI though they have no GPU, and perhaps `controller`.
    pub uefi: Vec<String>,
    pub uefi_firmware: Option<String>,
    pub ssh_key: Option<String>,
}
