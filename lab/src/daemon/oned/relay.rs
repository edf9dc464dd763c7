//! Passes calls on to oned. Those of VMs go into the journal and meet the faults; the workstation's do neither.
//!
//! The faults that are named for OneGate and for a scale affect oned's answers and a request for a VM.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{ConnectInfo, DefaultBodyLimit, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderValue, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use dxr::{MethodCall, Value};
use oneburst_emulator::{Fault, Journal, Settings, gate_response};
use oneburst_model::{CONTROLLER_ROLE, VmId};
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use super::Oned;
use crate::daemon::{lock, names, unix_time};
use crate::fault::OnedFault;
use crate::net;
use crate::protocol::RequestReport;

const BODY_LIMIT: usize = 16 << 20;
const SHORT_TOKEN_SECONDS: i32 = 60;

type Answer = (StatusCode, Bytes);

pub fn serve(listener: TcpListener, oned: Arc<Oned>) {
    let router = axum::Router::new().fallback(relay).layer(DefaultBodyLimit::max(BODY_LIMIT)).with_state(oned);
    tokio::spawn(axum::serve(listener, router.into_make_service_with_connect_info::<SocketAddr>()).into_future());
}

fn unavailable() -> Answer {
    (StatusCode::SERVICE_UNAVAILABLE, "Service Unavailable".into())
}

fn as_xml(mut response: Response) -> Response {
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/xml"));
    response
}

async fn relay(
    State(oned): State<Arc<Oned>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    uri: Uri,
    mut body: String,
) -> Response {
    let call = MethodCall::from_xml(&body).ok().filter(|_| peer.ip() != net::GATE && uri.path() == "/RPC2");
    let Some(mut call) = call else { return as_xml(oned.forward(uri.path(), body).await.into_response()) };
    let mut entry = RequestReport {
        at_ms: unix_time().as_millis() as u64,
        method: "POST".to_owned(),
        path: call.name.to_string(),
        cloud: oned.name.clone(),
        ..RequestReport::default()
    };
    let mut held_by = None;
    match (entry.path.as_str(), &mut call.params[..]) {
        ("one.vm.allocate", [_, Value::String(text), ..])
        | ("one.template.instantiate", [_, _, _, _, Value::String(text), ..]) => {
            let role = text.lines().find_map(|line| line.strip_prefix("ROLE_NAME = ")).unwrap_or_default();
            held_by = Some((Fault::ScaleUnanswered, role.trim_matches('"').to_owned()));
        }
        ("one.vm.action", [_, Value::String(action), Value::Integer(id)]) => {
            let id = VmId(*id as u32);
            (entry.action, entry.target) = (Some(action.clone()), Some(names::lab_id(oned.nth, id)));
            held_by = oned.cloud.vm(id).await.ok().map(|vm| (Fault::ActionUnanswered, vm.role));
        }
        ("one.user.login", [_, _, _, Value::Integer(seconds @ -1), _]) if oned.has(OnedFault::ShortTokens) => {
            *seconds = SHORT_TOKEN_SECONDS;
            body = call.to_xml().unwrap_or_default();
        }
        _ => {}
    }

    let affects = |fault| oned.cloud.affects(fault, CONTROLLER_ROLE);
    let is_down = affects(Fault::GateDown);
    let is_late = !is_down && oned.has(OnedFault::RequestLate) && matches!(held_by, Some((Fault::ScaleUnanswered, _)));
    // In a task of its own, because oned carries on when its client hangs up.
    let forwarder = oned.clone();
    let exchange = tokio::spawn(async move {
        until(|| !is_late || !forwarder.has(OnedFault::RequestLate)).await;
        let answer = if is_down { unavailable() } else { forwarder.forward("/RPC2", body).await };
        forwarder.record(entry, &answer);
        answer
    });
    if is_late {
        return StatusCode::GATEWAY_TIMEOUT.into_response();
    }
    let (status, body) = exchange.await.unwrap_or_else(|_| unavailable());
    if let Some((fault, role)) = held_by.filter(|_| !is_down) {
        until(|| !oned.cloud.affects(fault, &role)).await;
    }
    timeout(Settings::default().slow_delay, until(|| !affects(Fault::GateSlow))).await.ok();
    as_xml(gate_response(status, body, affects))
}

async fn until(holds: impl Fn() -> bool) {
    while !holds() {
        sleep(Duration::from_millis(20)).await;
    }
}

impl Oned {
    async fn forward(&self, path: &str, body: String) -> Answer {
        let request = self.http.post(format!("http://{}{path}", self.user.oned)).header(CONTENT_TYPE, "text/xml");
        let exchange = async {
            let response = request.body(body).send().await?;
            reqwest::Result::Ok((response.status(), response.bytes().await?))
        };
        exchange.await.unwrap_or_else(|_| unavailable())
    }

    fn record(&self, entry: RequestReport, (status, body): &Answer) {
        let is_refused = String::from_utf8_lossy(&body[..body.len().min(200)]).contains("<boolean>0<");
        let mut calls = lock(&self.calls);
        if calls.requests.len() == Journal::LIMIT {
            calls.requests.pop_front();
        }
        calls.requests.push_back(RequestReport { status: if is_refused { 400 } else { status.as_u16() }, ..entry });
        calls.total += 1;
    }
}
