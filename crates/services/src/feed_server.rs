//! The controller's end of the feed. Anyone who can reach the port can call, so what a caller can cost is bounded.

use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use oneburst_appliance::allowance::Allowances;
use oneburst_appliance::guest::record::SiteRecord;
use oneburst_appliance::munge;
use oneburst_model::printable;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::export::Exporter;
use crate::feed::{PROMPT, TOO_MANY, WATCH, read_line};
use crate::names::NameServer;
use crate::{Error, Result, login};

const LONGEST_REQUEST: u64 = 4096;
/// Each is a process.
const MUNGE_CALLS_AT_ONCE: usize = 8;
/// Kept for the agent's other work, however many connect.
const SPARE_FILES: u64 = 512;
const MOST_FILES: u64 = 65_536;
const PAUSE_AFTER_A_FAILED_ACCEPT: Duration = Duration::from_millis(100);

struct Server {
    record: watch::Receiver<SiteRecord>,
    exporter: Arc<Exporter>,
    names: Arc<NameServer>,
    munge_turns: Semaphore,
}

pub async fn listen(port: u16) -> Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await.map_err(Error::failed(format!("listen on port {port}")))
}

/// Never returns.
pub async fn serve(
    listener: TcpListener,
    record: watch::Receiver<SiteRecord>,
    exporter: Arc<Exporter>,
    names: Arc<NameServer>,
) {
    let server = Rc::new(Server { record, exporter, names, munge_turns: Semaphore::new(MUNGE_CALLS_AT_ONCE) });
    let most_connections = raise_the_limit_on_connections();
    let mut allowances = Allowances::default();
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= most_connections {
            connections.join_next().await;
        }
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(PAUSE_AFTER_A_FAILED_ACCEPT).await;
            continue;
        };
        let IpAddr::V4(caller) = peer.ip() else { continue };
        match allowances.admit(caller, Instant::now()) {
            Some(ticket) => {
                let server = Rc::clone(&server);
                connections.spawn_local(async move {
                    server.answer(stream, caller).await;
                    drop(ticket);
                });
            }
            None => refuse(stream),
        }
    }
}

/// A new connection has room for one line, so this never waits.
fn refuse(stream: TcpStream) {
    use std::io::Write;
    stream.into_std().and_then(|mut stream| stream.write_all(format!("{TOO_MANY}\n").as_bytes())).ok();
}

/// Each worker holds two connections, and systemd's usual limit is 1,024 files.
fn raise_the_limit_on_connections() -> usize {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or_default();
    let wanted = hard.min(MOST_FILES).max(soft);
    let files = setrlimit(Resource::RLIMIT_NOFILE, wanted, hard).map_or(soft, |()| wanted);
    files.saturating_sub(SPARE_FILES).max(16) as usize
}

impl Server {
    async fn answer(&self, mut stream: TcpStream, caller: Ipv4Addr) -> Option<()> {
        let request = timeout(PROMPT, read_line(&mut BufReader::new(&mut stream), LONGEST_REQUEST)).await.ok()?.ok()?;
        let answer = match request.split_once(' ')? {
            ("watch", known) => self.next_record(known.parse().ok()?, &mut stream).await?,
            ("admit", sealed) => match self.admit(sealed, caller).await {
                Ok(()) => "ok".to_owned(),
                Err(error) => printable(&error.to_string()),
            },
            ("files", sealed) => {
                self.unseal(sealed).await.ok()?;
                login::public_files().await.ok()?
            }
            ("names", sealed) => return self.names.serve(stream, &self.unseal(sealed).await.ok()?, caller).await,
            _ => return None,
        };
        timeout(PROMPT, stream.write_all((answer + "\n").as_bytes())).await.ok()?.ok()
    }

    /// The sealed record once it has another revision than `known`, or an empty line if that takes too long.
    async fn next_record(&self, known: u32, stream: &mut TcpStream) -> Option<String> {
        let mut record = self.record.clone();
        let json = tokio::select! {
            biased;
            changed = record.wait_for(|record| ![0, known].contains(&record.revision)) => {
                serde_json::to_vec(&*changed.ok()?).ok()?
            }
            // A caller that has gone no longer counts against its address.
            _ = stream.read_u8() => return None,
            () = sleep(WATCH) => return Some(String::new()),
        };
        let _turn = self.munge_turns.acquire().await;
        munge::seal(&json).await.ok()
    }

    async fn admit(&self, sealed: &str, caller: Ipv4Addr) -> Result<()> {
        let vm = self.unseal(sealed).await?.parse().map_err(Error::failed("read the VM's id"))?;
        self.exporter.add(&[(vm, caller)]).await
    }

    async fn unseal(&self, sealed: &str) -> Result<String> {
        let _turn = self.munge_turns.acquire().await;
        Ok(munge::unseal(sealed).await?)
    }
}
