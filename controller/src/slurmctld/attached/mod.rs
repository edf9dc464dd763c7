//! A site's own slurmctld. The agent writes one file beside its slurm.conf, and never starts or stops it.
//!
//! A reconfigure drops what was changed with scontrol, and puts half-made edits in force. So the agent asks for one only
//! when its own file has changed and that can do no such harm. Otherwise it asks the administrator.

mod check;
mod finding;
mod hosts;
mod installation;
pub mod key;
mod loaded;
mod lookup;
mod obstacles;
mod offer;
mod own_file;
mod partitions;
mod people;
mod pmix;
mod programs;
mod reading;
mod record;
mod rehearsal;
mod review;
mod site_conf;
mod unknown_users;
mod validation;
mod vm_conf;
mod vm_trial;

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use oneburst_appliance::clock;
use oneburst_appliance::files::{self, PUBLIC};
use oneburst_cluster::Attach;
use oneburst_model::{PoolName, Problem, Subpool, program};
use oneburst_planner::{LearnedShape, Outcome, Shapes, Slurmctld};
use oneburst_slurm::{JobId, LiveConfig, Slurm, SlurmWriter, Version};
use tokio::time::Instant;

pub use check::check;
pub use finding::{Finding, Level};
use installation::Process;
pub use offer::Offer;
use offer::OfferMaker;
pub use own_file::OwnFile;
use partitions::Written;
use reading::{Reading, SiteFiles};
pub(crate) use record::Record;
pub use review::SiteReview;
pub use site_conf::{INCLUDE_LINE, OWN_FILE};

use super::{Identity, SLURM_TIMEOUT, SlurmctldState};
use crate::config::Setup;
use crate::store::attachment::{self, Attachment};

const READ_INTERVAL: Duration = Duration::from_secs(5);
/// The wait after Slurm has rejected the file, or a reconfigure has failed.
const RETRY_PAUSE: Duration = Duration::from_secs(120);
const AFTER_WRITE_TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_BATCH_START_SECONDS: u64 = 10;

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
    /// Kept, since it takes a trial slurmctld, and is asked for at each reading while a reconfigure is due.
    written_partitions: Option<Written>,
    /// When the site was last read. `None` if the next reading is due at once.
    read_at: Option<Instant>,
    /// The last text that failed, when, and why.
    failure: Option<(OwnFile, Instant, String)>,
    offer_maker: OfferMaker,
    identity: Option<Identity>,
    status: Slurmctld,
    /// What the last `ensure_configured` found wrong.
    problem: Option<String>,
}

impl AttachedSlurmctld {
    /// Reads the agent's records, and changes nothing.
    pub fn open(setup: &Setup) -> anyhow::Result<Self> {
        let attach = setup.config.attach.clone().context("the configuration has no [attach] table")?;
        let record = Record::load(&attach.slurm_conf.with_file_name(OWN_FILE))?;
        let batch_start_timeout = Duration::from_secs(DEFAULT_BATCH_START_SECONDS);
        Ok(Self {
            attachment: Attachment::store().load()?.unwrap_or_else(|| Attachment::new(&attach, None)),
            pools: &record.written.pools() | &setup.config.pools.keys().cloned().collect(),
            shapes: record.written.shapes(),
            process: None,
            files: None,
            reading: None,
            written_partitions: None,
            read_at: None,
            failure: None,
            offer_maker: OfferMaker::default(),
            identity: None,
            status: Slurmctld { recovered_at: None, loaded_at: clock::steady(), batch_start_timeout },
            problem: None,
            attach,
            record,
        })
    }

    fn slurm(&self) -> Slurm {
        self.attachment.slurm()
    }

    pub fn own_file(&self) -> &OwnFile {
        &self.record.written
    }

