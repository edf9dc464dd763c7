//! Makes the controller unless it exists, and otherwise gives it the new settings and the tokens that it lacks.

use oneburst_cluster::{CLUSTER_FILE_VARIABLE, ClusterFile, LOGIN_ROLE, Login};
use oneburst_direct::{Deployment, Register, TOKENS_VARIABLE, names};
use oneburst_model::encoding::encode;
use oneburst_model::lasting::{HOST_KEY_VARIABLE, STOP_VARIABLE};
use oneburst_model::{ServiceId, VmState};
use oneburst_opennebula::{Error as CloudError, Vm, VmRecord};
use serde_json::json;

use super::controller::{self, announce, given_to, tidy, until_ready};
use super::plan::Plan;
use super::site::{self, Site};
use crate::cli::Deploy;
use crate::commands::change::{self, is_agreed, roll_out};
use crate::commands::report::{Deployed, remark_on_empty_pools};
use crate::commands::watch::{GRACE, Progress, describe};
use crate::{Console, Error};

pub async fn deploy(file: &ClusterFile, options: &Deploy, console: &mut Console<'_>) -> Result<(), Error> {
    let name = &file.config.name;
    let (mut sites, register) = site::open_all(&options.file, &file.config, &options.access, &[]).await?;
    let mut plan = Plan::new(file, &sites, register.as_ref().map(|it| &it.deployment), options).await?;
    sites[0].client.keep_secret(&plan.file.context_variable().1);
    let home = &sites[0];
    let blame = |error| home.blame(error);
    let mut existing = controller::find(home, plan.deployment.cluster).await?;
    if let Some((controller, register)) =
        existing.as_ref().zip(register.as_ref()).filter(|_| file.config.state.is_some())
    {
        match controller.vm.state {
            VmState::Lost => return Err(Error::ControllerLost(controller.vm.id)),
            VmState::ShuttingDown if !options.dry_run => {
                controller::end(home, plan.deployment.cluster, options.timeout, console).await?;
                existing = None;
            }
            _ if controller::is_on_trial(controller, register) => return Err(Error::UpgradeUnfinished),
            _ => {}
        }
    }
    home.holdings(name).check(&file.config, existing.as_ref()).await?;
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
            console.say(format!("Cluster {name} exists, with VM {} as its controller.", controller.vm.id));
            update(&sites, &register, controller, &mut plan, options, console).await
        }
        None => {
            console.say(&plan);
            controller::make(&sites, &register, &mut plan, options.timeout, console).await.map(|()| false)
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
    if let Some(state) = file.config.state.as_ref().filter(|_| !differs) {
        let record = home.client.vm_record(controller.id).await.map_err(blame)?;
        home.holdings(name).grow_disks(state, &record, console).await?;
    }
    let login_nodes =
        login_nodes(home, cluster, file.config.login.as_ref().filter(|_| !differs)).await.map_err(blame)?;
    let deployed = Deployed::new(name, cluster, "RUNNING", differs).with(&controller, existing.is_none());
    deployed.with_login_nodes(&login_nodes).print(options.json, console)
}

/// The controller asks for them as soon as it is ready. Any that are missing for longer are for `status` to explain.
async fn login_nodes(home: &Site, cluster: ServiceId, login: Option<&Login>) -> Result<Vec<Vm>, CloudError> {
    let Some(login) = login else { return Ok(Vec::new()) };
    let progress = Progress::new(GRACE);
    loop {
        let mut vms = home.vms(cluster).await?;
        vms.retain(|vm| names::parse_worker(cluster, &vm.name).is_some_and(|(pool, _)| pool.as_str() == LOGIN_ROLE));
        if vms.len() >= login.count as usize || progress.pause().await.is_err() {
            return Ok(vms);
        }
    }
}

pub(super) async fn make_register(home: &Site, deployment: &Deployment) -> Result<Register, CloudError> {
    match Register::create(&home.client, &deployment.name, deployment.clone()).await {
        Err(refusal @ CloudError::Refused { .. }) => {
            Register::find(&home.client, home.user.id, &deployment.name).await?.ok_or(refusal)
        }
        outcome => outcome,
    }
}

/// Says whether the cluster still differs from the plan.
async fn update(
    sites: &[Site],
    register: &Register,
    controller: &VmRecord,
    plan: &mut Plan,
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
        let reserved =
            controller::reserve_addresses(home, &plan.file.config, &mut plan.deployment, false, console).await;
        reserved.map_err(|error| home.blame(error))?;
        // Whatever image the pools are to get, this VM keeps its own.
        plan.deployment.controller.iter_mut().for_each(|vm| vm.image = controller.image());
        announce(home, register, &plan.deployment).await?;
    }

    let mut variables = json!({});
    if is_changing && plan.file.config.login.is_some() {
        variables[HOST_KEY_VARIABLE] = json!(home.holdings(&plan.deployment.name).host_key().await?);
    }
    if controller.context_variable(STOP_VARIABLE).is_some() {
        console.say("The cluster was being stopped, and takes jobs again.");
        variables[STOP_VARIABLE] = json!("");
    }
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
