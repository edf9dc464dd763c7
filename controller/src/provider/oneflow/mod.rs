//! The provider that works through OneGate and OneFlow, with no credential but the VM's own token.
//!
//! OneFlow's rules are in `oneburst_onegate::oneflow`, which the simulation shares. This module does the I/O.

mod publisher;
mod reader;
mod rest_pace;
mod watcher;

use std::collections::BTreeSet;

use oneburst_cluster::Config;
use oneburst_model::cloud::Listing;
use oneburst_model::persistent_state::{ANSWER, Answer};
use oneburst_model::{PoolName, VmId, record};
use oneburst_onegate::{Action, Client, Context, Error, Value};
use oneburst_planner::Outcome;

use super::{Attributes, CloudReading, Provider, Publication, Request};
use publisher::Publisher;
use reader::Reader;
use rest_pace::RestPace;
use watcher::Watcher;

pub struct OneFlow {
    gate: Client,
    reader: Reader,
    watcher: Watcher,
    publisher: Publisher,
}

impl OneFlow {
    pub fn new(gate: Client) -> Self {
        Self { reader: Reader::new(&gate), watcher: Watcher::default(), publisher: Publisher::new(gate.clone()), gate }
    }

    /// Shows in Sunstone why the agent cannot start. Its log has the same, so a failure here is of no account.
    pub async fn publish_failure_to_start(&self, problem: &str) {
        self.gate.publish(self.gate.vm_id(), &[(record::PROBLEM, Value::sentence(problem))]).await.ok();
    }

    /// Tells `oneburst deploy` that waiting is in vain. The agent is started over and over, so this pauses.
    pub async fn refuse_to_start(&self, why: &str) {
        let answer = Value::base64url(serde_json::json!(Answer::Refused(why.to_owned())).to_string().as_bytes());
        self.gate.publish(self.gate.vm_id(), &[(ANSWER, answer), (record::PROBLEM, Value::sentence(why))]).await.ok();
        tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    }

    async fn grow(&self, pool: &PoolName, from: u32, to: u32) -> Outcome {
        match self.reader.service_with_retries().await {
            Ok(service) if service.takes_scale(pool.as_str(), from, to) => {}
            Ok(_) => return Outcome::Skipped("the service has changed since the plan was made".to_owned()),
            Err(error) => return Outcome::Skipped(error.to_string()),
        }
        match self.gate.scale(pool.as_str(), to).await {
            Ok(()) => Outcome::Done,
            Err(error @ Error::Refused { .. }) => Outcome::Failed(error.to_string()),
            Err(error) => Outcome::Unknown(error.to_string()),
        }
    }
}

impl Provider for OneFlow {
    const SOURCE: &str = "OneGate";

    async fn run(&self) {
        let rest_pace = RestPace::default();
        tokio::join!(self.watcher.run(&self.reader, &rest_pace), self.publisher.run(&rest_pace));
    }

    /// The service's own templates say what its VMs are like.
    fn configure(&self, _: &Config, _: &Context) {}

    fn latest(&self) -> CloudReading {
        self.watcher.latest()
    }

    fn has_news(&self) -> bool {
        self.watcher.has_news()
    }

    fn inspect(&self, vms: &BTreeSet<VmId>) {
        self.watcher.inspect(vms);
    }

    fn hurry(&self) {
        self.watcher.hurry();
    }

    async fn read_everything(&self) -> anyhow::Result<Listing> {
        Ok(self.reader.service_with_details().await?.listing())
    }

    async fn own_record(&self) -> anyhow::Result<serde_json::Value> {
        Ok(self.gate.own_record().await?)
    }

    async fn send(&self, request: &Request) -> Outcome {
        let sent = match *request {
            Request::Grow { ref pool, from, to, .. } => return self.grow(pool, from, to).await,
            Request::MarkReady(vm) => self.gate.publish(vm, &[(record::READY, Value::sentence("YES"))]).await,
            Request::Terminate { vm, hard: false } => self.gate.act(vm, Action::Terminate).await,
            Request::Terminate { vm, hard: true } => self.gate.act(vm, Action::TerminateHard).await,
            Request::PowerOff(vm) => self.gate.act(vm, Action::Poweroff).await,
            Request::PowerOn(vm) => self.gate.act(vm, Action::Resume).await,
            Request::Park(_)
            | Request::Suspend(_)
            | Request::Wake(_)
            | Request::Discard { .. }
            | Request::UpdateRecord(_) => {
                return Outcome::Failed("only the direct provider takes such a request".to_owned());
            }
        };
        match sent {
            Ok(()) => Outcome::Done,
            // What was wanted of a VM that has gone no longer matters, and the next listing shows that it has.
            Err(error) if error.is_gone() => Outcome::Done,
            Err(error) if error.is_refused() => Outcome::Failed(error.to_string()),
            Err(error) => Outcome::Unknown(error.to_string()),
        }
    }

    fn publish(&self, attributes: Attributes) {
        self.publisher.set_attributes(attributes);
    }

    fn publish_problem(&self, problem: Option<&str>) {
        self.publisher.set_problem(problem);
    }

    fn publication(&self) -> Publication {
        self.publisher.publication()
    }
}
