//! Puts a new setup in force: checks it, switches to it, watches Slurm take it, and otherwise switches back.
//!
//! The loop stands still meanwhile. A setup is accepted last, so an agent that dies on the way starts from the old one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use oneburst_appliance::guest::root_keys;
use oneburst_appliance::{clock, process};
use oneburst_model::PoolName;
use oneburst_model::rollout::{CHANGE_VARIABLE, Rollout};
use oneburst_onegate as onegate;
use oneburst_planner::pools_named_by;
use oneburst_services::SiteServices;
use oneburst_slurm::{Node, NodeName, Slurm};
use tokio::time::{Instant, sleep};

use super::Agent;
use super::daemons::Prerequisites;
use crate::config::file_record::FileRecord;
use crate::config::{Review, RolloutReport, Setup, SetupError, Verdict, check};
use crate::provider::Provider;
use crate::serve::socket::Request;
use crate::slurmctld::{Slurmctld, attached};

/// After this, a change at boot goes ahead without Slurm, which it may be meant to mend.
const SLURM_PATIENCE: Duration = Duration::from_secs(30);
const RETRY_FIRST_SETUP: Duration = Duration::from_secs(10);
/// The first start of a database is slow.
const SERVICES_LIMIT: Duration = Duration::from_secs(200);
const WORKER_LIMIT: Duration = Duration::from_secs(30);
const GLANCE_EVERY: Duration = Duration::from_millis(200);

/// Whether the agent runs on what the administrator last wrote.
pub enum ConfigStatus {
    InForce,
    /// The setup was found changed when the agent started.
    Pending {
        since: Instant,
    },
    Rejected {
        why: String,
    },
    /// Nothing was ever accepted, so Slurm's files are left alone.
    NoneAccepted {
        failure: Option<(Instant, String)>,
    },
}

/// The setup that an agent starts on: the accepted one, whatever has been written since.
pub fn at_start(context: &onegate::Context, record: &FileRecord) -> Result<(Setup, ConfigStatus), SetupError> {
    Ok(match (Setup::accepted(record), Setup::present(context)) {
        (Some(accepted), Ok(present)) if accepted == present => (accepted, ConfigStatus::InForce),
        (Some(accepted), _) => (accepted, ConfigStatus::Pending { since: Instant::now() }),
        (None, present) => (present?, ConfigStatus::NoneAccepted { failure: None }),
    })
}

impl ConfigStatus {
    pub fn has_accepted(&self) -> bool {
        !matches!(self, Self::NoneAccepted { .. })
    }

    pub fn problem(&self) -> Option<String> {
        let advice = "Mend it, and run `oneburst config apply`";
        match self {
            Self::Rejected { why } => {
                Some(format!("the new configuration was rejected, and the last good one is in force: {why}. {advice}"))
            }
            Self::NoneAccepted { failure: Some((_, why)) } => {
                Some(format!("the configuration was rejected: {why}. {advice}"))
            }
            _ => None,
        }
    }

    fn is_due(&self, slurm_answers: bool) -> bool {
        match self {
            Self::Pending { since } => slurm_answers || since.elapsed() > SLURM_PATIENCE,
            Self::NoneAccepted { failure } => failure.as_ref().is_none_or(|(at, _)| at.elapsed() > RETRY_FIRST_SETUP),
            Self::InForce | Self::Rejected { .. } => false,
        }
    }
}

impl<P: Provider> Agent<P> {
    /// Takes up a context that `oneburst deploy` has changed. Its tokens serve at once, and its settings once they pass.
    pub(super) fn follow_context(&mut self) {
        if self.context.refresh() {
            tracing::info!("the context has changed");
            super::lasting::install_root_keys(self.context.current());
            self.provider.configure(&self.setup.config, self.context.current());
            self.config_status = match self.config_status.has_accepted() {
                true => ConfigStatus::Pending { since: Instant::now() },
                false => ConfigStatus::NoneAccepted { failure: None },
            };
        }
    }

