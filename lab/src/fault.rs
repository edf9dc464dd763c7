//! Every fault that the lab has: the emulator's, and its own, which act inside VMs or on the calls to oned.

use std::collections::BTreeSet;
use std::str::FromStr;

use oneburst_model::CONTROLLER_ROLE;
use serde::{Deserialize, Serialize};

use crate::vm::Conditions;
use crate::vm::site_host::STATIC_NODE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    Cloud(oneburst_emulator::Fault),
    Guest(GuestFault),
    Oned(OnedFault),
}

/// What only the direct provider meets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OnedFault {
    NoQuota,
    RequestLate,
    Locked,
    ShortTokens,
    TokensRevoked,
    Strangers,
}

const ONED_FAULTS: [(OnedFault, &str, &str); 6] = [
    (OnedFault::NoQuota, "no-quota", "The account's quota allows no more VMs"),
    (OnedFault::RequestLate, "request-late", "A request for a VM times out, and is carried out when the fault ends"),
    (OnedFault::Locked, "locked", "The workers that exist are locked"),
    (OnedFault::ShortTokens, "short-tokens", "Tokens that are made meanwhile last a minute"),
    (OnedFault::TokensRevoked, "tokens-revoked", "Every token of the account is revoked, once"),
    (OnedFault::Strangers, "strangers", "Other VMs get names like the cluster's; `off` fails if one was touched"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum GuestFault {
    BootHang,
    ClockSkew,
    NoToken,
    GpuDriver,
    GpuLost,
    GpuEcc,
    ControllerLate,
    PortClosed,
    NetworkCut,
    DiskFull,
    HomeFull,
}

const GUEST_FAULTS: [(GuestFault, &str, &str); 11] = [
    (GuestFault::BootHang, "boot-hang", "VMs that boot meanwhile run, but never start their agent"),
    (GuestFault::ClockSkew, "clock-skew", "Workers that boot meanwhile are an hour ahead"),
    (GuestFault::NoToken, "no-token", "VMs that boot meanwhile get no token for OneGate or for the controller"),
    (GuestFault::GpuDriver, "gpu-driver", "NVML fails to initialise"),
    (GuestFault::GpuLost, "gpu-lost", "Each VM loses its first GPU, until it boots again"),
    (GuestFault::GpuEcc, "gpu-ecc", "Each VM's first GPU gets an uncorrected memory error, until it boots again"),
    (GuestFault::ControllerLate, "controller-late", "A controller that boots meanwhile starts its agent afterwards"),
    (GuestFault::PortClosed, "port-closed", "The controller refuses workers on port 6817"),
    (GuestFault::NetworkCut, "network-cut", "Every packet to or from a VM is lost"),
    (GuestFault::DiskFull, "disk-full", "The controller's disk has no room left"),
    (GuestFault::HomeFull, "home-full", "/home has no room left"),
];

impl Fault {
    /// Each fault with its name and what it does.
    pub fn all() -> impl Iterator<Item = (Self, &'static str, &'static str)> {
        let cloud = oneburst_emulator::Fault::ALL.map(|fault| (Self::Cloud(fault), fault.name(), fault.description()));
        let guest = GUEST_FAULTS.map(|(fault, name, effect)| (Self::Guest(fault), name, effect));
        cloud.into_iter().chain(guest).chain(ONED_FAULTS.map(|(fault, name, effect)| (Self::Oned(fault), name, effect)))
    }
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        Self::all().find(|(_, name, _)| *name == typed).map(|(fault, ..)| fault).ok_or_else(|| {
            let names: Vec<_> = Self::all().map(|(_, name, _)| name).collect();
            format!("there is no such fault; choose from {}", names.join(", "))
        })
    }
}

/// A fault, and whom it affects.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScopedFault {
    pub fault: Fault,
    pub role: Option<String>,
    pub cloud: Option<String>,
    pub room: u32,
}

impl FromStr for ScopedFault {
    type Err = String;

