//! `oneburst config`.

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::Subcommand;
use oneburst_appliance::ContextSource;
use oneburst_cluster::Config;
use oneburst_model::PoolName;
use oneburst_planner::pools_named_by;

use super::{Format, require_root};
use crate::config::{Review, RolloutReport, Setup, Verdict};
use crate::mode::{self, Mode, ProviderKind, SlurmKind};
use crate::provider::Provider;
use crate::provider::oneflow::OneFlow;
use crate::serve::socket::{self, Request};
use crate::slurmctld::{Slurmctld, check_setup};

/// The agent rests for 30 s at most.
const NOTICE_TIMEOUT: Duration = Duration::from_secs(45);
const ROLLOUT_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Subcommand)]
pub enum Command {
    /// Show what the files in /etc/oneburst would change, and have the installed Slurm try it. It changes nothing
    #[command(after_help = "Example:\n  sudo oneburst config check")]
    Check {
        #[command(flatten)]
        source: ContextSource,
        #[command(flatten)]
        format: Format,
    },
    /// Check the change, put it in force, and take it back if the controller or a worker fails. Jobs run on
    #[command(after_help = "Example:\n  sudo oneburst config apply")]
    Apply(Format),
}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        require_root("check or apply the configuration")?;
        let is_good = match self {
            Self::Check { source, format } => show_check(&source, format).await?,
            Self::Apply(format) => apply(format).await?,
        };
        Ok(if is_good { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

async fn show_check(source: &ContextSource, format: Format) -> anyhow::Result<bool> {
    let context = source.context()?;
    let mode = Mode::resolve(&context);
    let review = match Setup::present(&context) {
        Ok(new) => {
            let old = Setup::accepted()?;
            let in_force = old.as_ref().unwrap_or(&new);
            let pools_now = Slurmctld::open(mode, in_force)?.state(in_force).pools;
            let pools_after = pools_under(&new.config, source, pools_now.clone()).await?;
            check_setup(mode, old.as_ref(), &new, &pools_now.unwrap_or_default(), &pools_after, &context).await
        }
        Err(error) => Review::refusing(error),
    };
    let conclusion = if !review.errors.is_empty() {
        "This configuration would be refused."
    } else if review.changes.is_empty() && review.diff.is_empty() {
        "This configuration is sound, and is in force."
    } else {
        "This configuration is sound. `oneburst config apply` puts it in force."
    };
    format.print(&review, || render(&review, conclusion))?;
    Ok(review.errors.is_empty())
}

/// The `pools` that Slurm has, and the roles that `config` would add. The cloud is asked only if there could be any.
pub(super) async fn pools_under(
    config: &Config,
    source: &ContextSource,
    pools: Option<BTreeSet<PoolName>>,
) -> anyhow::Result<BTreeSet<PoolName>> {
    let mut named = config
        .worker_pools()
        .map(|(name, _)| name)
        .chain(config.partitions.values().flat_map(|partition| &partition.pools));
    if let Some(pools) = pools.as_ref().filter(|pools| named.all(|name| pools.contains(name))) {
        return Ok(pools.clone());
    }
    if Mode::resolve(&source.context()?).provider == ProviderKind::Direct {
        return Ok(&pools.unwrap_or_default() | &pools_named_by(config, None));
    }
    match (OneFlow::new(source.open()?.gate).read_everything().await, pools) {
        (Ok(listing), pools) => Ok(&pools.unwrap_or_default() | &pools_named_by(config, Some(&listing))),
        (Err(_), Some(pools)) => Ok(pools),
        (Err(error), None) => Err(error),
    }
}

pub(super) async fn ask_the_agent() -> anyhow::Result<RolloutReport> {
    let path = socket::path();
    anyhow::ensure!(path.parent().is_some_and(|dir| dir.exists()), "no agent has run here: is this the controller VM?");
    let begun = tokio::time::timeout(NOTICE_TIMEOUT, socket::ask(&path, Request::ApplyConfig)).await.ok();
    let begun = begun.context("the agent does not answer, so nothing was changed; `oneburst status` may say why")?;
    let report = begun.answer(ROLLOUT_TIMEOUT).await;
    report.context("the agent began the change and has not said how it ended; see `oneburst status` and its log")
}

async fn apply(format: Format) -> anyhow::Result<bool> {
    let report = ask_the_agent().await?;
    let conclusion = match &report.verdict {
        Verdict::Unchanged => "This configuration is already in force.".to_owned(),
        Verdict::Refused => "Refused. Nothing was changed.".to_owned(),
        Verdict::Applied { .. } if report.review.diff.is_empty() => "Applied. Slurm's files did not change.".to_owned(),
        Verdict::Applied { .. } if mode::slurm_kind() == SlurmKind::Attached => "Applied.".to_owned(),
        Verdict::Applied { worker: Some(worker) } => format!("Applied. The controller and {worker} run with it."),
        Verdict::Applied { worker: None } => "Applied. There was no worker to try it on.".to_owned(),
        Verdict::RolledBack { cause, trouble: None } => format!("Rolled back, because {cause}."),
        Verdict::RolledBack { cause, trouble: Some(trouble) } => {
            format!("Rolled back, because {cause}.\nWith the earlier configuration too, {trouble}.")
        }
    };
    format.print(&report, || render(&report.review, &conclusion))?;
    Ok(report.failure().is_none())
}

fn render(review: &Review, conclusion: &str) -> String {
    let labelled = |label, lines: &[String]| lines.iter().map(|line| format!("{label}{line}\n")).collect::<String>();
    let findings = labelled("warning: ", &review.warnings) + &labelled("error: ", &review.errors);
    let parts = [labelled("", &review.changes), review.diff.clone(), findings, conclusion.to_owned()];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}
