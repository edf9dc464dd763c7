//! What users make beside VMs, and what outlives those: images and reservations of addresses.

use oneburst_model::VmId;

use super::Attributes;
use super::image::{Condition, StoredImage};
use super::oned::Oned;
use super::vm::Phase;
use crate::{DatastoreKind, Disk, HostCommand, Refusal, Volume};

/// Above the ids of any inventory.
const FIRST_ID: u32 = 100;

impl Oned {
    pub fn new_holding_id(&mut self) -> u32 {
        self.holdings_made += 1;
        FIRST_ID + self.holdings_made
    }

    /// A blank image that is ready, not persistent, and not stored yet.
    pub fn draft_image(&self, name: &str, owner: u32, datastore: u32, size_mib: u64) -> StoredImage {
        StoredImage {
            name: name.into(),
            owner,
            datastore,
            size_mib,
            is_persistent: false,
            condition: Condition::Ready,
            lacks_its_file: false,
            attributes: Attributes::default(),
            registered: self.unix_time(),
            backup: None,
        }
    }

    pub fn add_image(&mut self, image: StoredImage) -> u32 {
        let id = self.new_holding_id();
        self.images.insert(id, image);
        id
    }

    pub fn delete_image(&mut self, id: u32) {
        let disks = self.images.remove(&id).and_then(|image| image.backup).map(|backup| backup.disks);
        for (disk, _) in disks.unwrap_or_default() {
            self.storage.discard(Volume::InBackup { backup: id, disk });
        }
        self.storage.discard(Volume::Image(id));
    }

    pub(super) fn set_condition(&mut self, id: u32, condition: Condition) {
        self.images.entry(id).and_modify(|image| image.condition = condition);
    }

    /// The live VMs that have the image as a disk.
    pub fn users_of(&self, image: u32) -> Vec<VmId> {
        let users = self.vms().filter(|vm| vm.phase != Phase::DONE && vm.disks.iter().any(|disk| disk.image == image));
        users.map(|vm| vm.id).collect()
    }

    /// The number and the name of a stored image's state.
    pub fn image_state(&self, id: u32) -> (u8, &'static str) {
        let image = &self.images[&id];
        let is_used = !self.users_of(id).is_empty();
        let is_being_cloned = self.clones_under_way(id) > 0;
        match image.condition {
            Condition::Disabled => (3, "DISABLED"),
            Condition::Locked => (4, "LOCKED"),
            Condition::Error => (5, "ERROR"),
            Condition::Ready if image.is_persistent && is_used => (8, "USED"),
            Condition::Ready if image.is_persistent && is_being_cloned => (6, "CLONE"),
            Condition::Ready if is_used || is_being_cloned => (2, "USED"),
            Condition::Ready => (1, "READY"),
        }
    }

    /// The disks of a new VM.
    pub(super) fn acquire(&self, images: &[u32]) -> Result<Vec<Disk>, Refusal> {
        let acquire = |(index, &id): (usize, &u32)| {
            let Some(image) = self.images.get(&id) else {
                return Ok(Disk { image: id, persistent_mib: None, is_copied: false });
            };
            let obstacle = match self.image_state(id).1 {
                "USED" if image.is_persistent => "it is persistent and already in use".to_owned(),
                "READY" | "USED" => {
                    let is_shared = self.datastore(image.datastore).is_some_and(|ds| ds.kind == DatastoreKind::Shared);
                    let persistent_mib = image.is_persistent.then_some(image.size_mib);
                    return Ok(Disk { image: id, persistent_mib, is_copied: !(image.is_persistent && is_shared) });
                }
                state => format!("it is in state: {state}"),
            };
            Err(Refusal::Defective(format!("DISK {index}: Cannot acquire image {id}, {obstacle}")))
        };
        images.iter().enumerate().map(acquire).collect()
    }

    /// Puts a VM's persistent images in ERROR, also those that no datastore copies.
    pub(super) fn spoil_disks_of(&mut self, id: VmId) {
        for disk in self.record(id).disks.clone().iter().filter(|disk| disk.persistent_mib.is_some()) {
            self.set_condition(disk.image, Condition::Error);
        }
    }

    /// Says whether the VM runs, and has a smaller persistent disk in that place.
    pub fn grow_disk(&mut self, id: VmId, index: usize, size_mib: u64) -> bool {
        let phase = self.phase(id);
        let disks = &mut self.record(id).disks;
        let is_smaller = |disk: &&mut Disk| disk.persistent_mib.is_some_and(|mib| mib < size_mib);
        let Some(disk) = disks.get_mut(index).filter(is_smaller).filter(|_| phase == Phase::Running) else {
            return false;
        };
        disk.persistent_mib = Some(size_mib);
        let image = disk.image;
        self.images.entry(image).and_modify(|image| image.size_mib = size_mib);
        self.vm(id).into_iter().for_each(|vm| self.command(HostCommand::Reconfigure(vm.spec(&self.settings))));
        true
    }
}
