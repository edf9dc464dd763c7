//! The agent's part in `[controller] standby`: it keeps the keeper of the mirror running, acts only under the lease, and
//! tells the other VMs and `status` of the standby.

use oneburst_appliance::guest::system::{self, SHORT};
use oneburst_model::Problem;
use oneburst_model::standby::Controllers;

use super::Agent;
use crate::provider::Provider;
use crate::standby::files::KeeperStatus;
use crate::standby::{keep_the_keeper_running, own_id};

impl<P: Provider> Agent<P> {
    /// Fails if another VM may be the primary by now.
    pub(super) async fn keep_mirror(&mut self) -> anyhow::Result<()> {
        if self.mode.is_mirrored {
            let kept = keep_the_keeper_running(self.context.source()).await;
            self.problems.extend(kept.err().map(|error| Problem::from_error(format!("{error:#}"))));
            anyhow::ensure!(self.holds_the_lease(), "this VM's lease as the primary has ended");
        } else if own_id(self.context.current()).is_some() && !self.has_asked_for_a_reboot {
            tracing::info!("rebooting, to put the data disks under a mirror");
            system::run("reboot", &mut system::unconfined("/usr/sbin/reboot").await, SHORT).await?;
            self.has_asked_for_a_reboot = true;
        }
        Ok(())
    }

    pub(super) fn holds_the_lease(&self) -> bool {
        !self.mode.is_mirrored || KeeperStatus::load().is_some_and(|keeper| keeper.may_act())
    }

    pub(super) fn controllers(&self) -> Option<Controllers> {
        let primary = own_id(self.context.current())?;
        Some(Controllers { primary, standby: self.provider.standby().address })
    }

    /// Returns the warnings.
    pub(super) fn report_standby(&mut self) -> Vec<String> {
        let view = self.provider.standby();
        let lacking = view.standby.as_ref().filter(|standby| !standby.is_ready());
        self.problems.extend(lacking.map(|standby| Problem::from_error(standby.describe())));
        self.report.standby = view.standby;
        view.leftovers
    }
}
