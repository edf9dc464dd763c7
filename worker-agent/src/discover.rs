//! Finds the controller through OneGate, with two cheap reads.

use std::net::Ipv4Addr;

use oneburst_appliance::host::{self, Interface};
use oneburst_appliance::munge::MungeKey;
use oneburst_appliance::record::{self, ClusterRecord, PoolRecord};
use oneburst_appliance::{Error, NodeTag, ThisVm};
use oneburst_cluster::{CONTROLLER_ROLE, PoolName};
use oneburst_onegate::{Service, VmId};

use crate::obstacle::Obstacle;

/// What OneGate says about the cluster, and this VM's place in it.
pub struct Cluster {
    pub tag: NodeTag,
    pub pool: PoolRecord,
    pub key: MungeKey,
    pub proof: String,
    pub controller: Ipv4Addr,
    pub own_address: Ipv4Addr,
    pub vms: Vec<VmId>,
    pub site: serde_json::Value,
}

pub async fn discover(vm: &ThisVm) -> Result<Cluster, Obstacle> {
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
    let mut record = ClusterRecord::from_attribute(record)?;
    let (own_address, controller) = route(&interfaces, &record.addresses)
        .ok_or_else(|| Error::Unfit("the controller has published no address".to_owned()))?;
    Ok(Cluster {
        pool: record.pools.remove(&tag.pool).unwrap_or_default(),
        tag,
        key: MungeKey::from_attribute(key)?,
        proof: record.proof,
        site: record.site,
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

/// This VM's address and the controller's, on a network that they share if there is one.
fn route(own: &[Interface], controller: &[Ipv4Addr]) -> Option<(Ipv4Addr, Ipv4Addr)> {
    let shared = |theirs: &Ipv4Addr| Some((own.iter().find(|ours| ours.reaches(*theirs))?.address, *theirs));
    controller.iter().find_map(shared).or_else(|| Some((own.first()?.address, *controller.first()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_controller_with_a_public_address_is_reached_on_the_shared_network() {
        let own = Interface { address: [10, 0, 0, 7].into(), mask: [255, 255, 255, 0].into() };
        let (public, private) = ([198, 51, 100, 2].into(), [10, 0, 0, 2].into());
        assert_eq!(route(&[own], &[public, private]), Some((own.address, private)));
        assert_eq!(route(&[own], &[public]), Some((own.address, public)));
    }
}
