//! The provider that talks to oned itself, in one cloud or in several.
//!
//! It numbers the cluster's VMs in a [`ledger`], and lists each cloud by itself. Its files
//! are in a folder that only root can enter.

mod account;
mod connection;
mod ledger;
mod lifetimes;
mod listing;
mod login;
mod moves;
mod own_vm;
mod refusals;
mod requests;
mod standby;
mod state;
mod tokens;
mod watcher;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};

use anyhow::Context as _;
use futures_util::future::join_all;
use oneburst_appliance::files::{self, PRIVATE_DIR};
use oneburst_appliance::store::Store;
use oneburst_cluster::Config;
use oneburst_model::cloud::{Allowance, Listing};
use oneburst_model::encoding::encode;
use oneburst_model::persistent_state::{ANSWER, Answer};
use oneburst_model::{CloudName, PoolName, VmId, record, rollout};
use oneburst_onegate::{Context, Value};
use oneburst_opennebula::Vm;
use oneburst_opennebula::direct::{Catalogue, Recipe};
use oneburst_planner::Outcome;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Attributes, CloudReading, CloudVm, Lifetimes, Provider, Publication, Request};
use crate::store;
use crate::workers::Authority;
use own_vm::OwnVm;
use standby::StandbyUpkeep;
use state::{ProviderConfig, State};

pub use connection::Login;
pub use own_vm::refuse_to_start;
pub use standby::StandbyView;

pub fn dir() -> PathBuf {
    Path::new(store::DIR).join("direct")
}

/// Who uses the provider's files.
#[derive(Clone, Copy, PartialEq)]
enum Caller {
    Agent,
    /// A command, which may run beside the agent and only reads them.
    Command,
}

impl Caller {
    /// The agent sets a damaged file aside, where `status` names it, and goes on. A command fails.
    fn load<T: Serialize + DeserializeOwned>(self, store: &Store<T>) -> oneburst_appliance::Result<Option<T>> {
        match self {
            Self::Agent => store.load_or_set_aside(),
            Self::Command => store.load(),
        }
    }
}

pub struct Direct {
    state: Rc<State>,
    own_vm: OwnVm,
    standby: StandbyUpkeep,
}

/// What a command finds when it tries one cloud.
pub struct Trial {
    pub endpoint: String,
    pub workers: Vec<Vm>,
    /// For each pool that uses the cloud, what its quotas allow, or why no VM of it could be made.
    pub pools: Vec<(PoolName, Result<Option<Allowance>, String>)>,
}

impl Direct {
    /// For the agent. `is_new` says that this controller has never run.
    pub fn start(dir: &Path, config: &Config, context: &Context, is_new: bool) -> anyhow::Result<Self> {
        let settings = ProviderConfig::new(config, context)?;
        files::make_dir(dir, PRIVATE_DIR)?;
        let state = State::load(dir, settings, is_new, Some(Authority::load_or_create()?))?;
        state.save_ledger();
        state.news.set(true);
        Ok(Self::of(state, context))
    }

    /// For a command, which only reads.
    pub fn open(dir: &Path, config: &Config, context: &Context) -> anyhow::Result<Self> {
        Ok(Self::of(State::load(dir, ProviderConfig::new(config, context)?, true, None)?, context))
    }

    fn of(state: State, context: &Context) -> Self {
        Self { state: Rc::new(state), own_vm: OwnVm::default(), standby: StandbyUpkeep::new(context) }
    }

    /// The cloud that the controller runs in.
    pub fn home(&self) -> CloudName {
        self.state.settings.borrow().deployment.home.clone()
    }

    /// Every token that the controller has, or was given.
    pub fn secrets(&self) -> Vec<String> {
        let (settings, tokens) = (self.state.settings.borrow(), self.state.tokens.borrow());
        tokens.all().values().map(|own| &own.token).chain(settings.given_tokens.values()).cloned().collect()
    }

    /// Which worker a VM of a [`Trial`] is.
    pub fn pool_and_number(&self, vm: &Vm) -> Option<(PoolName, VmId)> {
        oneburst_opennebula::direct::names::parse_worker(self.state.cluster, &vm.name)
    }

