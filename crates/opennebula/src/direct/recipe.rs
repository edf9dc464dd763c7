//! From a pool's settings to the request that makes one of its VMs.

use std::collections::BTreeMap;

use oneburst_cluster::{Config, ROLE_VARIABLE, Size, VmSettings};
use oneburst_model::job_hooks::SCRATCH_VARIABLE;
use oneburst_model::{CloudName, PoolName, VmId};
use serde::Serialize;
use serde_json::{Map, Value as Json, json};

use crate::direct::{ControllerVm, Deployment, MADE_AS, VmOptions};
use crate::template_text::render;
use crate::xml::{each, number, text};
use crate::{Cloud, Cost, Entry, Error, Reference, choose};

/// For a pool that sets none.
pub const WORKER_CPUS: u32 = 2;
/// Each GPU is a line of the template, so a slip of the finger must not ask for millions.
pub const MOST_GPUS: u32 = 64;
/// The context variable with root's SSH keys.
pub const SSH_KEY_VARIABLE: &str = "SSH_PUBLIC_KEY";
/// It follows the boot disk.
const SCRATCH_TARGET: &str = "vdb";
/// What oneburst itself puts in a context, by how the names begin.
const OWN_VARIABLES: [&str; 7] =
    ["CHANNEL_", "LOGIN_HOST_KEY", "STATE_DISKS", "ONED_", "ONEBURST_", "SET_HOSTNAME", "TOKEN"];

/// Says why an input cannot go into the VMs' context. Those named `ONEAPP_` stay with the controller.
pub fn check_input(name: &str, value: &str) -> Result<(), &'static str> {
    if name.starts_with("ONEAPP_") {
        Ok(())
    } else if name.starts_with(|c: char| c.is_ascii_digit()) || OWN_VARIABLES.iter().any(|own| name.starts_with(own)) {
        Err("cannot be a context variable of that name; rename it")
    } else if value.contains("]]>") || value.ends_with('\\') || value.contains(|c: char| c.is_control() && c != '\n') {
        Err("has a value that oned cannot store; encode it, as START_SCRIPT_BASE64 does")
    } else {
        Ok(())
    }
}

/// All that decides what a VM is like, with images, networks and templates as the user names them.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct VmChoices {
    pub cpus: Option<u32>,
    pub memory_mib: Option<u64>,
    pub gpus: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    scratch_mib: Option<u64>,
    pub template: Option<String>,
    /// `None` where a template brings its own.
    pub image: Option<String>,
    pub network: Option<String>,
    /// The first NIC of the controller or a login node, if it has two.
    pub login_network: Option<String>,
    /// The reservation to take an address from in place of a network, by their ids.
    #[serde(skip)]
    reservations: BTreeMap<u32, u32>,
    uefi: bool,
    options: VmOptions,
    inputs: BTreeMap<String, String>,
}

impl VmChoices {
    pub fn of_pool(config: &Config, deployment: &Deployment, pool: &PoolName, cloud: &CloudName) -> Self {
        Self::new(config, deployment, pool.as_str(), cloud, config.pools[pool].vms_in(cloud))
    }

    pub fn of_controller(config: &Config, deployment: &Deployment) -> Self {
        let of_the_vm = |vm: &ControllerVm| VmSettings {
            cpus: Some(vm.cpus),
            memory: Some(Size::from_mib(vm.memory_mib)),
            image: vm.image.map(|id| id.to_string()),
            ..VmSettings::default()
        };
        let settings = deployment.controller.as_ref().map(of_the_vm).unwrap_or_default();
        Self::new(config, deployment, oneburst_model::CONTROLLER_ROLE, &deployment.home, settings)
    }

    /// `role` is a pool's name, or `controller`.
    fn new(config: &Config, deployment: &Deployment, role: &str, cloud: &CloudName, settings: VmSettings) -> Self {
        let (table, options) = (config.clouds.get(cloud).cloned().unwrap_or_default(), &deployment.vms);
        let is_own = settings.template.is_none();
        let gpus = settings.gpus.filter(|_| is_own).unwrap_or(0);
        let chosen_network = || Some(deployment.clouds.get(cloud)?.network?.to_string());
        let for_vms = config.inputs.iter().filter(|(name, _)| !name.starts_with("ONEAPP_"));
        let takes_logins = role == oneburst_model::CONTROLLER_ROLE || config.is_login(role);
        Self {
            cpus: settings.cpus.or(is_own.then_some(WORKER_CPUS)),
            memory_mib: settings.memory.map(Size::mib).or(is_own.then_some(options.worker_memory_mib)),
            gpus,
            scratch_mib: config.pool(role).and_then(|pool| pool.scratch).map(Size::mib),
            image: settings.image.or_else(|| is_own.then(|| table.image.unwrap_or_else(|| options.image.clone()))),
            template: settings.template,
            network: table.network.or_else(chosen_network),
            login_network: deployment
                .controller
                .as_ref()
                .filter(|_| takes_logins)
                .and_then(|it| it.login_network.clone()),
            reservations: deployment.reservations.get(role).filter(|_| takes_logins).cloned().unwrap_or_default(),
            // Without UEFI a guest cannot map the memory of a large GPU.
            uefi: gpus > 0 || options.uefi.iter().any(|named| named.trim().eq_ignore_ascii_case(role)),
            // What only other pools use is left out, so that a change to that is none to this pool.
            options: VmOptions { image: String::new(), worker_memory_mib: 0, uefi: Vec::new(), ..options.clone() },
            inputs: for_vms.map(|(name, value)| (name.clone(), value.clone())).collect(),
        }
    }

