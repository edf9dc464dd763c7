//! oned's record of one VM.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use oneburst_model::{ServiceId, VmId, VmState};
use oneburst_onegate::Context;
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
    /// Its disks are being copied to the host. It is new, or else has been stopped or undeployed.
    Prolog(Option<Rest>),
    PrologFailure(Option<Rest>),
    Booting,
    Running,
    Unknown,
    BootFailure,
    /// The host has been told to stop the guest.
    Entering(Rest),
    /// The guest has stopped, and its disks are being copied off the host.
    Epilog(Rest),
    /// The host has the only current copy of its disks.
    EpilogFailure(Rest),
    At(Rest),
    /// `disk-saveas` of a VM that runs, or else is at that rest.
    SavingDisk(Option<Rest>),
    BackingUp(Option<Rest>),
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

    pub fn rest(self) -> Option<Rest> {
        if let Self::At(rest) = self { Some(rest) } else { None }
    }

    /// In these a terminate is a delete.
    pub fn is_a_failure(self) -> bool {
        matches!(self, Self::PrologFailure(_) | Self::BootFailure | Self::EpilogFailure(_))
    }

    /// `STATE`, `LCM_STATE` and the name of whichever says more.
    pub fn on_the_wire(self) -> (i64, i64, &'static str) {
        match self {
            Self::Hold => (2, 0, "HOLD"),
            Self::Pending => (1, 0, "PENDING"),
            Self::Prolog(None) => (3, 1, "PROLOG"),
            Self::Prolog(Some(Rest::Stopped)) => (3, 9, "PROLOG_RESUME"),
            Self::Prolog(Some(_)) => (3, 31, "PROLOG_UNDEPLOY"),
            Self::PrologFailure(None) => (3, 39, "PROLOG_FAILURE"),
            Self::PrologFailure(Some(Rest::Stopped)) => (3, 49, "PROLOG_RESUME_FAILURE"),
            Self::PrologFailure(Some(_)) => (3, 50, "PROLOG_UNDEPLOY_FAILURE"),
            Self::Epilog(Rest::Stopped) => (3, 10, "EPILOG_STOP"),
            Self::Epilog(Rest::Undeployed) => (3, 30, "EPILOG_UNDEPLOY"),
            Self::Epilog(_) => (3, 11, "EPILOG"),
            Self::EpilogFailure(Rest::Stopped) => (3, 41, "EPILOG_STOP_FAILURE"),
            Self::EpilogFailure(Rest::Undeployed) => (3, 42, "EPILOG_UNDEPLOY_FAILURE"),
            Self::EpilogFailure(_) => (3, 40, "EPILOG_FAILURE"),
            Self::SavingDisk(None) => (3, 26, "HOTPLUG_SAVEAS"),
            Self::SavingDisk(Some(Rest::Suspended)) => (3, 28, "HOTPLUG_SAVEAS_SUSPENDED"),
            Self::SavingDisk(Some(Rest::Undeployed)) => (3, 67, "HOTPLUG_SAVEAS_UNDEPLOYED"),
            Self::SavingDisk(Some(Rest::Stopped)) => (3, 68, "HOTPLUG_SAVEAS_STOPPED"),
            Self::SavingDisk(Some(_)) => (3, 27, "HOTPLUG_SAVEAS_POWEROFF"),
            Self::BackingUp(None) => (3, 69, "BACKUP"),
            Self::BackingUp(Some(_)) => (3, 70, "BACKUP_POWEROFF"),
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
    pub owner: u32,
    pub name: String,
    pub first_name: String,
    pub address: Ipv4Addr,
    pub size: Size,
    pub token: String,
    pub disks: Vec<Disk>,
    pub(super) volatile_mib: Vec<u64>,
    pub attributes: Attributes,
    pub phase: Phase,
    /// What the template adds to the context.
    pub(super) variables: BTreeMap<String, String>,
    /// When its phase runs out. What happens then depends on the phase.
    pub(super) deadline: Option<Instant>,
    /// The id of the host that it has been placed on.
    pub(super) host: u32,
    /// The host has a disk for it.
    pub(super) deployed: bool,
    /// Whether the guest is stopping only to be booted again, which oned shows as RUNNING throughout.
    pub(super) rebooting: bool,
    /// Where a boot that fails takes it back to.
    pub(super) resumed_from: Option<Phase>,
    /// Whether the VM's host was last reported lost.
    pub(super) lost: bool,
    /// How it last gave up its host, if it has. Its disks then went to the front-end, and not into their images.
    pub(super) left_host_as: Option<Rest>,
    /// The `TARGET` of each disk that has one.
    pub(super) targets: Vec<Option<String>>,
    /// The name that each disk's image had when the VM was made, if a user has made that image.
    pub(super) image_names: Vec<Option<String>>,
    /// The number by which its history knows the latest action that stopped it, or 0.
    pub(super) action: u8,
    /// When its latest prolog began and ended, in Unix time, or 0.
    pub prolog: [u64; 2],
    pub epilog: [u64; 2],
    pub backup_config: BTreeMap<String, String>,
    /// Counted from the emulator's start.
    pub created: Duration,
    pub ended: Option<Duration>,
}

impl Vm {
    pub(super) fn has_had_a_host(&self) -> bool {
        self.deployed || self.prolog[0] > 0
    }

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
        if settings.uses_dhcp {
            set("ETH0_METHOD", &"dhcp");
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
            name: self.first_name.clone(),
            address: self.address,
            context: self.context(settings),
            token: self.has_token().then(|| self.token.clone()),
            size: self.size,
            disks: self.disks.clone(),
            volatile_mib: self.volatile_mib.clone(),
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
            first_name: self.first_name.clone(),
            images: self.disks.iter().map(|disk| disk.image).collect(),
            address: self.address,
            size: self.size,
            state: self.state(),
            state_name: self.phase.on_the_wire().2.into(),
            attributes: texts.collect(),
        }
    }
}
