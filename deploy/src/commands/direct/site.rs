//! The workstation's login to one of the cluster's clouds.

use std::path::Path;

use oneburst_cluster::{CloudName, ClusterFile, Config};
use oneburst_direct::names::{self, Maker};
use oneburst_direct::{CloudAccess, Register};
use oneburst_model::ServiceId;
use oneburst_opennebula::{Authority, Cloud, Error as CloudError, User, Vm};

use crate::cli::Access;
use crate::commands::holdings::Holdings;
use crate::commands::{deployed_template_name, load_cluster_file, own_template};
use crate::{Error, template::Release};

/// As long as a token can be asked for. The controller revokes it once it has made its own.
const TOKEN_SECONDS: u16 = u16::MAX;
/// oned allows a user ten, and the controller needs room for one of its own.
const MOST_TOKENS: usize = 9;

pub struct Site {
    pub name: CloudName,
    pub client: Cloud,
    pub user: User,
    pub version: String,
    /// How the controller is to reach it. No network is chosen yet.
    pub access: CloudAccess,
}

pub fn blame(cloud: &CloudName, error: CloudError) -> Error {
    let problem = if let CloudError::Choice { .. } = error { error.to_string() } else { error.in_brief() };
    Error::InCloud { cloud: cloud.clone(), problem }
}

/// Logs in to each cloud of the file but the `skipped`, and finds the cluster's register. The first site is home.
pub async fn open_all(
    file: &Path,
    config: &Config,
    access: &Access,
    skipped: &[CloudName],
) -> Result<(Vec<Site>, Option<Register>), Error> {
    let (mut sites, mut register) = (Vec::<Site>::new(), None::<Register>);
    for (name, table) in config.clouds.iter() {
        let refuse = |problem: String| Error::InCloud { cloud: name.clone(), problem };
        if skipped.contains(name) && sites.is_empty() {
            return Err(refuse("it has the controller and the cluster's register, so it cannot be skipped".to_owned()));
        } else if skipped.contains(name) {
            continue;
        }
        let deployed = register.as_ref().and_then(|register| register.deployment.clouds.get(name));
        let site = Site::open(name, table, file.parent().unwrap_or(Path::new(".")), access, sites.is_empty(), deployed)
            .await?;
        if let Some(other) = sites.iter().find(|other| other.is_same_account(&site)) {
            return Err(refuse(format!(
                "it has the endpoint and the account of cloud {}; give it its own",
                other.name
            )));
        }
        if register.is_none() {
            register =
                Register::find(&site.client, site.user.id, &config.name).await.map_err(|error| site.blame(error))?;
            if let Some(home) =
                register.as_ref().map(|it| &it.deployment.home).filter(|home| *home != name || !sites.is_empty())
            {
                return Err(refuse(format!(
                    "the cluster's controller runs in it, so it must stay the first, and be called {home}"
                )));
            }
        }
        sites.push(site);
    }
    let home = &sites[0];
    if register.is_none()
        && own_template(&home.client, &home.user, &deployed_template_name(&config.name)).await?.is_some()
    {
        return Err(Error::OtherProvider { name: config.name.clone(), was: "without" });
    }
    Ok((sites, register))
}

/// The same for a `command` that needs a cluster with `[state]` that has been deployed.
pub async fn open_lasting(
    command: &'static str,
    path: &Path,
    access: &Access,
) -> Result<(ClusterFile, Vec<Site>, Register), Error> {
    let file = load_cluster_file(path)?;
    if file.config.clouds.is_empty() || file.config.state.is_none() {
        return Err(Error::NeedsState(command));
    }
    let (sites, register) = open_all(path, &file.config, access, &[]).await?;
    let register = register.ok_or_else(|| Error::NoCluster(file.config.name.clone()))?;
    match sites[0].holdings(&file.config.name).has_disks().await? {
        true => Ok((file, sites, register)),
        false => Err(Error::NeedsState(command)),
    }
}

