//! From a service's JSON and its VM templates to the VMs that oned would make of them.

use std::collections::BTreeMap;
use std::time::Duration;

use oneburst_onegate::is_name_char;
use serde_json::Value as Json;

use super::{Account, Inventory, VmTemplate, document, vm_template};
use crate::model::Attributes;
use crate::{RoleSpec, ServiceSpec, Size};

/// The plain attributes that oned takes for itself. The rest become the `USER_TEMPLATE`.
const CAPACITY: [&str; 3] = ["CPU", "MEMORY", "VCPU"];

pub fn service_spec(body: &Json, owner: &Account, templates: &[Option<VmTemplate>], cloud: &Inventory) -> ServiceSpec {
    let role = |role: &Json| {
        let mut spec = outline(role);
        let id = &role["template_id"];
        let template = id.as_u64().and_then(|id| templates.get(id as usize)?.as_ref());
        let template = template.ok_or_else(|| format!("Error getting virtual machine template [{id}]."));
        let equipped = template.and_then(|template| {
            let vm = merged(body, role, template, owner)?;
            let images =
                check_devices(&vm, owner, cloud).map_err(|reason| vm_template::not_allocated(&reason).to_string())?;
            equip(&mut spec, &vm, images, owner)
        });
        RoleSpec { defect: equipped.err(), ..spec }
    };
    ServiceSpec {
        straight: body["deployment"] == "straight",
        ready_gate: body["ready_status_gate"] == true,
        ..ServiceSpec::new(body["name"].as_str().unwrap_or_default(), document::roles(body).map(role).collect())
    }
}

fn outline(role: &Json) -> RoleSpec {
    let number = |key: &str| role[key].as_u64().and_then(|number| u32::try_from(number).ok());
    let plain = RoleSpec::new(role["name"].as_str().unwrap_or_default(), number("cardinality").unwrap_or(0));
    RoleSpec {
        parents: role["parents"].as_array().into_iter().flatten().filter_map(Json::as_str).map(Into::into).collect(),
        cooldown: role["cooldown"].as_u64().map_or(plain.cooldown, Duration::from_secs),
        min_vms: number("min_vms"),
        max_vms: number("max_vms"),
        ..plain
    }
}

/// The role's contents go through text on their way to oned, as in OneFlow, so that the same values are mangled.
fn merged(body: &Json, role: &Json, template: &VmTemplate, owner: &Account) -> Result<Attributes, String> {
    let mut all = vm_template::to_json(&template.attributes);
    let contents = document::filled_contents(body, role).ok_or("Error generating VM template contents")?;
    vm_template::merge(&mut all, contents);
    all["ROLE_NAME"] = role["name"].clone();
    let vm = Attributes::parse(&without_references(&vm_template::to_text(&all))).ok_or("Parse error.")?;
    match vm_template::restricted_change(owner, &template.attributes, &vm) {
        Some(key) => Err(format!("User [{}] : User Template includes a restricted attribute {key}.", owner.id)),
        None => Ok(vm),
    }
}

/// Deletes each `${…}` that ends on its own line.
fn without_references(text: &str) -> String {
    let line = |mut rest: &str| {
        let mut kept = String::new();
        while let Some((before, (_, after))) =
            rest.split_once("${").and_then(|parts| Some((parts.0, parts.1.split_once('}')?)))
        {
            kept += before;
            rest = after;
        }
        kept + rest
    };
    text.split_inclusive('\n').map(line).collect()
}

/// Returns the id of each disk's image, and that disk's `TARGET`.
pub fn check_devices(
    vm: &Attributes,
    owner: &Account,
    cloud: &Inventory,
) -> Result<Vec<(u32, Option<String>)>, String> {
    let mut images = Vec::new();
    for disk in vm.vectors("DISK") {
        let image = match (disk.get("IMAGE_ID"), disk.get("IMAGE")) {
            (Some(id), _) => cloud
                .images
                .iter()
                .find(|image| image.id.to_string() == *id)
                .ok_or_else(|| format!("DISK 0: Image with ID: {id} does not exist"))?,
            (None, Some(name)) => {
                let user = looked_up_as(disk, "IMAGE", owner, cloud)?;
                let image = cloud.images.iter().find(|image| image.name == *name && image.owner == user);
                image.ok_or_else(|| {
                    format!(
                        "DISK 0: User {user} does not own an image with name: {name} . \
                         Set IMAGE_UNAME or IMAGE_UID of owner in DISK."
                    )
                })?
            }
            (None, None) => continue,
        };
        if image.state == 3 {
            return Err(format!("DISK 0: Cannot acquire image {}, it is in state: DISABLED", image.id));
        }
        if let Some(size) =
            disk.get("SIZE").and_then(|size| size.parse::<u64>().ok()).filter(|size| *size < image.size_mib)
        {
            return Err(format!(
                "SIZE of {size}MB is less than the image [{}] size of {}MB.",
                image.id, image.size_mib
            ));
        }
        images.push((image.id, disk.get("TARGET").cloned()));
    }
    for nic in vm.vectors("NIC") {
        match (nic.get("NETWORK_ID"), nic.get("NETWORK")) {
            (Some(id), _) if cloud.networks.iter().any(|network| network.id.to_string() == *id) => {}
            (None, Some(name)) => {
                let user = looked_up_as(nic, "NETWORK", owner, cloud)?;
                // Every network is the administrator's.
                if user != 0 || !cloud.networks.iter().any(|network| network.name == *name) {
                    return Err(format!(
                        "User {user} does not own a network with name: {name} . \
                         Set NETWORK_UNAME or NETWORK_UID of owner in NIC."
                    ));
                }
            }
            (Some(id), _) => return Err(format!("Virtual network with ID: {id} does not exist")),
            _ => return Err("NIC: the virtual network does not exist.".into()),
        }
    }
    Ok(images)
}

