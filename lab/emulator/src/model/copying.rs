//! Copies of disks: to a host before a boot, back after a shutdown, and into new images. Each takes time and can fail.

use std::time::Duration;

use oneburst_model::VmId;
use tokio::time::Instant;

use super::image::{Condition, StoredImage};
use super::oned::Oned;
use super::task::{DiskCopy, Task};
use super::vm::{Phase, Rest};
use crate::{Disk, Fault, Volume};

/// What a disk of an image from the inventory counts as.
const BOOT_DISK_MIB: u64 = 4096;

impl Oned {
    pub fn size_of(&self, disk: &Disk) -> u64 {
        self.images.get(&disk.image).map_or(BOOT_DISK_MIB, |image| image.size_mib)
    }

    pub(super) fn begin_copy(&mut self, task: Task, size_mib: u64, overhead: Duration) {
        let time = self.settings.copy_time_per_gib.mul_f64(size_mib as f64 / 1024.0);
        self.copies.push(DiskCopy { task, ends: self.now + overhead + time });
    }

    fn copied_disks(&self, id: VmId) -> Vec<Disk> {
        self.vm(id).into_iter().flat_map(|vm| &vm.disks).filter(|disk| disk.is_copied).copied().collect()
    }

    fn disks_to_copy_back(&self, id: VmId) -> Vec<Disk> {
        self.copied_disks(id).into_iter().filter(|disk| disk.persistent_mib.is_some()).collect()
    }

    /// Copies a VM's disks to its host, and then boots it. With nothing that could take time or fail, it boots at once.
    pub(super) fn begin_prolog(&mut self, id: VmId) {
        let size_mib = self.copied_disks(id).iter().map(|disk| self.size_of(disk)).sum();
        let has_a_fault = self.affects(Fault::SlowCopy, id) || self.affects(Fault::CopyFails, id);
        if size_mib == 0 && self.settings.prolog_time.is_zero() && !has_a_fault {
            return self.boot(id);
        }
        let now = self.unix_time();
        let vm = self.record(id);
        vm.prolog = [now, 0];
        let phase = Phase::Prolog(vm.left_host_as);
        self.enter(id, phase, None);
        self.begin_copy(Task::Prolog(id), size_mib, self.settings.prolog_time);
    }

    /// Brings a VM whose guest has stopped to rest, through an epilog if its data must leave the host.
    pub(super) fn come_to_rest(&mut self, id: VmId, goal: Rest) {
        let size_mib = self.disks_to_copy_back(id).iter().map(|disk| self.size_of(disk)).sum();
        if size_mib == 0 || matches!(goal, Rest::Poweroff | Rest::Suspended) {
            return self.enter(id, Phase::At(goal), None);
        }
        self.record(id).epilog = [self.unix_time(), 0];
        self.enter(id, Phase::Epilog(goal), None);
        self.begin_copy(Task::Epilog(id), size_mib, Duration::ZERO);
    }

    pub(super) fn has_disks_to_copy_back(&self, id: VmId) -> bool {
        !self.disks_to_copy_back(id).is_empty()
    }

    /// Deletes what the host has of a VM that is DONE, whether or not it was copied back.
    pub(super) fn discard_host_copies(&self, id: VmId) {
        self.copied_disks(id).iter().for_each(|disk| self.storage.discard(disk.volume(id)));
    }

    /// Stores an image, which is LOCKED until it has the contents of `from`.
    pub fn fill_image(&mut self, image: StoredImage, from: Volume, vm: Option<VmId>) -> u32 {
        let size_mib = image.size_mib;
        let image = self.add_image(StoredImage { condition: Condition::Locked, ..image });
        self.begin_copy(Task::FillImage { image, from, vm }, size_mib, Duration::ZERO);
        image
    }

    pub fn can_save_a_disk(&self, id: VmId) -> bool {
        matches!(self.phase(id), Phase::Running | Phase::At(_)) && self.phase(id) != Phase::DONE
    }

    /// `one.vm.disksaveas`, for a VM that [`can_save_a_disk`](Self::can_save_a_disk).
    pub fn save_disk(&mut self, id: VmId, disk: Disk, image: StoredImage) -> u32 {
        self.enter(id, Phase::SavingDisk(self.phase(id).rest()), None);
        self.fill_image(image, disk.volume(id), Some(id))
    }

