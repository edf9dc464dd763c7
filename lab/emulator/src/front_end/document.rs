//! OneFlow's JSON: checking a service template, and filling one in for a service.

use oneburst_onegate::is_name_char;
use serde_json::{Value as Json, json};

use super::{Rejection, vm_template};
use crate::model::Attributes;

fn invalid(reason: impl Into<String>) -> Rejection {
    Rejection::new(400, reason)
}

fn missing(key: &str, kind: &str, from: &Json) -> Rejection {
    invalid(format!("Mandatory document key '{key} ({kind})' is missing from {from}"))
}

pub fn roles(body: &Json) -> impl Iterator<Item = &Json> {
    body["roles"].as_array().into_iter().flatten()
}

pub fn roles_mut(body: &mut Json) -> impl Iterator<Item = &mut Json> {
    body.get_mut("roles").and_then(Json::as_array_mut).into_iter().flatten()
}

/// Checks a template, brings it to the 7.x format and fills in its defaults.
pub fn validate(body: &mut Json) -> Result<(), Rejection> {
    if !body["name"].is_string() {
        return Err(missing("name", "string", body));
    }
    if !body["roles"].is_array() || !roles(body).all(Json::is_object) {
        return Err(missing("roles", "array", body));
    }
    if roles(body).all(|role| role.get("vm_template").or(role.get("vm_template_contents")).is_some()) {
        upgrade(body);
    }
    set_default(body, "deployment", json!("none"));
    set_default(body, "description", json!(""));
    roles_mut(body).try_for_each(validate_role)
}

fn set_default(object: &mut Json, key: &str, value: Json) {
    if object.get(key).is_none() {
        object[key] = value;
    }
}

fn take(object: &mut Json, key: &str) -> Option<Json> {
    object.as_object_mut()?.remove(key)
}

fn rename(object: &mut Json, old: &str, new: &str) {
    if let Some(value) = take(object, old) {
        object[new] = value;
    }
}

fn upgrade(body: &mut Json) {
    rename(body, "custom_attrs", "user_inputs");
    for role in roles_mut(body) {
        role["type"] = json!("vm");
        rename(role, "vm_template", "template_id");
        if let Some(text) = take(role, "vm_template_contents") {
            let mut contents = vm_template::to_json(&text.as_str().and_then(Attributes::parse).unwrap_or_default());
            // Every vector becomes an array, even a single one.
            let values = contents.as_object_mut().into_iter().flat_map(|contents| contents.values_mut());
            values.filter(|value| value.is_object()).for_each(|vector| *vector = json!([vector.take()]));
            role["template_contents"] = contents;
        }
    }
}

pub fn validate_role(role: &mut Json) -> Result<(), Rejection> {
    let name = role["name"].as_str().ok_or_else(|| missing("name", "string", role))?.to_owned();
    if name.is_empty() || !name.chars().all(is_name_char) {
        return Err(invalid(r"KEY: 'name' must match regexp /^\w+$/;"));
    }
    if role["type"] != "vm" {
        return Err(missing("type", "string", role));
    }
    let id = role["template_id"].as_i64().or_else(|| role["template_id"].as_str()?.parse().ok());
    role["template_id"] = json!(id.ok_or_else(|| missing("template_id", "integer", role))?);
    set_default(role, "cardinality", json!(0));
    if role.get("template_contents").is_some_and(|contents| !contents.is_object()) {
        return Err(invalid("KEY: template_contents must be a Hash;"));
    }
    let cardinality = role["cardinality"].as_u64().ok_or_else(|| invalid("KEY: 'cardinality' must be an Integer;"))?;
    if role["min_vms"].as_u64().is_some_and(|min| min > cardinality) {
        Err(invalid(format!("Role '{name}' 'cardinality' must be greater than or equal to 'min_vms'")))
    } else if role["max_vms"].as_u64().is_some_and(|max| max < cardinality) {
        Err(invalid(format!("Role '{name}' 'cardinality' must be lower than or equal to 'max_vms'")))
    } else {
        Ok(())
    }
}

/// The body of a new service.
pub fn instantiate(mut body: Json, merge: Json) -> Result<Json, Rejection> {
    let mut merge = if merge.is_object() { merge } else { json!({}) };
    rename(&mut merge, "custom_attrs_values", "user_inputs_values");
    if let Some(inputs) = body["user_inputs"].as_object().filter(|inputs| !inputs.is_empty()) {
        let values = merge.get("user_inputs_values");
        let values = values
            .ok_or_else(|| invalid("The Service template specifies User Inputs but no values have been found"))?;
        if inputs.keys().any(|name| values.get(name).is_none()) {
            return Err(invalid("Verify that every User Input have its corresponding value defined"));
        }
    }
    if let Some(networks) = body["networks"].as_object() {
        let default = |(name, input): (&String, &Json)| {
            let (kind, id) = input.as_str()?.split('|').nth(4)?.trim().split_once(':')?;
            Some(json!({ name: { kind: id } }))
        };
        if merge.get("networks_values").is_none() {
            let defaults: Option<Json> = networks.iter().map(default).collect();
            merge["networks_values"] = defaults.ok_or_else(|| invalid("Wrong networks format"))?;
        }
        if networks.keys().any(|name| network(&merge, name).is_none()) {
            return Err(invalid("Every network key must have its value defined at networks_value"));
        }
    }
    for change in take(&mut merge, "roles").iter().filter_map(Json::as_array).flatten() {
        if let Some(role) = roles_mut(&mut body).find(|role| role["name"] == change["name"]) {
            vm_template::merge(role, change.clone());
        }
    }
    vm_template::merge(&mut body, merge);
    validate(&mut body).map_err(|rejection| Rejection { code: 500, ..rejection })?;
    Ok(body)
}

fn network<'a>(body: &'a Json, name: &str) -> Option<&'a Json> {
    body["networks_values"].as_array()?.iter().find_map(|entry| entry.get(name))
}

/// A role's `template_contents` with the service's networks and inputs in it. `None` where OneFlow's own code fails.
pub fn filled_contents(body: &Json, role: &Json) -> Option<Json> {
    let mut contents = role.get("template_contents").cloned().unwrap_or(json!({}));
    if let Some(nics) = contents.get_mut("NIC") {
        for nic in nics.as_array_mut()? {
            let name = nic["NETWORK_ID"].as_str().and_then(|id| id.strip_prefix('$'));
            if let Some(network) = name.and_then(|name| network(body, name)) {
                nic["NETWORK_ID"] = network["id"].clone();
            }
        }
    }
    let inputs = [body, role].into_iter().filter_map(|source| source["user_inputs_values"].as_object());
    for (name, value) in inputs.flatten() {
        set_default(&mut contents, "CONTEXT", json!({}));
        contents["CONTEXT"].as_object_mut()?.insert(name.clone(), json!(format!("${name}")));
        contents[name] = value.clone();
    }
    Some(contents)
}
