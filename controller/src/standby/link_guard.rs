//! Keeps the mirror's link to the two controllers' kernels. It carries every secret that the cluster has, and DRBD 8.4
//! neither encrypts it nor looks at who calls.

use std::net::{Ipv4Addr, SocketAddr};

use oneburst_appliance::firewall::run_nft;
use oneburst_appliance::guest::{Error, Result};
use oneburst_model::program::{USUAL_LIMIT, command, run_with_input};
use oneburst_opennebula::direct::names::random_text;
use serde::{Deserialize, Serialize};

use super::drbd::PORT;

const CIPHER: &str = "rfc7539esp(chacha20,poly1305)";
/// A key of 256 bits and a salt of 32, in hexadecimal.
const KEY_DIGITS: usize = 72;

/// The link as one side has it. It holds the keys, so it has no `Debug`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub address: Ipv4Addr,
    key_to: String,
    key_from: String,
}

impl Peer {
    /// With keys that no other link has.
    pub fn new(address: Ipv4Addr) -> Self {
        let key = || (random_text() + &random_text())[..KEY_DIGITS].to_owned();
        Self { address, key_to: key(), key_from: key() }
    }

    /// The same link as the other side has it, whose peer is at `address`.
    pub fn reversed(self, address: Ipv4Addr) -> Self {
        Self { address, key_to: self.key_from, key_from: self.key_to }
    }

    /// This VM's address on the way to the peer. No packet is sent.
    pub fn own_address(&self) -> Result<Ipv4Addr> {
        let find = || {
            let socket = std::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
            socket.connect((self.address, PORT))?;
            match socket.local_addr()? {
                SocketAddr::V4(own) => Ok(*own.ip()),
                SocketAddr::V6(_) => Err(std::io::Error::from(std::io::ErrorKind::AddrNotAvailable)),
            }
        };
        find().map_err(Error::failed(&format!("find a route to {}", self.address)))
    }

    /// Replaces the guard of any earlier link. The keys go by standard input, and so are on no command line.
    pub async fn guard(&self, own: Ipv4Addr) -> Result<()> {
        // `ip` reads no further after a `deleteall`.
        for script in [format!("xfrm state deleteall reqid {PORT}\n"), self.ipsec_script(own)] {
            let loaded = run_with_input(command("ip").args(["-batch", "-"]), script.as_bytes(), USUAL_LIMIT).await;
            loaded.map_err(Error::failed("set up IPsec for the mirror"))?;
        }
        Ok(run_nft(&self.firewall_script()).await?)
    }

    fn ipsec_script(&self, own: Ipv4Addr) -> String {
        let mut script = String::new();
        let ways = [("out", own, self.address, &self.key_to), ("in", self.address, own, &self.key_from)];
        for (way, from, to, key) in ways {
            script += &format!(
                "xfrm state add src {from} dst {to} proto esp spi {PORT} reqid {PORT} mode transport \
                 replay-window 1024 flag esn aead {CIPHER} 0x{key} 128\n"
            );
            for port in ["sport", "dport"] {
                script += &format!(
                    "xfrm policy update src {from} dst {to} proto tcp {port} {PORT} dir {way} \
                     tmpl proto esp reqid {PORT} mode transport\n"
                );
            }
        }
        script
    }

    /// The kernel's own sockets have no user, so the second rule stops only programs.
    fn firewall_script(&self) -> String {
        let peer = self.address;
        format!(
            "table ip oneburst-mirror {{}}\n\
             delete table ip oneburst-mirror\n\
             table ip oneburst-mirror {{\n\
               chain input {{ type filter hook input priority 0; tcp dport {PORT} ip saddr != {peer} drop; }}\n\
               chain output {{ type filter hook output priority 0; ip daddr {peer} tcp dport {PORT} meta skuid != 0 drop; }}\n\
             }}\n"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_sides_have_one_key_for_each_way_and_no_two_links_share_one() {
        let (primary, standby) = (Ipv4Addr::new(10, 0, 0, 2), Ipv4Addr::new(10, 0, 0, 3));
        let states = |peer: &Peer, own| -> std::collections::BTreeSet<_> {
            peer.ipsec_script(own).lines().filter(|line| line.contains("state add")).map(str::to_owned).collect()
        };
        let of_the_standby = Peer::new(primary);
        assert_ne!(of_the_standby.key_to, of_the_standby.key_from);
        assert_eq!(states(&of_the_standby, standby), states(&of_the_standby.clone().reversed(standby), primary));
        assert!(states(&of_the_standby, standby).is_disjoint(&states(&Peer::new(primary), standby)));
    }
}
