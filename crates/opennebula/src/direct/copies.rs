//! Copies of the data disks, for a datastore that leaves the only current data on the controller's host.
//!
//! A copy is one of OpenNebula's backups of the controller, or a pair of images that the controller has saved.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use oneburst_model::{Time, VmId};
use serde_json::{Map, Value as Json, json};

use crate::direct::data_disks::{DataDisks, ROLES};
use crate::template_text::render;
use crate::{Cloud, Datastore, DatastoreKind, Error, Image, ImageState, VmDisks};

/// A controller's first copy waits this long, since oned takes no change to a VM while it copies.
pub const FIRST_COPY_AFTER: Duration = Duration::from_secs(600);
/// Backups are compressed, so one more than the newest is kept. A saved pair takes as much quota as the disks.
const BACKUPS_KEPT: usize = 2;

#[derive(Clone, Debug, PartialEq)]
pub struct DataCopy {
    pub made_at: Time,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// The ids of the two images.
    Saved([u32; 2]),
    /// The id of the backup's image, and those of the two disks in it.
    Backup { image: u32, disks: [u32; 2] },
}

impl DataCopy {
    pub fn images(&self) -> &[u32] {
        match &self.source {
            Source::Saved(images) => images,
            Source::Backup { image, .. } => std::slice::from_ref(image),
        }
    }
}

/// All of a cluster's copies.
#[derive(Default)]
pub struct Copies {
    /// Oldest first.
    whole: Vec<DataCopy>,
    /// The images of copies that have failed or were cut off.
    remains: Vec<Image>,
}

impl Copies {
    pub async fn list(disks: DataDisks<'_>) -> Result<Self, Error> {
        let images = disks.cloud.own_images(disks.user).await?;
        let mut copies = Self::default();
        copies.add_saved(disks, &images);
        copies.add_backups(disks, &images).await?;
        copies.whole.sort_by_key(|copy| (copy.made_at, copy.images()[0]));
        Ok(copies)
    }

    pub fn newest(&self) -> Option<&DataCopy> {
        self.whole.last()
    }

    pub fn images(&self) -> impl Iterator<Item = u32> {
        self.whole.iter().flat_map(DataCopy::images).copied().chain(self.remains.iter().map(|image| image.id))
    }

    /// Deletes what a newer whole copy has made needless, and what is left of failed ones. None may be under way.
    pub async fn prune(&self, cloud: &Cloud) -> Result<(), Error> {
        let newest_is_a_backup = matches!(self.newest(), Some(DataCopy { source: Source::Backup { .. }, .. }));
        let kept = if newest_is_a_backup { BACKUPS_KEPT } else { 1 };
        let outdated = self.whole.iter().rev().skip(kept).flat_map(DataCopy::images);
        for image in outdated {
            cloud.delete_image(*image, ImageState::Ready).await?;
        }
        for image in &self.remains {
            cloud.delete_image(image.id, image.state).await?;
        }
        Ok(())
    }

    fn add_saved(&mut self, disks: DataDisks<'_>, images: &[Image]) {
        let mut pairs: BTreeMap<&str, [Option<&Image>; 2]> = BTreeMap::new();
        for (index, role) in ROLES.into_iter().enumerate() {
            let prefix = saved_prefix(disks, role);
            for image in images {
                if let Some(stamp) = image.name.strip_prefix(&prefix) {
                    pairs.entry(stamp).or_default()[index] = Some(image);
                }
            }
        }
        for pair in pairs.into_values() {
            match pair {
                [Some(state), Some(home)] if is_whole(state) && is_whole(home) => self.whole.push(DataCopy {
                    made_at: Time::from_secs(state.registered_at),
                    source: Source::Saved([state.id, home.id]),
                }),
                _ => self.remains.extend(pair.into_iter().flatten().filter(|it| has_settled(it)).cloned()),
            }
        }
    }

