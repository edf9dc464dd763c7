//! The controller's side: sends each revision of the table to every worker, and counts who has it.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use oneburst_appliance::firewall::{Firewall, Members, Rules};
use oneburst_model::{CONTROLLER_HOST, VmId};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::opener::Opener;
use super::table::{SlurmReading, Table};
use super::{FirewallPolicy, Greeting, HEARTBEAT, Hosts, OPEN, OwnCopy, SILENCE_LIMIT, Update};
use crate::Result;

/// How long a new worker waits for one that may be dead. A live one answers in milliseconds, and reconnects in two
/// seconds.
const ACKNOWLEDGEMENT_LIMIT: Duration = Duration::from_secs(5);
/// Every revision costs each worker a write, so in a large cluster more joins share one.
const PAUSE_FOR_EACH_WORKER: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
struct Revision {
    /// Zero until the table is known.
    number: u64,
    hosts: Arc<Hosts>,
    /// Empty in a cluster with no firewall.
    members: Arc<Members>,
    rules: Option<Rules>,
}

/// Counts as one of a VM's connections until it is dropped.
struct OpenConnection<'a> {
    server: &'a NameServer,
    vm: VmId,
}

impl Drop for OpenConnection<'_> {
    fn drop(&mut self) {
        self.server.table().disconnect(self.vm);
    }
}

#[derive(Default)]
pub struct NameServer {
    table: Mutex<Table>,
    /// No revision is made until this is known, or a VM would take its firewall down meanwhile.
    policy: watch::Sender<Option<FirewallPolicy>>,
    /// The controller's own.
    firewall: tokio::sync::Mutex<Firewall>,
    table_changed: Notify,
    /// Ends the pause after a revision, since no further join could share the next.
    last_has_claimed: Notify,
    latest: watch::Sender<Revision>,
    /// The latest revision that every VM has, but for those that were given up on.
    everywhere: watch::Sender<Revision>,
    acknowledged: Notify,
    pub(crate) opener: Opener,
}

impl NameServer {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn follow_slurm(&self, reading: SlurmReading) {
        self.table().follow_slurm(reading, Instant::now());
        self.table_changed.notify_one();
        // A node that has gone down is no longer waited for.
        self.acknowledged.notify_one();
    }

    pub fn follow_cloud(&self, vms: &BTreeSet<VmId>) {
        self.table().follow_cloud(vms);
        self.table_changed.notify_one();
    }

    /// Puts the controller's own firewall in force, and has the other VMs follow.
    pub async fn set_firewall(&self, policy: FirewallPolicy) -> Result<()> {
        if self.policy.borrow().as_ref() != Some(&policy) {
            self.policy.send_replace(Some(policy.clone()));
            self.table_changed.notify_one();
        }
        let mut firewall = self.firewall.lock().await;
        firewall.set_rules(policy.controller.as_ref()).await?;
        Ok(firewall.add_members(&policy.fixed_members)?)
    }

    /// The table as a revision with no number. `None` until both it and the firewall's policy are known.
    fn draft(&self) -> Option<Revision> {
        let policy = self.policy.borrow().clone()?;
        let table = self.table();
        let members = match policy.other_vms {
            Some(_) => &table.members(policy.infiniband)? | &policy.fixed_members,
            None => Members::new(),
        };
        Some(Revision { number: 0, hosts: table.hosts()?.into(), members: members.into(), rules: policy.other_vms })
    }

    /// Waits for the table to change, and returns when the controller and the workers have the change.
    pub async fn spread_next_change(&self, own_copy: &OwnCopy) -> Result<()> {
        self.table_changed.notified().await;
        // Locked first, so that no claim can come between the draft and its use, and be dropped again.
        let mut firewall = self.firewall.lock().await;
        let Some(draft) = self.draft() else { return Ok(()) };
        let admitted = firewall.set_members(&draft.members);
        drop(firewall);
        let earlier = self.latest.borrow().clone();
        // Also when nothing has changed, so that lines which another program has taken out come back. A full disk on
        // the controller is reported, and keeps no worker from its jobs.
        let written = own_copy.write(&draft.hosts).await;
        let is_same = earlier.hosts == draft.hosts && earlier.members == draft.members && earlier.rules == draft.rules;
        if earlier.number == 0 || !is_same {
            let pause = (PAUSE_FOR_EACH_WORKER * draft.hosts.len() as u32).min(LONGEST_PAUSE);
            let revision = Revision { number: earlier.number + 1, ..draft };
            self.latest.send_replace(revision.clone());
            self.await_acknowledgements(revision.number).await;
            self.everywhere.send_replace(revision);
            timeout(pause, self.last_has_claimed.notified()).await.ok();
        }
        admitted?;
        written
    }

