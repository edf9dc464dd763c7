//! Gathers what the planner is to know, for the agent's loop and for `oneburst plan` alike.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;

use oneburst_cluster::Config;
use oneburst_model::cloud::Intake;
use oneburst_model::persistent_state::STOP_VARIABLE;
use oneburst_model::{Problem, VmId};
use oneburst_onegate::Context;
use oneburst_planner::{Action, Queue, Reports, Snapshot, StepResult};
use serde::{Deserialize, Serialize};

use super::Agent;
use crate::provider::{CloudReading, Provider};
use crate::slurmctld::{QueueObserver, SlurmctldState};
use crate::store::{self, orders};

/// Where an observation comes from.
pub struct Sources<'a> {
    pub context: &'a Context,
    pub config: &'a Config,
    pub slurmctld: &'a SlurmctldState,
    pub queue: &'a mut QueueObserver,
    pub over_budget: bool,
    /// Taken before Slurm is read, so that no node is judged by a report that is newer than it.
    pub workers: WorkerFacts,
}

/// What only a running agent knows of the workers. The default says that nothing is known.
#[derive(Default, Serialize, Deserialize)]
pub struct WorkerFacts {
    reports: Option<Reports>,
    exports: BTreeMap<VmId, Ipv4Addr>,
    exports_home: bool,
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
pub async fn observe(sources: Sources<'_>, read_cloud: impl AsyncFnOnce() -> CloudProgress) -> Observation {
    let Sources { context, config, slurmctld, queue: observer, over_budget, workers } = sources;
    let queue = if slurmctld.is_running {
        observer.follow(slurmctld);
        observer.read().await.map_err(|error| error.to_string())
    } else {
        Err("slurmctld is not running".to_owned())
    };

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
        reports: workers.reports,
        exports: workers.exports,
        exports_home: workers.exports_home,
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
    pub(super) fn worker_facts(&self) -> WorkerFacts {
        WorkerFacts {
            reports: self.workers.reports(),
            exports: self.services.export_clients(),
            exports_home: self.services.exports_home(),
        }
    }

    /// Observes, and passes what was read on to the parts that follow Slurm and the cloud.
    pub(super) async fn observe(&mut self) -> Observation {
        let slurmctld = self.slurmctld().clone();
        let workers = self.worker_facts();
        self.workers.set_exports(workers.exports.clone());
        let sources = Sources {
            context: self.context.current(),
            config: &self.configuration.accepted().config,
            slurmctld: &slurmctld,
            queue: &mut self.queue,
            over_budget: self.report.spending.over_budget,
            workers,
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
            self.workers.follow_slurm(queue);
        }
        if let Some(listing) = snapshot.cloud.as_ref().filter(|listing| listing.complete && !snapshot.cloud_failed) {
            self.workers.follow_cloud(listing);
            self.services.set_vms(&listing.roles.values().flat_map(|role| &role.vms).copied().collect());
        }
        observation
    }
}
