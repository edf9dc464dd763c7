//! Resets a VM that comes back after the controller has given it up and requeued its jobs.
//!
//! Killing the jobs would not do. Their slurmstepd would report that they have ended, and the kernel would send their
//! unwritten pages to `/home` as soon as it had that again. A shutdown would do both as well.

use std::convert::Infallible;

use oneburst_appliance::guest::system::{self, SHORT};
use oneburst_protocol::Role;
use tokio::time::sleep;

use crate::shared::Shared;

pub async fn reset_when_fenced(shared: &Shared) -> Infallible {
    let mut orders = shared.orders.subscribe();
    loop {
        orders.wait_for(|orders| orders.role == Some(Role::Fenced)).await.ok();
        tracing::warn!(
            "this VM was taken for lost, and its jobs were requeued; it resets itself to end their old runs"
        );
        if let Err(error) = system::reset().await {
            tracing::error!("{error}");
        }
        sleep(SHORT).await;
    }
}
