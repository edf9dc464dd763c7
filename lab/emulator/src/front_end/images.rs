//! oned's calls for images. Only those that users have made can be changed.

use dxr::Value;
use serde_json::{Value as Json, json};

use super::codes::{ACTION, ALLOCATE, INTERNAL, NO_EXISTS, not_authorized};
use super::holdings::name_and_size;
use super::locks::{MANAGE, Object};
use super::rpc::{pool, xml};
use super::vms::parse;
use super::{Account, FrontEnd, Image, Rejection, vm_template};
use crate::model::{Attributes, Condition, StoredImage};
use crate::{DatastoreKind, Volume};

/// The values of an image's `TYPE`.
const OS: u8 = 0;
const DATABLOCK: u8 = 2;
const BACKUP: u8 = 6;
/// The values of an image's `STATE` in which it can be cloned.
const CLONABLE: [u8; 3] = [1, 2, 6];
/// What oned moves from the template of a new image into its record.
const NOT_IN_TEMPLATE: [&str; 6] = ["NAME", "SIZE", "TYPE", "PERSISTENT", "FORMAT", "FS"];

fn no_image(id: u32) -> Rejection {
    Rejection::new(NO_EXISTS, format!("Error getting image [{id}]."))
}

impl FrontEnd {
    /// `None` if it is no such call.
    pub(super) fn carry_out_on_images(
        &self,
        caller: &Account,
        method: &str,
        arguments: &[Value],
    ) -> Option<Result<Value, Rejection>> {
        use Value::{Boolean, Integer, String as Text};
        let first = if let [Integer(id), ..] = arguments { *id as u32 } else { 0 };
        let same_id = |()| first;
        let done = match (method, arguments) {
            ("one.imagepool.info", [Integer(owner), Integer(_), Integer(_)]) => {
                let is_meant = |image: &&Image| *owner != -3 || image.owner == caller.id;
                let images = self.present_inventory().images;
                return Some(pool("IMAGE", images.iter().filter(is_meant).map(|image| self.image_record(image))));
            }
            ("one.image.info", [Integer(_), ..]) => {
                return Some(self.image(first).and_then(|image| xml("IMAGE", &self.image_record(&image))));
            }
            ("one.image.restore", [Integer(_), Integer(datastore), Text(options)]) => {
                return Some(self.restore(caller, first, *datastore, options).map(Text));
            }
            ("one.image.allocate", [Text(text), Integer(datastore), ..]) => {
                self.allocate_image(caller, text, *datastore)
            }
            ("one.image.clone", [Integer(_), Text(name), Integer(datastore)]) => {
                self.clone_image(caller, first, name, *datastore)
            }
            ("one.image.enable", [Integer(_), Boolean(enable)]) => {
                self.enable_image(caller, first, *enable).map(same_id)
            }
            ("one.image.persistent", [Integer(_), Boolean(wanted)]) => {
                self.set_persistent(caller, first, *wanted).map(same_id)
            }
            ("one.image.update", [Integer(_), Text(text), Integer(merge @ (0 | 1))]) => {
                self.update_image(caller, first, text, *merge == 1).map(same_id)
            }
            ("one.image.rename", [Integer(_), Text(name)]) => self.rename_image(caller, first, name).map(same_id),
            ("one.image.delete", [Integer(_), force @ ..]) => {
                self.delete_image(caller, first, matches!(force, [Boolean(true)])).map(same_id)
            }
            ("one.image.lock", [Integer(_), Integer(level), Boolean(test)]) => self
                .own_image(caller, first)
                .and_then(|_| self.lock(caller, Object::Image(first), *level, *test))
                .map(same_id),
            ("one.image.unlock", [Integer(_)]) => {
                self.own_image(caller, first).map(|_| self.unlock(Object::Image(first))).map(same_id)
            }
            _ => return None,
        };
        Some(done.map(|id| Integer(id as i32)))
    }

    fn image(&self, id: u32) -> Result<Image, Rejection> {
        self.present_inventory().images.into_iter().find(|image| image.id == id).ok_or_else(|| no_image(id))
    }

    fn stored_image(&self, id: u32) -> Option<StoredImage> {
        self.emulator.read(|model| model.oned.images.get(&id).cloned())
    }

    /// The images of the inventory are in its first datastore for images.
    pub(super) fn datastore_of(&self, image: u32) -> u32 {
        let holds_images = |kind| matches!(kind, DatastoreKind::Copying | DatastoreKind::Shared);
        let first = self.inventory.datastores.iter().find(|datastore| holds_images(datastore.kind));
        self.stored_image(image).map(|image| image.datastore).or(first.map(|datastore| datastore.id)).unwrap_or(1)
    }

