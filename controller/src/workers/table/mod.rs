//! All that the listener knows of the VMs, and what each is to be told. Nothing here does I/O or reads a clock.
//!
//! `roster` says which VMs belong to the cluster, `names` gives them their names and addresses, and `callers` has the
//! connections and reports of those that have connected since the agent started. `reachability` follows the silent ones.

mod callers;
mod names;
mod reachability;
mod roster;
#[cfg(test)]
pub(super) mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use oneburst_appliance::guest::record::UsersAndMounts;
use oneburst_model::{Moment, VmId};
use oneburst_slurm::NodeName;

use super::{Cluster, FirewallPolicy, News};
use callers::Caller;
pub use callers::{Connection, Desired};
use names::SlurmNode;
pub use names::{Hosts, Revision};
use reachability::Suspect;
pub use roster::Roster;

#[derive(Default)]
pub struct Table {
    roster: Roster,
    callers: BTreeMap<VmId, Caller>,
    /// The latest connection of each VM, from its first instant. Only that one is listened to.
    connections: BTreeMap<VmId, Connection>,
    listening_since: Option<Moment>,
    suspects: BTreeMap<VmId, Suspect>,
    /// The addresses that each VM is to probe.
    witnesses: BTreeMap<VmId, BTreeSet<Ipv4Addr>>,

    /// Every node in Slurm. `None` until Slurm has been read, which is not the same as empty.
    nodes: Option<BTreeMap<NodeName, SlurmNode>>,
    exports: BTreeMap<VmId, Ipv4Addr>,
    policy: Option<FirewallPolicy>,
    cluster: Option<Arc<Cluster>>,
    services: Option<Arc<UsersAndMounts>>,
    /// The names in the controller's hosts file as the agent started.
    earlier_hosts: Hosts,

    /// The revision that VMs are being sent.
    latest: Arc<Revision>,
    /// The last revision that every VM has, but for those in `lagging`.
    everywhere: Arc<Revision>,
    /// VMs that were waited for in vain. They are not waited for again until they have caught up.
    lagging: BTreeSet<VmId>,

    /// Whether the names or the firewall's members may have changed since the last revision.
    is_revision_due: bool,
    news: News,
}

impl Table {
    /// `roster` is the one that the last run of the agent has saved.
    pub fn new(roster: Option<Roster>, earlier_hosts: Hosts) -> Self {
        Self { roster: roster.unwrap_or_default(), earlier_hosts, ..Self::default() }
    }

    pub fn start_listening(&mut self, now: Moment) {
        self.listening_since = Some(now);
        self.news.reports = true;
    }

    pub fn is_listening(&self) -> bool {
        self.listening_since.is_some()
    }

    pub fn set_cluster(&mut self, cluster: Cluster) {
        if self.cluster.as_deref() != Some(&cluster) {
            self.cluster = Some(Arc::new(cluster));
            self.wake_all();
        }
    }

    pub fn set_services(&mut self, services: UsersAndMounts) {
        if self.services.as_deref() != Some(&services) {
            self.services = Some(Arc::new(services));
            self.wake_all();
        }
    }

    pub fn set_policy(&mut self, policy: &FirewallPolicy) {
        if self.policy.as_ref() != Some(policy) {
            self.policy = Some(policy.clone());
            self.is_revision_due = true;
        }
    }

    pub fn set_exports(&mut self, exports: BTreeMap<VmId, Ipv4Addr>) {
        for (vm, connection) in &self.connections {
            if exports.get(vm) != self.exports.get(vm) {
                connection.wake();
            }
        }
        self.is_revision_due |= exports != self.exports;
        self.exports = exports;
    }

    pub fn take_revision_due(&mut self) -> bool {
        std::mem::take(&mut self.is_revision_due)
    }

    pub fn has_news(&self) -> bool {
        self.news != News::default()
    }

    pub fn take_news(&mut self) -> News {
        std::mem::take(&mut self.news)
    }

    /// Has the VM's session send what has changed.
    fn wake(&self, vm: VmId) {
        if let Some(connection) = self.connections.get(&vm) {
            connection.wake();
        }
    }

    fn wake_all(&self) {
        self.connections.values().for_each(Connection::wake);
    }

    pub fn wake_login_nodes(&self) {
        for (vm, member) in &self.roster.members {
            if self.cluster.as_ref().is_some_and(|cluster| cluster.is_login(&member.pool)) {
                self.wake(*vm);
            }
        }
    }
}
