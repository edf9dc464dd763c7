//! A slurmctld that the agent owns: its configuration files, and its process. Every step is safe to take again.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::files::{self, PRIVATE, PRIVATE_DIR, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::{LOCAL_GRES_FILE, LOG_DIR, clock};
use oneburst_model::{PoolName, Problem, Subpool};
use oneburst_onegate::Context as VmContext;
use oneburst_planner::{LearnedShape, Outcome, Shapes, Slurmctld};
use oneburst_slurm::{Error as SlurmError, JobId, Slurm, SlurmWriter};
use tokio::time::Instant;

use super::job_isolation::JobIsolation;
use super::{Identity, SLURM_TIMEOUT, SlurmctldState};
use crate::config::file_record::FileRecord;
use crate::config::slurm_conf::Sources;
use crate::config::slurm_files::{SLURM_DIR, STATE_DIR, SlurmFiles};
use crate::config::{Setup, SlurmOverrides, job_settings};

const RESTART_PAUSE: Duration = Duration::from_secs(2);
/// slurmctld keeps its sockets through a reconfigure, so a change in how it listens takes a restart.
const LISTENING_KEY: &str = "CommunicationParameters";
/// A slurmctld that answers no reconfigure for this long, and uses less than [`IDLE_CPU_TICKS`], has hung.
const HANG_TIMEOUT: Duration = Duration::from_secs(30);
const IDLE_CPU_TICKS: u64 = 50;
const DEFAULT_BATCH_START_SECONDS: u16 = 10;

pub struct ManagedSlurmctld {
    slurm: SlurmWriter,
    record: FileRecord,
    /// The pools and shapes for the next slurm.conf. There are no pools until a plan has first chosen them.
    pools: Option<BTreeSet<PoolName>>,
    shapes: Shapes,
    shapes_in_force: Shapes,
    /// What slurmctld was started with for `LISTENING_KEY`.
    listening: Vec<String>,
    started_at: Option<Instant>,
    /// When a reconfigure first got no answer, and slurmctld's CPU time then.
    silent_since: Option<(Instant, u64)>,
    status: Slurmctld,
    /// The administrator's `SlurmctldLogFile`.
    log_file: Option<String>,
    job_isolation: JobIsolation,
    /// Whether the files were last written from a setup under which jobs can be isolated.
    may_isolate_jobs: bool,
    identity: Option<Identity>,
}

/// How [`ensure_running`](super::Slurmctld::ensure_running) found slurmctld.
#[derive(PartialEq)]
pub enum Found {
    AsItShouldBe,
    /// slurmctld had ended by itself, or had never run, and has been started.
    Ended,
}

impl ManagedSlurmctld {
    pub fn open() -> anyhow::Result<Self> {
        let record = FileRecord::load()?;
        Ok(Self {
            pools: record.on_disk().pools(),
            shapes: record.on_disk().shapes(),
            shapes_in_force: record.in_force().shapes(),
            listening: record.in_force().values_of(LISTENING_KEY),
            started_at: None,
            silent_since: None,
            log_file: None,
            may_isolate_jobs: false,
            identity: None,
            job_isolation: JobIsolation::new(record.on_disk()),
            status: Slurmctld {
                recovered_at: None,
                loaded_at: clock::steady(),
                batch_start_timeout: batch_start_timeout(record.in_force()),
            },
            slurm: SlurmWriter::new(Slurm::local().with_limit(SLURM_TIMEOUT)),
            record,
        })
    }

    pub fn state(&self, setup: &Setup) -> SlurmctldState {
        SlurmctldState {
            slurm: Slurm::clone(&self.slurm),
            is_running: self.daemon().is_running(),
            is_ready: true,
            status: self.status,
            pools: self.pools.clone(),
            shapes: self.shapes_in_force.clone(),
            cluster_name: setup.config.name.clone(),
            private_data: setup.overrides().get("PrivateData").unwrap_or_default().to_owned(),
            identity: self.identity.clone(),
            served_files: Some(self.record.in_force().clone()),
            offer: None,
            can_configure: self.identity.is_some(),
            needs_services: true,
            knows_its_hosts: true,
            hold: None,
            problems: self.record.hand_edits().into_iter().map(Problem::new).collect(),
            state_dir: Some(STATE_DIR.into()),
        }
    }

