//! Passes the VMs' requests on to the real OneGate, keeps a journal of them, and lets the faults at the answers.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::header::{CONTENT_TYPE, DATE};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::Response;
use oneburst_emulator::{Fault, Journal, JournalEntry, Settings, gate_response};
use oneburst_model::VmId;
use serde_json::Value as Json;
use tokio::net::TcpListener;

use super::Faults;
use super::api::{self, Account};
use crate::daemon::front_end::ONEGATE;
use crate::daemon::{cloud, lock, unix_time};

const BODY_LIMIT: usize = 16 << 20;
const PASSED_HEADERS: [&str; 3] = ["x-onegate-token", "x-onegate-vmid", "content-type"];

pub struct Relay {
    http: reqwest::Client,
    administrator: Account,
    faults: Faults,
    journal: Mutex<Journal>,
    roles: Mutex<BTreeMap<VmId, String>>,
}

impl Relay {
    pub fn serve(listener: TcpListener, administrator: Account, faults: Faults) -> Result<Arc<Self>> {
        let (journal, roles) = Default::default();
        let relay = Arc::new(Self { http: api::http_client()?, administrator, faults, journal, roles });
        let router = axum::Router::new().fallback(serve).layer(DefaultBodyLimit::max(BODY_LIMIT));
        tokio::spawn(axum::serve(listener, router.with_state(relay.clone())).into_future());
        Ok(relay)
    }

    pub fn journal(&self) -> Journal {
        lock(&self.journal).clone()
    }

    /// Empty for a VM that oned does not know.
    async fn role_of(&self, vm: Option<VmId>) -> String {
        let Some(id) = vm else { return String::new() };
        if let Some(role) = lock(&self.roles).get(&id) {
            return role.clone();
        }
        let Ok(vm) = self.administrator.vm(id).await else { return String::new() };
        lock(&self.roles).entry(id).or_insert(vm.role).clone()
    }

    fn affects(&self, fault: Fault, role: &str) -> bool {
        cloud::affects(&self.faults.borrow(), fault, role)
    }

    async fn until_over(&self, fault: Fault, role: &str) {
        // The sender is this relay's own, so it is never dropped meanwhile.
        let _ = self.faults.subscribe().wait_for(|active| !cloud::affects(active, fault, role)).await;
    }

    async fn forward(&self, method: Method, uri: &Uri, headers: &HeaderMap, body: Bytes) -> reqwest::Result<Answer> {
        let target = uri.path_and_query().map_or("/", |target| target.as_str());
        let passed = headers.iter().filter(|(name, _)| PASSED_HEADERS.contains(&name.as_str()));
        let passed = passed.map(|(name, value)| (name.clone(), value.clone())).collect();
        let request = self.http.request(method, format!("http://{ONEGATE}{target}")).headers(passed).body(body);
        let response = request.send().await?;
        Ok(Answer { status: response.status(), headers: response.headers().clone(), body: response.bytes().await? })
    }
}

struct Answer {
    status: StatusCode,
    headers: HeaderMap,
    body: Bytes,
}

impl Answer {
    fn unavailable() -> Self {
        Self { status: StatusCode::SERVICE_UNAVAILABLE, headers: HeaderMap::new(), body: "Service Unavailable".into() }
    }
}

async fn serve(State(relay): State<Arc<Relay>>, method: Method, uri: Uri, headers: HeaderMap, body: Bytes) -> Response {
    let mut entry = entry(&method, &uri, &headers, &body);
    let role = relay.role_of(entry.caller).await;
    let held_by = match uri.path().split('/').collect::<Vec<_>>()[..] {
        ["", "service", "role", scaled] => Some((Fault::ScaleUnanswered, scaled.to_owned())),
        ["", "vms", id, "action"] => Some((Fault::ActionUnanswered, relay.role_of(id.parse().ok()).await)),
        _ => None,
    };

    // In a task of its own, so that a request whose caller hangs up still reaches the journal.
    let forwarder = relay.clone();
    let is_down = relay.affects(Fault::GateDown, &role);
    let exchange = tokio::spawn(async move {
        let answer = if is_down { None } else { forwarder.forward(method, &uri, &headers, body).await.ok() };
        let answer = answer.unwrap_or_else(Answer::unavailable);
        entry.status = answer.status.as_u16();
        lock(&forwarder.journal).record(entry);
        answer
    });
    let answer = exchange.await.unwrap_or_else(|_| Answer::unavailable());

    if let Some((fault, role)) = held_by.filter(|_| !is_down) {
        relay.until_over(fault, &role).await;
    }
    let _ = tokio::time::timeout(Settings::default().slow_delay, relay.until_over(Fault::GateSlow, &role)).await;
    let mut response = gate_response(answer.status, answer.body, |fault| relay.affects(fault, &role));
    for name in [CONTENT_TYPE, DATE] {
        response.headers_mut().extend(answer.headers.get(&name).map(|value| (name, value.clone())));
    }
    response
}

/// The journal's entry for a request, but for the status.
fn entry(method: &Method, uri: &Uri, headers: &HeaderMap, body: &[u8]) -> JournalEntry {
    let asked: Json = serde_json::from_slice(body).unwrap_or_default();
    let is_extended = uri.query().is_some_and(|query| query.contains("extended="));
    let is_hard = !matches!(asked["action"]["params"], Json::Null | Json::Bool(false));
    JournalEntry {
        time: unix_time(),
        caller: headers.get("x-onegate-vmid").and_then(|id| id.to_str().ok()?.parse().ok()),
        method: method.to_string(),
        path: format!("{}{}", uri.path(), if is_extended { "?extended" } else { "" }),
        status: 0,
        cardinality: asked["cardinality"].as_i64(),
        action: asked["action"]["perform"].as_str().map(|name| format!("{name}{}", if is_hard { "-hard" } else { "" })),
    }
}
