//! `oneburst config`.

use std::process::ExitCode;

use clap::Subcommand;
use oneburst_appliance::ContextSource;
use oneburst_slurm::Slurm;

use super::{Format, require_root};
use crate::config::request::{self, Verdict};
use crate::config::written::Written;
use crate::config::{Review, Setup, check};
use crate::observe::CloudReader;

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
    let (vm, written) = (source.open()?, Written::load());
    let review = match Setup::present(&vm.context) {
        Ok(new) => {
            let pools = match written.on_disk().pools() {
                Some(pools) => pools,
                None => CloudReader::new(&vm.gate).everything().await?.roles.into_keys().collect(),
            };
            check(&Slurm::local(), Setup::accepted(&written).as_ref(), &written, &new, &pools).await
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

async fn apply(format: Format) -> anyhow::Result<bool> {
    let outcome = request::ask().await?;
    let conclusion = match &outcome.verdict {
        Verdict::Unchanged => "This configuration is already in force.".to_owned(),
        Verdict::Refused => "Refused. Nothing was changed.".to_owned(),
        Verdict::Applied { .. } if outcome.review.diff.is_empty() => {
            "Applied. Slurm's files did not change.".to_owned()
        }
        Verdict::Applied { worker: Some(worker) } => format!("Applied. The controller and {worker} run with it."),
        Verdict::Applied { worker: None } => "Applied. There was no worker to try it on.".to_owned(),
        Verdict::RolledBack { cause, trouble: None } => format!("Rolled back, because {cause}."),
        Verdict::RolledBack { cause, trouble: Some(trouble) } => {
            format!("Rolled back, because {cause}.\nWith the earlier configuration too, {trouble}.")
        }
    };
    format.print(&outcome, || render(&outcome.review, &conclusion))?;
    Ok(outcome.failure().is_none())
}

fn render(review: &Review, conclusion: &str) -> String {
    let labelled = |label, lines: &[String]| lines.iter().map(|line| format!("{label}{line}\n")).collect::<String>();
    let findings = labelled("warning: ", &review.warnings) + &labelled("error: ", &review.errors);
    let parts = [labelled("", &review.changes), review.diff.clone(), findings, conclusion.to_owned()];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}