/// The user among whose objects oned looks for a name: the one that the device names, or else the VM's owner.
fn looked_up_as(
    device: &BTreeMap<String, String>,
    kind: &str,
    owner: &Account,
    cloud: &Inventory,
) -> Result<u32, String> {
    let user = match (device.get(&format!("{kind}_UID")), device.get(&format!("{kind}_UNAME"))) {
        (Some(id), _) => id.parse().ok(),
        (None, Some(name)) => cloud.accounts.iter().find(|account| account.name == *name).map(|account| account.id),
        (None, None) => Some(owner.id),
    };
    user.ok_or_else(|| format!("User set in {kind}_UNAME does not exist"))
}

pub fn equip(
    spec: &mut RoleSpec,
    vm: &Attributes,
    images: Vec<(u32, Option<String>)>,
    owner: &Account,
) -> Result<(), String> {
    vm.text("CPU").ok_or("No CPU in template.")?;
    spec.size = Size {
        cpus: vm.text("VCPU").and_then(|cpus| cpus.parse().ok()).unwrap_or(1),
        memory_mib: vm.text("MEMORY").and_then(|mib| mib.parse().ok()).ok_or("No MEMORY in template.")?,
        gpus: vm.vectors("PCI").count() as u32,
    };
    let texts = vm.iter().filter(|(key, _)| !CAPACITY.contains(key));
    spec.attributes = texts.filter_map(|(key, _)| Some((key.into(), vm.text(key)?.into()))).collect();
    // A host name is the VM's name unless the context says otherwise, and that name is not known yet.
    let variables = vm
        .vectors("CONTEXT")
        .take(1)
        .flatten()
        .filter(|variable| (variable.0.as_str(), variable.1.as_str()) != HOST_NAME);
    // Nor is its id.
    let expanded = |value: &String| if value == "$VMID" { value.clone() } else { expand(value, vm, owner) };
    spec.context = variables.map(|(name, value)| (name.clone(), expanded(value))).collect();
    (spec.images, spec.targets) = images.into_iter().unzip();
    let volatile = vm.vectors("DISK").filter(|disk| disk.get("TYPE").is_some_and(|kind| kind == "fs"));
    spec.volatile_mib = volatile.filter_map(|disk| disk.get("SIZE")?.parse().ok()).collect();
    spec.network = vm.vectors("NIC").last().and_then(|nic| nic.get("NETWORK_ID")?.parse().ok());
    spec.owner = owner.id;
    spec.backup_config = vm.vectors("BACKUP_CONFIG").next().cloned().unwrap_or_default();
    spec.scheduled_actions = vm.vectors("SCHED_ACTION").cloned().collect();
    spec.context.entry("TOKEN".into()).or_insert_with(|| "NO".into());
    Ok(())
}

const HOST_NAME: (&str, &str) = ("SET_HOSTNAME", "$NAME");

/// Replaces each `$ATTRIBUTE` once: what comes out is not read again.
pub fn expand(value: &str, vm: &Attributes, owner: &Account) -> String {
    let mut pieces = value.split('$');
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    let mut escaped = expanded.ends_with('\\');
    for piece in pieces {
        let (name, rest) = piece.split_at(piece.find(|c| !is_name_char(c)).unwrap_or(piece.len()));
        expanded.extend(match piece.strip_prefix("USER[SSH_PUBLIC_KEY]") {
            _ if escaped => ["$", piece],
            Some(rest) => [owner.ssh_key.as_deref().unwrap_or_default(), rest],
            None => [vm.text(&name.to_ascii_uppercase()).unwrap_or_default(), rest],
        });
        escaped = piece.ends_with('\\');
    }
    expanded
}
