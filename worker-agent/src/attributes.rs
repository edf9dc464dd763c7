//! In a OneFlow service, shows this VM's status in its own attributes. OneFlow waits for `READY`, and Sunstone shows
//! the rest. OneGate is written to only when one of them changes.

use std::convert::Infallible;
use std::time::Duration;

use oneburst_appliance::backoff::Backoff;
use oneburst_model::record;
use oneburst_onegate::Value;
use oneburst_protocol::WorkerState;
use oneburst_slurm::{NodeName, Shape};

use crate::connection::bootstrap::Bootstrap;
use crate::obstacle::{ErrorLog, Obstacle};
use crate::shared::{Shared, Status};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(15);

#[derive(Default, PartialEq)]
struct Attributes {
    problem: String,
    is_ready: bool,
    node: Option<(NodeName, Shape)>,
}

impl Attributes {
    fn of(status: &Status) -> Self {
        // A VM that has joined works on without the controller's agent, and a restart of that would have every VM write.
        let connection_error = status.connection_error.clone().filter(|_| status.state == WorkerState::Preparing);
        Self {
            problem: connection_error.or_else(|| status.problem()).unwrap_or_default(),
            is_ready: status.is_ready,
            node: if status.is_ready { status.name.clone().zip(status.hardware.clone()) } else { None },
        }
    }

    fn values(&self) -> Vec<(&'static str, Value)> {
        let mut values = vec![(record::PROBLEM, Value::sentence(&self.problem))];
        if let Some((name, shape)) = &self.node {
            let hardware = serde_json::to_vec(shape).expect("a shape has no map");
            values.push((record::NODE_NAME, Value::sentence(name.as_str())));
            values.push((record::HARDWARE, Value::base64url(&hardware)));
        }
        if self.is_ready {
            values.push((record::READY, Value::sentence("YES")));
        }
        values
    }
}

pub async fn keep_published(bootstrap: &Bootstrap, shared: &Shared) -> Infallible {
    let Bootstrap::OneGate { gate, .. } = bootstrap else { return std::future::pending().await };
    let mut status = shared.status.subscribe();
    let mut published = Attributes::default();
    loop {
        status.wait_for(|status| Attributes::of(status) != published).await.ok();
        let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
        let mut log = ErrorLog::default();
        published = loop {
            let wanted = Attributes::of(&status.borrow());
            match gate.publish(gate.vm_id(), &wanted.values()).await {
                Ok(()) => break wanted,
                Err(error) => drop(log.obstacle(&Obstacle::OneGate(error))),
            }
            backoff.wait().await;
        };
    }
}
