//! Changes a running OneFlow service as far as OneFlow's API allows: its settings, its roles and their sizes.
//!
//! The controller's role gets the new cluster file last. So a change that is cut off still shows as a difference, and
//! each step can be taken twice.

use oneburst_cluster::{CLUSTER_FILE_VARIABLE, Change, ClusterFile};
use oneburst_model::{CONTROLLER_ROLE, ServiceId};
use oneburst_onegate::ServiceState;
use oneburst_opennebula::direct::SSH_KEY_VARIABLE;
use oneburst_opennebula::xml::each;
use oneburst_opennebula::{Cloud, Error as CloudError, Service, VmRecord, listed};
use serde_json::{Value as Json, json};

use super::change::{self, is_agreed, roll_out};
use super::deploy::ServiceDeployment;
use super::new_options::NewOptions;
use super::progress::Progress;
use super::verdict::rollout_of;
use crate::template::{Blueprint, Inputs, Release, Role};
use crate::{Console, Error};

/// Says whether the service was left as it is, and so still differs.
pub async fn change(
    deployment: &ServiceDeployment<'_>,
    service: &Service,
    controller: &VmRecord,
    blueprint: &Blueprint,
    new_options: &NewOptions,
    console: &mut Console<'_>,
) -> Result<bool, Error> {
    let ServiceDeployment { holdings, options, .. } = *deployment;
    let cloud = holdings.cloud;
    let own = holdings.deployed_template().await?.map(|template| template.id);
    let own = own.or_else(|| u32::try_from(service.role(CONTROLLER_ROLE)?.template?).ok());
    let file = &blueprint.inputs.encoded_file;
    let (changes, new_key) = (change::changes(controller, file), new_options.ssh_key.as_deref());

    let mut impossible = impossible(service, blueprint, own, &changes);
    impossible.extend(new_options.fixed.iter().cloned());
    if !impossible.is_empty() {
        console.say(format!("With OneFlow, `deploy` cannot change these{}", listed(&impossible)));
    }
    let mut lines = change::differences(controller, file);
    if lines.is_empty() && !holds(service, file) {
        lines.push("the service's roles, of which an earlier change may be unfinished".to_owned());
    }
    lines.extend(new_key.map(|_| "root's SSH key changes".to_owned()));
    if lines.is_empty() && !options.dry_run {
        return Err(Error::PartlyInForce(listed(impossible)));
    } else if lines.is_empty() || !is_agreed(&lines, options, console) {
        return Ok(true);
    } else if rollout_of(controller).is_none() {
        let advice = "it is still starting, or its release takes no change from a workstation; use `oneburst config apply` there";
        return Err(Error::ChangeRefused(advice.to_owned()));
    }
    let mut variables = json!({ CLUSTER_FILE_VARIABLE: file });
    if let Some(key) = new_key {
        variables[SSH_KEY_VARIABLE] = json!(key);
    }
    let rollout =
        roll_out(cloud, controller, variables, &[CLUSTER_FILE_VARIABLE, SSH_KEY_VARIABLE], options, console).await?;

    let mut progress = Progress::new(options.timeout);
    while let Some(line) = next_step(cloud, service.id, blueprint, own, new_key).await? {
        progress.wait(vec![line], console).await.map_err(Error::ChangeUnfinished)?;
    }
    new_options.put_key_in_template(cloud).await?;
    impossible.extend(change::without_effect(&rollout, &changes, new_key.is_some()));
    if !impossible.is_empty() {
        return Err(Error::PartlyInForce(listed(impossible)));
    }
    console.say("The change is in force. VMs that run keep their size; `oneburst pool refresh` replaces them.");
    Ok(false)
}

/// The file, with a `max` for each pool that has none and whose `min` has changed, now or in an earlier deploy.
///
/// The controller resizes only a pool that has a `max`. OneFlow itself would end the oldest VMs, with their jobs.
pub fn with_resized_pools(file: &ClusterFile, controller: &VmRecord) -> Result<ClusterFile, Error> {
    let Ok(deployed) = ClusterFile::parse(&change::file_of(controller)) else { return Ok(file.clone()) };
    let mut table: toml::Table = file.text().parse().expect("a cluster file is TOML");
    for (name, keys) in table.get_mut("pools").and_then(toml::Value::as_table_mut).into_iter().flatten() {
        if let (Some(pool), Some(earlier)) = (file.config.pool(name), deployed.config.pool(name))
            && pool.max.is_none()
            && earlier.max.map_or(earlier.min != pool.min, |max| max == earlier.min)
            && let Some(keys) = keys.as_table_mut()
        {
            keys.insert("max".to_owned(), pool.min.into());
        }
    }
    Ok(ClusterFile::parse(&table.to_string())?)
}

pub fn was_made_from(service: &Service, inputs: &Inputs) -> bool {
    holds(service, &inputs.encoded_file) && service.inputs == json!(inputs.values)
}

