//! Keeps the controller's OneGate attributes as they should be. Any VM of the service can overwrite them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use oneburst_appliance::record::{self, ClusterRecord, PoolRecord, sentence};
use oneburst_cluster::{Config, PoolName};
use oneburst_onegate::{Client, Result, Value};
use oneburst_site::Offer;
use tokio::sync::Notify;

use super::services::Identity;

const CHECK_EVERY: Duration = Duration::from_secs(20);
const RETRY_AFTER: Duration = Duration::from_secs(2);

pub struct Publisher {
    gate: Client,
    cluster: RefCell<Vec<(&'static str, Value)>>,
    problem: RefCell<Value>,
    changed: Notify,
    published: Cell<bool>,
    refusal: RefCell<Option<String>>,
}

impl Publisher {
    pub fn new(gate: Client) -> Self {
        Self {
            gate,
            cluster: RefCell::default(),
            problem: sentence("").into(),
            changed: Notify::new(),
            published: false.into(),
            refusal: RefCell::default(),
        }
    }

    /// To be called once slurmctld answers.
    pub fn offer(&self, identity: &Identity, config: &Config, pools: &BTreeSet<PoolName>, site: Offer) {
        let pool_record = |name: &PoolName| {
            let pool = config.pool(name.as_str())?;
            Some((name.clone(), PoolRecord { features: pool.features.clone(), cpu_bind: pool.cpu_bind }))
        };
        let pools = pools.iter().filter_map(pool_record).collect();
        let mut cluster =
            ClusterRecord::new(identity.addresses.clone(), identity.proof.clone(), identity.slurm_release, pools);
        cluster.site = site.record;
        let addresses: Vec<_> = identity.addresses.iter().map(ToString::to_string).collect();
        let mut attributes = vec![
            (record::MUNGE_KEY, identity.key.to_attribute()),
            (record::CLUSTER, cluster.to_attribute()),
            (record::ADDRESSES, sentence(&addresses.join(" "))),
            (record::READY, sentence("YES")),
        ];
        attributes.extend(site.attributes);
        if self.cluster.replace(attributes.clone()) != attributes {
            self.changed.notify_one();
        }
    }

    pub fn set_problem(&self, problem: Option<&String>) {
        let problem = sentence(problem.map_or("", String::as_str));
        if self.problem.replace(problem.clone()) != problem {
            self.changed.notify_one();
        }
    }

    pub fn has_published(&self) -> bool {
        self.published.get()
    }

    pub fn error(&self) -> Option<String> {
        self.refusal.borrow().clone()
    }

    /// Never returns.
    pub async fn run(&self) {
        self.changed.notified().await;
        loop {
            let outcome = self.correct().await;
            self.refusal.replace(outcome.as_ref().err().filter(|error| error.is_refused()).map(ToString::to_string));
            let pause = if outcome.is_ok() { CHECK_EVERY } else { RETRY_AFTER };
            tokio::time::timeout(pause, self.changed.notified()).await.ok();
        }
    }

    async fn correct(&self) -> Result<()> {
        let mut wanted = self.cluster.borrow().clone();
        let has_cluster = !wanted.is_empty();
        wanted.push((record::PROBLEM, self.problem.borrow().clone()));
        let own = self.gate.vm(self.gate.vm_id()).await?;
        if wanted.iter().any(|(key, value)| own.attribute(key).unwrap_or_default() != value.as_str()) {
            // One write, so that no worker sees READY without the key, or a key with another key's proof.
            self.gate.publish(self.gate.vm_id(), &wanted).await?;
            if has_cluster {
                tracing::info!("published the Munge key and the cluster record");
            }
        }
        self.published.set(has_cluster);
        Ok(())
    }
}

/// Shows in Sunstone why the agent cannot start. Its log has the same, so a failure here is of no account.
pub async fn problem(gate: &Client, problem: &str) {
    gate.publish(gate.vm_id(), &[(record::PROBLEM, sentence(problem))]).await.ok();
}
