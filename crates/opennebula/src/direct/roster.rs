//! Finds a cluster's VMs among an account's, whatever they are called now.
//!
//! Anyone who may manage a VM can rename it, so each VM carries the name that it was made with in its context. A listing
//! leaves contexts out, and so the whole record of each VM is read once, when a listing first shows it.

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use oneburst_model::encoding::decode;
use oneburst_model::standby::{Epoch, PRIMARY_VARIABLE};
use oneburst_model::{PoolName, ServiceId, VmId, channel};
use serde_json::json;

use crate::direct::{Deployment, names};
use crate::template_text::render;
use crate::{Cloud, Error, Vm, VmRecord};

/// The context variable with the name that a VM was made with. A worker that was made without it gets an attribute of
/// this name from the controller.
pub const MADE_AS: &str = "VM_MADE_AS";
/// How many whole records are asked for in one call. Each takes about 5 KB.
const RECORDS_AT_ONCE: usize = 200;

/// What is known of the VMs of one account in one cloud.
#[derive(Default)]
pub struct Roster {
    origins: Mutex<HashMap<VmId, Origin>>,
}

/// One of a cluster's VMs.
#[derive(Clone, PartialEq)]
pub struct Member {
    /// Its `name` is the one that it was made with.
    pub vm: Vm,
    /// False for a worker whose record does not have that name yet. See [`Roster::mark`].
    pub is_marked: bool,
    /// Whether it is a controller that a primary has made. It may be the primary by now.
    pub was_a_standby: bool,
}

impl Member {
    /// For a controller: whether it has won that epoch, or the workstation has made it since.
    pub fn is_primary_in(&self, epoch: Epoch) -> bool {
        self.vm.id == epoch.primary || (self.vm.id > epoch.primary && !self.was_a_standby)
    }
}

/// What a VM's whole record says, and a listing does not.
#[derive(Default)]
struct Origin {
    made_as: Option<String>,
    /// The number that its controller gave it, if it is a worker of any cluster.
    worker_number: Option<VmId>,
    uses_dhcp: bool,
    was_a_standby: bool,
}

impl Origin {
    fn of(record: &VmRecord) -> Self {
        let marked = record.context_variable(MADE_AS).or_else(|| record.attribute(MADE_AS)).map(str::to_owned);
        let as_a_controller = || {
            let deployment: Deployment = decode(record.context_variable(Deployment::VARIABLE)?)?;
            Some(names::controller(deployment.cluster))
        };
        Self {
            made_as: marked.or_else(as_a_controller),
            worker_number: record.context_variable(channel::VM).and_then(|number| number.parse().ok()),
            uses_dhcp: record.uses_dhcp(),
            was_a_standby: record.context_variable(PRIMARY_VARIABLE).is_some(),
        }
    }
}

impl Roster {
    /// The cluster's VMs that are not DONE, oldest first.
    ///
    /// `pool_of` is asked about each worker that is not marked, with its number and its id in this cloud. It gives the
    /// worker's pool if the caller knows the VM as this cluster's. Otherwise the VM's present name decides.
    pub async fn members(
        &self,
        cloud: &Cloud,
        cluster: ServiceId,
        pool_of: impl Fn(VmId, VmId) -> Option<PoolName>,
    ) -> Result<Vec<Member>, Error> {
        let mut listed = cloud.own_vms().await?;
        listed.sort_by_key(|vm| vm.id);
        self.read_new_records(cloud, &listed).await?;

        let origins = self.origins();
        let unread = Origin::default();
        let identify = |vm: Vm| {
            let origin = origins.get(&vm.id).unwrap_or(&unread);
            let known_to_the_caller = || {
                let number = origin.worker_number?;
                Some(names::worker(cluster, &pool_of(number, vm.id)?, number))
            };
            let name = origin.made_as.clone().or_else(known_to_the_caller).unwrap_or_else(|| vm.name.clone());
            let is_a_member = name == names::controller(cluster) || names::parse_worker(cluster, &name).is_some();
            // A listing gives the lease, which on a DHCP network may be another guest's address.
            let address = vm.address.filter(|_| !origin.uses_dhcp);
            is_a_member.then(|| Member {
                vm: Vm { name, address, ..vm },
                is_marked: origin.made_as.is_some(),
                was_a_standby: origin.was_a_standby,
            })
        };
        Ok(listed.into_iter().filter_map(identify).collect())
    }

    /// Writes a member's name into its record, so that every command knows it after a rename.
    pub async fn mark(&self, cloud: &Cloud, member: &Vm) -> Result<(), Error> {
        cloud.merge_attributes(member.id, render([(MADE_AS, &json!(member.name))])).await?;
        self.origins().remove(&member.id);
        Ok(())
    }

    async fn read_new_records(&self, cloud: &Cloud, listed: &[Vm]) -> Result<(), Error> {
        let ids: HashSet<_> = listed.iter().map(|vm| vm.id).collect();
        let new: Vec<_> = {
            let mut origins = self.origins();
            origins.retain(|id, _| ids.contains(id));
            listed.iter().map(|vm| vm.id).filter(|id| !origins.contains_key(id)).collect()
        };
        for batch in new.chunks(RECORDS_AT_ONCE) {
            let records = cloud.vm_records(batch).await?;
            self.origins().extend(records.iter().map(|record| (record.vm.id, Origin::of(record))));
        }
        Ok(())
    }

    fn origins(&self) -> MutexGuard<'_, HashMap<VmId, Origin>> {
        self.origins.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
