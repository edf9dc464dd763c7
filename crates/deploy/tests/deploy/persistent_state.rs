//! A cluster with data disks, and what a test can do to them and ask of them.

use oneburst_emulator::{DatastoreKind, Image, Inventory, VmAction, Volume};
use oneburst_model::{Time, VmId, VmState};
use oneburst_opennebula::direct::copies::saved_name;
use oneburst_opennebula::direct::data_disks::{DataDisks, ROLES};
use oneburst_opennebula::{Cloud, ImageState, Phase};

use crate::guest::data_volumes;
use crate::rig::Rig;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Provider {
    Direct,
    OneFlow,
}

pub fn without_backups(cloud: &mut Inventory) {
    cloud.datastores.retain(|datastore| datastore.kind != DatastoreKind::Backup);
}

impl Rig {
    /// Its file has no `[state]`. The cloud also has the images `next` and `later`.
    pub async fn with_data_disks(provider: Provider, edit: impl FnOnce(&mut Inventory)) -> Self {
        let rig = Self::with("", |cloud| {
            cloud.images.extend([Image::new(1, "next", 0), Image::new(2, "later", 0)]);
            edit(cloud);
        })
        .await;
        if provider == Provider::Direct {
            rig.write("cluster.toml", &format!("[clouds.home]\nendpoint = '{}'\n", rig.oned));
        }
        rig
    }

    /// Deployed, with `data` on both disks.
    pub async fn holding(data: &str, provider: Provider, edit: impl FnOnce(&mut Inventory)) -> Self {
        let rig = Self::with_data_disks(provider, edit).await;
        rig.run("deploy --yes").await.ok();
        rig.write_data(data);
        rig
    }

    pub fn client(&self) -> Cloud {
        let credentials = self.read("one_auth");
        let (user, password) = credentials.trim_end().split_once(':').unwrap();
        Cloud::with_login(&self.oned, user, password, None).unwrap()
    }

    async fn user(&self) -> u32 {
        self.client().user().await.unwrap().id
    }

    pub fn controller(&self) -> VmId {
        self.guest("controller").id
    }

    pub fn controller_runs(&self) -> bool {
        self.emulator.vm(self.controller()).unwrap().state == VmState::Running
    }

    pub fn write_data(&self, data: &str) {
        data_volumes(&self.guest("controller")).into_iter().for_each(|volume| self.storage.write(volume, data));
    }

    /// What the latest controller has on both its disks.
    pub fn data_of_the_controller(&self) -> Option<String> {
        self.on_both(data_volumes(&self.guest("controller")))
    }

    /// What both images in the datastore have.
    pub async fn data_in_the_images(&self) -> Option<String> {
        let client = self.client();
        let images = DataDisks { cloud: &client, user: self.user().await, cluster: "one" }.images().await.unwrap();
        self.on_both(images.iter().flatten().map(|image| Volume::Image(image.id)).collect())
    }

    fn on_both(&self, volumes: Vec<Volume>) -> Option<String> {
        let [state, home] = <[_; 2]>::try_from(volumes).ok()?.map(|volume| self.storage.read(volume));
        state.filter(|state| home.as_ref() == Some(state))
    }

    pub async fn own_image_names(&self) -> Vec<String> {
        self.client().own_images(self.user().await).await.unwrap().into_iter().map(|image| image.name).collect()
    }

    /// Saves both disks, as the controller does each day.
    pub async fn save_disks(&self, time: Time) {
        let client = self.client();
        let disks = DataDisks { cloud: &client, user: self.user().await, cluster: "one" };
        for (role, disk) in ROLES.into_iter().zip(1..) {
            let id = client.save_disk_as(self.controller(), disk, &saved_name(disks, role, time)).await.unwrap();
            let is_whole = |image: &oneburst_opennebula::Image| image.id == id && image.state == ImageState::Ready;
            while !client.own_images(self.user().await).await.unwrap().iter().any(is_whole) {
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            }
        }
    }

    /// Waits until no VM is on its way to another state, and returns those that have failed with data on their hosts.
    pub async fn settle(&self) -> Vec<VmId> {
        let client = self.client();
        loop {
            let mut phases = Vec::new();
            for vm in client.own_vms().await.unwrap() {
                phases.push((vm.id, client.vm_record(vm.id).await.unwrap().disks().phase));
            }
            let is_on_its_way =
                |phase| matches!(phase, Phase::Unplaced | Phase::PoweringOff | Phase::Copying | Phase::Changing);
            if !phases.iter().any(|(_, phase)| is_on_its_way(*phase)) {
                return phases.into_iter().filter(|(_, phase)| *phase == Phase::Failed).map(|(id, _)| id).collect();
            }
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    }

    /// Does as the cloud's administrator is asked to.
    pub async fn retry_failed_vms(&self) {
        for vm in self.settle().await {
            self.emulator.act(vm, VmAction::Retry).unwrap();
        }
        self.settle().await;
    }

    /// The controller's host is lost for good, and the administrator deletes the VM.
    pub async fn lose_the_controller(&self) {
        let controller = self.controller();
        self.emulator.vanish(controller).unwrap();
        self.until(|cloud| cloud.vm(controller).unwrap().state == VmState::Done).await;
    }
}
