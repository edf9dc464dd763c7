//! A site's own slurmctld. The agent writes one file beside its slurm.conf, and never starts or stops it.
//!
//! A reconfigure drops what was changed with scontrol, and puts half-made edits in force. So the agent asks for one only
//! when its own file has changed and that can do no such harm. Otherwise it asks the administrator.

mod change;
mod finding;
mod hosts;
mod installation;
pub mod key;
mod loaded;
mod obstacles;
mod own_file;
mod partitions;
mod people;
mod programs;
mod reading;
mod review;
mod site_conf;
mod trial;
mod vm_conf;
mod workers;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use oneburst_appliance::files::{self, PRIVATE, PUBLIC};
use oneburst_appliance::{ATTACHED_DIR, clock};
use oneburst_cluster::Attach;
use oneburst_model::{PoolName, Subpool};
use oneburst_planner::{LearnedShape, Shapes, Slurmctld};
use oneburst_slurm::{Settings, Slurm};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

pub use change::check;
pub use finding::{Finding, Level};
use installation::Process;
use loaded::Loaded;
pub use own_file::OwnFile;
use partitions::Comparison;
use reading::{Reading, SiteFiles};
pub use review::SiteReview;
pub use site_conf::{INCLUDE_LINE, OWN_FILE};
pub use workers::Offer;
use workers::Workers;

use crate::config::Setup;
use crate::config::slurm_files::is_ours;
use crate::store::attachment::{self, Attachment};

const VERSION: u32 = 1;
const READ_EVERY: Duration = Duration::from_secs(5);
/// After Slurm has rejected the file, or a reconfigure has failed.
const RETRY_PAUSE: Duration = Duration::from_secs(120);
const AFTER_WRITE_LIMIT: Duration = Duration::from_secs(60);
const USUAL_BATCH_START_SECONDS: u64 = 10;

/// What outlives the agent. Without it, the agent asks the administrator for one more reconfigure at worst.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    version: u32,
    written: OwnFile,
    /// Whether `after_write` has yet to succeed with that.
    is_undistributed: bool,
    /// `None` while slurmctld runs without oneburst's file, or it is not known with which text.
    in_force: Option<OwnFile>,
    loaded: Loaded,
    /// What workers are told, from the last time that the site's files were in force and had no obstacle.
    offer: Option<Offer>,
}

impl Record {
    fn path() -> PathBuf {
        Path::new(ATTACHED_DIR).join("slurm.json")
    }

    fn load(own_file: &Path) -> Self {
        let stored = std::fs::read(Self::path()).ok().and_then(|json| serde_json::from_slice::<Self>(&json).ok());
        stored.filter(|record| record.version == VERSION).unwrap_or_else(|| {
            let written = std::fs::read_to_string(own_file).ok().filter(|text| is_ours(text));
            Self { version: VERSION, written: OwnFile(written.unwrap_or_default()), ..Self::default() }
        })
    }

    fn save(&self) -> anyhow::Result<()> {
        Ok(files::write(Self::path(), serde_json::to_vec(self)?, PRIVATE).map(drop)?)
    }
}

pub struct AttachedSlurmctld {
    attach: Attach,
    attachment: Attachment,
    record: Record,
    /// The pools and shapes for the next file.
    pools: BTreeSet<PoolName>,
    shapes: Shapes,
    process: Option<Process>,
    files: Option<Rc<SiteFiles>>,
    reading: Option<Reading>,
    /// `None` when the next look is due at once.
    looked_at: Option<Instant>,
    /// The last text that failed, when, and why.
    failure: Option<(OwnFile, Instant, String)>,
    workers: Workers,
    status: Slurmctld,
    /// What the last look found wrong.
    problem: Option<String>,
}

impl AttachedSlurmctld {
    pub fn new(setup: &Setup) -> anyhow::Result<Self> {
        let attach = setup.config.attach.clone().context("the configuration has no [attach] table")?;
        let record = Record::load(&attach.slurm_conf.with_file_name(OWN_FILE));
        let batch_start_timeout = Duration::from_secs(USUAL_BATCH_START_SECONDS);
        Ok(Self {
            attachment: Attachment::load().unwrap_or_else(|| Attachment::new(&attach, None)),
            pools: &record.written.pools() | &setup.config.pools.keys().cloned().collect(),
            shapes: record.written.shapes(),
            process: None,
            files: None,
            reading: None,
            looked_at: None,
            failure: None,
            workers: Workers::default(),
            status: Slurmctld { recovered_at: None, loaded_at: clock::steady(), batch_start_timeout },
            problem: None,
            attach,
            record,
        })
    }

