//! Keeps a new node from taking jobs until every VM resolves its name.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use oneburst_model::VmId;
use oneburst_services::names::Newcomer;
use oneburst_services::names::follower::{Claim, Follower};
use oneburst_slurm::NodeName;

use crate::discover::Cluster;
use crate::obstacle::Obstacle;

#[derive(Default)]
pub struct Names {
    follower: Option<Follower>,
    is_awaited: bool,
}

impl Names {
    /// A controller that serves no names is not waited for. It is followed all the same, as it may be upgraded.
    pub fn follow(&mut self, controller: Ipv4Addr, port: Option<u16>, vm: VmId, name: &NodeName, is_served: bool) {
        let claim = claim(controller, port, vm, name);
        if self.follower.as_ref().is_none_or(|follower| follower.claim != claim) {
            self.follower = Some(Follower::start(claim));
        }
        self.is_awaited = is_served;
    }

    /// Says whether the controller has given this VM the name, so that Slurm need not be asked about it. Only a first
    /// attempt to join tries this: the longer way tells what has gone wrong.
    pub async fn claim_as_newcomer(&mut self, cluster: &Cluster, name: &NodeName) -> bool {
        if self.follower.is_some() || !cluster.opens_nodes {
            return false;
        }
        let claim = claim(cluster.controller, cluster.feed_port(), cluster.tag.vm, name);
        self.follower = Follower::start_as_newcomer(claim, Newcomer { cpu_bind: cluster.pool.cpu_bind }).await;
        self.follower.is_some()
    }

    /// Says whether the controller has opened this newcomer's node.
    pub async fn have_node_opened(&self) -> bool {
        let Some(follower) = &self.follower else { return false };
        follower.have_node_opened().await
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

fn claim(controller: Ipv4Addr, port: Option<u16>, vm: VmId, name: &NodeName) -> Claim {
    Claim {
        controller: SocketAddrV4::new(controller, port.unwrap_or(oneburst_services::FEED_PORT)),
        vm,
        name: name.clone(),
    }
}
