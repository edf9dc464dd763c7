//! Makes the controller unless it exists, and otherwise gives it the new settings and the tokens that it lacks.

use oneburst_cluster::{CLUSTER_FILE_VARIABLE, CONTROLLER_ROLE, ClusterFile};
use oneburst_direct::names::{self, Maker};
use oneburst_direct::{Deployment, Register, TOKENS_VARIABLE, Tokens};
use oneburst_model::encoding::{decode, encode};
use oneburst_model::{CONTROLLER_HOST, ServiceId, VmState, printable, record};
use oneburst_opennebula::{Error as CloudError, Vm, VmRecord, listed};
use serde_json::json;

use super::plan::Plan;
use super::site::{self, Site};
use crate::cli::Deploy;
use crate::commands::change::{self, is_agreed, roll_out, rollout_of};
use crate::commands::report::{Deployed, remark_on_empty_pools};
use crate::commands::watch::{Progress, describe};
use crate::{Console, Error};

const SILENCE: &str = "A controller that runs and never reports READY most often cannot reach oned at the cloud's \
                       `endpoint`, or has another image. Log in to it, and run `oneburst doctor`.";

pub async fn deploy(file: &ClusterFile, options: &Deploy, console: &mut Console<'_>) -> Result<(), Error> {
    let name = &file.config.name;
    let (mut sites, register) = site::open_all(&options.file, &file.config, &options.access, &[]).await?;
    let mut plan = Plan::new(file, &sites, register.as_ref().map(|it| &it.deployment), options).await?;
    sites[0].client.keep_secret(&plan.file.context_variable().1);
    let home = &sites[0];
    let blame = |error| home.blame(error);
    let existing = controllers(home, plan.deployment.cluster).await.map_err(blame)?.into_iter().next();
    if existing.is_none() && options.dry_run {
        return console.print(match options.json {
            true => format!("{:#}", plan.to_json()),
            false => format!("{plan}\nThis was a dry run: nothing was made."),
        });
    }
    let register = match register {
        Some(register) => register,
        None => make_register(home, &plan.deployment).await.map_err(blame)?,
    };
    plan.deployment.cluster = register.deployment.cluster;
    let cluster = plan.deployment.cluster;

    let outcome = match &existing {
        Some(controller) => {
            console.say(format!("Cluster {name} exists, with VM {} as its controller.", controller.id));
            let record = home.client.vm_record(controller.id).await.map_err(blame)?;
            update(&sites, &register, &record, &plan, options, console).await
        }
        None => {
            console.say(&plan);
            make_controller(&sites, &register, &plan, console).await.map(|()| false)
        }
    };
    if options.dry_run {
        return Deployed::new(name, cluster, "RUNNING", outcome?).print(options.json, console);
    } else if !matches!(outcome, Err(Error::ChangeUnfinished { .. })) {
        let tidied = tidy(&sites, &register).await.map_err(blame);
        outcome.as_ref().map_or(Ok(()), |_| tidied)?;
    }
    let differs = outcome?;
    if existing.is_none() && options.no_wait {
        return Deployed::starting(name, cluster).print(options.json, console);
    }
    let controller = until_ready(home, cluster, options, console).await?;
    if existing.is_none() {
        remark_on_empty_pools(&plan.file.config, console);
    }
    Deployed::new(name, cluster, "RUNNING", differs).with(&controller, existing.is_none()).print(options.json, console)
}

/// The first is the cluster's. Any other came of two deploys at once, or of a request that oned carried out late.
async fn controllers(home: &Site, cluster: ServiceId) -> Result<Vec<Vm>, CloudError> {
    Ok(home.vms(cluster).await?.into_iter().filter(|vm| vm.name == names::controller(cluster)).collect())
}

pub(super) async fn make_register(home: &Site, deployment: &Deployment) -> Result<Register, CloudError> {
    match Register::create(&home.client, &deployment.name, deployment.clone()).await {
        Err(refusal @ CloudError::Refused { .. }) => {
            Register::find(&home.client, home.user.id, &deployment.name).await?.ok_or(refusal)
        }
        outcome => outcome,
    }
}

/// The register must know of a cloud before the cluster has a token there.
async fn announce(home: &Site, register: &Register, new: &Deployment) -> Result<(), Error> {
    let clouds = register.deployment.clouds.clone().into_iter().chain(new.clouds.clone()).collect();
    register
        .set_deployment(&home.client, &Deployment { clouds, ..register.deployment.clone() })
        .await
        .map_err(|error| home.blame(error))
}

