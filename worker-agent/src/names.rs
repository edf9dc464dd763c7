//! Keeps a new node from taking jobs until every VM resolves its name.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use oneburst_onegate::VmId;
use oneburst_site::names::follower::{Claim, Follower};
use oneburst_slurm::NodeName;

use crate::obstacle::Obstacle;

#[derive(Default)]
pub struct Names {
    follower: Option<Follower>,
    is_awaited: bool,
}

impl Names {
    /// A controller that serves no names is not waited for. It is followed all the same, as it may be upgraded.
    pub fn follow(&mut self, controller: Ipv4Addr, port: Option<u16>, vm: VmId, name: &NodeName, is_served: bool) {
        let controller = SocketAddrV4::new(controller, port.unwrap_or(oneburst_site::FEED_PORT));
        let claim = Claim { controller, vm, name: name.clone() };
        if self.follower.as_ref().is_none_or(|follower| follower.claim != claim) {
            self.follower = Some(Follower::start(claim));
        }
        self.is_awaited = is_served;
    }

    fn awaited(&self) -> Option<&Follower> {
        self.follower.as_ref().filter(|_| self.is_awaited)
    }

    pub fn obstacle(&self) -> Option<Obstacle> {
        self.awaited()?.hindrance().map(Obstacle::Names)
    }

    /// Returns when there is no obstacle, or `limit` has passed.
    pub async fn wait(&self, limit: Duration) {
        if let Some(follower) = self.awaited() {
            follower.wait(limit).await;
        }
    }
}
