//! What the channel's thread and the provider share: who may call, what they are told, and what they have said.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::body::Bytes;
use oneburst_appliance::clock;
use oneburst_model::channel::CONTROLLER;
use oneburst_model::{CONTROLLER_ROLE, PoolName, ServiceId, VmId, record};
use serde_json::{Value as Json, json};

/// OneFlow's number for RUNNING.
const RUNNING: u8 = 2;

#[derive(Clone)]
pub struct Shared(Arc<Mutex<Members>>);

impl Shared {
    pub fn new(cluster: ServiceId) -> Self {
        let (workers, controller, service, trouble, has_news) = Default::default();
        Self(Arc::new(Mutex::new(Members { cluster, workers, controller, service, trouble, has_news })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Members> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Members {
    cluster: ServiceId,
    workers: BTreeMap<VmId, Worker>,
    /// The controller's attributes, which hold the Munge key.
    controller: BTreeMap<String, String>,
    /// The answer to a read of the service, kept since every worker that joins asks for it.
    service: Option<Bytes>,
    /// Why the channel cannot listen.
    pub trouble: Option<String>,
    /// Whether a worker has written something new.
    pub has_news: bool,
}

struct Worker {
    pool: PoolName,
    attributes: BTreeMap<String, String>,
    has_called: bool,
    is_parked: bool,
}

impl Members {
    /// Sets the VMs whose join tokens are good.
    pub fn admit_only<'a>(&mut self, vms: impl Iterator<Item = (VmId, &'a PoolName)>) {
        let vms: BTreeMap<_, _> = vms.collect();
        if !vms.keys().eq(self.workers.keys()) {
            self.workers.retain(|vm, _| vms.contains_key(vm));
            for (vm, pool) in vms {
                let new =
                    || Worker { pool: pool.clone(), attributes: BTreeMap::new(), has_called: false, is_parked: false };
                self.workers.entry(vm).or_insert_with(new);
            }
            self.service = None;
        }
    }

    /// What the worker has said of standing by holds for one parking only.
    pub fn set_parked(&mut self, vm: VmId, is_parked: bool) {
        if let Some(worker) = self.workers.get_mut(&vm).filter(|worker| worker.is_parked != is_parked) {
            worker.is_parked = is_parked;
            worker.attributes.remove(record::STANDING_BY);
        }
    }

    pub fn publish(&mut self, attributes: BTreeMap<String, String>) {
        self.controller = attributes;
    }

    pub fn is_published(&self) -> bool {
        !self.controller.is_empty() && self.trouble.is_none()
    }

    /// What a worker has written under `key`, unless that is empty. It is untrusted.
    pub fn attribute(&self, vm: VmId, key: &str) -> Option<&str> {
        self.workers.get(&vm)?.attributes.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Whether the VM has called since the agent started.
    pub fn has_called(&self, vm: VmId) -> bool {
        self.workers.get(&vm).is_some_and(|worker| worker.has_called)
    }

    /// Says whether the VM is a member.
    pub(super) fn note_call(&mut self, vm: VmId) -> bool {
        self.workers.get_mut(&vm).map(|worker| worker.has_called = true).is_some()
    }

    pub(super) fn write(&mut self, vm: VmId, attributes: Vec<(String, String)>) {
        let Some(worker) = self.workers.get_mut(&vm) else { return };
        for (key, value) in attributes {
            self.has_news |= worker.attributes.insert(key, value.clone()) != Some(value);
        }
    }

    /// In OneGate's form, as is [`Self::vm`].
    pub(super) fn service(&mut self) -> Bytes {
        let render = || {
            let mut roles = BTreeMap::from([(CONTROLLER_ROLE, vec![json!({ "deploy_id": CONTROLLER })])]);
            for (vm, worker) in &self.workers {
                roles.entry(worker.pool.as_str()).or_default().push(json!({ "deploy_id": vm }));
            }
            let roles: Json =
                roles.iter().map(|(name, vms)| json!({ "name": name, "state": RUNNING, "nodes": vms })).collect();
            json!({ "SERVICE": { "id": self.cluster, "state": RUNNING, "roles": roles } }).to_string().into()
        };
        self.service.get_or_insert_with(render).clone()
    }

    /// A worker sees the controller's attributes and its own, and of any other VM only that it is there.
    pub(super) fn vm(&self, caller: VmId, id: VmId) -> Result<Json, String> {
        let mut attributes = match self.workers.get(&id) {
            _ if id == CONTROLLER => json!(self.controller),
            Some(worker) if id == caller => {
                let revision = self.controller.get_key_value(record::REVISION);
                json!(worker.attributes.iter().chain(revision).collect::<BTreeMap<_, _>>())
            }
            Some(_) => json!({}),
            None => return Err(format!("Service {} does not contain VM {id}.", self.cluster)),
        };
        if id == caller {
            attributes[record::TIME] = json!(clock::wall().0.to_string());
        }
        if [CONTROLLER, caller].contains(&id) && self.workers.get(&caller).is_some_and(|worker| worker.is_parked) {
            attributes[record::PARKED] = json!("YES");
        }
        Ok(json!({ "VM": { "ID": id, "STATE": 3, "LCM_STATE": 3, "USER_TEMPLATE": attributes } }))
    }
}
