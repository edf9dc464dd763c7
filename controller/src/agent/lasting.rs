//! The agent's part in `[state]`, `oneburst upgrade` and `oneburst stop`. Orders come in its context.

use std::path::Path;
use std::time::Duration;

use oneburst_appliance::guest::root_keys;
use oneburst_appliance::process;
use oneburst_model::Problem;
use oneburst_model::encoding::decode;
use oneburst_model::lasting::{Answer, DISKS_VARIABLE, IN_USE_VARIABLE, STOP_VARIABLE, Upgrade};
use oneburst_onegate::Context;
use oneburst_opennebula::direct::Deployment;
use oneburst_planner::{Refresh, Summary};
use oneburst_services::state;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, sleep};

use super::Agent;
use crate::provider::Provider;
use crate::slurmctld::probation;
use crate::store::{self, attachment, orders};

/// A service that fails at its first start gets this long to work.
const SERVICES_PATIENCE: Duration = Duration::from_secs(90);

/// How far the trial of a new image has come. slurmctld does not run until the upgrade is committed.
#[derive(Default)]
pub struct Trial {
    failing_since: Option<Instant>,
    verdict: Option<Answer>,
}

fn upgrade_in(context: &Context) -> Option<Upgrade> {
    decode::<Deployment>(context.get(Deployment::VARIABLE)?)?.upgrade
}

/// Mounts the data disks, if the VM has them, and gives root the context's keys.
pub async fn take_up_state(context: &Context) -> anyhow::Result<()> {
    if context.get(DISKS_VARIABLE).is_some() {
        mount_disks(context).await?;
    }
    // The state disk has brought its own /root.
    install_root_keys(context);
    Ok(())
}

/// A failure is for `oneburst deploy` to report, which asks whether the keys are in force.
pub fn install_root_keys(context: &Context) {
    if !attachment::is_attached()
        && let Err(error) = root_keys::replace_with(context, Path::new(root_keys::DIR))
    {
        tracing::warn!("{error}");
    }
}

async fn mount_disks(context: &Context) -> anyhow::Result<()> {
    let stay_alive = async {
        loop {
            process::report_alive("taking up the state");
            sleep(Duration::from_secs(10)).await;
        }
    };
    let upgrade = upgrade_in(context);
    let take_up = async {
        if context.get(IN_USE_VARIABLE).is_some() {
            state::refuse_if_blank().await?;
        }
        state::take_up(upgrade.as_ref()).await
    };
    tokio::select! { taken = take_up => taken?, never = stay_alive => never }
    tokio::task::spawn_local(save_and_exit_on(signal(SignalKind::terminate())?));
    Ok(())
}

/// The agent is told to end when its VM shuts down, which is the last chance to save a user who was made just now.
async fn save_and_exit_on(mut termination: Signal) {
    termination.recv().await;
    if let Err(error) = state::save_before_exit().await {
        tracing::error!("{error}");
    }
    std::process::exit(0);
}

impl<P: Provider> Agent<P> {
    pub(super) fn is_on_trial(&self) -> bool {
        upgrade_in(self.context.current()).is_some_and(|upgrade| !upgrade.is_committed)
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.context.current().get(STOP_VARIABLE).is_some()
    }

    /// Judges the new image once its services have been tried, and then tells `oneburst upgrade`.
    pub(super) async fn stand_trial(&mut self) {
        self.problems
            .push(Problem::new("an upgrade is under way, and Slurm starts when `oneburst upgrade` commits it"));
        if self.trial.verdict.is_none() {
            self.trial.verdict = match self.site.failures().as_deref() {
                None => None,
                Some([]) => Some(match probation::take_up_the_queue().await {
                    Ok(()) => Answer::TrialPassed,
                    Err(error) => Answer::TrialFailed(format!("{error:#}")),
                }),
                Some(failures) => {
                    let since = self.trial.failing_since.get_or_insert_with(Instant::now);
                    (since.elapsed() > SERVICES_PATIENCE).then(|| Answer::TrialFailed(failures.join("; ")))
                }
            };
        }
        self.trial.verdict.iter().for_each(|verdict| self.provider.answer(verdict));
    }

    /// To be called before slurmctld starts, after which there is no way back.
    pub(super) fn follow_commit(&self) -> anyhow::Result<()> {
        upgrade_in(self.context.current()).filter(|it| it.is_committed).map_or(Ok(()), |it| Ok(state::commit(&it)?))
    }

    /// Refreshes the pools after an upgrade, and tells `oneburst stop` what it waits for.
    pub(super) fn follow_orders(&mut self, summary: &Summary) {
        if let Err(error) = refresh_if_due(summary) {
            self.problems.push(Problem::from_error(format!("cannot refresh the pools after the upgrade: {error:#}")));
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

/// Login nodes are left to the administrator, since people may be at work on them.
fn refresh_if_due(summary: &Summary) -> anyhow::Result<()> {
    if state::is_refresh_due() {
        // In a job that has nodes of two releases, the newer `srun` cannot start a step.
        let at_once = state::has_a_new_release();
        for (pool, up_to) in summary.pools.iter().filter_map(|pool| Some((pool, pool.newest_vm?))) {
            orders::start_refresh(Path::new(store::DIR), &pool.name, Refresh { up_to, size: pool.vms, at_once })?;
        }
        state::note_refresh()?;
    }
    Ok(())
}
