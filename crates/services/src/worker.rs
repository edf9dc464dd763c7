//! Gives a worker the site's users, mounts and InfiniBand address, and keeps them as the controller has them.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use oneburst_appliance::backoff::Backoff;
use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::guest::directory::{self, sssd};
use oneburst_appliance::guest::record::SiteRecord;
use oneburst_appliance::guest::storage::{self, Export};
use oneburst_appliance::guest::{infiniband, system};
use oneburst_model::VmId;
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::{Error, Result, feed};

const MEMORY: &str = "site-member.json";
const SSSD_EVERY: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(15);

static FOLLOWER: Mutex<Option<JoinHandle<()>>> = Mutex::new(None);

/// Where a worker is.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Place {
    pub vm: VmId,
    pub address: Ipv4Addr,
    pub controller: Ipv4Addr,
    /// Set where it is not the usual one.
    #[serde(default)]
    pub feed_port: Option<u16>,
}

impl Place {
    fn feed(&self) -> SocketAddrV4 {
        SocketAddrV4::new(self.controller, self.feed_port.unwrap_or(feed::PORT))
    }
}

#[derive(Serialize, Deserialize)]
struct Member {
    place: Place,
    record: SiteRecord,
}

/// Returns once jobs would find their users and files. Munge must work. `record` is the cluster record's `site`.
pub async fn prepare(place: Place, record: &serde_json::Value) -> Result<()> {
    let record = Option::deserialize(record).map_err(Error::failed("read the site's part of the cluster record"))?;
    replace_follower(None);
    let applied = Member { place, record: record.unwrap_or_default() }.apply().await;
    resume();
    applied
}

/// Follows the controller in the background, if this VM has been prepared since it booted.
pub fn resume() {
    let member = system::load::<Member>(system::in_run(MEMORY)).filter(|member| member.record.revision != 0);
    replace_follower(member.map(|member| tokio::spawn(member.follow())));
}

/// Stops following the controller until the next [`prepare`].
pub fn pause() {
    replace_follower(None);
}

fn replace_follower(new: Option<JoinHandle<()>>) {
    let old = std::mem::replace(&mut *FOLLOWER.lock().unwrap_or_else(PoisonError::into_inner), new);
    old.inspect(JoinHandle::abort);
}

impl Member {
    async fn apply(&self) -> Result<()> {
        let Self { place, record } = self;
        record.local_users.install()?;
        if let Some(keys) = &record.root_keys {
            keys.install(std::path::Path::new(oneburst_appliance::guest::root_keys::DIR))?;
        }
        let users = async {
            let Some(source) = &record.directory else { return sssd::retire().await };
            let (running, readable) = tokio::join!(sssd::run(source, sssd::WORKER_CACHE), directory::check(source));
            running.and(readable)
        };
        let network = async {
            let Some(subnet) = record.infiniband else { return Ok(()) };
            infiniband::bring_up(subnet, place.address).await
        };
        // An export may be reached over InfiniBand.
        let (users, files) = tokio::join!(users, async { network.await.and(self.mount().await) });
        users.and(files)?;
        system::save(system::in_run(MEMORY), self)
    }

    async fn mount(&self) -> Result<()> {
        let (Place { vm, controller, .. }, mut mounts) = (self.place, self.record.mounts.clone());
        if mounts.controller_home && !storage::is_shared_by_the_site(storage::HOME) {
            feed::seek_admission(self.place.feed(), vm).await?;
            mounts.home = Some(Export::home_of(controller));
        }
        storage::mount_all(&mounts).await
    }

    /// Waits a while for a record other than the `known` one, and returns the revision that is then in force.
    async fn take_next(&self, known: u32, wants_sssd: &tokio::sync::Mutex<bool>) -> Result<u32> {
        let Some(record) = feed::watch(self.place.feed(), known).await? else { return Ok(known) };
        let mut wants_sssd = wants_sssd.lock().await;
        *wants_sssd = record.directory.is_some();
        let member = Member { place: self.place, record };
        member.apply().await.map(|()| member.record.revision)
    }

    async fn take_next_patiently(&self, known: u32, wants_sssd: &tokio::sync::Mutex<bool>) -> u32 {
        let mut backoff = Backoff::new(FIRST_RETRY, LAST_RETRY);
        let mut logged: Option<String> = None;
        loop {
            let error = match self.take_next(known, wants_sssd).await {
                Ok(revision) => return revision,
                Err(error) => error.to_string(),
            };
            match &mut logged {
                // One failure is ordinary: the controller's agent restarts.
                None => logged = Some(String::new()),
                Some(logged) if *logged == error => {}
                Some(logged) => {
                    tracing::warn!("{error}; this node keeps the users and mounts that it has");
                    *logged = error;
                }
            }
            backoff.wait().await;
        }
    }

    /// Never returns.
    async fn follow(self) {
        // Locked while a record is applied, which may stop SSSD.
        let wants_sssd = tokio::sync::Mutex::new(self.record.directory.is_some());
        let changes = async {
            let mut known = self.record.revision;
            loop {
                known = self.take_next_patiently(known, &wants_sssd).await;
            }
        };
        tokio::join!(changes, keep_sssd_running(&wants_sssd));
    }
}

async fn keep_sssd_running(wanted: &tokio::sync::Mutex<bool>) {
    loop {
        sleep(SSSD_EVERY).await;
        let wanted = wanted.lock().await;
        if *wanted
            && !Daemon::sssd().is_running()
            && let Err(error) = sssd::start().await
        {
            tracing::error!("{error}");
            drop(wanted);
            sleep(LAST_RETRY).await;
        }
    }
}
