//! What a cluster takes of each cloud when every pool is at its `max`, and what that costs.

use std::fmt;

use oneburst_cluster::{Config, Size};
use oneburst_model::{CloudName, count};
use oneburst_opennebula::{Cost, listed};
use serde::Serialize;

use super::cloud_login::CloudLogin;
use crate::Error;

/// A twelfth of a year.
const HOURS_IN_A_MONTH: f64 = 730.0;

/// A kind of VM in one cloud, and the most that there can be.
pub struct Demand {
    pub cloud: CloudName,
    pub each: Cost,
    pub vms: u32,
}

#[derive(Serialize)]
pub struct Needs {
    clouds: Vec<InCloud>,
    /// By the pools' `price`.
    cost_per_hour: f64,
}

#[derive(Serialize)]
struct InCloud {
    cloud: CloudName,
    vms: u32,
    cpus: f64,
    memory_mib: u64,
    gpus: u32,
    boot_disks_mib: u64,
    addresses: u32,
    /// A sentence for each quota that has no room for all of it.
    exceeded: Vec<String>,
}

impl Needs {
    pub async fn survey(config: &Config, demands: &[Demand], logins: &[CloudLogin]) -> Result<Self, Error> {
        let mut clouds = Vec::new();
        for login in logins {
            let here = demands.iter().filter(|demand| demand.cloud == login.name);
            let vms: Vec<_> = here.map(|demand| (demand.each.clone(), demand.vms)).collect();
            let total =
                |amount: fn(&Cost) -> f64| vms.iter().map(|(each, vms)| amount(each) * f64::from(*vms)).sum::<f64>();
            let blame = |error| login.blame(error);
            let quotas = [
                login.client.account().await.map_err(blame)?.quotas,
                login.client.group_quotas().await.map_err(blame)?,
            ];
            clouds.push(InCloud {
                cloud: login.name.clone(),
                vms: total(|_| 1.0) as u32,
                cpus: total(|vm| vm.cpus),
                memory_mib: total(|vm| vm.memory_mib as f64) as u64,
                gpus: total(|vm| vm.pci_devices.into()) as u32,
                boot_disks_mib: total(|vm| vm.disk_mib as f64) as u64,
                addresses: total(|vm| vm.networks.len() as f64) as u32,
                exceeded: quotas.iter().flat_map(|quotas| quotas.exceeded_by(&vms)).collect(),
            });
        }
        let cost_per_hour = config.pools.values().map(|pool| pool.price * f64::from(pool.largest_size())).sum();
        Ok(Self { clouds, cost_per_hour })
    }
}

impl fmt::Display for Needs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for InCloud { cloud, vms, cpus, memory_mib, gpus, boot_disks_mib, addresses, exceeded } in &self.clouds {
            let (vms, gpus) = (count(*vms, "VM"), count(*gpus, "GPU"));
            let (memory, disks) = (Size::from_mib(*memory_mib), Size::from_mib(*boot_disks_mib));
            let verdict = if exceeded.is_empty() { "That is within the quotas" } else { "That is over these quotas" };
            writeln!(
                f,
                "At its largest, in cloud {cloud}: {vms}, {cpus} CPUs, {memory} of memory, {gpus}, {disks} of VMs' disks and \
                 {addresses} IP leases. {verdict}{}",
                listed(exceeded)
            )?;
        }
        let (hour, month) = (self.cost_per_hour, self.cost_per_hour * HOURS_IN_A_MONTH);
        write!(f, "At each pool's `price`, which is 1 unless set, that costs {hour:.2} an hour, or {month:.0} a month.")
    }
}
