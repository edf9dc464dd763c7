//! The workstation's login to one of the cluster's clouds.

use std::path::Path;

use oneburst_cluster::{ClusterFile, Config, ProviderKind};
use oneburst_model::{CloudName, PoolName, ServiceId, channel};
use oneburst_opennebula::direct::names::{self, Maker};
use oneburst_opennebula::direct::{Catalogue, CloudAccess, Member, Recipe, Register, Roster, Tokens, VmChoices};
use oneburst_opennebula::{Authority, Cloud, Cost, Error as CloudError, Reference, User, Vm};

use crate::Error;
use crate::cli::Access;
use crate::commands::holdings::Holdings;
use crate::commands::load_cluster_file;
use crate::template::Release;

/// As long as a token can be asked for. The controller revokes it once it has made its own.
const TOKEN_SECONDS: u16 = u16::MAX;
/// oned allows a user ten, and the controller needs room for one of its own.
const MOST_TOKENS: usize = 9;

pub struct CloudLogin {
    pub name: CloudName,
    pub client: Cloud,
    pub user: User,
    pub version: String,
    /// How the controller is to reach it. No network is chosen yet.
    pub access: CloudAccess,
    /// Whether the cluster was last deployed without this table, or with another endpoint in it.
    is_new_to_the_cluster: bool,
    /// The address at which the cluster has known this same oned, if the table has another now.
    former_endpoint: Option<String>,
    roster: Roster,
}

/// Names the cloud that an error came from.
fn blame(cloud: &CloudName, error: CloudError) -> Error {
    let problem = if let CloudError::Choice { .. } = error { error.to_string() } else { error.in_brief() };
    Error::InCloud { cloud: cloud.clone(), problem }
}

/// Logs in to each cloud of the file but the `skipped`, and finds the cluster's register. The first cloud is home.
///
/// `skipped` is `None` for a command that has no `--skip-cloud`.
pub async fn open_all(
    file: &Path,
    config: &Config,
    access: &Access,
    skipped: Option<&[CloudName]>,
) -> Result<(Vec<CloudLogin>, Option<Register>), Error> {
    let folder = file.parent().unwrap_or(Path::new("."));
    let (mut logins, mut register) = (Vec::<CloudLogin>::new(), None::<Register>);
    for (name, table) in config.clouds.iter() {
        let refuse = |problem: String| Error::InCloud { cloud: name.clone(), problem };
        let is_skipped = skipped.is_some_and(|skipped| skipped.contains(name));
        if is_skipped && logins.is_empty() {
            return Err(refuse("it has the controller and the cluster's register, so it cannot be skipped".to_owned()));
        } else if is_skipped {
            continue;
        }
        let deployed = register.as_ref().and_then(|register| register.deployment.clouds.get(name));
        let mut login = match CloudLogin::open(name, table, folder, access, logins.is_empty(), deployed).await {
            Err(Error::InCloud { problem, .. }) if skipped.is_some() && !logins.is_empty() => {
                return Err(refuse(format!("{problem}; if that cloud is gone for good, pass --skip-cloud {name}")));
            }
            opened => opened?,
        };
        if let Some(other) = logins.iter().find(|other| other.is_same_account(&login)) {
            let other = &other.name;
            return Err(refuse(format!("it has the endpoint and the account of cloud {other}; give it its own")));
        }
        if register.is_none() {
            register = login.find_register(&config.name).await?;
            if let Some(home) = register.as_ref().map(|register| &register.deployment.home)
                && (home != name || !logins.is_empty())
            {
                let problem =
                    format!("the cluster's controller runs in it, so it must stay the first, and be called {home}");
                return Err(refuse(problem));
            }
        }
        if let Some(register) = &register {
            login.compare_with(register, table, logins.is_empty()).await.map_err(|error| blame(name, error))?;
        }
        logins.push(login);
    }
    if register.is_none() && logins[0].holdings(&config.name).deployed_template().await?.is_some() {
        return Err(Error::OtherProvider { name: config.name.clone(), was: "without" });
    }
    Ok((logins, register))
}

/// For a cluster that has no controller. A new one could not end the VMs in a cloud that the file lacks.
pub fn check_no_cloud_is_forgotten(register: &Register, logins: &[CloudLogin]) -> Result<(), Error> {
    let is_missing = |(_, access): &(_, &CloudAccess)| !logins.iter().any(|login| login.is_cloud(access));
    let Some((cloud, CloudAccess { user, endpoint, .. })) = register.clouds_in_use.iter().find(is_missing) else {
        return Ok(());
    };
    let problem = format!(
        "the cluster may have VMs there, as {user} at {endpoint}, which a new controller would never end. Deploy with a \
         table for that account first, and take the table out afterwards. If that cloud is gone for good, run \
         `oneburst destroy --skip-cloud {cloud}` first"
    );
    Err(Error::InCloud { cloud: cloud.clone(), problem })
}

/// [`open_all`] for a `command` that needs a cluster with `[state]` that has been deployed.
pub async fn open_persistent(
    command: &'static str,
    path: &Path,
    access: &Access,
    skipped: Option<&[CloudName]>,
) -> Result<(ClusterFile, Vec<CloudLogin>, Register), Error> {
    let file = load_cluster_file(path)?;
    if file.config.provider() == ProviderKind::OneFlow || file.config.data_disks().is_none() {
        return Err(Error::NeedsState(command));
    }
    let (logins, register) = open_all(path, &file.config, access, skipped).await?;
    let register = register.ok_or_else(|| Error::NoCluster(file.config.name.clone()))?;
    Ok((file, logins, register))
}