    /// The same for equal choices. It gives no input away.
    pub fn digest(&self) -> String {
        let sum = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, json!(self).to_string().as_bytes());
        sum.as_ref().iter().take(16).map(|byte| format!("{byte:02x}")).collect()
    }
}

/// What a user may use in a cloud.
pub struct Catalogue {
    user: u32,
    pub images: Vec<Entry>,
    networks: Vec<Entry>,
}

impl Catalogue {
    pub async fn read(cloud: &Cloud, user: u32) -> Result<Self, Error> {
        Ok(Self { user, images: cloud.images().await?, networks: cloud.networks().await? })
    }

    fn choose(&self, all: &[Entry], typed: Option<&str>, kind: &str, advice: &str) -> Result<Entry, Error> {
        let unfit = |problem| Error::Choice {
            problem: format!("{kind}: {problem}"),
            advice: advice.into(),
            choices: Vec::new(),
        };
        let wanted = typed.map(str::parse::<Reference>).transpose().map_err(unfit)?;
        choose(all.to_vec(), wanted.as_ref(), self.user, kind, advice)
    }

    pub fn image(&self, typed: &str) -> Result<Entry, Error> {
        let advice = "run `oneburst image build`, or set `image` in the cloud's table";
        self.choose(&self.images, Some(typed), "image", advice)?.into_bootable_image(self.user)
    }

    pub fn network(&self, typed: Option<&str>) -> Result<Entry, Error> {
        self.choose(&self.networks, typed, "virtual network", "set `network` in the cloud's table")
    }
}

/// How to make a VM, by the ids that a cloud has at the moment.
pub struct Recipe {
    /// The stored template that it starts from.
    template: Option<u32>,
    attributes: Map<String, Json>,
    context: Map<String, Json>,
    pub cost: Cost,
}

impl Recipe {
    pub async fn new(cloud: &Cloud, catalogue: &Catalogue, choices: &VmChoices) -> Result<Self, Error> {
        if choices.gpus > MOST_GPUS {
            let (problem, advice) =
                (format!("it asks for {} GPUs in each VM", choices.gpus), format!("{MOST_GPUS} is the most"));
            return Err(Error::Choice { problem, advice, choices: Vec::new() });
        }
        let (template, stored) = match &choices.template {
            Some(typed) => {
                let id = catalogue
                    .choose(&cloud.vm_templates().await?, Some(typed), "VM template", "correct the pool's `template`")?
                    .id;
                (Some(id), cloud.vm_template(id).await?)
            }
            None => (None, Json::Null),
        };
        let mut attributes = if template.is_some() { Map::new() } else { own_hardware(choices) };
        let sizes = [
            ("CPU", choices.cpus.map(u64::from)),
            ("VCPU", choices.cpus.map(u64::from)),
            ("MEMORY", choices.memory_mib),
        ];
        attributes.extend(sizes.into_iter().filter_map(|(key, size)| Some((key.to_owned(), json!(size?.to_string())))));
        if let Some(image) = &choices.image {
            let Entry { id, size_mib, .. } = catalogue.image(image)?;
            let size = choices.options.disk_mib.max(size_mib);
            let disk = json!({ "IMAGE_ID": id.to_string(), "SIZE": size.to_string(), "DEV_PREFIX": "vd" });
            let volatile = |mib| json!({ "TYPE": "fs", "SIZE": format!("{mib}"), "FORMAT": "raw", "DEV_PREFIX": "vd", "TARGET": SCRATCH_TARGET });
            let further =
                choices.scratch_mib.map(volatile).into_iter().chain(each(&stored["DISK"]).iter().skip(1).cloned());
            attributes.insert("DISK".into(), [disk].into_iter().chain(further).collect());
        }
        attributes.extend(nics(catalogue, choices, each(&stored["NIC"]))?.map(|nics| ("NIC".to_owned(), nics)));
        let cost = cost_of(|key| attributes.get(key).unwrap_or(&stored[key]));
        Ok(Self { template, attributes, context: context(choices, &stored), cost })
    }

    /// Adds disks after the boot disk.
    pub fn with_disks(&self, disks: Vec<Json>) -> Self {
        let mut attributes = self.attributes.clone();
        let own = each(self.attributes.get("DISK").unwrap_or(&Json::Null)).iter().cloned();
        attributes.insert("DISK".to_owned(), own.chain(disks).collect());
        Self { template: self.template, attributes, context: self.context.clone(), cost: self.cost.clone() }
    }