    fn image_record(&self, image: &Image) -> Json {
        let owner = self.inventory.accounts.iter().find(|account| account.id == image.owner);
        let mut record = json!({
            "ID": image.id, "UID": image.owner, "UNAME": owner.map_or("", |account| &account.name), "NAME": image.name,
            "TYPE": OS, "SIZE": image.size_mib, "PERSISTENT": u8::from(image.persistent), "STATE": image.state,
            "REGTIME": 0, "DATASTORE_ID": self.datastore_of(image.id), "VMS": {}, "TEMPLATE": {},
        });
        if let Some(stored) = self.stored_image(image.id) {
            record["TYPE"] = json!(DATABLOCK);
            record["REGTIME"] = json!(stored.registered);
            record["TEMPLATE"] = vm_template::to_json(&stored.attributes);
            record["VMS"]["ID"] = json!(self.emulator.read(|model| model.oned.users_of(image.id)));
            if let Some(backup) = stored.backup {
                record["TYPE"] = json!(BACKUP);
                record["VMS"]["ID"] = json!(backup.vm);
                record["BACKUP_DISK_IDS"]["ID"] = backup.disks.iter().map(|(index, _)| *index).collect();
            }
        }
        self.records().with_lock(Object::Image(image.id), record)
    }

    fn own_image(&self, caller: &Account, id: u32) -> Result<StoredImage, Rejection> {
        self.image(id)?;
        let own = self.stored_image(id).filter(|image| caller.is_administrator() || image.owner == caller.id);
        own.ok_or_else(|| not_authorized(caller, &format!("MANAGE IMAGE [{id}]")))
    }

    /// `change` gets the image and the name of its state. If it fails, the image stays as it was.
    fn change_image(
        &self,
        caller: &Account,
        id: u32,
        change: impl FnOnce(&mut StoredImage, &str) -> Result<(), Rejection>,
    ) -> Result<(), Rejection> {
        self.own_image(caller, id)?;
        self.check_lock(caller, Object::Image(id), MANAGE)?;
        self.emulator.change(|model| {
            let mut image = model.oned.images.get(&id).cloned().ok_or_else(|| no_image(id))?;
            change(&mut image, model.oned.image_state(id).1)?;
            model.oned.images.insert(id, image);
            Ok(())
        })
    }

    fn image_named(&self, owner: u32, name: &str) -> Option<u32> {
        let images = self.present_inventory().images;
        images.iter().find(|image| image.name == name && image.owner == owner).map(|image| image.id)
    }

    /// Makes oned's checks of a new image, and returns it without storing it.
    pub(super) fn draft_image(
        &self,
        caller: &Account,
        name: &str,
        datastore: u32,
        size_mib: u64,
    ) -> Result<StoredImage, Rejection> {
        let refuse = |reason: &str| Err(Rejection::new(ALLOCATE, format!("Error allocating a new image. {reason}")));
        match self.datastore(datastore as i32)?.kind {
            DatastoreKind::System | DatastoreKind::SharedSystem | DatastoreKind::Backup => {
                return refuse("New images can only be allocated in a files or image datastore.");
            }
            DatastoreKind::Copying | DatastoreKind::Shared => self.check_room(datastore, size_mib)?,
        }
        match self.image_named(caller.id, name) {
            Some(twin) => refuse(&format!("NAME is already taken by IMAGE {twin}.")),
            None => Ok(self.emulator.read(|model| model.oned.draft_image(name, caller.id, datastore, size_mib))),
        }
    }

    fn allocate_image(&self, caller: &Account, text: &str, datastore: i32) -> Result<u32, Rejection> {
        let (name, size_mib, mut attributes) = name_and_size(text)?;
        let is_persistent = attributes.text("PERSISTENT").is_some_and(|value| value.eq_ignore_ascii_case("YES"));
        NOT_IN_TEMPLATE.iter().for_each(|key| attributes.remove(key));
        let image =
            StoredImage { is_persistent, attributes, ..self.draft_image(caller, &name, datastore as u32, size_mib)? };
        Ok(self.emulator.change(|model| model.oned.add_image(image)))
    }

    fn clone_image(&self, caller: &Account, id: u32, name: &str, datastore: i32) -> Result<u32, Rejection> {
        let source = self.own_image(caller, id)?;
        let (number, state) = self.emulator.read(|model| model.oned.image_state(id));
        if source.backup.is_some() {
            return Err(Rejection::new(ACTION, "KERNEL, RAMDISK, BACKUP and CONTEXT cannot be cloned."));
        } else if !CLONABLE.contains(&number) {
            let reason = format!("Error allocating a new image. Cannot clone image in state: {state}");
            return Err(Rejection::new(ALLOCATE, reason));
        }
        let datastore = u32::try_from(datastore).unwrap_or(source.datastore);
        let draft = self.draft_image(caller, name, datastore, source.size_mib)?;
        let clone = StoredImage { is_persistent: source.is_persistent, attributes: source.attributes, ..draft };
        Ok(self.emulator.change(|model| model.oned.fill_image(clone, Volume::Image(id), None)))
    }

