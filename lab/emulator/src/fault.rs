//! The faults that can be switched on.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use oneburst_model::VmId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    GateDown,
    FlowDown,
    GateSlow,
    GateEmpty,
    GateCut,
    NoCapacity,
    NoLease,
    BootFailure,
    ShutdownIgnored,
    TerminateFails,
    ScaleUnanswered,
    ActionUnanswered,
    CopyFails,
    CopyBackFails,
    SlowCopy,
    Election,
    NamesRace,
}

impl Fault {
    pub const ALL: [Self; 17] = [
        Self::GateDown,
        Self::FlowDown,
        Self::GateSlow,
        Self::GateEmpty,
        Self::GateCut,
        Self::NoCapacity,
        Self::NoLease,
        Self::BootFailure,
        Self::ShutdownIgnored,
        Self::TerminateFails,
        Self::ScaleUnanswered,
        Self::ActionUnanswered,
        Self::CopyFails,
        Self::CopyBackFails,
        Self::SlowCopy,
        Self::Election,
        Self::NamesRace,
    ];

    pub fn name(self) -> &'static str {
        self.words().0
    }

    /// One line for a list of faults.
    pub fn description(self) -> &'static str {
        self.words().1
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::GateDown => ("gate-down", "OneGate carries out nothing, and answers 503"),
            Self::FlowDown => ("flow-down", "OneFlow is stopped, and starts afresh when the fault ends"),
            Self::GateSlow => ("gate-slow", "OneGate's answers come late"),
            Self::GateEmpty => ("gate-empty", "OneGate's answers have no body"),
            Self::GateCut => ("gate-cut", "OneGate's answers break off halfway"),
            Self::NoCapacity => ("no-capacity", "No host has room, so new VMs stay pending"),
            Self::NoLease => ("no-lease", "No address is free, so a scale up fails"),
            Self::BootFailure => ("boot-failure", "The hypervisor fails to start VMs"),
            Self::ShutdownIgnored => ("shutdown-ignored", "Guests ignore a request to shut down"),
            Self::TerminateFails => ("terminate-fails", "Terminating a live VM fails on its host, even hard"),
            Self::ScaleUnanswered => ("scale-unanswered", "A scale is carried out, and its answer held back"),
            Self::ActionUnanswered => ("action-unanswered", "A VM action is carried out, and its answer held back"),
            Self::CopyFails => ("copy-fails", "Copies of disks to a host, a new image or a backup fail"),
            Self::CopyBackFails => ("copy-back-fails", "Copies of persistent disks back from a host fail"),
            Self::SlowCopy => ("slow-copy", "No copy of a disk ends until the fault does"),
            Self::Election => ("election", "oned's servers elect a leader, and refuse every call meanwhile"),
            Self::NamesRace => ("names-race", "A VM template may take a name that is in use, as when two come at once"),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no fault {0:?}; choose from {names}", names = Fault::ALL.map(Fault::name).join(", "))]
pub struct UnknownFault(String);

impl FromStr for Fault {
    type Err = UnknownFault;

    fn from_str(name: &str) -> Result<Self, UnknownFault> {
        Self::ALL.into_iter().find(|fault| fault.name() == name).ok_or_else(|| UnknownFault(name.into()))
    }
}

/// The VMs that a fault affects. The default is all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FaultScope {
    /// Only this role: the caller's for the `gate-` faults, otherwise the one that is scaled or acted on.
    pub role: Option<String>,
    /// For `no-capacity` and `no-lease`, how many more VMs fit. One of those that ends makes room for another.
    pub room: u32,
}

impl FaultScope {
    pub fn role(name: &str) -> Self {
        Self { role: Some(name.into()), room: 0 }
    }
}

/// The faults that are on.
#[derive(Default)]
pub(super) struct Faults(Vec<Active>);

struct Active {
    fault: Fault,
    scope: FaultScope,
    /// The VMs that took some of the room.
    admitted: BTreeSet<VmId>,
}

impl Active {
    fn affects(&self, fault: Fault, role: &str) -> bool {
        self.fault == fault && self.scope.role.as_deref().is_none_or(|only| only == role)
    }
}

impl Faults {
    pub fn start(&mut self, fault: Fault, scope: FaultScope) {
        self.0.retain(|active| (active.fault, &active.scope.role) != (fault, &scope.role));
        self.0.push(Active { fault, scope, admitted: BTreeSet::new() });
    }

    /// Whether it was on.
    pub fn end(&mut self, fault: Fault) -> bool {
        self.0.extract_if(.., |active| active.fault == fault).count() > 0
    }

    pub fn list(&self) -> Vec<(Fault, FaultScope)> {
        self.0.iter().map(|active| (active.fault, active.scope.clone())).collect()
    }

    pub fn affects(&self, fault: Fault, role: &str) -> bool {
        self.0.iter().any(|active| active.affects(fault, role))
    }

    /// Whether a VM fits under a shortage.
    pub fn has_room(&self, shortage: Fault, role: &str, id: VmId) -> bool {
        let fits = |limit: &Active| limit.admitted.contains(&id) || limit.admitted.len() < limit.scope.room as usize;
        self.0.iter().filter(|active| active.affects(shortage, role)).all(fits)
    }

    /// Takes room for a VM under a shortage, if there is any.
    pub fn admit(&mut self, shortage: Fault, role: &str, id: VmId) -> bool {
        if !self.has_room(shortage, role, id) {
            return false;
        }
        for limit in self.0.iter_mut().filter(|active| active.affects(shortage, role)) {
            limit.admitted.insert(id);
        }
        true
    }

    pub fn release(&mut self, id: VmId) {
        for active in &mut self.0 {
            active.admitted.remove(&id);
        }
    }
}
