//! Keeps the controller's own daemons running, or follows a site's, and tells workers how to reach them.

use oneburst_appliance::clock;
use oneburst_model::{Problem, rollout};
use oneburst_onegate::Value;
use oneburst_planner::plan_roll_call;
use serde_json::json;

use super::identity::Identity;
use super::{Agent, SLURM_COMMAND_LIMIT};
use crate::provider::Provider;
use crate::slurmctld::Slurmctld;
use crate::slurmctld::managed::Found;

/// Whether slurmctld could be attended to.
#[derive(PartialEq)]
pub(super) enum Prerequisites {
    Met,
    /// The key, the directory or the database is not there yet.
    Awaited,
}

impl<P: Provider> Agent<P> {
    pub(super) async fn keep_daemons_running(&mut self) {
        let identity = match &mut self.slurmctld {
            Slurmctld::Managed(_) => {
                Identity::establish(self.context.current(), self.identity.as_ref()).await.map(Some)
            }
            Slurmctld::Attached(site) => {
                site.attend(&self.setup).await;
                self.problems.extend(site.problems().map(Problem::from_error));
                self.slurm = site.slurm().with_limit(SLURM_COMMAND_LIMIT);
                Identity::of_a_site(&self.setup, site.offer(), self.identity.as_ref()).await
            }
        };
        match identity {
            Ok(identity) => self.identity = identity,
            Err(error) => self.problems.push(Problem::from_error(format!("{error:#}"))),
        }
        if let Err(error) = self.reconcile_slurmctld().await {
            self.problems.push(Problem::from_error(format!("{error:#}")));
        }
        self.problems.extend(self.site.troubles().iter().map(Problem::from_error));
        if let Slurmctld::Managed(managed) = &self.slurmctld {
            self.problems.extend(managed.record().hand_edits().into_iter().map(Problem::new));
        }
    }

    /// Has slurmctld run with the setup, the pools and the shapes as they are now.
    pub(super) async fn reconcile_slurmctld(&mut self) -> anyhow::Result<Prerequisites> {
        self.identity.iter().for_each(|identity| self.site.set_addresses(&identity.addresses));
        let needs = self.site.slurm_settings().filter(|_| self.identity.is_some());
        let is_on_trial = self.is_on_trial();
        self.follow_commit()?;
        let (managed, needs) = match (&mut self.slurmctld, needs) {
            (Slurmctld::Attached(site), _) => {
                site.attend(&self.setup).await;
                return Ok(Prerequisites::Met);
            }
            (Slurmctld::Managed(managed), Some(needs)) => (managed, needs),
            (Slurmctld::Managed(_), None) => return Ok(Prerequisites::Awaited),
        };
        if !is_on_trial && self.config_status.has_accepted() {
            managed.advance_job_isolation(&self.setup).await;
        }
        // Slurm runs on its earlier files even if new ones cannot be written.
        let written = managed.write_configuration(self.config_status.has_accepted().then_some(&self.setup), &needs);
        if is_on_trial {
            self.stand_trial().await;
            return written.map(|()| Prerequisites::Awaited);
        }
        let found = managed.ensure_running().await;
        if matches!(found, Ok(Found::Ended)) {
            self.begin_roll_call().await;
        }
        let configured = match (&mut self.slurmctld, found) {
            (Slurmctld::Managed(managed), Ok(_)) => managed.ensure_configured().await,
            (_, found) => found.map(drop),
        };
        written.and(configured).map(|()| Prerequisites::Met)
    }

    /// slurmctld starts jobs within moments, so this does not wait for a whole reading. If it fails, the next plan
    /// takes the roll call up.
    async fn begin_roll_call(&mut self) {
        let Ok(nodes) = self.slurm.nodes().await else { return };
        let now = clock::now();
        let mut plan = plan_roll_call(&nodes, self.slurmctld.status(), &self.memory, now);
        Box::pin(self.apply(&mut plan, None, now)).await;
    }

    /// To be called once slurmctld answers.
    pub(super) fn publish_cluster(&self) {
        if let (Some(identity), Some(pools), Some(site)) = (&self.identity, self.slurmctld.pools(), self.site.offer()) {
            let offer = self.slurmctld.attached().and_then(|it| it.offer());
            let is_closed = self.report.spending.over_budget || self.is_stopping();
            let mut attributes = identity.attributes(&self.setup, pools, site, offer, is_closed);
            attributes.extend(
                self.rollout().map(|it| (rollout::ATTRIBUTE, Value::base64url(json!(it).to_string().as_bytes()))),
            );
            self.provider.publish(attributes);
        }
    }
}