    /// What `oneburst deploy` is told of the context's settings. `None` until they have been judged.
    pub(super) fn rollout(&self) -> Option<Rollout> {
        let refusal = match &self.config_status {
            ConfigStatus::InForce => None,
            ConfigStatus::Rejected { why } | ConfigStatus::NoneAccepted { failure: Some((_, why)) } => {
                Some(why.clone())
            }
            ConfigStatus::Pending { .. } | ConfigStatus::NoneAccepted { failure: None } => return None,
        };
        let change = self.context.current().get(CHANGE_VARIABLE).unwrap_or_default().to_owned();
        Some(Rollout {
            change,
            refusal,
            local_keys: self.setup.local_keys(),
            overridden_keys: Some(self.setup.overridden_keys()),
            has_replaced_root_keys: root_keys::are_those_of(self.context.current(), Path::new(root_keys::DIR)),
        })
    }

    /// Takes up the present setup if that is asked for or due, and says whether it was.
    pub(super) async fn reconsider_setup(&mut self, slurm_answers: bool) -> bool {
        // On a site's own Slurm, the change may be what gives workers something to be told.
        let can_judge = self.identity.is_some() || self.slurmctld.attached().is_some();
        let Some(pools) = self.slurmctld.pools().cloned().filter(|_| can_judge) else { return false };
        let caller = self.commands.begin(Request::ApplyConfig).await;
        if caller.is_none() && !self.config_status.is_due(slurm_answers) {
            return false;
        }
        let mut report = match Setup::present(self.context.current()) {
            Ok(new) => self.roll_out(new, pools).await,
            Err(error) => RolloutReport { verdict: Verdict::Refused, review: Review::refusing(error) },
        };
        if let Verdict::Applied { .. } = report.verdict {
            tracing::info!("accepted the configuration");
            report.review.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        }
        self.config_status = match report.failure() {
            None => ConfigStatus::InForce,
            Some(why) if self.config_status.has_accepted() => ConfigStatus::Rejected { why },
            Some(why) => ConfigStatus::NoneAccepted { failure: Some((Instant::now(), why)) },
        };
        if let Slurmctld::Attached(site) = &mut self.slurmctld {
            site.attend(&self.setup).await;
            report.review.warnings.extend(site.problems().cloned());
        }
        if let Some(caller) = caller {
            caller.answer(&report).await;
        }
        true
    }

    async fn roll_out(&mut self, new: Setup, old_pools: BTreeSet<PoolName>) -> RolloutReport {
        // The new setup may make a pool of a role that was none, and give it partitions.
        let pools = &old_pools | &pools_named_by(&new.config, self.provider.latest().listing.as_ref());
        let old = self.config_status.has_accepted().then(|| self.setup.clone());
        let review = match &self.slurmctld {
            Slurmctld::Managed(managed) => {
                check(&self.slurm, old.as_ref(), managed.record(), &new, &pools, self.context.current()).await
            }
            Slurmctld::Attached(_) => attached::check(&self.setup, &new, &old_pools, self.context.current()).await,
        };
        let verdict = match old {
            _ if !review.errors.is_empty() => Verdict::Refused,
            Some(old) if old == new => Verdict::Unchanged,
            Some(old) => match self.switch_and_accept(new, pools).await {
                Ok(worker) => Verdict::Applied { worker: worker.map(|name| name.to_string()) },
                Err(cause) => {
                    tracing::warn!("going back to the last good configuration, because {cause:#}");
                    let trouble = self.switch(old, old_pools).await.err().map(|error| format!("{error:#}"));
                    Verdict::RolledBack { cause: format!("{cause:#}"), trouble }
                }
            },
            // There is nothing to go back to, and the loop starts Slurm as it always does.
            None => match self.accept_first(new, pools).await {
                Ok(()) => Verdict::Applied { worker: None },
                Err(error) => return RolloutReport { verdict: Verdict::Refused, review: Review::refusing(error) },
            },
        };
        RolloutReport { verdict, review }
    }

    async fn switch_and_accept(&mut self, new: Setup, pools: BTreeSet<PoolName>) -> anyhow::Result<Option<NodeName>> {
        let worker = self.switch(new, pools).await?;
        self.setup.accept()?;
        // Not before, or a change that is taken back would have cost idle VMs.
        self.provider.configure(&self.setup.config, self.context.current());
        Ok(worker)
    }

    async fn accept_first(&mut self, setup: Setup, pools: BTreeSet<PoolName>) -> anyhow::Result<()> {
        setup.accept()?;
        self.provider.configure(&setup.config, self.context.current());
        self.adopt(setup, pools).await
    }

