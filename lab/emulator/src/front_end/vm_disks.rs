//! oned's calls that save a VM's disks, or lose them.

use dxr::Value;
use oneburst_model::VmId;

use super::codes::{ACTION, INTERNAL, NO_EXISTS, not_authorized};
use super::vms::parse;
use super::{Account, FrontEnd, Rejection};
use crate::{DatastoreKind, Refusal, VmAction};

/// The operations of `one.vm.recover`.
const RETRY: i32 = 2;
const DELETE: i32 = 3;

impl FrontEnd {
    /// `None` if it is no such call.
    pub(super) fn carry_out_on_vm_disks(
        &self,
        caller: &Account,
        method: &str,
        arguments: &[Value],
    ) -> Option<Result<Value, Rejection>> {
        use Value::{Boolean, Integer, String as Text};
        let [Integer(id), arguments @ ..] = arguments else { return None };
        let id = VmId(*id as u32);
        let done = match (method, arguments) {
            ("one.vm.recover", [Integer(operation @ (RETRY | DELETE))]) => self.recover_vm(caller, id, *operation),
            ("one.vm.diskresize", [Integer(disk), Text(size)]) => self.grow_disk(caller, id, *disk as usize, size),
            ("one.vm.disksaveas", [Integer(disk), Text(name), Text(_), Integer(-1)]) => {
                self.save_disk(caller, id, *disk as usize, name)
            }
            ("one.vm.backup", [Integer(datastore), Boolean(_)]) => self.back_up(caller, id, *datastore),
            ("one.vm.schedadd", [Text(text)]) => self.schedule_backup(caller, id, text),
            ("one.vm.scheddelete", [Integer(action)]) => self.unschedule_backup(caller, id, *action as u32),
            _ => return None,
        };
        Some(done.map(|id| Integer(id as i32)))
    }

    fn require_administrator(&self, caller: &Account, id: VmId) -> Result<(), Rejection> {
        self.authorize(caller, "USE", id)?;
        if caller.is_administrator() { Ok(()) } else { Err(not_authorized(caller, &format!("ADMIN VM [{id}]"))) }
    }

    fn recover_vm(&self, caller: &Account, id: VmId, operation: i32) -> Result<u32, Rejection> {
        self.require_administrator(caller, id)?;
        let done = if operation == RETRY { self.emulator.act(id, VmAction::Retry) } else { self.emulator.vanish(id) };
        match done {
            // oned refuses a retry only outside the state ACTIVE, and otherwise does nothing.
            Err(Refusal::WrongState { state, .. }) if !self.emulator.read(|model| model.oned.is_active(id)) => {
                Err(Rejection::new(ACTION, format!("Could not perform a retry on VM {id}, wrong state {state}.")))
            }
            _ => Ok(id.0),
        }
    }

    fn grow_disk(&self, caller: &Account, id: VmId, disk: usize, size: &str) -> Result<u32, Rejection> {
        self.authorize(caller, "MANAGE", id)?;
        if self.emulator.change(|model| model.oned.grow_disk(id, disk, size.parse().unwrap_or(0))) {
            return Ok(id.0);
        }
        Err(Rejection::new(ACTION, "New disk size has to be greater than current one, in a running state"))
    }

    fn save_disk(&self, caller: &Account, id: VmId, index: usize, name: &str) -> Result<u32, Rejection> {
        self.authorize(caller, "MANAGE", id)?;
        let wrong_state = || Rejection::new(INTERNAL, "VM has to be RUNNING, POWEROFF or SUSPENDED to save disks.");
        let (disk, size_mib) = self.emulator.read(|model| {
            let vm = model.oned.vm(id).ok().filter(|_| model.oned.can_save_a_disk(id)).ok_or_else(wrong_state)?;
            let disk =
                vm.disks.get(index).ok_or_else(|| Rejection::new(INTERNAL, "Cannot use DISK. DISK does not exist."))?;
            Ok((*disk, model.oned.size_of(disk)))
        })?;
        let mut image = self.draft_image(caller, name, self.datastore_of(disk.image), size_mib)?;
        for (key, value) in [("SAVED_IMAGE_ID", disk.image), ("SAVED_DISK_ID", index as u32), ("SAVED_VM_ID", id.0)] {
            image.attributes.set(key, &value.to_string());
        }
        self.emulator.change(|model| {
            if model.oned.can_save_a_disk(id) { Ok(model.oned.save_disk(id, disk, image)) } else { Err(wrong_state()) }
        })
    }

    fn back_up(&self, caller: &Account, id: VmId, datastore: i32) -> Result<u32, Rejection> {
        if self.datastore(datastore)?.kind != DatastoreKind::Backup {
            return Err(Rejection::new(ACTION, "Datastore needs to be of type BACKUP"));
        }
        self.require_administrator(caller, id)?;
        let begun = self.emulator.change(|model| model.oned.begin_backup(id, datastore as u32));
        begun.map(|()| id.0).map_err(|reason| Rejection::new(INTERNAL, reason))
    }

    fn schedule_backup(&self, caller: &Account, id: VmId, text: &str) -> Result<u32, Rejection> {
        self.authorize(caller, "MANAGE", id)?;
        let fields = parse(text)?.vectors("SCHED_ACTION").next().cloned();
        let fields = fields.ok_or_else(|| Rejection::new(ACTION, "No SCHED_ACTION attribute in template"))?;
        self.emulator
            .change(|model| model.oned.schedule_backup(id, fields))
            .map_err(|reason| Rejection::new(ACTION, reason))
    }

    fn unschedule_backup(&self, caller: &Account, id: VmId, action: u32) -> Result<u32, Rejection> {
        self.authorize(caller, "MANAGE", id)?;
        let is_removed = self.emulator.change(|model| {
            let actions = &mut model.oned.scheduled_backups;
            actions.get(&action).is_some_and(|scheduled| scheduled.vm == id) && actions.remove(&action).is_some()
        });
        if !is_removed {
            return Err(Rejection::new(NO_EXISTS, format!("Error getting scheduled action [{action}].")));
        }
        Ok(id.0)
    }
}
