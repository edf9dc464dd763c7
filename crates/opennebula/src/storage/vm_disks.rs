//! What a VM's record says of its disks, and the calls that copy them while it runs.

use oneburst_model::VmId;
use oneburst_onegate::plain_message;
use serde_json::Value as Json;

use crate::oned::MERGE;
use crate::xml::{each, number, text};
use crate::{Cloud, Error, VmRecord};

/// The actions in a VM's history that end it through an EPILOG: terminate, terminate-hard, and `recover --retry`.
const ACTIONS_THAT_SAVE: [u32; 3] = [27, 28, 43];

/// OpenNebula's VM states, grouped by what a request to end the VM would do to its persistent disks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// It has never been on a host.
    Unplaced,
    Running,
    /// The guest has been asked to power off.
    PoweringOff,
    /// Powered off, suspended, stopped or undeployed. It stays so, and a terminate copies its disks back.
    Off,
    /// oned is copying its disks, and takes no terminate.
    Copying,
    /// Its first boot has failed, so nothing has written to its disks.
    NeverBooted,
    /// Any other failure. A terminate is taken as a delete, which discards the disks that its host has.
    Failed,
    /// Its host does not answer.
    Lost,
    /// On its way to another of these.
    Changing,
    Done,
}

#[derive(Clone, Debug)]
pub struct Disk {
    pub id: u32,
    pub image: u32,
    pub datastore: u32,
    /// The image's name when the VM was made.
    pub image_name: String,
    /// Its name in the guest, such as `vdb`.
    pub target: String,
    pub size_mib: u64,
    /// Whether the VM writes to a copy on its host, and not to the image.
    pub is_on_the_host: bool,
}

/// A scheduled action that backs the VM up.
#[derive(Clone, Debug)]
pub struct BackupSchedule {
    pub id: u32,
    pub every_hours: Option<u64>,
    /// When it last began a backup, in Unix time.
    pub last_run: Option<u64>,
    /// Why it could not begin one.
    pub refusal: Option<String>,
}

#[derive(Clone, Debug)]
pub struct VmDisks {
    pub vm: VmId,
    pub phase: Phase,
    /// In Unix time.
    pub created_at: u64,
    pub host: Option<String>,
    pub host_id: Option<u32>,
    /// The persistent ones.
    pub disks: Vec<Disk>,
    /// Whether it is done, and has ended with no copy back.
    pub was_deleted: bool,
    /// oned's last complaint, which outlasts its cause.
    pub error: Option<String>,
    pub backup_schedule: Option<BackupSchedule>,
    /// The id of its newest backup's image.
    pub last_backup: Option<u32>,
}

impl VmDisks {
    pub fn read(record: &Json) -> Self {
        let history = each(&record["HISTORY_RECORDS"]["HISTORY"]).last().unwrap_or(&Json::Null);
        let phase = phase_of(record, history);
        let is_persistent = |disk: &&Json| text(&disk["PERSISTENT"]).is_some_and(|it| it.eq_ignore_ascii_case("YES"));
        let is_a_backup = |action: &&Json| text(&action["ACTION"]) == Some("backup");
        let last_action: Option<u32> = number(&history["ACTION"]);
        Self {
            vm: VmId(number(&record["ID"]).unwrap_or(0)),
            phase,
            created_at: number(&record["STIME"]).unwrap_or(0),
            host: text(&history["HOSTNAME"]).map(str::to_owned),
            host_id: number(&history["HID"]),
            disks: each(&record["TEMPLATE"]["DISK"]).iter().filter(is_persistent).filter_map(Disk::read).collect(),
            was_deleted: phase == Phase::Done && last_action.is_some_and(|action| !ACTIONS_THAT_SAVE.contains(&action)),
            error: text(&record["USER_TEMPLATE"]["ERROR"]).map(plain_message),
            backup_schedule: each(&record["TEMPLATE"]["SCHED_ACTION"]).iter().find(is_a_backup).and_then(schedule),
            last_backup: each(&record["BACKUPS"]["BACKUP_IDS"]["ID"]).iter().filter_map(number).max(),
        }
    }

    /// Whether the host has newer data than the images.
    pub fn are_on_the_host(&self) -> bool {
        self.disks.iter().any(|disk| disk.is_on_the_host)
    }

    /// How much is copied when the VM starts or ends.
    pub fn mib_on_the_host(&self) -> u64 {
        self.disks.iter().filter(|disk| disk.is_on_the_host).map(|disk| disk.size_mib).sum()
    }

    pub fn with_target(&self, target: &str) -> Option<&Disk> {
        self.disks.iter().find(|disk| disk.target == target)
    }
}

