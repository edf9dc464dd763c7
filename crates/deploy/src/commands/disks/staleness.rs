//! Whether the images hold what the last controller wrote.

use oneburst_model::VmId;
use oneburst_opennebula::direct::data_disks::{DataDisks, LAST_CONTROLLER, ROLES, has_held_data};
use oneburst_opennebula::{Error as CloudError, Image, ImageState, listed};

use super::ending::check_can_be_ended;
use crate::Error;

/// A sentence for each disk that may be stale or cut short, or is missing though the cluster has had data.
pub async fn doubts_about(
    disks: DataDisks<'_>,
    images: &[Option<Image>; 2],
    has_copies: bool,
) -> Result<Vec<String>, CloudError> {
    let has_had_data = has_copies || images.iter().flatten().any(has_held_data);
    let mut doubts = Vec::new();
    for (image, role) in images.iter().zip(ROLES) {
        let name = disks.name_of(role);
        match image {
            None if has_had_data => doubts.push(format!("the disk {name:?} is missing")),
            None => {}
            Some(image) if image.state == ImageState::Error => {
                doubts.push(format!("the disk {name:?}, image {}, is in ERROR: its VM was deleted", image.id));
            }
            Some(image) => {
                let vm = deleted_with_newer_data(disks, image).await?;
                doubts.extend(
                    vm.map(|vm| format!("the disk {name:?} was not copied back from VM {vm}, which was deleted")),
                );
            }
        }
    }
    Ok(doubts)
}

/// oned sets no ERROR when it deletes a VM that is off, and anyone may clear that state. The VM's record still tells.
async fn deleted_with_newer_data(disks: DataDisks<'_>, image: &Image) -> Result<Option<VmId>, CloudError> {
    let Some(vm) = image.attribute(LAST_CONTROLLER).and_then(|id| id.parse().ok()) else { return Ok(None) };
    match disks.cloud.vm_record(vm).await {
        // The cloud's administrator has purged it.
        Err(CloudError::Refused { .. }) => Ok(None),
        record => {
            let record = record?.disks();
            Ok((record.was_deleted && record.are_on_the_host()).then_some(vm))
        }
    }
}

/// For a command that is about to say that the data is kept.
pub async fn check_are_current(disks: DataDisks<'_>) -> Result<(), Error> {
    let images = disks.images().await?;
    for vm in images.iter().flatten().filter_map(|image| image.holder) {
        let holder = disks.cloud.vm_record(VmId(vm)).await?.disks();
        check_can_be_ended(&holder)?;
        if holder.are_on_the_host() {
            return Err(Error::State(format!(
                "VM {vm} still has the cluster's disks, and its host their current data"
            )));
        }
    }
    let doubts = doubts_about(disks, &images, false).await?;
    if doubts.is_empty() { Ok(()) } else { Err(Error::DisksAreStale(listed(doubts))) }
}
