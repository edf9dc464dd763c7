//! `stop` and `start`: a cluster with data disks gives up all its VMs for a time.

use std::time::Duration;

use oneburst_cluster::Config;
use oneburst_model::persistent_state::{Answer, DISKS_VARIABLE, STOP_VARIABLE};
use oneburst_model::{VmId, VmState, count};
use oneburst_opennebula::direct::names::{parse_worker, random_text};
use oneburst_opennebula::{Error as CloudError, Vm, VmRecord};
use serde_json::json;

use super::cloud_login::{self, CloudLogin};
use super::{Cluster, controller, deploy, destroy};
use crate::cli::{Deploy, Start, Stop};
use crate::commands::change::set_context;
use crate::commands::disks::{check_are_current, check_can_be_ended};
use crate::commands::lock::Lock;
use crate::commands::progress::Progress;
use crate::commands::watch::{answer_of, describe};
use crate::{Console, Error};

const TEARDOWN_LIMIT: Duration = Duration::from_secs(600);

pub async fn start(options: &Start, console: &mut Console<'_>) -> Result<(), Error> {
    let (file, logins, _) = cloud_login::open_persistent("start", &options.file, &options.access).await?;
    let as_before = Deploy::as_before(&options.file, &options.access, options.timeout, options.json);
    let lock = Lock::take(logins[0].holdings(&file.config.name), "start", options.timeout, console).await?;
    lock.hold_during(async {
        // A `destroy` that it has waited for may have left nothing to start.
        cloud_login::open_persistent("start", &options.file, &options.access).await?;
        check_has_data(&logins[0], &file.config, "start").await?;
        deploy::deploy_locked(&file, &as_before, console).await
    })
    .await
}

/// The jobs may take days to end, and the lock is not held meanwhile, so that `start` can take the stop back.
pub async fn stop(options: &Stop, console: &mut Console<'_>) -> Result<(), Error> {
    let (file, logins, _) = cloud_login::open_persistent("stop", &options.file, &options.access).await?;
    loop {
        let lock = Lock::take(logins[0].holdings(&file.config.name), "stop", options.timeout, console).await?;
        match lock.hold_during(order_or_end(options, console)).await? {
            Some(controller) => await_jobs(&logins[0], controller, options.timeout, console).await?,
            None => break,
        }
    }
    console.print(format!("Cluster {} is stopped, and has no VM. `oneburst start` brings it back.", file.config.name))
}

/// Refuses a cluster that has neither disks nor a copy of them.
pub async fn check_has_data(home: &CloudLogin, config: &Config, command: &'static str) -> Result<(), Error> {
    if home.holdings(&config.name).has_data().await? { Ok(()) } else { Err(Error::NeedsState(command)) }
}

/// Tells the controller to let its workers go, and returns its id. If it has done so, ends every VM instead.
async fn order_or_end(options: &Stop, console: &mut Console<'_>) -> Result<Option<VmId>, Error> {
    let (file, logins, register) = cloud_login::open_persistent("stop", &options.file, &options.access).await?;
    let (home, cluster) = (&logins[0], Cluster::new(&logins, &register, TEARDOWN_LIMIT));
    check_has_data(home, &file.config, "stop").await?;
    destroy::check_none_is_missed(cluster, &[])?;
    let controller = controller::find(cluster).await?;
    if let Some(controller) = &controller {
        check_can_be_ended(&controller.disks())?;
        if controller.context_variable(DISKS_VARIABLE).is_none() {
            return Err(Error::NeedsState("stop"));
        }
    }
    match controller {
        Some(controller) if controller::is_on_trial(&controller, &register) => return Err(Error::UpgradeUnfinished),
        Some(controller) if has_let_workers_go(&controller) => {}
        Some(controller) => {
            controller::remark_on_what_is_not_kept(&controller, console);
            let (order, mut progress) = (json!({ STOP_VARIABLE: random_text() }), Progress::new(options.timeout));
            set_context(&home.client, controller.vm.id, &order, &mut progress, console).await?;
            return Ok(Some(controller.vm.id));
        }
        None => check_no_worker_runs(cluster, &file.config).await?,
    }
    destroy::end(cluster, false, true, console).await?;
    check_are_current(cluster.holdings().disks()).await?;
    Ok(None)
}

async fn check_no_worker_runs(Cluster { id, logins, .. }: Cluster<'_>, config: &Config) -> Result<(), Error> {
    let is_a_worker = |vm: &Vm| parse_worker(id, &vm.name).is_some_and(|(pool, _)| !config.is_login(pool.as_str()));
    for login in logins {
        if login.vms(id).await.map_err(|error| login.blame(error))?.iter().any(is_a_worker) {
            let problem = "the controller is gone, and its workers may have jobs: run `oneburst start` first";
            return Err(Error::State(problem.to_owned()));
        }
    }
    Ok(())
}

fn has_let_workers_go(controller: &VmRecord) -> bool {
    let given = controller.context_variable(STOP_VARIABLE);
    matches!(answer_of(controller), Some(Answer::Stopping { order, workers: 0, .. }) if given == Some(&order))
}

async fn await_jobs(home: &CloudLogin, id: VmId, limit: Duration, console: &mut Console<'_>) -> Result<(), Error> {
    let mut progress = Progress::new(limit);
    loop {
        let line = match home.client.vm_record(id).await {
            Ok(controller) if has_let_workers_go(&controller) => return Ok(()),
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
