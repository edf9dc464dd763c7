//! A worker's side: claims its name, keeps the other nodes' names in `/etc/hosts`, and keeps its firewall.

use std::net::SocketAddrV4;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::rand::SystemRandom;
use oneburst_appliance::backoff::Backoff;
use oneburst_appliance::firewall::{Firewall, Members, Rules, own_addresses};
use oneburst_appliance::guest::system::within;
use oneburst_appliance::{host, munge};
use oneburst_model::VmId;
use oneburst_slurm::NodeName;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::opener::Opener;
use super::{Greeting, Hosts, Newcomer, OPEN, SILENCE_LIMIT, Update, write_hosts};
use crate::{Error, Result, feed};

const FIRST_RETRY: Duration = Duration::from_millis(75);
/// Short, since a worker that joins waits for this one to be back.
const LAST_RETRY: Duration = Duration::from_millis(1500);
/// For a controller that takes the connection and says nothing, as that of release 0.1 does. Each try costs a process.
const RETRY_AFTER_SILENCE: Duration = Duration::from_secs(10);
/// Some 50,000 nodes.
const LONGEST_UPDATE: u64 = 4 << 20;
/// A greeting with more would not fit the feed's limit on a request.
const MOST_ADDRESSES: usize = 32;

/// Who this worker is, and whom it follows.
#[derive(Clone, PartialEq)]
pub struct Claim {
    /// The controller's feed.
    pub controller: SocketAddrV4,
    pub vm: VmId,
    pub name: NodeName,
}

/// Follows the controller in the background until it is dropped. Munge must work.
pub struct Follower {
    pub claim: Claim,
    progress: watch::Receiver<Progress>,
    may_open: Arc<Notify>,
    task: JoinHandle<()>,
}

#[derive(Default)]
struct Progress {
    /// Whether the controller has answered the first greeting. `None` until that is clear.
    is_admitted: Option<bool>,
    /// Why the other VMs may lack this one's name, until they have had it once.
    hindrance: Option<String>,
    /// Why this VM's firewall is not as the controller has it.
    firewall_error: Option<String>,
    is_open: bool,
}

impl Follower {
    pub fn start(claim: Claim) -> Self {
        Self::start_as(claim, None)
    }

    /// `None` unless the controller says that the name is free, and that there is no booking.
    pub async fn start_as_newcomer(claim: Claim, newcomer: Newcomer) -> Option<Self> {
        let follower = Self::start_as(claim, Some(newcomer));
        follower.wait_until(SILENCE_LIMIT, |progress| progress.is_admitted.is_some()).await;
        let is_admitted = follower.progress.borrow().is_admitted?;
        is_admitted.then_some(follower)
    }

    fn start_as(claim: Claim, newcomer: Option<Newcomer>) -> Self {
        let waiting = format!("the controller's agent at {} has not answered yet", claim.controller.ip());
        let (report, progress) = watch::channel(Progress { hindrance: Some(waiting), ..Progress::default() });
        let may_open = Arc::new(Notify::new());
        let connection = Connection {
            claim: claim.clone(),
            newcomer,
            progress: report,
            may_open: may_open.clone(),
            firewall: Firewall::default(),
        };
        Self { task: tokio::spawn(connection.follow()), claim, progress, may_open }
    }

    /// `None` once every VM resolves this node's name, and this VM has theirs and its firewall.
    pub fn hindrance(&self) -> Option<String> {
        let progress = self.progress.borrow();
        progress.firewall_error.clone().or_else(|| progress.hindrance.clone())
    }

    /// Returns when there is no hindrance, or `limit` has passed.
    pub async fn wait(&self, limit: Duration) {
        self.wait_until(limit, |progress| progress.hindrance.is_none()).await;
    }

    /// Asks the controller to open a newcomer's node, and says whether it has.
    pub async fn have_node_opened(&self) -> bool {
        self.may_open.notify_one();
        self.wait_until(Opener::PATIENCE, |progress| progress.is_open).await;
        self.progress.borrow().is_open
    }

