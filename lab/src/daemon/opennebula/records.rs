//! Reads oned's records of VMs and services.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use oneburst_emulator::{Size, VmInfo};
use oneburst_model::{ServiceId, VmId, VmState};
use oneburst_onegate::ServiceState;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value as Json;

use crate::daemon::cloud::Service;
use crate::protocol::RoleReport;

const ACTIVE: i64 = 3;
const STATES: [(i64, &str); 7] =
    [(1, "PENDING"), (2, "HOLD"), (4, "STOPPED"), (5, "SUSPENDED"), (6, "DONE"), (8, "POWEROFF"), (9, "UNDEPLOYED")];
/// The LCM states that a lab's VMs pass through.
const LCM_STATES: [(i64, &str); 19] = [
    (1, "PROLOG"),
    (2, "BOOT"),
    (3, "RUNNING"),
    (5, "SAVE_STOP"),
    (6, "SAVE_SUSPEND"),
    (11, "EPILOG"),
    (12, "SHUTDOWN"),
    (16, "UNKNOWN"),
    (18, "SHUTDOWN_POWEROFF"),
    (19, "BOOT_UNKNOWN"),
    (20, "BOOT_POWEROFF"),
    (26, "HOTPLUG_SAVEAS"),
    (27, "HOTPLUG_SAVEAS_POWEROFF"),
    (29, "SHUTDOWN_UNDEPLOY"),
    (36, "BOOT_FAILURE"),
    (39, "PROLOG_FAILURE"),
    (40, "EPILOG_FAILURE"),
    (69, "BACKUP"),
    (70, "BACKUP_POWEROFF"),
];

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
struct Vm {
    id: u32,
    name: String,
    state: i64,
    lcm_state: i64,
    stime: u64,
    etime: u64,
    template: Template,
    user_template: BTreeMap<String, Attribute>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "UPPERCASE")]
