//! `deploy`: making a cluster's service unless it exists, and waiting for it.

use oneburst_cluster::{CONTROLLER_ROLE, ClusterFile, LOGIN_ROLE, Size};
use oneburst_onegate::{ServiceId, VmId};
use oneburst_opennebula::{Cloud, Error as CloudError, Reference, Service, User};

use super::holdings::Holdings;
use super::report::{Deployed, Plan, remark_on_empty_pools};
use super::{deployed_template_name, direct, find_service, namesakes, own_template, reshape, survey, watch};
use crate::cli::Deploy;
use crate::template::{Blueprint, Inputs, Release, Secrets};
use crate::{Console, Error};

pub async fn deploy(options: &Deploy, console: &mut Console<'_>) -> Result<(), Error> {
    let file = super::load_cluster_file(&options.file)?;
    file.config.ignored_inputs().iter().for_each(|warning| console.say(format!("warning: {warning}")));
    if !file.config.clouds.is_empty() {
        return direct::deploy(&file, options, console).await;
    }
    let name = &file.config.name;
    let mut cloud = options.access.cloud()?;
    let version = cloud.version().await?;
    let release = Release::of(&version).ok_or_else(|| Error::TooOld(version.clone()))?;
    let inputs = Inputs::split(&file, release, Secrets::Included)?;
    inputs.secrets.values().chain([&inputs.carried.1]).for_each(|secret| cloud.keep_secret(secret));
    let user = cloud.user().await?;

    let service = find_service(&cloud, &user, name).await?;
    let holdings = Holdings { cloud: &cloud, user: user.id, cluster: name };
    let controller = match service.iter().flat_map(|it| vms_of(it, CONTROLLER_ROLE)).next() {
        Some(id) => Some(cloud.vm_record(id).await?),
        None => None,
    };
    holdings.check(&file.config, controller.as_ref()).await?;
    let host_key = async || match file.config.login.is_some() && !options.dry_run {
        true => holdings.host_key().await.map(Some),
        false => Ok(None),
    };

    let (id, created) = match service {
        Some(service) => {
            console.say(format!("Cluster {name} exists as service {}.", service.id));
            let differs = !was_made_from(&service, &inputs);
            if differs {
                let templates =
                    survey::templates(&cloud, &user, release, &survey::named_templates(&file.config)?).await?;
                let mut blueprint = Blueprint::new(
                    &file.config,
                    inputs.clone(),
                    release,
                    &options.vms,
                    options.access.authority()?,
                    &templates,
                )?;
                blueprint.host_key = host_key().await?;
                blueprint.login_network =
                    survey::login_network(&cloud, &user, options.vms.login_network.as_ref()).await?;
                reshape::change(&cloud, &user, &service, &blueprint, options, console).await?;
            }
            if options.dry_run {
                return Deployed::existing(&service, differs).print(options.json, console);
            }
            (service.id, false)
        }
        None => {
            let mut plan = plan(&cloud, &user, &file, inputs.clone(), (release, version), options).await?;
            if options.dry_run {
                return plan.print(options.json, console);
            }
            console.say(&plan);
            plan.blueprint.host_key = host_key().await?;
            if let Some(state) = &file.config.state {
                plan.blueprint.disks =
                    Some(holdings.provide_disks(state, &plan.image, options.timeout, console).await?);
            }
            create(&cloud, &user, &plan.blueprint, console).await?
        }
    };
    if created && options.no_wait {
        return Deployed::starting(name, id).print(options.json, console);
    }
    let (service, controller) = watch::until_ready(&cloud, id, options.timeout, console).await?;
    let differs = !was_made_from(&service, &inputs);
    if created {
        remark_on_empty_pools(&file.config, console);
    }
    if let Some(state) = file.config.state.as_ref().filter(|_| !differs) {
        holdings.grow_disks(state, &cloud.vm_record(controller.id).await?, console).await?;
    }
    let mut login_nodes = Vec::new();
    for id in vms_of(&service, LOGIN_ROLE).filter(|_| file.config.login.is_some()) {
        login_nodes.push(cloud.vm(id).await?);
    }
    Deployed::existing(&service, differs)
        .with(&controller, created)
        .with_login_nodes(&login_nodes)
        .print(options.json, console)
}

fn vms_of(service: &Service, role: &str) -> impl Iterator<Item = VmId> {
    service.roles.iter().filter(move |it| it.name == role).flat_map(|it| it.vms.iter().copied())
}

