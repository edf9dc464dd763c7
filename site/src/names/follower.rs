//! A worker's side: claims its name, and keeps the other nodes' names in `/etc/hosts`.

use std::net::SocketAddrV4;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use oneburst_appliance::backoff::Backoff;
use oneburst_appliance::{host, munge};
use oneburst_onegate::VmId;
use oneburst_slurm::NodeName;
use ring::rand::SystemRandom;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::opener::Opener;
use super::{Greeting, Hosts, Newcomer, OPEN, SILENCE_LIMIT, Update, write_hosts};
use crate::system::within;
use crate::{Error, Result, feed};

const FIRST_RETRY: Duration = Duration::from_millis(75);
/// Short, since a worker that joins waits for this one to be back.
const LAST_RETRY: Duration = Duration::from_millis(1500);
/// For a controller that takes the connection and says nothing, as that of release 0.1 does. Each try costs a process.
const RETRY_AFTER_SILENCE: Duration = Duration::from_secs(10);
/// Some 50,000 nodes.
const LONGEST_UPDATE: u64 = 4 << 20;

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
        let connection = Connection { claim: claim.clone(), newcomer, progress: report, may_open: may_open.clone() };
        Self { task: tokio::spawn(connection.follow()), claim, progress, may_open }
    }

    /// `None` once every VM resolves this node's name, and this VM theirs.
    pub fn hindrance(&self) -> Option<String> {
        self.progress.borrow().hindrance.clone()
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
    async fn take_updates(&self, mut stream: TcpStream, updates: &mut u64) -> Result<std::convert::Infallible> {
        let Self { claim, newcomer, .. } = self;
        let doing = format!("get the names of nodes from the controller's agent at {}", claim.controller.ip());
        let key = ring::rand::generate(&SystemRandom::new()).map_err(Error::failed("make a key"))?.expose();
        let greeting = Greeting { vm: claim.vm, name: claim.name.clone(), key, newcomer: *newcomer };
        let request = format!("names {}\n", munge::seal(&serde_json::to_vec(&greeting).expect("it has no map")).await?);
        stream.set_nodelay(true).map_err(Error::failed(&doing))?;
        let (reader, mut writer) = stream.split();
        let mut reader = BufReader::new(reader);
        writer.write_all(request.as_bytes()).await.map_err(Error::failed(&doing))?;
        let mut hosts = Hosts::new();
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
            if *updates == 0 || !update.added.is_empty() || !update.removed.is_empty() {
                update.apply_to(&mut hosts);
                write_hosts(Path::new(host::HOSTS), &hosts)?;
            }
            *updates += 1;
            self.progress.send_modify(|progress| {
                progress.is_admitted = Some(true);
                progress.hindrance.take_if(|_| update.claim_is_known);
                progress.is_open |= update.is_open;
            });
            writer.write_u8(b'\n').await.map_err(Error::failed(&doing))?;
        }
    }
}
