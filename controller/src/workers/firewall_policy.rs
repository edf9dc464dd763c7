//! Which firewall rules each kind of VM gets, and who belongs to the cluster besides its VMs.

use std::net::IpAddr;

use oneburst_appliance::firewall::{Members, Rules, own_addresses};
use oneburst_appliance::guest::infiniband::Subnet;
use oneburst_cluster::{Allowed, Config, SlurmKind};
use oneburst_model::channel;
use oneburst_model::site_slurm::SiteSlurm;
use oneburst_services::ClusterServices;
use oneburst_slurm::CONTROLLER_PORT;

/// The default is a cluster with no firewall.
#[derive(Clone, Default, PartialEq)]
pub struct FirewallPolicy {
    /// `None` too on a site's head node, whose firewall is the site's.
    pub(super) controller: Option<Rules>,
    /// For workers and login nodes.
    pub(super) other_vms: Option<Rules>,
    /// The members that do not connect: the controller, and nodes that oneburst did not make.
    pub(super) fixed_members: Members,
    /// The subnet of the workers' InfiniBand addresses, which they get only after their first assignment.
    pub(super) infiniband: Option<Subnet>,
}

impl FirewallPolicy {
    /// `site` is set where the Slurm is a site's own. `other_nodes` are the nodes in Slurm that are no VMs of oneburst's.
    pub fn new(config: &Config, site: Option<&SiteSlurm>, other_nodes: &Members) -> Self {
        let allow = config.firewall.clone().unwrap_or_default().allow;
        if allow.contains(&Allowed::All) {
            return Self::default();
        }
        // A new worker, and a node that an administrator adds, call these before the controller knows their addresses.
        let mut controller_ports = vec![channel::PORT, CONTROLLER_PORT];
        let dashboard = config.dashboard.listen.filter(|address| !address.ip().is_loopback());
        controller_ports.extend(dashboard.map(|address| address.port()));
        let controller = Rules { service_ports: controller_ports, allow: allow.clone(), ..Rules::default() };

        // `srun` on a site's login host calls slurmd, and slurm.conf does not list those hosts.
        let service_ports = site.map(|site| site.slurmd_port).into_iter().collect();
        let other_vms = Rules { service_ports, allow, ..Rules::default() };

        let mut fixed_members = &own_addresses() | other_nodes;
        let site_hosts = site.into_iter().flat_map(|site| &site.hosts);
        fixed_members.extend(site_hosts.map(|(address, _)| IpAddr::V4(*address)));
        Self {
            controller: (config.slurm_kind() == SlurmKind::Managed).then_some(controller),
            other_vms: Some(other_vms),
            fixed_members,
            infiniband: ClusterServices::infiniband_subnet(config),
        }
    }
}
