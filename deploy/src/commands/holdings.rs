//! What a cluster has beside its VMs, and may keep when they go: the disks of `[state]`, reserved addresses, and the login
//! nodes' host key. Each is found by its name, so a command that is cut off loses none.

use std::time::Duration;

use oneburst_cluster::{Config, Size, State};
use oneburst_direct::names::random_text;
use oneburst_model::lasting::DISKS_VARIABLE;
use oneburst_opennebula::template_text::render;
use oneburst_opennebula::{Cloud, Entry, Error as CloudError, VmRecord, listed, reservation_prefix, xml};
use serde_json::json;

use super::watch::Progress;
use crate::cli::Destroy;
use crate::template::Disks;
use crate::{Console, Error};

/// The states of an image.
const READY: u8 = 1;
const DISABLED: u8 = 3;
const ERROR: u8 = 5;
const DISKS: [&str; 2] = ["state", "home"];
const HOST_KEY: &str = "SEED";
const RESIZE_LIMIT: Duration = Duration::from_secs(600);

pub struct Holdings<'a> {
    pub cloud: &'a Cloud,
    pub user: u32,
    pub cluster: &'a str,
}

fn sizes(state: &State) -> [Size; 2] {
    [state.size, state.home]
}

impl Holdings<'_> {
    fn name_of(&self, what: &str) -> String {
        format!("oneburst-{} ({what})", self.cluster)
    }

    async fn images(&self) -> Result<[Option<Entry>; 2], CloudError> {
        let all = self.cloud.images().await?;
        Ok(DISKS.map(|disk| all.iter().find(|it| it.owner == self.user && it.name == self.name_of(disk)).cloned()))
    }

    pub async fn has_disks(&self) -> Result<bool, CloudError> {
        Ok(self.images().await?.iter().any(Option::is_some))
    }

    /// Refuses a file that does not fit the disks that there are, or the `controller` that runs.
    pub async fn check(&self, config: &Config, controller: Option<&VmRecord>) -> Result<(), Error> {
        let images = self.images().await?;
        let Some(state) = &config.state else {
            let problem =
                "the cluster has disks from [state]: put that table back, or run `oneburst destroy --delete-data`";
            return if images.iter().any(Option::is_some) { Err(Error::State(problem.to_owned())) } else { Ok(()) };
        };
        if controller.is_some_and(|it| it.context_variable(DISKS_VARIABLE).is_none()) {
            let problem =
                "a running cluster cannot gain [state]; \"Moving a cluster onto disks\" in the manual has the steps";
            return Err(Error::State(problem.to_owned()));
        }
        for (image, wanted) in images.iter().zip(sizes(state)).filter_map(|(image, size)| Some((image.as_ref()?, size)))
        {
            let mib = controller.and_then(|vm| vm.disk_of(image.id)).map_or(image.size_mib, |(_, mib)| mib);
            if wanted.mib() < mib {
                let has = Size::from_mib(mib);
                return Err(Error::State(format!(
                    "the disk {:?} has {has}, and cannot shrink to {wanted}",
                    image.name
                )));
            }
        }
        Ok(())
    }

    /// Makes the disks that are missing, and waits until a new VM can have both.
    pub async fn provide_disks(
        &self,
        state: &State,
        boot_image: &Entry,
        limit: Duration,
        console: &mut Console<'_>,
    ) -> Result<Disks, Error> {
        let (mut progress, mut is_first_look) = (Progress::new(limit), true);
        loop {
            let (mut ready, mut lines) = (Vec::new(), Vec::new());
            for ((image, disk), size) in self.images().await?.into_iter().zip(DISKS).zip(sizes(state)) {
                let name = self.name_of(disk);
                match image {
                    None if is_first_look => {
                        let id = self.make_disk(&name, size, state.datastore.unwrap_or(boot_image.datastore)).await?;
                        console.say(format!("Made the disk {name:?} of {size}, image {id}."));
                    }
                    None => return Err(Error::State(format!("the disk {name:?} has gone; see `oneimage list`"))),
                    Some(image) if !image.persistent => {
                        let advice = format!("run `oneimage persistent {}`", image.id);
                        return Err(Error::State(format!("the disk {name:?} would keep nothing: {advice}")));
                    }
                    Some(image) => match (image.holder(), image.state) {
                        (Some(vm), _) => lines.push(format!("VM {vm} has the disk {name:?}")),
                        (None, READY) => ready.push(image.id),
                        // oned leaves the disks of a VM that failed so, though nothing is wrong with them.
                        (None, ERROR | DISABLED) if is_first_look => self.cloud.enable_image(image.id).await?,
                        (None, _) => {
                            lines.push(format!("the disk {name:?} is not ready; see `oneimage show {}`", image.id))
                        }
                    },
                }
            }
            if let Ok(ids) = ready.try_into() {
                return Ok(Disks(ids));
            }
            is_first_look = false;
            progress.show(lines, console);
            progress
                .pause()
                .await
                .map_err(|waited| Error::State(format!("after {waited}{}", listed(progress.last()))))?;
        }
    }

    async fn make_disk(&self, name: &str, size: Size, datastore: u32) -> Result<u32, CloudError> {
        let image = json!({
            "NAME": name, "TYPE": "DATABLOCK", "PERSISTENT": "YES", "SIZE": size.mib().to_string(), "FORMAT": "raw",
            "DEV_PREFIX": "vd", "DESCRIPTION": "A cluster's data. `oneburst destroy --delete-data` deletes it.",
        });
        self.cloud.create_image(render(image.as_object().into_iter().flatten()), datastore).await
    }

    /// The controller grows its file systems to match.
    pub async fn grow_disks(
        &self,
        state: &State,
        controller: &VmRecord,
        console: &mut Console<'_>,
    ) -> Result<(), Error> {
        let (id, progress) = (controller.vm.id, Progress::new(RESIZE_LIMIT));
        let images =
            self.images().await?.into_iter().zip(sizes(state)).filter_map(|(image, size)| Some((image?, size)));
        for (image, size) in images {
            let is_smaller = |vm: &VmRecord| vm.disk_of(image.id).filter(|(_, mib)| *mib < size.mib());
            let Some((disk, _)) = is_smaller(controller) else { continue };
            console.say(format!("The disk {:?} grows to {size}.", image.name));
            self.cloud.grow_disk(id, disk, size.mib()).await?;
            // oned takes the new size back if the hypervisor fails.
            let mut vm = self.cloud.vm_record(id).await?;
            while vm.is_resizing_a_disk() && progress.pause().await.is_ok() {
                vm = self.cloud.vm_record(id).await?;
            }
            if is_smaller(&vm).is_some() {
                return Err(Error::State(format!("the disk {:?} has not grown; see `onevm show {id}`", image.name)));
            }
        }
        Ok(())
    }

    async fn reservations(&self) -> Result<Vec<Entry>, CloudError> {
        let mut all = self.cloud.networks_and_reservations().await?;
        all.retain(|it| it.owner == self.user && it.name.starts_with(&reservation_prefix(self.cluster)));
        Ok(all)
    }

    /// The id of a reservation of at least that many addresses of the `network`.
    pub async fn reserve(&self, role: &str, network: u32, addresses: u32) -> Result<u32, CloudError> {
        let name = format!("{}{role} on {network})", reservation_prefix(self.cluster));
        let earlier = self.reservations().await?.into_iter().find(|it| it.name == name);
        let lacking = addresses.saturating_sub(earlier.as_ref().map_or(0, Entry::addresses));
        let which = match earlier {
            Some(earlier) if lacking == 0 => return Ok(earlier.id),
            Some(earlier) => ("NETWORK_ID", json!(earlier.id.to_string())),
            None => ("NAME", json!(name)),
        };
        self.cloud
            .reserve_addresses(network, render([(which.0, &which.1), ("SIZE", &json!(lacking.to_string()))]))
            .await
    }

    async fn host_key_template(&self) -> Result<Option<u32>, CloudError> {
        let (all, name) = (self.cloud.vm_templates().await?, self.name_of("host key"));
        Ok(all.iter().find(|it| it.owner == self.user && it.name == name).map(|it| it.id))
    }

    /// The seed of the login nodes' host key. It is kept in a VM template, which only the account can read.
    pub async fn host_key(&self) -> Result<String, Error> {
        let name = self.name_of("host key");
        let Some(id) = self.host_key_template().await? else {
            let seed = random_text();
            self.cloud.create_vm_template(render([("NAME", &json!(name)), (HOST_KEY, &json!(seed))])).await?;
            return Ok(seed);
        };
        let seed = xml::text(&self.cloud.vm_template(id).await?[HOST_KEY]).map(str::to_owned);
        seed.ok_or_else(|| Error::State(format!("your VM template {name:?} holds no key; delete it to get a new one")))
    }

    /// Asks whether a cluster is to go, with its `vms` if it has any. Says whether it has disks that are to stay.
    pub async fn confirm_destroy(
        &self,
        vms: Option<String>,
        options: &Destroy,
        console: &mut Console<'_>,
    ) -> Result<bool, Error> {
        let (has_disks, name) = (self.has_disks().await?, self.cluster);
        let question = match (vms, has_disks, options.delete_data) {
            (Some(vms), false, _) => {
                format!("Destroy cluster {name}{vms}? Running jobs and all files on their disks are lost.")
            }
            (Some(vms), true, false) => {
                format!("Destroy cluster {name}{vms}? Running jobs are cut short. Its data is kept.")
            }
            (vms, true, true) => format!(
                "Destroy cluster {name}{}, and delete its data? /home, the users and the job history are lost for good.",
                vms.unwrap_or_default()
            ),
            (None, ..) => return Ok(has_disks),
        };
        if options.yes || console.confirm(question) {
            Ok(has_disks && !options.delete_data)
        } else {
            Err(Error::Declined)
        }
    }

    /// For when the cluster's VMs have gone. Returns the ids of the disks that stay.
    pub async fn release(&self, keeps_disks: bool, console: &mut Console<'_>) -> Result<Vec<u32>, Error> {
        let images: Vec<_> = self.images().await?.into_iter().flatten().collect();
        if keeps_disks {
            let disks = listed(images.iter().map(|image| format!("image {}, {:?}", image.id, image.name)));
            console
                .say(format!("Its data is kept for the next `oneburst deploy`, until `destroy --delete-data`{disks}"));
            return Ok(images.iter().map(|image| image.id).collect());
        }
        for reservation in self.reservations().await? {
            self.cloud.delete_network(reservation.id).await?;
        }
        if let Some(template) = self.host_key_template().await? {
            self.cloud.delete_vm_template(template).await?;
        }
        for image in images {
            self.cloud.delete_image(image.id).await?;
            console.say(format!("Deleted the disk {:?}.", image.name));
        }
        Ok(Vec::new())
    }
}
