//! Finds the controller through OneGate or through its own channel, with two cheap reads.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::time::Duration;

use oneburst_appliance::host::{self, Interface};
use oneburst_appliance::munge::MungeKey;
use oneburst_appliance::{Error, ThisVm};
use oneburst_model::record::{self, ClusterRecord, PoolRecord};
use oneburst_model::site_slurm::SiteSlurm;
use oneburst_model::{CONTROLLER_HOST, CONTROLLER_ROLE, CloudName, NodeTag, PoolName, VmId, channel};
use oneburst_onegate::Service;
use oneburst_services::worker::Place;
use oneburst_slurm::{CONTROLLER_PORT, Version, WORKER_PORT};
use tokio::net::TcpStream;

use crate::obstacle::Obstacle;

const CONNECT_LIMIT: Duration = Duration::from_secs(5);

/// What OneGate says about the cluster, and this VM's place in it.
pub struct Cluster {
    pub tag: NodeTag,
    pub pool: PoolRecord,
    pub cloud: Option<CloudName>,
    /// The clouds of all the pools.
    pub clouds: BTreeSet<CloudName>,
    pub key: MungeKey,
    pub proof: String,
    pub controller: Ipv4Addr,
    pub own_address: Ipv4Addr,
    pub vms: Vec<VmId>,
    pub site: serde_json::Value,
    pub serves_names: bool,
    pub opens_nodes: bool,
    /// Whether this VM is to stay out of the cluster.
    pub is_parked: bool,
    pub slurmd_paths: record::SlurmdPaths,
    pub slurm_release: Version,
    /// Set if the Slurm is a site's own.
    pub site_slurm: Option<SiteSlurm>,
    pub revision: Option<String>,
}

impl Cluster {
    /// The name of slurmctld's host.
    pub fn head(&self) -> &str {
        self.site_slurm.as_ref().map_or(CONTROLLER_HOST, |site| &site.head)
    }

    pub fn slurmctld(&self) -> SocketAddrV4 {
        SocketAddrV4::new(self.controller, slurmctld_port(self.site_slurm.as_ref()))
    }

    pub fn slurmd_port(&self) -> u16 {
        self.site_slurm.as_ref().map_or(WORKER_PORT, |site| site.slurmd_port)
    }

    pub fn place(&self) -> Place {
        Place { vm: self.tag.vm, address: self.own_address, controller: self.controller, feed_port: self.feed_port() }
    }

    pub fn feed_port(&self) -> Option<u16> {
        self.site_slurm.as_ref().map(|site| site.feed_port)
    }
}

fn slurmctld_port(site: Option<&SiteSlurm>) -> u16 {
    site.map_or(CONTROLLER_PORT, |site| site.slurmctld_port)
}

pub async fn discover(vm: &ThisVm) -> Result<Cluster, Obstacle> {
    ask(vm).await.map_err(|obstacle| obstacle.met_by(&vm.gate))
}

async fn ask(vm: &ThisVm) -> Result<Cluster, Obstacle> {
    let interfaces = host::interfaces()?;
    let service = vm.gate.service().await?;
    let tag = NodeTag { service: service.id, vm: vm.gate.vm_id(), pool: own_pool(&service, vm.gate.vm_id())? };
    let role = service.roles.iter().find(|role| role.name.eq_ignore_ascii_case(CONTROLLER_ROLE));
    let controller = role.and_then(|role| role.members.last()).ok_or(Obstacle::NoController)?.id;
    let published = vm.gate.vm(controller).await?;
    // READY proves nothing: one-context may report it before the key is there.
    let (Some(key), Some(record)) = (published.attribute(record::MUNGE_KEY), published.attribute(record::CLUSTER))
    else {
        return Err(Obstacle::NotPublished(controller));
    };
    let mut record = ClusterRecord::from_attribute(record).map_err(Error::from)?;
    let (own_address, controller) = route(&interfaces, &record.addresses, slurmctld_port(record.site_slurm.as_ref()))
        .await
        .ok_or_else(|| Error::Unfit("the controller has published no address".to_owned()))?;
    Ok(Cluster {
        clouds: record.pools.values().flat_map(|pool| pool.clouds.iter().cloned()).collect(),
        pool: record.pools.remove(&tag.pool).unwrap_or_default(),
        cloud: vm.context.get(channel::CLOUD).and_then(|name| name.parse().ok()),
        tag,
        key: MungeKey::from_attribute(key)?,
        proof: record.proof,
        site: record.site,
        serves_names: record.serves_names,
        opens_nodes: record.opens_nodes && record.site_slurm.is_none(),
        is_parked: published.attribute(record::PARKED).is_some(),
        slurmd_paths: record.slurmd_paths,
        slurm_release: Version::new(record.slurm_release.0, record.slurm_release.1),
        site_slurm: record.site_slurm,
        revision: published.attribute(record::REVISION).map(str::to_owned),
        controller,
        own_address,
        vms: service.roles.iter().flat_map(|role| &role.members).map(|member| member.id).collect(),
    })
}

fn own_pool(service: &Service, vm: VmId) -> Result<PoolName, Obstacle> {
    let role = service.roles.iter().find(|role| role.members.iter().any(|member| member.id == vm));
    let role = role.ok_or_else(|| Obstacle::NoPool("no role of the service lists it".to_owned()))?;
    role.name.parse().map_err(|error| Obstacle::NoPool(format!("its role {error}")))
}

/// This VM's address and the controller's, on a way between them that works. If none does, the likeliest.
async fn route(own: &[Interface], controller: &[Ipv4Addr], port: u16) -> Option<(Ipv4Addr, Ipv4Addr)> {
    let routes = likeliest_first(own, controller);
    if routes.len() > 1 {
        // All are tried at once, and judged in order.
        let try_address =
            |(_, address): &(_, Ipv4Addr)| tokio::spawn(connect_to_slurmctld(SocketAddrV4::new(*address, port)));
        let attempts: Vec<_> = routes.iter().map(try_address).collect();
        for (attempt, (_, theirs)) in attempts.into_iter().zip(&routes) {
            if let Ok(Ok(stream)) = attempt.await
                && let Ok(SocketAddr::V4(ours)) = stream.local_addr()
            {
                return Some((*ours.ip(), *theirs));
            }
        }
    }
    routes.first().copied()
}

/// Each of the controller's addresses with one of this VM's: those on a network that they share, and then the rest.
fn likeliest_first(own: &[Interface], controller: &[Ipv4Addr]) -> Vec<(Ipv4Addr, Ipv4Addr)> {
    let neighbour = |theirs: Ipv4Addr| own.iter().find(|ours| ours.reaches(theirs));
    let mut addresses = controller.to_vec();
    addresses.sort_by_key(|theirs| neighbour(*theirs).is_none());
    addresses.into_iter().filter_map(|theirs| Some((neighbour(theirs).or(own.first())?.address, theirs))).collect()
}

pub async fn connect_to_slurmctld(address: SocketAddrV4) -> std::io::Result<TcpStream> {
    tokio::time::timeout(CONNECT_LIMIT, TcpStream::connect(address)).await?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_controller_with_a_public_address_is_tried_on_the_shared_network_first() {
        let own = Interface { address: [10, 0, 0, 7].into(), mask: [255, 255, 255, 0].into(), mac: None };
        let (public, private) = ([198, 51, 100, 2].into(), [10, 0, 0, 2].into());
        assert_eq!(likeliest_first(&[own], &[public, private]), [(own.address, private), (own.address, public)]);
    }
}
