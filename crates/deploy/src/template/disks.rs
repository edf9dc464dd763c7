//! The two data disks: their images, and how the controller's VM is given them.

use oneburst_cluster::{Size, State};
use oneburst_model::persistent_state::{DISKS_VARIABLE, IN_USE_VARIABLE};
use oneburst_opennebula::Reference;
use oneburst_opennebula::direct::data_disks::{ROLES, TARGETS, disk_attribute, name_of};
use serde_json::{Map, Value as Json};

#[derive(Clone)]
pub struct Disks {
    images: [Reference; 2],
    have_held_data: bool,
    /// What else the VM's template needs for their sake, such as a schedule of backups.
    pub vm_attributes: Map<String, Json>,
}

impl Disks {
    pub fn by_id(ids: [u32; 2], have_held_data: bool, vm_attributes: Map<String, Json>) -> Self {
        Self { images: ids.map(Reference::Id), have_held_data, vm_attributes }
    }

    /// For templates that are written before the images exist.
    pub fn by_name(cluster: &str) -> Self {
        let images = ROLES.map(|role| Reference::Name(name_of(cluster, role)));
        Self { images, have_held_data: false, vm_attributes: Map::new() }
    }

    /// As a VM's `DISK` attributes, to follow the boot disk's.
    pub fn attributes(&self) -> Vec<Json> {
        self.images.iter().zip(TARGETS).map(|(image, target)| disk_attribute(image, target)).collect()
    }

    /// For the controller's context.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let disks = match self.images {
            [Reference::Id(state), Reference::Id(home)] => format!("{state} {home}"),
            _ => "YES".to_owned(),
        };
        let in_use = self.have_held_data.then(|| (IN_USE_VARIABLE, "YES".to_owned()));
        [(DISKS_VARIABLE, disks)].into_iter().chain(in_use).collect()
    }
}

/// In the order of [`ROLES`].
pub fn sizes(state: &State) -> [Size; 2] {
    [state.size, state.home]
}
