//! Keeps the controller's name, key, configuration and daemons in order. Every step is safe to take again.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::files::{self, PRIVATE, PRIVATE_DIR, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::munge::{self, MungeKey};
use oneburst_appliance::{CONTROLLER_HOST, LOCAL_GRES_FILE, LOG_DIR, RUN_DIR, host};
use oneburst_cluster::{Config, PoolName};
use oneburst_site::Keeper;
use oneburst_slurm::Slurm;
use tokio::time::Instant;

use crate::slurm_conf::{self, STATE_DIR, Sources};
use crate::snapshot::{Learned, Shapes};

pub const SLURM_CONF: &str = "/etc/slurm/slurm.conf";
const RESTART_PAUSE: Duration = Duration::from_secs(2);

/// What workers need in order to reach and trust this controller.
#[derive(Clone, PartialEq)]
pub struct Identity {
    pub key: MungeKey,
    pub proof: String,
    pub addresses: Vec<Ipv4Addr>,
}

pub struct Services {
    slurm: Slurm,
    /// The context's addresses, in the order of its NICs.
    preferred: Vec<Ipv4Addr>,
    identity: Option<Identity>,
    shapes: Shapes,
    shapes_in_force: Shapes,
    /// A configuration that Slurm's parser turned down, and what it said.
    rejected: Option<(String, String)>,
    started_at: Option<Instant>,
}

/// A copy of the configuration that slurmctld was last given, so that an agent which dies between writing one and
/// the reconfigure still does the reconfigure.
fn in_force_file() -> std::path::PathBuf {
    Path::new(RUN_DIR).join("slurm.conf.in-force")
}

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

impl Services {
    pub fn new(slurm: Slurm, preferred: Vec<Ipv4Addr>) -> Self {
        let (shapes, shapes_in_force) =
            (slurm_conf::read_shapes(&read(SLURM_CONF)), slurm_conf::read_shapes(&read(in_force_file())));
        Self { slurm, preferred, identity: None, shapes, shapes_in_force, rejected: None, started_at: None }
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

    /// Returns what is wrong. Without `pools`, as when OneGate is down at boot, Slurm runs as it was last configured.
    pub async fn tend(&mut self, config: &Config, pools: Option<&BTreeSet<PoolName>>, site: &Keeper) -> Vec<String> {
        let mut outcomes = vec![self.establish_identity().await];
        self.identity.iter().for_each(|identity| site.set_addresses(&identity.addresses));
        if let (Some(_), Some(settings)) = (&self.identity, site.slurm_settings()) {
            if let Some(pools) = pools {
                outcomes.push(self.write_configuration(config, pools, &settings).await);
            }
            outcomes.push(self.run_controller().await);
        }
        let mut troubles: Vec<_> =
            outcomes.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
        troubles.extend(site.troubles());
        troubles
    }

    async fn establish_identity(&mut self) -> anyhow::Result<()> {
        let mut addresses: Vec<_> = host::interfaces()?.iter().map(|interface| interface.address).collect();
        // Addresses that the context does not know, such as a container bridge's, are of no use to workers.
        if addresses.iter().any(|address| self.preferred.contains(address)) {
            addresses = self.preferred.iter().copied().filter(|address| addresses.contains(address)).collect();
        }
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
        let proof = match known {
            Some(known) => known.proof.clone(),
            None => munge::make_proof().await?,
        };
        self.identity = Some(Identity { key, proof, addresses });
        Ok(())
    }

    async fn write_configuration(
        &mut self,
        config: &Config,
        pools: &BTreeSet<PoolName>,
        site: &[(&'static str, &'static str)],
    ) -> anyhow::Result<()> {
        let cgroups = Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
        let sources = Sources { config, pools, shapes: &self.shapes, cgroups, site };
        let text = sources.slurm_conf()?;
        if read(SLURM_CONF) == text {
            return Ok(());
        }
        if self.rejected.as_ref().is_none_or(|(rejected, _)| *rejected != text) {
            let candidate = Path::new(RUN_DIR).join("slurm.conf.candidate");
            files::write(&candidate, &text, PUBLIC)?;
            self.rejected = match self.slurm.check_syntax(&candidate).await {
                Err(oneburst_slurm::Error::Failed { said, .. }) => Some((text.clone(), said)),
                checked => checked.map(|()| None)?,
            };
        }
        if let Some((_, said)) = &self.rejected {
            anyhow::bail!("Slurm rejects the settings under [slurm] or [partitions], so they are not in force: {said}");
        }
        files::make_dir("/etc/slurm", PUBLIC_DIR)?;
        files::write(LOCAL_GRES_FILE, "", PUBLIC)?;
        files::write("/etc/slurm/gres.conf", sources.gres_conf(), PUBLIC)?;
        files::write("/etc/slurm/cgroup.conf", sources.cgroup_conf(), PUBLIC)?;
        files::write(SLURM_CONF, text, PUBLIC)?;
        Ok(())
    }

    async fn run_controller(&mut self) -> anyhow::Result<()> {
        let (text, slurmctld) = (read(SLURM_CONF), Daemon::slurmctld());
        if !slurm_conf::is_ours(&text) {
            return Ok(());
        } else if !slurmctld.is_running() {
            if self.started_at.is_some_and(|at| at.elapsed() < RESTART_PAUSE) {
                anyhow::bail!(
                    "slurmctld has ended: {}",
                    slurmctld.last_complaint().as_deref().unwrap_or("it logged no error")
                );
            }
            files::make_dir(STATE_DIR, PRIVATE_DIR.owned_by("slurm"))?;
            files::make_dir("/run/slurmctld", PUBLIC_DIR.owned_by("slurm"))?;
            files::append(Path::new(LOG_DIR).join("jobs.log"), PRIVATE.owned_by("slurm"))?;
            self.started_at = Some(Instant::now());
            slurmctld.start().await?;
            self.await_port().await;
        } else if read(in_force_file()) != text {
            tracing::info!("reconfiguring Slurm");
            self.slurm.reconfigure().await.context("cannot reconfigure Slurm")?;
        } else {
            return Ok(());
        }
        files::write(in_force_file(), &text, PUBLIC)?;
        self.shapes_in_force = slurm_conf::read_shapes(&text);
        Ok(())
    }

    /// Slurm's commands wait a whole second or more after a refused connection.
    async fn await_port(&self) {
        let listens = || std::net::TcpStream::connect((Ipv4Addr::LOCALHOST, oneburst_slurm::CONTROLLER_PORT)).is_ok();
        while self.started_at.is_some_and(|at| at.elapsed() < RESTART_PAUSE) && !listens() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}
