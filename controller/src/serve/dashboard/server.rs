//! Listens where the settings say, and bounds what its visitors can hold open.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use oneburst_cluster::Dashboard as DashboardConfig;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::data::Shared;
use super::routes::router;

/// The agent shares its open files with them.
const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_HEADER_BYTES: usize = 16 << 10;
const RETRY: Duration = Duration::from_secs(2);

/// Returns when the agent has ended.
pub async fn run(data: Arc<Shared>, mut settings: watch::Receiver<DashboardConfig>) {
    loop {
        let present = settings.borrow_and_update().clone();
        tokio::select! {
            () = listen(&data, present) => {}
            changed = settings.changed() => if changed.is_err() { return },
        }
    }
}

async fn listen(data: &Arc<Shared>, DashboardConfig { listen, token }: DashboardConfig) {
    data.lock().trouble = None;
    let Some(address) = listen else { return std::future::pending().await };
    let listener = loop {
        let bound = TcpListener::bind(address).await;
        data.lock().trouble = bound.as_ref().err().map(|cause| {
            format!("the dashboard cannot listen on {address}: {cause}; set `dashboard.listen` to another address")
        });
        match bound {
            Ok(listener) => break listener,
            Err(_) => sleep(RETRY).await,
        }
    };
    serve(listener, router(Arc::clone(data), token)).await;
}

/// Connections end with this, so none outlives a change of the token.
async fn serve(listener: TcpListener, router: Router) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(RETRY).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if connections.len() < MAX_CONNECTIONS {
            let stream = TokioIo::new(stream);
            let service = TowerToHyperService::new(router.clone());
            let exchange = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(MAX_HEADER_BYTES)
                .serve_connection(stream, service);
            connections.spawn(timeout(CONNECTION_TIMEOUT, exchange));
        }
    }
}
