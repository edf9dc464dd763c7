//! OneGate's HTTP server: takes a request, journals it, and lets the faults at its answer.

mod params;
mod routes;
mod view;
mod write;

use std::convert::Infallible;
use std::sync::Arc;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use oneburst_model::VmId;
use tokio::time::timeout;

use super::{Emulator, Fault, JournalEntry, lock};

/// Values of a mebibyte are known to work, and form encoding can triple them.
const BODY_LIMIT: usize = 16 << 20;

struct Gate {
    emulator: Emulator,
    plain_view: view::Cache,
}

struct Request {
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
}

impl Request {
    fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    fn claimed_caller(&self) -> Option<VmId> {
        self.header("x-onegate-vmid")?.parse().ok()
    }
}

struct Reply {
    status: u16,
    body: Bytes,
}

impl Reply {
    fn new(status: u16, body: impl Into<Bytes>) -> Self {
        Self { status, body: body.into() }
    }

    /// OneGate's error handler replaces the reason of nearly every 500 with this.
    fn internal_error() -> Self {
        Self::new(500, "Internal server error")
    }
}

/// What a route learned about a request.
#[derive(Default)]
struct Notes {
    extended: bool,
    cardinality: Option<i64>,
    action: Option<String>,
    /// The fault that holds back this kind of answer, and the role that the request was about.
    held_by: Option<(Fault, String)>,
}

pub(super) fn router(emulator: Emulator) -> Router {
    let gate = Arc::new(Gate { emulator, plain_view: view::Cache::default() });
    Router::new().fallback(serve).layer(DefaultBodyLimit::max(BODY_LIMIT)).with_state(gate)
}

async fn serve(State(gate): State<Arc<Gate>>, method: Method, uri: Uri, headers: HeaderMap, body: Bytes) -> Response {
    let request = Request { method, uri, headers, body };
    let emulator = gate.emulator.clone();
    let caller = request.claimed_caller();
    let role = emulator.read(|model| Some(model.oned.vm(caller?).ok()?.role.clone())).unwrap_or_default();
    let affects = |fault, role: &str| emulator.read(|model| model.oned.faults.affects(fault, role));

    // In a task of its own, because the real server carries on when its client hangs up.
    let work = tokio::spawn(carry_out(gate, request, affects(Fault::GateDown, &role)));
    let (reply, held_by) = work.await.unwrap_or_else(|_| (Reply::internal_error(), None));

    if let Some((fault, role)) = held_by {
        emulator.wait_until(|_| !affects(fault, &role)).await;
    }
    let delay = emulator.read(|model| model.oned.settings.slow_delay);
    let _ = timeout(delay, emulator.wait_until(|_| !affects(Fault::GateSlow, &role))).await;

    let status = StatusCode::from_u16(reply.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    gate_response(status, reply.body, |fault| affects(fault, &role))
}

/// OneGate's answer as a VM receives it: spoilt, if `affects` says that `gate-empty` or `gate-cut` is on.
pub fn gate_response(status: StatusCode, body: Bytes, affects: impl Fn(Fault) -> bool) -> Response {
    let label = [(CONTENT_TYPE, "application/json;charset=utf-8")];
    if status == StatusCode::NO_CONTENT {
        status.into_response()
    } else if body.is_empty() || affects(Fault::GateEmpty) {
        (status, label, Body::empty()).into_response()
    } else if affects(Fault::GateCut) {
        // A stream hides its length, so the server promises the whole body and hangs up after half.
        let half = futures_util::stream::iter([Ok::<_, Infallible>(body.slice(..body.len() / 2))]);
        (status, label, [(CONTENT_LENGTH, body.len())], Body::from_stream(half)).into_response()
    } else {
        (status, label, Body::from(body)).into_response()
    }
}

async fn carry_out(gate: Arc<Gate>, request: Request, down: bool) -> (Reply, Option<(Fault, String)>) {
    let shared = &gate.emulator.0;
    let time = shared.started.elapsed();
    let mut notes = Notes::default();
    let reply = if down {
        Reply::new(503, "Service Unavailable")
    } else {
        gate.route(&request, &mut notes).await.unwrap_or_else(|refusal| refusal)
    };
    lock(&shared.journal).record(JournalEntry {
        time,
        caller: request.claimed_caller(),
        method: request.method.to_string(),
        path: format!("{}{}", request.uri.path(), if notes.extended { "?extended" } else { "" }),
        status: reply.status,
        cardinality: notes.cardinality,
        action: notes.action,
    });
    // Whoever waits for a request to show in the journal must look again.
    shared.changes.send_replace(());
    (reply, notes.held_by)
}
