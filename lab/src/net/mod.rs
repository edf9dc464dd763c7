//! The lab's network: a bridge in a namespace with no way out, and a veth from it to each VM.

mod netlink;

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use nix::net::if_::if_nametoindex;
use nix::sched::{CloneFlags, unshare};

use netlink::{Mac, Netlink, Peer};

/// The bridge's address, where OneGate listens. Every lab has the same, as no two ever meet.
pub const GATE: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
/// A bridge takes 1,023 ports, so a larger network could not be filled.
pub const PREFIX: u8 = 22;
pub const NIC: &str = "eth0";
pub const BRIDGE_NAME: &str = "lab0";

const LOOPBACK: u32 = 1;
/// Clear of the tunnel devices that some kernels put in every new namespace.
const BRIDGE: u32 = 100;

/// The host limits the learned neighbours of all namespaces together, by default to 1,024, which a few hundred VMs
/// would overrun. Permanent entries do not count, so this many addresses get one everywhere. The rest use ARP.
const KNOWN_NEIGHBOURS: u32 = 320;

/// Moves the caller, which must have no other threads yet, to a new namespace that holds only the bridge.
pub fn isolate() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
    let hub = Netlink::open()?;
    hub.add_bridge(BRIDGE, BRIDGE_NAME, mac(GATE)).context("cannot make a bridge; does the kernel have `bridge`?")?;
    configure(&hub, BRIDGE, GATE).context("cannot set up the bridge")
}

/// The bridge's end of one VM's veth. It goes away with the VM's namespace.
#[derive(Clone, Copy)]
pub struct Port(u32);

impl Port {
    /// A dead VM's port lingers for a moment, so each boot takes a new one.
    pub fn of_boot(number: u32) -> Self {
        Self(BRIDGE + 1 + number)
    }

    /// Moves the calling thread from the bridge's namespace to a new one, which has `address` on this port.
    pub fn plug_in(self, address: Ipv4Addr) -> Result<()> {
        let hub = Netlink::open()?;
        unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
        let namespace = File::open("/proc/thread-self/ns/net")?;
        hub.add_veth(self.0, BRIDGE, &Peer { name: NIC, mac: mac(address), namespace: namespace.as_fd() })
            .context("cannot add a port to the bridge; does the kernel have `veth`?")?;
        hub.disable_ipv6_address(self.0)?;
        hub.set_up(self.0, true)?;
        configure(&Netlink::open()?, if_nametoindex(NIC)?, address).context("cannot set up the VM's network")
    }

    pub fn set_plugged(self, is_plugged: bool) -> Result<()> {
        Ok(Netlink::open()?.set_up(self.0, is_plugged)?)
    }
}

fn configure(netlink: &Netlink, link: u32, address: Ipv4Addr) -> std::io::Result<()> {
    netlink.set_up(LOOPBACK, true)?;
    // IPv6's greetings are flooded to every port, which grows with the square of the number of VMs.
    netlink.disable_ipv6_address(link)?;
    netlink.add_address(link, address, PREFIX)?;
    netlink.set_up(link, true)?;
    let known = (0..KNOWN_NEIGHBOURS).map(|offset| Ipv4Addr::from_bits(GATE.to_bits() + offset));
    known
        .filter(|other| *other != address)
        .try_for_each(|other| netlink.add_permanent_neighbour(link, other, mac(other)))
}

/// As OpenNebula derives it.
fn mac(address: Ipv4Addr) -> Mac {
    let [a, b, c, d] = address.octets();
    [2, 0, a, b, c, d]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mac_is_the_one_that_opennebula_gives_with_that_address() {
        assert_eq!(mac(Ipv4Addr::new(192, 0, 2, 38)), [0x02, 0x00, 0xc0, 0x00, 0x02, 0x26]);
    }
}
