//! `deploy`: making a cluster's service unless it exists, and waiting for it.

use oneburst_cluster::{ClusterFile, LOGIN_ROLE, ProviderKind};
use oneburst_model::{CONTROLLER_ROLE, ServiceId};
use oneburst_opennebula::direct::SSH_KEY_VARIABLE;
use oneburst_opennebula::{Error as CloudError, Reference, Service, VmRecord};

use super::disks::{self, DiskPlan};
use super::holdings::Holdings;
use super::lock::Lock;
use super::new_options::NewOptions;
use super::report::{Deployed, Plan, print_dry_run, remark_on_empty_pools};
use super::{agree_on_cleartext, direct, find_service, image, reshape, survey, watch};
use crate::cli::{BuildImage, Deploy};
use crate::template::{Blueprint, Inputs, Release, Secrets, read_ssh_key};
use crate::{Console, Error};

pub async fn deploy(options: &Deploy, console: &mut Console<'_>) -> Result<(), Error> {
    let file = super::load_cluster_file(&options.file)?;
    file.config.ignored_inputs().iter().for_each(|warning| console.say(format!("warning: {warning}")));
    if let (Some(path), Some(of_the_file)) = (&options.vms.every.ssh_key, file.config.inputs.get(SSH_KEY_VARIABLE))
        && !of_the_file.contains(&read_ssh_key(path)?.to_string())
    {
        let problem = "would override --ssh-key, which is another key; change it in the file, or take it out";
        return Err(Error::Input { name: SSH_KEY_VARIABLE.to_owned(), problem });
    }
    if !options.dry_run {
        image::download(options.vms.every.image.as_ref(), &options.file, &options.access, console).await?;
    }
    let may_ask = !options.yes && !options.dry_run;
    match deploy_file(&file, options, console).await {
        Err(Error::NoImage)
            if may_ask && console.confirm("There is no oneburst image. Build one in the cloud now?") =>
        {
            image::build_in_each_cloud(&BuildImage::for_deploy(options), console).await?;
            image::until_interrupted(deploy_file(&file, options, console)).await
        }
        outcome => outcome,
    }
}

async fn deploy_file(file: &ClusterFile, options: &Deploy, console: &mut Console<'_>) -> Result<(), Error> {
    if file.config.provider() == ProviderKind::Direct {
        return direct::deploy(file, options, console).await;
    }
    let mut cloud = options.access.cloud()?;
    let version = cloud.version().await?;
    let release = Release::of_cloud(&version)?;
    let inputs = Inputs::split(file, release, Secrets::Included)?;
    inputs.secrets.values().chain([&inputs.encoded_file]).for_each(|secret| cloud.keep_secret(secret));
    let user = cloud.user().await?;
    let holdings = Holdings { cloud: &cloud, user: user.id, cluster: &file.config.name };
    let deployment = ServiceDeployment { holdings, has_ssh_key: user.has_ssh_key, file, release, version, options };
    if options.dry_run {
        return deployment.run(inputs, console).await;
    }
    let lock = Lock::take(holdings, "deploy", options.timeout, console).await?;
    lock.hold_during(deployment.run(inputs, console)).await
}

/// One run of `deploy` with OneFlow.
pub struct ServiceDeployment<'a> {
    pub holdings: Holdings<'a>,
    /// Whether the user's OpenNebula account has one.
    has_ssh_key: bool,
    pub file: &'a ClusterFile,
    release: Release,
    version: String,
    pub options: &'a Deploy,
}

