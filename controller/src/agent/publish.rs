//! Tells workers how to join, and the cloud's own tools how the controller stands.

use std::collections::BTreeSet;
use std::path::Path;

use oneburst_appliance::guest::{root_keys, sshd, system};
use oneburst_cluster::SshKey;
use oneburst_model::record::{self, PoolRecord, SlurmdPaths};
use oneburst_model::rollout::{self, CHANGE_VARIABLE, Rollout};
use oneburst_model::{PoolName, PoolRole};
use oneburst_onegate::Value;
use oneburst_protocol::ClusterRecord;
use oneburst_services::ServicesOffer;
use serde_json::json;

use super::Agent;
use super::observe::is_stopping;
use crate::provider::{Attributes, Provider};
use crate::slurmctld::Identity;
use crate::workers::Cluster;

impl<P: Provider> Agent<P> {
    /// Workers are told nothing until Slurm answers, since they could not join before.
    pub(super) fn publish(&self, slurm_answers: bool) {
        let slurmctld = self.slurmctld();
        if slurm_answers
            && let (Some(identity), Some(pools), Some(services)) =
                (&slurmctld.identity, &slurmctld.pools, self.services.offer())
        {
            self.workers.publish(self.cluster(identity, pools));
            self.provider.publish(self.attributes(identity, services));
        }
        self.provider.publish_problem(self.problems.first().map(|problem| problem.text.as_str()));
    }

    /// What `oneburst deploy` is told of the context's settings. `None` until they have been judged.
    fn rollout_answer(&self) -> Option<Rollout> {
        let context = self.context.current();
        let setup = self.configuration.accepted();
        self.configuration.is_judged().then(|| Rollout {
            change: context.get(CHANGE_VARIABLE).unwrap_or_default().to_owned(),
            refusal: self.configuration.failure().map(str::to_owned),
            local_keys: setup.local_keys(),
            overridden_keys: Some(setup.overridden_keys()),
            has_replaced_root_keys: root_keys::are_those_of(context, Path::new(root_keys::DIR)),
        })
    }

    /// Whether no job is to start.
    pub(super) fn is_closed(&self) -> bool {
        self.report.spending.over_budget || is_stopping(self.context.current())
    }

    /// What workers are told over their connections.
    fn cluster(&self, identity: &Identity, pools: &BTreeSet<PoolName>) -> Cluster {
        let setup = self.configuration.accepted();
        let offer = self.slurmctld().offer.as_ref();
        let is_closed = self.is_closed();
        let pool_record = |name: &PoolName| {
            let pool = setup.config.pool(name.as_str())?;
            let record = PoolRecord {
                features: pool.features.clone(),
                cpu_bind: pool.cpu_bind,
                clouds: pool.clouds.clone(),
                software: setup.config.software(&pool.software()),
                is_closed,
                is_login: pool.role == PoolRole::Login,
            };
            Some((name.clone(), record))
        };
        let login = setup.config.pools.iter().filter(|(_, pool)| pool.role == PoolRole::Login).map(|(name, _)| name);
        let own_paths = || SlurmdPaths::from_settings(|key| setup.overrides().get(key));
        Cluster {
            munge_key: identity.key.to_attribute().as_str().to_owned(),
            slurm_release: identity.slurm_release.year_and_month(),
            slurmd_paths: offer.map_or_else(own_paths, |offer| offer.paths.clone()),
            site_slurm: offer.map(|offer| offer.slurm.clone()),
            controllers: self.controllers(),
            pools: pools.iter().chain(login).filter_map(pool_record).collect(),
        }
    }

    /// What the provider is to show in the cloud, as far as it can do so in secret.
    fn attributes(&self, identity: &Identity, services: ServicesOffer) -> Attributes {
        let cluster = ClusterRecord::new(identity.addresses.clone(), self.authority.certificate());
        let addresses: Vec<_> = identity.addresses.iter().map(ToString::to_string).collect();
        let mut attributes = vec![
            (record::MUNGE_KEY, identity.key.to_attribute()),
            (record::CLUSTER, Value::base64url(&cluster.to_json())),
            (record::ADDRESSES, Value::sentence(&addresses.join(" "))),
        ];
        attributes.extend(services.attributes);
        if let Ok(key) = system::read(format!("{}.pub", sshd::HOST_KEY)).parse::<SshKey>() {
            attributes.push((record::HOST_KEY, Value::sentence(&key.to_string())));
        }
        if let Some(answer) = self.rollout_answer() {
            attributes.push((rollout::ATTRIBUTE, Value::base64url(json!(answer).to_string().as_bytes())));
        }
        attributes
    }
}