fn was_made_from(service: &Service, inputs: &Inputs) -> bool {
    reshape::holds(service, &inputs.carried.1) && service.inputs == serde_json::json!(inputs.values)
}

async fn plan(
    cloud: &Cloud,
    user: &User,
    file: &ClusterFile,
    inputs: Inputs,
    (release, version): (Release, String),
    options: &Deploy,
) -> Result<Plan, Error> {
    let templates = survey::templates(cloud, user, release, &survey::named_templates(&file.config)?).await?;
    let mut blueprint =
        Blueprint::new(&file.config, inputs, release, &options.vms, options.access.authority()?, &templates)?;
    let image = survey::image(cloud, user, &options.vms.every.image()).await?;
    let network = survey::network(cloud, user, options.vms.every.network.as_ref()).await?;
    if blueprint.ssh_key.is_none() && !user.has_ssh_key && !file.config.inputs.contains_key("SSH_PUBLIC_KEY") {
        return Err(Error::NoSshKey);
    }
    // By name, oned would look among the user's own images only.
    blueprint.image = Reference::Id(image.id);
    blueprint.disk = blueprint.disk.max(Size::from_mib(image.size_mib));
    blueprint.network = Some(network.id);
    blueprint.login_network = survey::login_network(cloud, user, options.vms.login_network.as_ref()).await?;
    Ok(Plan { blueprint, version, image, network })
}

/// Returns the service, and whether it is this call's own.
async fn create(
    cloud: &Cloud,
    user: &User,
    blueprint: &Blueprint,
    console: &mut Console<'_>,
) -> Result<(ServiceId, bool), Error> {
    let name = deployed_template_name(&blueprint.name);
    check_gpus(cloud, user, blueprint, &name).await?;
    let vm_template = store_vm_template(cloud, user, &name, blueprint.vm_template(&name)).await?;

    // A service keeps its own copy, so this template is needed only for a moment.
    let service_template = cloud.create_service_template(&blueprint.service_template(Some(vm_template), false)).await?;
    let started = cloud.instantiate(service_template, blueprint.instantiation()).await;
    if let Err(error) = cloud.delete_service_template(service_template).await {
        console.say(format!("Service template {service_template} is left over, and can be deleted: {error}"));
    }
    let own = started?;

    // OneFlow lets names repeat, so of two deploys at the same moment the later one backs out.
    match namesakes(cloud, user, &blueprint.name).await?.first().filter(|oldest| oldest.id < own) {
        Some(oldest) => {
            console.say(format!("Service {} was started at the same moment, so {own} is deleted again.", oldest.id));
            cloud.delete_service(own).await?;
            Ok((oldest.id, false))
        }
        None => {
            console.say(format!("Started service {own}."));
            Ok((own, true))
        }
    }
}

/// A cloud may keep PCI devices for administrators, which oned checks when it makes a VM. For an empty pool that is the
/// first scale, whose failure blocks the whole service, so it is asked now.
async fn check_gpus(cloud: &Cloud, user: &User, blueprint: &Blueprint, name: &str) -> Result<(), Error> {
    let Some(role) = blueprint.roles.iter().find(|role| role.gpus > 0) else { return Ok(()) };
    let name = format!("{name} GPU check");
    match (store_vm_template(cloud, user, &name, blueprint.gpu_probe(&name)).await, role.name.parse()) {
        (Ok(probe), _) => Ok(cloud.delete_vm_template(probe).await?),
        (Err(Error::Cloud(CloudError::Refused { reason, .. })), Ok(pool)) if reason.contains("restricted") => {
            let problem = format!(
                "has GPUs, which this cloud lets only administrators ask for ({reason}); have one share a VM template \
                 with them, and name it as the pool's `template`"
            );
            Err(Error::Pool { pool, problem })
        }
        (Err(error), _) => Err(error),
    }
}

/// An interrupted deploy, or one that runs at the same moment, may have made the template already.
async fn store_vm_template(cloud: &Cloud, user: &User, name: &str, text: String) -> Result<u32, Error> {
    match cloud.create_vm_template(text.clone()).await {
        Err(refusal @ CloudError::Refused { .. }) => {
            let earlier = own_template(cloud, user, name).await?.ok_or(refusal)?;
            cloud.replace_vm_template(earlier.id, text).await?;
            Ok(earlier.id)
        }
        outcome => Ok(outcome?),
    }
}
