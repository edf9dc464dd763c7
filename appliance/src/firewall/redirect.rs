//! Sends what a VM addresses to its first controller on to the one that has taken over.
//!
//! An NFS mount, slurmd and every running job keep the address that they began with. No address can move between VMs
//! that an ordinary user owns, so each VM translates it.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use oneburst_model::{VmId, channel};
use serde::{Deserialize, Serialize};

use super::netlink::Netlink;
use super::run_nft;
use crate::Result;

const TABLE: &str = "oneburst-redirect";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Redirect {
    /// The address by which this VM's programs know the controller.
    pub known: Ipv4Addr,
    pub primary: VmId,
    pub actual: Ipv4Addr,
    /// The address of the primary before this one.
    pub former: Ipv4Addr,
}

impl Redirect {
    /// Linux keeps a connection's translation, and NFS reconnects from the same port. So each primary's connections are
    /// tracked in a zone of their own. The agent's port is left alone, since the agent calls each VM as what it is.
    fn script(&self) -> String {
        let Self { known, actual, former, primary } = *self;
        let (zone, port) = (primary.0 % u32::from(u16::MAX) + 1, channel::PORT);
        let deposed = BTreeSet::from([known, former]).into_iter().filter(|address| *address != actual);
        let fence: String = deposed.map(|address| format!("ip saddr {address} tcp sport != {port} drop; ")).collect();
        format!(
            "table inet {TABLE} {{}}\n\
             delete table inet {TABLE}\n\
             table inet {TABLE} {{\n\
               chain incoming {{ type filter hook prerouting priority raw; {fence}ip saddr {actual} ct zone set {zone}; }}\n\
               chain outgoing {{ type filter hook output priority raw; ip daddr {{ {known}, {actual} }} ct zone set {zone}; }}\n\
               chain translate {{ type nat hook output priority -100; tcp dport {port} return; ip daddr {known} dnat ip to {actual}; }}\n\
             }}\n"
        )
    }
}

/// This VM's redirect. It stays in force when this is dropped.
#[derive(Default)]
pub struct Redirection {
    loaded: Option<Redirect>,
    netlink: Netlink,
}

impl Redirection {
    /// It is cheap when that is in force already, and loads it again if another program has flushed it.
    pub async fn set(&mut self, redirect: Redirect) -> Result<()> {
        let has_never_moved = redirect.former == redirect.actual && redirect.known == redirect.actual;
        if !has_never_moved && (self.loaded != Some(redirect) || !self.netlink.has_table(TABLE)) {
            run_nft(&redirect.script()).await?;
            self.loaded = Some(redirect);
        }
        Ok(())
    }
}