    pub fn clones_under_way(&self, id: u32) -> usize {
        let is_a_clone = |task| matches!(task, Task::FillImage { from, vm: None, .. } if from == Volume::Image(id));
        self.copies.iter().filter(|copy| is_a_clone(copy.task)).count()
    }

    /// Breaks off a VM's copy, if it has one, as a failure.
    pub(super) fn cancel_copy(&mut self, id: VmId) {
        if let Some(index) = self.copies.iter().position(|copy| copy.task.vm() == Some(id)) {
            let task = self.copies.remove(index).task;
            self.fail_copy(task, "the copy was broken off");
        }
    }

    fn strikes(&self, fault: Fault, task: Task) -> bool {
        task.vm().map_or_else(|| self.faults.affects(fault, ""), |vm| self.affects(fault, vm))
    }

    pub(super) fn next_end_of_a_copy(&self) -> Option<Instant> {
        self.copies.iter().filter(|copy| !self.strikes(Fault::SlowCopy, copy.task)).map(|copy| copy.ends).min()
    }

    pub(super) fn end_due_copies(&mut self) {
        while let Some(index) =
            self.copies.iter().position(|copy| copy.ends <= self.now && !self.strikes(Fault::SlowCopy, copy.task))
        {
            let task = self.copies.remove(index).task;
            let fault = if let Task::Epilog(_) = task { Fault::CopyBackFails } else { Fault::CopyFails };
            if self.strikes(fault, task) {
                self.fail_copy(task, "No space left on device");
            } else if let Err(reason) = self.complete_copy(task) {
                self.fail_copy(task, &reason);
            }
        }
    }

    fn complete_copy(&mut self, task: Task) -> Result<(), String> {
        match task {
            Task::Prolog(id) => {
                // The disks of a stopped or undeployed VM come from the front-end, as they were when they left the host.
                if self.record(id).left_host_as.is_none() {
                    for disk in self.copied_disks(id) {
                        self.storage.copy(Volume::Image(disk.image), disk.volume(id))?;
                    }
                }
                self.record(id).prolog[1] = self.unix_time();
                self.boot(id);
            }
            Task::Epilog(id) => {
                self.record(id).epilog[1] = self.unix_time();
                match self.phase(id) {
                    Phase::Epilog(Rest::Done) => {
                        for disk in self.disks_to_copy_back(id) {
                            self.storage.transfer(disk.volume(id), Volume::Image(disk.image))?;
                        }
                        self.finish(id);
                        self.free_leases(id);
                    }
                    Phase::Epilog(goal) => self.enter(id, Phase::At(goal), None),
                    _ => {}
                }
            }
            Task::FillImage { image, from, vm } => {
                if self.images.contains_key(&image) {
                    self.storage.copy(from, Volume::Image(image))?;
                    self.set_condition(image, Condition::Ready);
                }
                vm.into_iter().for_each(|vm| self.return_from_copy(vm));
            }
            Task::Backup { vm, datastore } => {
                self.store_backup(vm, datastore)?;
                self.return_from_copy(vm);
            }
        }
        Ok(())
    }

    fn fail_copy(&mut self, task: Task, reason: &str) {
        if let Task::FillImage { image, vm, .. } = task {
            self.images.entry(image).and_modify(|image| image.lacks_its_file = vm.is_some());
            self.set_condition(image, Condition::Error);
        }
        let Some(id) = task.vm() else { return };
        self.record(id).attributes.set_dated("ERROR", &format!("Error executing image transfer script: {reason}"));
        match self.phase(id) {
            Phase::Prolog(origin) => self.enter(id, Phase::PrologFailure(origin), None),
            Phase::Epilog(goal) => self.enter(id, Phase::EpilogFailure(goal), None),
            _ => self.return_from_copy(id),
        }
    }

    fn return_from_copy(&mut self, id: VmId) {
        if let Phase::SavingDisk(rest) | Phase::BackingUp(rest) = self.phase(id) {
            self.enter(id, rest.map_or(Phase::Running, Phase::At), None);
        }
    }
}
