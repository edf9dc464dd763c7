//! Tells workers how to join, and the cloud's own tools how the controller stands.

use std::collections::BTreeSet;
use std::path::Path;

use oneburst_appliance::guest::root_keys;
use oneburst_model::PoolName;
use oneburst_model::record::{self, ClusterRecord, PoolRecord, SlurmdPaths};
use oneburst_model::rollout::{self, CHANGE_VARIABLE, Rollout};
use oneburst_onegate::Value;
use oneburst_services::SiteOffer;
use serde_json::json;

use super::Agent;
use super::observe::is_stopping;
use crate::provider::{Attributes, Provider};
use crate::slurmctld::Identity;

impl<P: Provider> Agent<P> {
    /// Workers are told nothing until Slurm answers, since they could not join before.
    pub(super) fn publish(&self, slurm_answers: bool) {
        let slurmctld = self.slurmctld();
        if slurm_answers
            && let (Some(identity), Some(pools), Some(site)) =
                (&slurmctld.identity, &slurmctld.pools, self.services.offer())
        {
            let mut attributes = self.attributes(identity, pools, site);
            let answer = self.rollout_answer().map(|answer| json!(answer).to_string());
            attributes.extend(answer.map(|json| (rollout::ATTRIBUTE, Value::base64url(json.as_bytes()))));
            self.provider.publish(attributes);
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

    /// All that workers are told.
    fn attributes(&self, identity: &Identity, pools: &BTreeSet<PoolName>, site: SiteOffer) -> Attributes {
        let setup = self.configuration.accepted();
        let offer = self.slurmctld().offer.as_ref();
        let is_closed = self.report.spending.over_budget || is_stopping(self.context.current());
        let pool_record = |name: &PoolName| {
            let pool = setup.config.pool(name.as_str())?;
            let record = PoolRecord {
                features: pool.features.clone(),
                cpu_bind: pool.cpu_bind,
                clouds: pool.clouds.clone(),
                software: setup.config.software(&pool.software()),
                is_closed,
                is_login: pool.is_login,
            };
            Some((name.clone(), record))
        };
        let login = setup.config.pools.iter().filter(|(_, pool)| pool.is_login).map(|(name, _)| name);
        let pools = pools.iter().chain(login).filter_map(pool_record).collect();
        let release = identity.slurm_release.year_and_month();
        let mut cluster = ClusterRecord::new(identity.addresses.clone(), identity.proof.clone(), release, pools);
        cluster.site = site.record;
        cluster.slurmd_paths =
            offer.map_or_else(|| SlurmdPaths::from_settings(|key| setup.overrides().get(key)), |it| it.paths.clone());
        cluster.site_slurm = offer.map(|offer| offer.slurm.clone());
        let addresses: Vec<_> = identity.addresses.iter().map(ToString::to_string).collect();
        let mut attributes = vec![
            (record::MUNGE_KEY, identity.key.to_attribute()),
            (record::CLUSTER, Value::base64url(&cluster.to_json())),
            (record::ADDRESSES, Value::sentence(&addresses.join(" "))),
        ];
        attributes.extend(site.attributes);
        if let Some(offer) = offer {
            attributes.push((record::REVISION, Value::sentence(&offer.revision(identity.key.to_attribute().as_str()))));
            attributes.push((record::SLURMD_PORT, Value::sentence(&offer.slurm.slurmd_port.to_string())));
        }
        attributes
    }
}
