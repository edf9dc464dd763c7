//! Lists one cloud over and over, apart from the loop and from every other cloud.

use std::time::Duration;

use oneburst_appliance::clock;
use oneburst_opennebula::direct::{Member, names};
use oneburst_opennebula::{Error, Vm};
use tokio::time::{Instant, sleep, timeout_at};

use super::connection::{Connection, Login};
use super::state::State;

const LISTING_INTERVAL: Duration = Duration::from_millis(1250);
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// A request that was never answered may still make a VM in a cloud that has been removed.
const EMPTY_LISTINGS_TO_LEAVE: u32 = 3;

impl State {
    /// Returns once the cloud has been removed from the configuration, and nothing of the cluster is left in it.
    pub async fn follow(&self, cloud: &Connection) {
        tokio::select! {
            () = self.follow_listings(cloud) => {}
            () = self.follow_account(cloud) => {}
        }
        tracing::info!("cloud {} was removed and has no VM left, so the controller has given up its token", cloud.name);
        self.clouds.borrow_mut().remove(&cloud.name);
        self.news.set(true);
    }

    async fn follow_listings(&self, cloud: &Connection) {
        let mut empty_listings = 0;
        loop {
            let began = Instant::now();
            let listed = self.read(cloud).await;
            let error = listed.as_ref().err().cloned();
            let has_changed = cloud.error.replace(error.clone()) != error;
            self.news.set(self.news.get() || has_changed || self.awaited.take());

            let is_removed = self.is_removed(cloud);
            let has_no_token_to_revoke = listed.is_err() && cloud.has_no_credential.get();
            if is_removed
                && has_no_token_to_revoke
                && !self.ledger.borrow().has_vms_in(&cloud.name)
                && self.tokens.borrow_mut().set(&cloud.name, None).is_ok()
            {
                return;
            }
            let is_empty =
                !self.ledger.borrow().has_vms_in(&cloud.name) && listed.is_ok() && cloud.twins.borrow().is_empty();
            empty_listings = if is_removed && is_empty { empty_listings + 1 } else { 0 };
            if empty_listings >= EMPTY_LISTINGS_TO_LEAVE
                && let Ok(login) = cloud.login()
                && self.log_out(cloud, &login).await
            {
                return;
            }
            // A listing of thousands of VMs keeps oned and this thread busy, so it gets a third of the time at most.
            let rest = (began.elapsed() * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            sleep(if error.is_some() { rest.min(LISTING_INTERVAL) } else { rest }).await;
            timeout_at(began + LISTING_INTERVAL, cloud.hurry_listing.notified()).await.ok();
        }
    }

    /// Lists the cloud into the ledger.
    pub async fn read(&self, cloud: &Connection) -> Result<(), String> {
        let read_at = clock::steady();
        cloud.awaited_since.set(Some(read_at));
        let listed = self.list(cloud).await;
        cloud.awaited_since.take();
        let members = listed?;
        let unmarked = members.iter().filter(|member| !member.is_marked);
        cloud.unmarked.replace(unmarked.map(|member| (member.vm.id, member.vm.clone())).collect());
        let (controller, own_id) = (names::controller(self.cluster), self.settings.borrow().own_id);
        let controllers: Vec<_> = members.iter().filter(|member| member.vm.name == controller).cloned().collect();
        let mut ids = controllers.iter().map(|member| member.vm.id);
        cloud.controller_vm.set(ids.find(|id| own_id.is_none_or(|own| own == *id)));
        cloud.controllers.replace(controllers);
        let listed: Vec<_> = members.into_iter().map(|member| member.vm).collect();

        let is_first = cloud.read_at.replace(Some(read_at)).is_none();
        let changes = self.ledger.borrow_mut().reconcile(self.cluster, &cloud.name, &listed, read_at);
        if changes.in_vms && !self.is_read_only() {
            self.save_ledger();
            cloud.hurry_account.notify_one();
        }
        if is_first || changes.in_vms || changes.in_states {
            self.news.set(true);
        }
        self.lend_login(cloud, &changes.aliases);
        cloud.twins.replace(changes.twins);
        Ok(())
    }

    async fn list(&self, cloud: &Connection) -> Result<Vec<Member>, String> {
        if let Ok(login) = cloud.login() {
            cloud.has_no_credential.set(false);
            match self.members_in(cloud, &login).await {
                Err(Error::Unauthenticated(_)) => self.drop_refused_login(cloud, &login),
                answer => return answer.map_err(|error| error.in_brief()),
            }
        }
        let login = self.log_in(cloud).await?;
        self.members_in(cloud, &login).await.map_err(|error| error.in_brief())
    }

    async fn members_in(&self, cloud: &Connection, login: &Login) -> Result<Vec<Member>, Error> {
        let pool_of = |number, id| {
            let ledger = self.ledger.borrow();
            let entry = ledger.vms.get(&number).filter(|entry| entry.cloud == cloud.name && entry.id == Some(id))?;
            Some(entry.pool.clone())
        };
        login.roster.members(&login.client, self.cluster, pool_of).await
    }

    /// The cluster's workers and login nodes, each under the name that it was made with.
    pub async fn workers_in(&self, cloud: &Connection, login: &Login) -> Result<Vec<Vm>, Error> {
        let vms = self.members_in(cloud, login).await?.into_iter().map(|member| member.vm);
        Ok(vms.filter(|vm| names::parse_worker(self.cluster, &vm.name).is_some()).collect())
    }
}
