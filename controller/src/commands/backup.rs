//! `oneburst backup` and `oneburst restore`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use oneburst_appliance::{ContextSource, clock, named_files};
use oneburst_model::Time;
use oneburst_planner::PoolSummary;
use oneburst_services::{ClusterServices, Contents, OpenedBackup};
use oneburst_slurm::Slurm;
use tokio::time::{Instant, sleep, timeout};

use super::config::pools_under;
use crate::config::file_record::FileRecord;
use crate::config::{CONFIG_DIR, Setup, SlurmOverrides, check};
use crate::serve::socket::{self, Request};
use crate::store::report::Report;
use crate::usage::record;

const HANDOVER_TIMEOUT: Duration = Duration::from_secs(360);
/// The agent answers when it has started afresh and loaded the directory and the database, which grow with the cluster.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(3600);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// A pool that has no worker boots one to learn its shape.
const READY_TIMEOUT: Duration = Duration::from_secs(900);

pub async fn save(file: &Path) -> anyhow::Result<()> {
    anyhow::ensure!(nix::unistd::geteuid().is_root(), "only root can run this command");
    named_files::refuse_a_terminal(file)?;
    let accepted = Setup::accepted()?
        .context("this is not the controller VM, or it has not finished starting: see `oneburst status`")?;
    let contents = Contents {
        settings: accepted.as_one_file()?,
        named_files: files_named_by(&accepted),
        copy_usage: |to: &Path| record::copy(Path::new(record::DIR), to).map_err(|error| format!("{error:#}")),
    };
    let held = oneburst_services::back_up(file, contents).await?.join(", ");
    let holds = format!("holds {held}. It does not hold /home.");
    if named_files::is_standard_output(file) {
        eprintln!("The backup {holds}");
        return Ok(());
    }
    super::print(&format!("{} {holds}", file.display())).map(drop)
}

/// The files that the configuration in force names. A backup is worth having even if they have been spoilt since.
fn files_named_by(accepted: &Setup) -> Vec<PathBuf> {
    let (warning, files) = match SlurmOverrides::read_with(None, Path::new(CONFIG_DIR), &accepted.config.slurm) {
        Ok((overrides, files)) if overrides == *accepted.overrides() => return files,
        Ok((_, files)) => {
            ("the configuration's files have changes that are not in force, and are saved with those".into(), files)
        }
        Err(error) => (format!("the backup will not restore until this is mended: {error}"), Vec::new()),
    };
    eprintln!("oneburst: warning: {warning}");
    files
}

pub async fn restore(file: &Path, force: bool, source: &ContextSource) -> anyhow::Result<()> {
    // If these cannot be read, the check of the configuration says why.
    let deployed =
        source.context().ok().and_then(|context| Setup::with_files(&context, None, None).ok()?.as_one_file().ok());
    let backup = OpenedBackup::open(file, force, &deployed.unwrap_or_default()).await?;
    let name = named_files::input_name(file);
    let tried = try_configuration(&backup, source).await;
    tried.with_context(|| format!("nothing was changed, since the configuration in {name} would not work here"))?;
    let staged_at = clock::wall();
    backup.stage()?;
    let answer = async { socket::ask(&socket::path(), Request::FinishRestore).await.answer(ANSWER_TIMEOUT).await };
    let is_never_taken_up = async {
        sleep(HANDOVER_TIMEOUT).await;
        oneburst_services::is_restore_staged()
    };
    let troubles: Vec<String> = tokio::select! {
        answer = timeout(RESTORE_TIMEOUT, answer) => {
            answer.ok().flatten().context("the restored services have not started; see `oneburst status`")?
        }
        cause = failure_to_start(staged_at) => bail!("{cause}"),
        true = is_never_taken_up => bail!("the agent does not take the backup, and restores it when it next starts"),
    };
    oneburst_services::confirm_restore(&troubles).await?;
    let problems = await_readiness().await.context("the backup is restored, but the cluster takes no jobs yet")?;
    problems.iter().for_each(|problem| eprintln!("oneburst: warning: {problem}"));
    super::print(&format!(
        "Restored {name}. Where its settings differ from this deployment's, they are now in /etc/oneburst/config.toml."
    ))
    .map(drop)
}

/// The same check as `config check`, for a cluster that has no state yet.
async fn try_configuration(backup: &OpenedBackup, source: &ContextSource) -> anyhow::Result<()> {
    let context = source.context()?;
    let setup = Setup::with_files(&context, Some(backup.configuration.clone()), Some(&backup.overlay))?;
    let pools = pools_under(&setup.config, source, FileRecord::load()?.on_disk().pools()).await?;
    let mut errors = check(&Slurm::local(), None, &FileRecord::default(), &setup, &pools, &context).await.errors;
    errors.extend(ClusterServices::input_error(&setup.config));
    anyhow::ensure!(errors.is_empty(), "{}", errors.join("; "));
    Ok(())
}

/// Returns when the agent has said that it cannot start. Its report of that names no cluster.
async fn failure_to_start(since: Time) -> String {
    loop {
        match Report::load() {
            Ok(report) if report.written_at_ms > since && report.cluster.is_empty() => {
                return report.problems.join("; ");
            }
            _ => sleep(POLL_INTERVAL).await,
        }
    }
}

/// Returns the cluster's problems once Slurm accepts jobs for every pool.
async fn await_readiness() -> anyhow::Result<Vec<String>> {
    let since = clock::wall();
    let deadline = Instant::now() + READY_TIMEOUT;
    // A pool that is scaled by hand has no placeholders, so its workers must have joined again.
    let is_known = |pool: &PoolSummary| pool.max.is_some() || pool.booting == 0;
    loop {
        let Report { written_at_ms, summary, problems, .. } = Report::load()?;
        if written_at_ms > since && summary.ready && summary.pools.iter().all(is_known) {
            return Ok(problems);
        }
        anyhow::ensure!(Instant::now() < deadline, "see `oneburst status`. {}", problems.join("; "));
        sleep(POLL_INTERVAL).await;
    }
}
