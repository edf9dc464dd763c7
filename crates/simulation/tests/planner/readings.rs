//! Readings made by hand, for rules that the model's jobs and nodes are too plain to reach.

use std::collections::BTreeMap;

use oneburst_cluster::Config;
use oneburst_model::cloud::{Abilities, Intake, Listing, Role};
use oneburst_model::{Moment, Now, PoolName, Time, VmId};
use oneburst_planner::{LearnedShape, Shapes};
use oneburst_simulation::cloud::SERVICE;
use oneburst_slurm::{Partition, Shape};

pub const DIRECT: Abilities = Abilities { numbers_vms: true, makes_roles: true };

pub fn clocks(wall: Time) -> Now {
    Now { wall, steady: Moment(wall.0) }
}

pub fn shape(config: &Config, pool: &PoolName) -> Shape {
    let pool = &config.pools[pool];
    let gpus = (pool.gpus > 0).then(|| ("h100".parse().ok(), pool.gpus)).into_iter().collect();
    let cores_per_socket = pool.cpus.unwrap_or(4);
    Shape { sockets: 1, cores_per_socket, threads_per_core: 1, memory_mib: 8192, gpus, tmp_disk_mib: 0 }
}

/// Every pool's shape, as if it had been learned.
pub fn shapes(config: &Config) -> Shapes {
    let learned = |pool: &PoolName| (pool.clone().into(), LearnedShape { shape: shape(config, pool), from: VmId(0) });
    config.pools.keys().map(learned).collect()
}

pub fn partition_of_all() -> Vec<Partition> {
    vec![Partition { name: "all".into(), up: true, node_sets: vec!["ALL".into()], ..Partition::default() }]
}

/// A listing with a role for each pool, and no VM's own record.
pub fn listing(config: &Config, vms: &[(VmId, PoolName)], now: Now) -> Listing {
    let role = |name: &PoolName| {
        let vms = vms.iter().filter(|(_, pool)| pool == name).map(|(vm, _)| *vm).collect();
        (name.to_string(), Role { vms, ..Role::default() })
    };
    Listing {
        read_at: now.steady,
        service: SERVICE,
        source: "the cloud",
        complete: true,
        roles: config.pools.keys().map(role).collect(),
        details: BTreeMap::new(),
        intake: Intake::Open { requests_at_once: usize::MAX },
        state_name: "RUNNING".into(),
        clouds: BTreeMap::new(),
        abilities: Abilities::default(),
        leftovers: Vec::new(),
    }
}
