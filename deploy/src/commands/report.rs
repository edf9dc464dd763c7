//! What `deploy` prints. It names inputs, and never shows their values.

use std::fmt;
use std::net::IpAddr;

use comfy_table::{Table, presets};
use oneburst_cluster::Size;
use oneburst_onegate::{ServiceId, VmId};
use oneburst_opennebula::{Entry, Service, Vm};
use serde::Serialize;
use serde_json::json;

use crate::template::{Blueprint, Role};
use crate::{Console, Error};

/// A cluster that does not exist yet.
pub struct Plan {
    pub blueprint: Blueprint,
    pub version: String,
    pub image: Entry,
    pub network: Entry,
}

impl Plan {
    pub fn print(&self, json: bool, console: &mut Console<'_>) -> Result<(), Error> {
        if !json {
            return console.print(format!("{self}\nThis was a dry run: nothing was made."));
        }
        let named = |entry: &Entry| json!({ "id": entry.id, "name": entry.name });
        let plan = json!({
            "name": self.blueprint.name,
            "service": null,
            "created": false,
            "opennebula": self.version,
            "image": named(&self.image),
            "network": named(&self.network),
            "disk_mib": self.blueprint.disk.mib(),
            "roles": self.blueprint.roles,
            "inputs": self.blueprint.inputs.given,
        });
        console.print(format!("{plan:#}"))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { blueprint, version, image, network } = self;
        writeln!(
            f,
            "Cluster {} on OpenNebula {version}: image {:?} ({}), disks of {}, network {:?} ({}).",
            blueprint.name, image.name, image.id, blueprint.disk, network.name, network.id
        )?;
        let mut table = Table::new();
        table.load_preset(presets::NOTHING).set_header(["ROLE", "VMS", "CPUS", "MEMORY", "GPUS", "TEMPLATE"]);
        write!(f, "{}", table.add_rows(blueprint.roles.iter().map(row)).trim_fmt())?;
        if !blueprint.inputs.given.is_empty() {
            write!(f, "\nInputs: {}", blueprint.inputs.given.join(", "))?;
        }
        Ok(())
    }
}

fn row(role: &Role) -> [String; 6] {
    fn shown(value: Option<impl ToString>) -> String {
        value.map_or_else(|| "-".to_owned(), |value| value.to_string())
    }
    [
        role.name.clone(),
        role.max
            .filter(|max| *max > role.min)
            .map_or_else(|| role.min.to_string(), |max| format!("{} to {max}", role.min)),
        shown(role.cpus),
        shown(role.memory_mib.map(Size::from_mib)),
        shown(Some(role.gpus).filter(|gpus| *gpus > 0)),
        shown(role.template),
    ]
}

/// A cluster that exists.
#[derive(Serialize)]
pub struct Deployed {
    name: String,
    service: ServiceId,
    state: String,
    created: bool,
    /// The cluster file has changed since the service was made.
    differs: bool,
    controller: Option<Controller>,
    ssh: Option<String>,
}

#[derive(Serialize)]
struct Controller {
    vm: VmId,
    address: Option<IpAddr>,
}

impl Deployed {
    pub fn existing(service: &Service, differs: bool) -> Self {
        let (name, state) = (service.name.clone(), service.state_name());
        Self { name, service: service.id, state, created: false, differs, controller: None, ssh: None }
    }

    pub fn ready(service: &Service, controller: &Vm, created: bool, differs: bool) -> Self {
        Self {
            created,
            controller: Some(Controller { vm: controller.id, address: controller.address }),
            ssh: controller.address.map(|address| format!("ssh root@{address}")),
            ..Self::existing(service, differs)
        }
    }

    pub fn print(&self, json: bool, console: &mut Console<'_>) -> Result<(), Error> {
        let Self { name, service, state, .. } = self;
        match (&self.controller, &self.ssh) {
            _ if json => console.print(format!("{:#}", json!(self))),
            (_, Some(ssh)) => {
                console.say(format!("Cluster {name} is up. Log in with:"));
                console.print(ssh)
            }
            (Some(Controller { vm, .. }), None) => {
                console.print(format!("Cluster {name} is up. OpenNebula knows no address of its controller, VM {vm}."))
            }
            (None, None) => console.print(format!("Service {service} is {state}.")),
        }
    }
}
