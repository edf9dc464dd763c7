//! The clouds' part of `oneburst attach`: what `deploy` does for a cluster, less the controller's VM.

use std::path::Path;

use clap::Args;
use oneburst_cluster::Config;
use oneburst_model::CloudName;
use oneburst_model::encoding::{decode, encode};
use oneburst_onegate::Context;
use oneburst_opennebula::direct::{CloudAccess, Deployment, Register, TOKENS_VARIABLE, VmChoices, check_input, names};

use super::cloud_login::{CloudLogin, new_tokens};
use super::deploy::make_register;
use crate::Error;
use crate::cli::Access;
use crate::template::EveryVm;

#[derive(Args)]
#[group(skip)]
pub struct EnrolmentOptions {
    /// A file that holds USER:PASSWORD, for a cloud whose table names none [default: ~/.one/one_auth]
    #[arg(long, env = "ONE_AUTH", hide_env_values = true, value_name = "FILE")]
    auth: Option<std::ffi::OsString>,
    /// oned's address, for a cloud whose table names none
    #[arg(long, env = "ONE_XMLRPC", hide_env_values = true, value_name = "URL")]
    endpoint: Option<String>,
    #[command(flatten)]
    vms: EveryVm,
}

/// The clouds of a head node, logged in to and tried.
pub struct Enrolment {
    logins: Vec<CloudLogin>,
    deployment: Deployment,
    register: Option<Register>,
    /// Whether neither the host nor the first cloud knew the cluster's id.
    pub is_new: bool,
    /// Each as a sentence. With any, no VM could be made.
    pub problems: Vec<String>,
}

impl Enrolment {
    /// Changes nothing. `name` is the register's, `folder` is where the tables' paths start, and `earlier` is the
    /// context of a host that is attached already.
    pub async fn try_clouds(
        config: &Config,
        name: &str,
        folder: &Path,
        earlier: Option<&Context>,
        options: &EnrolmentOptions,
    ) -> Result<Self, Error> {
        let mut earlier: Option<Deployment> = earlier.and_then(|context| decode(context.get(Deployment::VARIABLE)?));
        let name = earlier.as_ref().map_or(name, |earlier| &earlier.name).to_owned();
        let (mut logins, mut register, mut problems) = (Vec::new(), None, Vec::new());
        for (cloud, table) in config.clouds.iter() {
            let known = earlier.as_ref().and_then(|earlier| earlier.clouds.get(cloud));
            let endpoint = options.endpoint.clone().filter(|_| table.endpoint.is_none() && known.is_none());
            let access = Access { auth: options.auth.clone(), endpoint, oneflow: None, ca: None };
            match CloudLogin::open(cloud, table, folder, &access, false, known).await {
                Ok(login) if known.is_some_and(|known| known.user != login.access.user) => {
                    problems.push(format!(
                        "cloud {cloud}: its VMs belong to another account; give this one's cloud another name"
                    ));
                }
                Ok(login) if logins.iter().any(|other: &CloudLogin| other.is_same_account(&login)) => {
                    problems
                        .push(format!("cloud {cloud} has the endpoint and the account of another; give it its own"));
                }
                Ok(login) => logins.push(login),
                Err(error) => problems.push(error.to_string()),
            }
        }
        let first = config.clouds.iter().next().map(|(name, _)| name).expect("an attached cluster has a cloud");
        let home = earlier.as_ref().map_or(first, |earlier| &earlier.home).clone();
        match logins.iter().find(|login| login.name == home) {
            Some(login) => register = login.find_register(&name).await?,
            None if problems.is_empty() => {
                problems.push(format!("cloud {home} has the cluster's register, and must stay"))
            }
            None => {}
        }
        earlier = earlier.or_else(|| register.as_ref().map(|register| register.deployment.clone()));
        let deployment = Deployment {
            cluster: earlier.as_ref().map_or_else(names::new_cluster_id, |earlier| earlier.cluster),
            vms: options.vms.settle(earlier.as_ref().map(|earlier| &earlier.vms))?,
            clouds: earlier.as_ref().map(|earlier| earlier.clouds.clone()).unwrap_or_default(),
            skipped_clouds: Default::default(),
            controller: None,
            reservations: Default::default(),
            upgrade: None,
            name,
            home,
        };
        let unfit =
            |(name, value): (&String, &String)| Some(format!("the input {name} {}", check_input(name, value).err()?));
        problems.extend(config.inputs.iter().filter_map(unfit));
        let mut enrolment = Self { logins: Vec::new(), deployment, register, is_new: earlier.is_none(), problems };
        for login in &logins {
            if let Err(error) = enrolment.try_pools(login, config, options).await {
                enrolment.problems.push(error.to_string());
            }
        }
        enrolment.deployment.clouds.retain(|name, _| config.clouds.get(name).is_some());
        Ok(Self { logins, ..enrolment })
    }

    async fn try_pools(
        &mut self,
        login: &CloudLogin,
        config: &Config,
        options: &EnrolmentOptions,
    ) -> Result<(), Error> {
        let catalogue = login.catalogue().await?;
        let mut access = login.access.clone();
        if config.clouds.get(&login.name).is_some_and(|table| table.network.is_none()) {
            let deployed = self.deployment.clouds.get(&login.name);
            access.network = Some(login.choose_network(&catalogue, options.vms.network.as_ref(), deployed)?);
        }
        self.deployment.clouds.insert(login.name.clone(), access);
        for (pool, _) in config.pools.iter().filter(|(_, pool)| pool.clouds.contains(&login.name)) {
            let choices = VmChoices::of_pool(config, &self.deployment, pool, &login.name);
            if let Err(error) = login.check_pool(&catalogue, pool, &choices).await {
                self.problems.push(error.to_string());
            }
        }
        Ok(())
    }

    pub fn clouds(&self) -> impl Iterator<Item = (&CloudName, &CloudAccess)> {
        self.logins.iter().map(|login| (&login.name, &login.access))
    }

    /// Makes the register and a token for each cloud, and returns the context for the head node's agent.
    pub async fn carry_out(self) -> Result<Context, Error> {
        let Self { logins, deployment, register, .. } = self;
        let home = logins.iter().find(|login| login.name == deployment.home).expect("it would have been a problem");
        let registered = match register {
            Some(register) => register.set_deployment(&home.client, &deployment).await,
            None => make_register(home, &deployment).await.map(drop),
        };
        registered.map_err(|error| home.blame(error))?;
        let tokens = new_tokens(&logins, deployment.cluster).await?;
        let variables = [(Deployment::VARIABLE, encode(&deployment)), (TOKENS_VARIABLE, encode(&tokens))];
        Ok(variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
    }
}
