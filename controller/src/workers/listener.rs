//! Accepts the workers' connections. Anyone who can reach the port can call, so what a caller can cost is bounded.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{State, WebSocketUpgrade};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::Response;
use axum::routing::get;
use axum::{Extension, Router, middleware};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use oneburst_appliance::rate_limiter::RateLimiter;
use oneburst_protocol::{CHECK_PATH, MAX_REPORT_BYTES, PATH, usage};
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::credentials::{Refusal, authenticate};
use super::{Shared, Task, session, usage_query};

/// Limit on connections that have not become a session yet. Past it the oldest is dropped, so that slow callers keep
/// nobody out.
const MAX_HANDSHAKES: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEADER_BYTES: usize = 16 << 10;
/// The WebSocket library clears its whole buffer for every frame that it reads, and most frames are pings.
const READ_BUFFER_BYTES: usize = 4 << 10;
const MAX_OPEN_FILES: u64 = 65_536;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Never returns.
pub(super) async fn run(shared: &Arc<Shared>, address: SocketAddrV4, tls: ServerConfig) {
    raise_open_files_limit();
    let listener = bind(shared, address).await;
    let acceptor = TlsAcceptor::from(Arc::new(tls));
    let router = Router::new()
        .route(PATH, get(open_session))
        .route(CHECK_PATH, get(check))
        .route(usage::PATH, get(open_usage_query))
        .layer(middleware::map_response(close_unless_upgraded))
        .with_state(Arc::clone(shared));
    let mut rate_limiter = RateLimiter::default();
    let mut handshakes: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(RETRY_INTERVAL).await;
            continue;
        };
        let IpAddr::V4(peer) = peer.ip() else { continue };
        let Some(ticket) = rate_limiter.admit(peer) else { continue };
        handshakes.retain(|handshake| !handshake.is_finished());
        if handshakes.len() >= MAX_HANDSHAKES
            && let Some(oldest) = handshakes.pop_front()
        {
            oldest.abort();
        }
        let handshake = answer_request(stream, peer, acceptor.clone(), router.clone());
        handshakes.push_back(spawn_local(async move {
            timeout(HANDSHAKE_TIMEOUT, handshake).await.ok();
            drop(ticket);
        }));
        // Yield, so that a burst of accepts cannot evict connections that have not run yet.
        tokio::task::yield_now().await;
    }
}

/// Each VM holds a connection, and systemd's usual limit is 1,024 files.
fn raise_open_files_limit() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        setrlimit(Resource::RLIMIT_NOFILE, hard.min(MAX_OPEN_FILES).max(soft), hard).ok();
    }
}

async fn bind(shared: &Shared, address: SocketAddrV4) -> TcpListener {
    loop {
        match TcpListener::bind(address).await {
            Ok(listener) => {
                shared.set_problem(Task::Listen, None);
                shared.change(|table, now| table.start_listening(now));
                return listener;
            }
            Err(cause) => {
                let port = address.port();
                let problem = format!("no worker can join, since the controller cannot listen on port {port}: {cause}");
                shared.set_problem(Task::Listen, Some(problem));
                sleep(RETRY_INTERVAL).await;
            }
        }
    }
}

/// Returns when the request has been refused, or the connection has been handed to a session.
async fn answer_request(stream: TcpStream, peer: Ipv4Addr, acceptor: TlsAcceptor, router: Router) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let stream = acceptor.accept(stream).await.ok()?;
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: hyper::Request<_>| {
        request.extensions_mut().insert(peer);
        router.call(request)
    });
    let mut http = http1::Builder::new();
    http.max_buf_size(MAX_HEADER_BYTES).serve_connection(TokioIo::new(stream), service).with_upgrades().await.ok()
}

/// Allows one request to a connection, so that the limit on connections is one on requests too.
async fn close_unless_upgraded(mut response: Response) -> Response {
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn check(State(shared): State<Arc<Shared>>, headers: HeaderMap) -> Result<StatusCode, Refusal> {
    authenticate(&shared, &headers).await.map(|_| StatusCode::NO_CONTENT)
}

async fn open_session(
    State(shared): State<Arc<Shared>>,
    Extension(peer): Extension<Ipv4Addr>,
    headers: HeaderMap,
    upgrade: WebSocketUpgrade,
) -> Result<Response, Refusal> {
    let vm = authenticate(&shared, &headers).await?;
    Ok(with_limits(upgrade).on_upgrade(move |socket| session::run(shared, vm, peer, socket)))
}

/// Any VM may ask, and is believed as to who asks: with the Munge key, its root can read all that Slurm keeps private.
async fn open_usage_query(
    State(shared): State<Arc<Shared>>,
    headers: HeaderMap,
    upgrade: WebSocketUpgrade,
) -> Result<Response, Refusal> {
    authenticate(&shared, &headers).await?;
    Ok(with_limits(upgrade).on_upgrade(usage_query::answer))
}

fn with_limits(upgrade: WebSocketUpgrade) -> WebSocketUpgrade {
    upgrade.read_buffer_size(READ_BUFFER_BYTES).max_frame_size(MAX_REPORT_BYTES).max_message_size(MAX_REPORT_BYTES)
}
