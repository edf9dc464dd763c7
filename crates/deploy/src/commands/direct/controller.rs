//! The controller's VM: finding, making, awaiting and ending it.

use std::collections::BTreeMap;

use oneburst_cluster::Config;
use oneburst_model::encoding::{decode, encode};
use oneburst_model::persistent_state::HOST_KEY_VARIABLE;
use oneburst_model::standby::OWN_ID_VARIABLE;
use oneburst_model::{CONTROLLER_HOST, CONTROLLER_ROLE, VmState, printable, record};
use oneburst_opennebula::direct::names::{self, Maker};
use oneburst_opennebula::direct::{Deployment, Recipe, Register, TOKENS_VARIABLE, Tokens, VmChoices};
use oneburst_opennebula::{Error as CloudError, Phase, Vm, VmRecord};

use super::cloud_login::{CloudLogin, new_tokens};
use super::plan::Plan;
use super::{Cluster, standby};
use crate::commands::disks::{DiskPlan, Ending, check_can_be_ended};
use crate::commands::progress::Progress;
use crate::commands::verdict::{Verdict, rollout_of, verdict_of};
use crate::commands::watch::{check_has_not_refused, describe};
use crate::{Console, Error};

const SILENCE: &str = "A controller that runs and never reports READY most often cannot reach oned at the cloud's \
                       `endpoint`, or has another image. Log in to it, and run `oneburst doctor`.";

/// The first is the cluster's. Any other came of a request that oned carried out late. A standby and a former primary
/// are left out.
async fn controllers(cluster: Cluster<'_>) -> Result<Vec<Vm>, CloudError> {
    let epoch = cluster.holdings().witness().current().await?;
    let all = cluster.home.controllers(cluster.id).await?;
    Ok(all.into_iter().filter(|member| member.is_primary_in(epoch)).map(|member| member.vm).collect())
}

pub async fn find(cluster: Cluster<'_>) -> Result<Option<VmRecord>, Error> {
    let blame = |error| cluster.home.blame(error);
    let Some(vm) = controllers(cluster).await.map_err(blame)?.into_iter().next() else { return Ok(None) };
    cluster.home.client.vm_record(vm.id).await.map(Some).map_err(blame)
}

/// Whether it is the new controller of an upgrade that has not been committed.
pub fn is_on_trial(controller: &VmRecord, register: &Register) -> bool {
    given_to(controller, register).0.upgrade.is_some_and(|upgrade| !upgrade.is_committed)
}

/// The deployment and the tokens in the controller's context.
pub fn given_to(controller: &VmRecord, register: &Register) -> (Deployment, Tokens) {
    let deployment = controller.context_variable(Deployment::VARIABLE).and_then(decode);
    let tokens = controller.context_variable(TOKENS_VARIABLE).and_then(decode);
    (deployment.unwrap_or_else(|| register.deployment.clone()), tokens.unwrap_or_default())
}

/// The register must know of a cloud before the cluster has a token there.
pub async fn announce(Cluster { home, register, .. }: Cluster<'_>, new: &Deployment) -> Result<(), Error> {
    let mut deployment = register.deployment.clone();
    deployment.clouds.extend(new.clouds.clone());
    register.set_deployment(&home.client, &deployment).await.map_err(|error| home.blame(error))
}

/// Reserves addresses for the login nodes, and if it `is_new` and has data disks, for the controller.
pub async fn reserve_addresses(
    home: &CloudLogin,
    plan: &mut Plan,
    is_new: bool,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    let (config, deployment, blame) = (&plan.file.config, &mut plan.deployment, |error| home.blame(error));
    let controller = config
        .data_disks()
        .filter(|_| is_new)
        .map(|_| (CONTROLLER_ROLE, 1, VmChoices::of_controller(config, deployment)));
    let login_pools = config.pools.iter().filter(|(name, _)| config.is_login(name.as_str()));
    let login_nodes = login_pools
        .map(|(name, pool)| (name.as_str(), pool.min, VmChoices::of_pool(config, deployment, name, &home.name)));
    for (role, addresses, choices) in controller.into_iter().chain(login_nodes).collect::<Vec<_>>() {
        let (catalogue, mut reserved) = (home.catalogue().await?, BTreeMap::new());
        for typed in choices.login_network.as_deref().map(Some).into_iter().chain([choices.network.as_deref()]) {
            let network = catalogue.network(typed).map_err(blame)?.id;
            match home.holdings(&config.name).reservations().reserve(role, network, addresses).await {
                Err(CloudError::Refused { reason, .. }) => {
                    console.say(format!(
                        "warning: the address of a new {role} VM will differ from its forerunner's: {reason}"
                    ));
                }
                reservation => drop(reserved.insert(network, reservation.map_err(blame)?)),
            }
        }
        deployment.reservations.insert(role.to_owned(), reserved);
    }
    Ok(())
}

