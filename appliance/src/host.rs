//! The VM's name and addresses.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;

use nix::ifaddrs::InterfaceAddress;
use nix::net::if_::InterfaceFlags;
use oneburst_onegate::Context;
use procfs::net::RouteEntry;

use crate::files::{self, PUBLIC};
use crate::{Error, Result};

pub const HOSTS: &str = "/etc/hosts";
/// The comments that end oneburst's lines in /etc/hosts: for this VM and the controller, and for the other nodes.
const OWN_MARK: &str = "# kept by oneburst";
const NODE_MARK: &str = "# a node of oneburst";
const SITE_MARK: &str = "# a host of the site, kept by oneburst's agent";

pub type Mac = [u8; 6];

/// An address of this VM, with the mask of its network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interface {
    pub address: Ipv4Addr,
    pub mask: Ipv4Addr,
    pub mac: Option<Mac>,
}

impl Interface {
    pub fn reaches(self, other: Ipv4Addr) -> bool {
        self.address & self.mask == other & self.mask
    }
}

/// The addresses that are up. There is at least one: Slurm's daemons exit if they start without.
pub fn interfaces() -> Result<Vec<Interface>> {
    let all: Vec<_> = nix::ifaddrs::getifaddrs().map_err(Error::on("list", "the network interfaces"))?.collect();
    let is_up = |entry: &&InterfaceAddress| {
        entry.flags.contains(InterfaceFlags::IFF_UP) && !entry.flags.contains(InterfaceFlags::IFF_LOOPBACK)
    };
    let mac_of = |name: &str| {
        all.iter().filter(|entry| entry.interface_name == name).find_map(|entry| entry.address?.as_link_addr()?.addr())
    };
    let ipv4 = |entry: &InterfaceAddress| {
        let (address, mask) = (entry.address?.as_sockaddr_in()?.ip(), entry.netmask?.as_sockaddr_in()?.ip());
        Some(Interface { address, mask, mac: mac_of(&entry.interface_name) })
    };
    let found: Vec<_> = all.iter().filter(is_up).filter_map(ipv4).collect();
    if found.is_empty() {
        return Err(Error::Unfit(
            "this VM has no IPv4 address yet; its template needs a NIC and NETWORK=YES, and a network without addresses a DHCP server".to_owned(),
        ));
    }
    Ok(found)
}

/// The context's NICs in their order, each with the prefix of its variables, such as `ETH0`.
pub fn nics(context: &Context) -> Vec<(String, Mac)> {
    let nic = |(key, value): (&str, &str)| {
        let name = key.strip_suffix("_MAC")?;
        let index: u32 = name.strip_prefix("ETH")?.parse().ok()?;
        let bytes: Option<Vec<_>> = value.trim().split(':').map(|byte| u8::from_str_radix(byte, 16).ok()).collect();
        Some((index, (name.to_owned(), Mac::try_from(bytes?).ok()?)))
    };
    context.iter().filter_map(nic).collect::<BTreeMap<_, _>>().into_values().collect()
}

/// The addresses of the NICs that OpenNebula gave this VM, in their order, whether from the context or from DHCP.
/// Others, such as a container bridge's, are of no use to other VMs, and count only where there is nothing else.
pub fn nic_addresses(interfaces: &[Interface], context: &Context) -> Vec<Ipv4Addr> {
    let on_nic = |(name, mac): (String, Mac)| {
        let given: Option<Ipv4Addr> = context.get(&format!("{name}_IP")).and_then(|address| address.parse().ok());
        let by_address = interfaces.iter().find(|interface| Some(interface.address) == given);
        by_address
            .or_else(|| interfaces.iter().find(|interface| interface.mac == Some(mac)))
            .map(|interface| interface.address)
    };
    let addresses: Vec<_> = nics(context).into_iter().filter_map(on_nic).collect();
    if addresses.is_empty() { interfaces.iter().map(|interface| interface.address).collect() } else { addresses }
}

/// OneGate's address, if it is that of OpenNebula's transparent proxy, which a guest reaches only by an on-link route.
pub fn link_local_gate(context: &Context) -> Option<Ipv4Addr> {
    let (_, rest) = context.get("ONEGATE_ENDPOINT")?.trim().split_once("://")?;
    rest.split([':', '/']).next()?.parse().ok().filter(Ipv4Addr::is_link_local)
}

/// Whether the route that the kernel would take to `address` has no gateway.
pub fn is_on_link(routes: &[RouteEntry], address: Ipv4Addr) -> bool {
    let matching = routes.iter().filter(|route| address & route.mask == route.destination);
    matching.map(|route| (route.mask, route.gateway.is_unspecified())).max().is_some_and(|(_, is_direct)| is_direct)
}

pub fn set_name(name: &str) -> Result<()> {
    nix::unistd::sethostname(name).map_err(Error::on("set the host name", name))?;
    files::write("/etc/hostname", format!("{name}\n"), PUBLIC).map(drop)
}

/// Makes these names resolve with no DNS. Slurm stalls on a host that cannot resolve its own.
pub fn set_addresses(names: &[(Ipv4Addr, &str)]) -> Result<()> {
    replace_lines(Path::new(HOSTS), OWN_MARK, names.iter().copied()).map(drop)
}

