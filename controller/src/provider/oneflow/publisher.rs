//! Keeps the controller's OneGate attributes as they should be. Any VM of the service can overwrite them.

use std::cell::RefCell;
use std::time::Duration;

use oneburst_model::record;
use oneburst_onegate::{Client, Result, Value};
use tokio::sync::Notify;

use super::rest_pace::RestPace;
use crate::provider::{Attributes, Publication};

const RETRY_AFTER: Duration = Duration::from_secs(2);

pub struct Publisher {
    gate: Client,
    attributes: RefCell<Attributes>,
    problem: RefCell<Value>,
    changed: Notify,
    publication: RefCell<Publication>,
}

impl Publisher {
    pub fn new(gate: Client) -> Self {
        Self {
            gate,
            attributes: RefCell::default(),
            problem: Value::sentence("").into(),
            changed: Notify::new(),
            publication: RefCell::default(),
        }
    }

    /// READY goes with them, since OneFlow starts the other roles when the controller has that.
    pub fn set_attributes(&self, mut attributes: Attributes) {
        attributes.push((record::READY, Value::sentence("YES")));
        if self.attributes.replace(attributes.clone()) != attributes {
            self.changed.notify_one();
        }
    }

    pub fn set_problem(&self, problem: Option<&str>) {
        let problem = Value::sentence(problem.unwrap_or_default());
        if self.problem.replace(problem.clone()) != problem {
            self.changed.notify_one();
        }
    }

    pub fn publication(&self) -> Publication {
        self.publication.borrow().clone()
    }

    /// Never returns.
    pub async fn run(&self, rest_pace: &RestPace) {
        self.changed.notified().await;
        loop {
            let outcome = self.correct().await;
            let refusal = outcome.as_ref().err().filter(|error| error.is_refused());
            self.publication.borrow_mut().refusal = refusal.map(ToString::to_string);
            tokio::select! {
                () = rest_pace.wait_for_turn(), if outcome.is_ok() => {}
                () = tokio::time::sleep(RETRY_AFTER), if outcome.is_err() => {}
                () = self.changed.notified() => {}
            }
        }
    }

    async fn correct(&self) -> Result<()> {
        let mut wanted = self.attributes.borrow().clone();
        let has_cluster = !wanted.is_empty();
        wanted.push((record::PROBLEM, self.problem.borrow().clone()));
        let own = self.gate.vm(self.gate.vm_id()).await?;
        if wanted.iter().any(|(key, value)| own.attribute(key).unwrap_or_default() != value.as_str()) {
            // One write, so that no worker sees READY without the key.
            self.gate.publish(self.gate.vm_id(), &wanted).await?;
            if has_cluster {
                tracing::info!("published the Munge key and the cluster record");
            }
        }
        self.publication.borrow_mut().is_readable = has_cluster;
        Ok(())
    }
}
