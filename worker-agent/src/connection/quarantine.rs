//! Keeps Slurm on this VM apart from a primary that has fallen silent, for as long as that may have lost its place.
//!
//! A primary that was paused wakes with its lease unspent, and would take jobs and start them beside its successor until
//! this VM had heard from that one. Its standby waits longer before it takes over than this VM does before it shuts it out.

use std::convert::Infallible;
use std::time::Duration;

use oneburst_appliance::firewall::run_nft;
use oneburst_appliance::probe;
use oneburst_model::channel;
use oneburst_model::standby::{LEASE, LONGEST_DETECTION};
use oneburst_slurm::{CONTROLLER_PORT, WORKER_PORT};
use tokio::time::sleep;

use super::succession::Succession;
use crate::shared::Shared;

const TABLE: &str = "oneburst-quarantine";
/// One that has answered again for this long without being reset still has its standby, or has won the next epoch.
const TIME: Duration = LONGEST_DETECTION.saturating_add(LEASE).saturating_add(Duration::from_secs(2));

pub async fn shut_out_a_silent_primary(shared: &Shared) -> Infallible {
    let mut orders = shared.orders.subscribe();
    loop {
        orders.wait_for(|orders| !orders.is_connected).await.ok();
        let primary = Succession::load().and_then(Succession::replaceable_primary);
        // Its kernel answers while only its agent is away. A single probe may be lost.
        if let Some(address) = primary
            && !probe::answers_on(address, channel::PORT).await
            && !probe::answers_on(address, channel::PORT).await
            && let Err(error) = run_nft(&script(address)).await
        {
            tracing::warn!("{error}");
        }
        sleep(probe::INTERVAL / 2).await;
    }
}

/// The kernel ends it, so an agent that dies leaves nothing shut.
fn script(primary: std::net::Ipv4Addr) -> String {
    let seconds = TIME.as_secs();
    format!(
        "table inet {TABLE} {{}}\n\
         delete table inet {TABLE}\n\
         table inet {TABLE} {{\n\
           set silent {{ type ipv4_addr; flags timeout; elements = {{ {primary} timeout {seconds}s }}; }}\n\
           chain incoming {{ type filter hook prerouting priority raw; \
             ip saddr @silent tcp sport {CONTROLLER_PORT} drop; ip saddr @silent tcp dport {WORKER_PORT} drop; }}\n\
         }}\n"
    )
}