    /// The site's services read their settings once, so they are replaced. The daemons that they started run on.
    async fn adopt(&mut self, setup: Setup, pools: BTreeSet<PoolName>) -> anyhow::Result<()> {
        if setup.config != self.setup.config || self.site_thread.is_none() {
            self.stop_site().await;
            let (site, thread) = SiteServices::start(&setup.config).context("cannot start the site's services")?;
            self.site = site;
            self.site_thread = Some(thread);
        }
        self.slurmctld.set_pools(pools);
        self.report.cluster = setup.config.name.clone();
        self.setup = setup;
        Ok(())
    }

    /// Returns the worker that was seen to take Slurm's new files.
    async fn switch(&mut self, setup: Setup, pools: BTreeSet<PoolName>) -> anyhow::Result<Option<NodeName>> {
        // A site's slurmctld takes the file when it is safe, and its workers follow by themselves.
        let Slurmctld::Managed(managed) = &mut self.slurmctld else {
            return self.adopt(setup, pools).await.map(|()| None);
        };
        let files = managed.record().in_force().clone();
        managed.forget_last_start();
        let answering = answering_workers(&self.slurm).await;
        self.adopt(setup, pools).await?;
        let deadline = Instant::now() + SERVICES_LIMIT;
        while self.reconcile_slurmctld().await? == Prerequisites::Awaited {
            anyhow::ensure!(Instant::now() < deadline, "the directory or the database did not start");
            process::report_alive("applying a configuration");
            sleep(GLANCE_EVERY).await;
        }
        self.slurm.ping().await.context("slurmctld does not answer")?;
        process::report_alive("applying a configuration");
        let is_same = matches!(&self.slurmctld, Slurmctld::Managed(managed) if *managed.record().in_force() == files);
        if is_same { Ok(None) } else { await_worker(&self.slurm, answering).await }
    }
}

/// Workers that are there to stay.
async fn workers(slurm: &Slurm) -> oneburst_slurm::Result<Vec<Node>> {
    let stays = |node: &Node| node.tag().is_some() && node.mark().is_none();
    Ok(slurm.nodes().await?.into_iter().filter(stays).collect())
}

fn answers(node: &Node) -> bool {
    node.slurmd_started > 0 && !(node.state.down || node.state.silent || node.state.invalid)
}

/// The workers that answer, and when their slurmd started. slurmd starts anew to take a configuration, and goes on as
/// it was if that fails, so that time tells whether it has.
async fn answering_workers(slurm: &Slurm) -> BTreeMap<NodeName, u64> {
    let deadline = Instant::now() + WORKER_LIMIT / 3;
    let mut nodes = workers(slurm).await.unwrap_or_default();
    // A slurmctld that has just started has heard from none.
    while !nodes.iter().any(answers) && nodes.iter().any(|node| !node.state.down) && Instant::now() < deadline {
        sleep(GLANCE_EVERY).await;
        nodes = workers(slurm).await.unwrap_or_default();
    }
    if nodes.iter().any(|node| node.slurmd_started >= clock::wall().secs()) {
        // That time is in whole seconds.
        sleep(Duration::from_secs(1)).await;
    }
    nodes.into_iter().filter(answers).map(|node| (node.name, node.slurmd_started)).collect()
}

async fn await_worker(slurm: &Slurm, answering: BTreeMap<NodeName, u64>) -> anyhow::Result<Option<NodeName>> {
    let deadline = Instant::now() + WORKER_LIMIT;
    loop {
        let mut nodes = workers(slurm).await.context("slurmctld has stopped answering")?;
        nodes.retain(|node| answering.contains_key(&node.name));
        if let Some(node) = nodes.iter().find(|node| answers(node) && node.slurmd_started != answering[&node.name]) {
            return Ok(Some(node.name.clone()));
        }
        let Some(Node { name, .. }) = nodes.first() else { return Ok(None) };
        if Instant::now() > deadline {
            bail!(
                "no worker took it within {} s; see {}/slurmd.log on {name}",
                WORKER_LIMIT.as_secs(),
                oneburst_appliance::LOG_DIR
            );
        }
        sleep(GLANCE_EVERY).await;
    }
}
