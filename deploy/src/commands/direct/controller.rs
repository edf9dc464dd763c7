//! The controller's VM: finding, making, awaiting and ending it.

use std::collections::BTreeMap;
use std::time::Duration;

use oneburst_cluster::{CONTROLLER_ROLE, Config};
use oneburst_direct::names::{self, Maker};
use oneburst_direct::{Catalogue, Deployment, Recipe, Register, TOKENS_VARIABLE, Tokens, VmChoices};
use oneburst_model::encoding::{decode, encode};
use oneburst_model::lasting::HOST_KEY_VARIABLE;
use oneburst_model::{CONTROLLER_HOST, ServiceId, VmState, printable, record};
use oneburst_opennebula::{Error as CloudError, Vm, VmRecord, listed};

use super::plan::{Plan, controller_choices};
use super::site::Site;
use crate::cli::Deploy;
use crate::commands::change::rollout_of;
use crate::commands::watch::{Progress, check_is_willing, describe};
use crate::{Console, Error};

const SILENCE: &str = "A controller that runs and never reports READY most often cannot reach oned at the cloud's \
                       `endpoint`, or has another image. Log in to it, and run `oneburst doctor`.";

/// A controller's database may take this long to shut down.
pub const SHUTDOWN_GRACE: Duration = Duration::from_secs(180);

/// The first is the cluster's. Any other came of two deploys at once, or of a request that oned carried out late.
async fn controllers(home: &Site, cluster: ServiceId) -> Result<Vec<Vm>, CloudError> {
    Ok(home.vms(cluster).await?.into_iter().filter(|vm| vm.name == names::controller(cluster)).collect())
}

pub async fn find(home: &Site, cluster: ServiceId) -> Result<Option<VmRecord>, Error> {
    let Some(vm) = controllers(home, cluster).await.map_err(|error| home.blame(error))?.into_iter().next() else {
        return Ok(None);
    };
    home.client.vm_record(vm.id).await.map(Some).map_err(|error| home.blame(error))
}

/// Whether it is the new controller of an upgrade that has not been committed.
pub fn is_on_trial(controller: &VmRecord, register: &Register) -> bool {
    given_to(controller, register).0.upgrade.is_some_and(|upgrade| !upgrade.is_committed)
}

pub fn given_to(controller: &VmRecord, register: &Register) -> (Deployment, Tokens) {
    let deployment = controller.context_variable(Deployment::VARIABLE).and_then(decode);
    let tokens = controller.context_variable(TOKENS_VARIABLE).and_then(decode);
    (deployment.unwrap_or_else(|| register.deployment.clone()), tokens.unwrap_or_default())
}

/// The register must know of a cloud before the cluster has a token there.
pub async fn announce(home: &Site, register: &Register, new: &Deployment) -> Result<(), Error> {
    let clouds = register.deployment.clouds.clone().into_iter().chain(new.clouds.clone()).collect();
    register
        .set_deployment(&home.client, &Deployment { clouds, ..register.deployment.clone() })
        .await
        .map_err(|error| home.blame(error))
}

/// Reserves addresses for the login nodes, and if it is `new` and has `[state]`, for the controller.
pub async fn reserve_addresses(
    home: &Site,
    config: &Config,
    deployment: &mut Deployment,
    is_new: bool,
    console: &mut Console<'_>,
) -> Result<(), CloudError> {
    let controller =
        config.state.as_ref().filter(|_| is_new).map(|_| (CONTROLLER_ROLE, 1, controller_choices(config, deployment)));
    let login = config.pools.iter().filter(|(_, pool)| pool.is_login);
    let login =
        login.map(|(name, pool)| (name.as_str(), pool.min, VmChoices::of_pool(config, deployment, name, &home.name)));
    for (role, addresses, choices) in controller.into_iter().chain(login).collect::<Vec<_>>() {
        let (catalogue, mut reserved) = (Catalogue::read(&home.client, home.user.id).await?, BTreeMap::new());
        for typed in choices.login_network.as_deref().map(Some).into_iter().chain([choices.network.as_deref()]) {
            let network = catalogue.network(typed)?.id;
            match home.holdings(&config.name).reserve(role, network, addresses).await {
                Err(CloudError::Refused { reason, .. }) => {
                    console.say(format!(
                        "warning: the address of a new {role} VM will differ from its forerunner's: {reason}"
                    ));
                }
                reservation => drop(reserved.insert(network, reservation?)),
            }
        }
        deployment.reservations.insert(role.to_owned(), reserved);
    }
    Ok(())
}