/// Whether the controller's role has that cluster file.
fn holds(service: &Service, file: &str) -> bool {
    // As 7.x's object and 6.10's text look in JSON.
    let forms = [format!(r#""{CLUSTER_FILE_VARIABLE}":"{file}""#), format!(r#"{CLUSTER_FILE_VARIABLE} = \"{file}\""#)];
    let controller = service.role(CONTROLLER_ROLE);
    controller.is_some_and(|role| forms.iter().any(|form| role.contents.contains(form)))
}

fn impossible(service: &Service, blueprint: &Blueprint, own: Option<u32>, changes: &[Change]) -> Vec<String> {
    let mut lines = Vec::new();
    if service.inputs != json!(blueprint.inputs.values) {
        lines.push("the inputs; set those named ONEAPP_ on the controller, with `oneburst config apply`".to_owned());
    }
    let changes_a_role = |change: &Change| match change.key.split('.').collect::<Vec<_>>()[..] {
        ["pools", name] => blueprint.roles.iter().any(|role| role.name.eq_ignore_ascii_case(name)),
        ["pools", _, key] | ["login", key] => ["cpus", "memory", "gpus"].contains(&key),
        _ => false,
    };
    if blueprint.release == Release::Six && changes.iter().any(changes_a_role) {
        lines.push("on 6.10, which pools there are and the sizes of their VMs".to_owned());
    }
    for role in service.roles.iter().filter(|role| role.name != CONTROLLER_ROLE) {
        match blueprint.roles.iter().find(|wanted| wanted.name == role.name) {
            Some(wanted) if wanted.template.or(own).map(i64::from) != role.template => {
                lines.push(format!("the `template` of pool {}; add a pool of another name", role.name));
            }
            None if !role.vms.is_empty() && is_a_pool(&role.contents, &role.name) => {
                lines.push(format!(
                    "that pool {} is there, while it has VMs; first deploy it with min and max 0",
                    role.name
                ));
            }
            _ => {}
        }
    }
    lines
}

/// A role that the user has added by hand is none of `deploy`'s business.
fn is_a_pool(contents: &str, name: &str) -> bool {
    contents.contains(&format!(r#""{}":"{name}""#, oneburst_cluster::ROLE_VARIABLE))
}

/// Sends OneFlow one request, and says in words what is under way. `None` once all is done.
async fn next_step(
    cloud: &Cloud,
    id: ServiceId,
    blueprint: &Blueprint,
    own: Option<u32>,
    new_key: Option<&str>,
) -> Result<Option<String>, Error> {
    let service = cloud.service(id).await?.ok_or(Error::Ending(id))?;
    if service.state != ServiceState::Running {
        let state = service.state_name();
        return Ok(Some(format!("service {id} is {state}, and takes a change only when it is RUNNING")));
    }
    let has_roles_to_edit = blueprint.release == Release::Seven;
    let missing = blueprint.roles.iter().find(|wanted| service.roles.iter().all(|role| role.name != wanted.name));
    let dropped = service.roles.iter().find(|role| {
        blueprint.roles.iter().all(|wanted| wanted.name != role.name)
            && role.vms.is_empty()
            && is_a_pool(&role.contents, &role.name)
    });
    let outcome = match (missing.filter(|_| has_roles_to_edit), dropped) {
        (Some(role), _) => {
            // The controller grows a pool that has a `max`, and OneFlow would hold up every other meanwhile.
            let mut new = blueprint.role(role, own);
            new["cardinality"] = json!(if role.max.is_some() { 0 } else { role.min });
            cloud.add_role(id, new).await.map(|()| Some(format!("adding the role {}", role.name)))
        }
        (None, Some(role)) => {
            cloud.remove_role(id, &role.name).await.map(|()| Some(format!("removing the role {}", role.name)))
        }
        (None, None) => cloud.update_service(id, &updated(service.body, blueprint, new_key)).await.map(|()| None),
    };
    match outcome {
        // The controller has scaled the service since it was read.
        Err(CloudError::Refused { reason, .. }) if reason.contains("state") || reason.contains("Immutable") => {
            Ok(Some(reason))
        }
        outcome => Ok(outcome?),
    }
}

fn updated(mut body: Json, blueprint: &Blueprint, new_key: Option<&str>) -> Json {
    let file = &blueprint.inputs.encoded_file;
    for role in body["roles"].as_array_mut().into_iter().flatten() {
        let Some(wanted) = blueprint.roles.iter().find(|wanted| role["name"] == *wanted.name) else { continue };
        match (wanted.is_controller(), role["vm_template_contents"].as_str()) {
            (true, Some(text)) => {
                let others =
                    text.lines().filter(|line| !line.starts_with(CLUSTER_FILE_VARIABLE)).flat_map(|line| [line, "\n"]);
                role["vm_template_contents"] =
                    json!(format!("{CLUSTER_FILE_VARIABLE} = \"{file}\"\n{}", others.collect::<String>()));
            }
            (true, None) => role["template_contents"]["CONTEXT"][CLUSTER_FILE_VARIABLE] = json!(file),
            (false, None) => resize(&mut role["template_contents"], wanted, blueprint),
            (false, Some(_)) => {}
        }
        if let Some(key) = new_key.filter(|_| blueprint.release == Release::Seven) {
            role["template_contents"]["CONTEXT"][SSH_KEY_VARIABLE] = json!(key);
        }
    }
    body
}

/// The kind of GPU and the firmware stay as the role has them, since they came from options of the first deploy.
fn resize(contents: &mut Json, wanted: &Role, blueprint: &Blueprint) {
    let mut hardware = blueprint.hardware(wanted);
    if let Some(gpu) = each(&contents["PCI"]).first().filter(|_| wanted.gpus > 0) {
        hardware.insert("PCI".to_owned(), vec![gpu.clone(); wanted.gpus as usize].into());
    }
    let Some(contents) = contents.as_object_mut() else { return };
    for key in ["CPU", "VCPU", "MEMORY", "PCI"] {
        contents.remove(key);
        contents.extend(hardware.remove_entry(key));
    }
    if let Some(firmware) = hardware.remove("OS") {
        contents.entry("OS").or_insert(firmware);
    }
}
