//! Listens for the workers. Anyone who can reach the port can call, so what a caller can cost is bounded.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use oneburst_appliance::allowance::Allowances;
use rustls::ServerConfig;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, LocalSet, spawn_local};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::members::Shared;

/// The agent shares its open files with them. Past this the oldest is dropped, so slow callers keep nobody out.
const MOST_CONNECTIONS: usize = 256;
const CONNECTION_LIMIT: Duration = Duration::from_secs(10);
const HEADER_LIMIT: usize = 16 << 10;
const RETRY: Duration = Duration::from_secs(1);

pub fn start(port: u16, tls: ServerConfig, router: Router, members: Shared) -> std::io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let work =
        move || LocalSet::new().block_on(&runtime, async { serve(listen(port, &members).await, tls, router).await });
    std::thread::Builder::new().spawn(work).map(drop)
}

async fn listen(port: u16, members: &Shared) -> TcpListener {
    loop {
        let bound = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await;
        let trouble = |cause| format!("no worker can join, since the controller cannot listen on port {port}: {cause}");
        members.lock().trouble = bound.as_ref().err().map(trouble);
        match bound {
            Ok(listener) => return listener,
            Err(_) => sleep(RETRY).await,
        }
    }
}

async fn serve(listener: TcpListener, tls: ServerConfig, router: Router) {
    let acceptor = TlsAcceptor::from(std::sync::Arc::new(tls));
    let mut allowances = Allowances::default();
    let mut connections: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(RETRY).await;
            continue;
        };
        let IpAddr::V4(caller) = peer.ip() else { continue };
        let Some(ticket) = allowances.admit(caller, Instant::now()) else { continue };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MOST_CONNECTIONS {
            connections.pop_front().iter().for_each(JoinHandle::abort);
        }
        let exchange = answer(stream, acceptor.clone(), router.clone());
        connections.push_back(spawn_local(async move {
            timeout(CONNECTION_LIMIT, exchange).await.ok();
            drop(ticket);
        }));
        // Or a crowd at the door could fill the list before any of them is served.
        tokio::task::yield_now().await;
    }
}

/// One request to a connection, so that the limit on connections is one on requests too.
async fn answer(stream: TcpStream, acceptor: TlsAcceptor, router: Router) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let mut stream = acceptor.accept(stream).await.ok()?;
    let mut http = http1::Builder::new();
    let http = http.keep_alive(false).max_buf_size(HEADER_LIMIT);
    http.serve_connection(TokioIo::new(&mut stream), TowerToHyperService::new(router)).await.ok()?;
    stream.shutdown().await.ok()
}
