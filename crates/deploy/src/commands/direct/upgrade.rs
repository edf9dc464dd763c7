//! `upgrade`: replaces the controller with one from a new image, on the same disks and at the same address.
//!
//! The new controller is on trial until it is told that the upgrade is committed. It copies the state before it touches
//! it, and a controller that finds a copy from another trial than its own puts that back. So whatever is cut off, the next
//! controller starts from a state that is whole, and this command need remember nothing.

use oneburst_cluster::{Config, Size};
use oneburst_model::encoding::encode;
use oneburst_model::lasting::{self, Answer, DISKS_VARIABLE};
use oneburst_model::{CONTROLLER_ROLE, ServiceId, VmState, printable, record, roughly};
use oneburst_opennebula::direct::data_disks::usual_copy_time;
use oneburst_opennebula::direct::names::random_text;
use oneburst_opennebula::direct::{Catalogue, Deployment, Register};
use oneburst_opennebula::{VmDisks, VmRecord, listed};
use serde_json::json;

use super::controller::{self, given_to, is_on_trial, tidy, until_ready};
use super::plan::Plan;
use super::site::{self, Site};
use super::stop::check_has_data;
use crate::cli::{Deploy, Upgrade};
use crate::commands::change::{differences, set_context};
use crate::commands::disks::{DiskPlan, check_can_be_ended};
use crate::commands::progress::Progress;
use crate::commands::report::Deployed;
use crate::commands::watch::{answer_of, describe};
use crate::{Console, Error};

pub async fn upgrade(options: &Upgrade, console: &mut Console<'_>) -> Result<(), Error> {
    let (file, sites, _) = site::open_lasting("upgrade", &options.file, &options.access).await?;
    let lock = super::lock(&sites, &file.config, "upgrade", options.timeout, console).await?;
    lock.hold_during(upgrade_locked(options, console)).await
}

