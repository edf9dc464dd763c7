//! The JSON in which OneGate shows VMs and services. It comes from XML, so most numbers are strings.

use std::sync::Mutex;

use axum::body::Bytes;
use oneburst_model::VmId;
use serde_json::{Map, Value as Json, json};

use crate::model::{Attribute, Attributes, Model, Vm};
use crate::{NodeInfo, RoleInfo, ServiceInfo, lock};

/// The last plain view. Hundreds of workers that boot together all ask for the same one.
#[derive(Default)]
pub struct Cache(Mutex<Option<(ServiceInfo, Bytes)>>);

impl Cache {
    pub fn of(&self, info: ServiceInfo) -> Bytes {
        let mut cached = lock(&self.0);
        if let Some((_, body)) = cached.as_ref().filter(|(shown, _)| *shown == info) {
            return body.clone();
        }
        let body = Bytes::from(service(&info, |node| identity(node.id, &node.name)).to_string());
        *cached = Some((info, body.clone()));
        body
    }
}

/// `/vm` and `/vms/:id`.
pub fn vm(vm: &Vm) -> Json {
    let (state, lcm_state, _) = vm.phase.on_the_wire();
    let mut attributes = user_template(&vm.attributes);
    attributes.remove("SCHED_MESSAGE");
    json!({"VM": {
        "NAME": vm.name,
        "ID": vm.id.to_string(),
        "STATE": state.to_string(),
        "LCM_STATE": lcm_state.to_string(),
        "USER_TEMPLATE": attributes,
        "TEMPLATE": {"NIC": [nic(vm)], "NIC_ALIAS": []},
    }})
}

pub fn extended(info: &ServiceInfo, model: &Model) -> Json {
    service(info, |node| {
        let Ok(vm) = model.oned.vm(node.id) else { return Json::Null };
        let (state, lcm_state, _) = vm.phase.on_the_wire();
        let context = vm.context(&model.oned.settings);
        let mut full = identity(vm.id, &vm.name);
        full["STATE"] = state.to_string().into();
        full["LCM_STATE"] = lcm_state.to_string().into();
        full["USER_TEMPLATE"] = user_template(&vm.attributes).into();
        full["TEMPLATE"] = json!({
            "CONTEXT": context.iter().collect::<Json>(),
            "MEMORY": vm.size.memory_mib.to_string(),
            "NIC": nic(vm),
            "VCPU": vm.size.cpus.to_string(),
            "VMID": vm.id.to_string(),
        });
        model.oned.add_disks_to_record(&mut full, vm);
        full
    })
}

fn service(info: &ServiceInfo, describe: impl Fn(&NodeInfo) -> Json) -> Json {
    let node = |node: &NodeInfo| json!({"deploy_id": node.id, "running": null, "vm_info": {"VM": describe(node)}});
    let role = |role: &RoleInfo| {
        let nodes: Json = role.nodes.iter().map(node).collect();
        json!({"name": role.name, "cardinality": role.cardinality, "state": role.state.code(), "nodes": nodes})
    };
    let roles: Json = info.roles.iter().map(role).collect();
    json!({"SERVICE": {"name": info.name, "id": info.id.to_string(), "state": info.state.code(), "roles": roles}})
}

fn identity(id: VmId, name: &str) -> Json {
    json!({"ID": id.to_string(), "UID": "2", "GID": "1", "UNAME": "alice", "GNAME": "users", "NAME": name})
}

fn nic(vm: &Vm) -> Json {
    json!({"IP": vm.address, "MAC": vm.mac(), "NAME": "NIC0", "NETWORK": "net0"})
}

fn user_template(attributes: &Attributes) -> Map<String, Json> {
    let one = |attribute: &Attribute| match attribute {
        Attribute::Text(text) => Json::from(text.trim()),
        Attribute::Vector(fields) => fields.iter().map(|(key, text)| (key.as_str(), text.trim())).collect(),
    };
    let all = |values: &[Attribute]| match values {
        [only] => one(only),
        several => several.iter().map(one).collect(),
    };
    attributes.iter().map(|(key, values)| (key.to_owned(), all(values))).collect()
}
