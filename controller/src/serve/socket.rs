//! The Unix socket by which a command reaches the agent. Only root can use it.
//!
//! A command sends one line of JSON, a [`Request`]. The agent answers with an empty line when it begins, and with one
//! line of JSON when it has ended. A request whose sender has gone before it is begun is dropped.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::Permissions;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use oneburst_appliance::RUN_DIR;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

const LINE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REQUEST_BYTES: u64 = 4096;
const MAX_WAITING_CALLERS: usize = 32;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "kebab-case")]
pub enum Request {
    /// Puts the present configuration in force. The answer is a `RolloutReport`.
    ApplyConfig,
    /// Takes up a staged backup, for which the agent starts afresh. The answer is the services' troubles then.
    FinishRestore,
    /// For `oneburst plan`. The answer is the `WorkerFacts`, which only the agent has.
    ShowWorkers,
}

pub fn path() -> PathBuf {
    Path::new(RUN_DIR).join("agent.sock")
}

/// The agent's end.
pub struct CommandSocket {
    waiting: Rc<RefCell<VecDeque<Caller>>>,
}

/// A command that waits for its answer.
pub struct Caller {
    request: Request,
    stream: UnixStream,
}

impl CommandSocket {
    /// Starts to take callers. Only the holder of the agent's lock may call this, in a `LocalSet`.
    pub fn listen(path: &Path) -> anyhow::Result<Self> {
        std::fs::remove_file(path).ok();
        let listener = UnixListener::bind(path)
            .and_then(|listener| std::fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener))
            .with_context(|| format!("cannot listen on {}", path.display()))?;
        let waiting = Rc::<RefCell<VecDeque<_>>>::default();
        let queue = Rc::clone(&waiting);
        tokio::task::spawn_local(async move {
            loop {
                let Some(caller) = accept(&listener).await else {
                    sleep(RETRY_PAUSE).await;
                    continue;
                };
                let mut queue = queue.borrow_mut();
                queue.retain(Caller::is_connected);
                if queue.len() < MAX_WAITING_CALLERS {
                    queue.push_back(caller);
                }
            }
        });
        Ok(Self { waiting })
    }

    pub fn has_caller(&self, request: Request) -> bool {
        self.waiting.borrow().iter().any(|caller| caller.request == request)
    }

    /// Tells the first caller with this request that it has been begun.
    pub async fn begin(&self, request: Request) -> Option<Caller> {
        loop {
            let place = self.waiting.borrow().iter().position(|caller| caller.request == request)?;
            let mut caller = self.waiting.borrow_mut().remove(place)?;
            if caller.write_line(Vec::new()).await.is_some() {
                return Some(caller);
            }
        }
    }
}

async fn accept(listener: &UnixListener) -> Option<Caller> {
    let (mut stream, _) = listener.accept().await.ok()?;
    // The socket had a wider mode for an instant after it was made.
    (stream.peer_cred().ok()?.uid() == nix::unistd::geteuid().as_raw()).then_some(())?;
    let mut line = String::new();
    timeout(LINE_TIMEOUT, BufReader::new(&mut stream).take(MAX_REQUEST_BYTES).read_line(&mut line)).await.ok()?.ok()?;
    Some(Caller { request: serde_json::from_str(&line).ok()?, stream })
}

impl Caller {
    /// Sends the answer in the background. The work is done either way, so a caller that has gone is no error.
    pub fn answer(mut self, answer: &impl Serialize) {
        let line = serde_json::to_vec(answer).expect("an answer has only text and numbers for keys");
        tokio::task::spawn_local(async move { self.write_line(line).await });
    }

    async fn write_line(&mut self, mut line: Vec<u8>) -> Option<()> {
        line.push(b'\n');
        timeout(LINE_TIMEOUT, self.stream.write_all(&line)).await.ok()?.ok()
    }

    fn is_connected(&self) -> bool {
        self.stream.try_read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }
}

/// A command's end, once the agent has begun its request.
pub struct Begun(BufReader<UnixStream>);

/// Returns when the agent begins the request. It waits for an agent that is starting, or ends before it begins, for
/// ever: the caller sets the limit.
pub async fn ask(path: &Path, request: Request) -> Begun {
    let attempt = async || {
        let mut stream = BufReader::new(UnixStream::connect(path).await.ok()?);
        stream.write_all(format!("{}\n", serde_json::json!(request)).as_bytes()).await.ok()?;
        stream.read_u8().await.ok().map(|_| Begun(stream))
    };
    loop {
        match attempt().await {
            Some(begun) => return begun,
            None => sleep(RETRY_PAUSE).await,
        }
    }
}

impl Begun {
    /// `None` if the agent ends first, or takes longer than `limit`.
    pub async fn answer<T: DeserializeOwned>(mut self, limit: Duration) -> Option<T> {
        let mut line = String::new();
        timeout(limit, self.0.read_line(&mut line)).await.ok()?.ok()?;
        serde_json::from_str(&line).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn await_caller(socket: &CommandSocket) {
        while !socket.has_caller(Request::ApplyConfig) {
            sleep(Duration::from_millis(5)).await;
        }
    }

    #[tokio::test]
    async fn a_request_is_answered_unless_its_sender_has_given_up() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("agent.sock");
        let scenario = async {
            let socket = CommandSocket::listen(&path).unwrap();
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
            tokio::select! {
                _ = ask(&path, Request::ApplyConfig) => panic!("nothing has begun it"),
                () = await_caller(&socket) => {}
            }
            assert!(socket.begin(Request::ApplyConfig).await.is_none());

            let command =
                async { ask(&path, Request::ApplyConfig).await.answer::<u32>(Duration::from_secs(100)).await };
            let agent = async {
                await_caller(&socket).await;
                assert!(socket.begin(Request::FinishRestore).await.is_none());
                socket.begin(Request::ApplyConfig).await.unwrap().answer(&7);
            };
            assert_eq!(tokio::join!(command, agent).0, Some(7));
        };
        tokio::task::LocalSet::new().run_until(scenario).await;
    }
}
