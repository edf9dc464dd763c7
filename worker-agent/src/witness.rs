//! Probes the silent workers that the controller cannot reach, so that it can tell their fault from its own.

use std::convert::Infallible;

use futures_util::future::join_all;
use oneburst_appliance::probe;
use tokio::time::sleep;

use crate::shared::Shared;

pub async fn probe_when_asked(shared: &Shared) -> Infallible {
    let mut orders = shared.orders.subscribe();
    loop {
        let workers = orders.borrow_and_update().probe.clone();
        let Some(assigned) = shared.assigned().filter(|_| !workers.is_empty()) else {
            shared.update_status(|status| status.probes.clear());
            orders.changed().await.ok();
            continue;
        };
        let port = assigned.slurmd_port();
        let probes = workers.into_iter().map(async |worker| (worker, probe::reaches(worker, port).await));
        let (probes, ()) = tokio::join!(join_all(probes), sleep(probe::INTERVAL));
        shared.update_status(|status| status.probes = probes.into_iter().collect());
    }
}
