//! What the provider knows of one cloud.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use oneburst_model::cloud::Allowance;
use oneburst_model::{CloudName, Moment, PoolName, VmId};
use oneburst_opennebula::direct::{CloudAccess, Member, Roster};
use oneburst_opennebula::{Cloud, Cost, Error, Quotas, Vm};
use tokio::sync::{Mutex, Notify, Semaphore};

/// How many requests for VMs are sent to one cloud at once. The executor bounds the actions on VMs likewise.
const REQUESTS_AT_ONCE: usize = 4;
/// A cloud whose listing has been awaited this long counts as unreadable, so that the next one takes over.
const SLOW: Duration = Duration::from_secs(5);
const CALL_LIMIT: Duration = Duration::from_secs(20);

pub struct Connection {
    pub name: CloudName,
    /// `None` until oned has accepted a credential.
    pub login: RefCell<Option<Rc<Login>>>,
    /// Whether the last attempt to log in found every credential refused.
    pub has_no_credential: Cell<bool>,
    /// The token that the controller last asked oned to make, which may not be stored yet.
    pub newest_token: RefCell<Option<String>>,
    /// When the last listing that it gave was asked for.
    pub read_at: Cell<Option<Moment>>,
    pub awaited_since: Cell<Option<Moment>>,
    /// Why the latest attempt to list it failed.
    pub error: RefCell<Option<String>>,
    /// This controller's own.
    pub controller_vm: Cell<Option<VmId>>,
    /// All of the cluster's controllers in the last listing, oldest first.
    pub controllers: RefCell<Vec<Member>>,
    /// The workers of the last listing whose records lack the name that they were made with, by the cloud's ids.
    pub unmarked: RefCell<BTreeMap<VmId, Vm>>,
    /// The VMs of the last listing that have the number of another.
    pub twins: RefCell<Vec<VmId>>,
    /// The account's quotas and its group's.
    pub quotas: RefCell<Vec<Quotas>>,
    pub costs: RefCell<BTreeMap<PoolName, Cost>>,
    /// Why the controller has no lasting token of its own.
    pub token_trouble: RefCell<Option<String>>,
    /// Why the controller does not use the endpoint that the cloud's table has.
    pub endpoint_trouble: RefCell<Option<String>>,
    /// Held from a reading of the quotas until the VMs that they allow have been made.
    pub quota_turn: Mutex<()>,
    pub request_turns: Semaphore,
    pub hurry_listing: Notify,
    pub hurry_account: Notify,
}

pub struct Login {
    pub client: Cloud,
    pub access: CloudAccess,
    /// The token or the password that `client` sends.
    pub secret: String,
    pub user: u32,
    pub roster: Rc<Roster>,
}

impl Login {
    /// Nothing is sent yet.
    pub fn client(access: &CloudAccess, secret: &str) -> Result<Cloud, Error> {
        Ok(access.log_in(secret)?.with_limit(CALL_LIMIT))
    }
}

impl Connection {
    pub fn new(name: CloudName) -> Rc<Self> {
        Rc::new(Self {
            name,
            login: RefCell::default(),
            has_no_credential: Cell::default(),
            newest_token: RefCell::default(),
            unmarked: RefCell::default(),
            twins: RefCell::default(),
            endpoint_trouble: RefCell::default(),
            read_at: Cell::default(),
            awaited_since: Cell::default(),
            error: RefCell::default(),
            controller_vm: Cell::default(),
            controllers: RefCell::default(),
            quotas: RefCell::default(),
            costs: RefCell::default(),
            token_trouble: RefCell::default(),
            quota_turn: Mutex::default(),
            request_turns: Semaphore::new(REQUESTS_AT_ONCE),
            hurry_listing: Notify::new(),
            hurry_account: Notify::new(),
        })
    }

    pub fn login(&self) -> Result<Rc<Login>, String> {
        self.login.borrow().clone().ok_or_else(|| format!("the controller is not logged in to cloud {}", self.name))
    }

    /// Why the cloud cannot be read now. `None` too while its first listing is awaited, for a while.
    pub fn failure(&self, now: Moment) -> Option<String> {
        let is_slow = self.awaited_since.get().is_some_and(|since| now.since(since) > SLOW);
        self.error.borrow().clone().or_else(|| is_slow.then(|| "it is slow to answer".to_owned()))
    }

    pub fn allowance(&self, pool: &PoolName) -> Option<Allowance> {
        let costs = self.costs.borrow();
        let all_quotas = self.quotas.borrow();
        let cost = costs.get(pool)?;
        let (vms, cause) = all_quotas.iter().filter_map(|quotas| quotas.room_for(cost)).min_by_key(|room| room.0)?;
        let shares_it = |parked: &Cost| all_quotas.iter().all(|quotas| quotas.is_held_by_parked(parked, cost, vms));
        let sharing = costs.iter().filter(|(other, parked)| *other != pool && shares_it(parked));
        Some(Allowance { vms, cause, shared_with: sharing.map(|(other, _)| other.clone()).collect() })
    }
}
