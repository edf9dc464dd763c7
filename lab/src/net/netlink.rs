//! The few routing requests that the lab makes of the kernel. Running `ip` for each would cost more than all the rest
//! of a VM's start.

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, sockopt};
use nix::sys::time::TimeVal;

const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_EXCL;
const VETH_INFO_PEER: u16 = 1;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;

pub type Mac = [u8; 6];

/// A socket that acts on the network namespace it was opened in, whichever thread uses it.
pub struct Netlink(OwnedFd);

impl Netlink {
    pub fn open() -> nix::Result<Self> {
        let fd =
            socket::socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute)?;
        socket::setsockopt(&fd, sockopt::ReceiveTimeout, &TimeVal::new(30, 0))?;
        Ok(Self(fd))
    }

    pub fn add_bridge(&self, index: u32, name: &str, mac: Mac) -> nix::Result<()> {
        let kind = attribute(libc::IFLA_LINKINFO, &attribute(libc::IFLA_INFO_KIND, b"bridge"));
        self.request(libc::RTM_NEWLINK, CREATE, &[link(index, None), named(name), hardware(mac), kind])
    }

    /// Adds a port to `bridge`, whose other end is `peer` in another namespace.
    pub fn add_veth(&self, index: u32, bridge: u32, peer: &Peer) -> nix::Result<()> {
        let namespace = attribute(libc::IFLA_NET_NS_FD, &peer.namespace.as_raw_fd().to_ne_bytes());
        let peer = [link(0, None), named(peer.name), hardware(peer.mac), namespace].concat();
        let data = attribute(libc::IFLA_INFO_DATA, &attribute(VETH_INFO_PEER, &peer));
        let kind = attribute(libc::IFLA_LINKINFO, &[attribute(libc::IFLA_INFO_KIND, b"veth"), data].concat());
        let master = attribute(libc::IFLA_MASTER, &bridge.to_ne_bytes());
        self.request(libc::RTM_NEWLINK, CREATE, &[link(index, None), named(&format!("port{index}")), master, kind])
    }

    pub fn set_up(&self, index: u32, up: bool) -> nix::Result<()> {
        self.request(libc::RTM_SETLINK, 0, &[link(index, Some(up))])
    }

    pub fn forgo_ipv6_address(&self, index: u32) -> nix::Result<()> {
        let mode = attribute(IFLA_INET6_ADDR_GEN_MODE, &[IN6_ADDR_GEN_MODE_NONE]);
        let settings = attribute(libc::IFLA_AF_SPEC, &attribute(libc::AF_INET6 as u16, &mode));
        match self.request(libc::RTM_SETLINK, 0, &[link(index, None), settings]) {
            Err(Errno::EAFNOSUPPORT) => Ok(()),
            result => result,
        }
    }

    pub fn add_address(&self, index: u32, address: Ipv4Addr, prefix: u8) -> nix::Result<()> {
        let head = [[libc::AF_INET as u8, prefix, 0, libc::RT_SCOPE_UNIVERSE], index.to_ne_bytes()].concat();
        self.request(libc::RTM_NEWADDR, CREATE, &[head, attribute(libc::IFA_LOCAL, &address.octets())])
    }

    pub fn add_permanent_neighbour(&self, index: u32, address: Ipv4Addr, mac: Mac) -> nix::Result<()> {
        let [state_0, state_1] = libc::NUD_PERMANENT.to_ne_bytes();
        let head = [[libc::AF_INET as u8, 0, 0, 0], index.to_ne_bytes(), [state_0, state_1, 0, 0]].concat();
        let parts = [head, attribute(libc::NDA_DST, &address.octets()), attribute(libc::NDA_LLADDR, &mac)];
        self.request(libc::RTM_NEWNEIGH, libc::NLM_F_CREATE | libc::NLM_F_REPLACE, &parts)
    }

    fn request(&self, kind: u16, flags: i32, parts: &[Vec<u8>]) -> nix::Result<()> {
        socket::send(self.0.as_raw_fd(), &message(kind, flags, &parts.concat()), MsgFlags::empty())?;
        // The answer is a header, a negated errno or 0, and an echo of the request that may be cut off.
        let mut answer = [0; 20];
        if socket::recv(self.0.as_raw_fd(), &mut answer, MsgFlags::empty())? < answer.len() {
            return Err(Errno::EBADMSG);
        }
        let [.., a, b, c, d] = answer;
        match i32::from_ne_bytes([a, b, c, d]) {
            0 => Ok(()),
            negated => Err(Errno::from_raw(-negated)),
        }
    }
}

pub struct Peer<'a> {
    pub name: &'a str,
    pub mac: Mac,
    pub namespace: BorrowedFd<'a>,
}

fn message(kind: u16, flags: i32, body: &[u8]) -> Vec<u8> {
    let flags = (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
    let length = 16 + body.len() as u32;
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat()
}

/// A `struct ifinfomsg`.
fn link(index: u32, up: Option<bool>) -> Vec<u8> {
    let flag = |set: bool| if set { libc::IFF_UP } else { 0 }.to_ne_bytes();
    [[0; 4], index.to_ne_bytes(), flag(up == Some(true)), flag(up.is_some())].concat()
}

fn named(name: &str) -> Vec<u8> {
    attribute(libc::IFLA_IFNAME, &[name.as_bytes(), &[0]].concat())
}

fn hardware(mac: Mac) -> Vec<u8> {
    attribute(libc::IFLA_ADDRESS, &mac)
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attribute_is_padded_but_its_length_leaves_the_padding_out() {
        let bytes = hardware([2, 0, 10, 0, 0, 7]);
        assert_eq!(bytes[..2], 10_u16.to_ne_bytes());
        assert_eq!(bytes[4..], [2, 0, 10, 0, 0, 7, 0, 0]);
    }

    #[test]
    fn the_heads_have_the_sizes_that_the_kernel_expects() {
        assert_eq!(message(0, 0, &[]).len(), size_of::<libc::nlmsghdr>());
        assert_eq!(link(1, Some(true)).len(), 16);
    }
}