    /// Whether the worker with that number is parked, or about to be.
    pub fn is_parked(&self, number: VmId) -> bool {
        self.state.ledger.borrow().vms.get(&number).is_some_and(|entry| entry.is_parked)
    }

    /// Tries all that a request for a VM needs, short of making one.
    pub async fn try_cloud(&self, name: &CloudName) -> Result<Trial, String> {
        let (state, brief) = (&self.state, |error: oneburst_opennebula::Error| error.in_brief());
        let cloud = state.cloud(name).ok_or("it is not configured")?;
        let login = state.log_in(&cloud).await?;
        let workers = state.workers_in(&cloud, &login).await.map_err(brief)?;
        state.read_quotas(&cloud, &login).await.map_err(brief)?;
        let catalogue = Catalogue::read(&login.client, login.user).await.map_err(brief)?;
        let settings = state.settings.borrow().clone();
        let mut pools = Vec::new();
        for (pool, choices) in
            settings.config.pools.keys().filter_map(|pool| Some((pool, settings.choices(pool, name)?)))
        {
            let recipe = Recipe::new(&login.client, &catalogue, &choices).await.map_err(brief);
            let cost = recipe.map(|recipe| cloud.costs.borrow_mut().insert(pool.clone(), recipe.cost));
            pools.push((pool.clone(), cost.map(|_| cloud.allowance(pool))));
        }
        Ok(Trial { endpoint: login.access.endpoint.clone(), workers, pools })
    }

    /// For `detach`, once the agent has ended: takes the register and the tokens out of the clouds. Returns what is left
    /// for a person to do.
    pub async fn leave_the_clouds(&self) -> Vec<String> {
        let (mut left, prefix) = (Vec::new(), oneburst_opennebula::direct::names::prefix(self.state.cluster));
        for cloud in self.state.connections() {
            if let Err(cause) = self.state.leave(&cloud).await {
                left.push(format!(
                    "In cloud {}, delete any VMs and revoke any tokens that begin with {prefix}: {cause}.",
                    cloud.name
                ));
            }
            self.state.clouds.borrow_mut().remove(&cloud.name);
        }
        left
    }

    /// Gives each cloud a task of its own. Never returns.
    async fn follow_clouds(&self) {
        let mut followed: Vec<Weak<_>> = Vec::new();
        loop {
            followed.retain(|cloud| cloud.strong_count() > 0);
            for cloud in self.state.connections() {
                if !followed.iter().any(|known| known.as_ptr() == Rc::as_ptr(&cloud)) {
                    followed.push(Rc::downgrade(&cloud));
                    let state = Rc::clone(&self.state);
                    tokio::task::spawn_local(async move { state.follow(&cloud).await });
                }
            }
            self.state.has_new_clouds.notified().await;
        }
    }
}

impl Provider for Direct {
    const SOURCE: &str = listing::SOURCE;

    async fn run(&self) {
        tokio::join!(self.follow_clouds(), self.own_vm.run(&self.state), self.standby.run(&self.state, &self.own_vm));
    }

    fn configure(&self, config: &Config, context: &Context) {
        self.standby.set_context(context);
        let Ok(new) = ProviderConfig::new(config, context) else { return };
        if self.state.settings.replace(new.clone()) != new {
            for cloud in self.state.connections() {
                cloud.costs.take();
                let access = new.deployment.clouds.get(&cloud.name).map(|access| (&access.endpoint, &access.authority));
                let is_in_a_table = new
                    .config
                    .clouds
                    .get(&cloud.name)
                    .is_some_and(|table| table.endpoint.is_some() || table.ca.is_some());
                let has_moved = |login: &mut Rc<Login>| {
                    is_in_a_table
                        || access.is_some_and(|access| access != (&login.access.endpoint, &login.access.authority))
                };
                cloud.login.borrow_mut().take_if(has_moved);
                if cloud.endpoint_trouble.take().is_some() {
                    cloud.login.take();
                }
                cloud.hurry_account.notify_one();
            }
            self.state.follow_settings();
            self.state.save_ledger();
            self.state.has_new_clouds.notify_one();
            self.hurry();
        }
    }

