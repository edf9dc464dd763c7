//! The few of OneGate's routes that a worker needs.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequestParts, Path, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::routing::get;
use axum::{Json, Router};
use oneburst_model::{VmId, record};

use super::keys::Keys;
use super::members::Shared;

const BODY_LIMIT: usize = 16 << 10;
const WRITABLE: [&str; 5] = [record::NODE_NAME, record::HARDWARE, record::PROBLEM, record::READY, record::STANDING_BY];

type Refusal = (StatusCode, String);

#[derive(Clone)]
struct Channel {
    keys: Arc<Keys>,
    members: Shared,
}

pub fn router(keys: Arc<Keys>, members: Shared) -> Router {
    let read_own = |state, Caller(caller)| read_vm(state, Caller(caller), Path(caller));
    Router::new()
        .route("/service", get(async |State(it): State<Channel>, _: Caller| it.members.lock().service()))
        .route("/vm", get(read_own).put(write_own))
        .route("/vms/{id}", get(read_vm))
        .method_not_allowed_fallback(forbid)
        .fallback(forbid)
        .layer(DefaultBodyLimit::max(BODY_LIMIT))
        .with_state(Channel { keys, members })
}

/// A worker that has shown its join token.
struct Caller(VmId);

impl FromRequestParts<Channel> for Caller {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, channel: &Channel) -> Result<Self, Refusal> {
        let vm = request.headers.get("x-onegate-vmid").and_then(|id| id.to_str().ok()?.parse().ok());
        let token = request.headers.get("x-onegate-token");
        let refuse = |cause: &str| Err((StatusCode::UNAUTHORIZED, cause.to_owned()));
        match vm.zip(token).filter(|(vm, token)| channel.keys.is_join_token(*vm, token.as_bytes())) {
            None => refuse("the join token is not this VM's"),
            Some((vm, _)) if channel.members.lock().note_call(vm) => Ok(Self(vm)),
            Some(_) => refuse("the controller does not list this VM, so its join token is void"),
        }
    }
}

async fn forbid(_: Caller) -> Refusal {
    (
        StatusCode::FORBIDDEN,
        "a join token reads the cluster record and writes its own VM's keys, and no more".to_owned(),
    )
}

async fn read_vm(
    State(channel): State<Channel>,
    Caller(caller): Caller,
    Path(id): Path<VmId>,
) -> Result<Json<serde_json::Value>, Refusal> {
    channel.members.lock().vm(caller, id).map(Json).map_err(|cause| (StatusCode::BAD_REQUEST, cause))
}

/// The form's `data` has one `KEY="value"` to a line.
async fn write_own(State(channel): State<Channel>, Caller(caller): Caller, form: Bytes) -> Result<(), Refusal> {
    let data = url::form_urlencoded::parse(&form).find(|(name, _)| name == "data").unwrap_or_default().1;
    let attribute = |line: &str| {
        let (key, value) = line.split_once('=').filter(|(key, _)| WRITABLE.contains(key))?;
        Some((key.to_owned(), value.trim_matches('"').to_owned()))
    };
    let attributes: Option<Vec<_>> = data.lines().map(attribute).collect();
    let refusal = || (StatusCode::FORBIDDEN, format!("a worker may write only {}", WRITABLE.join(", ")));
    attributes.map(|attributes| channel.members.lock().write(caller, attributes)).ok_or_else(refusal)
}