    async fn wait_until(&self, limit: Duration, holds: impl Fn(&Progress) -> bool) {
        timeout(limit, self.progress.clone().wait_for(holds)).await.ok();
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// The follower's task.
struct Connection {
    claim: Claim,
    /// Only for the first greeting. Later ones claim the name that this VM has by then.
    newcomer: Option<Newcomer>,
    progress: watch::Sender<Progress>,
    may_open: Arc<Notify>,
    firewall: Firewall,
}

impl Connection {
    /// Returns only if a newcomer is refused.
    async fn follow(mut self) {
        let new_backoff = || Backoff::new(FIRST_RETRY, LAST_RETRY);
        let mut backoff = new_backoff();
        let mut silences = 0;
        loop {
            let mut updates = 0;
            let error = match feed::connect(self.claim.controller).await {
                Ok(stream) => {
                    let Err(error) = self.take_updates(stream, &mut updates).await;
                    silences = if updates == 0 { silences + 1 } else { 0 };
                    error
                }
                Err(error) => error,
            };
            if self.newcomer.take().is_some() && updates == 0 {
                return self.progress.send_modify(|progress| progress.is_admitted = Some(false));
            }
            tracing::debug!("{error}; this node keeps the names that it has");
            self.progress.send_modify(|progress| {
                progress.hindrance.iter_mut().for_each(|cause| *cause = error.to_string());
            });
            if updates > 0 {
                backoff = new_backoff();
            }
            sleep(if silences >= 10 { RETRY_AFTER_SILENCE } else { backoff.next_pause() }).await;
        }
    }

    /// Counts the `updates` that it has taken before the connection fails.
    async fn take_updates(&mut self, mut stream: TcpStream, updates: &mut u64) -> Result<std::convert::Infallible> {
        let (claim, newcomer) = (self.claim.clone(), self.newcomer);
        let doing = format!("get the names of nodes from the controller's agent at {}", claim.controller.ip());
        let key = aws_lc_rs::rand::generate(&SystemRandom::new()).map_err(Error::failed("make a key"))?.expose();
        let addresses = addresses_to_tell();
        let greeting = Greeting { vm: claim.vm, name: claim.name, key, newcomer, addresses: addresses.clone() };
        let request = format!("names {}\n", munge::seal(&serde_json::to_vec(&greeting).expect("it has no map")).await?);
        stream.set_nodelay(true).map_err(Error::failed(&doing))?;
        let (reader, mut writer) = stream.split();
        let mut reader = BufReader::new(reader);
        writer.write_all(request.as_bytes()).await.map_err(Error::failed(&doing))?;
        let mut hosts = Hosts::new();
        let mut members = Members::new();
        loop {
            let mut next_line = pin!(within(&doing, SILENCE_LIMIT, feed::read_line(&mut reader, LONGEST_UPDATE)));
            let line = tokio::select! {
                line = &mut next_line => line,
                () = self.may_open.notified(), if newcomer.is_some() => {
                    writer.write_u8(OPEN).await.map_err(Error::failed(&doing))?;
                    next_line.await
                }
            };
            let update = Update::verified(&line?.map_err(Error::failed(&doing))?, &key);
            let update = update.ok_or_else(|| Error::failed(&doing)("the answer is not the controller's"))?;
            let has_new_names = *updates == 0 || !update.added.is_empty() || !update.removed.is_empty();
            if has_new_names {
                update.apply_to(&mut hosts);
                write_hosts(Path::new(host::HOSTS), &hosts)?;
            }
            *updates += 1;
            // A newcomer starts slurmd while the firewall loads. It takes no job before this update is acknowledged.
            self.progress.send_modify(|progress| progress.is_admitted = Some(true));
            update.apply_to_members(&mut members);
            let firewall_error = self.keep_firewall(update.firewall.as_ref(), &members).await.err();
            let firewall_error = firewall_error.map(|error| error.to_string());
            self.progress.send_modify(|progress| {
                if let Some(error) = firewall_error.as_ref().filter(|_| firewall_error != progress.firewall_error) {
                    tracing::error!("{error}");
                }
                progress.firewall_error = firewall_error;
                progress.hindrance.take_if(|_| update.claim_is_known);
                progress.is_open |= update.is_open;
            });
            writer.write_u8(b'\n').await.map_err(Error::failed(&doing))?;
            if update.firewall.is_some() && !has_new_names && addresses != addresses_to_tell() {
                return Err(Error::Refused("this VM's addresses have changed, so it greets again".to_owned()));
            }
        }
    }

    async fn keep_firewall(&mut self, rules: Option<&Rules>, members: &Members) -> oneburst_appliance::Result<()> {
        // The members go first, so that new rules come into force with them. If the table has been flushed that fails,
        // and is made good once the rules are back.
        self.firewall.add_members(members).ok();
        self.firewall.set_rules(rules).await?;
        self.firewall.set_members(members)
    }
}

/// IPv4 addresses sort first, and so are the last to be left out.
fn addresses_to_tell() -> Members {
    own_addresses().into_iter().take(MOST_ADDRESSES).collect()
}
