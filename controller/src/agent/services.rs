//! Keeps the controller's name, key, configuration and daemons in order. Every step is safe to take again.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::files::{self, PRIVATE, PRIVATE_DIR, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::munge::{self, MungeKey};
use oneburst_appliance::{CONTROLLER_HOST, LOCAL_GRES_FILE, LOG_DIR, host};
use oneburst_cluster::PoolName;
use oneburst_onegate::Context;
use oneburst_site::Keeper;
use oneburst_slurm::{JobId, Slurm, Version};
use tokio::time::Instant;

use super::roll_call;
use crate::apply::free_stranded;
use crate::config::Setup;
use crate::config::written::{SLURM_DIR, SlurmFiles, Written};
use crate::slurm_conf::{STATE_DIR, Sources};
use crate::snapshot::{Learned, Queue, Shapes};

pub const SLURM_CONF: &str = "/etc/slurm/slurm.conf";
const RESTART_PAUSE: Duration = Duration::from_secs(2);
/// slurmctld keeps its sockets through a reconfigure, so a change in how it listens takes a restart.
const LISTENING: &str = "CommunicationParameters";

/// What workers need in order to reach and trust this controller.
#[derive(Clone, PartialEq)]
pub struct Identity {
    pub key: MungeKey,
    pub proof: String,
    pub addresses: Vec<Ipv4Addr>,
    pub slurm_release: Version,
}

pub struct Services {
    slurm: Slurm,
    context: Context,
    identity: Option<Identity>,
    shapes: Shapes,
    shapes_in_force: Shapes,
    written: Written,
    /// What slurmctld was started with for `LISTENING`.
    listening: Vec<String>,
    started_at: Option<Instant>,
    /// When slurmctld last loaded its state, at the latest.
    loaded_at: Instant,
}

impl Services {
    pub fn new(slurm: Slurm, context: Context, written: Written) -> Self {
        Self {
            shapes: written.on_disk().shapes(),
            shapes_in_force: written.in_force().shapes(),
            listening: written.in_force().values_of(LISTENING),
            identity: None,
            started_at: None,
            loaded_at: Instant::now(),
            slurm,
            context,
            written,
        }
    }

    pub fn written(&self) -> &Written {
        &self.written
    }

    pub fn identity(&self) -> Option<&Identity> {
        self.identity.as_ref()
    }

    pub fn shapes_in_force(&self) -> &Shapes {
        &self.shapes_in_force
    }

    /// It reaches Slurm at the next `tend`.
    pub fn learn(&mut self, pool: &PoolName, learned: &Learned) {
        self.shapes.insert(pool.clone(), learned.clone());
    }

    pub fn controller_runs(&self) -> bool {
        Daemon::slurmctld().is_running()
    }

    pub async fn end_roll_call_if_due(&mut self, queue: &Queue) {
        if self.loaded_at.elapsed() > roll_call::duration(self.written.in_force())
            && let Err(error) = roll_call::end(&self.slurm, &queue.nodes).await
        {
            tracing::warn!("{error}");
        }
    }

    /// It takes a reconfigure.
    pub async fn free(&mut self, jobs: &[JobId], queue: &Queue) {
        if let Err(error) = free_stranded(&self.slurm, jobs, &queue.nodes).await {
            tracing::warn!("{error}");
        }
        self.loaded_at = Instant::now();
    }

    /// Returns what is wrong.
    pub async fn tend(&mut self, wanted: Option<(&Setup, &BTreeSet<PoolName>)>, site: &Keeper) -> Vec<String> {
        let identity = self.establish_identity().await;
        let outcomes = [identity, self.tend_slurm(wanted, site).await.map(drop)];
        let troubles = outcomes.into_iter().filter_map(Result::err).map(|error| format!("{error:#}"));
        troubles.chain(site.troubles()).chain(self.written.hand_edits()).collect()
    }

    /// With nothing `wanted`, as when OneGate is down at boot, Slurm runs as it was last configured. Says whether what
    /// slurmctld depends on was there.
    pub async fn tend_slurm(
        &mut self,
        wanted: Option<(&Setup, &BTreeSet<PoolName>)>,
        site: &Keeper,
    ) -> anyhow::Result<bool> {
        self.identity.iter().for_each(|identity| site.set_addresses(&identity.addresses));
        let (Some(needs), Some(_)) = (site.slurm_settings(), &self.identity) else { return Ok(false) };
        let written = self.write_configuration(wanted, &needs);
        written.and(self.run_controller().await).map(|()| true)
    }

