//! A slurmctld that the agent owns: its configuration files, and its process. Every step is safe to take again.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::files::{self, PRIVATE, PRIVATE_DIR, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::{LOCAL_GRES_FILE, LOG_DIR, clock};
use oneburst_model::{PoolName, Subpool};
use oneburst_planner::{LearnedShape, Shapes, Slurmctld};
use oneburst_slurm::{Error as SlurmError, Slurm};
use tokio::time::Instant;

use super::job_isolation::JobIsolation;
use crate::config::file_record::FileRecord;
use crate::config::slurm_conf::Sources;
use crate::config::slurm_files::{SLURM_DIR, STATE_DIR, SlurmFiles};
use crate::config::{Setup, Site, job_settings};

const RESTART_PAUSE: Duration = Duration::from_secs(2);
/// slurmctld keeps its sockets through a reconfigure, so a change in how it listens takes a restart.
const LISTENING: &str = "CommunicationParameters";
/// A slurmctld that answers no reconfigure for this long, and uses less CPU time than the next, has hung.
const HANG_LIMIT: Duration = Duration::from_secs(30);
const IDLE_CPU_TICKS: u64 = 50;
const DEFAULT_BATCH_START_SECONDS: u16 = 10;

pub struct ManagedSlurmctld {
    slurm: Slurm,
    record: FileRecord,
    /// The pools and shapes for the next slurm.conf. There are no pools until a plan has first chosen them.
    pools: Option<BTreeSet<PoolName>>,
    shapes: Shapes,
    shapes_in_force: Shapes,
    /// What slurmctld was started with for `LISTENING`.
    listening: Vec<String>,
    started_at: Option<Instant>,
    /// When a reconfigure first got no answer, and slurmctld's CPU time then.
    silent_since: Option<(Instant, u64)>,
    status: Slurmctld,
    /// The site's `SlurmctldLogFile`.
    site_log: Option<String>,
    job_isolation: JobIsolation,
}

/// How [`ManagedSlurmctld::ensure_running`] found slurmctld.
#[derive(PartialEq)]
pub enum Found {
    AsItShouldBe,
    /// slurmctld had ended by itself, or had never run, and has been started.
    Ended,
}

impl ManagedSlurmctld {
    pub fn new(slurm: Slurm, record: FileRecord) -> Self {
        Self {
            pools: record.on_disk().pools(),
            shapes: record.on_disk().shapes(),
            shapes_in_force: record.in_force().shapes(),
            listening: record.in_force().values_of(LISTENING),
            started_at: None,
            silent_since: None,
            site_log: None,
            job_isolation: JobIsolation::new(record.on_disk()),
            status: Slurmctld {
                recovered_at: None,
                loaded_at: clock::steady(),
                batch_start_timeout: batch_start_timeout(record.in_force()),
            },
            slurm,
            record,
        }
    }

    pub fn record(&self) -> &FileRecord {
        &self.record
    }

    pub fn status(&self) -> Slurmctld {
        self.status
    }

    pub fn pools(&self) -> Option<&BTreeSet<PoolName>> {
        self.pools.as_ref()
    }

    pub fn shapes_in_force(&self) -> &Shapes {
        &self.shapes_in_force
    }

    fn daemon(&self) -> Daemon {
        Daemon::slurmctld().logging_to(self.site_log.as_ref())
    }

    pub fn is_running(&self) -> bool {
        Daemon::slurmctld().is_running()
    }

    /// The pools reach Slurm with the next configuration that is written.
    pub fn set_pools(&mut self, pools: BTreeSet<PoolName>) {
        self.shapes.retain(|subpool, _| pools.contains(&subpool.pool));
        self.pools = Some(pools);
    }

    /// The shape reaches Slurm with the next configuration that is written.
    pub fn learn(&mut self, subpool: Subpool, learned: &LearnedShape) {
        self.shapes.insert(subpool, learned.clone());
    }

    /// To be called when something else has reconfigured slurmctld, which makes it load its state again.
    pub fn note_reconfigure(&mut self) {
        self.status.loaded_at = clock::steady();
    }

