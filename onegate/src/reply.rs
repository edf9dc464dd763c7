//! Reads OneGate's JSON. It is converted from XML, so a number may be a string and a list of one its only element.

use serde_json::Value as Json;

use crate::{Member, Role, Service, ServiceId, ServiceState, Vm, VmId, VmState};

/// `None` unless the reply is a whole service.
pub(crate) fn service(reply: &Json) -> Option<Service> {
    let service = &reply["SERVICE"];
    // The caller is a member, so a true answer has at least its role.
    let roles = service["roles"].as_array().filter(|roles| !roles.is_empty())?;
    Some(Service {
        id: ServiceId(count(&service["id"])?),
        name: text(&service["name"]),
        state: service_state(&service["state"]),
        roles: roles.iter().map(role).collect(),
    })
}

fn role(role: &Json) -> Role {
    let nodes = role["nodes"].as_array();
    let members: Vec<_> = nodes.into_iter().flatten().filter_map(member).collect();
    let cardinality = count(&role["cardinality"]).unwrap_or(members.len() as u32);
    // A role with no list of VMs is not an empty role.
    let listed = nodes.map_or(cardinality.max(1) as usize, Vec::len);
    Role {
        name: text(&role["name"]),
        cardinality,
        state: service_state(&role["state"]),
        unreadable: listed - members.len(),
        members,
    }
}

fn member(node: &Json) -> Option<Member> {
    let info = &node["vm_info"];
    let id = VmId(count(&node["deploy_id"]).or_else(|| count(&info["VM"]["ID"]))?);
    Some(Member { id, name: info["VM"]["NAME"].as_str().map(str::to_owned), vm: vm(info).filter(|vm| vm.id == id) })
}

/// `None` unless the reply has a VM's id and state.
pub(crate) fn vm(reply: &Json) -> Option<Vm> {
    let vm = &reply["VM"];
    let addresses = list(&vm["TEMPLATE"]["NIC"])
        .iter()
        .flat_map(|nic| ["IP", "IP6", "IP6_GLOBAL", "IP6_ULA", "IP6_SITE"].map(|key| nic[key].as_str()))
        .filter_map(|address| address?.parse().ok());
    let attributes = vm["USER_TEMPLATE"]
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(|(key, value)| Some((key.clone(), list(value).first()?.as_str()?.to_owned())));
    Some(Vm {
        id: VmId(count(&vm["ID"])?),
        name: text(&vm["NAME"]),
        state: VmState::from_codes(integer(&vm["STATE"])?, integer(&vm["LCM_STATE"]).unwrap_or(-1)),
        addresses: addresses.collect(),
        attributes: attributes.collect(),
    })
}

fn service_state(code: &Json) -> ServiceState {
    ServiceState::from_code(integer(code).unwrap_or(-1))
}

fn list(json: &Json) -> &[Json] {
    json.as_array().map_or(std::slice::from_ref(json), Vec::as_slice)
}

fn integer(json: &Json) -> Option<i64> {
    json.as_i64().or_else(|| json.as_str()?.parse().ok())
}

fn count(json: &Json) -> Option<u32> {
    integer(json)?.try_into().ok()
}

fn text(json: &Json) -> String {
    json.as_str().unwrap_or_default().to_owned()
}
