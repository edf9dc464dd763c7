//! `stop` and `start`: a cluster with data disks gives up all its VMs for a time.

use std::time::Duration;

use oneburst_cluster::{ClusterFile, Config};
use oneburst_model::persistent_state::{Answer, DISKS_VARIABLE, STOP_VARIABLE};
use oneburst_model::{VmId, VmState, count};
use oneburst_opennebula::direct::Register;
use oneburst_opennebula::direct::names::{parse_worker, random_text};
use oneburst_opennebula::{Error as CloudError, Vm, VmRecord};
use serde_json::json;

use super::cloud_login::{self, CloudLogin};
use super::{Cluster, controller, deploy, destroy, standby};
use crate::cli::{Deploy, Start, Stop};
use crate::commands::change::set_context;
use crate::commands::disks::{check_are_current, check_can_be_ended};
use crate::commands::lock::Lock;
use crate::commands::progress::Progress;
use crate::commands::watch::{answer_of, describe};
use crate::{Console, Error};

const TEARDOWN_LIMIT: Duration = Duration::from_secs(600);

pub async fn start(options: &Start, console: &mut Console<'_>) -> Result<(), Error> {
    let (file, logins, _) = cloud_login::open_persistent("start", &options.file, &options.access, None).await?;
    let as_before = Deploy::as_before(&options.file, &options.access, options.timeout, options.json);
    let as_before = Deploy { yes: options.yes, ..as_before };
    let lock = Lock::take(logins[0].holdings(&file.config.name), "start", options.timeout, console).await?;
    lock.hold_during(async {
        // A `destroy` that it has waited for may have left nothing to start.
        cloud_login::open_persistent("start", &options.file, &options.access, None).await?;
        check_has_data(&logins[0], &file.config, "start").await?;
        deploy::deploy_locked(&file, &as_before, console).await
    })
    .await
}

/// The jobs may take days to end, and the lock is not held meanwhile, so that `start` can take the stop back.
pub async fn stop(options: &Stop, console: &mut Console<'_>) -> Result<(), Error> {
    let (file, logins, register) = log_in(options).await?;
    let cluster = Cluster::new(&logins, &register, options.timeout);
    loop {
        let lock = Lock::take(logins[0].holdings(&file.config.name), "stop", options.timeout, console).await?;
        match lock.hold_during(order_or_end(options, console)).await? {
            Some(controller) => await_jobs(cluster, controller, &file.config, options, console).await?,
            None => break,
        }
    }
    let name = &file.config.name;
    let place = if options.skip_cloud.is_empty() { "" } else { " in the clouds that were not skipped" };
    console.print(format!("Cluster {name} is stopped, and has no VM{place}. `oneburst start` brings it back."))
}

async fn log_in(options: &Stop) -> Result<(ClusterFile, Vec<CloudLogin>, Register), Error> {
    cloud_login::open_persistent("stop", &options.file, &options.access, Some(&options.skip_cloud)).await
}

/// Refuses a cluster that has neither disks nor a copy of them.
pub async fn check_has_data(home: &CloudLogin, config: &Config, command: &'static str) -> Result<(), Error> {
    if home.holdings(&config.name).has_data().await? { Ok(()) } else { Err(Error::NeedsState(command)) }
}

/// Tells the controller to let its workers go, and returns its id. If it has done so, ends every VM instead.
async fn order_or_end(options: &Stop, console: &mut Console<'_>) -> Result<Option<VmId>, Error> {
    let (file, logins, register) = log_in(options).await?;
    let (home, cluster) = (&logins[0], Cluster::new(&logins, &register, TEARDOWN_LIMIT));
    standby::await_takeover(cluster, console).await?;
    check_has_data(home, &file.config, "stop").await?;
    destroy::check_none_is_missed(cluster, &options.skip_cloud)?;
    let controller = controller::find(cluster).await?;
    if let Some(controller) = &controller {
        check_can_be_ended(&controller.disks())?;
        if controller.context_variable(DISKS_VARIABLE).is_none() {
            return Err(Error::NeedsState("stop"));
        }
    }
    match controller {
        Some(controller) if controller::is_on_trial(&controller, &register) => return Err(Error::UpgradeUnfinished),
        Some(controller) if has_let_workers_go(cluster, &controller, &file.config, options).await? => {}
        Some(controller) => {
            controller::remark_on_what_is_not_kept(&controller, console);
            let (order, mut progress) = (json!({ STOP_VARIABLE: random_text() }), Progress::new(options.timeout));
            set_context(&home.client, controller.vm.id, &order, &mut progress, console).await?;
            return Ok(Some(controller.vm.id));
        }
        None if has_workers(cluster, &file.config).await? => {
            let problem = "the controller is gone, and its workers may have jobs: run `oneburst start` first";
            return Err(Error::State(problem.to_owned()));
        }
        None => {}
    }
    destroy::end(cluster, false, true, &options.skip_cloud, console).await?;
    check_are_current(cluster.holdings().disks()).await?;
    standby::delete_spare_disks(cluster).await?;
    Ok(None)
}

/// Whether any of the clouds that were not skipped has a worker.
async fn has_workers(Cluster { id, logins, .. }: Cluster<'_>, config: &Config) -> Result<bool, Error> {
    let is_a_worker = |vm: &Vm| parse_worker(id, &vm.name).is_some_and(|(pool, _)| !config.is_login(pool.as_str()));
    for login in logins {
        if login.vms(id).await.map_err(|error| login.blame(error))?.iter().any(is_a_worker) {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn has_let_workers_go(
    cluster: Cluster<'_>,
    controller: &VmRecord,
    config: &Config,
    options: &Stop,
) -> Result<bool, Error> {
    match answer_of(controller) {
        Some(Answer::Stopping { order, .. }) if controller.context_variable(STOP_VARIABLE) != Some(&order) => Ok(false),
        Some(Answer::Stopping { workers: 0, .. }) => Ok(true),
        // The controller goes on counting the VMs of a cloud that it cannot read.
        Some(Answer::Stopping { running_jobs: 0, .. }) if !options.skip_cloud.is_empty() => {
            Ok(!has_workers(cluster, config).await?)
        }
        _ => Ok(false),
    }
}

async fn await_jobs(
    cluster: Cluster<'_>,
    id: VmId,
    config: &Config,
    options: &Stop,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    let home = cluster.home;
    let mut progress = Progress::new(options.timeout);
    loop {
        let line = match home.client.vm_record(id).await {
            Ok(controller) if has_let_workers_go(cluster, &controller, config, options).await? => return Ok(()),
            Ok(controller) if controller.context_variable(STOP_VARIABLE).is_none() => {
                return Err(Error::State("the cluster was started again meanwhile".to_owned()));
            }
            Ok(controller) => match (controller.vm.state, answer_of(&controller)) {
                (VmState::Running | VmState::Other, Some(Answer::Stopping { running_jobs, workers, .. })) => {
                    let (jobs, workers) = (count(running_jobs, "job"), count(workers, "worker"));
                    format!("no job starts any more; waiting for {jobs} on {workers}")
                }
                (VmState::Running | VmState::Other | VmState::Booting, _) => "waiting for the controller".to_owned(),
                _ => return Err(Error::ControllerStopped(describe(&controller.vm))),
            },
            Err(error @ CloudError::Unreachable { .. }) => error.in_brief(),
            Err(error) => return Err(home.blame(error)),
        };
        progress.wait(vec![line], console).await.map_err(|timeout| Error::NotStopped(timeout.limit))?;
    }
}
