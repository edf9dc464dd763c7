//! A VM's firewall: one nftables table that drops what comes from outside the cluster.
//!
//! The rules change only with the configuration, and `nft` loads them. The members, which are the addresses of the
//! cluster's own machines, change on every VM at every join. They are kept in two sets, which are updated through
//! netlink so that a join starts no process on the other VMs.

mod netlink;
mod redirect;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use nix::net::if_::InterfaceFlags;
use oneburst_cluster::Allowed;
use oneburst_model::channel;
use oneburst_model::program::{USUAL_LIMIT, command};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};
use netlink::{IPV4_SET, IPV6_SET, Netlink, TABLE};
pub use redirect::{Redirect, Redirection};

const NFT: &str = "/usr/sbin/nft";
const SSH_PORT: u16 = 22;

pub type Members = BTreeSet<IpAddr>;

/// What a VM accepts from machines that are not members, besides SSH and the replies to its own requests.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    /// The TCP ports of the cluster's own services.
    pub service_ports: Vec<u16>,
    /// From the cluster file.
    pub allow: Vec<Allowed>,
    /// The addresses of the workers that have been given up. They reach only the controller's agent, which tells them so.
    #[serde(skip)]
    pub fenced: BTreeSet<Ipv4Addr>,
}

impl Rules {
    /// A script for `nft`, which replaces the rules in one transaction and keeps the members.
    fn script(&self) -> String {
        let mut accepted = vec![
            "iif lo".to_owned(),
            format!("ip saddr @{IPV4_SET}"),
            format!("ip6 saddr @{IPV6_SET}"),
            "ct state established,related".to_owned(),
            // Linux tracks connections only from the first rule on, so it does not know the answer to a call that was
            // under way then. No such packet can open a connection.
            "tcp flags & (syn | ack) != syn".to_owned(),
            // IPv6 finds its neighbours and routers by ICMP.
            "meta l4proto { icmp, ipv6-icmp }".to_owned(),
            // A DHCP server's answer does not come from the address that was asked.
            "meta nfproto ipv4 udp sport 67 udp dport 68".to_owned(),
            "meta nfproto ipv6 udp sport 547 udp dport 546".to_owned(),
        ];
        accepted.extend([SSH_PORT].iter().chain(&self.service_ports).map(|port| format!("tcp dport {port}")));
        for allowed in &self.allow {
            match allowed {
                Allowed::Ports { .. } => accepted.extend(["tcp", "udp"].map(|kind| format!("{kind} dport {allowed}"))),
                Allowed::Network { address: IpAddr::V4(_), .. } => accepted.push(format!("ip saddr {allowed}")),
                Allowed::Network { address: IpAddr::V6(_), .. } => accepted.push(format!("ip6 saddr {allowed}")),
                Allowed::All => accepted.push(String::new()),
            }
        }
        // Dropping, unlike rejecting, lets TCP's own retry succeed for a member that is added a moment late.
        let mut script = format!(
            "add table inet {TABLE}\n\
             add set inet {TABLE} {IPV4_SET} {{ type ipv4_addr; }}\n\
             add set inet {TABLE} {IPV6_SET} {{ type ipv6_addr; }}\n\
             add chain inet {TABLE} input {{ type filter hook input priority 0; policy drop; }}\n\
             flush chain inet {TABLE} input\n"
        );
        // These come first, so that they cut open connections too.
        let dropped =
            self.fenced.iter().map(|address| format!("ip saddr {address} tcp dport != {} drop", channel::PORT));
        for rule in dropped.chain(accepted.into_iter().map(|condition| condition + " accept")) {
            writeln!(script, "add rule inet {TABLE} input {rule}").expect("a string takes any text");
        }
        script
    }
}

/// This VM's firewall. It stays in force when this is dropped.
#[derive(Default)]
pub struct Firewall {
    /// The rules that this has loaded.
    loaded: Option<Rules>,
    members: Members,
    /// Whether the kernel's sets hold just `members`. They may have others from an agent that ran before.
    is_in_step: bool,
    netlink: Netlink,
}

impl Firewall {
    /// Puts the rules in force, or with `None` takes the firewall away. It is cheap when they already are, and loads
    /// them again if another program has flushed them.
    pub async fn set_rules(&mut self, rules: Option<&Rules>) -> Result<()> {
        let exists = self.netlink.has_table(TABLE);
        let Some(rules) = rules else {
            self.loaded = None;
            return if exists { run_nft(&format!("delete table inet {TABLE}\n")).await } else { Ok(()) };
        };
        if exists && self.loaded.as_ref() == Some(rules) {
            return Ok(());
        }
        self.loaded = None;
        run_nft(&rules.script()).await?;
        self.netlink.add(self.members.iter().copied()).map_err(Error::on("add members to", "the firewall"))?;
        self.loaded = Some(rules.clone());
        self.is_in_step = !exists;
        Ok(())
    }

    /// Lets these addresses in, besides those that are members already.
    pub fn add_members(&mut self, addresses: &Members) -> Result<()> {
        let new: Vec<_> = addresses.difference(&self.members).copied().collect();
        if self.loaded.is_some() {
            self.netlink.add(new.iter().copied()).map_err(Error::on("add members to", "the firewall"))?;
        }
        self.members.extend(new);
        Ok(())
    }

    /// Lets just these addresses in. Connections that are open stay open.
    pub fn set_members(&mut self, members: &Members) -> Result<()> {
        if self.is_in_step && self.members.is_subset(members) {
            return self.add_members(members);
        }
        self.members.clone_from(members);
        self.is_in_step = false;
        if self.loaded.is_some() {
            self.netlink.replace(members.iter().copied()).map_err(Error::on("set the members of", "the firewall"))?;
            self.is_in_step = true;
        }
        Ok(())
    }
}

pub async fn run_nft(script: &str) -> Result<()> {
    if !Path::new(NFT).exists() {
        return Err(Error::Unfit(format!(
            "the firewall needs {NFT}: install the package nftables in the image, or set `allow = \"all\"` under \
             [firewall] to do without"
        )));
    }
    let ran =
        oneburst_model::program::run_with_input(command(NFT).args(["--file", "-"]), script.as_bytes(), USUAL_LIMIT)
            .await;
    ran.map(drop).map_err(Error::running("loading the firewall with nft"))
}

/// The addresses that other machines may see this one's packets come from. MPI uses every NIC that it finds. Bridges
/// are left out, since those of container runtimes have the same private address on every machine.
pub fn own_addresses() -> Members {
    let address = |interface: nix::ifaddrs::InterfaceAddress| {
        let address = interface.address.filter(|_| !interface.flags.contains(InterfaceFlags::IFF_LOOPBACK))?;
        let ipv4 = address.as_sockaddr_in().map(|ipv4| IpAddr::V4(ipv4.ip()));
        let ipv6 = address.as_sockaddr_in6().map(|ipv6| ipv6.ip()).filter(|ipv6| !ipv6.is_unicast_link_local());
        let is_bridge = || Path::new("/sys/class/net").join(&interface.interface_name).join("bridge").exists();
        ipv4.or(ipv6.map(IpAddr::V6)).filter(|_| !is_bridge())
    };
    nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(address).collect()
}
