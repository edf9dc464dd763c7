//! OpenNebula's own backups of a VM: full ones, on request or by a scheduled action.

use std::time::Duration;

use oneburst_model::VmId;
use tokio::time::Instant;

use super::image::{Backup, StoredImage};
use super::oned::Oned;
use super::task::{Fields, ScheduledBackup, Task};
use super::vm::{Phase, Rest};
use crate::{DatastoreKind, Disk, Volume};

/// oned's timer, at which it tries a scheduled action again that could not begin.
const RETRY_INTERVAL: Duration = Duration::from_secs(15);
/// The value of `REPEAT` for which `DAYS` is a number of hours.
const HOURLY: &str = "3";

impl Oned {
    /// The index of each disk that a backup of the VM takes, and that disk.
    fn disks_to_back_up(&self, id: VmId) -> Vec<(usize, Disk)> {
        let Ok(vm) = self.vm(id) else { return Vec::new() };
        let chosen = vm.backup_config.get("DISK_IDS").filter(|ids| !ids.is_empty());
        let is_chosen = |index: usize| chosen.is_none_or(|ids| ids.split(',').any(|id| id.trim().parse() == Ok(index)));
        vm.disks.iter().copied().enumerate().filter(|(index, _)| is_chosen(*index)).collect()
    }

    /// Merges fields into a VM's `BACKUP_CONFIG`.
    pub fn configure_backups(&mut self, id: VmId, fields: Fields) {
        self.record(id).backup_config.extend(fields);
    }

    /// The error is oned's reason.
    pub fn begin_backup(&mut self, id: VmId, datastore: u32) -> Result<(), String> {
        let size_mib = self.disks_to_back_up(id).iter().map(|(_, disk)| self.size_of(disk)).sum();
        let target = self.datastore(datastore).ok_or_else(|| format!("Error getting datastore [{datastore}]."))?;
        let phase = self.phase(id);
        if target.kind != DatastoreKind::Backup {
            return Err("Datastore needs to be of type BACKUP".into());
        } else if target.free_mib < size_mib {
            return Err("Not enough free space on target datastore".into());
        } else if !matches!(phase, Phase::Running | Phase::At(Rest::Poweroff)) {
            return Err(format!("Could not create a new backup for VM {id}, wrong state {}.", phase.on_the_wire().2));
        }
        self.enter(id, Phase::BackingUp(phase.rest()), None);
        self.begin_copy(Task::Backup { vm: id, datastore }, size_mib, Duration::ZERO);
        Ok(())
    }

    /// The image ids of a VM's backups, oldest first.
    pub fn backups_of(&self, id: VmId) -> Vec<u32> {
        let is_its_own = |image: &StoredImage| image.backup.as_ref().is_some_and(|backup| backup.vm == id);
        self.images.iter().filter(|(_, image)| is_its_own(image)).map(|(id, _)| *id).collect()
    }

    /// A backup has no image until it is whole. Those beyond `KEEP_LAST` then go.
    pub(super) fn store_backup(&mut self, id: VmId, datastore: u32) -> Result<(), String> {
        let backup_id = self.new_holding_id();
        let mut disks = Vec::new();
        for (index, disk) in self.disks_to_back_up(id) {
            self.storage.copy(disk.volume(id), Volume::InBackup { backup: backup_id, disk: index })?;
            disks.push((index, self.size_of(&disk)));
        }
        let owner = self.record(id).owner;
        let config = self.record(id).backup_config.clone();
        let size_mib = disks.iter().map(|(_, mib)| mib).sum();
        let backup = Backup { vm: id, disks, is_partial: config.get("DISK_IDS").is_some_and(|ids| !ids.is_empty()) };
        let mut image = self.draft_image(&format!("{id} backup {backup_id}"), owner, datastore, size_mib);
        image.attributes.set("VM_ID", &id.to_string());
        self.images.insert(backup_id, StoredImage { is_persistent: true, backup: Some(backup), ..image });

        let keep = config.get("KEEP_LAST").and_then(|count| count.parse().ok()).filter(|count| *count > 0);
        for old in self.backups_of(id).into_iter().rev().skip(keep.unwrap_or(usize::MAX)) {
            self.delete_image(old);
        }
        Ok(())
    }

    /// Takes a `SCHED_ACTION`, and returns its id or oned's reason to refuse it.
    pub fn schedule_backup(&mut self, id: VmId, mut fields: Fields) -> Result<u32, String> {
        match fields.get("ACTION").map(String::as_str) {
            Some("backup") => {}
            Some(other) => return Err(format!("{other} is not supported.")),
            None => return Err("No ACTION in template for Scheduled Action.".into()),
        }
        if fields.get("REPEAT").is_some_and(|repeat| repeat != "-1") && !fields.contains_key("DAYS") {
            return Err("Repeat set, but DAYS are empty".into());
        }
        let typed = fields.get("TIME").cloned().unwrap_or_default();
        let time: u64 =
            typed.parse().map_err(|_| format!("Unable to parse the time value or value is empty: {typed}"))?;
        let time = if typed.starts_with('+') { time + self.epoch + self.record(id).created.as_secs() } else { time };
        let due = Some(self.now + Duration::from_secs(time.saturating_sub(self.unix_time())));

        let action = self.actions_made;
        self.actions_made += 1;
        let numbers = [("ID", action.into()), ("TIME", time as i64), ("DONE", -1)];
        fields.extend(numbers.map(|(key, value)| (key.to_owned(), value.to_string())));
        self.scheduled_backups.insert(action, ScheduledBackup { vm: id, fields, due });
        Ok(action)
    }

    pub(super) fn next_scheduled_backup(&self) -> Option<Instant> {
        self.scheduled_backups.values().filter_map(|action| action.due).min()
    }

    /// Makes every scheduled backup that is still to come due at once.
    pub fn hasten_backups(&mut self) {
        for action in self.scheduled_backups.values_mut() {
            action.due = action.due.and(Some(self.now));
        }
        self.begin_due_backups();
    }

    /// oned runs them as its administrator, whoever has scheduled them.
    pub(super) fn begin_due_backups(&mut self) {
        let now = self.now;
        let due = self.scheduled_backups.iter().filter(|(_, action)| action.due.is_some_and(|due| due <= now));
        let due: Vec<_> = due.map(|(id, action)| (*id, action.vm, action.fields.clone())).collect();
        for (id, vm, mut fields) in due {
            let datastore = fields.get("ARGS").and_then(|args| args.split(',').next()?.trim().parse().ok());
            let begun = datastore.ok_or_else(|| "Missing or malformed ARGS for: backup.".to_owned());
            let begun = begun.and_then(|datastore| self.begin_backup(vm, datastore));
            let pause = if begun.is_ok() { period(&fields) } else { Some(RETRY_INTERVAL) };
            if begun.is_ok() {
                fields.insert("DONE".into(), self.unix_time().to_string());
                fields.extend(pause.map(|pause| ("TIME".into(), (self.unix_time() + pause.as_secs()).to_string())));
            }
            fields.insert("MESSAGE".into(), begun.err().unwrap_or_default());
            self.scheduled_backups.insert(id, ScheduledBackup { vm, fields, due: pause.map(|pause| now + pause) });
        }
    }
}

/// An action that repeats on certain days is taken to repeat on all of them.
fn period(fields: &Fields) -> Option<Duration> {
    let hours = match fields.get("REPEAT")?.as_str() {
        "-1" => return None,
        HOURLY => fields.get("DAYS")?.parse().ok().filter(|hours| *hours > 0)?,
        _ => 24,
    };
    Some(Duration::from_secs(3600 * hours))
}