impl Site {
    /// Paths in the table start at `folder`.
    pub async fn open(
        name: &CloudName,
        table: &oneburst_cluster::Cloud,
        folder: &Path,
        options: &Access,
        is_home: bool,
        deployed: Option<&CloudAccess>,
    ) -> Result<Self, Error> {
        let blame = |error| blame(name, error);
        let auth = table.auth.as_ref().map(|path| folder.join(path)).or_else(|| options.auth.as_ref().map(Into::into));
        let authority = table.ca.as_ref().map(|path| folder.join(path)).or_else(|| options.ca.clone());
        let authority = authority.as_deref().map(Authority::read).transpose().map_err(blame)?;
        let endpoint = table.endpoint.as_deref().or(deployed.map(|it| it.endpoint.as_str()));
        // ONE_XMLRPC goes with ONE_AUTH, and may be a tunnel to what the controller reaches by another address.
        let given = options.endpoint.as_deref().filter(|url| !url.is_empty());
        let oned = given.filter(|_| is_home && table.auth.is_none()).or(endpoint).or(given);
        let login =
            oneburst_opennebula::Access { auth: auth.as_deref(), oned, oneflow: None, authority: authority.clone() };
        let client = Cloud::new(&login).map_err(blame)?;
        let version = client.version().await.map_err(blame)?;
        Release::of(&version).ok_or_else(|| Error::TooOld(version.clone()))?;
        let access = CloudAccess {
            endpoint: endpoint.unwrap_or(client.endpoint()).to_owned(),
            user: client.user_name().to_owned(),
            authority: authority.map(|authority| authority.to_pem()),
            network: None,
        };
        Ok(Self { name: name.clone(), user: client.user().await.map_err(blame)?, client, version, access })
    }

    pub fn is_same_account(&self, other: &Self) -> bool {
        (&self.access.endpoint, self.user.id) == (&other.access.endpoint, other.user.id)
    }

    pub fn blame(&self, error: CloudError) -> Error {
        blame(&self.name, error)
    }

    pub fn holdings<'a>(&'a self, cluster: &'a str) -> Holdings<'a> {
        Holdings { cloud: &self.client, user: self.user.id, cluster }
    }

    /// The cluster's VMs in this cloud, oldest first.
    pub async fn vms(&self, cluster: ServiceId) -> Result<Vec<Vm>, CloudError> {
        let mut vms = self.client.own_vms().await?;
        vms.retain(|vm| vm.name == names::controller(cluster) || names::parse_worker(cluster, &vm.name).is_some());
        vms.sort_by_key(|vm| vm.id);
        Ok(vms)
    }

    /// Whether the controller has a token of its own here, or the one that it was `given` still works.
    pub async fn has_a_token(&self, cluster: ServiceId, given: Option<&String>) -> Result<bool, Error> {
        let account = self.client.account().await.map_err(|error| self.blame(error))?;
        let is_the_controllers = |value: &String| Maker::Controller.has_made(cluster, value) || Some(value) == given;
        Ok(account.tokens.iter().any(|token| token.is_live() && is_the_controllers(&token.value)))
    }

    pub async fn new_token(&self, cluster: ServiceId) -> Result<String, Error> {
        let make = async {
            let (account, token) = (self.client.account().await?, Maker::Deploy.new_token(cluster));
            // Not otherwise, since a deploy that runs at the same moment may have handed them on.
            if account.tokens.len() >= MOST_TOKENS {
                self.revoke_tokens(|token| Maker::Deploy.has_made(cluster, token)).await?;
            }
            self.client.make_token(&account, &token, Some(TOKEN_SECONDS)).await.map(|()| token)
        };
        make.await.map_err(|error| self.blame(error))
    }

    /// Returns how many there were.
    pub async fn revoke_tokens(&self, is_meant: impl Fn(&String) -> bool) -> Result<usize, CloudError> {
        let account = self.client.account().await?;
        let meant: Vec<_> = account.tokens.iter().map(|token| &token.value).filter(|token| is_meant(token)).collect();
        for token in &meant {
            self.client.revoke_token(&account, token).await?;
        }
        Ok(meant.len())
    }
}