/// Looks up how the plan's controller would get its disks. `None` for a throwaway cluster.
pub async fn survey_disks<'a>(
    home: &'a CloudLogin,
    config: &'a Config,
    plan: &Plan,
) -> Result<Option<DiskPlan<'a>>, Error> {
    let image = VmChoices::of_controller(&plan.file.config, &plan.deployment).image.unwrap_or_default();
    let image = home.catalogue().await?.image(&image).map_err(|error| home.blame(error))?;
    DiskPlan::survey(home.holdings(&config.name).disks(), config, &image).await
}

pub async fn make(
    cluster: Cluster<'_>,
    plan: &mut Plan,
    disk_plan: Option<&DiskPlan<'_>>,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    let Cluster { home, limit, .. } = cluster;
    let blame = |error| home.blame(error);
    standby::dismiss(cluster, true, console).await?;
    reserve_addresses(home, plan, true, console).await?;
    let choices = VmChoices::of_controller(&plan.file.config, &plan.deployment);
    let catalogue = home.catalogue().await?;
    let mut recipe = Recipe::new(&home.client, &catalogue, &choices).await.map_err(blame)?;
    let mut variables = vec![plan.file.context_variable(), ("SET_HOSTNAME", CONTROLLER_HOST.to_owned())];
    if let Some(disk_plan) = disk_plan {
        let image = catalogue.image(choices.image.as_deref().unwrap_or_default()).map_err(blame)?;
        let disks = disk_plan.carry_out(limit, console).await?;
        variables.extend(disks.variables());
        variables.extend(plan.file.config.controller.standby.then(|| (OWN_ID_VARIABLE, "$VMID".to_owned())));
        recipe = recipe.with_disks(disks.attributes()).with_attributes(disks.vm_attributes);
        plan.deployment.controller.iter_mut().for_each(|controller| controller.image = Some(image.id));
    }
    if plan.file.config.login.is_some() {
        variables.push((HOST_KEY_VARIABLE, cluster.holdings().host_key().await?));
    }
    announce(cluster, &plan.deployment).await?;
    let tokens = encode(&new_tokens(cluster.logins, cluster.id).await?);
    variables.extend([(Deployment::VARIABLE, encode(&plan.deployment)), (TOKENS_VARIABLE, tokens.clone())]);
    let made = recipe.make(&home.client, &names::controller(cluster.id), CONTROLLER_ROLE, variables).await;
    let problem = |error: CloudError| error.in_brief().replace(&tokens, "(hidden)");
    let id = made.map_err(|error| Error::InCloud { cloud: home.name.clone(), problem: problem(error) })?;
    console.say(format!("Started the controller, VM {id}."));
    Ok(())
}

/// Says what a controller of an earlier release keeps on its own disk, before a command ends it.
pub fn remark_on_what_is_not_kept(controller: &VmRecord, console: &mut Console<'_>) {
    if rollout_of(controller).is_some_and(|rollout| rollout.overridden_keys.is_none()) {
        console.say(
            "This controller is of a release that keeps /root, /var/local and its logs on its own disk, which goes with \
             it. Installing the new package on such a controller moves them to the state disk.",
        );
    }
}

/// Ends the controller, and returns once its disks and its address are free. The workers run on.
pub async fn end(cluster: Cluster<'_>, console: &mut Console<'_>) -> Result<(), Error> {
    standby::dismiss(cluster, true, console).await?;
    while let Some(controller) = find(cluster).await? {
        Ending::new(cluster.holdings().disks(), controller.vm.id, cluster.limit).finish(console).await?;
    }
    Ok(())
}

