//! IP over InfiniBand, and the settings that MPI needs on it.

use std::fmt;
use std::net::Ipv4Addr;
use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::files::{self, PUBLIC, PUBLIC_DIR};
use crate::guest::system::{self, SHORT};
use crate::guest::{Error, Result};

pub const SLURM_SETTINGS: [(&str, &str); 2] = [("MpiDefault", "pmix"), ("PropagateResourceLimitsExcept", "MEMLOCK")];
/// ARPHRD_INFINIBAND. An interface's name depends on udev's rules; its type does not.
const LINK_TYPE: &str = "32";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Subnet {
    network: Ipv4Addr,
    prefix: u8,
}

impl FromStr for Subnet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (address, prefix) = text.split_once('/').unwrap_or((text, "24"));
        match (address.trim().parse::<Ipv4Addr>(), prefix.trim().parse()) {
            (Ok(address), Ok(prefix @ (8 | 16 | 24))) => {
                Ok(Self { network: address & Ipv4Addr::from(u32::MAX << (32 - prefix)), prefix })
            }
            _ => Err(format!("is {text:?}: give a /8, /16 or /24, such as 10.20.0.0/16")),
        }
    }
}

impl TryFrom<String> for Subnet {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Subnet> for String {
    fn from(subnet: Subnet) -> Self {
        subnet.to_string()
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.network, self.prefix)
    }
}

impl Subnet {
    /// A worker's IPoIB address. The host part is that of its Ethernet address.
    pub fn host_for(self, ethernet: Ipv4Addr) -> Ipv4Addr {
        self.network | (ethernet & Ipv4Addr::from(u32::MAX >> self.prefix))
    }

    /// That address with its prefix.
    fn address_for(self, ethernet: Ipv4Addr) -> Result<String> {
        let host_bits = u32::MAX >> self.prefix;
        let host = ethernet.to_bits() & host_bits;
        if host == 0 || host == host_bits {
            let problem = format!("is {self}, in which {ethernet} would be the network or its broadcast: widen it");
            return Err(Error::input("ONEAPP_SLURM_IPOIB_SUBNET", problem));
        }
        Ok(format!("{}/{}", self.host_for(ethernet), self.prefix))
    }
}

/// For logins. Jobs have slurmd's limit, which is none.
pub fn allow_locked_memory() -> Result<()> {
    files::make_dir("/etc/security/limits.d", PUBLIC_DIR)?;
    let limits = "* - memlock unlimited\nroot - memlock unlimited\n";
    Ok(files::write("/etc/security/limits.d/90-oneburst.conf", limits, PUBLIC).map(drop)?)
}

pub async fn bring_up(subnet: Subnet, ethernet: Ipv4Addr) -> Result<()> {
    let (address, interfaces) = (subnet.address_for(ethernet)?, Path::new("/sys/class/net"));
    allow_locked_memory()?;
    let has_adapter = std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut all| all.next().is_some());
    if has_adapter && first_interface(interfaces).is_none() {
        let mut modprobe = system::unconfined(system::find("modprobe", "kmod")?).await;
        system::run("load the IPoIB driver", modprobe.arg("ib_ipoib"), SHORT).await?;
    }
    let interface = first_interface(interfaces).ok_or_else(|| {
        let problem = "is set, and this VM has no InfiniBand interface: pass an adapter through in its VM template";
        Error::input("ONEAPP_SLURM_INFINIBAND_ENABLE", problem)
    })?;
    for args in [["address", "replace", &address, "dev", &interface], ["link", "set", "up", "dev", &interface]] {
        let mut ip = system::unconfined(system::find("ip", "iproute2")?).await;
        system::run(&format!("give {interface} the address {address}"), ip.args(args), SHORT).await?;
    }
    Ok(())
}

fn first_interface(interfaces: &Path) -> Option<String> {
    let all = std::fs::read_dir(interfaces).ok()?.filter_map(Result::ok);
    let infiniband = all.filter(|entry| system::read(entry.path().join("type")).trim() == LINK_TYPE);
    infiniband.filter_map(|entry| entry.file_name().into_string().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(subnet: &str, ethernet: &str) -> Option<String> {
        subnet.parse::<Subnet>().ok()?.address_for(ethernet.parse().unwrap()).ok()
    }

    #[test]
    fn the_host_part_comes_from_the_ethernet_address() {
        assert_eq!(address("10.9.0.0/24", "192.168.3.77").unwrap(), "10.9.0.77/24");
        assert_eq!(address("10.9.0.0/16", "192.168.3.0").unwrap(), "10.9.3.0/16");
        assert_eq!(address("10.0.0.0 / 8", "192.168.3.77").unwrap(), "10.168.3.77/8");
        assert_eq!(address("10.9.8.7", "192.168.3.77").unwrap(), "10.9.8.77/24");
    }

    #[test]
    fn other_prefixes_and_the_two_reserved_addresses_are_refused() {
        for (subnet, ethernet) in [
            ("10.9.0.0/20", "1.1.1.1"),
            ("fd00::/8", "1.1.1.1"),
            ("10.9.0.0", "1.1.1.0"),
            ("10.9.0.0/16", "1.1.255.255"),
        ] {
            assert_eq!(address(subnet, ethernet), None, "{subnet} {ethernet}");
        }
    }

    #[test]
    fn the_interface_is_found_by_its_type() {
        let net = tempfile::tempdir().unwrap();
        for (name, kind) in [("eth0", "1\n"), ("ibp7s0", "32\n"), ("ibp6s0", "32\n")] {
            std::fs::create_dir(net.path().join(name)).unwrap();
            std::fs::write(net.path().join(name).join("type"), kind).unwrap();
        }
        assert_eq!(first_interface(net.path()).unwrap(), "ibp6s0");
    }
}
