//! The user's own images, and the calls that make and change them.

use dxr::Value;
use serde_json::{Value as Json, json};

use crate::oned::{MERGE, OWNED};
use crate::template_text::render;
use crate::xml::{each, number, text};
use crate::{Cloud, Error, Server};

const SAME_DATASTORE: i32 = -1;
const BACKUP_TYPE: u8 = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ImageState {
    Ready,
    Disabled,
    /// Making it has failed, or its VM was deleted and may have had newer data.
    Error,
    /// A VM has it, or it is being cloned.
    InUse,
    /// It is being made or deleted.
    Unfinished,
}

#[derive(Clone, Debug)]
pub struct Image {
    pub id: u32,
    pub name: String,
    pub state: ImageState,
    pub size_mib: u64,
    pub datastore: u32,
    pub is_persistent: bool,
    pub is_backup: bool,
    /// In Unix time, by oned's clock.
    pub registered_at: u64,
    /// The VM that has a persistent image.
    pub holder: Option<u32>,
    template: Json,
}

impl Image {
    fn read(record: &Json) -> Option<Self> {
        Some(Self {
            id: number(&record["ID"])?,
            name: text(&record["NAME"])?.to_owned(),
            state: match number(&record["STATE"])? {
                1 => ImageState::Ready,
                3 => ImageState::Disabled,
                5 => ImageState::Error,
                2 | 6 | 8 => ImageState::InUse,
                _ => ImageState::Unfinished,
            },
            size_mib: number(&record["SIZE"]).unwrap_or(0),
            datastore: number(&record["DATASTORE_ID"]).unwrap_or(0),
            is_persistent: text(&record["PERSISTENT"]) == Some("1"),
            is_backup: number(&record["TYPE"]) == Some(BACKUP_TYPE),
            registered_at: number(&record["REGTIME"]).unwrap_or(0),
            holder: number(&record["VMS"]["ID"]),
            template: record["TEMPLATE"].clone(),
        })
    }

    pub fn attribute(&self, key: &str) -> Option<&str> {
        text(&self.template[key])
    }
}

impl Cloud {
    /// The images of `user`, who is the caller.
    pub async fn own_images(&self, user: u32) -> Result<Vec<Image>, Error> {
        let pool = self.tree("list the images", "one.imagepool.info", OWNED).await?;
        let own = each(&pool["IMAGE"]).iter().filter(|record| number(&record["UID"]) == Some(user));
        Ok(own.filter_map(Image::read).collect())
    }

    pub async fn create_image(&self, text: String, datastore: u32) -> Result<u32, Error> {
        self.create("make a disk", "one.image.allocate", (text, datastore as i32, false)).await
    }

    /// Also takes an image out of ERROR, which changes nothing in it.
    pub async fn enable_image(&self, id: u32) -> Result<(), Error> {
        self.command("enable a disk", "one.image.enable", (id as i32, true)).await
    }

    /// Starts to delete an image. One whose making has failed has no file, and goes only by force.
    pub async fn delete_image(&self, id: u32, state: ImageState) -> Result<(), Error> {
        let force = state == ImageState::Error;
        self.command("delete a disk", "one.image.delete", (id as i32, force)).await
    }

    pub async fn rename_image(&self, id: u32, name: &str) -> Result<(), Error> {
        self.command("rename a disk", "one.image.rename", (id as i32, name)).await
    }

    pub async fn make_image_persistent(&self, id: u32, is_persistent: bool) -> Result<(), Error> {
        self.command("change whether a disk is persistent", "one.image.persistent", (id as i32, is_persistent)).await
    }

    pub async fn set_image_attribute(&self, id: u32, key: &str, value: &str) -> Result<(), Error> {
        self.command("update a disk", "one.image.update", (id as i32, render([(key, &json!(value))]), MERGE)).await
    }

    /// Starts to copy an image within its datastore.
    pub async fn clone_image(&self, id: u32, name: &str) -> Result<(), Error> {
        self.command("copy a disk", "one.image.clone", (id as i32, name, SAME_DATASTORE)).await
    }

    /// Starts to make an image from one disk of a backup. oned names it `PREFIX-disk-DISK`.
    pub async fn restore_disk(&self, backup: u32, disk: u32, prefix: &str, datastore: u32) -> Result<(), Error> {
        let options = render([("NAME", &json!(prefix)), ("DISK_ID", &json!(disk.to_string()))]);
        let action = "restore a backup";
        match self.call(action, "one.image.restore", (backup as i32, datastore as i32, options)).await? {
            // oned gives some refusals as a success, with their text in place of the new ids.
            Value::String(text) if text.split_whitespace().any(|word| word.parse::<i64>().is_err()) => {
                Err(self.refused(Server::Oned, action, &text))
            }
            _ => Ok(()),
        }
    }
}
