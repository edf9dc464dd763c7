//! The controller's line to its workers, by which a joined worker follows the site without asking OneGate.
//!
//! A request is one line and so is its answer. Whatever must be trusted or kept secret travels as the payload of a
//! Munge credential, made by root and for root.
//!
//! | Request | Answer |
//! |---|---|
//! | `watch REVISION` | The sealed site record, as soon as it has another revision; an empty line after a minute. |
//! | `admit SEALED-VM-ID` | `ok` once the caller's address may mount `/home`, or the reason why not. |
//! | `names SEALED-GREETING` | The nodes' names, for as long as the connection lasts; see [`crate::names`]. |

use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use oneburst_appliance::{munge, printable};
use oneburst_onegate::VmId;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::names::NameServer;
use crate::record::SiteRecord;
use crate::storage::Exporter;
use crate::system::{SHORT, within};
use crate::{Error, Result};

const PORT: u16 = 6816;
/// A watch ends after this, which is how a worker notices a controller that went without a word.
const WATCH: Duration = Duration::from_secs(60);
const PROMPT: Duration = Duration::from_secs(10);
const LONGEST_REQUEST: u64 = 4096;
const LONGEST_ANSWER: u64 = 2 << 20;
/// Kept for the agent's other work, however many connect.
const SPARE_FILES: u64 = 512;
const MOST_FILES: u64 = 65_536;

pub async fn listen() -> Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT)).await.map_err(Error::failed(format!("listen on port {PORT}")))
}

/// Never returns.
pub async fn serve(
    listener: TcpListener,
    record: watch::Receiver<SiteRecord>,
    exporter: Rc<Exporter>,
    names: Rc<NameServer>,
) {
    let (room, mut callers) = (room_for_callers(), JoinSet::new());
    loop {
        while callers.try_join_next().is_some() {}
        if callers.len() >= room {
            callers.join_next().await;
        }
        match listener.accept().await {
            Ok((stream, _)) => {
                drop(callers.spawn_local(answer(stream, record.clone(), Rc::clone(&exporter), Rc::clone(&names))))
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

/// Each worker holds two connections, and systemd's usual limit is 1,024 files.
fn room_for_callers() -> usize {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or_default();
    let wanted = hard.min(MOST_FILES).max(soft);
    let files = setrlimit(Resource::RLIMIT_NOFILE, wanted, hard).map_or(soft, |()| wanted);
    // A connection that is being answered also has three pipes to Munge.
    (files.saturating_sub(SPARE_FILES) / 4).max(16) as usize
}

async fn answer(
    mut stream: TcpStream,
    mut record: watch::Receiver<SiteRecord>,
    exporter: Rc<Exporter>,
    names: Rc<NameServer>,
) -> Option<()> {
    let IpAddr::V4(caller) = stream.peer_addr().ok()?.ip() else { return None };
    let request = timeout(PROMPT, read_line(&mut BufReader::new(&mut stream), LONGEST_REQUEST)).await.ok()?.ok()?;
    let answer = match request.split_once(' ')? {
        ("watch", known) => {
            let known: u32 = known.parse().ok()?;
            let changed = async {
                serde_json::to_vec(&*record.wait_for(|it| ![0, known].contains(&it.revision)).await.ok()?).ok()
            };
            match timeout(WATCH, changed).await {
                Ok(json) => munge::seal(&json?).await.ok()?,
                Err(_) => String::new(),
            }
        }
        ("admit", sealed) => {
            let admitted = async {
                let vm = munge::unseal(sealed).await?.parse().map_err(Error::failed("read the VM's id"))?;
                exporter.admit(vm, caller).await
            };
            admitted.await.map_or_else(|error| printable(&error.to_string()), |()| "ok".to_owned())
        }
        ("names", sealed) => return names.serve(stream, sealed, caller).await,
        _ => return None,
    };
    timeout(PROMPT, stream.write_all((answer + "\n").as_bytes())).await.ok()?.ok()
}

pub async fn read_line(stream: &mut (impl AsyncBufRead + Unpin), longest: u64) -> std::io::Result<String> {
    let mut line = String::new();
    stream.take(longest).read_line(&mut line).await?;
    line.pop().filter(|last| *last == '\n').map(|_| line).ok_or_else(|| std::io::ErrorKind::UnexpectedEof.into())
}

fn asking(controller: Ipv4Addr) -> String {
    format!("ask the controller's agent at {controller}, port {PORT}")
}

pub async fn connect(controller: Ipv4Addr) -> Result<TcpStream> {
    let doing = asking(controller);
    within(&doing, PROMPT, TcpStream::connect((controller, PORT))).await?.map_err(Error::failed(&doing))
}

async fn ask(controller: Ipv4Addr, request: String, limit: Duration) -> Result<String> {
    let (doing, mut stream) = (asking(controller), BufReader::new(connect(controller).await?));
    let exchange = async {
        stream.write_all((request + "\n").as_bytes()).await?;
        read_line(&mut stream, LONGEST_ANSWER).await
    };
    within(&doing, limit, exchange).await?.map_err(Error::failed(&doing))
}

/// Waits for a record other than the `known` one. `None` if there has been none for a while.
pub async fn watch(controller: Ipv4Addr, known: u32) -> Result<Option<SiteRecord>> {
    match ask(controller, format!("watch {known}"), WATCH + PROMPT).await?.as_str() {
        "" => Ok(None),
        sealed => serde_json::from_str(&munge::unseal(sealed).await?).map_err(Error::failed("read the site record")),
    }
}

pub async fn seek_admission(controller: Ipv4Addr, vm: VmId) -> Result<()> {
    let sealed = munge::seal(vm.to_string().as_bytes()).await?;
    match ask(controller, format!("admit {sealed}"), SHORT).await?.as_str() {
        "ok" => Ok(()),
        why => Err(Error::Refused(format!("the controller does not export /home to this VM: {}", printable(why)))),
    }
}
