//! Finds out whether a worker's kernel can be reached over the network.
//!
//! The kernel answers a connection by itself, to take it or to refuse it. So a VM answers even while its agent is stopped,
//! or a job has all of its CPU time, memory or disk.

use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::time::Duration;

use oneburst_model::channel;
use tokio::net::TcpStream;
use tokio::time::timeout;

/// For each of the two ports. A lost packet is made good by the next probe.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(750);
/// How often a silent worker is probed, if it answers at once.
pub const INTERVAL: Duration = Duration::from_secs(1);

/// A port on which no worker listens comes first, since slurmd logs each connection and a frozen one lets them queue up.
/// A security group may close that port, but not slurmd's.
pub async fn reaches(worker: Ipv4Addr, slurmd_port: u16) -> bool {
    answers_on(worker, channel::PORT).await || answers_on(worker, slurmd_port).await
}

/// A failure of this machine's own, such as having no file descriptor left, is not held against the other.
pub async fn answers_on(vm: Ipv4Addr, port: u16) -> bool {
    match timeout(CONNECT_TIMEOUT, TcpStream::connect((vm, port))).await {
        Ok(Ok(_)) => true,
        Ok(Err(error)) => !matches!(error.kind(), ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable),
        Err(_) => false,
    }
}
