//! Gathers what the planner is to know, for the agent's loop and for `oneburst plan` alike.

use std::collections::BTreeSet;
use std::path::Path;

use oneburst_cluster::Config;
use oneburst_model::cloud::Intake;
use oneburst_model::lasting::STOP_VARIABLE;
use oneburst_model::{Problem, VmId};
use oneburst_onegate::Context;
use oneburst_planner::{Action, Queue, Snapshot, StepResult};
use oneburst_services::names::{RegisteredNode, SlurmReading};
use oneburst_slurm::Node;

use super::Agent;
use crate::provider::{CloudReading, Provider};
use crate::slurmctld::{QueueObserver, SlurmctldState};
use crate::store::{self, orders};

/// Where an observation comes from.
pub struct Sources<'a, P> {
    pub context: &'a Context,
    pub config: &'a Config,
    pub slurmctld: &'a SlurmctldState,
    pub queue: &'a mut QueueObserver,
    pub provider: &'a P,
    pub over_budget: bool,
    pub exports: BTreeSet<VmId>,
}

/// A reading of the cloud, and how the steps of earlier plans stood at the same moment.
#[derive(Default)]
pub struct CloudProgress {
    pub reading: CloudReading,
    pub results: Vec<StepResult>,
    pub under_way: Vec<Action>,
}

pub struct Observation {
    pub snapshot: Snapshot,
    /// Why the snapshot has no queue.
    slurm_error: String,
    /// Why the latest attempt to list the cloud failed.
    pub cloud_error: Option<String>,
    /// What the provider has to report for itself.
    cloud_problems: Vec<Problem>,
}

impl Observation {
    /// The queue, or why it could not be read.
    pub fn queue(&self) -> Result<&Queue, &str> {
        self.snapshot.queue.as_ref().ok_or(&self.slurm_error)
    }
}

/// Reads Slurm, and then calls `read_cloud`, so that the listing is no older than it need be. It changes nothing.
pub async fn observe<P: Provider>(
    sources: Sources<'_, P>,
    read_cloud: impl AsyncFnOnce() -> CloudProgress,
) -> Observation {
    let Sources { context, config, slurmctld, queue: observer, provider, over_budget, exports } = sources;
    let queue = if slurmctld.is_running {
        observer.follow(slurmctld);
        observer.read().await.map_err(|error| error.to_string())
    } else {
        Err("slurmctld is not running".to_owned())
    };
    if let Ok(queue) = &queue {
        provider.take_nodes(&queue.nodes);
    }

    let CloudProgress { reading, results, under_way } = read_cloud().await;
    let CloudReading { mut listing, error: cloud_error, problems: cloud_problems } = reading;
    if let Some((listing, advice)) = listing.as_mut().zip(slurmctld.hold.clone()) {
        listing.intake = Intake::Blocked { advice, refusal: None };
    }
    let slurm_error = queue.as_ref().err().cloned().unwrap_or_default();
    let snapshot = Snapshot {
        cloud: listing,
        cloud_failed: cloud_error.is_some(),
        queue: queue.ok(),
        slurmctld: Some(slurmctld.status),
        pools: slurmctld.pools.clone(),
        shapes: slurmctld.shapes.clone(),
        preemptible: observer.preemptible().clone(),
        orders: orders::load(Path::new(store::DIR), slurmctld.pools.iter().flatten().chain(config.pools.keys())),
        over_budget,
        is_stopping: is_stopping(context),
        reports: None,
        exports: exports.into_iter().map(|vm| (vm, std::net::Ipv4Addr::UNSPECIFIED)).collect(),
        exports_home: false,
        results,
        under_way,
    };
    Observation { snapshot, slurm_error, cloud_error, cloud_problems }
}

/// Whether `oneburst stop` has ordered the workers ended.
pub(super) fn is_stopping(context: &Context) -> bool {
    context.get(STOP_VARIABLE).is_some()
}

impl<P: Provider> Agent<P> {
    /// Observes, and passes what was read on to the parts that follow Slurm and the cloud.
    pub(super) async fn observe(&mut self) -> Observation {
        let slurmctld = self.slurmctld().clone();
        let sources = Sources {
            context: self.context.current(),
            config: &self.configuration.accepted().config,
            slurmctld: &slurmctld,
            queue: &mut self.queue,
            provider: &*self.provider,
            over_budget: self.report.spending.over_budget,
            exports: self.services.exports(),
        };
        let read_cloud = async || CloudProgress {
            reading: self.provider.latest(),
            results: self.applier.take_results(&self.dashboard),
            under_way: self.applier.under_way(),
        };
        let mut observation = observe(sources, read_cloud).await;
        self.note_readings(&observation);
        self.problems.append(&mut observation.cloud_problems);

        let snapshot = &mut observation.snapshot;
        if let Some(pools) = self.configuration.pools_before_switch() {
            // The planner goes by the accepted setup, and would take the candidate's pools away.
            snapshot.pools = Some(pools.clone());
        }
        if let Some(queue) = &snapshot.queue {
            if self.queue.tracker.was_routine() {
                self.pace.exempt_work_so_far();
            }
            self.note_other_nodes(queue);
            self.services.set_nodes(SlurmReading {
                workers: queue.nodes.iter().filter_map(registered).collect(),
                names: queue.nodes.iter().map(|node| node.name.clone()).collect(),
                has_bookings: queue.reservations.iter().any(|reservation| reservation.is_movable()),
            });
        }
        if let Some(listing) = snapshot.cloud.as_ref().filter(|listing| listing.complete && !snapshot.cloud_failed) {
            self.services.set_vms(&listing.roles.values().flat_map(|role| &role.vms).copied().collect());
        }
        observation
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
