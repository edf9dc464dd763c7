//! Which firewall rules each kind of VM gets, and who belongs to the cluster besides its VMs.

use oneburst_appliance::firewall::{Members, Rules, own_addresses};
use oneburst_appliance::guest::infiniband::Subnet;
use oneburst_cluster::{Allowed, Config};
use oneburst_model::channel;
use oneburst_model::site_slurm::SiteSlurm;
use oneburst_slurm::CONTROLLER_PORT;

use crate::feed;
use crate::settings::Settings;

/// The default is a cluster with no firewall.
#[derive(Clone, Default, PartialEq)]
pub struct FirewallPolicy {
    /// `None` too on a site's head node, whose firewall is the site's.
    pub(super) controller: Option<Rules>,
    /// For workers and login nodes.
    pub(super) other_vms: Option<Rules>,
    /// The members that claim no name: the controller, and nodes that oneburst did not make.
    pub(super) fixed_members: Members,
    /// Where a worker's InfiniBand address lies. It gets that only after it has told the controller its others.
    pub(super) infiniband: Option<Subnet>,
}

impl FirewallPolicy {
    /// `site` is set where the Slurm is a site's own. `other_nodes` are the nodes in Slurm that are no VMs of oneburst's.
    pub fn new(config: &Config, site: Option<&SiteSlurm>, other_nodes: &Members) -> Self {
        let allow = config.firewall.clone().unwrap_or_default().allow;
        if allow.contains(&Allowed::All) {
            return Self::default();
        }
        // A new worker calls these before the controller knows its address. Each takes a token or the Munge key.
        let mut controller_ports = vec![feed::PORT, CONTROLLER_PORT];
        if !config.clouds.is_empty() {
            controller_ports.push(channel::PORT);
        }
        let dashboard = config.dashboard.listen.filter(|address| !address.ip().is_loopback());
        controller_ports.extend(dashboard.map(|address| address.port()));
        let controller = Rules { service_ports: controller_ports, allow: allow.clone() };

        // `srun` on a site's login host calls slurmd, and slurm.conf does not list those hosts.
        let other_vms = Rules { service_ports: site.map(|site| site.slurmd_port).into_iter().collect(), allow };

        let mut fixed_members = &own_addresses() | other_nodes;
        let site_hosts = site.into_iter().flat_map(|site| &site.hosts);
        fixed_members.extend(site_hosts.map(|(address, _)| std::net::IpAddr::V4(*address)));
        Self {
            controller: config.attach.is_none().then_some(controller),
            other_vms: Some(other_vms),
            fixed_members,
            infiniband: Settings::read(config).ok().and_then(|settings| settings.infiniband),
        }
    }
}
