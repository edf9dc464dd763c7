//! `upgrade`: replaces the controller with one from a new image, on the same disks and at the same address.
//!
//! The new controller is on trial until it is told that the upgrade is committed. It copies the state before it touches
//! it, and a controller that finds a copy from another trial than its own puts that back. So whatever is cut off, the next
//! controller starts from a state that is whole, and this command need remember nothing.

use oneburst_cluster::{Config, Pool, Size};
use oneburst_model::encoding::encode;
use oneburst_model::persistent_state::{self, Answer, DISKS_VARIABLE};
use oneburst_model::{CONTROLLER_ROLE, VmState, printable, record, roughly};
use oneburst_opennebula::direct::data_disks::usual_copy_time;
use oneburst_opennebula::direct::names::random_text;
use oneburst_opennebula::direct::{Deployment, Register};
use oneburst_opennebula::{VmDisks, VmRecord, listed};
use serde_json::json;

use super::controller::{self, given_to, is_on_trial, reconcile_register, until_ready};
use super::plan::Plan;
use super::stop::check_has_data;
use super::{Cluster, cloud_login, standby};
use crate::cli::{Deploy, Upgrade};
use crate::commands::change::{differences, set_context};
use crate::commands::disks::{DiskPlan, check_can_be_ended};
use crate::commands::lock::Lock;
use crate::commands::progress::Progress;
use crate::commands::report::Deployed;
use crate::commands::watch::{answer_of, describe};
use crate::{Console, Error};

pub async fn upgrade(options: &Upgrade, console: &mut Console<'_>) -> Result<(), Error> {
    let (file, logins, _) = cloud_login::open_persistent("upgrade", &options.file, &options.access, None).await?;
    crate::commands::image::download(Some(&options.image), &options.file, &options.access, console).await?;
    let lock = Lock::take(logins[0].holdings(&file.config.name), "upgrade", options.timeout, console).await?;
    lock.hold_during(upgrade_locked(options, console)).await
}

async fn upgrade_locked(options: &Upgrade, console: &mut Console<'_>) -> Result<(), Error> {
    let (file, logins, register) =
        cloud_login::open_persistent("upgrade", &options.file, &options.access, None).await?;
    let (home, cluster) = (&logins[0], Cluster::new(&logins, &register, options.timeout));
    standby::await_takeover(cluster, console).await?;
    check_has_data(home, &file.config, "upgrade").await?;
    let blame = |error| home.blame(error);
    let image = home.catalogue().await?.image(&options.image.as_typed()).map_err(blame)?.id;

    let as_before = Deploy::as_before(&options.file, &options.access, options.timeout, options.json);
    let mut new_options = Deploy::as_before(&options.file, &options.access, options.timeout, options.json);
    new_options.vms.every.image = Some(options.image.clone());
    let mut new = Plan::new(&file, &logins, Some(&register.deployment), &new_options).await?;
    new.deployment.controller.iter_mut().for_each(|controller| controller.image = Some(image));
    new.deployment.upgrade = Some(persistent_state::Upgrade { id: random_text(), is_committed: false });
    // Made now, so that an old image that has gone is found while the old controller still runs.
    let old = Plan::new(&file, &logins, Some(&register.deployment), &as_before).await;
    let mut old = old.map_err(|error| Error::State(format!("a failed upgrade could not be taken back: {error}")))?;

    let existing = controller::find(cluster).await?;
    existing.iter().try_for_each(|controller| check(controller, &new, &register))?;
    let is_going = |vm: &VmRecord| matches!(vm.vm.state, VmState::ShuttingDown | VmState::PoweredOff);
    let has_the_image = |vm: &VmRecord| vm.image() == Some(image) && !is_going(vm);
    let is_due = match &existing {
        Some(controller) if has_the_image(controller) => is_on_trial(controller, &register),
        Some(controller) if standby::is_available(controller) => {
            standby::hand_over(cluster, controller.vm.id, &new.deployment, console).await?;
            true
        }
        _ => {
            if let Some(controller) = &existing {
                console.say(outage(&controller.disks()));
                controller::remark_on_what_is_not_kept(controller, console);
            }
            controller::end(cluster, console).await?;
            let disks = current_disks(cluster, &file.config, &new).await?;
            if let Err(error) = controller::make(cluster, &mut new, disks.as_ref(), console).await {
                return roll_back(cluster, &mut old, error.to_string(), console).await;
            }
            true
        }
    };
    if is_due {
        match await_trial(cluster, console).await {
            Ok(controller) => commit(cluster, &controller, console).await?,
            Err(why) => return roll_back(cluster, &mut old, why, console).await,
        }
    } else {
        console.say(format!("The controller has image {image} already, and is left as it is."));
    }
    let controller = until_ready(cluster, console).await?;
    reconcile_register(cluster).await?;
    cluster.holdings().disks().note_controller(controller.id).await.map_err(blame)?;
    if let Err(error) = standby::until_as_wanted(cluster, file.config.controller.standby, console).await {
        return Err(Error::State(format!("the upgrade is done, but: {error}")));
    }
    let chooses_its_image = |pool: &Pool| pool.image.is_some() || pool.template.is_some() || !pool.in_cloud.is_empty();
    let pools = file.config.pools.iter().filter(|(_, pool)| chooses_its_image(pool));
    let clouds =
        file.config.clouds.iter().filter(|(_, cloud)| cloud.image.is_some()).map(|(name, _)| format!("cloud {name}"));
    for place in clouds.chain(pools.map(|(name, _)| format!("pool {name}"))) {
        console.say(format!(
            "The file chooses the image of {place} itself. Change that there, and run `oneburst deploy`."
        ));
    }
    let deployed = Deployed::direct(&file.config.name, cluster.id, controller.state, false);
    deployed.with(&controller, false).print(options.json, console)
}

