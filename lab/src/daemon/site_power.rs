//! Boots and reboots the hosts of `up --site`.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use oneburst_emulator::{HostCommand, VmAction, VmSpec};
use oneburst_model::VmId;

use super::Daemon;
use super::machine::{self, QueuedStep};
use super::site_hosts::specs;

/// Returns when each can be entered.
pub async fn boot(daemon: &Arc<Daemon>) -> Result<()> {
    for spec in specs(&daemon.plan) {
        let id = spec.id;
        machine::give(daemon, HostCommand::Boot(spec));
        daemon.have_site_host(id, QueuedStep::FollowFaults).await?;
    }
    Ok(())
}

impl Daemon {
    pub(super) async fn act_on_site_host(&self, spec: &VmSpec, action: VmAction) -> Result<()> {
        match action {
            VmAction::Reboot => self.have_site_host(spec.id, QueuedStep::Reboot { is_hard: false }).await,
            VmAction::RebootHard => self.have_site_host(spec.id, QueuedStep::Reboot { is_hard: true }).await,
            _ => bail!("{} is one of the site's own hosts, which the lab can only reboot", spec.name),
        }
    }

    async fn have_site_host(&self, id: VmId, step: QueuedStep) -> Result<()> {
        let answer = self.machines().get(&id).map(|machine| machine.send(step));
        answer.context("the site's host has not booted")?.await?
    }
}