    /// Adds attributes to the VM's template.
    pub fn with_attributes(mut self, attributes: Map<String, Json>) -> Self {
        self.attributes.extend(attributes);
        self
    }

    /// Makes one VM for `role`, with these `variables` in its context. It is never to be called twice with one name.
    pub async fn make(
        &self,
        cloud: &Cloud,
        name: &str,
        role: &str,
        variables: Vec<(&str, String)>,
    ) -> Result<VmId, Error> {
        let mut context = self.context.clone();
        let agent = if role == oneburst_model::CONTROLLER_ROLE { role } else { "worker" };
        context.insert(ROLE_VARIABLE.into(), json!(agent));
        context.insert(MADE_AS.into(), json!(name));
        context.extend(variables.into_iter().map(|(name, value)| (name.to_owned(), json!(value))));
        let mut attributes = self.attributes.clone();
        // As OneFlow does, so that Sunstone and a site's own tools show what the VM is for.
        attributes.extend([("ROLE_NAME".to_owned(), json!(role)), ("CONTEXT".to_owned(), context.into())]);
        match self.template {
            Some(template) => cloud.instantiate_vm(template, name, render(&attributes)).await,
            None => cloud.allocate_vm(render([("NAME", &json!(name))]) + &render(&attributes)).await,
        }
    }
}

fn own_hardware(VmChoices { options, gpus, uefi, .. }: &VmChoices) -> Map<String, Json> {
    let firmware = json!({ "FIRMWARE": options.uefi_firmware.as_deref().unwrap_or("UEFI"), "MACHINE": "q35" });
    let attributes = [
        ("CPU_MODEL", Some(json!({ "MODEL": options.cpu_model }))),
        ("GRAPHICS", Some(json!({ "TYPE": "VNC", "LISTEN": "0.0.0.0", "RANDOM_PASSWD": "YES" }))),
        ("NIC_DEFAULT", Some(json!({ "MODEL": "virtio" }))),
        ("OS", uefi.then_some(firmware)),
        ("PCI", (*gpus > 0).then(|| vec![options.gpu.clone(); *gpus as usize].into())),
    ];
    attributes.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

/// `None` if a `stored` template's own NICs will do. Those are kept, since they may have what only an administrator can
/// set.
fn nics(catalogue: &Catalogue, choices: &VmChoices, stored: &[Json]) -> Result<Option<Json>, Error> {
    let network = catalogue.network(choices.network.as_deref())?;
    let is_on_it =
        |nic: &Json| number(&nic["NETWORK_ID"]) == Some(network.id) || text(&nic["NETWORK"]) == Some(&network.name);
    let login = choices.login_network.as_deref().map(|typed| catalogue.network(Some(typed))).transpose()?;
    let reserved = |network: &Entry| choices.reservations.get(&network.id).copied().unwrap_or(network.id);
    let own = login.iter().chain([&network]).map(|network| json!({ "NETWORK_ID": reserved(network).to_string() }));
    Ok((!stored.iter().any(is_on_it)).then(|| own.chain(stored.iter().cloned()).collect()))
}

/// A new context replaces the stored template's whole, so that one's variables are given again.
fn context(choices: &VmChoices, stored: &Json) -> Map<String, Json> {
    let mut context = each(&stored["CONTEXT"]).first().and_then(Json::as_object).cloned().unwrap_or_default();
    // With a OneGate token a VM could rewrite its attributes, and end itself.
    context.retain(|name, _| !["TOKEN", "REPORT_READY"].contains(&name.as_str()));
    let key = choices.options.ssh_key.as_deref().unwrap_or("$USER[SSH_PUBLIC_KEY]");
    context.extend([("NETWORK", "YES"), (SSH_KEY_VARIABLE, key)].map(|(name, value)| (name.to_owned(), json!(value))));
    context.extend(choices.scratch_mib.map(|_| (SCRATCH_VARIABLE.to_owned(), json!(SCRATCH_TARGET))));
    context.extend(choices.inputs.iter().map(|(name, value)| (name.clone(), json!(value))));
    context
}

fn cost_of<'a>(attribute: impl Fn(&str) -> &'a Json) -> Cost {
    let disks = each(attribute("DISK"));
    Cost {
        cpus: number(attribute("CPU")).unwrap_or(0.0),
        memory_mib: number(attribute("MEMORY")).unwrap_or(0),
        disk_mib: disks.iter().filter_map(|disk| number::<u64>(&disk["SIZE"])).sum(),
        pci_devices: each(attribute("PCI")).len() as u32,
        image: disks.first().and_then(|disk| number(&disk["IMAGE_ID"])),
        networks: each(attribute("NIC")).iter().filter_map(|nic| number(&nic["NETWORK_ID"])).collect(),
    }
}
