//! A cut in the network between one VM and some of the others.

use std::net::Ipv4Addr;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::net::{GATE, NIC};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Party {
    /// The newest other controller
    Peer,
    /// oned and OneGate
    Cloud,
    /// Every other VM
    Workers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Way {
    Both,
    /// Only what is sent to the VM is lost
    In,
    /// Only what it sends is lost
    Out,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cut {
    peer: Ipv4Addr,
    from_peer: bool,
    from_cloud: bool,
    from_workers: bool,
    way: Way,
}

impl Cut {
    pub fn new(parties: &[Party], way: Way, peer: Option<Ipv4Addr>) -> Self {
        let [from_peer, from_cloud, from_workers] =
            [Party::Peer, Party::Cloud, Party::Workers].map(|it| parties.contains(&it));
        Self { peer: peer.unwrap_or(Ipv4Addr::UNSPECIFIED), from_peer, from_cloud, from_workers, way }
    }

    pub fn hits(self, address: Ipv4Addr) -> bool {
        match address {
            GATE => self.from_cloud,
            _ if address == self.peer => self.from_peer,
            _ => self.from_workers,
        }
    }

    /// For `nft`. They see a packet as it is on the wire, whatever the VM translates.
    pub fn chains(self) -> String {
        let verdict = |is_cut| if is_cut { "drop" } else { "accept" };
        let [peer, cloud, workers] = [self.from_peer, self.from_cloud, self.from_workers].map(verdict);
        let hooks =
            [(Way::Out, "prerouting", -400, "iifname", "saddr"), (Way::In, "postrouting", 400, "oifname", "daddr")];
        let chain = |(_, hook, priority, side, field)| {
            format!(
                "chain {hook} {{ type filter hook {hook} priority {priority}; {side} != {NIC} accept; \
                 ip {field} {} {peer}; ip {field} {GATE} {cloud}; {workers}; }};",
                self.peer
            )
        };
        hooks.into_iter().filter(|(spared_by, ..)| *spared_by != self.way).map(chain).collect()
    }
}
