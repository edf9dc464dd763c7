//! The agent's part in `[state]`, `oneburst upgrade` and `oneburst stop`. Orders come in its context.

use std::path::Path;
use std::time::Duration;

use oneburst_appliance::guest::root_keys;
use oneburst_appliance::process;
use oneburst_model::Problem;
use oneburst_model::encoding::decode;
use oneburst_model::persistent_state::{Answer, IN_USE_VARIABLE, STOP_VARIABLE, Upgrade};
use oneburst_onegate::Context;
use oneburst_opennebula::direct::Deployment;
use oneburst_planner::{Refresh, Summary};
use oneburst_services::state;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::sleep;

use super::Agent;
use crate::mode::Mode;
use crate::provider::Provider;
use crate::store::{self, orders};

/// How often systemd's watchdog hears from an agent that is busy with its disks.
const WATCHDOG_INTERVAL: Duration = Duration::from_secs(10);

fn upgrade_in(context: &Context) -> Option<Upgrade> {
    decode::<Deployment>(context.get(Deployment::VARIABLE)?)?.upgrade
}

/// Mounts the data disks, if the VM has them, and gives root the context's keys.
pub async fn take_up(mode: Mode, context: &Context) -> anyhow::Result<()> {
    if mode.has_data_disks {
        mount_disks(context).await?;
    }
    // The state disk has brought its own /root.
    install_root_keys(mode, context);
    Ok(())
}

/// Gives root the context's SSH keys. A failure is only logged: `oneburst deploy` asks whether they are in force.
pub fn install_root_keys(mode: Mode, context: &Context) {
    if mode.owns_host()
        && let Err(error) = root_keys::replace_with(context, Path::new(root_keys::DIR))
    {
        tracing::warn!("{error}");
    }
}

async fn mount_disks(context: &Context) -> anyhow::Result<()> {
    let feed_watchdog = async {
        loop {
            process::report_alive("taking up the state");
            sleep(WATCHDOG_INTERVAL).await;
        }
    };
    let upgrade = upgrade_in(context);
    let take_up = async {
        if context.get(IN_USE_VARIABLE).is_some() {
            state::refuse_if_blank().await?;
        }
        state::take_up(upgrade.as_ref()).await
    };
    tokio::select! { taken = take_up => taken?, never = feed_watchdog => never }
    tokio::task::spawn_local(save_and_exit_on(signal(SignalKind::terminate())?));
    Ok(())
}

/// Saves the state when the agent is told to end. Its VM may be shutting down, with a user who was made just now.
async fn save_and_exit_on(mut termination: Signal) {
    termination.recv().await;
    if let Err(error) = state::save_before_exit().await {
        tracing::error!("{error}");
    }
    std::process::exit(0);
}

impl<P: Provider> Agent<P> {
    /// Whether this VM runs an image that `oneburst upgrade` may still take back.
    pub(super) fn is_upgrade_uncommitted(&self) -> bool {
        upgrade_in(self.context.current()).is_some_and(|upgrade| !upgrade.is_committed)
    }

    /// Takes the next step of the new image's check, and tells `oneburst upgrade` its verdict. Slurm's files must have
    /// been written.
    pub(super) fn step_upgrade_check(&mut self) {
        if !self.is_upgrade_uncommitted() && !self.upgrade_check.is_trying() {
            return;
        }
        let problem = "an upgrade is under way, and Slurm starts when `oneburst upgrade` commits it";
        self.problems.push(Problem::new(problem));
        let mut failures = self.services.failures();
        if let Some(failures) = &mut failures
            && !self.workers.is_listening()
        {
            failures.push(format!("workers cannot connect: {}", self.workers.problems().join("; ")));
        }
        self.upgrade_check.step(failures.as_deref());
        if let Some(verdict) = self.upgrade_check.verdict() {
            self.provider.answer(verdict);
        }
    }

    /// Drops the way back from an upgrade that has been committed. It must succeed before slurmctld starts.
    pub(super) fn follow_upgrade_commit(&self) -> anyhow::Result<()> {
        match upgrade_in(self.context.current()) {
            Some(upgrade) if upgrade.is_committed => Ok(state::commit(&upgrade)?),
            _ => Ok(()),
        }
    }

    /// Refreshes the pools after an upgrade or a change of their software, and tells `oneburst stop` what it waits for.
    pub(super) fn follow_orders(&mut self, summary: &Summary) {
        if let Err(error) = refresh_if_due(summary).and_then(|()| self.refresh_changed_software(summary)) {
            self.problems.push(Problem::from_error(format!("cannot note which VMs are outdated: {error:#}")));
        }
        let Some(order) = self.context.current().get(STOP_VARIABLE).map(str::to_owned) else {
            return self.provider.answer(&Answer::Working);
        };
        let workers = summary.pools.iter().map(|pool| pool.vms).sum();
        self.provider.answer(&Answer::Stopping { order, running_jobs: summary.running_jobs, workers });
        self.problems.push(Problem::new(
            "the cluster is being stopped: `oneburst stop` finishes that, and `oneburst start` takes it back",
        ));
    }
}

/// Orders every pool refreshed, once after an upgrade. Each login node waits until nobody uses it.
fn refresh_if_due(summary: &Summary) -> anyhow::Result<()> {
    if state::is_refresh_due() {
        // In a job that has nodes of two releases, the newer `srun` cannot start a step.
        let at_once = state::has_a_new_release();
        let workers = summary.pools.iter().map(|pool| (pool, at_once));
        for (pool, at_once) in workers.chain(summary.login.iter().map(|pool| (pool, false))) {
            let Some(up_to) = pool.newest_vm else { continue };
            orders::start_refresh(Path::new(store::DIR), &pool.name, Refresh { up_to, size: pool.vms, at_once })?;
        }
        state::note_refresh()?;
    }
    Ok(())
}
