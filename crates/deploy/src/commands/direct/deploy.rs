//! Makes the controller unless it exists, and otherwise gives it the new settings and the tokens that it lacks.

use oneburst_cluster::{CLUSTER_FILE_VARIABLE, ClusterFile, LOGIN_ROLE, Login};
use oneburst_model::VmState;
use oneburst_model::encoding::encode;
use oneburst_model::persistent_state::{HOST_KEY_VARIABLE, STOP_VARIABLE};
use oneburst_model::standby::SUCCESSOR_VARIABLE;
use oneburst_opennebula::direct::{ControllerVm, Deployment, Register, SSH_KEY_VARIABLE, TOKENS_VARIABLE, names};
use oneburst_opennebula::{Error as CloudError, Phase, Vm, VmRecord, listed};
use serde_json::json;

use super::cloud_login::{self, CloudLogin};
use super::controller::{self, announce, given_to, reconcile_register, until_ready};
use super::needs::Needs;
use super::plan::Plan;
use super::{Cluster, destroy, standby};
use crate::cli::Deploy;
use crate::commands::agree_on_cleartext;
use crate::commands::change::{self, is_agreed, roll_out};
use crate::commands::disks;
use crate::commands::lock::Lock;
use crate::commands::new_options::controller_options_that_differ;
use crate::commands::progress::Progress;
use crate::commands::report::{Deployed, print_dry_run, remark_on_empty_pools};
use crate::commands::watch::{GRACE, describe};
use crate::{Console, Error};

pub async fn deploy(file: &ClusterFile, options: &Deploy, console: &mut Console<'_>) -> Result<(), Error> {
    if options.dry_run {
        return deploy_locked(file, options, console).await;
    }
    let (logins, _) = cloud_login::open_all(&options.file, &file.config, &options.access, None).await?;
    let lock = Lock::take(logins[0].holdings(&file.config.name), "deploy", options.timeout, console).await?;
    lock.hold_during(deploy_locked(file, options, console)).await
}

pub async fn deploy_locked(file: &ClusterFile, options: &Deploy, console: &mut Console<'_>) -> Result<(), Error> {
    let (config, name) = (&file.config, &file.config.name);
    let (mut logins, register) = cloud_login::open_all(&options.file, config, &options.access, None).await?;
    let earlier = register.as_ref().map(|register| &register.deployment);
    let mut plan = Plan::new(file, &logins, earlier, options).await?;
    logins[0].client.keep_secret(&plan.file.context_variable().1);
    let (home, id) = (&logins[0], plan.deployment.cluster);
    let (disks, blame) = (home.holdings(name).disks(), |error| home.blame(error));
    let registered = register.as_ref().map(|register| Cluster::new(&logins, register, options.timeout));
    let existing = match registered {
        Some(cluster) if options.dry_run => controller::find(cluster).await?,
        Some(cluster) => controller::find_settled(cluster, console).await?,
        None => None,
    };
    if let Some((controller, register)) = existing.as_ref().zip(register.as_ref()) {
        if controller::is_on_trial(controller, register) {
            return Err(Error::UpgradeUnfinished);
        } else if options.from_copy {
            return Err(Error::RunsAlready);
        }
    }
    disks::check_file_fits(disks, config, existing.as_ref()).await?;
    if existing.is_none() && !options.dry_run {
        console.say(&plan);
    }
    let is_known = |endpoint: &&str| earlier.is_some_and(|it| it.clouds.values().any(|it| it.endpoint == *endpoint));
    let endpoints = plan.deployment.clouds.values().map(|access| access.endpoint.as_str());
    agree_on_cleartext(endpoints.filter(|endpoint| !is_known(endpoint)), options, console)?;

    let new_register;
    let (cluster, differs) = if let Some((controller, cluster)) = existing.as_ref().zip(registered) {
        console.say(format!("Cluster {name} exists, with VM {} as its controller.", controller.vm.id));
        let outcome = update(cluster, controller, &mut plan, options, console).await;
        if options.dry_run {
            return Deployed::direct(name, id, controller.vm.state, outcome?).print(options.json, console);
        }
        (cluster, reconcile_after(outcome, cluster).await?)
    } else {
        if let Some(register) = &register {
            cloud_login::check_no_cloud_is_forgotten(register, &logins)?;
        }
        let disk_plan = controller::survey_disks(home, config, &plan).await?;
        let disk_plan = disk_plan.map(|surveyed| surveyed.agree(options, console)).transpose()?;
        if options.dry_run {
            let (needs, mut json) = (Needs::survey(&plan.file.config, &plan.demands, &logins).await?, plan.to_json());
            json["largest"] = json!(needs);
            return print_dry_run(format!("{plan}\n{needs}"), json, disk_plan.as_ref(), options, console);
        }
        let cluster = match registered {
            Some(cluster) => cluster,
            None => {
                new_register = make_register(home, &plan.deployment).await.map_err(blame)?;
                // Another command may have made it first, with an id of its own.
                plan.deployment.cluster = new_register.deployment.cluster;
                Cluster::new(&logins, &new_register, options.timeout)
            }
        };
        if disk_plan.as_ref().is_some_and(disks::DiskPlan::goes_back) {
            destroy::end_vms(cluster, &[], None, console).await?;
        }
        let made = controller::make(cluster, &mut plan, disk_plan.as_ref(), console).await;
        reconcile_after(made, cluster).await?;
        if options.no_wait {
            return Deployed::starting(config, cluster.id).print(options.json, console);
        }
        (cluster, false)
    };
    let controller = until_ready(cluster, console).await?;
    if existing.is_none() {
        remark_on_empty_pools(&plan.file.config, console);
    }
    let in_force = (!differs).then_some(config);
    disks::maintain(disks, controller.id, in_force, options, console).await?;
    if let Some(config) = in_force {
        standby::until_as_wanted(cluster, config.controller.standby, console).await?;
    }
    let login_nodes = login_nodes(cluster, in_force.and_then(|it| it.login.as_ref())).await.map_err(blame)?;
    let deployed = Deployed::direct(name, cluster.id, controller.state, differs).with(&controller, existing.is_none());
    deployed.with_login_nodes(&login_nodes).conclude(options.json, console)
}

