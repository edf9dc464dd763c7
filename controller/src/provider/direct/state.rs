//! What the provider's tasks share. They all run on the loop's thread, and hold no borrow across a wait.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Context as _;
use oneburst_appliance::clock;
use oneburst_cluster::Config;
use oneburst_model::encoding::decode;
use oneburst_model::{CloudName, PoolName, ServiceId, Subpool, VmId};
use oneburst_onegate::Context;
use oneburst_opennebula::direct::{Deployment, TOKENS_VARIABLE, Tokens, VmChoices};
use tokio::sync::Notify;

use super::Caller;
use super::connection::Connection;
use super::ledger::Ledger;
use super::refusals::Refusals;
use super::tokens::TokenStore;
use crate::workers::Authority;

pub struct State {
    pub cluster: ServiceId,
    pub settings: RefCell<ProviderConfig>,
    pub ledger: RefCell<Ledger>,
    pub tokens: RefCell<TokenStore>,
    pub refusals: RefCell<Refusals>,
    /// The clouds of the configuration, and those that it has dropped and that still have VMs.
    pub clouds: RefCell<BTreeMap<CloudName, Rc<Connection>>>,
    pub has_new_clouds: Notify,
    /// For each subpool, the last VM that was made from other settings.
    pub changed_after: RefCell<BTreeMap<Subpool, VmId>>,
    /// Gives new VMs their credentials. `None` for a command, which only reads.
    pub authority: Option<Arc<Authority>>,
    /// The controller's address on the cluster's network, once it has one.
    pub address: Cell<Option<Ipv4Addr>>,
    /// Something has changed, or a reading that was waited for has come.
    pub news: Cell<bool>,
    pub awaited: Cell<bool>,
}

#[derive(Clone, PartialEq)]
pub struct ProviderConfig {
    pub config: Config,
    pub deployment: Deployment,
    /// Those in the controller's context.
    pub given_tokens: Tokens,
    /// The seed of the login nodes' host key.
    pub host_key: Option<String>,
    /// The controller's own VM, where there may be other controllers.
    pub own_id: Option<VmId>,
}

impl ProviderConfig {
    pub fn new(config: &Config, context: &Context) -> anyhow::Result<Self> {
        let deployment = context.get(Deployment::VARIABLE).and_then(decode);
        let deployment = deployment.with_context(|| {
            format!("the context's {} is not as `oneburst deploy` writes it; run that again", Deployment::VARIABLE)
        })?;
        let given_tokens = context.get(TOKENS_VARIABLE).and_then(decode).unwrap_or_default();
        let host_key = context.get(oneburst_model::persistent_state::HOST_KEY_VARIABLE).map(str::to_owned);
        Ok(Self { config: config.clone(), deployment, given_tokens, host_key, own_id: crate::standby::own_id(context) })
    }

    /// `None` unless the pool uses that cloud.
    pub fn choices(&self, pool: &PoolName, cloud: &CloudName) -> Option<VmChoices> {
        let uses_it = self.config.pools.get(pool)?.clouds.contains(cloud);
        uses_it.then(|| VmChoices::of_pool(&self.config, &self.deployment, pool, cloud))
    }
}

impl State {
    pub fn load(
        dir: &Path,
        settings: ProviderConfig,
        is_new: bool,
        authority: Option<Arc<Authority>>,
    ) -> anyhow::Result<Self> {
        let caller = if authority.is_some() { Caller::Agent } else { Caller::Command };
        let state = Self {
            cluster: settings.deployment.cluster,
            settings: settings.into(),
            ledger: Ledger::load(dir, caller, is_new, clock::now())?.into(),
            tokens: TokenStore::load(dir, caller)?.into(),
            refusals: Refusals::load().into(),
            clouds: RefCell::default(),
            has_new_clouds: Notify::new(),
            changed_after: RefCell::default(),
            authority,
            address: Cell::default(),
            news: Cell::default(),
            awaited: Cell::default(),
        };
        state.follow_settings();
        Ok(state)
    }

    /// The controller would otherwise wait for ever to end its VMs in a cloud that is gone, and count them against `max`.
    fn forget_skipped_clouds(&self) {
        let settings = self.settings.borrow();
        let mut tokens = self.tokens.borrow_mut();
        let skipped = settings.deployment.skipped_clouds.iter();
        for cloud in skipped.filter(|cloud| settings.config.clouds.get(cloud).is_none()) {
            self.ledger.borrow_mut().vms.retain(|_, entry| entry.cloud != *cloud);
            if tokens.all().contains_key(cloud)
                && let Err(error) = tokens.set(cloud, None)
            {
                tracing::warn!("cannot forget the token for cloud {cloud}: {error}");
            }
        }
    }

    /// Takes up new clouds, and notes which VMs were made from other settings.
    pub fn follow_settings(&self) {
        if !self.is_read_only() {
            self.forget_skipped_clouds();
        }
        let (settings, tokens, mut ledger) = (self.settings.borrow(), self.tokens.borrow(), self.ledger.borrow_mut());
        let named = settings.config.clouds.iter().map(|(name, _)| name).chain(tokens.all().keys());
        for name in named.chain(ledger.vms.values().map(|entry| &entry.cloud)) {
            self.clouds.borrow_mut().entry(name.clone()).or_insert_with(|| Connection::new(name.clone()));
        }
        let subpools = settings.config.pools.iter().flat_map(|(name, pool)| pool.subpools(name));
        let changed_after = |subpool: Subpool| {
            let digest = settings.choices(&subpool.pool, subpool.cloud.as_ref()?)?.digest();
            Some((subpool.clone(), ledger.note_settings(subpool, digest)?))
        };
        self.changed_after.replace(subpools.filter_map(changed_after).collect());
    }

    pub fn cloud(&self, name: &CloudName) -> Option<Rc<Connection>> {
        self.clouds.borrow().get(name).cloned()
    }

    /// The cloud that the controller runs in.
    pub fn home(&self) -> Option<Rc<Connection>> {
        self.cloud(&self.settings.borrow().deployment.home)
    }

    /// Whether the configuration no longer has the cloud.
    pub fn is_removed(&self, cloud: &Connection) -> bool {
        self.settings.borrow().config.clouds.get(&cloud.name).is_none()
    }

    pub fn connections(&self) -> Vec<Rc<Connection>> {
        self.clouds.borrow().values().cloned().collect()
    }

    pub fn is_read_only(&self) -> bool {
        self.authority.is_none()
    }

    /// For what the listings would give again. A request is recorded by the ledger itself.
    pub fn save_ledger(&self) {
        if let Err(error) = self.ledger.borrow().save() {
            tracing::debug!("{error}");
        }
    }
}
