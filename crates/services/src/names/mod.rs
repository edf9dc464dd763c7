//! Makes every node's name resolve on every VM, forwards and backwards, with no DNS.
//!
//! The controller keeps a [table](table::Table) of names, and each VM has a copy in its `/etc/hosts`, which outlasts an
//! outage of the controller. A worker holds one connection to the controller's feed:
//!
//! | From | Line |
//! |---|---|
//! | The worker, first | `names` and a [`Greeting`], sealed with Munge. It claims a name for the caller's address. |
//! | The controller | An [`Update`] in JSON, after its HMAC under the greeting's key. One comes every few seconds. |
//! | The worker, to each | An empty line, once its `/etc/hosts` has the update. |
//! | The worker, at any time | [`OPEN`], when its slurmd has started and it may take jobs. |
//!
//! An update also has the firewall's rules and members, so a VM lets a new worker in by the time that it has its name.
//!
//! An update says when all other VMs have the caller's name. Until then a new worker takes no job.
//!
//! A new worker need not ask Slurm anything, which would cost it three processes. It greets as a [`Newcomer`], and is
//! refused unless the controller knows that its name is free. The controller then [opens](opener) its node for it.

pub mod follower;
mod opener;
mod own_copy;
mod policy;
mod server;
mod table;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::time::Duration;

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oneburst_appliance::firewall::{Members, Rules};
use oneburst_model::{CpuBind, VmId};
use oneburst_slurm::NodeName;
use serde::{Deserialize, Serialize};

pub use own_copy::OwnCopy;
pub use policy::FirewallPolicy;
pub use server::NameServer;
pub use table::{RegisteredNode, SlurmReading};

type Hosts = BTreeMap<NodeName, Ipv4Addr>;

/// Each side gives the connection up after three of these without a line.
const HEARTBEAT: Duration = Duration::from_secs(5);
const SILENCE_LIMIT: Duration = Duration::from_secs(15);
const OPEN: u8 = b'o';

#[derive(Serialize, Deserialize)]
struct Greeting {
    vm: VmId,
    name: NodeName,
    /// New for each connection. Munge would take a process for every update to every worker.
    key: [u8; 32],
    #[serde(default)]
    newcomer: Option<Newcomer>,
    /// All of the VM's addresses, which the other VMs' firewalls are to let in.
    #[serde(default)]
    addresses: Members,
}

/// A worker that claims its name only if Slurm has no node of that name, and no booking.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Newcomer {
    /// To be set when its node is opened.
    pub cpu_bind: Option<CpuBind>,
}

/// The difference from the last update of this connection. The first has the whole table.
#[derive(Default, Serialize, Deserialize)]
struct Update {
    removed: Vec<NodeName>,
    added: Hosts,
    /// Whether every other VM has the name that the worker claimed.
    claim_is_known: bool,
    /// Whether the controller has opened the worker's node.
    #[serde(default)]
    is_open: bool,
    /// The worker's firewall rules, in every update. `None` for a cluster with no firewall.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    firewall: Option<Rules>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    removed_members: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    added_members: Vec<IpAddr>,
}

impl Update {
    fn between(old: &Hosts, new: &Hosts) -> Self {
        let is_new = |(name, address): &(&NodeName, &Ipv4Addr)| old.get(*name) != Some(*address);
        Self {
            removed: old.keys().filter(|name| !new.contains_key(*name)).cloned().collect(),
            added: new.iter().filter(is_new).map(|(name, address)| (name.clone(), *address)).collect(),
            ..Self::default()
        }
    }

    fn with_members_between(self, old: &Members, new: &Members) -> Self {
        Self {
            removed_members: old.difference(new).copied().collect(),
            added_members: new.difference(old).copied().collect(),
            ..self
        }
    }

    fn apply_to_members(&self, members: &mut Members) {
        for address in &self.removed_members {
            members.remove(address);
        }
        members.extend(&self.added_members);
    }

    fn apply_to(&self, hosts: &mut Hosts) {
        for name in &self.removed {
            hosts.remove(name);
        }
        hosts.extend(self.added.clone());
    }

    /// Any user of the controller could listen on the feed's port while the agent is down, so updates are signed.
    fn signed(&self, key: &[u8; 32]) -> String {
        let json = serde_json::to_string(self).expect("its keys are text");
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), json.as_bytes());
        format!("{} {json}\n", STANDARD.encode(tag))
    }

    fn verified(line: &str, key: &[u8; 32]) -> Option<Self> {
        let (tag, json) = line.split_once(' ')?;
        hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, key), json.as_bytes(), &STANDARD.decode(tag).ok()?).ok()?;
        serde_json::from_str(json).ok()
    }
}

/// Says whether the file has changed.
fn write_hosts(file: &Path, hosts: &Hosts) -> oneburst_appliance::Result<bool> {
    oneburst_appliance::host::set_nodes(file, hosts.iter().map(|(name, address)| (*address, name.as_str())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_hosts(random: &mut fastrand::Rng) -> Hosts {
        let count = random.usize(..8);
        (0..count).map(|_| (format!("n{}", random.u8(..8)).parse().unwrap(), Ipv4Addr::from(random.u32(..4)))).collect()
    }

    #[test]
    fn an_update_turns_any_table_into_any_other() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let (mut old, new) = (random_hosts(&mut random), random_hosts(&mut random));
            let addresses = |hosts: &Hosts| hosts.values().map(|address| IpAddr::V4(*address)).collect::<Members>();
            let mut members = addresses(&old);
            let line = Update::between(&old, &new).with_members_between(&members, &addresses(&new)).signed(&[7; 32]);
            let update = Update::verified(line.trim_end(), &[7; 32]).unwrap();
            update.apply_to(&mut old);
            update.apply_to_members(&mut members);
            assert_eq!((old, members), (new.clone(), addresses(&new)));
        }
    }

    #[test]
    fn an_update_under_another_key_or_with_another_address_is_not_taken() {
        let hosts = Hosts::from([("a".parse().unwrap(), Ipv4Addr::new(10, 0, 0, 1))]);
        let line = Update::between(&Hosts::new(), &hosts).signed(&[7; 32]);
        assert!(Update::verified(line.trim_end(), &[8; 32]).is_none());
        assert!(Update::verified(&line.trim_end().replace("10.0.0.1", "10.0.0.2"), &[7; 32]).is_none());
    }
}
