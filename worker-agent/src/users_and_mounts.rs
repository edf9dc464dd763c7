//! Gives this VM the cluster's users, mounts and InfiniBand address, keeps them as the controller has them, and keeps
//! SSSD running.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use oneburst_appliance::backoff::Backoff;
use oneburst_appliance::clock::next_tick;
use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::guest::directory::{self, sssd};
use oneburst_appliance::guest::storage::{self, Export};
use oneburst_appliance::guest::{Error, Result, infiniband, root_keys};
use oneburst_protocol::{Role, WorkerState};
use tokio::time::{Instant, timeout, timeout_at};

use crate::network;
use crate::obstacle::ErrorLog;
use crate::shared::{Assigned, Progress, Shared};

const SSSD_CHECK_INTERVAL: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(8);
/// How long the controller may take to export `/home` before that is reported as a problem.
const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn follow(shared: &Shared) -> Infallible {
    let new_backoff = || Backoff::new(FIRST_RETRY, LONGEST_RETRY);
    let mut backoff = new_backoff();
    let mut log = ErrorLog::default();
    let mut orders = shared.orders.subscribe();
    let mut applied: Option<Arc<Assigned>> = None;
    loop {
        let assigned = orders.borrow_and_update().assigned.clone();
        let outcome = match assigned {
            Some(wanted) if !applied.as_ref().is_some_and(|applied| needs_the_same(applied, &wanted)) => {
                let outcome = apply(&wanted, shared).await;
                shared.update_status(|status| status.users_and_mounts = outcome.as_ref().copied().into());
                applied = outcome.is_ok().then_some(wanted);
                outcome
            }
            assigned => {
                if assigned.is_none() {
                    shared.update_status(|status| status.users_and_mounts = Progress::Pending);
                }
                applied = assigned;
                keep_sssd_running(shared).await
            }
        };
        let next_attempt = match outcome {
            Ok(()) => {
                backoff = new_backoff();
                log.clear();
                next_tick(SSSD_CHECK_INTERVAL)
            }
            // A VM that is still preparing reports the error as its obstacle.
            Err(_) if is_preparing(shared) => Instant::now() + backoff.next_pause(),
            Err(error) => {
                log.error(format!("{error}; this node keeps the users and mounts that it has"));
                Instant::now() + backoff.next_pause()
            }
        };
        timeout_at(next_attempt, orders.changed()).await.ok();
    }
}

fn is_preparing(shared: &Shared) -> bool {
    shared.status.borrow().state == WorkerState::Preparing
}

fn needs_the_same(applied: &Assigned, wanted: &Assigned) -> bool {
    applied.services == wanted.services && applied.route == wanted.route
}

/// Returns once jobs would find their users and files.
async fn apply(assigned: &Assigned, shared: &Shared) -> Result<()> {
    // The directory and the file servers go by the controller's name, or by a site's.
    network::set_own_names(assigned)?;
    let services = &assigned.services;
    services.local_users.install()?;
    if let Some(keys) = &services.root_keys {
        keys.install(Path::new(root_keys::DIR))?;
    }
    let users = async {
        let Some(source) = &services.directory else { return sssd::retire().await };
        // An outside directory may be far too large to copy, and does not go away with the controller.
        let cache = if assigned.role == Role::Login && source.own { sssd::Cache::Whole } else { sssd::Cache::Usual };
        let (running, readable) = tokio::join!(sssd::run(source, cache), directory::check(source));
        running.and(readable)
    };
    let mounts = async {
        // An export may be reached over InfiniBand.
        let infiniband = match services.infiniband {
            Some(subnet) => infiniband::bring_up(subnet, assigned.route.own_address).await,
            None => Ok(()),
        };
        infiniband.and(mount(assigned, shared).await)
    };
    let (users, mounts) = tokio::join!(users, mounts);
    users.and(mounts)
}

async fn mount(assigned: &Assigned, shared: &Shared) -> Result<()> {
    let mut mounts = assigned.services.mounts.clone();
    if mounts.controller_home && !storage::is_shared_by_other_means(storage::HOME) {
        let mut orders = shared.orders.subscribe();
        if timeout(EXPORT_TIMEOUT, orders.wait_for(|orders| orders.may_mount_home)).await.is_err() {
            return Err(Error::Refused("the controller does not export /home to this VM".to_owned()));
        }
        mounts.home = Some(Export::home_of(assigned.route.controller));
    }
    storage::mount_all(&mounts).await
}

/// This goes by SSSD's own configuration, so that it works while the controller cannot be reached. A VM that is still
/// preparing may have that from an earlier boot.
async fn keep_sssd_running(shared: &Shared) -> Result<()> {
    if is_preparing(shared) || !sssd::is_configured() || Daemon::sssd().is_running() {
        return Ok(());
    }
    sssd::start().await
}
