//! The three nftables requests that are too frequent to run `nft` for. The numbers are those of the kernel's
//! `linux/netfilter/nf_tables.h`.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc::{NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NLMSG_ERROR};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};

pub const TABLE: &str = "oneburst";
pub const IPV4_SET: &str = "members4";
pub const IPV6_SET: &str = "members6";

const NFNL_SUBSYS_NFTABLES: u16 = 10;
const NFNL_MSG_BATCH_BEGIN: u16 = 16;
const NFNL_MSG_BATCH_END: u16 = 17;
const NFT_MSG_GETTABLE: u16 = 1;
const NFT_MSG_NEWSETELEM: u16 = 12;
const NFT_MSG_DELSETELEM: u16 = 14;
const NFPROTO_INET: u8 = 1;
const NFTA_TABLE_NAME: u16 = 1;
const NFTA_SET_ELEM_LIST_TABLE: u16 = 1;
const NFTA_SET_ELEM_LIST_SET: u16 = 2;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_LIST_ELEM: u16 = 1;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_DATA_VALUE: u16 = 1;
const NLA_F_NESTED: u16 = 1 << 15;

/// The length of an attribute has 16 bits, and an IPv6 address takes 28 bytes of the one that lists them.
const ADDRESSES_PER_TRANSACTION: usize = 2000;

/// The socket is kept open, since closing one waits for the kernel to free what it has deleted.
#[derive(Default)]
pub struct Netlink(Option<OwnedFd>);

impl Netlink {
    /// False too where the kernel has no nftables, or this process may not use them.
    pub fn has_table(&mut self) -> bool {
        self.request(&message(NFT_MSG_GETTABLE, NLM_F_ACK, &text(NFTA_TABLE_NAME, TABLE))).is_ok()
    }

    pub fn add(&mut self, addresses: impl Iterator<Item = IpAddr>) -> nix::Result<()> {
        let addresses: Vec<_> = addresses.collect();
        addresses.chunks(ADDRESSES_PER_TRANSACTION).try_for_each(|chunk| self.transaction(&additions(chunk)))
    }

    /// Empties the sets and fills them again. No packet sees them empty.
    pub fn replace(&mut self, mut addresses: impl Iterator<Item = IpAddr>) -> nix::Result<()> {
        let first: Vec<_> = addresses.by_ref().take(ADDRESSES_PER_TRANSACTION).collect();
        // A deletion that lists no elements is a flush.
        let flushes = [IPV4_SET, IPV6_SET].map(|set| message(NFT_MSG_DELSETELEM, NLM_F_ACK, &naming(set)));
        self.transaction(&[flushes.concat(), additions(&first)].concat())?;
        self.add(addresses)
    }

    fn transaction(&mut self, messages: &[u8]) -> nix::Result<()> {
        let [high, low] = NFNL_SUBSYS_NFTABLES.to_be_bytes();
        let [begin, end] = [NFNL_MSG_BATCH_BEGIN, NFNL_MSG_BATCH_END].map(|kind| frame(kind, 0, &[0, 0, high, low]));
        self.request(&[&begin, messages, &end].concat())
    }

    /// The kernel has answered by the time that `send` returns, so this never waits.
    fn request(&mut self, bytes: &[u8]) -> nix::Result<()> {
        let open =
            || socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkNetFilter);
        let socket = self.0.take().map_or_else(open, Ok)?;
        let socket = self.0.insert(socket).as_raw_fd();
        send(socket, bytes, MsgFlags::empty())?;

        // Each acknowledgement is a header of 16 bytes and an error number. The rest of a reply is not needed.
        let mut reply = [0; 20];
        let mut outcome = None;
        while recv(socket, &mut reply, MsgFlags::MSG_DONTWAIT).is_ok() {
            let kind = u16::from_ne_bytes([reply[4], reply[5]]);
            let error = i32::from_ne_bytes([reply[16], reply[17], reply[18], reply[19]]);
            if i32::from(kind) == NLMSG_ERROR && outcome.is_none_or(|earlier| earlier == 0) {
                outcome = Some(error);
            }
        }
        match outcome {
            Some(0) => Ok(()),
            Some(error) => Err(Errno::from_raw(-error)),
            None => Err(Errno::ENOMSG),
        }
    }
}

/// A message for each of the two sets that gains an address.
fn additions(addresses: &[IpAddr]) -> Vec<u8> {
    let element = |address: &IpAddr| {
        let value = match address {
            IpAddr::V4(ipv4) => attribute(NFTA_DATA_VALUE, &ipv4.octets()),
            IpAddr::V6(ipv6) => attribute(NFTA_DATA_VALUE, &ipv6.octets()),
        };
        attribute(NFTA_LIST_ELEM | NLA_F_NESTED, &attribute(NFTA_SET_ELEM_KEY | NLA_F_NESTED, &value))
    };
    let (ipv4, ipv6): (Vec<_>, Vec<_>) = addresses.iter().partition(|address| address.is_ipv4());
    let mut messages = Vec::new();
    for (set, addresses) in [(IPV4_SET, ipv4), (IPV6_SET, ipv6)] {
        if !addresses.is_empty() {
            let elements: Vec<_> = addresses.into_iter().flat_map(element).collect();
            let attributes = [naming(set), attribute(NFTA_SET_ELEM_LIST_ELEMENTS | NLA_F_NESTED, &elements)].concat();
            messages.extend(message(NFT_MSG_NEWSETELEM, NLM_F_CREATE | NLM_F_ACK, &attributes));
        }
    }
    messages
}

fn naming(set: &str) -> Vec<u8> {
    [text(NFTA_SET_ELEM_LIST_TABLE, TABLE), text(NFTA_SET_ELEM_LIST_SET, set)].concat()
}

/// An nftables message about a table of the family `inet`.
fn message(kind: u16, flags: i32, attributes: &[u8]) -> Vec<u8> {
    frame(NFNL_SUBSYS_NFTABLES << 8 | kind, flags, &[&[NFPROTO_INET, 0, 0, 0], attributes].concat())
}

/// Puts netlink's header before a payload. Its sequence number and port are left at 0.
fn frame(kind: u16, flags: i32, payload: &[u8]) -> Vec<u8> {
    let length = 16 + payload.len() as u32;
    let flags = (NLM_F_REQUEST | flags) as u16;
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], payload].concat()
}

fn text(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, &[text.as_bytes(), &[0]].concat())
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len() as u16;
    let mut bytes = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}
