//! `stop` and `start`: a cluster with `[state]` gives up all its VMs for a time.

use std::time::Duration;

use oneburst_direct::names::random_text;
use oneburst_model::lasting::{Answer, STOP_VARIABLE};
use oneburst_model::{VmId, VmState, count};
use oneburst_opennebula::Error as CloudError;
use serde_json::json;

use super::controller::{self, SHUTDOWN_GRACE};
use super::site::{self, Site};
use super::{deploy, destroy};
use crate::cli::{Deploy, Start, Stop};
use crate::commands::change::set_context;
use crate::commands::watch::{Progress, answer_of, describe};
use crate::{Console, Error};

const TEARDOWN_LIMIT: Duration = Duration::from_secs(600);

pub async fn start(options: &Start, console: &mut Console<'_>) -> Result<(), Error> {
    let (file, ..) = site::open_lasting("start", &options.file, &options.access).await?;
    deploy::deploy(&file, &Deploy::as_before(&options.file, &options.access, options.timeout, options.json), console)
        .await
}

pub async fn stop(options: &Stop, console: &mut Console<'_>) -> Result<(), Error> {
    let (file, sites, register) = site::open_lasting("stop", &options.file, &options.access).await?;
    let (home, cluster) = (&sites[0], register.deployment.cluster);
    destroy::check_none_is_missed(&register, &sites, &[])?;
    match controller::find(home, cluster).await? {
        Some(controller) if controller.vm.state == VmState::Lost => {
            return Err(Error::ControllerLost(controller.vm.id));
        }
        Some(controller) if controller::is_on_trial(&controller, &register) => return Err(Error::UpgradeUnfinished),
        // An earlier `stop` has got as far as this.
        Some(controller) if has_let_workers_go(&controller) => {}
        Some(controller) => let_jobs_end(home, controller.vm.id, options.timeout, console).await?,
        None => {
            let is_a_worker = |name: &str| {
                oneburst_direct::names::parse_worker(cluster, name)
                    .is_some_and(|it| !file.config.is_login(it.0.as_str()))
            };
            for site in &sites {
                if site.vms(cluster).await.map_err(|error| site.blame(error))?.iter().any(|vm| is_a_worker(&vm.name)) {
                    let problem = "the controller is gone, and its workers may have jobs: run `oneburst start` first";
                    return Err(Error::State(problem.to_owned()));
                }
            }
        }
    }
    destroy::end(&sites, cluster, Some(SHUTDOWN_GRACE), TEARDOWN_LIMIT, console).await?;
    console.print(format!("Cluster {} is stopped, and has no VM. `oneburst start` brings it back.", file.config.name))
}

fn has_let_workers_go(controller: &oneburst_opennebula::VmRecord) -> bool {
    let given = controller.context_variable(STOP_VARIABLE);
    matches!(answer_of(controller), Some(Answer::Stopping { order, workers: 0, .. }) if given == Some(&order))
}

async fn let_jobs_end(home: &Site, id: VmId, limit: Duration, console: &mut Console<'_>) -> Result<(), Error> {
    let mut progress = Progress::new(limit);
    set_context(&home.client, id, &json!({ STOP_VARIABLE: random_text() }), &mut progress, console).await?;
    loop {
        let line = match home.client.vm_record(id).await {
            Ok(controller) if has_let_workers_go(&controller) => return Ok(()),
            Ok(controller) if controller.context_variable(STOP_VARIABLE).is_none() => {
                return Err(Error::State("the cluster was started again meanwhile".to_owned()));
            }
            Ok(controller) => match (controller.vm.state, answer_of(&controller)) {
                (VmState::Running | VmState::Other, Some(Answer::Stopping { running_jobs, workers, .. })) => {
                    format!(
                        "no job starts any more; waiting for {} on {}",
                        count(running_jobs, "job"),
                        count(workers, "worker")
                    )
                }
                (VmState::Running | VmState::Other | VmState::Booting, _) => "waiting for the controller".to_owned(),
                _ => return Err(Error::ControllerStopped(describe(&controller.vm))),
            },
            Err(error @ CloudError::Unreachable { .. }) => error.in_brief(),
            Err(error) => return Err(home.blame(error)),
        };
        progress.show(vec![line], console);
        progress.pause().await.map_err(Error::NotStopped)?;
    }
}