struct Template {
    vcpu: Option<u32>,
    memory: u64,
    disk: Vec<Disk>,
    nic: Vec<Nic>,
    sched_action: Vec<ScheduledAction>,
    pci: Vec<IgnoredAny>,
    context: BTreeMap<String, Attribute>,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
struct Nic {
    ip: Option<Ipv4Addr>,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
struct Disk {
    image_id: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
struct ScheduledAction {
    id: u32,
    action: String,
}

/// A vector attribute has no text.
#[derive(Deserialize)]
struct Attribute {
    #[serde(rename = "$text", default)]
    text: String,
}

/// A pool of VMs, or a message to a driver, which has one VM among other things.
#[derive(Deserialize)]
struct Vms {
    #[serde(rename = "VM", default)]
    vms: Vec<Vm>,
}

impl Vm {
    fn into_info(mut self) -> VmInfo {
        let attributes: BTreeMap<_, _> = self.user_template.into_iter().map(|(key, value)| (key, value.text)).collect();
        let (names, code) =
            if self.state == ACTIVE { (&LCM_STATES[..], self.lcm_state) } else { (&STATES[..], self.state) };
        let state_name = names.iter().find(|(known, _)| *known == code).map(|(_, name)| name.to_string());
        let host_name =
            self.template.context.remove("SET_HOSTNAME").map(|value| value.text).filter(|value| !value.is_empty());
        let name = host_name.unwrap_or(self.name);
        VmInfo {
            id: VmId(self.id),
            service: attributes.get("SERVICE_ID").and_then(|id| id.parse().ok()),
            role: attributes.get("ROLE_NAME").cloned().unwrap_or_default(),
            first_name: name.clone(),
            name,
            images: self.template.disk.iter().filter_map(|disk| disk.image_id).collect(),
            address: self.template.nic.iter().rev().find_map(|nic| nic.ip).unwrap_or(Ipv4Addr::UNSPECIFIED),
            size: Size {
                cpus: self.template.vcpu.unwrap_or(1),
                memory_mib: self.template.memory,
                gpus: self.template.pci.len() as u32,
            },
            state: VmState::from_codes(self.state, self.lcm_state),
            state_name: state_name.unwrap_or_else(|| format!("{}/{}", self.state, self.lcm_state)),
            created: Duration::from_secs(self.stime),
            ended: (self.etime > 0).then(|| Duration::from_secs(self.etime)),
            attributes,
        }
    }
}

pub fn vm(xml: &str) -> Result<VmInfo> {
    Ok(quick_xml::de::from_str::<Vm>(xml).context("cannot read oned's record of a VM")?.into_info())
}

/// The ids of the scheduled actions that back a VM up.
pub fn scheduled_backups(xml: &str) -> Result<Vec<u32>> {
    let actions =
        quick_xml::de::from_str::<Vm>(xml).context("cannot read oned's record of a VM")?.template.sched_action;
    Ok(actions.iter().filter(|scheduled| scheduled.action == "backup").map(|scheduled| scheduled.id).collect())
}

/// The VMs in a pool, or in a message to a driver.
pub fn vms(xml: &str) -> Result<Vec<VmInfo>> {
    let pool: Vms = quick_xml::de::from_str(xml).context("cannot read oned's records of VMs")?;
    Ok(pool.vms.into_iter().map(Vm::into_info).collect())
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
struct Document {
    id: u32,
    template: DocumentTemplate,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
struct DocumentTemplate {
    body: String,
}

pub fn service_body(xml: &str) -> Result<Json> {
    Ok(serde_json::from_str(&quick_xml::de::from_str::<Document>(xml)?.template.body)?)
}

pub fn latest_service(xml: &str) -> Result<Option<Service>> {
    #[derive(Deserialize)]
    struct Pool {
        #[serde(rename = "DOCUMENT", default)]
        documents: Vec<Document>,
    }
    let pool: Pool = quick_xml::de::from_str(xml).context("cannot read oned's records of services")?;
    let Some(document) = pool.documents.into_iter().max_by_key(|document| document.id) else { return Ok(None) };
    let body: Json = serde_json::from_str(&document.template.body)?;
    let state = |of: &Json| ServiceState::from_code(of["state"].as_i64().unwrap_or_default());
    let roles = body["roles"].as_array().into_iter().flatten().map(|role| RoleReport {
        name: role["name"].as_str().unwrap_or_default().to_owned(),
        state: state(role).to_string(),
        cardinality: role["cardinality"].as_u64().unwrap_or_default() as u32,
    });
    Ok(Some(Service { id: ServiceId(document.id), state: state(&body), roles: roles.collect() }))
}

/// The id of what OneFlow has just made.
pub fn document_id(answer: &Json) -> Result<u32> {
    answer["DOCUMENT"]["ID"].as_str().and_then(|id| id.parse().ok()).context("OneFlow's answer has no id")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_to_a_driver_gives_its_vms_role_size_and_state() {
        let message = "<VMM_DRIVER_ACTION_DATA><HOST>lab</HOST><VM><ID>7</ID><NAME>gpu_0_(service_1)</NAME>\
            <STATE>3</STATE><LCM_STATE>12</LCM_STATE><STIME>90</STIME><ETIME>0</ETIME><TEMPLATE>\
            <CONTEXT><SET_HOSTNAME><![CDATA[x1]]></SET_HOSTNAME></CONTEXT><MEMORY><![CDATA[2048]]></MEMORY>\
            <NIC><IP><![CDATA[10.77.0.9]]></IP></NIC><PCI><CLASS>0302</CLASS></PCI><PCI><CLASS>0302</CLASS></PCI>\
            <VCPU><![CDATA[4]]></VCPU></TEMPLATE><USER_TEMPLATE><ROLE_NAME><![CDATA[gpu]]></ROLE_NAME>\
            <SUNSTONE><A>b</A></SUNSTONE></USER_TEMPLATE></VM><DATASTORE><ID>0</ID></DATASTORE></VMM_DRIVER_ACTION_DATA>";
        let vm = vms(message).unwrap().remove(0);
        assert_eq!((vm.id, &*vm.role, &*vm.name, &*vm.state_name), (VmId(7), "gpu", "x1", "SHUTDOWN"));
        assert_eq!((vm.size, vm.ended), (Size { cpus: 4, memory_mib: 2048, gpus: 2 }, None));
        assert_eq!(vm.address, Ipv4Addr::new(10, 77, 0, 9));
    }
}
