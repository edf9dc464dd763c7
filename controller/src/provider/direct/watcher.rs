//! Lists one cloud over and over, apart from the loop and from every other cloud.

use std::time::Duration;

use futures_util::future::join_all;
use oneburst_appliance::backoff::Backoff;
use oneburst_appliance::clock;
use oneburst_model::{VmId, VmState, channel};
use oneburst_opennebula::direct::{Member, names};
use oneburst_opennebula::{Error, Vm};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use super::connection::{Connection, Login};
use super::ledger::{Entry, Fate};
use super::state::State;

const LISTING_EVERY: Duration = Duration::from_millis(1250);
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
const FIRST_RETRY: Duration = Duration::from_secs(5);
const SLOWEST_RETRY: Duration = Duration::from_secs(300);
/// A request that was never answered may still make a VM in a cloud that has been removed.
const EMPTY_LISTINGS_TO_LEAVE: u32 = 3;

impl State {
    /// Returns once the cloud has been removed from the configuration, and nothing of the cluster is left in it.
    pub async fn follow(&self, cloud: &Connection) {
        let (twins, to_end) = watch::channel(Vec::new());
        tokio::select! {
            () = self.follow_listings(cloud, twins) => {}
            () = self.follow_account(cloud) => {}
            () = self.tell_of_new_addresses(cloud) => {}
            () = self.mark_older_workers(cloud) => {}
            () = self.end_leftovers(cloud, to_end) => {}
        }
        tracing::info!("cloud {} was removed and has no VM left, so the controller has given up its token", cloud.name);
        self.clouds.borrow_mut().remove(&cloud.name);
        self.news.set(true);
    }

    async fn follow_listings(&self, cloud: &Connection, twins: watch::Sender<Vec<VmId>>) {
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
            let is_empty = !self.ledger.borrow().has_vms_in(&cloud.name) && listed.as_ref().is_ok_and(Vec::is_empty);
            empty_listings = if is_removed && is_empty { empty_listings + 1 } else { 0 };
            if let Some(login) = cloud.login().ok().filter(|_| empty_listings >= EMPTY_LISTINGS_TO_LEAVE)
                && self.log_out(cloud, &login).await
            {
                return;
            }
            twins.send_if_modified(|known| listed.is_ok_and(|found| std::mem::replace(known, found.clone()) != found));
            // A listing of thousands of VMs keeps oned and this thread busy, so it gets a third of the time at most.
            let rest = (began.elapsed() * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            sleep(if error.is_some() { rest.min(LISTING_EVERY) } else { rest }).await;
            timeout_at(began + LISTING_EVERY, cloud.hurry_listing.notified()).await.ok();
        }
    }

    /// Lists the cloud into the ledger, and returns the twins that it found.
    pub async fn read(&self, cloud: &Connection) -> Result<Vec<VmId>, String> {
        let read_at = clock::steady();
        cloud.awaited_since.set(Some(read_at));
        let listed = self.list(cloud).await;
        cloud.awaited_since.take();
        let members = listed?;
        cloud.unmarked.replace(members.iter().filter(|it| !it.is_marked).map(|it| it.vm.clone()).collect());
        let listed: Vec<_> = members.into_iter().map(|member| member.vm).collect();
        let is_in_doubt = |vm: &&Vm| matches!(vm.state, VmState::Lost | VmState::BootFailure);
        let probe = async |vm: &Vm| {
            let (_, number) = names::parse_worker(self.cluster, &vm.name)?;
            self.probe.slurmd_answers(number, vm.address, self.slurmd_port.get()).await.then_some(vm.id)
        };
        let answering: Vec<_> =
            join_all(listed.iter().filter(is_in_doubt).map(probe)).await.into_iter().flatten().collect();

        let controller = names::controller(self.cluster);
        cloud.controller_vm.set(listed.iter().filter(|vm| vm.name == controller).map(|vm| vm.id).min());
        let is_first = cloud.read_at.replace(Some(read_at)).is_none();
        let changes = self.ledger.borrow_mut().reconcile(self.cluster, &cloud.name, &listed, &answering, read_at);
        if changes.in_vms && self.channel.is_some() {
            self.save_ledger();
            cloud.hurry_account.notify_one();
        }
        if is_first || changes.in_vms || changes.in_states {
            self.announce();
        }
        self.lend_login(cloud, &changes.aliases);
        Ok(changes.twins)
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

    /// Marks the workers that an earlier release made, which only their names and the ledger tell from other VMs. Never
    /// returns.
    async fn mark_older_workers(&self, cloud: &Connection) {
        let mut backoff = Backoff::new(FIRST_RETRY, SLOWEST_RETRY);
        loop {
            sleep(LISTING_EVERY).await;
            let mut has_failed = false;
            for vm in cloud.unmarked.take() {
                let Ok(login) = cloud.login() else { break };
                has_failed |= login.roster.mark(&login.client, &vm).await.is_err();
            }
            if has_failed {
                sleep(backoff.next_pause()).await;
            }
        }
    }

    /// When the controller's address has changed, puts the new one in each worker's context. Never returns.
    async fn tell_of_new_addresses(&self, cloud: &Connection) {
        loop {
            sleep(FIRST_RETRY).await;
            let (Some(address), Ok(login)) = (self.address.get(), cloud.login()) else { continue };
            let is_due =
                |it: &Entry| it.cloud == cloud.name && it.counts() && it.controller.is_some_and(|old| old != address);
            let due: Vec<_> = self
                .ledger
                .borrow()
                .vms
                .iter()
                .filter(|(_, it)| is_due(it))
                .filter_map(|(number, it)| Some((*number, it.id?)))
                .collect();
            for (number, id) in &due {
                if login.client.merge_context(*id, &json!({ channel::ADDRESS: address })).await.is_ok() {
                    self.ledger.borrow_mut().vms.entry(*number).and_modify(|entry| entry.controller = Some(address));
                }
            }
            if !due.is_empty() {
                self.save_ledger();
            }
        }
    }

    /// Terminates the VMs that the planner does not see: abandoned ones, whose host may return, and twins.
    async fn end_leftovers(&self, cloud: &Connection, twins: watch::Receiver<Vec<VmId>>) {
        let mut backoff = Backoff::new(FIRST_RETRY, SLOWEST_RETRY);
        let (mut tried, mut due) = (Vec::new(), Instant::now());
        loop {
            sleep(LISTING_EVERY).await;
            let mut leftovers = twins.borrow().clone();
            leftovers.extend(self.ledger.borrow().vms.values().filter_map(|entry| {
                entry.id.filter(|_| entry.cloud == cloud.name && entry.fate == Fate::Abandoned && entry.absences == 0)
            }));
            if leftovers.iter().any(|vm| !tried.contains(vm)) {
                (backoff, due) = (Backoff::new(FIRST_RETRY, SLOWEST_RETRY), Instant::now());
            }
            let Some(login) = cloud.login().ok().filter(|_| Instant::now() >= due) else { continue };
            for vm in &leftovers {
                if let Err(error) = login.client.terminate_hard(*vm).await {
                    tracing::debug!("cannot terminate VM {vm} of cloud {}: {}", cloud.name, error.in_brief());
                }
            }
            (tried, due) = (leftovers, Instant::now() + backoff.next_pause());
        }
    }
}
