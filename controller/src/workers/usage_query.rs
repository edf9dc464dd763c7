//! Answers [`oneburst usage` for a login node](oneburst_protocol::usage).

use anyhow::Context;
use axum::extract::ws::{Message, WebSocket};
use oneburst_appliance::clock;
use oneburst_protocol::CONNECTION_TIMEOUT;
use oneburst_protocol::usage::{ANSWER_TIMEOUT, Question};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::usage::record;
use crate::usage::statement::{self, Statement};

/// Adding the record up can keep a core busy for seconds, so one query is answered at a time.
static TURN: Semaphore = Semaphore::const_new(1);

pub(super) async fn answer(mut socket: WebSocket) {
    let Ok(Some(Ok(Message::Text(question)))) = timeout(CONNECTION_TIMEOUT, socket.recv()).await else { return };
    let Ok(Ok(_turn)) = timeout(ANSWER_TIMEOUT, TURN.acquire()).await else { return };
    let answer = draw_up(&question).await.map_err(|error| format!("{error:#}"));
    let json = serde_json::to_string(&answer).expect("a statement has no map");
    timeout(CONNECTION_TIMEOUT, socket.send(Message::text(json))).await.ok();
}

async fn draw_up(question: &str) -> anyhow::Result<Statement> {
    let unreadable = "the controller cannot read the query: give the login nodes the controller's image";
    let Question { uid, query } = serde_json::from_str(question).context(unreadable)?;
    let query = serde_json::from_str(&query).context(unreadable)?;
    statement::draw_up(record::DIR.into(), query, uid, clock::wall()).await
}