    /// Lets the next configuration isolate jobs from each other, once that is safe.
    pub async fn advance_job_isolation(&mut self, setup: &Setup) {
        if setup.site().get("PrologFlags").is_some_and(job_settings::rules_out_isolation) {
            self.job_isolation = JobIsolation::Deferred { checked_at: None };
        } else if self.is_running() {
            self.job_isolation.advance(&self.slurm, self.record.in_force()).await;
        }
    }

    /// `needs` are the settings for accounting and InfiniBand. With no setup or no pools, the files are only put back
    /// as they were last written.
    pub fn write_configuration(&mut self, setup: Option<&Setup>, needs: &[(&str, &str)]) -> anyhow::Result<()> {
        let Some((setup, pools)) = setup.zip(self.pools.as_ref()) else {
            return self.record.write(self.record.on_disk().clone());
        };
        let needs = needs.iter().chain(self.job_isolation.settings());
        let needs: Vec<_> = needs.map(|(key, value)| (key.to_string(), value.to_string())).collect();
        let wanted = Sources::new(setup, pools, &self.shapes, &needs).files()?;
        if !Path::new(LOCAL_GRES_FILE).exists() {
            files::make_dir(SLURM_DIR, PUBLIC_DIR)?;
            files::write(LOCAL_GRES_FILE, "", PUBLIC)?;
        }
        make_site_files(setup.site())?;
        self.site_log = setup.site().get("SlurmctldLogFile").map(str::to_owned);
        self.record.set_needs(needs);
        self.record.write(wanted)
    }

    /// Starts slurmctld if it does not run, or if its new files take a restart.
    pub async fn ensure_running(&mut self) -> anyhow::Result<Found> {
        let slurmctld = self.daemon();
        let was_running = slurmctld.is_running();
        if !self.record.on_disk().has_main() || (self.record.is_in_force() && was_running) {
            return Ok(Found::AsItShouldBe);
        }
        let listening = self.record.on_disk().values_of(LISTENING);
        if listening != self.listening {
            slurmctld.stop().await?;
        }
        let has_database = |files: &SlurmFiles| !files.values_of("AccountingStorageType").is_empty();
        if has_database(self.record.on_disk()) && !has_database(self.record.in_force()) {
            // A cluster that began without slurmdbd has made up an id, and would not start with the one it is now
            // given.
            std::fs::remove_file(Path::new(STATE_DIR).join("clustername")).ok();
        }
        if slurmctld.is_running() {
            return Ok(Found::AsItShouldBe);
        }
        self.listening = listening;
        self.start(&slurmctld).await?;
        self.status.loaded_at = clock::steady();
        if !was_running {
            self.status.recovered_at = Some(self.status.loaded_at);
        }
        // Workers that ran before this start get new files only from a reconfigure. At the first start there are none.
        if !self.record.in_force().has_main() {
            self.mark_in_force()?;
        }
        Ok(if !was_running && slurmctld.is_running() { Found::Ended } else { Found::AsItShouldBe })
    }

    /// Reconfigures Slurm if its files have changed since it last read them.
    pub async fn ensure_configured(&mut self) -> anyhow::Result<()> {
        if !self.record.on_disk().has_main() || self.record.is_in_force() {
            return Ok(());
        }
        tracing::info!("reconfiguring Slurm");
        // A reconfigure that fails or is cut off may still have taken effect.
        self.record.mark_in_doubt()?;
        let reconfigured = super::reconfigure::reconfigure(&self.slurm).await;
        match &reconfigured {
            Err(error) if matches!(error, SlurmError::TimedOut { .. }) || error.says("timed out") => {
                self.stop_if_hung().await?;
            }
            _ => self.silent_since = None,
        }
        reconfigured.map_err(|error| explain_reconfigure(&error, &self.daemon()))?;
        self.note_reconfigure();
        self.mark_in_force()
    }