async fn upgrade_locked(options: &Upgrade, console: &mut Console<'_>) -> Result<(), Error> {
    let (file, sites, register) = site::open_lasting("upgrade", &options.file, &options.access).await?;
    let (home, cluster) = (&sites[0], register.deployment.cluster);
    check_has_data(home, &file.config, "upgrade").await?;
    let blame = |error| home.blame(error);
    let catalogue = Catalogue::read(&home.client, home.user.id).await.map_err(blame)?;
    let image = catalogue.image(&options.image.as_typed()).map_err(blame)?.id;

    let as_before = Deploy::as_before(&options.file, &options.access, options.timeout, options.json);
    let mut new_options = Deploy::as_before(&options.file, &options.access, options.timeout, options.json);
    new_options.vms.every.image = Some(options.image.clone());
    let mut new = Plan::new(&file, &sites, Some(&register.deployment), &new_options).await?;
    new.deployment.controller.iter_mut().for_each(|controller| controller.image = Some(image));
    new.deployment.upgrade = Some(lasting::Upgrade { id: random_text(), is_committed: false });
    // Made now, so that an old image that has gone is found while the old controller still runs.
    let old = Plan::new(&file, &sites, Some(&register.deployment), &as_before).await;
    let mut old = old.map_err(|error| Error::State(format!("a failed upgrade could not be taken back: {error}")))?;

    let existing = controller::find(home, cluster).await?;
    existing.iter().try_for_each(|controller| check(controller, &new, &register))?;
    let is_going = |vm: &VmRecord| matches!(vm.vm.state, VmState::ShuttingDown | VmState::PoweredOff);
    let has_the_image = |vm: &&VmRecord| vm.image() == Some(image) && !is_going(vm);
    let is_due = match existing.as_ref().filter(has_the_image) {
        Some(controller) => is_on_trial(controller, &register),
        None => {
            if let Some(controller) = &existing {
                console.say(outage(&controller.disks()));
                controller::remark_on_what_is_not_kept(controller, console);
            }
            controller::end(home, &register, options.timeout, console).await?;
            let disks = current_disks(home, &file.config, &new).await?;
            let made = controller::make(&sites, &register, &mut new, disks.as_ref(), options.timeout, console).await;
            if let Err(error) = made {
                return roll_back(&sites, &register, &mut old, error.to_string(), &as_before, console).await;
            }
            true
        }
    };
    if is_due {
        match await_trial(home, cluster, options, console).await {
            Ok(controller) => commit(home, &register, &controller, options, console).await?,
            Err(why) => return roll_back(&sites, &register, &mut old, why, &as_before, console).await,
        }
    }
    let controller = until_ready(home, cluster, &as_before, console).await?;
    tidy(&sites, &register).await.map_err(blame)?;
    home.holdings(&file.config.name).disks().note_controller(controller.id).await.map_err(blame)?;
    let clouds =
        file.config.clouds.iter().filter(|(_, cloud)| cloud.image.is_some()).map(|(name, _)| format!("cloud {name}"));
    let pools = file
        .config
        .pools
        .iter()
        .filter(|(_, it)| it.image.is_some() || it.template.is_some() || !it.in_cloud.is_empty());
    for place in clouds.chain(pools.map(|(name, _)| format!("pool {name}"))) {
        console.say(format!(
            "The file chooses the image of {place} itself. Change that there, and run `oneburst deploy`."
        ));
    }
    Deployed::new(&file.config.name, cluster, "RUNNING", false).with(&controller, false).print(options.json, console)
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
async fn current_disks<'a>(home: &'a Site, config: &'a Config, plan: &Plan) -> Result<Option<DiskPlan<'a>>, Error> {
    controller::survey_disks(home, config, plan).await?.map(DiskPlan::unless_in_doubt).transpose()
}

fn check(controller: &VmRecord, new: &Plan, register: &Register) -> Result<(), Error> {
    let changes = differences(controller, &new.file.context_variable().1);
    check_can_be_ended(&controller.disks())?;
    if controller.context_variable(DISKS_VARIABLE).is_none() {
        Err(Error::NeedsState("upgrade"))
    } else if !changes.is_empty() {
        Err(Error::State(format!(
            "run `oneburst deploy` first, since the file differs from the cluster{}",
            listed(changes)
        )))
    } else if given_to(controller, register)
        .0
        .reservations
        .get(CONTROLLER_ROLE)
        .is_none_or(|reserved| reserved.is_empty())
    {
        let problem = "the controller has no reserved address, and running jobs would lose /home with its old one; run \
                       `oneburst stop`, and then this again";
        Err(Error::State(problem.to_owned()))
    } else {
        Ok(())
    }
}

/// The controller once it has passed, or else why it has not.
async fn await_trial(
    home: &Site,
    cluster: ServiceId,
    options: &Upgrade,
    console: &mut Console<'_>,
) -> Result<VmRecord, String> {
    let mut progress = Progress::new(options.timeout);
    loop {
        let found = controller::find(home, cluster).await;
        if let Ok(Some(controller)) = &found {
            progress.follow(&controller.disks());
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
        progress.show(lines, console);
        let late = |waited| format!("the new controller was not ready after {waited}{}", listed(progress.last()));
        progress.pause().await.map_err(late)?;
    }
}

/// The register comes first: from then on, any controller that is made keeps the new state.
async fn commit(
    home: &Site,
    register: &Register,
    controller: &VmRecord,
    options: &Upgrade,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    let (mut deployment, _) = given_to(controller, register);
    deployment.upgrade.iter_mut().for_each(|upgrade| upgrade.is_committed = true);
    register.set_deployment(&home.client, &deployment).await.map_err(|error| home.blame(error))?;
    let (variables, mut progress) =
        (json!({ Deployment::VARIABLE: encode(&deployment) }), Progress::new(options.timeout));
    set_context(&home.client, controller.vm.id, &variables, &mut progress, console).await?;
    console.say("The upgrade is committed. Slurm starts, and the pools are refreshed as their jobs end.");
    Ok(())
}

/// It always returns an error.
async fn roll_back(
    sites: &[Site],
    register: &Register,
    old: &mut Plan,
    why: String,
    options: &Deploy,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    let (home, cluster) = (&sites[0], old.deployment.cluster);
    console.say(format!("The new image has failed, so the old one is brought back: {why}"));
    controller::end(home, register, options.timeout, console).await?;
    let config = old.file.config.clone();
    let disks = current_disks(home, &config, old).await?;
    controller::make(sites, register, old, disks.as_ref(), options.timeout, console).await?;
    until_ready(home, cluster, options, console).await?;
    tidy(sites, register).await.map_err(|error| home.blame(error))?;
    Err(Error::RolledBack(why))
}