/// Reconciles the register after a step, unless the controller may yet take its change. The step's own error comes first.
async fn reconcile_after<T>(outcome: Result<T, Error>, cluster: Cluster<'_>) -> Result<T, Error> {
    if matches!(outcome, Err(Error::ChangeUnfinished(_))) {
        return outcome;
    }
    let reconciled = reconcile_register(cluster).await;
    let value = outcome?;
    reconciled.map(|()| value)
}

/// The controller asks for them as soon as it is ready. Any that are missing for longer are for `status` to explain.
async fn login_nodes(Cluster { id, home, .. }: Cluster<'_>, login: Option<&Login>) -> Result<Vec<Vm>, CloudError> {
    let Some(login) = login else { return Ok(Vec::new()) };
    let progress = Progress::new(GRACE);
    loop {
        let mut vms = home.vms(id).await?;
        vms.retain(|vm| names::parse_worker(id, &vm.name).is_some_and(|(pool, _)| pool.as_str() == LOGIN_ROLE));
        if vms.len() >= login.count as usize || progress.pause().await.is_err() {
            return Ok(vms);
        }
    }
}

pub async fn make_register(home: &CloudLogin, deployment: &Deployment) -> Result<Register, CloudError> {
    match Register::create(&home.client, &deployment.name, deployment.clone()).await {
        Err(refusal @ CloudError::Refused { .. }) => {
            Register::find(&home.client, home.user.id, &deployment.name).await?.ok_or(refusal)
        }
        outcome => outcome,
    }
}

fn size_of_vm(vm: &ControllerVm) -> (u32, u64, Option<&str>) {
    (vm.cpus, vm.memory_mib, vm.login_network.as_deref())
}

