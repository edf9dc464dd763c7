//! The VM's name and addresses.

use std::net::Ipv4Addr;

use nix::net::if_::InterfaceFlags;

use crate::files::{self, PUBLIC};
use crate::{Error, Result};

const HOSTS: &str = "/etc/hosts";
const OURS: &str = "# kept by oneburst";

/// An address of this VM, with the mask of its network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interface {
    pub address: Ipv4Addr,
    pub mask: Ipv4Addr,
}

impl Interface {
    pub fn reaches(self, other: Ipv4Addr) -> bool {
        self.address & self.mask == other & self.mask
    }
}

/// The addresses that are up. There is at least one: Slurm's daemons exit if they start without.
pub fn interfaces() -> Result<Vec<Interface>> {
    let all = nix::ifaddrs::getifaddrs().map_err(Error::on("list", "the network interfaces"))?;
    let up =
        all.filter(|it| it.flags.contains(InterfaceFlags::IFF_UP) && !it.flags.contains(InterfaceFlags::IFF_LOOPBACK));
    let ipv4 = |it: nix::ifaddrs::InterfaceAddress| {
        Some(Interface { address: it.address?.as_sockaddr_in()?.ip(), mask: it.netmask?.as_sockaddr_in()?.ip() })
    };
    let found: Vec<_> = up.filter_map(ipv4).collect();
    if found.is_empty() {
        return Err(Error::Unfit(
            "this VM has no IPv4 address yet; its template needs a NIC and NETWORK=YES".to_owned(),
        ));
    }
    Ok(found)
}

pub fn set_name(name: &str) -> Result<()> {
    nix::unistd::sethostname(name).map_err(Error::on("set the host name", name))?;
    files::write("/etc/hostname", format!("{name}\n"), PUBLIC).map(drop)
}

/// Makes these names resolve with no DNS. Slurm stalls on a host that cannot resolve its own.
pub fn set_addresses(names: &[(Ipv4Addr, &str)]) -> Result<()> {
    let old = std::fs::read(HOSTS).unwrap_or_default();
    files::write(HOSTS, with_addresses(&String::from_utf8_lossy(&old), names), PUBLIC).map(drop)
}

/// Ours come first, so they win over a line that maps the same name to 127.0.1.1.
fn with_addresses(hosts: &str, names: &[(Ipv4Addr, &str)]) -> String {
    let ours = names.iter().map(|(address, name)| format!("{address} {name} {OURS}\n"));
    ours.chain(hosts.lines().filter(|line| !line.ends_with(OURS)).map(|line| format!("{line}\n"))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_address_replaces_ours_and_leaves_the_sites_lines() {
        let first = with_addresses("127.0.0.1 localhost\n10.0.0.9 nas", &[(Ipv4Addr::new(10, 0, 0, 1), "head")]);
        let second = with_addresses(&first, &[(Ipv4Addr::new(10, 0, 0, 2), "head")]);
        assert_eq!(second, "10.0.0.2 head # kept by oneburst\n127.0.0.1 localhost\n10.0.0.9 nas\n");
    }
}