pub async fn make(
    sites: &[Site],
    register: &Register,
    plan: &mut Plan,
    limit: Duration,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    let (home, cluster, config) = (&sites[0], plan.deployment.cluster, &plan.file.config);
    let (holdings, blame) = (home.holdings(&config.name), |error| home.blame(error));
    reserve_addresses(home, config, &mut plan.deployment, true, console).await.map_err(blame)?;
    let choices = controller_choices(config, &plan.deployment);
    let catalogue = Catalogue::read(&home.client, home.user.id).await.map_err(blame)?;
    let mut recipe = Recipe::new(&home.client, &catalogue, &choices).await.map_err(blame)?;
    let mut variables = vec![plan.file.context_variable(), ("SET_HOSTNAME", CONTROLLER_HOST.to_owned())];
    if let Some(state) = &config.state {
        let image = catalogue.image(choices.image.as_deref().unwrap_or_default()).map_err(blame)?;
        let disks = holdings.provide_disks(state, &image, limit, console).await?;
        recipe = recipe.with_disks(disks.attributes());
        variables.push(disks.variable());
        plan.deployment.controller.iter_mut().for_each(|controller| controller.image = Some(image.id));
    }
    if config.login.is_some() {
        variables.push((HOST_KEY_VARIABLE, holdings.host_key().await?));
    }
    announce(home, register, &plan.deployment).await?;
    let mut tokens = Tokens::new();
    for site in sites {
        tokens.insert(site.name.clone(), site.new_token(cluster).await?);
    }
    let tokens = encode(&tokens);
    variables.extend([(Deployment::VARIABLE, encode(&plan.deployment)), (TOKENS_VARIABLE, tokens.clone())]);
    let made = recipe.make(&home.client, &names::controller(cluster), CONTROLLER_ROLE, variables).await;
    let problem = |error: CloudError| error.in_brief().replace(&tokens, "(hidden)");
    let id = made.map_err(|error| Error::InCloud { cloud: home.name.clone(), problem: problem(error) })?;
    console.say(format!("Started the controller, VM {id}."));
    Ok(())
}

/// Shuts the controller down, and returns once its disks and its address are free. The workers run on.
pub async fn end(home: &Site, cluster: ServiceId, limit: Duration, console: &mut Console<'_>) -> Result<(), Error> {
    let mut progress = Progress::new(limit + SHUTDOWN_GRACE);
    while let Some(VmRecord { vm, .. }) = find(home, cluster).await? {
        let is_overdue = progress.elapsed() > SHUTDOWN_GRACE.min(limit);
        let mut lines = vec![format!("ending the controller: {}", describe(&vm))];
        if vm.state == VmState::Lost {
            return Err(Error::ControllerLost(vm.id));
        } else if is_overdue || vm.state != VmState::ShuttingDown {
            match home.client.act_on_vm(vm.id, if is_overdue { "terminate-hard" } else { "terminate" }).await {
                // Some states take no terminate, and pass.
                Err(CloudError::Refused { reason, .. }) => lines.push(reason),
                outcome => outcome.map_err(|error| home.blame(error))?,
            }
        }
        progress.show(lines, console);
        let late =
            |waited| Error::State(format!("the controller has not ended after {waited}{}", listed(progress.last())));
        progress.pause().await.map_err(late)?;
    }
    Ok(())
}

/// Makes the register say what the controller has, and revokes the tokens that `deploy` made and no controller got.
pub async fn tidy(sites: &[Site], register: &Register) -> Result<(), CloudError> {
    let (home, cluster) = (&sites[0], register.deployment.cluster);
    let Some(controller) = controllers(home, cluster).await?.into_iter().next() else { return Ok(()) };
    let (deployment, tokens) = given_to(&home.client.vm_record(controller.id).await?, register);
    for site in sites {
        let kept = tokens.get(&site.name).filter(|_| deployment.clouds.contains_key(&site.name));
        site.revoke_tokens(|token| Maker::Deploy.has_made(cluster, token) && Some(token) != kept).await?;
    }
    register.set_deployment(&home.client, &deployment).await
}

pub async fn until_ready(
    home: &Site,
    cluster: ServiceId,
    options: &Deploy,
    console: &mut Console<'_>,
) -> Result<Vm, Error> {
    let mut progress = Progress::new(options.timeout);
    let look = async || {
        let all = controllers(home, cluster).await?;
        let Some((first, twins)) = all.split_first() else { return Ok(None) };
        for twin in twins {
            // It is refused while the VM boots, and is then tried at the next look.
            home.client.terminate_hard(twin.id).await.ok();
        }
        Ok(Some((home.client.vm_record(first.id).await?, twins.is_empty())))
    };
    loop {
        let seen = look().await;
        seen.iter().flatten().try_for_each(|(record, _)| check_is_willing(record))?;
        let (lines, is_silent) = match seen {
            Ok(None) => return Err(Error::ControllerStopped("its VM is gone".to_owned())),
            Ok(Some((record, is_alone))) => match (record.vm.state, rollout_of(&record).and_then(|it| it.refusal)) {
                (VmState::Running, _) if record.vm.ready && is_alone => return Ok(record.vm),
                (VmState::Running, Some(refusal)) if !record.vm.ready => {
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
        progress.show(lines, console);
        if let Err(waited) = progress.pause().await {
            let reasons = listed(progress.last().iter().map(String::as_str).chain(is_silent.then_some(SILENCE)));
            return Err(Error::ControllerNotReady { waited, reasons });
        }
    }
}
