//! The disks of a cluster that runs, and their deletion.

use std::time::Duration;

use oneburst_cluster::{Config, ProviderKind, Size, State};
use oneburst_model::persistent_state::{DISKS_VARIABLE, IN_USE_VARIABLE};
use oneburst_model::{VmId, printable};
use oneburst_opennebula::direct::copies::{Copies, backup_datastore, schedule_backups};
use oneburst_opennebula::direct::data_disks::{DataDisks, TARGETS};
use oneburst_opennebula::{Image, ImageState, VmRecord, listed};
use serde_json::json;

use crate::cli::Deploy;
use crate::commands::change::roll_out;
use crate::commands::progress::Progress;
use crate::template::sizes;
use crate::{Console, Error};

/// How long oned's drivers may take to grow or delete a disk.
const DRIVER_LIMIT: Duration = Duration::from_secs(600);

/// Refuses a file that does not fit the disks that there are, or the `controller` that runs.
///
/// A file without `[state]` fits any: it leaves the disks at their size, and a cluster that runs without them as it is.
pub async fn check_file_fits(
    disks: DataDisks<'_>,
    config: &Config,
    controller: Option<&VmRecord>,
) -> Result<(), Error> {
    let Some(state) = &config.state else { return Ok(()) };
    let images = disks.images().await?;
    let refuse = |problem: &str| Err(Error::State(problem.to_owned()));
    if !state.keep && images.iter().any(Option::is_some) {
        return refuse("the cluster has data disks: take `keep = false` out, or run `oneburst destroy --delete-data`");
    } else if state.keep && controller.is_some_and(|vm| vm.context_variable(DISKS_VARIABLE).is_none()) {
        return refuse(
            "a running cluster cannot gain [state]; \"Moving a cluster\" in state.md of the manual has the steps",
        );
    }
    let in_the_vm = controller.map(VmRecord::disks);
    for ((image, target), wanted) in images.iter().zip(TARGETS).zip(sizes(state)) {
        let Some(image) = image else { continue };
        let mib = in_the_vm.as_ref().and_then(|vm| vm.with_target(target)).map_or(image.size_mib, |disk| disk.size_mib);
        if wanted.mib() < mib {
            return refuse(&format!(
                "the disk {:?} has {}, and cannot shrink to {wanted}",
                image.name,
                Size::from_mib(mib)
            ));
        }
    }
    Ok(())
}

/// For a controller that is ready. `config` is what is in force, or `None` if the file differs from that.
pub async fn maintain(
    disks: DataDisks<'_>,
    controller: VmId,
    config: Option<&Config>,
    options: &Deploy,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    let record = disks.cloud.vm_record(controller).await?;
    if record.context_variable(DISKS_VARIABLE).is_none() {
        return Ok(());
    }
    disks.note_controller(controller).await?;
    if let Some(state) = config.and_then(|config| config.state.as_ref()) {
        grow(disks, state, &record, console).await?;
    }
    // A controller that talks to oned sees to its copies itself.
    let mut has_new_backups = false;
    if let Some(state) = config.and_then(Config::data_disks)
        && config.map(Config::provider) == Some(ProviderKind::OneFlow)
        && record.disks().are_on_the_host()
        && let Some(datastore) = backup_datastore(&disks.cloud.datastores().await?)
    {
        has_new_backups = schedule_backups(disks.cloud, &record.disks(), datastore.id, state.copy_every).await?;
        Copies::list(disks).await?.prune(disks.cloud).await?;
    }
    // The VM may yet be made again from the images, which are blank until the first copy back. And a change to its
    // context has the controller read its schedule of backups.
    if has_new_backups || record.context_variable(IN_USE_VARIABLE).is_none() {
        roll_out(disks.cloud, &record, json!({ IN_USE_VARIABLE: "YES" }), &[], options, console).await?;
    }
    Ok(())
}

/// The controller grows its file systems to match.
async fn grow(
    disks: DataDisks<'_>,
    state: &State,
    controller: &VmRecord,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    let (id, progress) = (controller.vm.id, Progress::new(DRIVER_LIMIT));
    for (target, size) in TARGETS.into_iter().zip(sizes(state)) {
        let if_smaller = |vm: &VmRecord| vm.disks().with_target(target).filter(|it| it.size_mib < size.mib()).cloned();
        let Some(disk) = if_smaller(controller) else { continue };
        let name = printable(&disk.image_name);
        console.say(format!("The disk {name:?} grows to {size}."));
        disks.cloud.grow_disk(id, disk.id, size.mib()).await?;
        // oned takes the new size back if the hypervisor fails.
        let mut vm = disks.cloud.vm_record(id).await?;
        while vm.is_resizing_a_disk() && progress.pause().await.is_ok() {
            vm = disks.cloud.vm_record(id).await?;
        }
        if if_smaller(&vm).is_some() {
            return Err(Error::State(format!("the disk {name:?} has not grown; see `onevm show {id}`")));
        }
    }
    Ok(())
}

/// Deletes the copies, and then the disks with all that a restore has made or set aside.
pub async fn delete_all(disks: DataDisks<'_>, console: &mut Console<'_>) -> Result<(), Error> {
    let copies: Vec<_> = Copies::list(disks).await?.images().collect();
    let prefix = disks.name_of("").trim_end_matches(')').to_owned();
    let remaining = async || -> Result<Vec<Image>, Error> {
        let mut images = disks.cloud.own_images(disks.user).await?;
        images.retain(|image| copies.contains(&image.id) || image.name.starts_with(&prefix));
        Ok(images)
    };
    let mut images = remaining().await?;
    images.sort_by_key(|image| !copies.contains(&image.id));
    for image in &images {
        disks.cloud.delete_image(image.id, image.state).await?;
    }
    // oned answers first, and puts an image in ERROR if deleting it then fails.
    let progress = Progress::new(DRIVER_LIMIT);
    loop {
        let left = remaining().await?;
        if left.is_empty() {
            break;
        } else if left.iter().all(|image| image.state == ImageState::Error) || progress.pause().await.is_err() {
            let left = listed(left.iter().map(|image| format!("see `oneimage show {}`", image.id)));
            return Err(Error::State(format!("not all of the data has been deleted{left}")));
        }
    }
    for image in images {
        console.say(format!("Deleted the disk {:?}.", printable(&image.name)));
    }
    Ok(())
}
