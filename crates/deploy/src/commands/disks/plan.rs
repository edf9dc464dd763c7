//! How a new controller gets its disks. All is looked up and asked first, and then nothing more is asked.

use std::time::{Duration, UNIX_EPOCH};

use oneburst_cluster::{Config, ProviderKind, Size, State};
use oneburst_model::{Time, VmId, printable, roughly};
use oneburst_opennebula::direct::copies::{Copies, DataCopy, backup_attributes, backup_datastore, in_utc};
use oneburst_opennebula::direct::data_disks::{
    DataDisks, LAST_CONTROLLER, ROLES, UNKNOWN_CONTROLLER, has_held_data, image_template,
};
use oneburst_opennebula::{Datastore, Entry, Error as CloudError, Image, ImageState, listed};
use serde_json::{Map, Value as Json, json};

use super::ending::check_can_be_ended;
use super::placement::{Placement, better_datastore};
use super::restore::restore;
use super::staleness::doubts_about;
use crate::cli::Deploy;
use crate::commands::progress::Progress;
use crate::template::{Disks, sizes};
use crate::{Console, Error};

/// What keeps the data if the controller's host is lost.
enum Protection {
    /// The datastore, since it does not copy.
    Datastore,
    Backups {
        datastore: u32,
    },
    SavedImages,
    None {
        cause: String,
    },
}

/// What the controller starts from.
enum Start {
    /// The disks as they are, or new ones.
    Current,
    /// Disks that may be stale, as the user has agreed.
    Stale,
    Copy(DataCopy),
}

pub struct DiskPlan<'a> {
    disks: DataDisks<'a>,
    state: State,
    images: [Option<Image>; 2],
    copy: Option<DataCopy>,
    doubts: Vec<String>,
    placement: Placement,
    protection: Protection,
    /// The name of a datastore that would not copy, if the boot image were in it.
    better_datastore: Option<String>,
    start: Start,
}

impl<'a> DiskPlan<'a> {
    /// Changes nothing. `None` for a throwaway cluster.
    pub async fn survey(disks: DataDisks<'a>, config: &Config, boot_image: &Entry) -> Result<Option<Self>, Error> {
        let Some(state) = config.data_disks() else { return Ok(None) };
        let (images, datastores) = (disks.images().await?, disks.cloud.datastores().await?);
        let copy = Copies::list(disks).await?.newest().cloned();
        let doubts = doubts_about(disks, &images, copy.is_some()).await?;
        let given = images.iter().flatten().map(|image| image.datastore).next().or(state.datastore);
        let (whole_mib, missing_mib) = mib_of(&images, &state);
        let placement = Placement::choose(&datastores, boot_image.datastore, given, whole_mib);
        let protection = match (backup_datastore(&datastores), config.provider()) {
            _ if !placement.is_on_the_host => Protection::Datastore,
            (Some(backups), _) => Protection::Backups { datastore: backups.id },
            (None, ProviderKind::OneFlow) => Protection::None {
                cause:
                    "your account has no backup datastore, and a controller in a OneFlow service cannot copy its own \
                        disks as one with [clouds.NAME] does"
                        .to_owned(),
            },
            // A new copy is made before the last is deleted.
            (None, ProviderKind::Direct) => {
                let needed_mib = missing_mib + whole_mib * if copy.is_some() { 1 } else { 2 };
                room_for_copies(disks, &datastores, placement.datastore, needed_mib).await?
            }
        };
        let better_datastore = better_datastore(&datastores).map(|datastore| printable(&datastore.name));
        let start = Start::Current;
        Ok(Some(Self { disks, state, images, copy, doubts, placement, protection, better_datastore, start }))
    }

    /// Says what will keep the data, and asks whatever needs the user's word.
    pub fn agree(mut self, options: &Deploy, console: &mut Console<'_>) -> Result<Self, Error> {
        self.agree_on_protection(options, console)?;
        if options.from_copy {
            self.start = Start::Copy(self.copy.clone().ok_or(Error::NoCopy)?);
        } else if !self.doubts.is_empty() {
            self.start = self.choose_start(options, console)?;
        }
        Ok(self)
    }

