//! The one VM template that every role starts from.

use oneburst_cluster::{CLUSTER_FILE_VARIABLE, ROLE_VARIABLE};
use oneburst_model::persistent_state::{DISKS_VARIABLE, IN_USE_VARIABLE};
use oneburst_onegate::AUTHORITY_VARIABLE;
use oneburst_opennebula::Reference;
use oneburst_opennebula::template_text::render;
use serde_json::{Map, Value as Json, json};

use super::{Blueprint, Release};

impl Blueprint {
    pub(super) fn boot_disk(&self) -> Json {
        let mut disk = json!({ "SIZE": self.vms.disk_mib, "DEV_PREFIX": "vd" });
        match &self.image {
            Reference::Id(id) => disk["IMAGE_ID"] = json!(id),
            named => disk["IMAGE"] = json!(named.as_typed()),
        }
        if let (Reference::Name(_) | Reference::Url(_), Some(owner)) = (&self.image, &self.image_owner) {
            disk["IMAGE_UNAME"] = json!(owner);
        }
        disk
    }

    pub fn vm_template(&self, name: &str) -> String {
        let mut context = self.context();
        if self.release == Release::Six {
            // There a role's CONTEXT would replace this one whole, so roles set attributes that this one refers to.
            let names = self.inputs.values.keys().map(String::as_str).chain([ROLE_VARIABLE, CLUSTER_FILE_VARIABLE]);
            let names = names.chain(self.disks.iter().flat_map(|_| [DISKS_VARIABLE, IN_USE_VARIABLE]));
            context.extend(names.map(|name| (name.to_owned(), json!(format!("${name}")))));
        }
        let controller = &self.roles[0];
        let attributes = [
            ("NAME", json!(name)),
            (
                "DESCRIPTION",
                json!(format!("A VM of the Slurm cluster {}. Its role sets its size and network.", self.name)),
            ),
            ("CPU", json!(controller.cpus)),
            ("VCPU", json!(controller.cpus)),
            ("MEMORY", json!(controller.memory_mib)),
            // The default model hides the vector instructions that jobs are compiled for.
            ("CPU_MODEL", json!({ "MODEL": self.vms.cpu_model })),
            ("DISK", self.boot_disk()),
            // For Sunstone's console. It reaches the port from the front-end, and reads the password from the VM.
            ("GRAPHICS", json!({ "TYPE": "VNC", "LISTEN": "0.0.0.0", "RANDOM_PASSWD": "YES" })),
            ("NIC_DEFAULT", json!({ "MODEL": "virtio" })),
            ("CONTEXT", context.into()),
        ];
        render(attributes.iter().map(|(key, value)| (key, value)))
    }

    /// A template that oned takes only from someone who may ask for GPUs.
    pub fn gpu_probe(&self, name: &str) -> String {
        render([("NAME", &json!(name)), ("PCI", &self.vms.gpu)])
    }

    /// The context that every role has.
    ///
    /// The context has no `REPORT_READY`, with which one-context would report READY before the agent is, and no
    /// `ROLE_NAME`, which hides a VM from OneFlow's watchdog.
    pub(super) fn context(&self) -> Map<String, Json> {
        let key = self.vms.ssh_key.as_deref().unwrap_or("$USER[SSH_PUBLIC_KEY]");
        let variables = [("TOKEN", "YES"), ("NETWORK", "YES"), ("SET_HOSTNAME", "$NAME"), ("SSH_PUBLIC_KEY", key)];
        let authority = self.authority.iter().map(|it| (AUTHORITY_VARIABLE.to_owned(), json!(it.for_context())));
        variables.into_iter().map(|(name, value)| (name.to_owned(), json!(value))).chain(authority).collect()
    }
}
