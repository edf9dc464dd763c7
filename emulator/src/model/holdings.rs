//! What users make beside VMs, and what outlives those: persistent images and reservations of addresses.

use oneburst_model::VmId;

use super::oned::Oned;
use super::vm::Phase;
use crate::{Disk, HostCommand, Refusal};

/// Above the ids of any inventory.
const FIRST_ID: u32 = 100;

impl Oned {
    pub fn new_holding_id(&mut self) -> u32 {
        self.holdings_made += 1;
        FIRST_ID + self.holdings_made
    }

    pub fn holder_of(&self, image: u32) -> Option<VmId> {
        self.vms().find(|vm| vm.phase != Phase::DONE && vm.disks.iter().any(|disk| disk.image == image)).map(|vm| vm.id)
    }

    pub(super) fn acquire(&self, images: &[u32]) -> Result<Vec<Disk>, Refusal> {
        let acquire = |(index, image): (usize, &u32)| {
            let datablock = self.datablocks.get(image);
            let obstacle = match datablock {
                Some(_) if self.holder_of(*image).is_some() => "it is persistent and already in use",
                Some(datablock) if datablock.is_in_error => "it is in state: ERROR",
                _ => return Ok(Disk { image: *image, persistent_mib: datablock.map(|it| it.size_mib) }),
            };
            Err(Refusal::Defective(format!("DISK {index}: Cannot acquire image {image}, {obstacle}")))
        };
        images.iter().enumerate().map(acquire).collect()
    }

    pub(super) fn spoil_disks_of(&mut self, id: VmId) {
        for disk in self.record(id).disks.clone() {
            self.datablocks.entry(disk.image).and_modify(|datablock| datablock.is_in_error = true);
        }
    }

    /// Says whether the VM runs, and has a smaller persistent disk in that place.
    pub fn grow_disk(&mut self, id: VmId, index: usize, size_mib: u64) -> bool {
        let (phase, disks) = (self.phase(id), &mut self.record(id).disks);
        let is_smaller = |disk: &&mut Disk| disk.persistent_mib.is_some_and(|mib| mib < size_mib);
        let Some(disk) = disks.get_mut(index).filter(is_smaller).filter(|_| phase == Phase::Running) else {
            return false;
        };
        disk.persistent_mib = Some(size_mib);
        let image = disk.image;
        self.datablocks.entry(image).and_modify(|datablock| datablock.size_mib = size_mib);
        self.vm(id).into_iter().for_each(|vm| self.command(HostCommand::Reconfigure(vm.spec(&self.settings))));
        true
    }
}