impl Disk {
    fn read(disk: &Json) -> Option<Self> {
        Some(Self {
            id: number(&disk["DISK_ID"])?,
            image: number(&disk["IMAGE_ID"]).unwrap_or(0),
            datastore: number(&disk["DATASTORE_ID"]).unwrap_or(0),
            image_name: text(&disk["IMAGE"]).unwrap_or_default().to_owned(),
            target: text(&disk["TARGET"]).unwrap_or_default().to_owned(),
            size_mib: number(&disk["SIZE"]).unwrap_or(0),
            is_on_the_host: text(&disk["LN_TARGET"]).is_some_and(|target| target.eq_ignore_ascii_case("SYSTEM")),
        })
    }
}

fn schedule(action: &Json) -> Option<BackupSchedule> {
    const HOURLY: u8 = 3;
    Some(BackupSchedule {
        id: number(&action["ID"])?,
        every_hours: if number(&action["REPEAT"]) == Some(HOURLY) { number(&action["DAYS"]) } else { None },
        last_run: number(&action["DONE"]).filter(|time| *time > 0),
        refusal: text(&action["MESSAGE"]).map(plain_message),
    })
}

fn phase_of(record: &Json, history: &Json) -> Phase {
    // A VM that has run can come back to the states of a first boot, but only with a further record in its history.
    let is_first_placement = number(&history["SEQ"]).unwrap_or(0) == 0;
    let has_reported = text(&record["USER_TEMPLATE"]["READY"]).is_some();
    match (number(&record["STATE"]).unwrap_or(-1), number(&record["LCM_STATE"]).unwrap_or(-1)) {
        (0..=2 | 10 | 11, _) if !history.is_object() => Phase::Unplaced,
        (4 | 5 | 8 | 9, _) => Phase::Off,
        (6, _) => Phase::Done,
        (3, 3) => Phase::Running,
        (3, 18) => Phase::PoweringOff,
        (3, 16) => Phase::Lost,
        // Every PROLOG and EPILOG, `disk-saveas`, and a backup.
        (3, 1 | 8..=11 | 26..=28 | 30 | 31 | 43 | 45 | 60 | 67..=70) => Phase::Copying,
        (3, 36 | 39) if is_first_placement && !has_reported => Phase::NeverBooted,
        (3, 36..=42 | 44 | 46..=50 | 61) => Phase::Failed,
        _ => Phase::Changing,
    }
}

impl VmRecord {
    pub fn disks(&self) -> VmDisks {
        VmDisks::read(self.tree())
    }
}

impl Cloud {
    /// Starts to copy a disk into a new image of its datastore, and returns that image's id.
    pub async fn save_disk_as(&self, vm: VmId, disk: u32, name: &str) -> Result<u32, Error> {
        let (same_type, no_snapshot) = ("", -1);
        self.create("copy a disk", "one.vm.disksaveas", (vm.0 as i32, disk as i32, name, same_type, no_snapshot)).await
    }

    /// `text` has the VM's `BACKUP_CONFIG`.
    pub async fn configure_backups(&self, vm: VmId, text: String) -> Result<(), Error> {
        self.command("configure backups", "one.vm.updateconf", (vm.0 as i32, text, MERGE)).await
    }

    /// `text` has a `SCHED_ACTION`.
    pub async fn schedule_action(&self, vm: VmId, text: String) -> Result<(), Error> {
        self.command("schedule backups", "one.vm.schedadd", (vm.0 as i32, text)).await
    }

    pub async fn delete_scheduled_action(&self, vm: VmId, action: u32) -> Result<(), Error> {
        self.command("change the schedule of backups", "one.vm.scheddelete", (vm.0 as i32, action as i32)).await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn phase(state: u8, lcm_state: u8, placements: Option<u8>) -> Phase {
        let history = placements.map(|seq| json!({ "HISTORY": { "SEQ": seq.to_string() } }));
        let record =
            json!({ "STATE": state.to_string(), "LCM_STATE": lcm_state.to_string(), "HISTORY_RECORDS": history });
        VmDisks::read(&record).phase
    }

    #[test]
    fn every_state_in_which_a_terminate_deletes_is_a_failure_unless_the_vm_has_never_run() {
        for lcm_state in [36, 37, 38, 39, 40, 41, 42, 44, 46, 47, 48, 49, 50, 61] {
            assert_eq!(phase(3, lcm_state, Some(1)), Phase::Failed, "{lcm_state}");
            let at_first = if [36, 39].contains(&lcm_state) { Phase::NeverBooted } else { Phase::Failed };
            assert_eq!(phase(3, lcm_state, Some(0)), at_first, "{lcm_state}");
        }
    }

    #[test]
    fn a_vm_that_waits_for_a_host_again_after_an_undeploy_is_not_taken_for_a_new_one() {
        assert_eq!([phase(1, 0, None), phase(1, 0, Some(0))], [Phase::Unplaced, Phase::Changing]);
    }
}
