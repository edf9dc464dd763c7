//! The two disks of `[state]`, as the controller's VM is given them.

use oneburst_model::lasting::{DISKS_VARIABLE, HOME_TARGET, STATE_TARGET};
use serde_json::{Value as Json, json};

/// The ids of the two images.
#[derive(Clone, Copy)]
pub struct Disks(pub [u32; 2]);

impl Disks {
    /// As a VM's `DISK` attributes, to follow the boot disk's.
    pub fn attributes(self) -> Vec<Json> {
        let disk =
            |(id, target): (u32, &str)| json!({ "IMAGE_ID": id.to_string(), "DEV_PREFIX": "vd", "TARGET": target });
        self.0.into_iter().zip([STATE_TARGET, HOME_TARGET]).map(disk).collect()
    }

    pub fn variable(self) -> (&'static str, String) {
        (DISKS_VARIABLE, self.0.map(|id| id.to_string()).join(" "))
    }
}
