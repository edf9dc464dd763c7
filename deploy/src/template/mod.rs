//! The templates for a cluster file. Nothing here talks to a cloud.

mod inputs;
mod options;
mod service;
mod text;
mod values;
mod vm;

use std::collections::BTreeMap;

use oneburst_cluster::{CONTROLLER_ROLE, Config, Pool, PoolName, Size};
use serde::Serialize;

pub use self::inputs::{Inputs, Secrets};
pub use self::options::Vms;
pub use self::service::is_ours;
pub use self::values::{GpuModel, Reference, Release, SshKey, plain_value};
use oneburst_opennebula::Authority;

use crate::Error;

const WORKER_CPUS: u32 = 2;
const WORKER_MEMORY: Size = Size::from_mib(4096);
/// Each GPU is a line of the template, so a slip of the finger must not ask for millions.
const MOST_GPUS: u32 = 64;

/// A cluster file together with the choices that only make sense on one cloud.
pub struct Blueprint {
    pub name: String,
    pub release: Release,
    pub image: Reference,
    /// The image's owner. If unset, oned looks for the image's name among those of whoever starts the VM.
    pub image_owner: Option<String>,
    pub disk: Size,
    pub network: Option<u32>,
    /// The controller's first NIC, if it has two.
    pub login_network: Option<u32>,
    pub authority: Option<Authority>,
    pub cpu_model: String,
    pub uefi_firmware: Option<String>,
    pub ssh_key: Option<SshKey>,
    pub gpu: GpuModel,
    pub inputs: Inputs,
    /// The controller comes first.
    pub roles: Vec<Role>,
}

#[derive(Serialize)]
pub struct Role {
    pub name: String,
    pub min: u32,
    pub max: Option<u32>,
    /// The size is unset only where an existing template decides it.
    pub cpus: Option<u32>,
    pub memory_mib: Option<u64>,
    /// How many the role adds. An existing template brings its own.
    pub gpus: u32,
    /// Whether it boots by UEFI on a q35 machine, without which a guest cannot map the memory of a large GPU.
    pub uefi: bool,
    /// The id of the existing VM template that it uses in place of oneburst's.
    pub template: Option<u32>,
}

impl Blueprint {
    /// `templates` has the id for each pool that names a VM template. The networks are left for the caller to set.
    pub fn new(
        config: &Config,
        inputs: Inputs,
        release: Release,
        options: &Vms,
        authority: Option<Authority>,
        templates: &BTreeMap<PoolName, u32>,
    ) -> Result<Self, Error> {
        let controller = Role {
            name: CONTROLLER_ROLE.to_owned(),
            min: 1,
            max: Some(1),
            cpus: Some(options.controller_cpus),
            memory_mib: Some(options.controller_memory.mib()),
            gpus: 0,
            uefi: false,
            template: None,
        };
        let mut roles = vec![controller];
        for (name, pool) in &pools(config) {
            roles.push(Role::of_pool(name, pool, templates.get(name).copied())?);
        }
        for name in &options.uefi {
            let role =
                roles.iter_mut().find(|role| role.name.eq_ignore_ascii_case(name.trim()) && role.template.is_none());
            role.ok_or_else(|| Error::NoSuchRole(name.clone()))?.uefi = true;
        }
        Ok(Self {
            name: config.name.clone(),
            release,
            image: options.image.clone(),
            disk: options.disk,
            image_owner: None,
            network: None,
            login_network: None,
            authority,
            cpu_model: options.cpu_model.clone(),
            uefi_firmware: options.uefi_firmware.clone(),
            ssh_key: options.ssh_key.as_deref().map(SshKey::read).transpose()?,
            gpu: options.gpu.clone(),
            inputs,
            roles,
        })
    }
}

/// A file with no pools gets OneSlurm's shape, one worker, as a cluster without any could run nothing.
fn pools(config: &Config) -> BTreeMap<PoolName, Pool> {
    if config.pools.is_empty() {
        "worker".parse().into_iter().map(|name| (name, Pool { min: 1, ..Pool::default() })).collect()
    } else {
        config.pools.clone()
    }
}

impl Role {
    fn of_pool(name: &PoolName, pool: &Pool, template: Option<u32>) -> Result<Self, Error> {
        if pool.gpus > MOST_GPUS {
            let problem = format!("asks for {} GPUs in each VM, and {MOST_GPUS} is the most", pool.gpus);
            return Err(Error::Pool { pool: name.clone(), problem });
        }
        let own = template.is_none();
        Ok(Self {
            name: name.to_string(),
            min: pool.min,
            max: pool.max,
            cpus: pool.cpus.or(own.then_some(WORKER_CPUS)),
            memory_mib: pool.memory.or(own.then_some(WORKER_MEMORY)).map(Size::mib),
            gpus: if own { pool.gpus } else { 0 },
            uefi: own && pool.gpus > 0,
            template,
        })
    }

    fn is_controller(&self) -> bool {
        self.name == CONTROLLER_ROLE
    }
}
