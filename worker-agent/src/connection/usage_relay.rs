//! On a login node, passes [`oneburst usage`'s queries](oneburst_protocol::usage) on to the controller, for which only
//! the agent has a credential.

use std::convert::Infallible;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::{SinkExt, StreamExt};
use oneburst_protocol::Role;
use oneburst_protocol::usage::{self, ANSWER_TIMEOUT, MAX_QUERY_BYTES, Question};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use tokio_tungstenite::tungstenite::Message;

use super::bootstrap::Bootstrap;
use super::dial;
use crate::shared::Shared;

/// How long a caller may take to send its query, and to take the answer.
const CALLER_TIMEOUT: Duration = Duration::from_secs(5);
/// The controller limits how fast an address may connect. Users must leave enough of that for the agent itself.
const PAUSE: Duration = Duration::from_millis(400);
const LISTEN_RETRY: Duration = Duration::from_secs(10);

/// Serves one caller at a time, once this VM has been made a login node.
pub async fn serve(bootstrap: &Bootstrap, shared: &Shared) -> Infallible {
    shared.orders.subscribe().wait_for(|orders| orders.role == Some(Role::Login)).await.ok();
    let listener = loop {
        match listen() {
            Ok(listener) => break listener,
            Err(error) => tracing::warn!("cannot listen on {}: {error}", usage::socket_path().display()),
        }
        sleep(LISTEN_RETRY).await;
    };
    loop {
        if let Ok((caller, _)) = listener.accept().await {
            serve_caller(caller, bootstrap).await;
        }
        sleep(PAUSE).await;
    }
}

fn listen() -> std::io::Result<UnixListener> {
    let path = usage::socket_path();
    std::fs::remove_file(&path).ok();
    let listener = UnixListener::bind(&path)?;
    std::fs::set_permissions(&path, Permissions::from_mode(0o666))?;
    Ok(listener)
}

/// A caller that has gone, or sends no query, gets no answer.
async fn serve_caller(mut caller: UnixStream, bootstrap: &Bootstrap) -> Option<()> {
    let uid = caller.peer_cred().ok()?.uid();
    let mut query = String::new();
    let mut reader = BufReader::new(&mut caller).take(MAX_QUERY_BYTES as u64);
    timeout(CALLER_TIMEOUT, reader.read_line(&mut query)).await.ok()?.ok()?;
    let answer = timeout(ANSWER_TIMEOUT, ask(bootstrap, Question { uid, query })).await;
    let answer = answer.context("it has not answered in time").flatten().unwrap_or_else(|error| {
        let failure: Result<(), _> = Err(format!("cannot get the usage from the controller: {error:#}"));
        serde_json::json!(failure).to_string()
    });
    timeout(CALLER_TIMEOUT, caller.write_all(answer.as_bytes())).await.ok()?.ok()
}

async fn ask(bootstrap: &Bootstrap, question: Question) -> anyhow::Result<String> {
    let endpoint = match bootstrap.remembered() {
        Some(endpoint) => endpoint,
        None => bootstrap.look_up().await?,
    };
    let mut socket = dial::open_route(&endpoint, usage::PATH).await?;
    socket.send(Message::text(serde_json::to_string(&question)?)).await?;
    match socket.next().await.transpose()? {
        Some(Message::Text(answer)) => Ok(answer.as_str().to_owned()),
        _ => bail!("it has closed the connection"),
    }
}