async fn make_controller(
    sites: &[Site],
    register: &Register,
    plan: &Plan,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    let (home, cluster) = (&sites[0], plan.deployment.cluster);
    announce(home, register, &plan.deployment).await?;
    let mut tokens = Tokens::new();
    for site in sites {
        tokens.insert(site.name.clone(), site.new_token(cluster).await?);
    }
    let tokens = encode(&tokens);
    let variables = vec![
        plan.file.context_variable(),
        (Deployment::VARIABLE, encode(&plan.deployment)),
        (TOKENS_VARIABLE, tokens.clone()),
        ("SET_HOSTNAME", CONTROLLER_HOST.to_owned()),
    ];
    let made = plan.controller.make(&home.client, &names::controller(cluster), CONTROLLER_ROLE, variables).await;
    let problem = |error: CloudError| error.in_brief().replace(&tokens, "(hidden)");
    let id = made.map_err(|error| Error::InCloud { cloud: home.name.clone(), problem: problem(error) })?;
    console.say(format!("Started the controller, VM {id}."));
    Ok(())
}

/// Says whether the cluster still differs from the plan.
async fn update(
    sites: &[Site],
    register: &Register,
    controller: &VmRecord,
    plan: &Plan,
    options: &Deploy,
    console: &mut Console<'_>,
) -> Result<bool, Error> {
    let (home, cluster, file) = (&sites[0], plan.deployment.cluster, plan.file.context_variable().1);
    let (deployed, mut tokens) = given_to(controller, register);
    let changes = [change::differences(controller, &file), plan.differences(&deployed)].concat();
    let is_changing = !changes.is_empty() && is_agreed(&changes, options, console);
    let differs = !changes.is_empty() && !is_changing;
    if options.dry_run {
        return Ok(differs);
    } else if !matches!(controller.vm.state, VmState::Pending | VmState::Booting | VmState::Running | VmState::Other) {
        return Err(Error::ControllerStopped(describe(&controller.vm)));
    } else if is_changing {
        announce(home, register, &plan.deployment).await?;
    }

    let mut variables = json!({});
    for site in sites.iter().filter(|site| is_changing || deployed.clouds.contains_key(&site.name)) {
        // From here one cannot see that the controller has lost a token that still works, so --yes always gives one.
        if options.yes && !is_changing || !site.has_a_token(cluster, tokens.get(&site.name)).await? {
            tokens.insert(site.name.clone(), site.new_token(cluster).await?);
            variables[TOKENS_VARIABLE] = json!(encode(&tokens));
            console.say(format!("The controller gets a new token for cloud {}.", site.name));
        }
    }
    if is_changing {
        variables[CLUSTER_FILE_VARIABLE] = json!(file);
        variables[Deployment::VARIABLE] = json!(encode(&plan.deployment));
        roll_out(&home.client, controller, variables, &[CLUSTER_FILE_VARIABLE, Deployment::VARIABLE], options, console)
            .await?;
        console.say("The change is in force. Older VMs go as they fall idle, or with `oneburst pool refresh`.");
    } else if variables != json!({}) {
        roll_out(&home.client, controller, variables, &[], options, console).await?;
    }
    Ok(differs)
}

fn given_to(controller: &VmRecord, register: &Register) -> (Deployment, Tokens) {
    let deployment = controller.context_variable(Deployment::VARIABLE).and_then(decode);
    let tokens = controller.context_variable(TOKENS_VARIABLE).and_then(decode);
    (deployment.unwrap_or_else(|| register.deployment.clone()), tokens.unwrap_or_default())
}

/// Makes the register say what the controller has, and revokes the tokens that `deploy` made and no controller got.
async fn tidy(sites: &[Site], register: &Register) -> Result<(), CloudError> {
    let (home, cluster) = (&sites[0], register.deployment.cluster);
    let Some(controller) = controllers(home, cluster).await?.into_iter().next() else { return Ok(()) };
    let (deployment, tokens) = given_to(&home.client.vm_record(controller.id).await?, register);
    for site in sites {
        let kept = tokens.get(&site.name).filter(|_| deployment.clouds.contains_key(&site.name));
        site.revoke_tokens(|token| Maker::Deploy.has_made(cluster, token) && Some(token) != kept).await?;
    }
    register.set_deployment(&home.client, &deployment).await
}

async fn until_ready(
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
        let (lines, is_silent) = match look().await {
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
