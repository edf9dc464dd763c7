//! The OneFlow service that a cluster file stands for.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use oneburst_cluster::ClusterFile;
use oneburst_emulator::{RoleSpec, ServiceSpec, Settings, Size};
use oneburst_model::CONTROLLER_ROLE;

use crate::net;
use crate::vm::hardware::{self, DEFAULT_SIZE};

pub const GATE_PORT: u16 = 5030;

pub fn settings() -> Settings {
    let mask = u32::MAX << (32 - net::PREFIX);
    let broadcast = net::GATE.to_bits() | !mask;
    Settings {
        endpoint: format!("http://{}:{GATE_PORT}", net::GATE),
        leases: Ipv4Addr::from_bits(net::GATE.to_bits() + 1)..=Ipv4Addr::from_bits(broadcast - 1),
        mask: Ipv4Addr::from_bits(mask),
        ..Settings::default()
    }
}

/// The clouds of a lab share its network, and each leases an equal part of what a site's hosts leave.
pub fn settings_of(nth: usize, clouds: usize, site_hosts: usize) -> Settings {
    let all = settings();
    let first = all.leases.start().to_bits() + site_hosts as u32;
    let share = ((all.leases.clone().count() - site_hosts) / clouds) as u32;
    let start = first + nth as u32 * share;
    Settings { leases: Ipv4Addr::from_bits(start)..=Ipv4Addr::from_bits(start + share - 1), ..all }
}

/// What the controller's context needs where a task that Slurm binds to a CPU would fail, for the host lacks that CPU.
pub fn task_plugin_override(file: &ClusterFile, host_cpus: u32) -> Option<(String, String)> {
    let sizes =
        file.config.pools.values().flat_map(|pool| pool.in_cloud.values().map(|size| size.cpus).chain([pool.cpus]));
    let is_needed = sizes.map(|cpus| cpus.unwrap_or(DEFAULT_SIZE.cpus)).any(|cpus| cpus > host_cpus);
    (is_needed && file.config.slurm.get("TaskPlugin").is_none())
        .then(|| ("ONEBURST_SLURM_TASKPLUGIN".to_owned(), "task/none".to_owned()))
}

pub fn spec(file: &ClusterFile, host_cpus: u32) -> Result<ServiceSpec> {
    let role =
        |name: &str, cardinality, size| RoleSpec { size, cooldown: Duration::ZERO, ..RoleSpec::new(name, cardinality) };
    let mut pools = Vec::new();
    for (name, pool) in &file.config.pools {
        let size = Size {
            cpus: pool.cpus.unwrap_or(DEFAULT_SIZE.cpus),
            memory_mib: pool.memory.map_or(DEFAULT_SIZE.memory_mib, |memory| memory.mib()),
            gpus: pool.gpus,
        };
        let size = hardware::check(size).with_context(|| format!("pool {name}"))?;
        pools.push(RoleSpec { parents: vec![CONTROLLER_ROLE.to_owned()], ..role(name.as_str(), pool.min, size) });
    }

    let mut controller = role(CONTROLLER_ROLE, 1, DEFAULT_SIZE);
    let (variable, encoded) = file.context_variable();
    controller.context.insert(variable.to_owned(), encoded);
    controller.context.extend(task_plugin_override(file, host_cpus));
    let roles = [controller].into_iter().chain(pools).collect();
    Ok(ServiceSpec { inputs: file.config.inputs.clone(), ..ServiceSpec::new(&file.config.name, roles) })
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use oneburst_cluster::Config;

    use super::*;

    fn service(text: &str, host_cpus: u32) -> ServiceSpec {
        spec(&ClusterFile::parse(text).unwrap(), host_cpus).unwrap()
    }

    fn as_the_controller_reads_it(service: &ServiceSpec) -> Config {
        let context = service.roles[0].context.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        Config::layered_with_text(context, Path::new("config.toml"), None).unwrap()
    }

    #[test]
    fn each_pool_is_a_role_that_starts_at_its_min_after_the_controller() {
        let text = "[pools.gpu]\nmin = 1\nmax = 4\ngpus = 2\nmemory = '8GiB'\n[inputs]\nONEAPP_LDAP_ENABLE = 'YES'";
        let service = service(text, 2);
        let [controller, gpu] = &service.roles[..] else { panic!("there should be two roles") };
        assert_eq!((controller.name.as_str(), controller.cardinality), ("controller", 1));
        assert_eq!((gpu.cardinality, gpu.cooldown, gpu.parents.len()), (1, Duration::ZERO, 1));
        assert_eq!(gpu.size, Size { cpus: 2, memory_mib: 8192, gpus: 2 });
        assert!(gpu.context.is_empty());
        assert_eq!(service.inputs["ONEAPP_LDAP_ENABLE"], "YES");
        assert_eq!(as_the_controller_reads_it(&service), ClusterFile::parse(text).unwrap().config);
    }

    #[test]
    fn tasks_are_left_unbound_only_when_the_host_is_too_small_and_the_file_does_not_choose() {
        let plugin = |text, host_cpus| {
            as_the_controller_reads_it(&service(text, host_cpus)).slurm.get("TaskPlugin").map(str::to_owned)
        };
        assert_eq!(plugin("pools.w.cpus = 4", 4), None);
        assert_eq!(plugin("pools.w.cpus = 4", 2).unwrap(), "task/none");
        assert_eq!(plugin("pools.w.cpus = 4\nslurm.TaskPlugin = 'task/affinity'", 2).unwrap(), "task/affinity");
    }

    #[test]
    fn the_leases_fill_the_network_apart_from_the_gate() {
        let Settings { leases, mask, .. } = settings();
        assert_eq!(leases, Ipv4Addr::new(10, 77, 0, 2)..=Ipv4Addr::new(10, 77, 3, 254));
        assert_eq!(mask, Ipv4Addr::new(255, 255, 252, 0));
    }
}