/// How long `/home` will be away, in a sentence.
fn outage(controller: &VmDisks) -> String {
    let meanwhile = "Jobs run on, and wait if they use it";
    if !controller.are_on_the_host() {
        return format!("/home will be away for the few minutes that a new controller takes to boot. {meanwhile}.");
    }
    let mib = controller.mib_on_the_host();
    format!(
        "/home will be away while a new controller boots, and for up to {} more: oned copies the disks, {}, to the \
         datastore and back, which takes that long if they are full and the link is a gigabit. {meanwhile}.",
        roughly(2 * usual_copy_time(mib)),
        Size::from_mib(mib)
    )
}

/// An upgrade never starts from disks that may be stale.
async fn current_disks<'a>(
    cluster: Cluster<'a>,
    config: &'a Config,
    plan: &Plan,
) -> Result<Option<DiskPlan<'a>>, Error> {
    controller::survey_disks(cluster.home, config, plan).await?.map(DiskPlan::unless_in_doubt).transpose()
}

fn check(controller: &VmRecord, new: &Plan, register: &Register) -> Result<(), Error> {
    let (deployment, _) = given_to(controller, register);
    let changes = differences(controller, &new.file.context_variable().1);
    check_can_be_ended(&controller.disks())?;
    if controller.context_variable(DISKS_VARIABLE).is_none() {
        Err(Error::NeedsState("upgrade"))
    } else if !changes.is_empty() {
        Err(Error::State(format!(
            "run `oneburst deploy` first, since the file differs from the cluster{}",
            listed(changes)
        )))
    } else if deployment.reservations.get(CONTROLLER_ROLE).is_none_or(|reserved| reserved.is_empty()) {
        let problem = "the controller has no reserved address, and running jobs would lose /home with its old one; run \
                       `oneburst stop`, and then this again";
        Err(Error::State(problem.to_owned()))
    } else {
        Ok(())
    }
}

/// The controller once it has passed, or else why it has not.
async fn await_trial(cluster: Cluster<'_>, console: &mut Console<'_>) -> Result<VmRecord, String> {
    let mut progress = Progress::new(cluster.limit);
    loop {
        let found = controller::find(cluster).await;
        if let Ok(Some(controller)) = &found {
            progress.note_copying(&controller.disks());
        }
        let lines = match found {
            Ok(None) => return Err("the new controller's VM is gone".to_owned()),
            Ok(Some(controller)) => match (controller.vm.state, answer_of(&controller)) {
                (_, Some(Answer::TrialFailed(why) | Answer::Refused(why))) => return Err(printable(&why)),
                (VmState::Running, Some(Answer::TrialPassed)) => return Ok(controller),
                (VmState::Pending | VmState::Booting | VmState::Running | VmState::Other, _) => {
                    let problem = controller.attribute(record::PROBLEM).map(printable);
                    [format!("trying the new image: {}", describe(&controller.vm))].into_iter().chain(problem).collect()
                }
                _ => return Err(describe(&controller.vm)),
            },
            Err(error) => vec![error.to_string()],
        };
        progress
            .wait(lines, console)
            .await
            .map_err(|timeout| format!("the new controller was not ready after {timeout}"))?;
    }
}

/// The register comes first: from then on, any controller that is made keeps the new state.
async fn commit(cluster: Cluster<'_>, controller: &VmRecord, console: &mut Console<'_>) -> Result<(), Error> {
    let Cluster { home, register, limit, .. } = cluster;
    let (mut deployment, _) = given_to(controller, register);
    deployment.upgrade.iter_mut().for_each(|upgrade| upgrade.is_committed = true);
    register.set_deployment(&home.client, &deployment).await.map_err(|error| home.blame(error))?;
    let variables = json!({ Deployment::VARIABLE: encode(&deployment) });
    set_context(&home.client, controller.vm.id, &variables, &mut Progress::new(limit), console).await?;
    console.say("The upgrade is committed. Slurm starts, and the pools are refreshed as their jobs end.");
    Ok(())
}

/// It always returns an error.
async fn roll_back(cluster: Cluster<'_>, old: &mut Plan, why: String, console: &mut Console<'_>) -> Result<(), Error> {
    console.say(format!("The new image has failed, so the old one is brought back: {why}"));
    controller::end(cluster, console).await?;
    let config = old.file.config.clone();
    let disks = current_disks(cluster, &config, old).await?;
    controller::make(cluster, old, disks.as_ref(), console).await?;
    until_ready(cluster, console).await?;
    reconcile_register(cluster).await?;
    Err(Error::RolledBack(why))
}
