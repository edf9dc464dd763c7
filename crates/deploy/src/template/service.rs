//! The OneFlow service template, in the formats of 7.x and 6.10.

use oneburst_cluster::{CLUSTER_FILE_VARIABLE, LOGIN_ROLE, NO_ROLE, ROLE_VARIABLE};
use oneburst_model::CONTROLLER_ROLE;
use oneburst_model::persistent_state::HOST_KEY_VARIABLE;
use oneburst_opennebula::template_text::render;
use serde_json::{Map, Value as Json, json};

use super::{Blueprint, Disks, Release, Role};

const DESCRIPTION: &str = "An elastic Slurm cluster, by oneburst";
/// The name that OneSlurm gives its network, so that its users' instantiation files fit.
const NETWORK: &str = "Service";

/// Whether a service with this description came from one of oneburst's templates.
pub fn is_ours(description: &str) -> bool {
    description.starts_with(DESCRIPTION)
}

impl Blueprint {
    /// With `with_defaults` the file's inputs are the form's defaults. Without `vm_template` the roles name -1, which
    /// OneFlow stores but cannot instantiate: any real id could be somebody's template.
    pub fn service_template(&self, vm_template: Option<u32>, with_defaults: bool) -> Json {
        let network = self.network.map(|id| id.to_string()).unwrap_or_default();
        let inputs_key = match self.release {
            Release::Six => "custom_attrs",
            Release::Seven => "user_inputs",
        };
        json!({
            "name": self.name,
            "description": DESCRIPTION,
            "deployment": "straight",
            "ready_status_gate": true,
            "networks": { NETWORK: format!("M|network|The cluster's network, which must reach OneGate| |id:{network}") },
            inputs_key: self.inputs.definitions(with_defaults),
            "roles": self.roles.iter().map(|role| self.role(role, vm_template)).collect::<Json>(),
        })
    }

    /// What is merged into the service template to start it. It holds the passwords.
    pub fn instantiation(&self) -> Json {
        let values_key = match self.release {
            Release::Six => "custom_attrs_values",
            Release::Seven => "user_inputs_values",
        };
        let networks: Json = self.network.iter().map(|id| json!({ NETWORK: { "id": id.to_string() } })).collect();
        json!({ values_key: self.inputs.values, "networks_values": networks })
    }

    pub fn role(&self, role: &Role, vm_template: Option<u32>) -> Json {
        // The controller keeps a pool within its own limits, which can change while the service runs. OneFlow's
        // cannot, and under `min_vms` it would boot VMs behind the controller's back.
        let mut json = json!({ "name": role.name, "cardinality": role.min, "min_vms": 0, "cooldown": 0 });
        if role.is_controller() {
            json["max_vms"] = json!(1);
        } else {
            json["parents"] = json!([CONTROLLER_ROLE]);
        }
        let id = role.template.or(vm_template).map_or(-1, i64::from);
        let (mut contents, mut variables) = (self.hardware(role), self.variables(role));
        match self.release {
            Release::Seven => {
                if role.template.is_some() {
                    variables.extend(self.context());
                }
                contents.insert("CONTEXT".to_owned(), variables.into());
                json["type"] = json!("vm");
                json["template_id"] = json!(id);
                json["template_contents"] = contents.into();
            }
            Release::Six => {
                contents.extend(variables);
                let inputs: Map<_, _> =
                    self.inputs.values.keys().map(|name| (name.clone(), json!(format!("${name}")))).collect();
                // 6.10 replaces `$A` inside `$AB` too, in the order of the text, so a name goes before its prefixes.
                let text = render(contents.iter().chain(inputs.iter().rev()));
                json["vm_template"] = json!(id);
                json["vm_template_contents"] = json!(text);
            }
        }
        json
    }

    pub fn hardware(&self, role: &Role) -> Map<String, Json> {
        let number = |number: u64| json!(number.to_string());
        let cpus = role.cpus.map(|cpus| number(cpus.into()));
        let login_network =
            self.login_network.filter(|_| role.is_controller() || self.is_login(role)).map(|id| id.to_string());
        let networks = login_network.into_iter().chain([format!("${NETWORK}")]).enumerate();
        let nics = networks.map(|(index, network)| json!({ "NAME": format!("NIC{index}"), "NETWORK_ID": network }));
        let attributes = [
            ("NIC", Some(nics.collect())),
            // A role's disks replace the template's.
            ("DISK", self.disks_of(role).map(|it| [self.boot_disk()].into_iter().chain(it.attributes()).collect())),
            ("OS", role.uefi.then(|| json!({ "FIRMWARE": self.firmware(), "MACHINE": "q35" }))),
            ("CPU", cpus.clone()),
            ("VCPU", cpus),
            ("MEMORY", role.memory_mib.map(number)),
            ("PCI", (role.gpus > 0).then(|| (0..role.gpus).map(|_| self.vms.gpu.clone()).collect())),
        ];
        let for_the_disks = self.disks_of(role).into_iter().flat_map(|disks| disks.vm_attributes.clone());
        attributes.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).chain(for_the_disks).collect()
    }

    fn is_login(&self, role: &Role) -> bool {
        self.has_login_nodes && role.name == LOGIN_ROLE
    }

    fn disks_of(&self, role: &Role) -> Option<&Disks> {
        self.disks.as_ref().filter(|_| role.is_controller())
    }

    fn firmware(&self) -> &str {
        self.vms.uefi_firmware.as_deref().unwrap_or(match self.release {
            // The one path that a stock 6.10 allows for x86-64 without Secure Boot.
            Release::Six => "/usr/share/OVMF/OVMF_CODE.fd",
            Release::Seven => "UEFI",
        })
    }

    fn variables(&self, role: &Role) -> Map<String, Json> {
        let cluster_file =
            role.is_controller().then(|| (CLUSTER_FILE_VARIABLE.to_owned(), json!(self.inputs.encoded_file)));
        // A pool may be named for the word that opts a VM out.
        let agent = if role.name.eq_ignore_ascii_case(NO_ROLE) { "worker" } else { &role.name };
        // On 6.10 a role's variables are attributes too, which every VM of the service can read.
        let host_key = self.host_key.clone().filter(|_| self.is_login(role) && self.release == Release::Seven);
        let of_the_disks = self.disks_of(role).into_iter().flat_map(Disks::variables);
        let more = host_key.map(|seed| (HOST_KEY_VARIABLE, seed)).into_iter().chain(of_the_disks);
        let more = more.map(|(name, value)| (name.to_owned(), json!(value)));
        cluster_file.into_iter().chain([(ROLE_VARIABLE.to_owned(), json!(agent))]).chain(more).collect()
    }
}
