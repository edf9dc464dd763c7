//! oned's records of datastores, and its check that one has room for an image.

use serde_json::{Value as Json, json};

use super::codes::{ACTION, NO_EXISTS};
use super::{FrontEnd, Rejection};
use crate::{Datastore, DatastoreKind};

pub fn record(datastore: &Datastore) -> Json {
    let (kind, storage_driver, transfer_driver, mut template) = match datastore.kind {
        DatastoreKind::System => (1, "-", "local", json!({ "TYPE": "SYSTEM_DS", "SHARED": "NO" })),
        DatastoreKind::SharedSystem => (1, "-", "shared", json!({ "TYPE": "SYSTEM_DS", "SHARED": "YES" })),
        DatastoreKind::Copying => {
            (0, "fs", "local", json!({ "TYPE": "IMAGE_DS", "LN_TARGET": "SYSTEM", "CLONE_TARGET": "SYSTEM" }))
        }
        DatastoreKind::Shared => {
            let template = json!({
                "TYPE": "IMAGE_DS", "LN_TARGET": "NONE", "CLONE_TARGET": "SYSTEM",
                "TM_MAD_SYSTEM": "ssh", "LN_TARGET_SSH": "SYSTEM", "CLONE_TARGET_SSH": "SYSTEM",
            });
            (0, "fs", "shared", template)
        }
        DatastoreKind::Backup => (3, "rsync", "-", json!({ "TYPE": "BACKUP_DS" })),
    };
    template["TM_MAD"] = json!(transfer_driver);
    json!({
        "ID": datastore.id, "UID": 0, "NAME": datastore.name, "TYPE": kind, "STATE": 0,
        "DS_MAD": storage_driver, "TM_MAD": transfer_driver, "CLUSTERS": { "ID": 0 },
        "TOTAL_MB": datastore.free_mib, "FREE_MB": datastore.free_mib, "USED_MB": 0, "TEMPLATE": template,
    })
}

impl FrontEnd {
    pub(super) fn datastore(&self, id: i32) -> Result<&Datastore, Rejection> {
        let found = self.inventory.datastores.iter().find(|datastore| datastore.id as i32 == id);
        found.ok_or_else(|| Rejection::new(NO_EXISTS, format!("Error getting datastore [{id}].")))
    }

    pub(super) fn check_room(&self, datastore: u32, size_mib: u64) -> Result<(), Rejection> {
        if self.datastore(datastore as i32)?.free_mib < size_mib {
            return Err(Rejection::new(ACTION, "Not enough space in datastore"));
        }
        Ok(())
    }
}
