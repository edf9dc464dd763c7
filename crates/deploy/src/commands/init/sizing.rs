//! The largest usual sizes that an account's quotas, its network and its datastore have room for.

use std::fmt;

use oneburst_cluster::{Size, State};
use oneburst_model::count;
use oneburst_opennebula::direct::copies::backup_datastore;
use oneburst_opennebula::{Cloud, Cost, Entry, Quotas, choose, listed};

use crate::Error;
use crate::commands::disks::{Placement, datastore_for_the_image};
use crate::commands::image::IMAGE_SIZE;
use crate::template::Vms;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VmSize {
    pub cpus: u32,
    pub memory_mib: u64,
}

const fn vm_size(cpus: u32) -> VmSize {
    VmSize { cpus, memory_mib: cpus as u64 * 2048 }
}

/// A worker's size and the login node's, in order of preference.
const CHOICES: [(VmSize, VmSize); 3] = [(vm_size(4), vm_size(2)), (vm_size(2), vm_size(1)), (vm_size(1), vm_size(1))];
/// With fewer, smaller workers are better, since a job may want several nodes.
const ENOUGH_WORKERS: u32 = 2;
/// Where no quota binds. A larger pool is the administrator's choice, since somebody pays for it.
const USUAL_WORKERS: u32 = 16;
const MOST_WORKERS: u32 = 1000;

const GIB: u64 = 1024;

#[derive(Debug, PartialEq)]
pub struct Sizes {
    pub workers: u32,
    pub worker: VmSize,
    pub login: VmSize,
}

impl Sizes {
    pub async fn fit(cloud: &Cloud, network: &Entry) -> Result<Self, Error> {
        let quotas = [cloud.account().await?.quotas, cloud.group_quotas().await?];
        let (usual, controller) = (Vms::default().every.settle(None)?, Vms::default().controller(None));
        let cost = |VmSize { cpus, memory_mib }| Cost {
            cpus: cpus.into(),
            memory_mib,
            disk_mib: usual.disk_mib,
            networks: vec![network.id],
            ..Cost::default()
        };
        let controller = cost(VmSize { cpus: controller.cpus, memory_mib: controller.memory_mib });
        let excesses = |&Self { workers, worker, login }: &Self| -> Vec<String> {
            let vms = [(controller.clone(), 1), (cost(login), 1), (cost(worker), workers)];
            quotas.iter().flat_map(|quotas: &Quotas| quotas.exceeded_by(&vms)).collect()
        };
        let addresses_for_workers = network.free_addresses().map_or(u32::MAX, |free| free.saturating_sub(2));
        let largest = |(worker, login)| {
            let fits = |workers: &u32| excesses(&Self { workers: *workers, worker, login }).is_empty();
            let allowed = (1..=MOST_WORKERS).take_while(fits).last().unwrap_or(0);
            let workers = if allowed == MOST_WORKERS { USUAL_WORKERS } else { allowed };
            Self { workers: workers.min(addresses_for_workers), worker, login }
        };
        let choices = CHOICES.map(largest);
        let with = |least| choices.iter().position(|sizes| sizes.workers >= least);
        let Some(best) = with(ENOUGH_WORKERS).or(with(1)) else {
            let mut causes = excesses(&Self { workers: 1, ..choices[CHOICES.len() - 1] });
            causes.extend(
                (addresses_for_workers == 0).then(|| format!("network {} has under 3 free addresses", network.id)),
            );
            return Err(Error::NoRoom(format!("a controller, a login node and one worker{}", listed(causes))));
        };
        Ok(Self { ..choices[best] })
    }
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (cpus, memory) = (count(self.worker.cpus, "CPU"), Size::from_mib(self.worker.memory_mib));
        write!(f, "a login node, up to {} with {cpus} and {memory} each", count(self.workers, "worker"))
    }
}

pub struct Disks {
    pub home: Size,
    pub state: Size,
    pub has_image: bool,
}

impl Disks {
    pub async fn fit(cloud: &Cloud, user: u32) -> Result<Self, Error> {
        let (datastores, usual) = (cloud.datastores().await?, State::default());
        let image = choose(cloud.images().await?, Some(&Vms::default().every.image()), user, "", "").ok();
        let of_image = match &image {
            Some(image) => image.datastore,
            None => datastore_for_the_image(&datastores)?.id,
        };
        let placement = Placement::choose(&datastores, of_image, None, usual.home.mib() + usual.size.mib());
        let free = datastores.iter().find(|it| it.id == placement.datastore).and_then(|it| it.free_mib);
        let room = free.into_iter().chain(cloud.quota_left_in(placement.datastore).await?).min().unwrap_or(u64::MAX);
        // The controller makes a new copy of the disks before it deletes the last.
        let instances = if placement.is_on_the_host && backup_datastore(&datastores).is_none() { 3 } else { 1 };
        let gib = room.saturating_sub(if image.is_some() { 0 } else { IMAGE_SIZE.mib() }) / instances / GIB;
        if gib < 4 {
            let (datastore, room) = (placement.datastore, Size::from_mib(room));
            return Err(Error::NoRoom(format!("a cluster's disks: datastore {datastore} leaves it {room}.")));
        }
        let state = (gib / 4).min(usual.size.mib() / GIB);
        let home = (gib - state).min(usual.home.mib() / GIB);
        Ok(Self { home: Size::from_mib(home * GIB), state: Size::from_mib(state * GIB), has_image: image.is_some() })
    }
}
