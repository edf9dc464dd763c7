//! Probes the workers whose agents are silent. While all are heard it sends nothing.

use futures_util::{StreamExt, stream};
use oneburst_appliance::{clock, probe};
use tokio::time::sleep;

use super::Shared;

/// Each takes a file descriptor.
const PROBES_AT_ONCE: usize = 250;

/// Never returns.
pub(super) async fn run(shared: &Shared) {
    loop {
        tokio::join!(probe_silent_workers(shared), sleep(probe::INTERVAL));
    }
}

async fn probe_silent_workers(shared: &Shared) {
    let began = clock::steady();
    let Some((workers, port)) = shared.table().workers_to_probe() else { return };
    let probes = stream::iter(workers).map(async |(vm, address)| (vm, address, probe::reaches(address, port).await));
    let results: Vec<_> = probes.buffer_unordered(PROBES_AT_ONCE).collect().await;
    let unanswered = results.into_iter().filter(|(.., is_reached)| !is_reached).map(|(vm, address, _)| (vm, address));
    shared.change(|table, now| table.take_probes(unanswered, began, now));
}
