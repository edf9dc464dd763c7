//! Puts a new setup in force: checks it, switches to it, watches Slurm take it, and otherwise switches back.
//!
//! The loop stands still meanwhile. A setup is accepted last, so an agent that dies on the way starts from the old one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, bail};
use oneburst_appliance::{Mark, NodeTag, process};
use oneburst_cluster::PoolName;
use oneburst_onegate as onegate;
use oneburst_slurm::{Node, NodeName, Slurm};
use tokio::time::{Instant, sleep};

use super::{Agent, start_keeper};
use crate::config::request::{self, Outcome, Request, Verdict};
use crate::config::written::Written;
use crate::config::{Review, Setup, SetupError, check};
use crate::time::Time;

/// After this, a change at boot goes ahead without Slurm, which it may be meant to mend.
const SLURM_PATIENCE: Duration = Duration::from_secs(30);
const RETRY_FIRST_SETUP: Duration = Duration::from_secs(10);
/// The first start of a database is slow.
const SERVICES_LIMIT: Duration = Duration::from_secs(200);
const WORKER_LIMIT: Duration = Duration::from_secs(30);
const GLANCE_EVERY: Duration = Duration::from_millis(200);

/// How what the administrator wrote stands to what the agent runs on.
pub enum Standing {
    InForce,
    /// It was found changed when the agent started.
    Waiting {
        since: Instant,
    },
    Rejected {
        why: String,
    },
    /// Nothing was ever accepted, so Slurm's files are left alone.
    First {
        failure: Option<(Instant, String)>,
    },
}

/// The setup that an agent starts on: the accepted one, whatever has been written since.
pub fn at_start(context: &onegate::Context, written: &Written) -> Result<(Setup, Standing), SetupError> {
    Ok(match (Setup::accepted(written), Setup::present(context)) {
        (Some(accepted), Ok(present)) if accepted == present => (accepted, Standing::InForce),
        (Some(accepted), _) => (accepted, Standing::Waiting { since: Instant::now() }),
        (None, present) => (present?, Standing::First { failure: None }),
    })
}

impl Standing {
    pub fn has_accepted(&self) -> bool {
        !matches!(self, Self::First { .. })
    }

    pub fn problem(&self) -> Option<String> {
        let advice = "Mend it, and run `oneburst config apply`";
        match self {
            Self::Rejected { why } => {
                Some(format!("the new configuration was rejected, and the last good one is in force: {why}. {advice}"))
            }
            Self::First { failure: Some((_, why)) } => Some(format!("the configuration was rejected: {why}. {advice}")),
            _ => None,
        }
    }

    fn is_due(&self, slurm_answers: bool) -> bool {
        match self {
            Self::Waiting { since } => slurm_answers || since.elapsed() > SLURM_PATIENCE,
            Self::First { failure } => failure.as_ref().is_none_or(|(at, _)| at.elapsed() > RETRY_FIRST_SETUP),
            Self::InForce | Self::Rejected { .. } => false,
        }
    }
}

impl Agent {
    /// Takes up the present setup if that is asked for or due, and says whether it was.
    pub(super) async fn reconsider(&mut self, pools: Option<&BTreeSet<PoolName>>, slurm_answers: bool) -> bool {
        if self.services.identity().is_none() || !(self.standing.is_due(slurm_answers) || request::is_waiting()) {
            return false;
        }
        let Some(pools) = pools.cloned().or_else(|| self.services.written().on_disk().pools()) else { return false };
        let request = Request::take();
        let outcome = match Setup::present(&self.context) {
            Ok(new) => self.roll_out(new, &pools).await,
            Err(error) => Outcome { verdict: Verdict::Refused, review: Review::refusing(error) },
        };
        if let Verdict::Applied { .. } = outcome.verdict {
            tracing::info!("accepted the configuration");
            outcome.review.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        }
        self.standing = match outcome.failure() {
            None => Standing::InForce,
            Some(why) if self.standing.has_accepted() => Standing::Rejected { why },
            Some(why) => Standing::First { failure: Some((Instant::now(), why)) },
        };
        if let Some(Err(error)) = request.map(|request| request.answer(&outcome)) {
            tracing::warn!("{error:#}");
        }
        true
    }