    async fn establish_identity(&mut self) -> anyhow::Result<()> {
        let addresses = host::nic_addresses(&host::interfaces()?, &self.context);
        if self.identity.as_ref().is_none_or(|known| known.addresses != addresses) {
            host::set_name(CONTROLLER_HOST)?;
            host::set_addresses(&[(addresses[0], CONTROLLER_HOST)])?;
        }
        let key = MungeKey::kept_or_new()?;
        let known = self.identity.as_ref().filter(|known| known.key == key);
        if known.is_none() {
            key.adopt().await?;
        }
        munge::keep_running().await?;
        let (proof, slurm_release) = match known {
            Some(known) => (known.proof.clone(), known.slurm_release),
            None => (munge::make_proof().await?, Version::installed("slurmctld").await?),
        };
        self.identity = Some(Identity { key, proof, addresses, slurm_release });
        Ok(())
    }

    fn write_configuration(
        &mut self,
        wanted: Option<(&Setup, &BTreeSet<PoolName>)>,
        needs: &[(&str, &str)],
    ) -> anyhow::Result<()> {
        let Some((setup, pools)) = wanted else { return self.written.write(self.written.on_disk().clone()) };
        let needs: Vec<_> = needs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        let wanted = Sources::new(setup, pools, &self.shapes, &needs).files()?;
        if !Path::new(LOCAL_GRES_FILE).exists() {
            files::make_dir(SLURM_DIR, PUBLIC_DIR)?;
            files::write(LOCAL_GRES_FILE, "", PUBLIC)?;
        }
        self.written.set_needs(needs);
        self.written.write(wanted)
    }

    async fn run_controller(&mut self) -> anyhow::Result<()> {
        let slurmctld = Daemon::slurmctld();
        if !self.written.on_disk().has_main() || (self.written.is_in_force() && slurmctld.is_running()) {
            return Ok(());
        }
        let has_ended_by_itself = !slurmctld.is_running();
        let listening = self.written.on_disk().values_of(LISTENING);
        if listening != self.listening {
            slurmctld.stop().await?;
        }
        let has_database = |files: &SlurmFiles| !files.values_of("AccountingStorageType").is_empty();
        if has_database(self.written.on_disk()) && !has_database(self.written.in_force()) {
            // A cluster that began without slurmdbd has made up an id, and would not start with the one it is now given.
            std::fs::remove_file(Path::new(STATE_DIR).join("clustername")).ok();
        }
        let mut is_stale = !self.written.is_in_force();
        if !slurmctld.is_running() {
            self.listening = listening;
            self.start_controller(&slurmctld).await?;
            if has_ended_by_itself
                && slurmctld.is_running()
                && let Err(error) = roll_call::begin(&self.slurm).await
            {
                tracing::warn!("{error}");
            }
            // Workers that ran before this start get new files only from a reconfigure.
            is_stale &= self.written.in_force().has_main();
        }
        if is_stale {
            tracing::info!("reconfiguring Slurm");
            // One that fails or is cut off may still have taken effect.
            self.written.mark_in_doubt()?;
            self.slurm.reconfigure().await.map_err(|error| explain_reconfigure(&error, &slurmctld))?;
        }
        self.loaded_at = Instant::now();
        self.shapes_in_force = self.written.on_disk().shapes();
        self.written.mark_in_force()
    }

    async fn start_controller(&mut self, slurmctld: &Daemon) -> anyhow::Result<()> {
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

    /// Lets the next `tend` start slurmctld however lately it failed, since it then has other files.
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

/// Of a new slurmctld that failed, scontrol hears only "Unspecified error".
fn explain_reconfigure(error: &oneburst_slurm::Error, slurmctld: &Daemon) -> anyhow::Error {
    let complaint = slurmctld.last_complaint().filter(|_| error.says("Unspecified error"));
    let fatal = complaint.as_deref().and_then(|line| line.split_once("fatal: "));
    let cause = fatal.map_or_else(|| error.to_string(), |(_, cause)| cause.trim_end_matches('.').to_owned());
    anyhow::anyhow!("Slurm cannot be reconfigured: {cause}; see {}", slurmctld.log_file().display())
}
