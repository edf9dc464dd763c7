//! A worker's side: claims its name, and keeps the other nodes' names in `/etc/hosts`.

use std::net::SocketAddrV4;
use std::path::Path;
use std::time::Duration;

use oneburst_appliance::backoff::Backoff;
use oneburst_appliance::{host, munge};
use oneburst_onegate::VmId;
use oneburst_slurm::NodeName;
use ring::rand::SystemRandom;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::{Greeting, Hosts, SILENCE_LIMIT, Update, write_hosts};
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
    /// Why the other VMs may lack this one's name, until they have had it once.
    hindrance: watch::Receiver<Option<String>>,
    task: JoinHandle<()>,
}

impl Follower {
    pub fn start(claim: Claim) -> Self {
        let waiting = format!("the controller's agent at {} has not answered yet", claim.controller.ip());
        let (report, hindrance) = watch::channel(Some(waiting));
        Self { task: tokio::spawn(follow(claim.clone(), report)), claim, hindrance }
    }

    /// `None` once every VM resolves this node's name, and this VM theirs.
    pub fn hindrance(&self) -> Option<String> {
        self.hindrance.borrow().clone()
    }

    /// Returns when there is no hindrance, or `limit` has passed.
    pub async fn wait(&self, limit: Duration) {
        timeout(limit, self.hindrance.clone().wait_for(Option::is_none)).await.ok();
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Never returns.
async fn follow(claim: Claim, hindrance: watch::Sender<Option<String>>) {
    let new_backoff = || Backoff::new(FIRST_RETRY, LAST_RETRY);
    let mut backoff = new_backoff();
    let mut silences = 0;
    loop {
        let mut updates = 0;
        let error = match feed::connect(claim.controller).await {
            Ok(stream) => {
                let Err(error) = take_updates(stream, &claim, &hindrance, &mut updates).await;
                silences = if updates == 0 { silences + 1 } else { 0 };
                error
            }
            Err(error) => error,
        };
        tracing::debug!("{error}; this node keeps the names that it has");
        hindrance.send_if_modified(|now| now.as_mut().map(|cause| *cause = error.to_string()).is_some());
        if updates > 0 {
            backoff = new_backoff();
        }
        sleep(if silences >= 10 { RETRY_AFTER_SILENCE } else { backoff.next_pause() }).await;
    }
}

/// Counts the `updates` that it has taken before the connection fails.
async fn take_updates(
    stream: tokio::net::TcpStream,
    claim: &Claim,
    hindrance: &watch::Sender<Option<String>>,
    updates: &mut u64,
) -> Result<std::convert::Infallible> {
    let doing = format!("get the names of nodes from the controller's agent at {}", claim.controller.ip());
    let key = ring::rand::generate(&SystemRandom::new()).map_err(Error::failed("make a key"))?.expose();
    let greeting =
        serde_json::to_vec(&Greeting { vm: claim.vm, name: claim.name.clone(), key }).expect("it has no map");
    let request = format!("names {}\n", munge::seal(&greeting).await?);
    let mut stream = BufReader::new(stream);
    stream.write_all(request.as_bytes()).await.map_err(Error::failed(&doing))?;
    let mut hosts = Hosts::new();
    loop {
        let line = within(&doing, SILENCE_LIMIT, feed::read_line(&mut stream, LONGEST_UPDATE)).await?;
        let update = Update::verified(&line.map_err(Error::failed(&doing))?, &key);
        let update = update.ok_or_else(|| Error::failed(&doing)("the answer is not the controller's"))?;
        if *updates == 0 || !update.added.is_empty() || !update.removed.is_empty() {
            update.apply_to(&mut hosts);
            write_hosts(Path::new(host::HOSTS), &hosts)?;
        }
        *updates += 1;
        if update.claim_is_known {
            hindrance.send_if_modified(|now| now.take().is_some());
        }
        stream.write_all(b"\n").await.map_err(Error::failed(&doing))?;
    }
}