impl ServiceDeployment<'_> {
    async fn run(&self, mut inputs: Inputs, console: &mut Console<'_>) -> Result<(), Error> {
        let Self { holdings, options, .. } = *self;
        let (cloud, config, disks) = (holdings.cloud, &self.file.config, holdings.disks());
        let service = find_service(holdings).await?;
        let controller = match service.as_ref().and_then(|service| service.vms_of(CONTROLLER_ROLE).first()) {
            Some(&id) => Some(cloud.vm_record(id).await?),
            None => None,
        };
        if let Some(controller) = &controller {
            disks::check_can_be_ended(&controller.disks())?;
            inputs =
                Inputs::split(&reshape::with_resized_pools(self.file, controller)?, self.release, Secrets::Included)?;
        }
        disks::check_file_fits(disks, config, controller.as_ref()).await?;

        let (id, created, was_left_as_it_is) = match service {
            Some(_) if options.from_copy => return Err(Error::RunsAlready),
            Some(service) => {
                console.say(format!("Cluster {} exists as service {}.", config.name, service.id));
                let was_left_as_it_is = self.change(&service, controller.as_ref(), &inputs, console).await?;
                if options.dry_run {
                    return Deployed::existing(&service, was_left_as_it_is).print(options.json, console);
                }
                (service.id, false, was_left_as_it_is)
            }
            None => match self.start(inputs.clone(), console).await? {
                Some(id) if options.no_wait => {
                    return Deployed::starting(config, id).print(options.json, console);
                }
                Some(id) => (id, true, false),
                None => return Ok(()),
            },
        };
        let (service, controller) = watch::until_ready(cloud, id, options.timeout, console).await?;
        let differs = was_left_as_it_is || !reshape::was_made_from(&service, &inputs);
        if created {
            remark_on_empty_pools(config, console);
        }
        let in_force = (!differs).then_some(config);
        disks::maintain(disks, controller.id, in_force, options, console).await?;
        let mut login_nodes = Vec::new();
        for &id in service.vms_of(LOGIN_ROLE).iter().filter(|_| config.login.is_some()) {
            login_nodes.push(cloud.vm(id).await?);
        }
        let deployed = Deployed::existing(&service, differs).with(&controller, created);
        deployed.with_login_nodes(&login_nodes).conclude(options.json, console)
    }

    /// Says whether the service still differs from the file and the options.
    async fn change(
        &self,
        service: &Service,
        controller: Option<&VmRecord>,
        inputs: &Inputs,
        console: &mut Console<'_>,
    ) -> Result<bool, Error> {
        let Some(controller) = controller else { return Ok(!reshape::was_made_from(service, inputs)) };
        let new_options = NewOptions::find(self, controller).await?;
        if reshape::was_made_from(service, inputs) && new_options.is_empty() {
            return Ok(false);
        }
        let mut blueprint = self.blueprint(inputs.clone()).await?;
        blueprint.host_key = self.host_key().await?;
        reshape::change(self, service, controller, &blueprint, &new_options, console).await
    }

    /// Starts a new service. `None` after a dry run.
    async fn start(&self, inputs: Inputs, console: &mut Console<'_>) -> Result<Option<ServiceId>, Error> {
        let Self { holdings, options, .. } = *self;
        let mut plan = self.plan(inputs).await?;
        if !options.dry_run {
            console.say(&plan);
        }
        agree_on_cleartext([holdings.cloud.endpoint(), holdings.cloud.oneflow_endpoint()], options, console)?;
        let disk_plan = DiskPlan::survey(holdings.disks(), &self.file.config, &plan.image).await?;
        let disk_plan = disk_plan.map(|surveyed| surveyed.agree(options, console)).transpose()?;
        if options.dry_run {
            return print_dry_run(&plan, plan.to_json(), disk_plan.as_ref(), options, console).map(|()| None);
        }
        check_gpus(holdings, &plan.blueprint).await?;
        plan.blueprint.host_key = self.host_key().await?;
        if let Some(disk_plan) = disk_plan {
            plan.blueprint.disks = Some(disk_plan.carry_out(options.timeout, console).await?);
        }
        create(holdings, &plan.blueprint, console).await.map(Some)
    }

    async fn host_key(&self) -> Result<Option<String>, Error> {
        if self.file.config.login.is_none() || self.options.dry_run {
            return Ok(None);
        }
        self.holdings.host_key().await.map(Some)
    }

    async fn blueprint(&self, inputs: Inputs) -> Result<Blueprint, Error> {
        let Self { holdings: Holdings { cloud, user, .. }, release, options, .. } = *self;
        let config = &self.file.config;
        let templates = survey::templates(cloud, user, release, &survey::named_templates(config)?).await?;
        let mut blueprint =
            Blueprint::new(config, inputs, release, &options.vms, options.access.authority()?, &templates)?;
        blueprint.login_network = survey::login_network(cloud, user, options.vms.login_network.as_ref()).await?;
        Ok(blueprint)
    }

    async fn plan(&self, inputs: Inputs) -> Result<Plan, Error> {
        let Self { holdings: Holdings { cloud, user, .. }, options, .. } = *self;
        let mut blueprint = self.blueprint(inputs).await?;
        let image = survey::image(cloud, user, &options.vms.every.image()).await?;
        let network = survey::network(cloud, user, options.vms.every.network.as_ref()).await?;
        if blueprint.vms.ssh_key.is_none()
            && !self.has_ssh_key
            && !self.file.config.inputs.contains_key(SSH_KEY_VARIABLE)
        {
            return Err(Error::NoSshKey);
        }
        // By name, oned would look among the user's own images only.
        blueprint.image = Reference::Id(image.id);
        blueprint.vms.disk_mib = blueprint.vms.disk_mib.max(image.size_mib);
        blueprint.network = Some(network.id);
        Ok(Plan { blueprint, version: self.version.clone(), image, network })
    }
}

async fn create(holdings: Holdings<'_>, blueprint: &Blueprint, console: &mut Console<'_>) -> Result<ServiceId, Error> {
    let (cloud, name) = (holdings.cloud, holdings.deployed_template_name());
    let vm_template = store_vm_template(holdings, &name, blueprint.vm_template(&name)).await?;

    // A service keeps its own copy, so this template is needed only for a moment.
    let service_template = cloud.create_service_template(&blueprint.service_template(Some(vm_template), false)).await?;
    let started = cloud.instantiate(service_template, blueprint.instantiation()).await;
    if let Err(error) = cloud.delete_service_template(service_template).await {
        console.say(format!("Service template {service_template} is left over, and can be deleted: {error}"));
    }
    let id = started?;
    console.say(format!("Started service {id}."));
    Ok(id)
}

/// A cloud may keep PCI devices for administrators, which oned checks when it makes a VM. For an empty pool that is the
/// first scale, whose failure blocks the whole service, so it is asked now.
async fn check_gpus(holdings: Holdings<'_>, blueprint: &Blueprint) -> Result<(), Error> {
    let Some(role) = blueprint.roles.iter().find(|role| role.gpus > 0) else { return Ok(()) };
    let name = format!("{} GPU check", holdings.deployed_template_name());
    match (store_vm_template(holdings, &name, blueprint.gpu_probe(&name)).await, role.name.parse()) {
        (Ok(probe), _) => Ok(holdings.cloud.delete_vm_template(probe).await?),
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

/// An interrupted deploy may have made the template already.
async fn store_vm_template(holdings: Holdings<'_>, name: &str, text: String) -> Result<u32, Error> {
    match holdings.cloud.create_vm_template(text.clone()).await {
        Err(refusal @ CloudError::Refused { .. }) => {
            let earlier = holdings.template(name).await?.ok_or(refusal)?;
            holdings.cloud.replace_vm_template(earlier.id, text).await?;
            Ok(earlier.id)
        }
        outcome => Ok(outcome?),
    }
}