/// Makes a token in each cloud, which serves a new controller until it has made its own.
pub async fn new_tokens(logins: &[CloudLogin], cluster: ServiceId) -> Result<Tokens, Error> {
    let mut tokens = Tokens::new();
    for login in logins {
        tokens.insert(login.name.clone(), login.new_token(cluster).await?);
    }
    Ok(tokens)
}

impl CloudLogin {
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
        let server =
            oneburst_opennebula::Access { auth: auth.as_deref(), oned, oneflow: None, authority: authority.clone() };
        let client = Cloud::new(&server).map_err(blame)?;
        let version = client.version().await.map_err(blame)?;
        Release::of_cloud(&version)?;
        let access = CloudAccess {
            endpoint: endpoint.unwrap_or(client.endpoint()).to_owned(),
            user: client.user_name().to_owned(),
            authority: authority.map(|authority| authority.to_pem()),
            network: None,
        };
        Ok(Self {
            name: name.clone(),
            user: client.user().await.map_err(blame)?,
            client,
            version,
            access,
            is_new_to_the_cluster: true,
            former_endpoint: None,
            roster: Roster::default(),
        })
    }

    /// Finds out whether this is the oned that the cluster has known by the table's name.
    async fn compare_with(
        &mut self,
        register: &Register,
        table: &oneburst_cluster::Cloud,
        has_the_register: bool,
    ) -> Result<(), CloudError> {
        let Some(deployed) = register.deployment.clouds.get(&self.name) else { return Ok(()) };
        self.is_new_to_the_cluster = table.endpoint.as_ref().is_some_and(|endpoint| *endpoint != deployed.endpoint);
        if deployed.endpoint != self.access.endpoint
            && (has_the_register || self.has_workers_made_under_its_name(register.deployment.cluster).await?)
        {
            self.former_endpoint = Some(deployed.endpoint.clone());
        }
        Ok(())
    }

    async fn has_workers_made_under_its_name(&self, cluster: ServiceId) -> Result<bool, CloudError> {
        let Some(newest) = self.vms(cluster).await?.pop() else { return Ok(false) };
        Ok(self.client.vm_record(newest.id).await?.context_variable(channel::CLOUD) == Some(self.name.as_str()))
    }

    /// Whether this is the account that the cluster reaches by `access`, whatever the table is called now.
    pub fn is_cloud(&self, access: &CloudAccess) -> bool {
        let has_moved_here = self.former_endpoint.as_ref() == Some(&access.endpoint);
        self.access.is_same_account(access) || (has_moved_here && self.access.user == access.user)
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

    pub async fn find_register(&self, cluster: &str) -> Result<Option<Register>, Error> {
        Register::find(&self.client, self.user.id, cluster).await.map_err(|error| self.blame(error))
    }

    pub async fn catalogue(&self) -> Result<Catalogue, Error> {
        Catalogue::read(&self.client, self.user.id).await.map_err(|error| self.blame(error))
    }

    /// The network for a cloud whose table names none: the `given` one, or else the one that was `deployed`.
    ///
    /// It is kept by its id, so that it is still the one when the account gains another.
    pub fn choose_network(
        &self,
        catalogue: &Catalogue,
        given: Option<&Reference>,
        deployed: Option<&CloudAccess>,
    ) -> Result<u32, Error> {
        let typed = given.map(Reference::as_typed).or_else(|| Some(deployed?.network?.to_string()));
        Ok(catalogue.network(typed.as_deref()).map_err(|error| self.blame(error))?.id)
    }

    /// Fails unless this cloud has all that a VM of the pool is made from. Returns what one takes of the quotas.
    pub async fn check_pool(&self, catalogue: &Catalogue, pool: &PoolName, choices: &VmChoices) -> Result<Cost, Error> {
        let unfit =
            |error| Error::Pool { pool: pool.clone(), problem: format!("can get no VM in {}", self.blame(error)) };
        Ok(Recipe::new(&self.client, catalogue, choices).await.map_err(unfit)?.cost)
    }

    /// The cluster's VMs in this cloud, oldest first. Each has the name that it was made with, whatever it is called now.
    pub async fn vms(&self, cluster: ServiceId) -> Result<Vec<Vm>, CloudError> {
        let members = self.roster.members(&self.client, cluster, |_, _| None).await?;
        Ok(members.into_iter().map(|member| member.vm).collect())
    }

    /// The primary, its standby and any former ones, oldest first.
    pub async fn controllers(&self, cluster: ServiceId) -> Result<Vec<Member>, CloudError> {
        let mut members = self.roster.members(&self.client, cluster, |_, _| None).await?;
        members.retain(|member| member.vm.name == names::controller(cluster));
        Ok(members)
    }

    /// Whether the controller has a token of its own here, or the one that it was `given` still works.
    pub async fn has_a_token(&self, cluster: ServiceId, given: Option<&String>) -> Result<bool, Error> {
        // The account may have the token of another table: for another zone of its federation, or under an earlier name.
        if self.is_new_to_the_cluster {
            return Ok(false);
        }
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