/// The controller that `deploy` is to go on with, after whatever an earlier command has left unfinished.
///
/// One that is on its way down is waited for. One that has never booted is ended, so that a new one can be made.
pub async fn find_settled(cluster: Cluster<'_>, console: &mut Console<'_>) -> Result<Option<VmRecord>, Error> {
    let mut progress = Progress::new(cluster.limit);
    standby::await_takeover(cluster, console).await?;
    loop {
        let Some(controller) = find(cluster).await? else { return Ok(None) };
        let vm = controller.disks();
        check_can_be_ended(&vm)?;
        if vm.phase == Phase::NeverBooted && !vm.disks.is_empty() {
            end(cluster, console).await?;
        } else if controller.vm.state == VmState::ShuttingDown && !vm.disks.is_empty() {
            progress.note_copying(&vm);
            progress.wait(vec![describe(&controller.vm)], console).await.map_err(Error::ControllerNotEnded)?;
        } else {
            return Ok(Some(controller));
        }
    }
}

/// Makes the register say what the controller has, and revokes the tokens that `deploy` made and no controller got.
pub async fn reconcile_register(cluster: Cluster<'_>) -> Result<(), Error> {
    let Cluster { id, home, register, .. } = cluster;
    let blame = |error| home.blame(error);
    let Some(controller) = find(cluster).await? else { return Ok(()) };
    let (deployment, tokens) = given_to(&controller, register);
    // Zones of a federation share their tokens, so one that is kept for any cloud is spared in all.
    let kept = tokens.iter().filter(|(cloud, _)| deployment.clouds.contains_key(*cloud));
    let kept: Vec<_> = kept.map(|(_, token)| token).collect();
    for login in cluster.logins {
        login
            .revoke_tokens(|token| Maker::Deploy.has_made(id, token) && !kept.contains(&token))
            .await
            .map_err(blame)?;
    }
    register.set_deployment(&home.client, &deployment).await.map_err(blame)
}

pub async fn until_ready(cluster: Cluster<'_>, console: &mut Console<'_>) -> Result<Vm, Error> {
    let home = cluster.home;
    let mut progress = Progress::new(cluster.limit);
    let look = async || {
        let all = controllers(cluster).await?;
        let Some((first, twins)) = all.split_first() else { return Ok(None) };
        for twin in twins {
            if home.client.vm_record(twin.id).await?.disks().disks.is_empty() {
                // It is refused while the VM boots, and is then tried at the next look.
                home.client.terminate_hard(twin.id).await.ok();
            }
        }
        Ok(Some((home.client.vm_record(first.id).await?, twins.is_empty())))
    };
    loop {
        let seen = look().await;
        if let Ok(Some((record, _))) = &seen {
            check_has_not_refused(record)?;
            check_can_be_ended(&record.disks())?;
            progress.note_copying(&record.disks());
        }
        let (lines, is_silent) = match seen {
            Ok(None) => return Err(Error::ControllerStopped("its VM is gone".to_owned())),
            Ok(Some((record, is_alone))) => match (record.vm.state, verdict_of(&record)) {
                (VmState::Running, verdict) if record.vm.ready && is_alone && verdict.is_in_force()? => {
                    return Ok(record.vm);
                }
                (VmState::Running, Verdict::Refused(refusal)) if !record.vm.ready => {
                    return Err(Error::ChangeRefused(printable(&refusal)));
                }
                (VmState::Pending | VmState::Booting | VmState::Running | VmState::Other, _) => {
                    let problem = record.attribute(record::PROBLEM).map(printable);
                    let is_silent = record.vm.state == VmState::Running && problem.is_none();
                    ([describe(&record.vm)].into_iter().chain(problem).collect(), is_silent)
                }
                _ => return Err(Error::ControllerStopped(describe(&record.vm))),
            },
            Err(error @ CloudError::Unreachable { .. }) => (vec![error.in_brief()], false),
            Err(error) => return Err(home.blame(error)),
        };
        if let Err(mut timeout) = progress.wait(lines, console).await {
            timeout.awaited.extend(is_silent.then(|| SILENCE.to_owned()));
            return Err(Error::ControllerNotReady(timeout));
        }
    }
}