/// Makes the names of the cluster's nodes resolve, in place of those given last time. Says whether `file` changed.
pub fn set_nodes<'a>(file: &Path, names: impl Iterator<Item = (Ipv4Addr, &'a str)>) -> Result<bool> {
    replace_lines(file, NODE_MARK, names)
}

/// The names that [`set_nodes`] has left in `file`.
pub fn nodes(file: &Path) -> Vec<(Ipv4Addr, String)> {
    let node = |line: &str| {
        let (address, name) = line.strip_suffix(NODE_MARK)?.trim_end().split_once(' ')?;
        Some((address.parse().ok()?, name.to_owned()))
    };
    String::from_utf8_lossy(&std::fs::read(file).unwrap_or_default()).lines().filter_map(node).collect()
}

/// Makes the names of a site's own hosts resolve on this VM.
pub fn set_site_hosts<'a>(names: impl Iterator<Item = (Ipv4Addr, &'a str)>) -> Result<()> {
    replace_lines(Path::new(HOSTS), SITE_MARK, names).map(drop)
}

fn replace_lines<'a>(file: &Path, mark: &str, names: impl Iterator<Item = (Ipv4Addr, &'a str)>) -> Result<bool> {
    let old = match std::fs::read(file) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
        read => read.map_err(Error::on("read", file))?,
    };
    files::write(file, with_lines(&String::from_utf8_lossy(&old), mark, names), PUBLIC)
}

/// Ours come first, so they win over a line that maps the same name to 127.0.1.1. A node's line goes if this VM's own
/// has its name or address, since a name in two lines resolves to both.
fn with_lines<'a>(hosts: &str, mark: &str, names: impl Iterator<Item = (Ipv4Addr, &'a str)>) -> String {
    let new: Vec<_> = names.map(|(address, name)| format!("{address} {name} {mark}")).collect();
    let lines = || new.iter().map(String::as_str).chain(hosts.lines().filter(|line| !line.ends_with(mark)));
    let own = lines().filter(|line| line.ends_with(OWN_MARK));
    let taken: Vec<_> = own.clone().flat_map(|line| line.split(' ').take(2)).collect();
    let is_free = |line: &&str| !line.split(' ').take(2).any(|word| taken.contains(&word));
    let nodes = lines().filter(|line| line.ends_with(NODE_MARK)).filter(is_free);
    let sites = lines().filter(|line| !line.ends_with(OWN_MARK) && !line.ends_with(NODE_MARK));
    own.chain(nodes).chain(sites).flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(host: u8) -> Ipv4Addr {
        Ipv4Addr::new(10, 0, 0, host)
    }

    #[test]
    fn a_new_address_replaces_ours_and_leaves_the_sites_lines() {
        let first = with_lines("127.0.0.1 localhost\n10.0.0.9 nas", OWN_MARK, [(at(1), "head")].into_iter());
        let second = with_lines(&first, OWN_MARK, [(at(2), "head")].into_iter());
        assert_eq!(second, "10.0.0.2 head # kept by oneburst\n127.0.0.1 localhost\n10.0.0.9 nas\n");
    }

    #[test]
    fn the_nodes_outlast_a_change_of_our_own_lines_but_for_one_with_our_name_or_address() {
        let nodes = [(at(1), "a"), (at(2), "b"), (at(3), "c")];
        let hosts = with_lines("10.0.0.9 nas", NODE_MARK, nodes.into_iter());
        let hosts = with_lines(&hosts, OWN_MARK, [(at(2), "a")].into_iter());
        assert_eq!(hosts, "10.0.0.2 a # kept by oneburst\n10.0.0.3 c # a node of oneburst\n10.0.0.9 nas\n");
    }

    #[test]
    fn a_nic_with_dhcp_counts_beside_a_static_one_and_a_bridge_does_not() {
        let interface = |host, last| Interface { address: at(host), mask: at(0), mac: Some([2, 0, 0, 0, 0, last]) };
        let context = "ETH0_MAC=02:00:00:00:00:0A\nETH0_IP=10.0.0.1\nETH1_MAC=02:00:00:00:00:0b\nETH1_IP=''";
        let interfaces = [interface(3, 12), interface(2, 11), interface(1, 10)];
        assert_eq!(nic_addresses(&interfaces, &Context::parse(context).unwrap()), [at(1), at(2)]);
        assert_eq!(nic_addresses(&interfaces, &Context::default()), [at(3), at(2), at(1)]);
    }

    #[test]
    fn a_default_route_through_a_gateway_does_not_lead_to_a_link_local_address() {
        let route = |destination, gateway, mask| RouteEntry {
            iface: "eth0".to_owned(),
            destination,
            gateway,
            mask,
            flags: 3,
            refcnt: 0,
            in_use: 0,
            metrics: 0,
            mtu: 0,
            window: 0,
            irtt: 0,
        };
        let (gate, any) = (Ipv4Addr::new(169, 254, 16, 9), Ipv4Addr::UNSPECIFIED);
        let default = route(any, at(1), any);
        assert!(!is_on_link(std::slice::from_ref(&default), gate));
        assert!(is_on_link(&[default, route(gate, any, Ipv4Addr::BROADCAST)], gate));
    }
}