    pub fn slurm(&self) -> Slurm {
        self.attachment.slurm()
    }

    pub fn status(&self) -> Slurmctld {
        self.status
    }

    pub fn pools(&self) -> &BTreeSet<PoolName> {
        &self.pools
    }

    /// The shapes in oneburst's file. A VM is not kept for as long as the administrator takes to reconfigure.
    pub fn shapes(&self) -> Shapes {
        self.record.written.shapes()
    }

    pub fn own_file(&self) -> &OwnFile {
        &self.record.written
    }

    pub fn offer(&self) -> Option<&Offer> {
        self.record.offer.as_ref()
    }

    /// What slurmctld last said that it runs with.
    pub fn live(&self) -> Option<&Settings> {
        Some(&self.reading.as_ref()?.live)
    }

    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    /// Whether Slurm has each pool's partition and placeholders, and so accepts the jobs that they could run.
    pub fn is_ready(&self) -> bool {
        let (written, in_force) = (&self.record.written, self.record.in_force.as_ref());
        in_force.is_some_and(|it| it.pools() == written.pools() && it.shapes().keys().eq(written.shapes().keys()))
    }

    pub fn set_pools(&mut self, pools: BTreeSet<PoolName>) {
        self.shapes.retain(|subpool, _| pools.contains(&subpool.pool));
        (self.pools, self.looked_at) = (pools, None);
    }

    pub fn learn(&mut self, subpool: Subpool, learned: &LearnedShape) {
        if self.shapes.insert(subpool, learned.clone()).as_ref() != Some(learned) {
            self.looked_at = None;
        }
    }

    pub fn look_soon(&mut self) {
        self.looked_at = None;
    }

    /// Why no VM is to be asked for, as a clause with what to do about it.
    pub fn hold(&self) -> Option<String> {
        let Some(reading) = &self.reading else { return Some("the site's Slurm has not been read yet".to_owned()) };
        let path = reading.conf().path.display();
        match (reading.conf().own_includes().next().is_some(), self.is_included(reading)) {
            (false, false) => {
                Some(format!("{path} lacks the line `{INCLUDE_LINE}`: add it, and run `scontrol reconfigure`"))
            }
            (false, true) => Some(format!(
                "{path} has lost the line `{INCLUDE_LINE}`, so the next reconfigure would end the VMs' jobs: put it \
                 back, and in any tool that writes that file"
            )),
            (true, false) => Some(format!("slurmctld has not read {OWN_FILE} yet: run `scontrol reconfigure`")),
            (true, true) => self.workers.obstacle().map(str::to_owned).or_else(|| {
                let cause =
                    format!("VMs get the site's settings once slurmctld has read {path}: run `scontrol reconfigure`");
                self.record.offer.is_none().then_some(cause)
            }),
        }
    }

    /// What is wrong, beside any [hold](Self::hold).
    pub fn problems(&self) -> impl Iterator<Item = &String> {
        self.problem.iter().chain(self.workers.remarks())
    }

    /// Whether slurmctld runs with some text of oneburst's file.
    fn is_included(&self, reading: &Reading) -> bool {
        let own = [Some(&self.record.written), self.record.in_force.as_ref()].into_iter().flatten();
        let own: Vec<_> = own.flat_map(OwnFile::partitions).collect();
        let is_own = |live: &Settings| own.iter().any(|name| live.get("PartitionName") == Some(name));
        reading.partitions.iter().any(is_own)
    }

    /// Keeps oneburst's file as the setup calls for, and in force. It costs little while nothing has changed.
    pub async fn attend(&mut self, setup: &Setup) {
        self.attach = setup.config.attach.clone().unwrap_or_else(|| self.attach.clone());
        // First, since Slurm's commands hang while a file that is included is missing.
        let mut outcome = self.put_back();
        let has_changed =
            self.process.is_none_or(|it| !it.is_running()) || self.files.as_ref().is_none_or(|it| !it.are_current());
        if outcome.is_ok() && !has_changed && self.looked_at.is_some_and(|at| at.elapsed() < READ_EVERY) {
            return;
        }
        self.looked_at = Some(Instant::now());
        if outcome.is_ok() {
            outcome = self.reconcile(setup).await;
        }
        self.problem = outcome.and(self.record.save()).err().map(|error| format!("{error:#}"));
    }

