//! What OneGate says about a service and its VMs.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use oneburst_model::{ServiceId, VmId, VmState};

use crate::ServiceState;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub id: ServiceId,
    pub name: String,
    pub state: ServiceState,
    pub roles: Vec<Role>,
}

impl Service {
    pub fn role(&self, name: &str) -> Option<&Role> {
        self.roles.iter().find(|role| role.name == name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Role {
    pub name: String,
    /// What OneFlow was asked for. A failed scale or a dead VM makes it differ from the number of live VMs.
    pub cardinality: u32,
    pub state: ServiceState,
    /// Oldest first. Dead VMs stay listed while the service scales or cools down.
    pub members: Vec<Member>,
    /// Entries with no usable id. While there are any, a VM that is not in `members` may still exist.
    pub unreadable: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub id: VmId,
    pub name: Option<String>,
    /// The VM's record, which only the extended view has.
    pub vm: Option<Vm>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Vm {
    pub id: VmId,
    pub name: String,
    pub state: VmState,
    /// See [`VmState::is_in_an_operation`].
    pub is_in_an_operation: bool,
    /// The VM's addresses, in the order of its NICs.
    pub addresses: Vec<IpAddr>,
    /// The VM's `USER_TEMPLATE`, which any VM of the service can write.
    pub attributes: BTreeMap<String, String>,
}

impl Vm {
    /// An attribute's value. Attributes are cleared by emptying them, so an empty one is `None` too.
    pub fn attribute(&self, key: &str) -> Option<&str> {
        self.attributes.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Whether it has `READY=YES`, which outlives a reboot, a poweroff and the VM itself.
    pub fn is_ready(&self) -> bool {
        self.attribute("READY").is_some_and(|value| value.trim() == "YES")
    }

    /// Why the scheduler has not placed it. Only the extended view tells.
    pub fn scheduler_message(&self) -> Option<&str> {
        self.attribute("SCHED_MESSAGE")
    }
}

impl fmt::Debug for Vm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vm")
            .field("id", &self.id)
            .field("name", &self.name)
            .field("state", &self.state)
            .field("addresses", &self.addresses)
            .field("attributes", &self.attributes.keys())
            .finish()
    }
}
