//! `image build`: runs the steps of `make image` in a VM of the cloud, on a second disk, which becomes the image.
//!
//! Nothing of that VM's own disk or context gets into the image. All that a build makes has a name of the cluster's, by
//! which this command or the next one clears it away.

mod builder;
mod contents;
mod import;

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use oneburst_cluster::{Config, Size};
use oneburst_model::VmState;
use oneburst_opennebula::direct::Catalogue;
use oneburst_opennebula::direct::data_disks::name_of;
use oneburst_opennebula::{Error as CloudError, ImageState, Reference};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use self::builder::{TemporaryVm, VmPlan};
use self::contents::Contents;
use super::direct::CloudLogin;
use super::holdings::Holdings;
use super::load_cluster_file;
use super::lock::Lock;
use super::progress::Progress;
use super::watch::describe;
use crate::cli::{Access, BuildImage};
use crate::template::USUAL_IMAGE;
use crate::{Console, Error};

/// The size of the disk that `appliance/image/write-disk` lays out.
pub const IMAGE_SIZE: Size = Size::from_mib(10 << 10);
const CLEARING_LIMIT: Duration = Duration::from_secs(1800);
const VM: &str = "image build";
const STOCK_IMAGE: &str = "stock image";
const UNFINISHED_IMAGE: &str = "unfinished image";
const CHECK: &str = "oneburst-worker --version && slurmd --version && { apptainer --version || echo no Apptainer; }";

pub async fn build(options: &BuildImage, console: &mut Console<'_>) -> Result<(), Error> {
    let Built { name, is_the_usual, images } = build_in_each_cloud(options, console).await?;
    let path = options.file.display();
    let next = if is_the_usual {
        format!("Run `oneburst deploy {path}`.")
    } else {
        format!(
            "Give it to a running cluster by `oneburst upgrade {path} --image {name}`, or to a new one by `deploy --image`."
        )
    };
    console.print_either(
        options.json,
        json!({ "name": name, "images": images }),
        format!("Built the image {name}. {next}"),
    )
}

pub struct Built {
    name: String,
    is_the_usual: bool,
    /// As `--json` lists them.
    images: Vec<serde_json::Value>,
}

pub async fn build_in_each_cloud(options: &BuildImage, console: &mut Console<'_>) -> Result<Built, Error> {
    let config = load_cluster_file(&options.file)?.config;
    let contents = Contents::of(&config, options)?;
    let clouds = log_in(&options.file, &config, &options.access).await?;
    let (name, is_the_usual) = choose_name(&clouds, &config, options).await?;
    let mut images = Vec::new();
    for cloud in &clouds {
        let job = Job { cloud, config: &config, options };
        images.push(json!({ "cloud": cloud.name, "id": job.run(&contents, &name, console).await? }));
    }
    Ok(Built { name, is_the_usual, images })
}

/// Has each cloud download the `image`, if that is a URL.
pub async fn download(
    image: Option<&Reference>,
    path: &Path,
    access: &Access,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    let Some(image @ Reference::Url(url)) = image else { return Ok(()) };
    for cloud in log_in(path, &load_cluster_file(path)?.config, access).await? {
        import::if_missing(cloud.holdings(""), url, &image.as_typed(), console).await?;
    }
    Ok(())
}

/// A file for OneFlow has no table for its cloud.
async fn log_in(path: &Path, config: &Config, access: &Access) -> Result<Vec<CloudLogin>, Error> {
    let of_oneflow =
        config.clouds.is_empty().then(|| ("home".parse().expect("it can name a cloud"), Default::default()));
    let tables = config.clouds.iter().map(|(name, table)| (name.clone(), table.clone())).chain(of_oneflow);
    let (folder, mut clouds) = (path.parent().unwrap_or(Path::new(".")), Vec::new());
    for (name, table) in tables {
        clouds.push(CloudLogin::open(&name, &table, folder, access, clouds.is_empty(), None).await?);
    }
    Ok(clouds)
}

/// A name that no image has, and whether it is the one that `deploy` looks for. Pools find their image by its name, so one
/// that took another's would reach their new VMs before the controller had it.
async fn choose_name(clouds: &[CloudLogin], config: &Config, options: &BuildImage) -> Result<(String, bool), Error> {
    let mut taken = Vec::new();
    for cloud in clouds {
        taken.extend(cloud.client.images().await.map_err(|error| cloud.blame(error))?.into_iter().map(|it| it.name));
    }
    let of_the_file = config.clouds.iter().find_map(|(_, table)| table.image.as_ref()?.parse().ok());
    let usual = if let Some(Reference::Name(name)) = of_the_file { name } else { USUAL_IMAGE.to_owned() };
    let now = humantime::format_rfc3339_seconds(UNIX_EPOCH + UNIX_EPOCH.elapsed().unwrap_or_default()).to_string();
    let dated = format!("{usual}-{}", now.replace(['-', ':', 'Z'], "").replace('T', "-"));
    let name = options.name.clone().unwrap_or(if taken.contains(&usual) { dated } else { usual.clone() });
    if taken.contains(&name) {
        return Err(Error::State(format!("there is an image called {name:?} already; give another --name")));
    }
    Ok((name.clone(), name == usual))
}

/// One build in one cloud.
struct Job<'a> {
    cloud: &'a CloudLogin,
    config: &'a Config,
    options: &'a BuildImage,
}

