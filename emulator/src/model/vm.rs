//! oned's record of one VM.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use oneburst_model::{ServiceId, VmId, VmState};
use oneburst_onegate_types::Context;
use tokio::time::Instant;

use super::Attributes;
use crate::{Disk, Settings, Size, VmInfo, VmSpec};

/// The context variables of a NIC that stay empty on a plain IPv4 network.
const UNSET_NIC_VARIABLES: &str = "DNS EXTERNAL GATEWAY IP6 IP6_GATEWAY IP6_METHOD IP6_METRIC IP6_PREFIX_LENGTH \
    IP6_ULA METHOD METRIC MTU NETWORK ROUTES SEARCH_DOMAIN VLAN_ID VROUTER_IP VROUTER_IP6 VROUTER_MANAGEMENT";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Hold,
    Pending,
    Booting,
    Running,
    Unknown,
    BootFailure,
    /// The host has been told to stop the guest.
    Entering(Rest),
    At(Rest),
}

/// The states in which no guest runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    Stopped,
    Suspended,
    Done,
    Poweroff,
    Undeployed,
}

impl Phase {
    pub const DONE: Self = Self::At(Rest::Done);

    /// `STATE`, `LCM_STATE` and the name of whichever says more.
    pub fn on_the_wire(self) -> (i64, i64, &'static str) {
        match self {
            Self::Hold => (2, 0, "HOLD"),
            Self::Pending => (1, 0, "PENDING"),
            Self::Booting => (3, 2, "BOOT"),
            Self::Running => (3, 3, "RUNNING"),
            Self::Unknown => (3, 16, "UNKNOWN"),
            Self::BootFailure => (3, 36, "BOOT_FAILURE"),
            Self::Entering(Rest::Stopped) => (3, 5, "SAVE_STOP"),
            Self::Entering(Rest::Suspended) => (3, 6, "SAVE_SUSPEND"),
            Self::Entering(Rest::Done) => (3, 12, "SHUTDOWN"),
            Self::Entering(Rest::Poweroff) => (3, 18, "SHUTDOWN_POWEROFF"),
            Self::Entering(Rest::Undeployed) => (3, 29, "SHUTDOWN_UNDEPLOY"),
            Self::At(Rest::Stopped) => (4, 0, "STOPPED"),
            Self::At(Rest::Suspended) => (5, 0, "SUSPENDED"),
            Self::At(Rest::Done) => (6, 0, "DONE"),
            Self::At(Rest::Poweroff) => (8, 0, "POWEROFF"),
            Self::At(Rest::Undeployed) => (9, 0, "UNDEPLOYED"),
        }
    }
}

pub struct Vm {
    pub id: VmId,
    pub service: Option<ServiceId>,
    pub role: String,
    pub name: String,
    pub address: Ipv4Addr,
    pub size: Size,
    pub token: String,
    pub disks: Vec<Disk>,
    pub attributes: Attributes,
    pub phase: Phase,
    /// What the template adds to the context.
    pub(super) variables: BTreeMap<String, String>,
    /// When its phase runs out. What happens then depends on the phase.
    pub(super) deadline: Option<Instant>,
    /// The host has a disk for it.
    pub(super) deployed: bool,
    /// Whether the guest is stopping only to be booted again, which oned shows as RUNNING throughout.
    pub(super) rebooting: bool,
    /// Where a boot that fails takes it back to.
    pub(super) resumed_from: Option<Phase>,
    /// Whether the VM's host was last reported lost.
    pub(super) lost: bool,
    /// Counted from the emulator's start.
    pub created: Duration,
    pub ended: Option<Duration>,
}

impl Vm {
    pub fn mac(&self) -> String {
        let [a, b, c, d] = self.address.octets();
        format!("02:00:{a:02x}:{b:02x}:{c:02x}:{d:02x}")
    }

    pub fn context(&self, settings: &Settings) -> Context {
        let mut variables: BTreeMap<String, String> =
            UNSET_NIC_VARIABLES.split_whitespace().map(|name| (format!("ETH0_{name}"), String::new())).collect();
        let mut set = |key: &str, value: &dyn ToString| variables.insert(key.into(), value.to_string());
        set("DISK_ID", &0);
        set("ETH0_IP", &self.address);
        set("ETH0_MAC", &self.mac());
        set("ETH0_MASK", &settings.mask);
        if let Some(gateway) = settings.gateway {
            set("ETH0_GATEWAY", &gateway);
        }
        set("NETWORK", &"YES");
        set("TARGET", &"hda");
        if self.has_token() {
            set("TOKEN", &"YES");
            set("ONEGATE_ENDPOINT", &settings.endpoint);
            set("VMID", &self.id);
        }
        variables.into_iter().chain(self.variables.clone()).collect()
    }

    fn has_token(&self) -> bool {
        self.variables.get("TOKEN").is_none_or(|token| token.eq_ignore_ascii_case("YES"))
    }

    pub(super) fn spec(&self, settings: &Settings) -> VmSpec {
        VmSpec {
            id: self.id,
            role: self.role.clone(),
            name: self.name.clone(),
            address: self.address,
            context: self.context(settings),
            token: self.has_token().then(|| self.token.clone()),
            size: self.size,
            disks: self.disks.clone(),
        }
    }

    pub fn state(&self) -> VmState {
        let (state, lcm_state, _) = self.phase.on_the_wire();
        VmState::from_codes(state, lcm_state)
    }

    pub fn info(&self) -> VmInfo {
        let texts = self.attributes.iter().filter_map(|(key, _)| Some((key.into(), self.attributes.text(key)?.into())));
        VmInfo {
            created: self.created,
            ended: self.ended,
            id: self.id,
            service: self.service,
            role: self.role.clone(),
            name: self.name.clone(),
            address: self.address,
            size: self.size,
            state: self.state(),
            state_name: self.phase.on_the_wire().2.into(),
            attributes: texts.collect(),
        }
    }
}
