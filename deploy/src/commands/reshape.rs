//! Changes a running OneFlow service as far as OneFlow's API allows: its settings, its roles and their sizes.
//!
//! The controller's role gets the new cluster file last. So a change that is cut off still shows as a difference, and
//! each step can be taken twice.

use oneburst_cluster::{CLUSTER_FILE_VARIABLE, CONTROLLER_ROLE};
use oneburst_onegate::{ServiceId, ServiceState};
use oneburst_opennebula::xml::each;
use oneburst_opennebula::{Cloud, Error as CloudError, Service, User, listed};
use serde_json::{Value as Json, json};

use super::change::{differences, is_agreed, roll_out, rollout_of, wait};
use super::watch::Progress;
use super::{deployed_template_name, own_template};
use crate::cli::Deploy;
use crate::template::{Blueprint, Release, Role};
use crate::{Console, Error};

pub async fn change(
    cloud: &Cloud,
    user: &User,
    service: &Service,
    blueprint: &Blueprint,
    options: &Deploy,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    let role = service.roles.iter().find(|role| role.name == CONTROLLER_ROLE);
    let Some(&controller) = role.and_then(|role| role.vms.first()) else { return Ok(()) };
    let controller = cloud.vm_record(controller).await?;
    let own = own_template(cloud, user, &deployed_template_name(&blueprint.name)).await?.map(|template| template.id);
    let own = own.or_else(|| u32::try_from(role?.template?).ok());
    let file = &blueprint.inputs.carried.1;

    let impossible = impossible(service, blueprint, own);
    if !impossible.is_empty() {
        console.say(format!("With OneFlow, `deploy` cannot change these{}", listed(impossible)));
    }
    let mut changes = differences(&controller, file);
    if changes.is_empty() && !holds(service, file) {
        changes.push("the service's roles, of which an earlier change may be unfinished".to_owned());
    }
    if changes.is_empty() || !is_agreed(&changes, options, console) {
        return Ok(());
    } else if rollout_of(&controller).is_none() {
        let advice = "it is still starting, or its release takes no change from a workstation; use `oneburst config apply` there";
        return Err(Error::ChangeRefused(advice.to_owned()));
    }
    roll_out(cloud, &controller, json!({ CLUSTER_FILE_VARIABLE: file }), &[CLUSTER_FILE_VARIABLE], options, console)
        .await?;

    let mut progress = Progress::new(options.timeout);
    while let Some(line) = next_step(cloud, service.id, blueprint, own).await? {
        wait(line, &mut progress, console).await?;
    }
    console.say("The change is in force. VMs that run keep their size; `oneburst pool refresh` replaces them.");
    Ok(())
}

/// Whether the controller's role has that cluster file.
pub fn holds(service: &Service, file: &str) -> bool {
    // As 7.x's object and 6.10's text look in JSON.
    let forms = [format!(r#""{CLUSTER_FILE_VARIABLE}":"{file}""#), format!(r#"{CLUSTER_FILE_VARIABLE} = \"{file}\""#)];
    service
        .roles
        .iter()
        .any(|role| role.name == CONTROLLER_ROLE && forms.iter().any(|form| role.contents.contains(form)))
}

fn impossible(service: &Service, blueprint: &Blueprint, own: Option<u32>) -> Vec<String> {
    let mut lines = Vec::new();
    if service.inputs != json!(blueprint.inputs.values) {
        lines.push("the inputs; set those named ONEAPP_ on the controller, with `oneburst config apply`".to_owned());
    }
    if blueprint.release == Release::Six {
        lines.push("on 6.10, which pools there are and the sizes of their VMs".to_owned());
    }
    for role in service.roles.iter().filter(|role| role.name != CONTROLLER_ROLE) {
        match blueprint.roles.iter().find(|wanted| wanted.name == role.name) {
            Some(wanted) if wanted.template.or(own).map(i64::from) != role.template => {
                lines.push(format!("the `template` of pool {}; add a pool of another name", role.name));
            }
            Some(wanted) if wanted.max.is_none() && wanted.min as usize != role.vms.len() => {
                lines.push(format!("how many VMs pool {} has, since it has no `max`; use `oneflow scale`", role.name));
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

/// A role that the site has added for itself is none of `deploy`'s business.
fn is_a_pool(contents: &str, name: &str) -> bool {
    contents.contains(&format!(r#""{}":"{name}""#, oneburst_cluster::ROLE_VARIABLE))
}

/// Sends OneFlow one request, and says in words what is under way. `None` once all is done.
async fn next_step(
    cloud: &Cloud,
    id: ServiceId,
    blueprint: &Blueprint,
    own: Option<u32>,
) -> Result<Option<String>, Error> {
    let service = cloud.service(id).await?.ok_or(Error::Ending(id))?;
    if service.state != ServiceState::Running {
        return Ok(Some(format!(
            "service {id} is {}, and takes a change only when it is RUNNING",
            service.state_name()
        )));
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
        (None, None) => cloud.update_service(id, &updated(service.body, blueprint)).await.map(|()| None),
    };
    match outcome {
        // The controller has scaled the service since it was read.
        Err(CloudError::Refused { reason, .. }) if reason.contains("state") || reason.contains("Immutable") => {
            Ok(Some(reason))
        }
        outcome => Ok(outcome?),
    }
}

fn updated(mut body: Json, blueprint: &Blueprint) -> Json {
    let file = &blueprint.inputs.carried.1;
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