    async fn roll_out(&mut self, new: Setup, pools: &BTreeSet<PoolName>) -> Outcome {
        let old = self.standing.has_accepted().then(|| self.setup.clone());
        let review = check(&self.slurm, old.as_ref(), self.services.written(), &new, pools).await;
        let verdict = match old {
            _ if !review.errors.is_empty() => Verdict::Refused,
            Some(old) if old == new => Verdict::Unchanged,
            Some(old) => match self.switch_and_accept(new, pools).await {
                Ok(worker) => Verdict::Applied { worker: worker.map(|name| name.to_string()) },
                Err(cause) => {
                    tracing::warn!("going back to the last good configuration, because {cause:#}");
                    let trouble = self.switch(old, pools).await.err().map(|error| format!("{error:#}"));
                    Verdict::RolledBack { cause: format!("{cause:#}"), trouble }
                }
            },
            // There is nothing to go back to, and the loop starts Slurm as it always does.
            None => match new.accept() {
                Ok(()) => {
                    self.adopt(new).await;
                    Verdict::Applied { worker: None }
                }
                Err(error) => return Outcome { verdict: Verdict::Refused, review: Review::refusing(error) },
            },
        };
        Outcome { verdict, review }
    }

    async fn switch_and_accept(&mut self, new: Setup, pools: &BTreeSet<PoolName>) -> anyhow::Result<Option<NodeName>> {
        let worker = self.switch(new, pools).await?;
        self.setup.accept()?;
        Ok(worker)
    }

    /// The keeper of the site's servers reads its settings once, so it is replaced. The servers run on.
    async fn adopt(&mut self, setup: Setup) {
        if setup.config != self.setup.config {
            self.keeping.abort();
            // It must have let go of its port.
            (&mut self.keeping).await.ok();
            (self.site, self.keeping) = start_keeper(&setup.config);
        }
        self.report.cluster = setup.config.name.clone();
        self.setup = setup;
    }

    /// Returns the worker that was seen to take Slurm's new files.
    async fn switch(&mut self, setup: Setup, pools: &BTreeSet<PoolName>) -> anyhow::Result<Option<NodeName>> {
        let (witnesses, files) = (witnesses(&self.slurm).await, self.services.written().in_force().clone());
        self.adopt(setup).await;
        self.services.forget_last_start();
        let deadline = Instant::now() + SERVICES_LIMIT;
        while !self.services.tend_slurm(Some((&self.setup, pools)), &self.site).await? {
            anyhow::ensure!(Instant::now() < deadline, "the directory or the database did not start");
            process::report_alive("applying a configuration");
            sleep(GLANCE_EVERY).await;
        }
        self.slurm.ping().await.context("slurmctld does not answer")?;
        process::report_alive("applying a configuration");
        if *self.services.written().in_force() == files { Ok(None) } else { await_worker(&self.slurm, witnesses).await }
    }
}

/// Workers that are there to stay.
async fn workers(slurm: &Slurm) -> oneburst_slurm::Result<Vec<Node>> {
    let stays = |node: &Node| NodeTag::of(node).is_some() && Mark::of(node).is_none();
    Ok(slurm.nodes().await?.into_iter().filter(stays).collect())
}

fn answers(node: &Node) -> bool {
    node.slurmd_started > 0 && !(node.state.down || node.state.silent || node.state.invalid)
}

/// The workers that answer, and when their slurmd started. slurmd starts anew to take a configuration, and goes on as
/// it was if that fails, so that time tells whether it has.
async fn witnesses(slurm: &Slurm) -> BTreeMap<NodeName, u64> {
    let deadline = Instant::now() + WORKER_LIMIT / 3;
    let mut nodes = workers(slurm).await.unwrap_or_default();
    // A slurmctld that has just started has heard from none.
    while !nodes.iter().any(answers) && nodes.iter().any(|node| !node.state.down) && Instant::now() < deadline {
        sleep(GLANCE_EVERY).await;
        nodes = workers(slurm).await.unwrap_or_default();
    }
    if nodes.iter().any(|node| node.slurmd_started >= Time::now().secs()) {
        // That time is in whole seconds.
        sleep(Duration::from_secs(1)).await;
    }
    nodes.into_iter().filter(answers).map(|node| (node.name, node.slurmd_started)).collect()
}

async fn await_worker(slurm: &Slurm, witnesses: BTreeMap<NodeName, u64>) -> anyhow::Result<Option<NodeName>> {
    let deadline = Instant::now() + WORKER_LIMIT;
    loop {
        let mut nodes = workers(slurm).await.context("slurmctld has stopped answering")?;
        nodes.retain(|node| witnesses.contains_key(&node.name));
        if let Some(node) = nodes.iter().find(|node| answers(node) && node.slurmd_started != witnesses[&node.name]) {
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