    /// A backup names only its VM, whose record outlasts it and says whether it had the cluster's disks.
    async fn add_backups(&mut self, disks: DataDisks<'_>, images: &[Image]) -> Result<(), Error> {
        let mut by_vm: BTreeMap<u32, Vec<&Image>> = BTreeMap::new();
        for image in images.iter().filter(|image| image.is_backup && image.state == ImageState::Ready) {
            if let Some(vm) = image.attribute("VM_ID").and_then(|id| id.parse().ok()) {
                by_vm.entry(vm).or_default().push(image);
            }
        }
        for (vm, backups) in by_vm {
            let vm = match disks.cloud.vm_record(VmId(vm)).await {
                // The cloud's administrator has purged it.
                Err(Error::Refused { .. }) => continue,
                record => record?.disks(),
            };
            let disk_for = |role| vm.disks.iter().find(|disk| disks.is_for_role(&disk.image_name, role));
            if let [Some(state), Some(home)] = ROLES.map(disk_for) {
                self.whole.extend(backups.into_iter().map(|image| DataCopy {
                    made_at: Time::from_secs(image.registered_at),
                    source: Source::Backup { image: image.id, disks: [state.id, home.id] },
                }));
            }
        }
        Ok(())
    }
}

fn is_whole(image: &Image) -> bool {
    matches!(image.state, ImageState::Ready | ImageState::InUse)
}

fn has_settled(image: &Image) -> bool {
    matches!(image.state, ImageState::Ready | ImageState::Error)
}

fn saved_prefix(disks: DataDisks<'_>, role: &str) -> String {
    disks.name_of(&format!("{role}, copy of ")).trim_end_matches(')').to_owned()
}

/// The name for a disk's copy. Both of a pair have the same `time`.
pub fn saved_name(disks: DataDisks<'_>, role: &str, time: Time) -> String {
    // oned allows no colon in a name.
    format!("{}{})", saved_prefix(disks, role), in_utc(time).replace(':', "."))
}

pub fn in_utc(time: Time) -> String {
    let text = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.secs())).to_string();
    text.replace('T', " ").replace('Z', " UTC")
}

/// Where the account may keep backups: of several such datastores, the one with the most room.
pub fn backup_datastore(datastores: &[Datastore]) -> Option<&Datastore> {
    datastores.iter().filter(|it| it.kind == DatastoreKind::Backup).max_by_key(|it| it.free_mib)
}

/// oned repeats an action by whole hours.
pub fn backup_hours(every: Duration) -> u64 {
    every.as_secs().div_ceil(3600).max(1)
}

/// The attributes that have oned back a VM up. An ordinary user may schedule backups, and may not start one.
pub fn backup_attributes(datastore: u32, every: Duration) -> Map<String, Json> {
    const HOURLY: &str = "3";
    const NEVER_ENDS: &str = "0";
    let configuration = json!({ "MODE": "FULL", "KEEP_LAST": BACKUPS_KEPT.to_string(), "FS_FREEZE": "AGENT" });
    let action = json!({
        "ACTION": "backup", "ARGS": datastore.to_string(), "TIME": format!("+{}", FIRST_COPY_AFTER.as_secs()),
        "REPEAT": HOURLY, "DAYS": backup_hours(every).to_string(), "END_TYPE": NEVER_ENDS,
    });
    Map::from_iter([("BACKUP_CONFIG".to_owned(), configuration), ("SCHED_ACTION".to_owned(), action)])
}

/// Gives a running VM those attributes, unless it has them. Says whether it has changed anything.
pub async fn schedule_backups(cloud: &Cloud, vm: &VmDisks, datastore: u32, every: Duration) -> Result<bool, Error> {
    match &vm.backup_schedule {
        // One that does not go by hours is the administrator's own.
        Some(schedule) if schedule.every_hours.is_none_or(|hours| hours == backup_hours(every)) => return Ok(false),
        Some(schedule) => cloud.delete_scheduled_action(vm.vm, schedule.id).await?,
        None => {}
    }
    let attributes = backup_attributes(datastore, every);
    let text_of = |key: &str| render([(key, &attributes[key])]);
    cloud.configure_backups(vm.vm, text_of("BACKUP_CONFIG")).await?;
    cloud.schedule_action(vm.vm, text_of("SCHED_ACTION")).await?;
    Ok(true)
}