    /// What the site's key is called in messages.
    pub fn key_name(&self) -> &'static str {
        key::name(self.record.offer.as_ref().is_some_and(|offer| offer.slurm.uses_auth_slurm()))
    }

    pub(super) fn state(&self, setup: &Setup) -> SlurmctldState {
        let live = self.reading.as_ref().map(|reading| &reading.live);
        let setting = |key| live?.get(key);
        let mut problems: Vec<_> =
            self.problem.iter().chain(self.offer_maker.remarks()).map(Problem::from_error).collect();
        if attachment::is_detaching() {
            problems.push(Problem::new(
                "oneburst is being detached: `oneburst detach` finishes that, and `oneburst attach` takes it back",
            ));
        }
        SlurmctldState {
            slurm: self.slurm().with_limit(SLURM_TIMEOUT),
            is_running: self.process.is_some(),
            is_ready: self.is_ready(),
            status: self.status,
            pools: Some(self.pools.clone()),
            // Those that are written, so that no VM is kept for as long as the administrator takes to reconfigure.
            shapes: self.record.written.shapes(),
            cluster_name: setting("ClusterName").unwrap_or(&setup.config.name).to_owned(),
            private_data: if live.is_some() { setting("PrivateData").unwrap_or_default() } else { "all" }.to_owned(),
            identity: self.identity.clone(),
            served_files: None,
            offer: self.record.offer.clone(),
            // A change to the setup may be what first gives workers an offer, and so an identity.
            can_configure: true,
            needs_services: false,
            knows_its_hosts: self.record.offer.is_some(),
            hold: self.hold(),
            problems,
            state_dir: setting("StateSaveLocation").map(Into::into),
        }
    }

    /// Whether Slurm has each pool's partition and placeholders, and so accepts the jobs that they could run.
    fn is_ready(&self) -> bool {
        let Some(in_force) = &self.record.in_force else { return false };
        let written = &self.record.written;
        in_force.pools() == written.pools() && in_force.shapes().keys().eq(written.shapes().keys())
    }

    pub(super) async fn refresh(&mut self) -> anyhow::Result<()> {
        self.read().await.map(drop)
    }

    /// Takes the site's own address and key, once there is an offer for workers.
    pub(super) async fn identify(&mut self, setup: &Setup) -> anyhow::Result<()> {
        let Some((attach, offer)) = setup.config.attach.as_ref().zip(self.record.offer.as_ref()) else { return Ok(()) };
        // The site's files say where munged listens, so they come first.
        if self.files.is_none()
            && let Ok(files) = SiteFiles::read(attach, None)
        {
            key::follow_socket(&files.conf);
        }
        let key = if offer.slurm.uses_auth_slurm() {
            key::of_slurmctld(attach, &self.record.loaded)?
        } else {
            key::of_munged(attach).await?
        };
        let slurm_release = Version::new(offer.release.0, offer.release.1);
        self.identity = Some(Identity { addresses: vec![offer.address], key, slurm_release });
        Ok(())
    }

    pub(super) async fn free_stranded(&mut self, jobs: &[JobId]) -> Outcome {
        if let Err(cause) = self.check_reconfigure().await {
            return Outcome::Failed(format!("that takes a reconfigure, and {cause:#}"));
        }
        self.read_at = None;
        super::stranded::free_stranded(&SlurmWriter::new(self.slurm().with_limit(SLURM_TIMEOUT)), jobs).await
    }

    pub(super) fn set_pools(&mut self, pools: BTreeSet<PoolName>) {
        self.shapes.retain(|subpool, _| pools.contains(&subpool.pool));
        self.pools = pools;
        self.read_at = None;
    }

    pub(super) fn learn(&mut self, subpool: Subpool, learned: &LearnedShape) {
        if self.shapes.insert(subpool, learned.clone()).as_ref() != Some(learned) {
            self.read_at = None;
        }
    }

    pub(super) fn retry_now(&mut self) {
        self.read_at = None;
    }

    /// Why no VM is to be asked for, as a clause with what to do about it.
    fn hold(&self) -> Option<String> {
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
            (true, true) => self.offer_maker.obstacle().map(str::to_owned).or_else(|| {
                let cause =
                    format!("VMs get the site's settings once slurmctld has read {path}: run `scontrol reconfigure`");
                self.record.offer.is_none().then_some(cause)
            }),
        }
    }

    /// Whether slurmctld runs with some text of oneburst's file.
    fn is_included(&self, reading: &Reading) -> bool {
        let own = [Some(&self.record.written), self.record.in_force.as_ref()].into_iter().flatten();
        let own: Vec<_> = own.flat_map(OwnFile::partitions).collect();
        let is_own = |live: &LiveConfig| own.iter().any(|name| live.get("PartitionName") == Some(name));
        reading.partitions.iter().any(is_own)
    }

    /// Keeps oneburst's file as the setup calls for, and in force. It costs little while nothing has changed.
    pub(super) async fn ensure_configured(&mut self, setup: &Setup) {
        self.attach = setup.config.attach.clone().unwrap_or_else(|| self.attach.clone());
        // First, since Slurm's commands hang while a file that is included is missing.
        let mut outcome = self.restore_own_file();
        let has_changed = self.process.is_none_or(|process| !process.is_running())
            || self.files.as_ref().is_none_or(|files| !files.are_current());
        if outcome.is_ok() && !has_changed && self.read_at.is_some_and(|at| at.elapsed() < READ_INTERVAL) {
            return;
        }
        self.read_at = Some(Instant::now());
        if outcome.is_ok() {
            outcome = self.reconcile(setup).await;
        }
        self.problem = outcome.and(self.record.save()).err().map(|error| format!("{error:#}"));
        // The offer may be new. A failure is reported by the agent's next call.
        self.identify(setup).await.ok();
    }

    pub(super) fn restore_own_file(&self) -> anyhow::Result<()> {
        let path = self.attach.slurm_conf.with_file_name(OWN_FILE);
        if !self.record.written.0.is_empty() && files::write(&path, &self.record.written.0, PUBLIC)? {
            tracing::warn!("{} was missing or had been edited, and has been put back", path.display());
        }
        Ok(())
    }

    async fn reconcile(&mut self, setup: &Setup) -> anyhow::Result<()> {
        let Some(reading) = self.read().await? else { return Ok(()) };
        Attachment::store().save(&self.attachment)?;
        if self.record.loaded.first_edit(&reading.files.on_disk).is_none() {
            let own_file = &self.record.written;
            let bin = self.attachment.bin.clone();
            let offer = self.offer_maker.offer(&setup.config, &self.attach, &reading, own_file, bin).await;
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
        self.process = self.process.filter(|process| process.is_running()).or_else(|| Process::find(slurm_user));
        if self.process.is_none() {
            return Ok(None);
        }
        let commands = installation::commands(&self.attach, self.process, self.attachment.bin.take());
        self.attachment = Attachment::new(&self.attach, commands);

        let reading = Reading::take(&self.slurm(), Rc::clone(&files)).await?;
        let had_loaded = self.record.loaded.at != 0;
        if self.record.loaded.observe(&reading.live, &reading.files.on_disk) {
            self.status.loaded_at = clock::steady();
            if had_loaded && !Process::all(slurm_user).any(Process::came_of_a_reconfigure) {
                self.status.recovered_at = Some(self.status.loaded_at);
            }
        }
        let seconds = reading.live.number("BatchStartTimeout").unwrap_or(DEFAULT_BATCH_START_SECONDS);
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
            let tried = validation::validate(&wanted, reading.conf(), &self.attachment).await;
            tried.map_err(|cause| {
                self.fail(
                    &wanted,
                    format!("{OWN_FILE} stays as it is, since Slurm would reject the new one: {cause:#}"),
                )
            })?;
            self.write(wanted.clone())?;
        }
        self.distribute().await?;
        if self.record.in_force.as_ref() == Some(&wanted) || self.include_line_is_missing(reading) {
            return Ok(());
        }
        self.check_reconfigure().await.map_err(|cause| {
            anyhow!("{OWN_FILE} has changed, and the agent leaves the reconfigure to you, because {cause:#}. Run `scontrol reconfigure` when that is safe")
        })?;
        tracing::info!("reconfiguring Slurm");
        let reconfigured = super::reconfigure::reconfigure(&SlurmWriter::new(self.slurm())).await;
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

    /// Whether slurm.conf lacks the `Include` line, or slurmctld has not read it. [`Self::hold`] reports that.
    fn include_line_is_missing(&self, reading: &Reading) -> bool {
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
        self.record.written = text;
        self.record.is_undistributed = true;
        self.record.save()
    }

    /// Has the site's program take the file to its other hosts.
    async fn distribute(&mut self) -> anyhow::Result<()> {
        if let Some(after_write) = self.attach.after_write.as_ref().filter(|_| self.record.is_undistributed) {
            let mut command = program::command(after_write);
            command.arg(self.attach.slurm_conf.with_file_name(OWN_FILE));
            program::run(&mut command, AFTER_WRITE_TIMEOUT).await.with_context(|| {
                format!("{} has failed for {OWN_FILE}, so Slurm is not reconfigured", after_write.display())
            })?;
        }
        self.record.is_undistributed = false;
        Ok(())
    }

    /// Reads the site anew. The error is a clause that says what a reconfigure would now do harm to.
    async fn check_reconfigure(&mut self) -> anyhow::Result<()> {
        let reading = self.read().await?.context("slurmctld is not running")?;
        let in_force = self.record.in_force.as_ref().context("it is not known what slurmctld has read")?;
        if let Some(file) = self.record.loaded.first_edit(&reading.files.on_disk) {
            let or_another = if file == reading.conf().path { ", or a file that it includes," } else { "" };
            bail!("{}{or_another} has changed since slurmctld read it", file.display());
        }
        let written = match self.written_partitions.take().filter(|written| written.is_of(&reading, &in_force.0)) {
            Some(written) => written,
            None => {
                let written = Written::of(&reading, &in_force.0, &self.attachment).await?;
                ensure!(reading.files.are_current(), "{} is being written", reading.conf().path.display());
                written
            }
        };
        let pools = &in_force.pools() | &self.pools;
        let closed = if attachment::is_detaching() { in_force.partitions() } else { Vec::new() };
        // Read last, so that a change with scontrol during the trial is seen.
        let live = self.slurm().partition_settings().await?;
        let differences = self.written_partitions.insert(written).differences(&live, &pools, &closed);
        ensure!(differences.is_empty(), "{}", differences[..differences.len().min(3)].join(", and "));
        Ok(())
    }

    /// Leaves a file with no node in it. The inner error says what the administrator has still to do.
    pub async fn withdraw(&mut self) -> anyhow::Result<Result<(), anyhow::Error>> {
        let reading = self.read().await?.context("slurmctld is not running")?;
        let detached = self.record.written.detached();
        let needs_no_reconfigure = !self.is_included(&reading);
        validation::validate(&detached, reading.conf(), &self.attachment).await?;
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
