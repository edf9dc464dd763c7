//! What `deploy` prints. It names inputs, and never shows their values.

use std::fmt;
use std::net::IpAddr;

use comfy_table::{Table, presets};
use oneburst_cluster::{Config, Size};
use oneburst_model::{ServiceId, VmId};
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

pub fn shown(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

pub fn range(min: u32, max: Option<u32>) -> String {
    max.filter(|max| *max > min).map_or_else(|| min.to_string(), |max| format!("{min} to {max}"))
}

pub fn remark_on_empty_pools(config: &Config, console: &mut Console<'_>) {
    if config.pools.values().any(|pool| pool.min == 0 && pool.max > Some(0)) {
        console.say(
            "Each empty pool now boots one VM to measure it. Slurm refuses jobs for that pool until then: \
             `oneburst status` on the controller says when the cluster is ready for them.",
        );
    }
}

fn row(role: &Role) -> [String; 6] {
    [
        role.name.clone(),
        range(role.min, role.max),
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
    /// The cluster does not run as its file now says.
    differs: bool,
    controller: Option<Controller>,
    ssh: Option<String>,
    /// The addresses of the login nodes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    login: Vec<IpAddr>,
}

#[derive(Serialize)]
struct Controller {
    vm: VmId,
    address: Option<IpAddr>,
}

impl Deployed {
    /// With the direct provider, `service` is the cluster's id.
    pub fn new(name: &str, service: ServiceId, state: &str, differs: bool) -> Self {
        Self {
            name: name.to_owned(),
            service,
            state: state.to_owned(),
            created: false,
            differs,
            controller: None,
            ssh: None,
            login: Vec::new(),
        }
    }

    pub fn existing(service: &Service, differs: bool) -> Self {
        Self::new(&service.name, service.id, &service.state_name(), differs)
    }

    pub fn starting(name: &str, service: ServiceId) -> Self {
        Self { created: true, ..Self::new(name, service, "DEPLOYING", false) }
    }

    pub fn with(self, controller: &Vm, created: bool) -> Self {
        Self {
            created,
            controller: Some(Controller { vm: controller.id, address: controller.address }),
            ssh: controller.address.map(|address| format!("ssh root@{address}")),
            ..self
        }
    }

    pub fn with_login_nodes(self, vms: &[Vm]) -> Self {
        Self { login: vms.iter().filter_map(|vm| vm.address).collect(), ..self }
    }

    pub fn print(&self, json: bool, console: &mut Console<'_>) -> Result<(), Error> {
        let Self { name, service, state, .. } = self;
        match (&self.controller, &self.ssh) {
            _ if json => console.print(format!("{:#}", json!(self))),
            (_, Some(ssh)) if !self.login.is_empty() => {
                let addresses: Vec<_> = self.login.iter().map(ToString::to_string).collect();
                console.say(format!(
                    "Cluster {name} is up. Researchers log in to {}, and you with:",
                    addresses.join(" or ")
                ));
                console.print(ssh)
            }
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
