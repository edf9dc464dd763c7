//! The two images that hold a cluster's data, with either provider. Each is found by its name.

use std::time::Duration;

use oneburst_cluster::Size;
use oneburst_model::VmId;
use oneburst_model::persistent_state::{HOME_TARGET, STATE_TARGET};
use serde_json::{Value as Json, json};

use crate::template_text::render;
use crate::{Cloud, Error, Image, Reference};

/// What each disk is for. Every pair of things that belongs to the disks is in this order.
pub const ROLES: [&str; 2] = ["state", "home"];
pub const TARGETS: [&str; 2] = [STATE_TARGET, HOME_TARGET];

/// The attribute of each image that holds the id of the last controller to have used it, or one of the next two.
pub const LAST_CONTROLLER: &str = "ONEBURST_LAST_CONTROLLER";
/// The image has never held data.
pub const NO_CONTROLLER: &str = "none";
/// It has held data. An image without the attribute counts as such too.
pub const UNKNOWN_CONTROLLER: &str = "unknown";

/// oned does not say how far a copy has come, so its time is estimated: 200 GiB in half an hour fill a gigabit link.
const USUAL_MIB_PER_SECOND: u64 = 114;
const SLOWEST_MIB_PER_SECOND: u64 = 5;

/// How long oned takes to copy full disks of that size.
pub fn usual_copy_time(mib: u64) -> Duration {
    Duration::from_secs(mib / USUAL_MIB_PER_SECOND)
}

/// A copy that takes longer than this has hung.
pub fn longest_copy_time(mib: u64) -> Duration {
    Duration::from_secs(600 + mib / SLOWEST_MIB_PER_SECOND)
}

/// The name of something that a cluster keeps in its cloud.
pub fn name_of(cluster: &str, what: &str) -> String {
    format!("oneburst-{cluster} ({what})")
}

/// What `oneimage create` takes for a new disk.
pub fn image_template(name: &str, size: Size) -> String {
    let attributes = [
        ("NAME", json!(name)),
        ("DESCRIPTION", json!("A cluster's data. `oneburst destroy --delete-data` deletes it.")),
        ("TYPE", json!("DATABLOCK")),
        ("PERSISTENT", json!("YES")),
        ("SIZE", json!(size.mib().to_string())),
        ("FORMAT", json!("raw")),
        ("DEV_PREFIX", json!("vd")),
        (LAST_CONTROLLER, json!(NO_CONTROLLER)),
    ];
    render(attributes.iter().map(|(key, value)| (key, value)))
}

/// The `DISK` attribute that gives a VM that image as one of the [`TARGETS`].
pub fn disk_attribute(image: &Reference, target: &str) -> Json {
    match image {
        Reference::Id(id) => json!({ "IMAGE_ID": id.to_string(), "DEV_PREFIX": "vd", "TARGET": target }),
        named => json!({ "IMAGE": named.as_typed(), "DEV_PREFIX": "vd", "TARGET": target }),
    }
}

pub fn has_held_data(image: &Image) -> bool {
    image.attribute(LAST_CONTROLLER) != Some(NO_CONTROLLER)
}

#[derive(Clone, Copy)]
pub struct DataDisks<'a> {
    pub cloud: &'a Cloud,
    pub user: u32,
    /// The cluster file's `name`.
    pub cluster: &'a str,
}

impl DataDisks<'_> {
    pub fn name_of(&self, what: &str) -> String {
        name_of(self.cluster, what)
    }

    /// Those that exist.
    pub async fn images(&self) -> Result<[Option<Image>; 2], Error> {
        let all = self.cloud.own_images(self.user).await?;
        Ok(ROLES.map(|role| all.iter().find(|image| image.name == self.name_of(role)).cloned()))
    }

    /// Records that this controller has taken the disks up, and so that they hold data.
    pub async fn note_controller(&self, vm: VmId) -> Result<(), Error> {
        let id = vm.to_string();
        for image in self.images().await?.into_iter().flatten() {
            if image.holder == Some(vm.0) && image.attribute(LAST_CONTROLLER) != Some(&id) {
                self.cloud.set_image_attribute(image.id, LAST_CONTROLLER, &id).await?;
            }
        }
        Ok(())
    }
}