    /// `NAME` or `NAME=POOL`.
    fn from_str(typed: &str) -> Result<Self, String> {
        let (name, role) = typed.split_once('=').map_or((typed, None), |(name, role)| (name, Some(role.to_owned())));
        Ok(Self { fault: name.parse()?, role, cloud: None, room: 0 })
    }
}

/// The lab's own faults that are on.
#[derive(Default)]
pub struct GuestFaults(BTreeSet<(GuestFault, Option<String>)>);

impl GuestFaults {
    pub fn start(&mut self, fault: GuestFault, role: Option<String>) -> anyhow::Result<()> {
        let possible = role.as_deref().is_none_or(|role| can_affect(fault, role));
        anyhow::ensure!(
            possible,
            "that fault does nothing to the VMs of {}: leave out --pool",
            role.unwrap_or_default()
        );
        self.0.insert((fault, role));
        Ok(())
    }

    pub fn end(&mut self, fault: GuestFault) {
        self.0.retain(|(on, _)| *on != fault);
    }

    pub fn affects(&self, fault: GuestFault, role: &str) -> bool {
        let covers = |only: &Option<String>| only.as_deref().is_none_or(|only| only == role);
        can_affect(fault, role) && self.0.iter().any(|(on, only)| *on == fault && covers(only))
    }

    /// What holds now for a VM of `role`, which may have booted under `boot-hang`.
    pub fn conditions(&self, role: &str, hung: bool) -> Conditions {
        Conditions {
            agent_held: hung || self.affects(GuestFault::ControllerLate, role),
            port_closed: self.affects(GuestFault::PortClosed, role),
            network_cut: self.affects(GuestFault::NetworkCut, role),
            cut: None,
            driver_broken: self.affects(GuestFault::GpuDriver, role),
            gpu_lost: self.affects(GuestFault::GpuLost, role),
            gpu_ecc: self.affects(GuestFault::GpuEcc, role),
        }
    }
}

fn can_affect(fault: GuestFault, role: &str) -> bool {
    match fault {
        _ if role == STATIC_NODE => false,
        GuestFault::ControllerLate | GuestFault::PortClosed | GuestFault::DiskFull | GuestFault::HomeFull => {
            role == CONTROLLER_ROLE
        }
        GuestFault::ClockSkew | GuestFault::GpuDriver | GuestFault::GpuLost | GuestFault::GpuEcc => {
            role != CONTROLLER_ROLE
        }
        GuestFault::BootHang | GuestFault::NoToken | GuestFault::NetworkCut => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_stands_for_its_own_fault() {
        for (fault, name, _) in Fault::all() {
            assert_eq!(name.parse(), Ok(fault));
        }
        assert!("gate-dwon".parse::<Fault>().unwrap_err().contains("gate-down"));
    }

    #[test]
    fn a_fault_for_one_pool_spares_the_others() {
        let mut faults = GuestFaults::default();
        faults.start(GuestFault::BootHang, Some("gpu".to_owned())).unwrap();
        assert!(faults.affects(GuestFault::BootHang, "gpu"));
        assert!(!faults.affects(GuestFault::BootHang, "worker"));
        faults.end(GuestFault::BootHang);
        assert!(!faults.affects(GuestFault::BootHang, "gpu"));
    }

    #[test]
    fn a_late_controller_holds_no_worker_back_and_a_hung_vm_stays_hung() {
        let mut faults = GuestFaults::default();
        faults.start(GuestFault::ControllerLate, None).unwrap();
        assert!(faults.conditions("controller", false).agent_held);
        assert!(!faults.conditions("worker", false).agent_held);
        faults.end(GuestFault::ControllerLate);
        assert!(!faults.conditions("controller", false).agent_held);
        assert!(faults.conditions("worker", true).agent_held);
    }

    #[test]
    fn a_fault_that_could_affect_nobody_is_refused() {
        assert!(GuestFaults::default().start(GuestFault::PortClosed, Some("worker".to_owned())).is_err());
    }
}