    fn put_back(&self) -> anyhow::Result<()> {
        let path = self.attach.slurm_conf.with_file_name(OWN_FILE);
        if !self.record.written.0.is_empty() && files::write(&path, &self.record.written.0, PUBLIC)? {
            tracing::warn!("{} was missing or had been edited, and has been put back", path.display());
        }
        Ok(())
    }

    async fn reconcile(&mut self, setup: &Setup) -> anyhow::Result<()> {
        let Some(reading) = self.read().await? else { return Ok(()) };
        if self.record.loaded.first_edit(&reading.files.on_disk).is_none() {
            let (own_file, bin) = (&self.record.written, self.attachment.bin.clone());
            let offer = self.workers.offer(&setup.config, &self.attach, &reading, own_file, bin).await;
            self.record.offer = offer.or(self.record.offer.take());
        }
        let wanted = OwnFile::new(setup, &self.pools, &self.shapes, reading.conf(), &self.record.written)?;
        self.put_in_force(wanted, &reading).await
    }

    /// `None` while slurmctld is down, which the reading of the queue reports.
    async fn read(&mut self) -> anyhow::Result<Option<Reading>> {
        let files = SiteFiles::read(&self.attach, self.files.as_ref())?;
        self.files = Some(Rc::clone(&files));
        key::follow_socket(&files.conf);
        let slurm_user = files.conf.get("SlurmUser").unwrap_or("root");
        self.process = self.process.filter(|it| it.is_running()).or_else(|| Process::find(slurm_user));
        if self.process.is_none() {
            return Ok(None);
        }
        self.attachment = Attachment::new(&self.attach, installation::commands(&self.attach, self.process));
        self.attachment.save()?;

        let reading = Reading::take(&self.slurm(), Rc::clone(&files)).await?;
        let had_loaded = self.record.loaded.at != 0;
        if self.record.loaded.observe(&reading.live, &reading.files.on_disk) {
            self.status.loaded_at = clock::steady();
            if had_loaded && !Process::all(slurm_user).any(Process::came_of_a_reconfigure) {
                self.status.recovered_at = Some(self.status.loaded_at);
            }
        }
        let seconds = reading.live.number("BatchStartTimeout").unwrap_or(USUAL_BATCH_START_SECONDS);
        self.status.batch_start_timeout = Duration::from_secs(seconds);
        let is_older = loaded::changed_at(&reading.conf().own_file()).is_some_and(|at| at < self.record.loaded.at);
        if !self.is_included(&reading) {
            self.record.in_force = None;
        } else if loaded::hash_matches(&reading.live) || is_older {
            self.record.in_force = Some(self.record.written.clone());
        }
        self.reading = Some(reading.clone());
        Ok(Some(reading))
    }

    async fn put_in_force(&mut self, wanted: OwnFile, reading: &Reading) -> anyhow::Result<()> {
        if let Some((.., cause)) =
            self.failure.as_ref().filter(|(text, at, _)| *text == wanted && at.elapsed() < RETRY_PAUSE)
        {
            bail!("{cause}");
        }
        if wanted != self.record.written {
            let tried = trial::try_out(&wanted, reading.conf(), &self.slurm(), self.attachment.bin.as_deref()).await;
            tried.map_err(|cause| {
                self.fail(
                    &wanted,
                    format!("{OWN_FILE} stays as it is, since Slurm would reject the new one: {cause:#}"),
                )
            })?;
            self.write(wanted.clone())?;
        }
        self.distribute().await?;
        if self.record.in_force.as_ref() == Some(&wanted) || self.hold_is_of_the_line(reading) {
            return Ok(());
        }
        self.check_reconfigure().await.map_err(|cause| {
            anyhow!("{OWN_FILE} has changed, and the agent leaves the reconfigure to you, because {cause:#}. Run `scontrol reconfigure` when that is safe")
        })?;
        tracing::info!("reconfiguring Slurm");
        let reconfigured = super::reconfigure::reconfigure(&self.slurm()).await;
        let read = self.read().await;
        match (reconfigured, self.record.in_force.clone()) {
            // slurmctld goes on as it was, and must find a file that it can start with.
            (Err(error @ oneburst_slurm::Error::Failed { .. }), Some(earlier)) if earlier != wanted && read.is_ok() => {
                self.write(earlier)?;
                self.distribute().await?;
                Err(self.fail(&wanted, format!("{OWN_FILE} has been put back, since the reconfigure failed: {error}")))
            }
            (Err(error), _) => Err(self.fail(&wanted, format!("Slurm cannot be reconfigured: {error}"))),
            (Ok(()), _) => read.map(drop),
        }
    }