    pub async fn identify(&mut self, context: &VmContext) -> anyhow::Result<()> {
        self.identity = Some(Identity::establish(context, self.identity.as_ref()).await?);
        Ok(())
    }

    fn daemon(&self) -> Daemon {
        Daemon::slurmctld().logging_to(self.log_file.as_ref())
    }

    pub fn set_pools(&mut self, pools: BTreeSet<PoolName>) {
        self.shapes.retain(|subpool, _| pools.contains(&subpool.pool));
        self.pools = Some(pools);
    }

    pub fn learn(&mut self, subpool: Subpool, learned: &LearnedShape) {
        self.shapes.insert(subpool, learned.clone());
    }

    pub async fn free_stranded(&mut self, jobs: &[JobId]) -> Outcome {
        let outcome = super::stranded::free_stranded(&self.slurm, jobs).await;
        // The reconfigure has made slurmctld load its state again.
        self.status.loaded_at = clock::steady();
        outcome
    }

    pub fn write_files(&mut self, setup: Option<&Setup>, needs: &[(&str, &str)]) -> anyhow::Result<()> {
        let Some((setup, pools)) = setup.zip(self.pools.as_ref()) else {
            return self.record.write(self.record.on_disk().clone());
        };
        self.may_isolate_jobs = !setup.overrides().get("PrologFlags").is_some_and(job_settings::rules_out_isolation);
        if !self.may_isolate_jobs {
            self.job_isolation = JobIsolation::Deferred { checked_at: None };
        }
        let needs = needs.iter().chain(self.job_isolation.settings());
        let needs: Vec<_> = needs.map(|(key, value)| (key.to_string(), value.to_string())).collect();
        let wanted = Sources::new(setup, pools, &self.shapes, &needs).files()?;
        if !Path::new(LOCAL_GRES_FILE).exists() {
            files::make_dir(SLURM_DIR, PUBLIC_DIR)?;
            files::write(LOCAL_GRES_FILE, "", PUBLIC)?;
        }
        Daemon::slurmctld().make_log_link()?;
        make_named_files(setup.overrides())?;
        self.log_file = setup.overrides().get("SlurmctldLogFile").map(str::to_owned);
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
        let listening = self.record.on_disk().values_of(LISTENING_KEY);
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

    pub async fn ensure_configured(&mut self) -> anyhow::Result<()> {
        let reconfigured = self.reconfigure_if_changed().await;
        if self.may_isolate_jobs && self.daemon().is_running() {
            self.job_isolation.advance(&self.slurm, self.record.in_force()).await;
        }
        reconfigured
    }

    /// Reconfigures Slurm if its files have changed since it last read them.
    async fn reconfigure_if_changed(&mut self) -> anyhow::Result<()> {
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
        self.status.loaded_at = clock::steady();
        self.mark_in_force()
    }

    /// slurmctld can hang in a reconfigure, and then never answers again. One that is only slow keeps using its CPU.
    async fn stop_if_hung(&mut self) -> anyhow::Result<()> {
        let slurmctld = self.daemon();
        let Some(ticks) = slurmctld.cpu_ticks() else { return Ok(()) };
        match self.silent_since {
            Some((since, earlier_ticks)) if ticks.abs_diff(earlier_ticks) < IDLE_CPU_TICKS => {
                if since.elapsed() > HANG_TIMEOUT {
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
    pub fn retry_now(&mut self) {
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

/// slurmctld does not run as root, and so could make few of the files that the administrator names for it.
fn make_named_files(overrides: &SlurmOverrides) -> anyhow::Result<()> {
    for key in ["SlurmctldLogFile", "SlurmctldPidFile", "SlurmSchedLogFile", "JobCompLoc"] {
        let Some(path) = overrides.get(key).map(Path::new).filter(|path| path.is_absolute() && !path.exists()) else {
            continue;
        };
        // For the other kinds of `JobCompType` the place is a script or a server.
        if key != "JobCompLoc" || overrides.get("JobCompType").is_none_or(|kind| kind.ends_with("filetxt")) {
            let made = path.parent().filter(|dir| !dir.exists()).map_or(Ok(()), |dir| files::make_dir(dir, PUBLIC_DIR));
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
