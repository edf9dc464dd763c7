//! Looks after a node whose slurmd has been started. Nothing here disturbs a job: steps outlive slurmd and munged.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::folders::{self, Folders};
use crate::membership::{self, Membership};
use crate::obstacle::Obstacle;
use crate::shared::{Assigned, Shared};
use crate::{diagnosis, key, network, site_slurm};

/// How long Slurm may lack the node after slurmd's start before that is reported as a problem.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(15);
/// At a reconfigure slurmd replaces itself with a new process, and for a moment there may be none.
const RECONFIGURE_GRACE: Duration = Duration::from_secs(1);

pub struct Node {
    pub member: Membership,
    /// The assignment whose key and files are in place.
    applied: Option<Arc<Assigned>>,
    /// Set when slurmd runs with a key, a name, an address or files that are out of date.
    is_outdated: bool,
    /// When slurmd was started to register, until the controller says that Slurm has the node.
    unconfirmed_since: Option<Instant>,
    /// Why slurmd has last ended in that time.
    failure: Option<String>,
    folders: Folders,
}

impl Node {
    /// A node that an earlier agent has started.
    pub fn already_started(member: Membership) -> Self {
        Self {
            member,
            applied: None,
            is_outdated: false,
            unconfirmed_since: None,
            failure: None,
            folders: Folders::default(),
        }
    }

    pub async fn start(member: Membership, assigned: &Assigned, shared: &Shared) -> Result<Self, Obstacle> {
        let mut node = Self::already_started(member.clone());
        node.register(member, assigned, shared).await?;
        Ok(node)
    }

    pub fn is_confirmed(&self) -> bool {
        self.unconfirmed_since.is_none()
    }

    /// `assigned` is `None` if this agent has not reached the controller yet.
    pub async fn supervise(&mut self, assigned: Option<Arc<Assigned>>, shared: &Shared) -> Result<(), Obstacle> {
        let Some(assigned) = assigned else { return self.keep_daemons_running().await };
        // An assignment that cannot be followed must not leave the node's jobs without their daemons.
        let followed = self.follow(&assigned, shared).await;
        let kept_running = self.keep_daemons_running().await;
        followed?;
        self.await_confirmation(&assigned, shared).await.and(kept_running)
    }

    async fn follow(&mut self, assigned: &Arc<Assigned>, shared: &Shared) -> Result<(), Obstacle> {
        if !self.applied.as_ref().is_some_and(|applied| Arc::ptr_eq(applied, assigned)) {
            network::set_own_names(assigned)?;
            // A live slurmd does not look the controller up again.
            self.is_outdated |=
                assigned.name != self.member.node || assigned.route.controller != self.member.controller;
            // Slurm ends the jobs that finished under the old key only when the node registers again.
            self.is_outdated |= key::install(assigned).await?;
            if let Some(site) = &assigned.settings.site_slurm {
                self.is_outdated |= site_slurm::install(site).await?;
            }
            self.applied = Some(assigned.clone());
        }
        if self.is_outdated || shared.orders.borrow().must_register {
            // slurmd gets its configuration from slurmctld, so it is not stopped while that is away.
            diagnosis::check_slurmctld_port(assigned).await?;
            folders::make(&assigned.settings.slurmd_paths, &assigned.name)?;
            self.register(self.member.reassigned(assigned), assigned, shared).await?;
        }
        Ok(())
    }

    /// Starts slurmd anew, since a live one does not register again.
    async fn register(&mut self, member: Membership, assigned: &Assigned, shared: &Shared) -> Result<(), Obstacle> {
        let slurmd = member.slurmd();
        slurmd.stop().await?;
        // Saved first, so that `leave` and the next agent know of every node that slurmd may have made.
        member.save()?;
        self.member = member;
        if membership::is_leaving() {
            return Ok(());
        }
        if let Err(error) = slurmd.start().await {
            return Err(diagnosis::known_cause(assigned, shared).await.unwrap_or(error.into()));
        }
        self.is_outdated = false;
        self.unconfirmed_since.get_or_insert_with(Instant::now);
        shared.update_orders(|orders| orders.must_register = false);
        Ok(())
    }

    async fn keep_daemons_running(&mut self) -> Result<(), Obstacle> {
        key::keep_usable().await?;
        let slurmd = self.member.slurmd();
        if self.folders.follow(&self.member.node)? {
            slurmd.stop().await?;
        }
        if !slurmd.is_running() {
            sleep(RECONFIGURE_GRACE).await;
            if !slurmd.is_running() && !membership::is_leaving() {
                if !self.is_confirmed() {
                    self.failure = Some(diagnosis::why_it_ended(&slurmd).await);
                }
                slurmd.start().await?;
            }
        }
        Ok(())
    }

    async fn await_confirmation(&mut self, assigned: &Assigned, shared: &Shared) -> Result<(), Obstacle> {
        let Some(since) = self.unconfirmed_since else { return Ok(()) };
        let orders = shared.orders.borrow().clone();
        if orders.is_registered {
            tracing::info!("joined as {} with {}", self.member.node, self.member.shape.summary());
            self.unconfirmed_since = None;
            self.failure = None;
            return Ok(());
        }
        // Without the controller there is no telling whether Slurm has the node.
        let is_overdue = orders.is_connected && since.elapsed() > REGISTRATION_TIMEOUT;
        if self.failure.is_none() && !is_overdue {
            return Ok(());
        }
        if let Some(cause) = diagnosis::known_cause(assigned, shared).await {
            return Err(cause);
        }
        let no_error = "it runs and has logged no error, as when the cluster has reached MaxNodeCount";
        let complaint = self.failure.clone().or_else(|| self.member.slurmd().last_complaint());
        Err(Obstacle::NotRegistered(complaint.unwrap_or_else(|| no_error.to_owned())))
    }
}
