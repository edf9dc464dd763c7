//! Gathers what the planner is to know.

use std::path::Path;

use oneburst_model::cloud::Intake;
use oneburst_planner::{Queue, Snapshot};
use oneburst_services::names::{RegisteredNode, SlurmReading};
use oneburst_slurm::Node;

use super::Agent;
use crate::provider::{CloudReading, Provider};
use crate::slurmctld::Slurmctld;
use crate::store::{self, orders};

impl<P: Provider> Agent<P> {
    /// Reads Slurm, or says why it cannot be read.
    pub(super) async fn read_queue(&mut self) -> Result<Queue, String> {
        if !self.slurmctld.is_running() {
            return Err("slurmctld is not running".to_owned());
        }
        match &self.slurmctld {
            Slurmctld::Managed(managed) if self.observed_files != *managed.record().in_force() => {
                self.observed_files.clone_from(managed.record().in_force());
                self.queue.follow(&self.observed_files);
            }
            Slurmctld::Managed(_) => {}
            Slurmctld::Attached(site) => {
                let state_dir = site.live().and_then(|live| live.get("StateSaveLocation"));
                self.queue.follow_site(self.slurm.clone(), site.pools(), state_dir);
            }
        }
        let queue = self.queue.read().await.map_err(|error| error.to_string())?;
        self.provider.take_nodes(&queue.nodes);
        self.site.set_nodes(SlurmReading {
            workers: queue.nodes.iter().filter_map(registered).collect(),
            names: queue.nodes.iter().map(|node| node.name.clone()).collect(),
            has_bookings: queue.reservations.iter().any(|reservation| reservation.is_movable()),
        });
        Ok(queue)
    }

    /// The cloud's reading is taken last, to be as fresh as can be.
    pub(super) fn take_snapshot(&mut self, queue: Result<Queue, String>) -> Snapshot {
        let reading = self.provider.latest();
        self.note_readings(&queue, &reading);
        let CloudReading { mut listing, error, problems } = reading;
        if let Some((listing, advice)) = listing.as_mut().zip(self.slurmctld.attached().and_then(|site| site.hold())) {
            listing.intake = Intake::Blocked { advice, refusal: None };
        }
        self.problems.extend(problems);
        if let Some(listing) = listing.as_ref().filter(|listing| listing.complete && error.is_none()) {
            self.site.set_vms(&listing.roles.values().flat_map(|role| &role.vms).copied().collect());
        }
        self.take_results(self.executor.take_results());
        let pools = self.slurmctld.pools().cloned();
        Snapshot {
            cloud: listing,
            cloud_failed: error.is_some(),
            queue: queue.ok(),
            slurmctld: Some(self.slurmctld.status()),
            orders: orders::load(Path::new(store::DIR), pools.iter().flatten().chain(self.setup.config.pools.keys())),
            over_budget: false,
            is_stopping: self.is_stopping(),
            pools,
            shapes: self.slurmctld.shapes(),
            preemptible: self.queue.preemptible().clone(),
            reports: None,
            exports: self.site.exports().into_iter().map(|vm| (vm, std::net::Ipv4Addr::UNSPECIFIED)).collect(),
            exports_home: false,
            results: std::mem::take(&mut self.results),
            under_way: self.executor.under_way(),
        }
    }
}

/// A worker's node, unless it has lost its address on being set down.
fn registered(node: &Node) -> Option<RegisteredNode> {
    Some(RegisteredNode {
        vm: node.tag().filter(|_| !node.is_abandoned())?.vm,
        name: node.name.clone(),
        address: node.address.parse().ok()?,
        registered: node.slurmd_started,
        answers: !node.state.down && (node.state.summoned || !node.state.silent),
    })
}