    /// The disks, for a dry run: in JSON, and as a sentence.
    pub fn describe(&self) -> (Json, String) {
        let datastore = self.placement.datastore;
        let (mut json, mut words) = (Vec::new(), Vec::new());
        for ((image, role), size) in self.images.iter().zip(ROLES).zip(sizes(&self.state)) {
            let (name, size) =
                (self.disks.name_of(role), image.as_ref().map_or(size, |it| Size::from_mib(it.size_mib)));
            json.push(
                json!({ "name": name, "size_mib": size.mib(), "datastore": datastore, "exists": image.is_some() }),
            );
            words.push(format!("{name:?} of {size}, {}", if image.is_some() { "which exists" } else { "to be made" }));
        }
        if matches!(self.protection, Protection::SavedImages) {
            words.push(format!("up to {} of copies", Size::from_mib(2 * mib_of(&self.images, &self.state).0)));
        }
        (json.into(), format!("Disks in datastore {datastore}{}", listed(words)))
    }

    /// For a command that asks nothing.
    pub fn unless_in_doubt(self) -> Result<Self, Error> {
        if self.doubts.is_empty() { Ok(self) } else { Err(Error::DisksAreStale(listed(&self.doubts))) }
    }

    /// Whether the data goes back in time, so that VMs which still run would not fit it.
    pub fn goes_back(&self) -> bool {
        match self.start {
            Start::Current => false,
            Start::Stale => self.placement.is_on_the_host,
            Start::Copy(_) => true,
        }
    }

    fn agree_on_protection(&self, options: &Deploy, console: &mut Console<'_>) -> Result<(), Error> {
        let at_stake = format!(
            "Datastore {} copies the disks to the controller's host, which then has the only current copy of /home",
            self.placement.datastore
        );
        let every = humantime::format_duration(self.state.copy_every);
        match &self.protection {
            Protection::Datastore => return Ok(()),
            Protection::Backups { datastore } => {
                console.say(format!("{at_stake}. It is backed up to datastore {datastore} every {every}."));
            }
            Protection::SavedImages => console.say(format!("{at_stake}. It is copied off that host every {every}.")),
            Protection::None { cause } => console.say(format!(
                "{at_stake}. No copy of it can be made: {cause}. If that host is lost, so is all that was written since \
                 the controller was started."
            )),
        }
        if self.images.iter().any(Option::is_some) {
            return Ok(());
        }
        if let Some(name) = &self.better_datastore {
            console.say(format!("Datastore {name:?} does not copy. To use it, register the oneburst image there."));
        }
        let needs_a_yes = matches!(self.protection, Protection::None { .. }) && !options.dry_run && !options.yes;
        if needs_a_yes && !console.confirm("Deploy all the same?") { Err(Error::NotAgreed) } else { Ok(()) }
    }

