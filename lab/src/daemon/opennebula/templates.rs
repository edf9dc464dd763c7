//! The templates from which `up` starts a cluster on real servers: those that `oneburst template` writes, at the lab's
//! sizes.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use oneburst_emulator::{ServiceSpec, Size};
use oneburst_model::CONTROLLER_ROLE;
use oneburst_model::persistent_state::DISKS_VARIABLE;
use serde_json::{Value as Json, json};

use crate::protocol::{Instantiation, Resize};
use crate::{files, process};

/// `folder` must be root's alone: the cluster file may hold passwords.
pub fn instantiation(oneburst: &Path, folder: &Path, cluster_file: &str, spec: &ServiceSpec) -> Result<Instantiation> {
    let file = folder.join("cluster.toml");
    files::write(&file, 0o600, cluster_file)?;
    let mut command = Command::new(oneburst);
    command.arg("template").arg(&file).arg("--output").arg(folder);
    process::run(command.args(["--image=0", "--network=0", "--vm-template=0"]), Duration::from_secs(30))?;
    let read = |ending| std::fs::read_to_string(file.with_extension(ending));
    let mut service: Json = serde_json::from_str(&read("service.json")?)?;

    if !spec.straight {
        service["deployment"] = json!("none");
    }
    // A file with no pools gets one from `oneburst template`, and none in the lab.
    roles(&mut service)?.retain(|role| spec.roles.iter().any(|wanted| role["name"] == *wanted.name));
    for role in &spec.roles {
        let contents = contents(&mut service, &role.name)?;
        let Size { cpus, memory_mib, gpus } = role.size;
        set_size(contents, &Resize { cpus: Some(cpus), memory_mib: Some(memory_mib), gpus: Some(gpus), vm_name: None });
        // As on the emulator, the cluster that `up` starts on OneFlow has no data disks.
        if let Some(contents) = contents.as_object_mut()
            && let Some(Json::Object(context)) = contents.get_mut("CONTEXT")
            && context.remove(DISKS_VARIABLE).is_some()
        {
            contents.remove("DISK");
        }
        for (name, value) in &role.context {
            contents["CONTEXT"][name] = json!(value);
        }
    }
    Ok(Instantiation { service_template: service, vm_templates: vec![read("vm.tmpl")?], inputs: spec.inputs.clone() })
}

/// Changes a role in the body of a running service.
pub fn resize(service: &mut Json, role: &str, change: &Resize) -> Result<()> {
    let contents = contents(service, role)?;
    set_size(contents, change);
    if let Some(name) = &change.vm_name {
        // OneFlow names VMs by one template in its own configuration, so the context carries the name instead.
        ensure!(!name.contains("$VM_NUMBER"), "on real servers --vm-name cannot use $VM_NUMBER; $VMID is unique too");
        ensure!(
            name.split('$').skip(1).all(|rest| rest.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')),
            "on real servers each $ of --vm-name must begin a variable, or oned cannot make the VM"
        );
        contents["CONTEXT"]["SET_HOSTNAME"] = json!(name);
    }
    Ok(())
}

pub fn most_cpus_of_a_worker(service: &Json) -> u32 {
    let pools = service["roles"].as_array().into_iter().flatten().filter(|role| role["name"] != CONTROLLER_ROLE);
    pools.filter_map(|role| role["template_contents"]["CPU"].as_str()?.parse().ok()).max().unwrap_or(1)
}

fn roles(service: &mut Json) -> Result<&mut Vec<Json>> {
    service["roles"].as_array_mut().context("the service has no roles")
}

fn contents<'a>(service: &'a mut Json, name: &str) -> Result<&'a mut Json> {
    let role = roles(service)?.iter_mut().find(|role| role["name"] == name);
    Ok(&mut role.with_context(|| format!("the service has no role {name}"))?["template_contents"])
}

fn set_size(contents: &mut Json, size: &Resize) {
    let cpus = size.cpus.map(u64::from);
    for (key, value) in [("CPU", cpus), ("VCPU", cpus), ("MEMORY", size.memory_mib)] {
        if let Some(value) = value {
            contents[key] = json!(value.to_string());
        }
    }
    if let Some(gpus) = size.gpus {
        contents["PCI"] = (0..gpus).map(|_| json!({ "VENDOR": "10de", "CLASS": "0302" })).collect();
    }
}