    async fn await_acknowledgements(&self, revision: u64) {
        let all_have_it = async {
            while self.table().awaited(revision).next().is_some() {
                self.acknowledged.notified().await;
            }
        };
        if timeout(ACKNOWLEDGEMENT_LIMIT, all_have_it).await.is_err() {
            let late: Vec<_> = self.table().give_up(revision).iter().map(VmId::to_string).collect();
            tracing::warn!(
                "these VMs have not taken the latest names of nodes, and are not waited for: {}",
                late.join(", ")
            );
        }
    }

    /// Serves one worker until its connection ends. Munge has vouched for the `greeting`.
    pub async fn serve(&self, mut stream: TcpStream, greeting: &str, address: Ipv4Addr) -> Option<()> {
        let Greeting { vm, name, key, newcomer, mut addresses } = serde_json::from_str(greeting).ok()?;
        (name.as_str() != CONTROLLER_HOST).then_some(())?;
        stream.set_nodelay(true).ok()?;
        (newcomer.is_none() || self.table().admits_newcomer(&name, vm, Instant::now())).then_some(())?;
        self.table().claim(&name, address, vm, Instant::now());
        addresses.insert(address.into());
        self.table().connect(vm, addresses.clone());
        let _connection = OpenConnection { server: self, vm };
        // The worker turns to the directory and to NFS next, and does not wait for a revision. A failure here comes
        // again with the revision, which reports it.
        self.firewall.lock().await.add_members(&addresses).ok();
        self.table_changed.notify_one();
        if self.table().is_complete() {
            self.last_has_claimed.notify_one();
        }

        let has_claim = |revision: &Revision| {
            let is_member = revision.rules.is_none() || addresses.is_subset(&revision.members);
            is_member && revision.hosts.get(&name) == Some(&address)
        };
        let (mut latest, mut everywhere) = (self.latest.subscribe(), self.everywhere.subscribe());
        let mut sent = Revision::default();
        timeout(SILENCE_LIMIT, latest.wait_for(|revision| revision.number > 0)).await.ok()?.ok()?;
        let request_opening = || self.opener.request(&name, newcomer.and_then(|it| it.cpu_bind));
        let (mut opening, mut is_open) = (None, false);
        loop {
            let revision = latest.borrow_and_update().clone();
            let claim_is_known = has_claim(&everywhere.borrow_and_update()) && has_claim(&revision);
            let difference = if sent.number == revision.number {
                Update::default()
            } else {
                Update::between(&sent.hosts, &revision.hosts).with_members_between(&sent.members, &revision.members)
            };
            let update = Update { claim_is_known, is_open, firewall: revision.rules.clone(), ..difference };
            let exchange = async {
                stream.write_all(update.signed(&key).as_bytes()).await?;
                while stream.read_u8().await? == OPEN {
                    opening.get_or_insert_with(request_opening);
                }
                std::io::Result::Ok(())
            };
            timeout(SILENCE_LIMIT, exchange).await.ok()?.ok()?;
            self.table().acknowledge(vm, revision.number);
            sent = revision;
            self.acknowledged.notify_one();
            tokio::select! {
                _ = latest.changed() => {}
                _ = everywhere.changed(), if !claim_is_known => {}
                () = sleep(HEARTBEAT) => {}
                opened = await_opening(&mut stream, &mut opening, request_opening) => is_open = opened?,
            }
        }
    }
}

/// Says whether the node has been opened at its worker's request. `None` if the worker has gone instead.
async fn await_opening(
    stream: &mut TcpStream,
    opening: &mut Option<oneshot::Receiver<()>>,
    request: impl FnOnce() -> oneshot::Receiver<()>,
) -> Option<bool> {
    if opening.is_none() && stream.read_u8().await.ok()? != OPEN {
        return None;
    }
    let is_open = opening.get_or_insert_with(request).await.is_ok();
    *opening = None;
    Some(is_open)
}