    /// `--yes` is no answer here, since whoever passes it has not been told.
    fn choose_start(&self, options: &Deploy, console: &mut Console<'_>) -> Result<Start, Error> {
        let meaning = if self.placement.is_on_the_host {
            "They hold what they did when that controller was started, at best. Later files, users and jobs are not on them"
        } else {
            "This datastore does not copy, so they are most likely as a power cut would leave them"
        };
        console.say(format!("The cluster's disks may be stale{}\n{meaning}.", listed(&self.doubts)));
        let are_there = self.images.iter().all(Option::is_some);
        if options.accept_stale_disks && are_there {
            return Ok(Start::Stale);
        } else if options.dry_run {
            return Ok(Start::Current);
        }
        let mut choices = Vec::new();
        if let Some(copy) = &self.copy {
            let now = Time::from_secs(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
            let when = format!("{}, {} ago", in_utc(copy.made_at), roughly(now.since(copy.made_at)));
            if console
                .confirm(format!("Bring the cluster back from the copy of {when}, and end any VMs that it has left?"))
            {
                return Ok(Start::Copy(copy.clone()));
            }
            choices.push(format!("`oneburst deploy --from-copy` starts from the copy of {when}"));
        }
        if are_there {
            if console.confirm("Use the disks as they are?") {
                return Ok(Start::Stale);
            }
            choices.push("`oneburst deploy --accept-stale-disks` starts from the disks as they are".to_owned());
        }
        choices.push(
            "`oneburst destroy --delete-data` gives the data up, so that the next deploy starts afresh".to_owned(),
        );
        Err(Error::NoStartChosen(listed(choices)))
    }

    /// Makes or restores the disks, and waits until a new VM can have both.
    pub async fn carry_out(&self, limit: Duration, console: &mut Console<'_>) -> Result<Disks, Error> {
        let (disks, datastore) = (self.disks, self.placement.datastore);
        match &self.start {
            Start::Copy(copy) => {
                restore(disks, copy, datastore, mib_of(&self.images, &self.state).0, console).await?;
                console.say(format!("The disks are now those of {}.", in_utc(copy.made_at)));
            }
            Start::Stale => {
                for image in self.images.iter().flatten() {
                    // First, so that a disk whose data never reached it is not taken for a new one.
                    disks.cloud.set_image_attribute(image.id, LAST_CONTROLLER, UNKNOWN_CONTROLLER).await?;
                    if image.state == ImageState::Error {
                        disks.cloud.enable_image(image.id).await?;
                    }
                }
            }
            Start::Current => self.make_missing(console).await?,
        }
        let images = self.until_free(limit, console).await?;
        let mut attributes = Map::new();
        if let Protection::Backups { datastore } = self.protection {
            attributes = backup_attributes(datastore, self.state.copy_every);
        }
        if let Some(driver) = &self.placement.system_driver {
            attributes.insert("SCHED_DS_REQUIREMENTS".to_owned(), json!(format!("TM_MAD = {driver}")));
        }
        Ok(Disks::by_id(images.each_ref().map(|image| image.id), images.iter().any(has_held_data), attributes))
    }

    async fn make_missing(&self, console: &mut Console<'_>) -> Result<(), Error> {
        for ((image, role), size) in self.images.iter().zip(ROLES).zip(sizes(&self.state)) {
            let name = self.disks.name_of(role);
            match image {
                Some(image) if image.state == ImageState::Disabled => self.disks.cloud.enable_image(image.id).await?,
                Some(_) => {}
                None => {
                    match self.disks.cloud.create_image(image_template(&name, size), self.placement.datastore).await {
                        Ok(id) => console.say(format!("Made the disk {name:?} of {size}, image {id}.")),
                        Err(CloudError::Refused { reason, .. }) => {
                            return Err(Error::DiskRefused { name, size, reason });
                        }
                        Err(error) => return Err(error.into()),
                    }
                }
            }
        }
        Ok(())
    }

    async fn until_free(&self, limit: Duration, console: &mut Console<'_>) -> Result<[Image; 2], Error> {
        let mut progress = Progress::new(limit);
        loop {
            let (mut free, mut lines) = (Vec::new(), Vec::new());
            for (image, role) in self.disks.images().await?.into_iter().zip(ROLES) {
                let name = self.disks.name_of(role);
                let image =
                    image.ok_or_else(|| Error::State(format!("the disk {name:?} has gone; see `oneimage list`")))?;
                match (image.holder, image.state) {
                    _ if !image.is_persistent => {
                        let advice = format!("run `oneimage persistent {}`", image.id);
                        return Err(Error::State(format!("the disk {name:?} would keep nothing: {advice}")));
                    }
                    (Some(vm), _) => {
                        let holder = self.disks.cloud.vm_record(VmId(vm)).await?.disks();
                        check_can_be_ended(&holder)?;
                        progress.note_copying(&holder);
                        lines.push(format!("VM {vm} has the disk {name:?}"));
                    }
                    (None, ImageState::Ready) => free.push(image),
                    (None, ImageState::Error) => {
                        let doubt = format!("the disk {name:?} is in ERROR; see `oneimage show {}`", image.id);
                        return Err(Error::DisksAreStale(listed([doubt])));
                    }
                    (None, _) => {
                        lines.push(format!("the disk {name:?} is not ready; see `oneimage show {}`", image.id))
                    }
                }
            }
            if let Ok(both) = free.try_into() {
                return Ok(both);
            }
            progress.wait(lines, console).await.map_err(|timeout| Error::State(format!("after {timeout}")))?;
        }
    }
}

/// The size of both disks, and of those that are yet to be made.
fn mib_of(images: &[Option<Image>; 2], state: &State) -> (u64, u64) {
    let (mut whole, mut missing) = (0, 0);
    for (image, size) in images.iter().zip(sizes(state)) {
        whole += image.as_ref().map_or(size.mib(), |image| image.size_mib);
        missing += if image.is_none() { size.mib() } else { 0 };
    }
    (whole, missing)
}

async fn room_for_copies(
    disks: DataDisks<'_>,
    datastores: &[Datastore],
    datastore: u32,
    needed_mib: u64,
) -> Result<Protection, CloudError> {
    let free = datastores.iter().find(|it| it.id == datastore).and_then(|it| it.free_mib);
    let limits =
        [("the datastore has", free), ("your quota there leaves", disks.cloud.quota_left_in(datastore).await?)];
    for (what, room) in limits {
        if let Some(room) = room.filter(|room| *room < needed_mib) {
            let (needed, room) = (Size::from_mib(needed_mib), Size::from_mib(room));
            let cause = format!(
                "with the copies, the disks need {needed}, and {what} {room}; set a smaller `home` under [state]"
            );
            return Ok(Protection::None { cause });
        }
    }
    Ok(Protection::SavedImages)
}
