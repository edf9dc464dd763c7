//! The controller's dealings with Slurm.
//!
//! Reading the queue and changing nodes, jobs and reservations works alike on any Slurm. What differs is behind
//! [`Slurmctld`]: the agent writes the configuration of a managed slurmctld and keeps it running, or adds one file to
//! that of a site's own, to which it is [`attached`].

mod accounting;
pub mod attached;
mod changes;
mod groups;
mod identity;
mod job_isolation;
mod managed;
mod queue;
mod reconfigure;
mod saved_state;
mod site_queue;
mod state;
mod stranded;
pub(crate) mod trial;

use std::collections::BTreeSet;
use std::time::Duration;

use oneburst_model::{PoolName, Subpool};
use oneburst_onegate::Context;
use oneburst_planner::{LearnedShape, Outcome};
use oneburst_slurm::{JobId, Slurm};

use attached::AttachedSlurmctld;
pub use attached::Offer;
pub use changes::{Change, apply_changes};
pub use identity::Identity;
pub use managed::Found;
use managed::ManagedSlurmctld;
pub use queue::QueueObserver;
pub use saved_state::try_saved_state;
pub use state::SlurmctldState;

use crate::config::file_record::FileRecord;
use crate::config::{self, Review, Setup};
use crate::mode::{Mode, SlurmKind};

/// The time limit on each of Slurm's commands.
const SLURM_TIMEOUT: Duration = Duration::from_secs(20);

/// This host's slurmctld. Every method is safe to call again.
pub struct Slurmctld(Kind);

enum Kind {
    Managed(Box<ManagedSlurmctld>),
    Attached(Box<AttachedSlurmctld>),
}

impl Slurmctld {
    /// Reads the controller's records, and changes nothing.
    pub fn open(mode: Mode, setup: &Setup) -> anyhow::Result<Self> {
        Ok(Self(match mode.slurm {
            SlurmKind::Managed => Kind::Managed(ManagedSlurmctld::open()?.into()),
            SlurmKind::Attached => Kind::Attached(AttachedSlurmctld::open(setup)?.into()),
        }))
    }

    pub fn state(&self, setup: &Setup) -> SlurmctldState {
        match &self.0 {
            Kind::Managed(managed) => managed.state(setup),
            Kind::Attached(attached) => attached.state(setup),
        }
    }

    /// Brings the [state](Self::state) up to date and changes nothing, for a command that only looks.
    pub async fn refresh(&mut self) -> anyhow::Result<()> {
        match &mut self.0 {
            Kind::Managed(_) => Ok(()),
            Kind::Attached(attached) => attached.refresh().await,
        }
    }

    /// Keeps the [identity](SlurmctldState::identity) current, and on a controller VM its host name and munged too.
    pub async fn identify(&mut self, context: &Context, setup: &Setup) -> anyhow::Result<()> {
        match &mut self.0 {
            Kind::Managed(managed) => managed.identify(context).await,
            Kind::Attached(attached) => attached.identify(setup).await,
        }
    }

    /// Writes the files that can be written without asking Slurm, and undoes any edits to them. `needs` are the settings
    /// that the controller's services call for. With no `setup`, the files are only put back as they were.
    pub fn write_files(&mut self, setup: Option<&Setup>, needs: &[(&str, &str)]) -> anyhow::Result<()> {
        match &mut self.0 {
            Kind::Managed(managed) => managed.write_files(setup, needs),
            // A failure is among its problems after the next `ensure_configured`, which tries again.
            Kind::Attached(attached) => {
                attached.restore_own_file().ok();
                Ok(())
            }
        }
    }

    /// Starts slurmctld if that is the agent's to do, and it does not run or its new files take a restart.
    pub async fn ensure_running(&mut self) -> anyhow::Result<Found> {
        match &mut self.0 {
            Kind::Managed(managed) => managed.ensure_running().await,
            Kind::Attached(_) => Ok(Found::AsItShouldBe),
        }
    }

    /// Has slurmctld run with the setup, the pools and the shapes. It returns at once if there is nothing to do, and can
    /// otherwise take minutes.
    pub async fn ensure_configured(&mut self, setup: &Setup) -> anyhow::Result<()> {
        match &mut self.0 {
            Kind::Managed(managed) => managed.ensure_configured().await,
            Kind::Attached(attached) => {
                attached.ensure_configured(setup).await;
                Ok(())
            }
        }
    }

    /// Frees jobs that would stay COMPLETING for ever. That takes a reconfigure, so it is slow.
    pub async fn free_stranded(&mut self, jobs: &[JobId]) -> Outcome {
        match &mut self.0 {
            Kind::Managed(managed) => managed.free_stranded(jobs).await,
            Kind::Attached(attached) => attached.free_stranded(jobs).await,
        }
    }

    /// The pools reach Slurm with the next configuration that is written.
    pub fn set_pools(&mut self, pools: BTreeSet<PoolName>) {
        match &mut self.0 {
            Kind::Managed(managed) => managed.set_pools(pools),
            Kind::Attached(attached) => attached.set_pools(pools),
        }
    }

    /// The shape reaches Slurm with the next configuration that is written.
    pub fn learn(&mut self, subpool: Subpool, learned: &LearnedShape) {
        match &mut self.0 {
            Kind::Managed(managed) => managed.learn(subpool, learned),
            Kind::Attached(attached) => attached.learn(subpool, learned),
        }
    }

    /// Skips the pause before the next attempt to start or configure slurmctld, since the setup is another now.
    pub fn retry_now(&mut self) {
        match &mut self.0 {
            Kind::Managed(managed) => managed.retry_now(),
            Kind::Attached(attached) => attached.retry_now(),
        }
    }
}

/// Whether oneburst has never configured a slurmctld of its own on this host.
pub fn is_new_cluster() -> bool {
    FileRecord::load().is_ok_and(|record| !record.on_disk().has_main())
}

/// Judges a setup without putting it in force, which can take minutes. `old` is the accepted one, if there is one.
/// Slurm has `pools_now`, and would have `pools_after`.
pub async fn check_setup(
    mode: Mode,
    old: Option<&Setup>,
    new: &Setup,
    pools_now: &BTreeSet<PoolName>,
    pools_after: &BTreeSet<PoolName>,
    context: &Context,
) -> Review {
    let review = match mode.slurm {
        SlurmKind::Managed => match FileRecord::load() {
            Ok(record) => Ok(config::check(&Slurm::local(), old, &record, new, pools_after, context).await),
            Err(error) => Err(error),
        },
        SlurmKind::Attached => attached::check(old.unwrap_or(new), new, pools_now, context).await,
    };
    review.unwrap_or_else(Review::refusing)
}
