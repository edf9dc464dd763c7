//! What `deploy` and `destroy` print. They name inputs, and never show their values.

use std::fmt;
use std::net::IpAddr;

use comfy_table::{Table, presets};
use oneburst_cluster::{Config, ProviderKind, Size};
use oneburst_model::{ServiceId, VmId, VmState};
use oneburst_opennebula::xml::each;
use oneburst_opennebula::{Entry, Service, Vm};
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::disks::DiskPlan;
use crate::cli::{Deploy, Destroy};
use crate::template::Blueprint;
use crate::{Console, Error};

/// A OneFlow service that does not exist yet.
pub struct Plan {
    pub blueprint: Blueprint,
    pub version: String,
    pub image: Entry,
    pub network: Entry,
}

impl Plan {
    pub fn to_json(&self) -> Json {
        let named = |entry: &Entry| json!({ "id": entry.id, "name": entry.name });
        json!({
            "name": self.blueprint.name,
            "service": null,
            "created": false,
            "opennebula": self.version,
            "image": named(&self.image),
            "network": named(&self.network),
            "disk_mib": self.blueprint.vms.disk_mib,
            "roles": self.blueprint.roles,
            "inputs": self.blueprint.inputs.given,
        })
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { blueprint, version, image, network } = self;
        let disk = Size::from_mib(blueprint.vms.disk_mib);
        writeln!(
            f,
            "Cluster {} on OpenNebula {version}: image {:?} ({}), disks of {disk}, network {:?} ({}).",
            blueprint.name, image.name, image.id, network.name, network.id
        )?;
        f.write_str(&role_table(&["ROLE", "VMS", "CPUS", "MEMORY", "GPUS", "TEMPLATE"], &json!(blueprint.roles)))?;
        if !blueprint.inputs.given.is_empty() {
            write!(f, "\nInputs: {}", blueprint.inputs.given.join(", "))?;
        }
        Ok(())
    }
}

/// Shows as a table the `roles` that `--json` lists. Most columns are called as their keys are.
pub fn role_table(columns: &[&str], roles: &Json) -> String {
    let cell = |role: &Json, column: &str| match column {
        "ROLE" => shown(&role["name"]),
        "VMS" if role["max"].as_u64() > role["min"].as_u64() => format!("{} to {}", role["min"], role["max"]),
        "VMS" => shown(&role["min"]),
        "MEMORY" => shown(&json!(role["memory_mib"].as_u64().map(|mib| Size::from_mib(mib).to_string()))),
        "GPUS" if role["gpus"] == 0 => shown(&Json::Null),
        _ => shown(&role[column.to_lowercase()]),
    };
    let rows = each(roles).iter().map(|role| columns.iter().map(move |column| cell(role, column)));
    Table::new().load_preset(presets::NOTHING).set_header(columns).add_rows(rows).trim_fmt()
}

fn shown(value: &Json) -> String {
    match value {
        Json::Null => "-".to_owned(),
        Json::String(text) => text.clone(),
        number => number.to_string(),
    }
}

pub fn print_dry_run(
    plan: impl fmt::Display,
    mut json: Json,
    disk_plan: Option<&DiskPlan>,
    options: &Deploy,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    let disks;
    (json["disks"], disks) = disk_plan.map_or((json!([]), "No disk outlives its VM.".to_owned()), DiskPlan::describe);
    console.print_either(options.json, json, format!("{plan}\n{disks}\nThis was a dry run: nothing was made."))
}

/// `json` has the cluster's id as its `service`, if there was such a cluster.
pub fn print_destroyed(name: &str, json: Json, options: &Destroy, console: &mut Console<'_>) -> Result<(), Error> {
    let text = match json["service"] {
        Json::Null => format!("You have no cluster called {name}."),
        _ => format!("Cluster {name} is destroyed."),
    };
    console.print_either(options.json, json, text)
}

pub fn remark_on_empty_pools(config: &Config, console: &mut Console<'_>) {
    if config.pools.values().any(|pool| pool.min == 0 && pool.max > Some(0)) {
        console.say(
            "Each empty pool now boots one VM to measure it. Slurm refuses jobs for that pool until then: \
             `oneburst status` on the controller says when the cluster is ready for them.",
        );
    }
}

/// A cluster that exists.
#[derive(Serialize)]
pub struct Deployed {
    name: String,
    service: ServiceId,
    /// False with the direct provider, where `service` is only the cluster's id.
    #[serde(skip)]
    is_a_service: bool,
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
    fn new(name: &str, id: ServiceId, state: String, differs: bool) -> Self {
        Self {
            name: name.to_owned(),
            service: id,
            is_a_service: false,
            state,
            created: false,
            differs,
            controller: None,
            ssh: None,
            login: Vec::new(),
        }
    }

    /// A cluster of the direct provider, which is in the state of its controller.
    pub fn direct(name: &str, id: ServiceId, controller: VmState, differs: bool) -> Self {
        Self::new(name, id, controller.to_string().to_uppercase(), differs)
    }

    pub fn existing(service: &Service, differs: bool) -> Self {
        Self { is_a_service: true, ..Self::new(&service.name, service.id, service.state_name(), differs) }
    }

    pub fn starting(config: &Config, id: ServiceId) -> Self {
        let is_a_service = config.provider() == ProviderKind::OneFlow;
        Self { is_a_service, created: true, ..Self::new(&config.name, id, "DEPLOYING".to_owned(), false) }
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

    /// Prints the result of a `deploy` that was no dry run. It has failed if the cluster was left with other settings.
    pub fn conclude(&self, json: bool, console: &mut Console<'_>) -> Result<(), Error> {
        self.print(json, console)?;
        if self.differs && !self.created { Err(Error::NotChanged) } else { Ok(()) }
    }

    pub fn print(&self, json: bool, console: &mut Console<'_>) -> Result<(), Error> {
        let Self { name, service, state, .. } = self;
        match (&self.controller, &self.ssh) {
            _ if json => console.print(format!("{:#}", json!(self))),
            (_, Some(ssh)) => {
                let login: Vec<_> = self.login.iter().map(ToString::to_string).collect();
                if login.is_empty() {
                    console.say(format!("Cluster {name} is up. Log in with:"));
                } else {
                    console.say(format!(
                        "Cluster {name} is up. Researchers log in to {}, and you with:",
                        login.join(" or ")
                    ));
                }
                console.print(ssh)
            }
            (Some(Controller { vm, .. }), None) => {
                console.print(format!("Cluster {name} is up. OpenNebula knows no address of its controller, VM {vm}."))
            }
            (None, None) if self.is_a_service => console.print(format!("Service {service} is {state}.")),
            (None, None) => console.print(format!("Cluster {name} is {}.", state.to_lowercase())),
        }
    }
}
