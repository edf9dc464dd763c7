//! Asks a guest itself whether it lives, when its cloud has lost sight of it.

use std::net::IpAddr;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::TcpStream;

/// Long enough for one lost packet to be sent again.
const PATIENCE: Duration = Duration::from_millis(1500);

pub async fn slurmd_answers(addresses: impl IntoIterator<Item = IpAddr>, port: u16) -> bool {
    let connect = |address| tokio::time::timeout(PATIENCE, TcpStream::connect((address, port)));
    join_all(addresses.into_iter().map(connect)).await.iter().any(|outcome| matches!(outcome, Ok(Ok(_))))
}