    /// Whether the administrator has the `Include` line to see to, which [`Self::hold`] says.
    fn hold_is_of_the_line(&self, reading: &Reading) -> bool {
        reading.conf().own_includes().next().is_none() || !self.is_included(reading)
    }

    fn fail(&mut self, text: &OwnFile, cause: String) -> anyhow::Error {
        self.failure = Some((text.clone(), Instant::now(), cause.clone()));
        anyhow!(cause)
    }

    /// Writes a file that has been tried, having noted what slurmctld runs with while that can still be told.
    pub async fn begin_with(&mut self, text: OwnFile) -> anyhow::Result<()> {
        self.read().await?;
        self.write(text)
    }

    fn write(&mut self, text: OwnFile) -> anyhow::Result<()> {
        files::write(self.attach.slurm_conf.with_file_name(OWN_FILE), &text.0, PUBLIC)?;
        (self.record.written, self.record.is_undistributed) = (text, true);
        self.record.save()
    }

    /// Has the site's program take the file to its other hosts.
    pub async fn distribute(&mut self) -> anyhow::Result<()> {
        if let Some(program) = self.attach.after_write.as_ref().filter(|_| self.record.is_undistributed) {
            let mut command = oneburst_model::program::command(program);
            let ran = oneburst_model::program::run(
                command.arg(self.attach.slurm_conf.with_file_name(OWN_FILE)),
                AFTER_WRITE_LIMIT,
            )
            .await;
            ran.with_context(|| {
                format!("{} has failed for {OWN_FILE}, so Slurm is not reconfigured", program.display())
            })?;
        }
        self.record.is_undistributed = false;
        Ok(())
    }

    /// Reads the site anew. The error is a clause that says what a reconfigure would now do harm to.
    pub async fn check_reconfigure(&mut self) -> anyhow::Result<()> {
        let reading = self.read().await?.context("slurmctld is not running")?;
        let in_force = self.record.in_force.as_ref().context("it is not known what slurmctld has read")?;
        if let Some(file) = self.record.loaded.first_edit(&reading.files.on_disk) {
            let or_another = if file == reading.conf().path { ", or a file that it includes," } else { "" };
            bail!("{}{or_another} has changed since slurmctld read it", file.display());
        }
        let pools = &in_force.pools() | &self.pools;
        let is_own_node = &|node: &str| pools.iter().any(|pool| pool.names_node(node));
        let closed = &if attachment::is_detaching() { in_force.partitions() } else { Vec::new() };
        let comparison =
            Comparison { site: reading.conf(), own_text: &in_force.0, config: &reading.live, is_own_node, closed };
        let differences = comparison.differences(&reading.partitions);
        ensure!(differences.is_empty(), "{}", differences[..differences.len().min(3)].join(", and "));
        Ok(())
    }

    /// Leaves a file with no node in it. The inner error says what the administrator has still to do.
    pub async fn withdraw(&mut self) -> anyhow::Result<Result<(), anyhow::Error>> {
        let reading = self.read().await?.context("slurmctld is not running")?;
        let (detached, needs_no_reconfigure) = (self.record.written.detached(), !self.is_included(&reading));
        trial::try_out(&detached, reading.conf(), &self.slurm(), self.attachment.bin.as_deref()).await?;
        self.write(detached.clone())?;
        if needs_no_reconfigure {
            return Ok(self.distribute().await);
        } else if reading.conf().own_includes().next().is_none() {
            return Ok(Err(anyhow!(
                "slurm.conf no longer has the line, and slurmctld keeps the placeholders until it is reconfigured"
            )));
        }
        Ok(self.put_in_force(detached, &reading).await)
    }
}
