//! What `deploy` is to give the controller, checked against every cloud before anything is made.

use std::fmt;

use oneburst_cluster::ClusterFile;
use oneburst_model::CONTROLLER_ROLE;
use oneburst_opennebula::direct::{
    Catalogue, CloudAccess, Deployment, Recipe, SSH_KEY_VARIABLE, VmChoices, check_input, names,
};
use serde_json::{Value as Json, json};

use super::cloud_login::CloudLogin;
use super::needs::Demand;
use crate::Error;
use crate::cli::Deploy;
use crate::commands::report::role_table;
use crate::commands::survey::check_for_the_usual_image;

pub struct Plan {
    /// The cluster file, less what only means something on the workstation.
    pub file: ClusterFile,
    pub deployment: Deployment,
    pub demands: Vec<Demand>,
    /// These two are as `--json` lists them.
    clouds: Vec<Json>,
    roles: Vec<Json>,
}

/// Describes the controller, or a pool in one cloud.
fn role(name: &str, login: &CloudLogin, (min, max): (u32, Option<u32>), choices: VmChoices) -> Json {
    let VmChoices { cpus, memory_mib, gpus, template, image, .. } = choices;
    json!({
        "name": name, "cloud": login.name, "min": min, "max": max,
        "cpus": cpus, "memory_mib": memory_mib, "gpus": gpus, "template": template, "image": image,
    })
}

impl Plan {
    pub async fn new(
        whole: &ClusterFile,
        logins: &[CloudLogin],
        earlier: Option<&Deployment>,
        options: &Deploy,
    ) -> Result<Self, Error> {
        let file = for_the_controller(whole)?;
        let (config, home) = (&file.config, &logins[0]);
        let skipped = earlier.iter().flat_map(|earlier| &earlier.skipped_clouds);
        let mut deployment = Deployment {
            cluster: earlier.map_or_else(names::new_cluster_id, |earlier| earlier.cluster),
            name: config.name.clone(),
            home: home.name.clone(),
            clouds: Default::default(),
            skipped_clouds: skipped.filter(|cloud| config.clouds.get(cloud).is_none()).cloned().collect(),
            vms: options.vms.every.settle(earlier.map(|earlier| &earlier.vms))?,
            controller: Some(options.vms.controller(earlier.and_then(|earlier| earlier.controller.as_ref()))),
            reservations: earlier.map(|earlier| earlier.reservations.clone()).unwrap_or_default(),
            upgrade: earlier.and_then(|earlier| earlier.upgrade.clone()),
        };
        // A cluster's state fits the image that has last had it, which may since have lost its name to another.
        if options.vms.every.image.is_some() || config.data_disks().is_none() {
            deployment.controller.iter_mut().for_each(|controller| controller.image = None);
        }
        check(&file, &deployment, home, options)?;
        let (mut clouds, mut roles, mut demands) = (Vec::new(), Vec::new(), Vec::new());
        for login in logins {
            let catalogue = login.catalogue().await?;
            let deployed = earlier.and_then(|earlier| earlier.clouds.get(&login.name));
            let access = access_to(login, whole, deployed, &catalogue, options)?;
            clouds.push(json!({ "name": login.name, "endpoint": access.endpoint, "user": access.user, "opennebula": login.version }));
            deployment.clouds.insert(login.name.clone(), access);
            if roles.is_empty() {
                let choices = VmChoices::of_controller(config, &deployment);
                check_for_the_usual_image(&catalogue.images, choices.image.as_deref().unwrap_or_default())?;
                let recipe =
                    Recipe::new(&login.client, &catalogue, &choices).await.map_err(|error| login.blame(error))?;
                let count = 1 + u32::from(config.controller.standby);
                demands.push(Demand { cloud: login.name.clone(), each: recipe.cost, vms: count });
                roles.push(role(CONTROLLER_ROLE, login, (count, Some(count)), choices));
            }
            for (name, pool) in config.pools.iter().filter(|(_, pool)| pool.clouds.contains(&login.name)) {
                let choices = VmChoices::of_pool(config, &deployment, name, &login.name);
                let each = login.check_pool(&catalogue, name, &choices).await?;
                demands.push(Demand { cloud: login.name.clone(), each, vms: pool.largest_size() });
                roles.push(role(name.as_str(), login, (pool.min, pool.max), choices));
            }
        }
        Ok(Self { file, deployment, demands, clouds, roles })
    }

    pub fn to_json(&self) -> Json {
        let (name, inputs): (_, Vec<_>) = (&self.deployment.name, self.file.config.inputs.keys().collect());
        json!({ "name": name, "service": null, "created": false, "clouds": self.clouds, "roles": self.roles, "inputs": inputs })
    }

