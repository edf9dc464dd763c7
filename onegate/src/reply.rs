//! Reads OneGate's JSON. It is converted from XML, so a number may be a string and a list of one its only element.

use std::collections::BTreeMap;

use oneburst_model::{ServiceId, VmId, VmState};
use serde_json::Value as Json;

use crate::{Context, Member, Role, Service, ServiceState, Vm};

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

/// The context of each VM in an extended view.
pub(crate) fn contexts(reply: &Json) -> BTreeMap<VmId, Context> {
    let nodes = list(&reply["SERVICE"]["roles"]).iter().flat_map(|role| list(&role["nodes"]));
    let context = |node: &Json| {
        let vm = &node["vm_info"]["VM"];
        let variables = vm["TEMPLATE"]["CONTEXT"].as_object()?.iter().map(|(name, value)| (name.clone(), text(value)));
        Some((VmId(count(&vm["ID"])?), variables.collect()))
    };
    nodes.filter_map(context).collect()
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
    let state = integer(&vm["STATE"])?;
    let lcm_state = integer(&vm["LCM_STATE"]).unwrap_or(-1);
    Some(Vm {
        id: VmId(count(&vm["ID"])?),
        name: text(&vm["NAME"]),
        state: VmState::from_codes(state, lcm_state),
        is_in_an_operation: VmState::is_in_an_operation(state, lcm_state),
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

#[cfg(test)]
mod tests {
    use proptest::{
        collection::{btree_map, vec},
        prelude::*,
        sample::select,
        test_runner::RngSeed,
    };
    use serde_json::json;

    use super::*;

    /// Any JSON, made of the keys that the reader looks for.
    fn junk() -> impl Strategy<Value = Json> {
        let keys =
            &["VM", "ID", "STATE", "TEMPLATE", "NIC", "IP", "USER_TEMPLATE", "deploy_id", "vm_info", "nodes"][..];
        let leaf =
            prop_oneof![Just(Json::Null), any::<i64>().prop_map(Json::from), "[-0-9.]{0,3}".prop_map(Json::from)];
        leaf.prop_recursive(5, 24, 4, move |inner| {
            prop_oneof![
                vec(inner.clone(), 0..3).prop_map(Json::from),
                btree_map(select(keys), inner, 0..4).prop_map(Json::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn junk_beside_a_vm_never_hides_it(before in vec(junk(), 0..3), info in junk(), other in junk()) {
            let nodes = [before, vec![json!({"deploy_id": 7, "vm_info": info})]].concat();
            let reply = json!({"SERVICE": {"id": "1", "roles": [other, {"name": "worker", "nodes": nodes}]}});
            let worker = service(&reply).unwrap().roles.remove(1);
            prop_assert_eq!(worker.members.last().unwrap().id, VmId(7));
            prop_assert_eq!(worker.members.len() + worker.unreadable, nodes.len());
        }

        #[test]
        fn junk_in_its_templates_leaves_a_vm_its_state(template in junk(), attributes in junk()) {
            let fields = json!({
                "ID": "7", "STATE": "3", "LCM_STATE": 3, "TEMPLATE": template, "USER_TEMPLATE": attributes,
            });
            prop_assert_eq!(vm(&json!({"VM": fields})).map(|vm| (vm.id, vm.state)), Some((VmId(7), VmState::Running)));
        }
    }
}
