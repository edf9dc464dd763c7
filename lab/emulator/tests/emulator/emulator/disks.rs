//! Where the contents of a persistent disk go, also when OneFlow deletes its VM.

use std::sync::Arc;
use std::time::Duration;

use oneburst_emulator::{
    Account, Datastore, Fault, FaultScope, FrontEnd, Inventory, MemoryStorage, RoleSpec, ServiceSpec, Settings,
    VmAction, Volume,
};
use oneburst_model::VmState;
use oneburst_onegate::ServiceState;
use tokio::time::Instant;

use super::CONTROLLER;
use crate::cloud::Cloud;
use crate::rpc_disks::make_disk;

const ADMINISTRATOR: u32 = 0;
const USER: u32 = 2;

/// A service of one VM, whose guest has written "new" over the "old" of a 200 GiB disk.
struct Written {
    cloud: Cloud,
    storage: Arc<MemoryStorage>,
    image: Volume,
}

impl Written {
    async fn on(datastore: Datastore, owner: u32) -> Self {
        let settings = Settings { copy_time_per_gib: Duration::from_secs(2), ..Settings::default() };
        let cloud = Cloud::empty(settings, Duration::ZERO);
        let inventory =
            Inventory { datastores: vec![datastore], ..Inventory::new(Account::new(owner, "owner", "secret")) };
        let image = make_disk(&FrontEnd::new(cloud.emulator.clone(), inventory), "owner", 200 << 10).await;
        let storage = Arc::new(MemoryStorage::default());
        storage.write(Volume::Image(image), "old");
        cloud.emulator.use_storage(storage.clone());

        let role = RoleSpec { images: vec![image], owner, ..RoleSpec::new("controller", 1) };
        cloud.emulator.instantiate(ServiceSpec::new("one", vec![role])).unwrap();
        cloud.bring_up().await;
        let seen_by_guest = cloud.booted(CONTROLLER).disks[0].volume(CONTROLLER);
        assert_eq!(storage.read(seen_by_guest).unwrap(), "old");
        storage.write(seen_by_guest, "new");
        Self { cloud, storage, image: Volume::Image(image) }
    }

    async fn until(&self, state: &str) {
        self.cloud.until(|emulator| emulator.vm(CONTROLLER).unwrap().state_name == state).await;
    }

    /// What the image holds once the VM is gone, when nothing else may be left.
    async fn in_the_end(&self) -> String {
        self.cloud.until_vm(CONTROLLER, VmState::Done).await;
        self.cloud.until(|_| self.storage.all().len() == 1).await;
        self.storage.read(self.image).unwrap()
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_back_takes_time_by_the_size_of_the_disk_and_only_then_changes_the_image() {
    let written = Written::on(Datastore::copying(1), USER).await;
    let started = Instant::now();
    written.cloud.emulator.act(CONTROLLER, VmAction::Terminate).unwrap();
    written.until("EPILOG").await;
    assert_eq!(written.storage.read(written.image).unwrap(), "old");
    assert_eq!(written.in_the_end().await, "new");
    assert_eq!(started.elapsed().as_secs(), 400);
}

#[tokio::test(start_paused = true)]
async fn a_delete_loses_what_was_written_unless_the_datastore_is_shared() {
    for (datastore, left) in [(Datastore::copying(1), "old"), (Datastore::shared(1), "new")] {
        let written = Written::on(datastore, USER).await;
        written.cloud.emulator.vanish(CONTROLLER).unwrap();
        assert_eq!(written.in_the_end().await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn recovering_a_service_whose_copy_back_has_failed_saves_the_disk_only_for_an_administrator() {
    for (owner, left) in [(ADMINISTRATOR, "new"), (USER, "old")] {
        let written = Written::on(Datastore::copying(1), owner).await;
        let Cloud { emulator, service, .. } = &written.cloud;
        emulator.start_fault(Fault::CopyBackFails, FaultScope::default()).unwrap();
        emulator.undeploy(*service, false).await.unwrap();
        written.cloud.until_service(ServiceState::FailedUndeploying).await;
        emulator.end_fault(Fault::CopyBackFails);
        emulator.recover(*service).unwrap();
        assert_eq!(written.in_the_end().await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn deleting_a_service_during_a_sound_copy_back_loses_the_disk_only_for_an_administrator() {
    for (owner, left) in [(ADMINISTRATOR, "old"), (USER, "new")] {
        let written = Written::on(Datastore::copying(1), owner).await;
        written.cloud.emulator.act(CONTROLLER, VmAction::Terminate).unwrap();
        written.until("EPILOG").await;
        written.cloud.emulator.undeploy(written.cloud.service, false).await.unwrap();
        assert_eq!(written.in_the_end().await, left);
    }
}
