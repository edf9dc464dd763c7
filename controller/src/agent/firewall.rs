//! Keeps the firewall of the controller and of the other VMs as the configuration has it.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use oneburst_appliance::files::{self, PUBLIC, PUBLIC_DIR};
use oneburst_model::Problem;
use oneburst_planner::Queue;
use oneburst_slurm::Node;

use super::Agent;
use crate::provider::Provider;
use crate::store;
use crate::workers::FirewallPolicy;

/// A file that exists in a cluster that has had a firewall from its start. An older one may be used from outside in ways that its
/// file does not say, so it gets a firewall only once that has a `[firewall]` table.
fn default_marker() -> PathBuf {
    Path::new(store::DIR).join("firewall-by-default")
}

/// Gives a cluster that is being made a firewall, whether or not its file has a `[firewall]` table.
pub fn enable_by_default() -> oneburst_appliance::Result<()> {
    files::make_dir(store::DIR, PUBLIC_DIR)?;
    files::write(default_marker(), "", PUBLIC).map(drop)
}

impl<P: Provider> Agent<P> {
    fn has_firewall_settings(&self) -> bool {
        self.configuration.accepted().config.firewall.is_some() || default_marker().exists()
    }

    /// Puts the controller's own firewall in force, and has the other VMs follow.
    pub(super) async fn keep_firewall(&mut self) {
        let config = &self.configuration.accepted().config;
        let slurmctld = self.slurmctld();
        let policy = if !self.has_firewall_settings() {
            FirewallPolicy::default()
        } else if slurmctld.knows_its_hosts {
            let offer = slurmctld.offer.as_ref();
            let mut others = self.other_nodes.clone();
            others.extend(offer.map(|offer| IpAddr::from(offer.address)));
            others.extend(self.provider.standby().address.map(IpAddr::from));
            FirewallPolicy::new(config, offer.map(|offer| &offer.slurm), &others)
        } else {
            // Rules without a site's hosts would shut them out.
            return;
        };
        let outcome = self.workers.set_firewall(policy).await;
        self.problems.extend(outcome.err().map(Problem::from_error));
    }

    /// Lets the nodes that an administrator has added to Slurm through the firewall.
    pub(super) fn note_other_nodes(&mut self, queue: &Queue) {
        let is_other = |node: &&Node| node.tag().is_none() && !node.state.down;
        self.other_nodes = queue.nodes.iter().filter(is_other).filter_map(|node| node.address.parse().ok()).collect();
    }

    pub(super) fn firewall_warning(&self) -> Option<String> {
        let warning = "this cluster was made before its VMs had a firewall, so any machine on their networks reaches all \
                       their ports. Add a [firewall] table to its file to change that; see security.md of the manual";
        (!self.has_firewall_settings()).then(|| warning.to_owned())
    }
}