    /// Enabling an image in ERROR only clears that flag.
    fn enable_image(&self, caller: &Account, id: u32, enable: bool) -> Result<(), Rejection> {
        self.change_image(caller, id, |image, state| {
            if !["READY", "DISABLED", "ERROR"].contains(&state) {
                let verb = if enable { "enable" } else { "disable" };
                let reason = format!("Could not {verb} image: Image cannot be in state {state}.");
                return Err(Rejection::new(INTERNAL, reason));
            }
            image.condition = if enable { Condition::Ready } else { Condition::Disabled };
            Ok(())
        })
    }

    fn set_persistent(&self, caller: &Account, id: u32, is_persistent: bool) -> Result<(), Rejection> {
        self.change_image(caller, id, |image, state| {
            if !["READY", "DISABLED", "ERROR", "LOCKED"].contains(&state) {
                let kind = if is_persistent { "persistent" } else { "non-persistent" };
                let reason = format!("Could not make image {kind}: Image cannot be in state {state}.");
                return Err(Rejection::new(INTERNAL, reason));
            }
            image.is_persistent = is_persistent;
            Ok(())
        })
    }

    fn update_image(&self, caller: &Account, id: u32, text: &str, merge: bool) -> Result<(), Rejection> {
        self.change_image(caller, id, |image, _| {
            if !merge {
                image.attributes = Attributes::default();
            }
            parse(text).map(|newer| image.attributes.merge(newer))
        })
    }

    fn rename_image(&self, caller: &Account, id: u32, name: &str) -> Result<(), Rejection> {
        let owner = self.own_image(caller, id)?.owner;
        if let Some(twin) = self.image_named(owner, name).filter(|twin| *twin != id) {
            let reason = format!("image cannot be renamed to {name} because it collides with image {twin}");
            return Err(Rejection::new(ACTION, reason));
        }
        self.change_image(caller, id, |image, _| {
            image.name = name.into();
            Ok(())
        })
    }

    fn delete_image(&self, caller: &Account, id: u32, force: bool) -> Result<(), Rejection> {
        let image = self.own_image(caller, id)?;
        self.check_lock(caller, Object::Image(id), MANAGE)?;
        if image.condition == Condition::Locked && !force {
            let reason =
                "Image locked, use --force flag to remove the image. Force delete may leave some files on Datastore";
            return Err(Rejection::new(INTERNAL, reason));
        } else if image.condition == Condition::Locked && !caller.is_administrator() {
            return Err(not_authorized(caller, &format!("ADMIN IMAGE [{id}]")));
        } else if image.lacks_its_file && !force {
            // oned answers before its driver fails to remove the file, and the image stays in ERROR.
            return Ok(());
        }
        self.emulator.change(|model| {
            let obstacle = match (model.oned.users_of(id).len(), model.oned.clones_under_way(id)) {
                (0, 0) => {
                    model.oned.delete_image(id);
                    return Ok(());
                }
                (0, clones) => format!("{clones} active clone operations"),
                (users, _) => format!("{users} VMs using it"),
            };
            Err(Rejection::new(ACTION, format!("Cannot delete image. There are {obstacle}.")))
        })
    }

    /// Makes an image of each disk of a backup, and a template of them all. With `DISK_ID`, it makes that image alone.
    /// The answer is the template's id, or -1, and the images' ids.
    fn restore(&self, caller: &Account, id: u32, datastore: i32, options: &str) -> Result<String, Rejection> {
        let refuse = |reason: String| Rejection::new(ACTION, reason);
        let backup = self
            .own_image(caller, id)?
            .backup
            .ok_or_else(|| refuse("Can only restore images of type BACKUP".into()))?;
        let options = parse(options)?;
        let only: Option<usize> = options.text("DISK_ID").and_then(|index| index.parse().ok());
        match only {
            None if backup.is_partial => return Err(refuse("Cannot restore a VM from a selected disk backup".into())),
            Some(only) if backup.disks.iter().all(|(index, _)| *index != only) => {
                return Err(refuse(format!("Cannot restore disk {only}, it is not part of the backup")));
            }
            _ => {}
        }
        let name = options.text("NAME").map_or_else(|| format!("{}-{id}", backup.vm), str::to_owned);
        let mut images = Vec::new();
        for (disk, size_mib) in backup.disks.into_iter().filter(|(index, _)| only.is_none_or(|only| only == *index)) {
            let image = self.draft_image(caller, &format!("{name}-disk-{disk}"), datastore as u32, size_mib);
            let image = image
                .map_err(|rejection| refuse(format!("Error restoring disk image: [one.image.allocate] {rejection}")))?;
            let from = Volume::InBackup { backup: id, disk };
            images.push(self.emulator.change(|model| model.oned.fill_image(image, from, None)).to_string());
        }
        let template = match only {
            Some(_) => -1,
            None => {
                let disks: String = images.iter().map(|image| format!("DISK=[IMAGE_ID={image}]\n")).collect();
                self.create_vm_template(caller, &format!("NAME=\"{name}\"\n{disks}"))? as i64
            }
        };
        Ok(format!("{template} {}", images.join(" ")))
    }
}
