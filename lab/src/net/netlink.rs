//! The few routing requests that the lab makes of the kernel. Running `ip` for each would cost more than all the rest
//! of a VM's start.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo,
    LinkMessage,
};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::libc::EAFNOSUPPORT;
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::time::TimeVal;

pub type Mac = [u8; 6];

/// The far end of a veth.
pub struct Peer<'a> {
    pub name: &'a str,
    pub mac: Mac,
    pub namespace: BorrowedFd<'a>,
}

/// A socket that acts on the network namespace it was opened in, whichever thread uses it.
pub struct Netlink(Socket);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let socket = Socket::new(NETLINK_ROUTE)?;
        setsockopt(&socket, sockopt::ReceiveTimeout, &TimeVal::new(30, 0))?;
        Ok(Self(socket))
    }

    pub fn add_bridge(&self, index: u32, name: &str, mac: Mac) -> io::Result<()> {
        let attributes = vec![
            LinkAttribute::IfName(name.to_owned()),
            LinkAttribute::Address(mac.to_vec()),
            LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Bridge)]),
        ];
        self.request(RouteNetlinkMessage::NewLink(link(index, attributes)), NLM_F_CREATE | NLM_F_EXCL)
    }

    /// Adds a port to `bridge`, whose other end is `peer` in another namespace.
    pub fn add_veth(&self, index: u32, bridge: u32, peer: &Peer) -> io::Result<()> {
        let peer_attributes = vec![
            LinkAttribute::IfName(peer.name.to_owned()),
            LinkAttribute::Address(peer.mac.to_vec()),
            LinkAttribute::NetNsFd(peer.namespace.as_raw_fd()),
        ];
        let veth = InfoData::Veth(InfoVeth::Peer(link(0, peer_attributes)));
        let attributes = vec![
            LinkAttribute::IfName(format!("port{index}")),
            LinkAttribute::Controller(bridge),
            LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(veth)]),
        ];
        self.request(RouteNetlinkMessage::NewLink(link(index, attributes)), NLM_F_CREATE | NLM_F_EXCL)
    }

    pub fn set_up(&self, index: u32, is_up: bool) -> io::Result<()> {
        let mut message = link(index, Vec::new());
        message.header.flags.set(LinkFlags::Up, is_up);
        message.header.change_mask = LinkFlags::Up;
        self.request(RouteNetlinkMessage::SetLink(message), 0)
    }

    /// Keeps the kernel from giving the link an IPv6 address of its own accord.
    pub fn disable_ipv6_address(&self, index: u32) -> io::Result<()> {
        let settings = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
        let message = link(index, vec![LinkAttribute::AfSpecUnspec(vec![settings])]);
        match self.request(RouteNetlinkMessage::SetLink(message), 0) {
            Err(error) if error.raw_os_error() == Some(EAFNOSUPPORT) => Ok(()),
            result => result,
        }
    }

    pub fn add_address(&self, index: u32, address: Ipv4Addr, prefix: u8) -> io::Result<()> {
        let mut message = AddressMessage::default();
        message.header.family = AddressFamily::Inet;
        message.header.prefix_len = prefix;
        message.header.index = index;
        message.attributes = vec![AddressAttribute::Local(address.into())];
        self.request(RouteNetlinkMessage::NewAddress(message), NLM_F_CREATE | NLM_F_EXCL)
    }

    pub fn add_permanent_neighbour(&self, index: u32, address: Ipv4Addr, mac: Mac) -> io::Result<()> {
        let mut message = NeighbourMessage::default();
        message.header.family = AddressFamily::Inet;
        message.header.ifindex = index;
        message.header.state = NeighbourState::Permanent;
        message.attributes = vec![
            NeighbourAttribute::Destination(NeighbourAddress::Inet(address)),
            NeighbourAttribute::LinkLayerAddress(mac.to_vec()),
        ];
        self.request(RouteNetlinkMessage::NewNeighbour(message), NLM_F_CREATE | NLM_F_REPLACE)
    }

    /// Sends one request, and waits for the kernel to acknowledge it.
    fn request(&self, request: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
        let mut message = NetlinkMessage::from(request);
        message.header.flags = flags | NLM_F_REQUEST | NLM_F_ACK;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;

        // A refusal quotes the request, and none of these is nearly so long.
        let mut answer = Vec::with_capacity(1024);
        self.0.recv(&mut answer, 0)?;
        match NetlinkMessage::<RouteNetlinkMessage>::deserialize(&answer).map_err(io::Error::other)?.payload {
            NetlinkPayload::Error(acknowledgement) if acknowledgement.code.is_none() => Ok(()),
            NetlinkPayload::Error(refusal) => Err(refusal.to_io()),
            _ => Err(io::Error::other("the kernel's answer is not an acknowledgement")),
        }
    }
}

fn link(index: u32, attributes: Vec<LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message.attributes = attributes;
    message
}
