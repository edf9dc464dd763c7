//! The three nftables requests that are too frequent to run `nft` for.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_netfilter::nftables::{
    DataAttribute, ListAttribute, NfTablesMessage, SetElementAttribute, SetElementList, SetElementMessage,
    TableAttribute, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily, NetfilterSubsystem,
};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_NETFILTER;

pub const TABLE: &str = "oneburst";
pub const IPV4_SET: &str = "members4";
pub const IPV6_SET: &str = "members6";

/// The length of an attribute has 16 bits, and an IPv6 address takes 28 bytes of the one that lists them.
const ADDRESSES_PER_TRANSACTION: usize = 2000;

/// The socket is kept open, since closing one waits for the kernel to free what it has deleted.
#[derive(Default)]
pub struct Netlink(Option<Socket>);

impl Netlink {
    /// False too where the kernel has no nftables, or this process may not use them.
    pub fn has_table(&mut self, name: &str) -> bool {
        let table = TableMessage { attributes: vec![TableAttribute::Name(name.to_owned())] };
        self.request(&encode_request(NfTablesMessage::GetTable(table), NLM_F_ACK)).is_ok()
    }

    pub fn add(&mut self, addresses: impl Iterator<Item = IpAddr>) -> io::Result<()> {
        let addresses: Vec<_> = addresses.collect();
        addresses.chunks(ADDRESSES_PER_TRANSACTION).try_for_each(|chunk| self.transaction(&additions(chunk)))
    }

    /// Empties the sets and fills them again. No packet sees them empty.
    pub fn replace(&mut self, mut addresses: impl Iterator<Item = IpAddr>) -> io::Result<()> {
        let first: Vec<_> = addresses.by_ref().take(ADDRESSES_PER_TRANSACTION).collect();
        // A deletion that lists no elements is a flush.
        let flush = |set| encode_request(NfTablesMessage::DeleteSetElement(set_message(set, None)), NLM_F_ACK);
        self.transaction(&[flush(IPV4_SET), flush(IPV6_SET), additions(&first)].concat())?;
        self.add(addresses)
    }

    fn transaction(&mut self, messages: &[u8]) -> io::Result<()> {
        let header =
            NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, u8::from(NetfilterSubsystem::NfTables).into());
        let [begin, end] = [ControlMessage::BatchBegin, ControlMessage::BatchEnd]
            .map(|boundary| encode(header.clone(), NetfilterMessageInner::None(boundary), 0));
        self.request(&[&begin, messages, &end].concat())
    }

    /// Returns the first error among the kernel's answers. Those are there when `send` returns, so this never waits.
    fn request(&mut self, bytes: &[u8]) -> io::Result<()> {
        let socket = self.0.take().map_or_else(|| Socket::new(NETLINK_NETFILTER), Ok)?;
        let socket = self.0.insert(socket);
        socket.set_non_blocking(true)?;
        socket.send(bytes, 0)?;

        let mut acknowledgements = Vec::new();
        while let Ok((reply, _)) = socket.recv_from_full() {
            let reply = NetlinkMessage::<NetfilterMessage>::deserialize(&reply);
            if let Ok(NetlinkMessage { payload: NetlinkPayload::Error(acknowledgement), .. }) = reply {
                acknowledgements.push(acknowledgement);
            }
        }
        match acknowledgements.iter().find(|acknowledgement| acknowledgement.code.is_some()) {
            Some(refusal) => Err(refusal.to_io()),
            None if acknowledgements.is_empty() => Err(io::Error::other("the kernel did not answer")),
            None => Ok(()),
        }
    }
}

/// Encodes a message for each of the two sets that gains an address.
fn additions(addresses: &[IpAddr]) -> Vec<u8> {
    let element = |address: &IpAddr| {
        let octets = match address {
            IpAddr::V4(ipv4) => ipv4.octets().to_vec(),
            IpAddr::V6(ipv6) => ipv6.octets().to_vec(),
        };
        ListAttribute::Element(vec![SetElementAttribute::Key(DataAttribute::Value(octets))])
    };
    let (ipv4, ipv6): (Vec<_>, Vec<_>) = addresses.iter().partition(|address| address.is_ipv4());
    let mut messages = Vec::new();
    for (set, addresses) in [(IPV4_SET, ipv4), (IPV6_SET, ipv6)] {
        if !addresses.is_empty() {
            let elements = SetElementList::Elements(addresses.into_iter().map(element).collect());
            let message = NfTablesMessage::NewSetElement(set_message(set, Some(elements)));
            messages.extend(encode_request(message, NLM_F_CREATE | NLM_F_ACK));
        }
    }
    messages
}

fn set_message(set: &str, elements: Option<SetElementList>) -> SetElementMessage {
    let names = [SetElementList::Table(TABLE.to_owned()), SetElementList::Set(set.to_owned())];
    SetElementMessage { attributes: names.into_iter().chain(elements).collect() }
}

/// Encodes a request about a table of the family `inet`.
fn encode_request(message: NfTablesMessage, flags: u16) -> Vec<u8> {
    encode(NetfilterHeader::new(NetfilterProtoFamily::Inet, 0, 0), NetfilterMessageInner::NfTables(message), flags)
}

fn encode(header: NetfilterHeader, content: NetfilterMessageInner, flags: u16) -> Vec<u8> {
    let mut message = NetlinkMessage::from(NetfilterMessage::new(header, content));
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}