impl Job<'_> {
    fn name_of(&self, what: &str) -> String {
        name_of(&self.config.name, what)
    }

    async fn run(&self, contents: &Contents, name: &str, console: &mut Console<'_>) -> Result<u32, Error> {
        // A lock of its own, since a build takes long and changes no cluster.
        let subject = format!("{} image", self.config.name);
        let holdings = Holdings { cluster: &subject, ..self.cloud.holdings("") };
        let lock = Lock::take(holdings, "image build", self.options.timeout, console).await?;
        lock.hold_during(async {
            self.clear_away(console).await?;
            let limit = self.options.timeout;
            let too_long = |_| Error::BuildFailed(format!("it has taken over {}", humantime::format_duration(limit)));
            let made = tokio::time::timeout(limit, until_interrupted(self.make(contents, name, console))).await;
            let outcome = made.map_err(too_long).and_then(|made| made);
            if let Err(error) = until_interrupted(self.clear_away(console)).await {
                console.say(format!("The next `oneburst image build` clears away what this one has left: {error}"));
            }
            outcome
        })
        .await
    }

    async fn make(&self, contents: &Contents, name: &str, console: &mut Console<'_>) -> Result<u32, Error> {
        let Self { cloud, options, .. } = *self;
        let (client, catalogue) = (&cloud.client, cloud.catalogue().await?);
        let network = self.network(&catalogue)?;
        let stock = match &options.from {
            Some(Reference::Url(url)) => {
                import::url(cloud.holdings(""), url, &self.name_of(STOCK_IMAGE), console).await?
            }
            Some(image) => catalogue.image(&image.as_typed()).map_err(|error| cloud.blame(error))?.id,
            None => import::stock_debian(cloud.holdings(""), &self.name_of(STOCK_IMAGE), console).await?,
        };
        let description = format!("oneburst {}", env!("CARGO_PKG_VERSION"));
        let empty =
            json!({ "DESCRIPTION": description, "PERSISTENT": "YES", "SIZE": IMAGE_SIZE.mib(), "FORMAT": "qcow2" });
        let image = import::create(client, &self.name_of(UNFINISHED_IMAGE), empty).await?;
        import::until_ready(cloud.holdings(""), image, "the empty disk", console).await?;

        let plan = VmPlan { cloud, name: self.name_of(VM), network, options };
        let builder = TemporaryVm::boot(&plan, stock, Some(image), console).await?;
        builder.run(&contents.command(), contents.archive()?, console).await?;
        self.end_vms(console).await?;
        import::until_ready(cloud.holdings(""), image, "the disk", console).await?;
        client.make_image_persistent(image, false).await?;

        console.say("Checking that the image boots.");
        TemporaryVm::boot(&plan, image, None, console).await?.run(CHECK, Vec::new(), console).await?;
        client.rename_image(image, name).await?;
        Ok(image)
    }

    fn network(&self, catalogue: &Catalogue) -> Result<u32, Error> {
        let of_the_file = self.config.clouds.get(&self.cloud.name).and_then(|table| table.network.clone());
        let typed = self.options.network.as_ref().map(Reference::as_typed).or(of_the_file);
        Ok(catalogue.network(typed.as_deref()).map_err(|error| self.cloud.blame(error))?.id)
    }

    /// A hard terminate copies a persistent disk back too, and the build has synced it.
    async fn end_vms(&self, console: &mut Console<'_>) -> Result<(), Error> {
        let (client, mut progress) = (&self.cloud.client, Progress::new(CLEARING_LIMIT));
        loop {
            let mut vms = client.own_vms().await?;
            vms.retain(|vm| vm.name == self.name_of(VM));
            if vms.is_empty() {
                return Ok(());
            }
            for vm in vms.iter().filter(|vm| vm.state != VmState::ShuttingDown) {
                pass_refusal(client.terminate_hard(vm.id).await)?;
            }
            let lines = vms.iter().map(|vm| format!("ending {}", describe(vm))).collect();
            progress.wait(lines, console).await.map_err(|timeout| Error::State(format!("after {timeout}")))?;
        }
    }

    async fn clear_away(&self, console: &mut Console<'_>) -> Result<(), Error> {
        self.end_vms(console).await?;
        let (client, mut progress) = (&self.cloud.client, Progress::new(CLEARING_LIMIT));
        loop {
            let mut images = client.own_images(self.cloud.user.id).await?;
            images.retain(|image| [STOCK_IMAGE, UNFINISHED_IMAGE].map(|what| self.name_of(what)).contains(&image.name));
            if images.is_empty() {
                return Ok(());
            }
            for image in images.iter().filter(|image| image.state != ImageState::Unfinished) {
                pass_refusal(client.delete_image(image.id, image.state).await)?;
            }
            let lines = images.iter().map(|image| format!("deleting the image {:?}", image.name)).collect();
            progress.wait(lines, console).await.map_err(|timeout| Error::State(format!("after {timeout}")))?;
        }
    }
}

/// Some states take no such request, and pass.
fn pass_refusal(outcome: Result<(), CloudError>) -> Result<(), CloudError> {
    if let Err(CloudError::Refused { .. }) = outcome { Ok(()) } else { outcome }
}

/// Gives `work` up at a signal that would have ended the program. From the first call on, such a signal does nothing else.
pub async fn until_interrupted<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
    let [mut interrupt, mut terminate, mut hangup] =
        kinds.map(|kind| signal(kind).expect("these signals can be caught"));
    tokio::select! {
        outcome = work => return outcome,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        _ = hangup.recv() => {}
    }
    Err(Error::State("it was interrupted".to_owned()))
}
