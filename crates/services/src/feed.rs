//! The feed, by which a joined worker follows the site without asking OneGate: its protocol, and the worker's end.
//!
//! A request is one line and so is its answer. Whatever must be trusted or kept secret travels as the payload of a
//! Munge credential, made by root and for root.
//!
//! | Request | Answer |
//! |---|---|
//! | `watch REVISION` | The sealed site record, as soon as it has another revision; an empty line after a minute. |
//! | `admit SEALED-VM-ID` | `ok` once the caller's address may mount `/home`, or the reason why not. |
//! | `files SEALED-NOTHING` | The files that a login node copies; see the module `login`. |
//! | `names SEALED-GREETING` | The nodes' names, for as long as the connection lasts; see the module `names`. |
//!
//! A caller that is past its limits gets [`TOO_MANY`] in place of any answer.

use std::net::SocketAddrV4;
use std::time::Duration;

use oneburst_appliance::guest::record::SiteRecord;
use oneburst_appliance::guest::system::{SHORT, within};
use oneburst_appliance::munge;
use oneburst_model::{VmId, printable};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::{Error, Result};

pub const PORT: u16 = 6816;
/// A watch ends after this, which is how a worker notices a controller that went without a word.
pub const WATCH: Duration = Duration::from_secs(60);
pub const PROMPT: Duration = Duration::from_secs(10);
pub const TOO_MANY: &str = "too many requests from this address";
const LONGEST_ANSWER: u64 = 32 << 20;

pub async fn read_line(stream: &mut (impl AsyncBufRead + Unpin), longest: u64) -> std::io::Result<String> {
    let mut line = String::new();
    stream.take(longest).read_line(&mut line).await?;
    line.pop().filter(|last| *last == '\n').map(|_| line).ok_or_else(|| std::io::ErrorKind::UnexpectedEof.into())
}

fn asking(controller: SocketAddrV4) -> String {
    format!("ask the controller's agent at {}, port {}", controller.ip(), controller.port())
}

pub async fn connect(controller: SocketAddrV4) -> Result<TcpStream> {
    let doing = asking(controller);
    within(&doing, PROMPT, TcpStream::connect(controller)).await?.map_err(Error::failed(&doing))
}

async fn ask(controller: SocketAddrV4, request: String, limit: Duration) -> Result<String> {
    let (doing, mut stream) = (asking(controller), BufReader::new(connect(controller).await?));
    let exchange = async {
        stream.write_all((request + "\n").as_bytes()).await?;
        read_line(&mut stream, LONGEST_ANSWER).await
    };
    let answer = within(&doing, limit, exchange).await?.map_err(Error::failed(&doing))?;
    if answer == TOO_MANY { Err(Error::failed(&doing)(answer)) } else { Ok(answer) }
}

/// Waits for a record other than the `known` one. `None` if there has been none for a while.
pub async fn watch(controller: SocketAddrV4, known: u32) -> Result<Option<SiteRecord>> {
    match ask(controller, format!("watch {known}"), WATCH + PROMPT).await?.as_str() {
        "" => Ok(None),
        sealed => serde_json::from_str(&munge::unseal(sealed).await?).map_err(Error::failed("read the site record")),
    }
}

pub async fn seek_admission(controller: SocketAddrV4, vm: VmId) -> Result<()> {
    let sealed = munge::seal(vm.to_string().as_bytes()).await?;
    match ask(controller, format!("admit {sealed}"), SHORT).await?.as_str() {
        "ok" => Ok(()),
        why => Err(Error::Refused(format!("the controller does not export /home to this VM: {}", printable(why)))),
    }
}

pub async fn public_files(controller: SocketAddrV4) -> Result<String> {
    ask(controller, format!("files {}", munge::seal(b"files").await?), PROMPT).await
}
