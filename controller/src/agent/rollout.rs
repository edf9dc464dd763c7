//! Connects the rollout of a configuration to the loop: what begins one, what it is told, and who hears of its end.

use std::path::Path;

use oneburst_appliance::clock;
use oneburst_planner::{Refresh, Summary};

use super::observe::Observation;
use super::{Agent, persistent_state};
use crate::changes::config_rollout::{Effects, SlurmProgress};
use crate::config::{RolloutReport, Verdict};
use crate::provider::Provider;
use crate::serve::socket::Request;
use crate::store::{self, orders};

impl<P: Provider> Agent<P> {
    /// Takes up a context that `oneburst deploy` has changed. Its tokens serve at once, and its settings once they pass.
    pub(super) fn follow_context(&mut self) {
        if self.context.refresh() {
            tracing::info!("the context has changed");
            persistent_state::install_root_keys(self.mode, self.context.current());
            self.provider.configure(&self.configuration.accepted().config, self.context.current());
            self.configuration.note_change();
        }
    }

    /// Begins a rollout if one is asked for or due, or takes its next step. Says whether another turn is due at once.
    pub(super) async fn step_rollout(&mut self, observation: &Observation) -> bool {
        let supervisor = &self.applier.slurmctld;
        let slurmctld = supervisor.state();
        let Some(pools) = &slurmctld.pools else { return false };
        let effects = if self.configuration.is_rolling_out() {
            if self.configuration.has_news() {
                // What a check costs is not to be made up for by scaling more slowly.
                self.pace.forgive_debt();
            }
            let progress = SlurmProgress {
                now: clock::now(),
                nodes: observation.queue().map(|queue| &queue.nodes[..]),
                served_files: slurmctld.served_files.as_ref(),
                status: slurmctld.status,
                last_attempt: supervisor.last_attempt(),
                is_busy: supervisor.is_busy(),
            };
            self.configuration.step(&progress, pools)
        } else {
            // An upgrade is judged on the configuration that the cluster had.
            if !slurmctld.can_configure || (self.is_upgrade_uncommitted() && self.configuration.has_accepted()) {
                return false;
            }
            self.rollout_caller = self.commands.begin(Request::ApplyConfig).await;
            if self.rollout_caller.is_none() && !self.configuration.is_due(observation.queue().is_ok()) {
                return false;
            }
            self.configuration.begin(self.context.current(), pools, observation.snapshot.cloud.as_ref())
        };

        let Effects { switch_to, report } = effects;
        let has_moved = switch_to.is_some() || report.is_some();
        if let Some(pools) = switch_to {
            self.applier.slurmctld.switch(pools);
        }
        if let Some(report) = report {
            self.end_rollout(report);
        }
        has_moved
    }

    /// Replaces the VMs of each pool whose `packages` or `setup` have changed. All its nodes are drained together, since a
    /// job must not find different software on two of them.
    pub(super) fn refresh_changed_software(&self, summary: &Summary) -> anyhow::Result<()> {
        let config = &self.configuration.accepted().config;
        for pool in summary.pools.iter().chain(&summary.login) {
            let settings = config.pool(pool.name.as_str());
            let at_once = !config.is_login(pool.name.as_str());
            let refresh = pool.newest_vm.map(|up_to| Refresh { up_to, size: pool.vms, at_once });
            let software = settings.and_then(|settings| config.software(&settings.software()));
            orders::follow_software(Path::new(store::DIR), &pool.name, software.as_ref(), refresh)?;
        }
        Ok(())
    }

    fn end_rollout(&mut self, mut report: RolloutReport) {
        if let Verdict::Applied { .. } = report.verdict {
            // Not before, or a change that is taken back would have cost idle VMs.
            let config = &self.configuration.accepted().config;
            self.provider.configure(config, self.context.current());
            self.workers.configure(config);
        }
        if let Some(caller) = self.rollout_caller.take() {
            report.review.warnings.extend(self.slurmctld().problems.iter().map(|problem| problem.text.clone()));
            caller.answer(&report);
        }
    }
}