    /// slurmctld can hang in a reconfigure, and then never answers again. One that is only slow keeps using its CPU.
    async fn stop_if_hung(&mut self) -> anyhow::Result<()> {
        let slurmctld = self.daemon();
        let Some(ticks) = slurmctld.cpu_ticks() else { return Ok(()) };
        match self.silent_since {
            Some((since, earlier_ticks)) if ticks.abs_diff(earlier_ticks) < IDLE_CPU_TICKS => {
                if since.elapsed() > HANG_LIMIT {
                    tracing::warn!("slurmctld has hung in a reconfigure, and is started again");
                    self.silent_since = None;
                    slurmctld.stop().await?;
                }
            }
            _ => self.silent_since = Some((Instant::now(), ticks)),
        }
        Ok(())
    }

    fn mark_in_force(&mut self) -> anyhow::Result<()> {
        self.shapes_in_force = self.record.on_disk().shapes();
        self.status.batch_start_timeout = batch_start_timeout(self.record.on_disk());
        self.record.mark_in_force()
    }

    async fn start(&mut self, slurmctld: &Daemon) -> anyhow::Result<()> {
        if self.started_at.is_some_and(|at| at.elapsed() < RESTART_PAUSE) {
            let complaint = slurmctld.last_complaint();
            anyhow::bail!("slurmctld has ended: {}", complaint.as_deref().unwrap_or("it logged no error"));
        }
        files::make_dir(STATE_DIR, PRIVATE_DIR.owned_by("slurm"))?;
        files::make_dir("/run/slurmctld", PUBLIC_DIR.owned_by("slurm"))?;
        files::append(Path::new(LOG_DIR).join("jobs.log"), PRIVATE.owned_by("slurm"))?;
        self.started_at = Some(Instant::now());
        slurmctld.start().await?;
        self.await_port().await;
        Ok(())
    }

    /// Lets the next [`Self::ensure_running`] start slurmctld however lately it failed, since it then has other files.
    pub fn forget_last_start(&mut self) {
        self.started_at = None;
    }

    /// Slurm's commands wait a whole second or more after a refused connection.
    async fn await_port(&self) {
        let listens = || std::net::TcpStream::connect((Ipv4Addr::LOCALHOST, oneburst_slurm::CONTROLLER_PORT)).is_ok();
        while self.started_at.is_some_and(|at| at.elapsed() < RESTART_PAUSE) && !listens() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

/// slurmctld does not run as root, and so could make few of the files that a site names for it.
fn make_site_files(site: &Site) -> anyhow::Result<()> {
    for key in ["SlurmctldLogFile", "SlurmctldPidFile", "SlurmSchedLogFile", "JobCompLoc"] {
        let Some(path) = site.get(key).map(Path::new).filter(|path| path.is_absolute() && !path.exists()) else {
            continue;
        };
        // For the other kinds of `JobCompType` the place is a script or a server.
        if key != "JobCompLoc" || site.get("JobCompType").is_none_or(|kind| kind.ends_with("filetxt")) {
            let made = path.parent().filter(|it| !it.exists()).map_or(Ok(()), |it| files::make_dir(it, PUBLIC_DIR));
            made.and_then(|()| files::append(path, PRIVATE.owned_by("slurm"))).with_context(|| format!("for {key}"))?;
        }
    }
    Ok(())
}

/// When the new slurmctld of a reconfigure fails, scontrol hears only "Unspecified error".
fn explain_reconfigure(error: &oneburst_slurm::Error, slurmctld: &Daemon) -> anyhow::Error {
    let complaint = slurmctld.last_complaint().filter(|_| error.says("Unspecified error"));
    let fatal = complaint.as_deref().and_then(|line| line.split_once("fatal: "));
    let cause = fatal.map_or_else(|| error.to_string(), |(_, cause)| cause.trim_end_matches('.').to_owned());
    anyhow::anyhow!("Slurm cannot be reconfigured: {cause}; see {}", slurmctld.log_file().display())
}

fn batch_start_timeout(files: &SlurmFiles) -> Duration {
    let seconds = files.values_of("BatchStartTimeout").last().and_then(|seconds| seconds.parse().ok());
    Duration::from_secs(seconds.unwrap_or(DEFAULT_BATCH_START_SECONDS).into())
}
