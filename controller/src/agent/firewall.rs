//! Keeps the firewall of the controller and of the other VMs as the configuration has it.

use std::path::{Path, PathBuf};

use oneburst_appliance::files::{self, PUBLIC, PUBLIC_DIR};
use oneburst_model::Problem;
use oneburst_planner::Queue;
use oneburst_services::names::FirewallPolicy;
use oneburst_slurm::Node;

use super::Agent;
use crate::provider::Provider;
use crate::store;

/// Exists in a cluster that has had a firewall from its start. An older one may be used from outside in ways that its
/// file does not say, so it gets a firewall only once that has a `[firewall]` table.
fn default_mark() -> PathBuf {
    Path::new(store::DIR).join("firewall-by-default")
}

/// To be called as a cluster is made.
pub fn enable_by_default() -> oneburst_appliance::Result<()> {
    files::make_dir(store::DIR, PUBLIC_DIR)?;
    files::write(default_mark(), "", PUBLIC).map(drop)
}

impl<P: Provider> Agent<P> {
    fn has_firewall_settings(&self) -> bool {
        self.setup.config.firewall.is_some() || default_mark().exists()
    }

    /// Comes before any daemon is started, so that none is ever open to the network.
    pub(super) async fn keep_firewall(&mut self) {
        let offer = self.slurmctld.attached().map(|site| site.offer());
        let policy = match offer {
            _ if !self.has_firewall_settings() => FirewallPolicy::default(),
            // The site's hosts are not known yet, and rules without them would shut them out.
            Some(None) => return,
            Some(Some(offer)) => {
                let mut others = self.other_nodes.clone();
                others.insert(offer.address.into());
                FirewallPolicy::new(&self.setup.config, Some(&offer.slurm), &others)
            }
            None => FirewallPolicy::new(&self.setup.config, None, &self.other_nodes),
        };
        let outcome = self.site.name_server().set_firewall(policy).await;
        self.problems.extend(outcome.err().map(Problem::from_error));
    }

    /// A node that an administrator has added to Slurm belongs to the cluster too.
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
