//! Puts a copy in the place of the data disks. Neither the copy nor the disks are deleted.
//!
//! The old disks lose their names only when both new ones are whole. If the command is cut off after that, a disk is
//! missing, so the next `deploy` starts no controller and offers the copy again.

use oneburst_opennebula::direct::copies::{DataCopy, Source};
use oneburst_opennebula::direct::data_disks::{DataDisks, ROLES, longest_copy_time};
use oneburst_opennebula::{Image, ImageState};

use crate::commands::progress::Progress;
use crate::{Console, Error};

/// `mib` is the size of both disks together.
pub async fn restore(
    disks: DataDisks<'_>,
    copy: &DataCopy,
    datastore: u32,
    mib: u64,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    let restored = make_images(disks, copy, datastore, mib, console).await?;
    for image in restored.iter().filter(|image| !image.is_persistent) {
        disks.cloud.make_image_persistent(image.id, true).await?;
    }
    for (image, role) in disks.images().await?.into_iter().zip(ROLES) {
        let Some(image) = image else { continue };
        let name = disks.name_of(&format!("{role}, set aside as image {}", image.id));
        disks.cloud.rename_image(image.id, &name).await?;
        console.say(format!("The earlier disk is kept as {name:?}."));
    }
    for (image, role) in restored.iter().zip(ROLES) {
        disks.cloud.rename_image(image.id, &disks.name_of(role)).await?;
    }
    Ok(())
}

/// Takes up the images that an earlier run has begun.
async fn make_images(
    disks: DataDisks<'_>,
    copy: &DataCopy,
    datastore: u32,
    mib: u64,
    console: &mut Console<'_>,
) -> Result<[Image; 2], Error> {
    let prefix = disks.name_of(&format!("from image {}", copy.images()[0]));
    let numbers = match copy.source {
        Source::Saved(images) => images,
        Source::Backup { disks, .. } => disks,
    };
    let name_of = |number: u32| format!("{prefix}-disk-{number}");
    let mut progress = Progress::new(longest_copy_time(mib));
    let mut begun = Vec::new();
    loop {
        let (images, mut whole) = (disks.cloud.own_images(disks.user).await?, Vec::new());
        for number in numbers {
            match images.iter().find(|image| image.name == name_of(number)) {
                Some(image) if image.state == ImageState::Ready => whole.push(image.clone()),
                Some(image) if image.state == ImageState::Error && begun.contains(&number) => {
                    return Err(Error::RestoreFailed(format!("see `oneimage show {}`", image.id)));
                }
                Some(image) if image.state == ImageState::Error => {
                    disks.cloud.delete_image(image.id, image.state).await?
                }
                Some(_) => {}
                None if begun.contains(&number) => {}
                None => {
                    match copy.source {
                        Source::Saved(_) => disks.cloud.clone_image(number, &name_of(number)).await?,
                        Source::Backup { image, .. } => {
                            disks.cloud.restore_disk(image, number, &prefix, datastore).await?;
                        }
                    }
                    begun.push(number);
                }
            }
        }
        if let Ok(both) = whole.try_into() {
            return Ok(both);
        }
        let waited = progress.wait(vec!["oned is making new disks from the copy".to_owned()], console).await;
        waited.map_err(|timeout| Error::RestoreFailed(format!("it has not ended after {timeout}")))?;
    }
}
