//! What a workstation talks to: OneFlow's REST API and oned's XML-RPC, with the templates that they keep.

mod accounts;
mod codes;
mod datastores;
mod document;
mod holdings;
mod images;
mod inventory;
mod locks;
mod quota;
mod reshape;
mod rest;
mod role;
mod rpc;
mod template_calls;
mod vm_disks;
mod vm_template;
mod vms;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use oneburst_model::VmId;
use serde_json::Value as Json;

pub use self::inventory::{Account, Image, Inventory, Network};
use oneburst_model::ServiceId;

use super::{Emulator, lock};
use vm_template::VmTemplate;

/// A handle on the front-end of an [`Emulator`]. It knows only the services that were instantiated through it.
#[derive(Clone)]
pub struct FrontEnd {
    emulator: Emulator,
    inventory: Arc<Inventory>,
    records: Arc<Mutex<Records>>,
    /// By user.
    tokens: Arc<Mutex<BTreeMap<u32, Vec<accounts::Token>>>>,
}

#[derive(Default)]
struct Records {
    /// By id. A deleted template leaves a gap, as ids are never reused.
    vm_templates: Vec<Option<VmTemplate>>,
    service_templates: Vec<Option<Document>>,
    services: BTreeMap<ServiceId, Document>,
    /// The VMs that were made by XML-RPC.
    vms: BTreeMap<VmId, vms::Made>,
    locks: BTreeMap<locks::Object, locks::Lock>,
    limits: quota::Limits,
}

impl Records {
    fn template_named(&self, owner: &Account, name: &str) -> Option<usize> {
        let is_meant = |template: &VmTemplate| template.name == name && template.owner.id == owner.id;
        self.vm_templates.iter().position(|template| template.as_ref().is_some_and(is_meant))
    }
}

/// A service or a service template.
#[derive(Clone)]
struct Document {
    owner: Account,
    body: Json,
}

/// Why a server says no, in its own words.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Rejection {
    /// OneFlow's HTTP status, or oned's error code.
    pub code: u16,
    pub reason: String,
}

impl Rejection {
    fn new(code: u16, reason: impl Into<String>) -> Self {
        Self { code, reason: reason.into() }
    }

    fn no_document(id: impl std::fmt::Display) -> Self {
        Self::new(404, format!("[one.document.info] Error getting document [{id}]."))
    }
}

impl FrontEnd {
    pub fn new(emulator: Emulator, inventory: Inventory) -> Self {
        emulator.change(|model| model.oned.datastores.clone_from(&inventory.datastores));
        Self { emulator, inventory: Arc::new(inventory), records: Arc::default(), tokens: Arc::default() }
    }

    /// Makes this another zone of `other`'s federation, so that each user has the same tokens in both.
    pub fn federated_with(self, other: &Self) -> Self {
        Self { tokens: other.tokens.clone(), ..self }
    }

    /// OneFlow's REST API.
    pub fn flow_router(&self) -> axum::Router {
        rest::router(self.clone())
    }

    /// oned's XML-RPC API, at `/RPC2`.
    pub fn rpc_router(&self) -> axum::Router {
        rpc::router(self.clone())
    }

    /// Does what `onetemplate create` does. Ids count from 0.
    pub fn create_vm_template(&self, owner: &Account, text: &str) -> Result<usize, Rejection> {
        let template = VmTemplate::parse(owner, text)?;
        let checks_names = !self.emulator.read(|model| model.oned.faults.affects(crate::Fault::NamesRace, ""));
        let mut records = self.records();
        if let Some(twin) = records.template_named(owner, &template.name).filter(|_| checks_names) {
            return Err(Rejection::new(codes::INTERNAL, format!("NAME is already taken by TEMPLATE {twin}.")));
        }
        records.vm_templates.push(Some(template));
        Ok(records.vm_templates.len() - 1)
    }

    /// Does what `oneflow-template create` does.
    pub fn create_service_template(&self, owner: &Account, mut body: Json) -> Result<usize, Rejection> {
        document::validate(&mut body)?;
        let templates = &mut self.records().service_templates;
        templates.push(Some(Document { owner: owner.clone(), body }));
        Ok(templates.len() - 1)
    }

    /// Does what `oneflow-template instantiate` does with a file that holds `merge`.
    pub fn instantiate(&self, owner: &Account, template: usize, merge: Json) -> Result<ServiceId, Rejection> {
        let body = document::instantiate(self.service_template(owner, template)?.body, merge)?;
        let mut records = self.records();
        let spec = role::service_spec(&body, owner, &records.vm_templates, &self.present_inventory());
        let id = self.emulator.instantiate(spec).map_err(|refusal| Rejection::new(500, refusal.to_string()))?;
        records.services.insert(id, Document { owner: owner.clone(), body });
        Ok(id)
    }

    /// The names of the VM templates, and then of the service templates, that exist.
    pub fn template_names(&self) -> Vec<String> {
        let records = self.records();
        let services = records.service_templates.iter().flatten().filter_map(|template| template.body["name"].as_str());
        let vms = records.vm_templates.iter().flatten().map(|template| template.name.as_str());
        vms.chain(services).map(str::to_owned).collect()
    }

    fn service_template(&self, caller: &Account, id: usize) -> Result<Document, Rejection> {
        let found = self.records().service_templates.get(id).cloned().flatten();
        found.filter(|template| caller.manages(&template.owner)).ok_or_else(|| Rejection::no_document(id))
    }

    fn records(&self) -> MutexGuard<'_, Records> {
        lock(&self.records)
    }
}