    fn latest(&self) -> CloudReading {
        self.state.news.set(false);
        self.state.reading()
    }

    fn has_news(&self) -> bool {
        self.state.news.get()
    }

    /// Each listing shows all that there is to know of every VM.
    fn inspect(&self, _: &BTreeSet<VmId>) {}

    fn hurry(&self) {
        self.state.awaited.set(true);
        self.state.connections().iter().for_each(|cloud| cloud.hurry_listing.notify_one());
    }

    async fn read_everything(&self) -> anyhow::Result<Listing> {
        let read = async |cloud: Rc<connection::Connection>| cloud.error.replace(self.state.read(&cloud).await.err());
        join_all(self.state.connections().into_iter().map(read)).await;
        let CloudReading { listing, error, .. } = self.state.reading();
        listing.filter(|_| error.is_none()).ok_or_else(|| anyhow::anyhow!(error.unwrap_or_default()))
    }

    async fn own_record(&self) -> anyhow::Result<serde_json::Value> {
        let login = self.home_login().context("the controller is not logged in to its cloud")?;
        let id = self.state.home().and_then(|home| home.controller_vm.get());
        let id = id.context("the controller's cloud has not listed its VM yet")?;
        let record = login.client.vm_record(id).await.map_err(|error| anyhow::anyhow!(error.in_brief()))?;
        Ok(record.tree().clone())
    }

    fn home_login(&self) -> Option<Rc<Login>> {
        self.state.home()?.login().ok()
    }

    fn standby(&self) -> StandbyView {
        self.standby.view(&self.state)
    }

    async fn lifetimes(&self, vms: &BTreeSet<CloudVm>) -> Lifetimes {
        self.state.lifetimes(vms).await
    }

    async fn send(&self, request: &Request) -> Outcome {
        match *request {
            Request::Grow { ref pool, cloud: Some(ref cloud), from, to } => {
                self.state.grow(pool, cloud, from, to).await
            }
            Request::Terminate { vm, hard: false } => self.state.act(vm, "terminate").await,
            Request::Terminate { vm, hard: true } => self.state.act(vm, "terminate-hard").await,
            Request::PowerOff(vm) => self.state.act(vm, "poweroff").await,
            Request::PowerOn(vm) => self.state.act(vm, "resume").await,
            Request::Park(vm) => self.state.set_parked(vm, true),
            Request::Suspend(vm) => self.state.act(vm, "suspend").await,
            Request::Wake(vm) => self.state.wake(vm).await,
            Request::Discard { ref cloud, id } => self.state.discard(cloud, VmId(id)).await,
            Request::UpdateRecord(vm) => self.state.update_record(vm).await,
            Request::Grow { cloud: None, .. } | Request::MarkReady(_) => {
                Outcome::Failed("only OneFlow takes such a request".to_owned())
            }
        }
    }

    /// No worker reads attributes, so only those that the workstation needs go to the controller's VM.
    fn publish(&self, attributes: Attributes) {
        for (key, value) in
            attributes.iter().filter(|(key, _)| [record::ADDRESSES, record::HOST_KEY, rollout::ATTRIBUTE].contains(key))
        {
            self.own_vm.set(key, value.as_str());
        }
        self.own_vm.set(record::READY, "YES");
        // A network on which people log in comes first, and the cluster's last.
        let addresses = attributes.iter().find(|(key, _)| *key == record::ADDRESSES);
        self.state.address.set(addresses.and_then(|(_, all)| all.as_str().rsplit(' ').next()?.parse().ok()));
    }

    fn answer(&self, answer: &Answer) {
        self.own_vm.set(ANSWER, &encode(answer));
    }

    fn publish_problem(&self, problem: Option<&str>) {
        self.own_vm.set(record::PROBLEM, Value::sentence(problem.unwrap_or_default()).as_str());
    }

    fn publication(&self) -> Publication {
        Publication { is_readable: self.state.address.get().is_some(), refusal: None }
    }
}