    /// A line for each thing outside the cluster file that differs from an `earlier` deployment.
    pub fn differences(&self, earlier: &Deployment) -> Vec<String> {
        let fields = |prefix: String, old: Json, new: Json| {
            let changed = new.as_object().into_iter().flatten().filter(|(key, value)| old[key.as_str()] != **value);
            let in_words = |(key, value): (&String, &Json)| match key.as_str() {
                "authority" | "ssh_key" => format!("{prefix}{key} changes"),
                _ => format!("{prefix}{key}: {} -> {value}", old[key]),
            };
            changed.map(in_words).collect::<Vec<_>>()
        };
        let kept = self.deployment.clouds.iter().filter_map(|(name, new)| Some((name, earlier.clouds.get(name)?, new)));
        let of_clouds = kept.flat_map(|(name, old, new)| fields(format!("clouds.{name}."), json!(old), json!(new)));
        of_clouds.chain(fields("the option for ".to_owned(), json!(earlier.vms), json!(self.deployment.vms))).collect()
    }
}

/// It loses its comments too, where an old password may linger. With no pools it gets OneSlurm's shape, one worker.
fn for_the_controller(file: &ClusterFile) -> Result<ClusterFile, Error> {
    let mut table: toml::Table = file.text().parse().expect("a cluster file is TOML");
    let clouds = table.get_mut("clouds").and_then(toml::Value::as_table_mut).into_iter().flatten();
    for keys in clouds.filter_map(|(_, cloud)| cloud.as_table_mut()) {
        keys.retain(|key, _| !["endpoint", "auth", "ca"].contains(&key));
    }
    if file.config.worker_pools().next().is_none() {
        table.extend(toml::toml! { [pools.worker] min = 1 });
    }
    Ok(ClusterFile::parse(&table.to_string())?)
}

fn check(file: &ClusterFile, deployment: &Deployment, home: &CloudLogin, options: &Deploy) -> Result<(), Error> {
    let config = &file.config;
    for (name, value) in &config.inputs {
        check_input(name, value).map_err(|problem| Error::Input { name: name.clone(), problem })?;
    }
    let roles = || config.pools.keys().map(|pool| pool.as_str()).chain([CONTROLLER_ROLE]);
    if let Some(name) =
        options.vms.every.uefi.iter().find(|name| !roles().any(|role| role.eq_ignore_ascii_case(name.trim())))
    {
        return Err(Error::NoSuchRole(name.clone()));
    }
    let has_a_key =
        deployment.vms.ssh_key.is_some() || home.user.has_ssh_key || config.inputs.contains_key(SSH_KEY_VARIABLE);
    if has_a_key { Ok(()) } else { Err(Error::NoSshKey) }
}

fn access_to(
    login: &CloudLogin,
    file: &ClusterFile,
    deployed: Option<&CloudAccess>,
    catalogue: &Catalogue,
    options: &Deploy,
) -> Result<CloudAccess, Error> {
    let refuse = |problem: String| Err(Error::InCloud { cloud: login.name.clone(), problem });
    let (table, mut access) = (file.config.clouds.get(&login.name).cloned().unwrap_or_default(), login.access.clone());
    match deployed {
        Some(deployed) if deployed.user != access.user => {
            return refuse(format!(
                "the cluster's VMs there belong to {}; for another account, add a cloud of another name",
                deployed.user
            ));
        }
        // What the workstation reaches through a tunnel says nothing of the controller's way.
        Some(deployed) if table.endpoint.is_none() && login.client.is_on_loopback() => {
            access.endpoint.clone_from(&deployed.endpoint)
        }
        None if table.endpoint.is_none() && login.client.is_on_loopback() => {
            return refuse(format!(
                "the controller cannot reach oned as {}; set `endpoint` in the cloud's table",
                access.endpoint
            ));
        }
        _ => {}
    }
    access.authority = access.authority.or_else(|| deployed?.authority.clone());
    if table.network.is_none() {
        access.network = Some(login.choose_network(catalogue, options.vms.every.network.as_ref(), deployed)?);
    }
    Ok(access)
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cluster = &self.deployment.name;
        writeln!(f, "Cluster {cluster}, whose controller gets a token for the whole account in each cloud:")?;
        for (name, CloudAccess { user, endpoint, .. }) in &self.deployment.clouds {
            writeln!(f, "  {name}: {user} at {endpoint}")?;
        }
        let columns = ["ROLE", "CLOUD", "VMS", "CPUS", "MEMORY", "GPUS", "TEMPLATE", "IMAGE"];
        f.write_str(&role_table(&columns, &json!(self.roles)))
    }
}
