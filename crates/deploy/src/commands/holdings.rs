//! What a cluster has beside its VMs, and may keep when they go: its data disks, reserved addresses, and the login nodes'
//! host key. Each is found by its name, so a command that is cut off loses none.

use oneburst_opennebula::direct::copies::Copies;
use oneburst_opennebula::direct::data_disks::{DataDisks, name_of};
use oneburst_opennebula::direct::names::random_text;
use oneburst_opennebula::direct::{Reservations, Witness};
use oneburst_opennebula::template_text::render;
use oneburst_opennebula::{Cloud, Entry, Error as CloudError, listed, xml};
use serde_json::json;

use super::disks;
use crate::cli::Destroy;
use crate::{Console, Error};

const HOST_KEY: &str = "SEED";

/// What `destroy` does with a cluster's data.
pub enum DataFate {
    NoDisks,
    Kept,
    /// The disks stay, and were stale before the command began, for these reasons.
    KeptInDoubt(Vec<String>),
    Deleted,
}

impl DataFate {
    pub fn keeps_disks(&self) -> bool {
        matches!(self, Self::Kept | Self::KeptInDoubt(_))
    }
}

/// One cluster's things in the account of `user`, who is the caller.
#[derive(Clone, Copy)]
pub struct Holdings<'a> {
    pub cloud: &'a Cloud,
    pub user: u32,
    pub cluster: &'a str,
}

impl<'a> Holdings<'a> {
    pub fn disks(&self) -> DataDisks<'a> {
        DataDisks { cloud: self.cloud, user: self.user, cluster: self.cluster }
    }

    /// The account's VM template with that name. oned can make two at the same moment, and then the earlier counts.
    pub async fn template(&self, name: &str) -> Result<Option<Entry>, CloudError> {
        let named = self.cloud.own_vm_templates(self.user).await?.into_iter().filter(|template| template.name == name);
        Ok(named.min_by_key(|template| template.id))
    }

    /// The name of the VM template that `deploy` makes for a OneFlow service. `oneburst template` gives another name, so
    /// one that was made by hand is never touched.
    pub fn deployed_template_name(&self) -> String {
        name_of(self.cluster, "deployed")
    }

    pub async fn deployed_template(&self) -> Result<Option<Entry>, CloudError> {
        self.template(&self.deployed_template_name()).await
    }

    /// Whether there is a disk, or a copy of the disks.
    pub async fn has_data(&self) -> Result<bool, CloudError> {
        let has_disks = self.disks().images().await?.iter().any(Option::is_some);
        Ok(has_disks || Copies::list(self.disks()).await?.newest().is_some())
    }

    pub fn reservations(&self) -> Reservations<'a> {
        Reservations { cloud: self.cloud, user: self.user, cluster: self.cluster }
    }

    pub fn witness(&self) -> Witness<'a> {
        Witness { cloud: self.cloud, user: self.user, cluster: self.cluster }
    }

    /// The seed of the login nodes' host key. It is kept in a VM template, which only the account can read.
    pub async fn host_key(&self) -> Result<String, Error> {
        let name = name_of(self.cluster, "host key");
        let Some(template) = self.template(&name).await? else {
            let seed = random_text();
            self.cloud.create_vm_template(render([("NAME", &json!(name)), (HOST_KEY, &json!(seed))])).await?;
            return Ok(seed);
        };
        let seed = xml::text(&template.attributes()[HOST_KEY]).map(str::to_owned);
        seed.ok_or_else(|| Error::State(format!("your VM template {name:?} holds no key; delete it to get a new one")))
    }

    /// Asks whether a cluster is to go, with its `vms` if it has any.
    pub async fn confirm_destroy(
        &self,
        vms: Option<String>,
        options: &Destroy,
        console: &mut Console<'_>,
    ) -> Result<DataFate, Error> {
        let name = self.cluster;
        let doubts = disks::doubts_about(self.disks(), &self.disks().images().await?, false).await?;
        let has_data = self.has_data().await?;
        let fate = match (has_data, options.delete_data) {
            (_, true) => DataFate::Deleted,
            (false, false) => DataFate::NoDisks,
            (true, false) if doubts.is_empty() => DataFate::Kept,
            (true, false) => DataFate::KeptInDoubt(doubts),
        };
        let question = match (vms, &fate) {
            (vms, DataFate::Deleted) if has_data => format!(
                "Destroy cluster {name}{}, and delete its data with every copy? /home, the users and the job history \
                 are lost for good.",
                vms.unwrap_or_default()
            ),
            (Some(vms), DataFate::NoDisks | DataFate::Deleted) => {
                format!("Destroy cluster {name}{vms}? Running jobs and all files on their disks are lost.")
            }
            (Some(vms), DataFate::Kept) => {
                format!("Destroy cluster {name}{vms}? Running jobs are cut short. Its data is kept.")
            }
            (Some(vms), DataFate::KeptInDoubt(_)) => {
                format!("Destroy cluster {name}{vms}? Running jobs are cut short.")
            }
            (None, _) => return Ok(fate),
        };
        if options.yes || console.confirm(question) { Ok(fate) } else { Err(Error::Declined) }
    }

    /// For when the cluster's VMs have gone. Returns the ids of the disks that stay.
    pub async fn release(&self, fate: &DataFate, console: &mut Console<'_>) -> Result<Vec<u32>, Error> {
        let images: Vec<_> = self.disks().images().await?.into_iter().flatten().collect();
        match fate {
            DataFate::Kept => {
                disks::check_are_current(self.disks()).await?;
                let disks = listed(images.iter().map(|image| format!("image {}, {:?}", image.id, image.name)));
                console.say(format!(
                    "Its data is kept for the next `oneburst deploy`, until `destroy --delete-data`{disks}"
                ));
            }
            DataFate::KeptInDoubt(doubts) => console.say(format!(
                "Its disks were stale already, and are left as they are. `oneburst deploy` shows the ways on{}",
                listed(doubts)
            )),
            DataFate::NoDisks => return self.delete_addresses_and_key().await.map(|()| Vec::new()),
            DataFate::Deleted => {
                self.delete_addresses_and_key().await?;
                return disks::delete_all(self.disks(), console).await.map(|()| Vec::new());
            }
        }
        Ok(images.iter().map(|image| image.id).collect())
    }

    async fn delete_addresses_and_key(&self) -> Result<(), Error> {
        for reservation in self.reservations().list().await? {
            self.cloud.delete_network(reservation.id).await?;
        }
        if let Some(template) = self.template(&name_of(self.cluster, "host key")).await? {
            self.cloud.delete_vm_template(template.id).await?;
        }
        Ok(self.witness().forget_all().await?)
    }
}
