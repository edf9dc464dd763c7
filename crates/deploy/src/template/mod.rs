//! The templates for a cluster file. Nothing here talks to a cloud.

mod disks;
mod inputs;
mod options;
mod service;
mod values;
mod vm;

use std::collections::BTreeMap;

use oneburst_cluster::{Config, Pool, Size};
use oneburst_model::{CONTROLLER_ROLE, PoolName};
use oneburst_opennebula::direct::{ControllerVm, MOST_GPUS, VmOptions, WORKER_CPUS};
use oneburst_opennebula::{Authority, Reference};
use serde::Serialize;

use crate::Error;

pub use self::disks::{Disks, sizes};
pub use self::inputs::{Inputs, Secrets};
pub use self::options::{EveryVm, USUAL_IMAGE, Vms};
pub use self::service::is_ours;
pub use self::values::{Release, read_ssh_key};

/// A cluster file together with the choices that only make sense on one cloud.
pub struct Blueprint {
    pub name: String,
    pub release: Release,
    pub image: Reference,
    /// The image's owner. If unset, oned looks for the image's name among those of whoever starts the VM.
    pub image_owner: Option<String>,
    /// Its `image` and `uefi` are not read: `image` here and the roles have those.
    pub vms: VmOptions,
    pub network: Option<u32>,
    /// The controller's first NIC, if it has two.
    pub login_network: Option<u32>,
    pub authority: Option<Authority>,
    pub inputs: Inputs,
    pub disks: Option<Disks>,
    /// Whether the role `login` is that of `[login]`, and the seed of its host key.
    pub has_login_nodes: bool,
    pub host_key: Option<String>,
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
        let vms = options.every.settle(None)?;
        let ControllerVm { cpus, memory_mib, .. } = options.controller(None);
        let controller = Role {
            name: CONTROLLER_ROLE.to_owned(),
            min: 1,
            max: Some(1),
            cpus: Some(cpus),
            memory_mib: Some(memory_mib),
            gpus: 0,
            uefi: false,
            template: None,
        };
        let mut roles = vec![controller];
        for (name, pool) in &pools(config) {
            roles.push(Role::of_pool(name, pool, templates.get(name).copied(), vms.worker_memory_mib)?);
        }
        for name in &options.every.uefi {
            let role =
                roles.iter_mut().find(|role| role.name.eq_ignore_ascii_case(name.trim()) && role.template.is_none());
            role.ok_or_else(|| Error::NoSuchRole(name.clone()))?.uefi = true;
        }
        Ok(Self {
            name: config.name.clone(),
            release,
            image: options.every.image(),
            vms,
            image_owner: None,
            network: None,
            login_network: None,
            authority,
            inputs,
            disks: None,
            has_login_nodes: config.login.is_some(),
            host_key: None,
            roles,
        })
    }
}

/// A file with no pools gets OneSlurm's shape, one worker, as a cluster without any could run nothing.
fn pools(config: &Config) -> BTreeMap<PoolName, Pool> {
    let only_worker = "worker".parse().into_iter().map(|name| (name, Pool { min: 1, ..Pool::default() }));
    config.pools.clone().into_iter().chain(only_worker.filter(|_| config.worker_pools().next().is_none())).collect()
}

impl Role {
    fn of_pool(name: &PoolName, pool: &Pool, template: Option<u32>, usual_memory_mib: u64) -> Result<Self, Error> {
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
            memory_mib: pool.memory.map(Size::mib).or(own.then_some(usual_memory_mib)),
            gpus: if own { pool.gpus } else { 0 },
            uefi: own && pool.gpus > 0,
            template,
        })
    }

    pub fn is_controller(&self) -> bool {
        self.name == CONTROLLER_ROLE
    }
}
