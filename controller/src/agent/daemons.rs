//! Keeps the controller's own daemons running, and tells workers how to reach them.

use oneburst_appliance::clock;
use oneburst_model::{Problem, rollout};
use oneburst_onegate::Value;
use oneburst_planner::plan_roll_call;
use serde_json::json;

use super::Agent;
use super::identity::Identity;
use crate::provider::Provider;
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
        match Identity::establish(self.context.current(), self.identity.as_ref()).await {
            Ok(identity) => self.identity = Some(identity),
            Err(error) => self.problems.push(Problem::from_error(format!("{error:#}"))),
        }
        if let Err(error) = self.reconcile_slurmctld().await {
            self.problems.push(Problem::from_error(format!("{error:#}")));
        }
        self.problems.extend(self.site.troubles().iter().map(Problem::from_error));
        self.problems.extend(self.slurmctld.record().hand_edits().into_iter().map(Problem::new));
    }

    /// Has slurmctld run with the setup, the pools and the shapes as they are now.
    pub(super) async fn reconcile_slurmctld(&mut self) -> anyhow::Result<Prerequisites> {
        self.identity.iter().for_each(|identity| self.site.set_addresses(&identity.addresses));
        let (Some(needs), Some(_)) = (self.site.slurm_settings(), &self.identity) else {
            return Ok(Prerequisites::Awaited);
        };
        let setup = self.config_status.has_accepted().then_some(&self.setup);
        // Slurm runs on its earlier files even if new ones cannot be written.
        let written = self.slurmctld.write_configuration(setup, &needs);
        let running = async {
            if self.slurmctld.ensure_running().await? == Found::Ended {
                self.begin_roll_call().await;
            }
            self.slurmctld.ensure_configured().await
        };
        written.and(running.await).map(|()| Prerequisites::Met)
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
            let mut attributes = identity.attributes(&self.setup, pools, site);
            attributes.extend(
                self.rollout().map(|it| (rollout::ATTRIBUTE, Value::base64url(json!(it).to_string().as_bytes()))),
            );
            self.provider.publish(attributes);
        }
    }
}