/// Says whether the cluster still differs from the plan.
async fn update(
    cluster: Cluster<'_>,
    controller: &VmRecord,
    plan: &mut Plan,
    options: &Deploy,
    console: &mut Console<'_>,
) -> Result<bool, Error> {
    let (home, file) = (cluster.home, plan.file.context_variable().1);
    let (deployed, mut tokens) = given_to(controller, cluster.register);
    let wanted_key = plan.file.config.inputs.get(SSH_KEY_VARIABLE).or(plan.deployment.vms.ssh_key.as_ref());
    let new_key = wanted_key.filter(|key| controller.context_variable(SSH_KEY_VARIABLE) != Some(key.trim())).cloned();
    let mut changes = [change::differences(controller, &file), plan.differences(&deployed)].concat();
    if changes.is_empty() && new_key.is_some() {
        changes.push("root's SSH key on the VMs that run".to_owned());
    }
    let for_the_next = controller_options_that_differ(controller, &options.vms);
    if plan.deployment.controller.as_ref().map(size_of_vm) != deployed.controller.as_ref().map(size_of_vm) {
        changes.push("the size or the networks of the next controller".to_owned());
    }
    let is_changing = !changes.is_empty() && is_agreed(&changes, options, console);
    let differs = !changes.is_empty() && !is_changing;
    if !for_the_next.is_empty() {
        console.say(format!(
            "These take effect when `stop` and `start`, or `upgrade`, make a new controller{}",
            listed(for_the_next)
        ));
    }
    // A `stop`, an `upgrade` or a `destroy` that was cut off leaves it so.
    let is_off = controller.disks().phase == Phase::Off && !controller.disks().disks.is_empty();
    if options.dry_run {
        return Ok(differs);
    } else if is_off {
        console.say("The controller is off, and is resumed.");
        home.client.act_on_vm(controller.vm.id, "resume").await.map_err(|error| home.blame(error))?;
    } else if !matches!(controller.vm.state, VmState::Pending | VmState::Booting | VmState::Running | VmState::Other) {
        return Err(Error::ControllerStopped(describe(&controller.vm)));
    }
    standby::readmit(cluster).await?;
    if is_changing {
        controller::reserve_addresses(home, plan, false, console).await?;
        // Whatever image the pools are to get, this VM keeps its own.
        plan.deployment.controller.iter_mut().for_each(|vm| vm.image = controller.image());
        announce(cluster, &plan.deployment).await?;
    }

    let mut variables = json!({});
    if is_changing && plan.file.config.login.is_some() {
        variables[HOST_KEY_VARIABLE] = json!(cluster.holdings().host_key().await?);
    }
    if controller.context_variable(STOP_VARIABLE).is_some() {
        console.say("The cluster was being stopped, and takes jobs again.");
        variables[STOP_VARIABLE] = json!("");
    }
    if controller.context_variable(SUCCESSOR_VARIABLE).is_some() {
        console.say("An upgrade was cut off before it had changed anything, and is given up.");
        variables[SUCCESSOR_VARIABLE] = json!("");
    }
    for login in cluster.logins.iter().filter(|login| is_changing || deployed.clouds.contains_key(&login.name)) {
        // From here one cannot see that the controller has lost a token that still works, so --yes always gives one.
        if options.yes && !is_changing || !login.has_a_token(cluster.id, tokens.get(&login.name)).await? {
            tokens.insert(login.name.clone(), login.new_token(cluster.id).await?);
            variables[TOKENS_VARIABLE] = json!(encode(&tokens));
            console.say(format!("The controller gets a new token for cloud {}.", login.name));
        }
    }
    if is_changing {
        variables[CLUSTER_FILE_VARIABLE] = json!(file);
        variables[Deployment::VARIABLE] = json!(encode(&plan.deployment));
        if let Some(key) = &new_key {
            variables[SSH_KEY_VARIABLE] = json!(key);
        }
        let settings = [CLUSTER_FILE_VARIABLE, Deployment::VARIABLE, SSH_KEY_VARIABLE];
        let rollout = roll_out(&home.client, controller, variables, &settings, options, console).await?;
        let without_effect = change::without_effect(&rollout, &change::changes(controller, &file), new_key.is_some());
        if !without_effect.is_empty() {
            return Err(Error::PartlyInForce(listed(without_effect)));
        }
        console.say("The change is in force. Older VMs go as they fall idle, or with `oneburst pool refresh`.");
    } else if variables != json!({}) || is_off {
        // A VM that is resumed still has its READY, so only an answer shows that it is up.
        roll_out(&home.client, controller, variables, &[], options, console).await?;
    }
    Ok(differs)
}
