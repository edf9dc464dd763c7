//! Has oned make an image: an empty one, or one that it downloads from a URL or from a marketplace.

use std::time::Duration;

use oneburst_model::printable;
use oneburst_opennebula::template_text::render;
use oneburst_opennebula::{Cloud, Error as CloudError, ImageState};
use serde_json::{Value as Json, json};

use crate::commands::disks::datastore_for_the_image;
use crate::commands::holdings::Holdings;
use crate::commands::progress::Progress;
use crate::{Console, Error};

/// As OpenNebula's public marketplace calls it.
const STOCK_DEBIAN: &str = "Debian 13";
const LIMIT: Duration = Duration::from_secs(3600);

/// Starts to make an image that VMs can boot. The `attributes` say of what.
pub async fn create(cloud: &Cloud, name: &str, attributes: Json) -> Result<u32, Error> {
    let datastore = datastore_for_the_image(&cloud.datastores().await?)?.id;
    let usual = json!({ "NAME": name, "TYPE": "OS", "DEV_PREFIX": "vd" });
    Ok(cloud
        .create_image(render([&usual, &attributes].into_iter().filter_map(Json::as_object).flatten()), datastore)
        .await?)
}

pub async fn if_missing(
    account: Holdings<'_>,
    address: &str,
    name: &str,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    match account.cloud.own_images(account.user).await?.iter().find(|image| image.name == name) {
        // An earlier command may have been cut off.
        Some(image) => until_downloaded(account, image.id, address, console).await,
        None => url(account, address, name, console).await.map(drop),
    }
}

pub async fn url(account: Holdings<'_>, url: &str, name: &str, console: &mut Console<'_>) -> Result<u32, Error> {
    let id = create(account.cloud, name, json!({ "PATH": url })).await?;
    until_downloaded(account, id, url, console).await.map(|()| id)
}

pub async fn stock_debian(account: Holdings<'_>, name: &str, console: &mut Console<'_>) -> Result<u32, Error> {
    let apps = account.cloud.marketplace_images().await?;
    let app =
        apps.iter().filter(|app| app.name == STOCK_DEBIAN && app.owner == 0).min_by_key(|app| app.id).ok_or_else(
            || {
                Error::BuildFailed(format!(
                    "this cloud's marketplaces have no {STOCK_DEBIAN:?}; name such an image, or its URL, with --from"
                ))
            },
        )?;
    let id = create(account.cloud, name, json!({ "FROM_APP": app.id })).await?;
    until_downloaded(account, id, &format!("the marketplace's {STOCK_DEBIAN}"), console).await.map(|()| id)
}

/// One that has failed is deleted, so that the next try begins afresh.
async fn until_downloaded(
    account: Holdings<'_>,
    id: u32,
    source: &str,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    let outcome = until_ready(account, id, source, console).await;
    if let Err(Error::ImageFailed { .. }) = outcome {
        account.cloud.delete_image(id, ImageState::Error).await.ok();
    }
    outcome
}

pub async fn until_ready(account: Holdings<'_>, id: u32, what: &str, console: &mut Console<'_>) -> Result<(), Error> {
    let mut progress = Progress::new(LIMIT);
    loop {
        let failed = |cause: &str| Error::ImageFailed { what: what.to_owned(), cause: printable(cause) };
        match account.cloud.own_images(account.user).await.map(|all| all.into_iter().find(|image| image.id == id)) {
            Ok(None) => return Err(failed("its image has been deleted")),
            Ok(Some(image)) if image.state == ImageState::Error => {
                return Err(failed(image.attribute("ERROR").unwrap_or("ERROR")));
            }
            Ok(Some(image)) if image.state != ImageState::Unfinished => return Ok(()),
            Ok(Some(_)) | Err(CloudError::Unreachable { .. }) => {}
            Err(error) => return Err(error.into()),
        }
        let line = format!("oned is storing {what} as image {id}");
        progress.wait(vec![line], console).await.map_err(|timeout| Error::State(format!("after {timeout}")))?;
    }
}
