//! Puts a new setup in force: checks it, switches to it, watches Slurm take it, and otherwise switches back.
//!
//! The services and slurmctld run with the [wanted](Configuration::wanted) setup, and the planner with the
//! [accepted](Configuration::accepted) one. A setup is accepted last. So one that is taken back has cost no VM, and an
//! agent that dies on the way starts from the old one.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use oneburst_model::cloud::Listing;
use oneburst_model::{PoolName, Problem};
use oneburst_onegate::Context;
use oneburst_planner::pools_named_by;

use super::background::Background;
pub use super::switch::SlurmProgress;
use super::switch::Switch;
use crate::config::{Review, RolloutReport, Setup, Verdict};
use crate::mode::Mode;
use crate::slurmctld::check_setup;

/// After this, a change goes ahead though Slurm does not answer, since it may be meant to mend that.
const SLURM_TIMEOUT: Duration = Duration::from_secs(30);
/// The longest wait for a quiet moment at which to switch.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a cluster's first setup is checked again while it is refused.
const FIRST_SETUP_RETRY: Duration = Duration::from_secs(10);

type Pools = BTreeSet<PoolName>;

/// The setup that the agent runs on, and the rollout of the next.
pub struct Configuration {
    mode: Mode,
    accepted: Rc<Setup>,
    /// False while `accepted` is only what was found at the first start. Slurm's files are then left alone.
    has_accepted: bool,
    /// When what the administrator wrote was found changed, unless a rollout has begun since.
    changed_at: Option<Instant>,
    /// When and why the last rollout failed.
    failure: Option<(Instant, String)>,
    rollout: Option<Rollout>,
}

struct Rollout {
    candidate: Rc<Setup>,
    /// The pools that the candidate names. It may make a pool of a role that was none.
    named_pools: Pools,
    /// What its check has found. It is empty until that has ended.
    review: Review,
    phase: Phase,
}

enum Phase {
    /// The candidate is being judged, and nothing has changed yet.
    Checking(Background<Review>),
    /// It has passed, and waits for a moment from which a restart of a slurmd can only be its doing.
    Settling { since: Instant },
    /// The services and Slurm are taking it up.
    Switching { pools_before: Pools, switch: Switch },
    /// That has failed for `cause`, and they are taking up the accepted setup again.
    SwitchingBack { cause: String, switch: Switch },
}

/// What the agent is to do after a step.
#[derive(Default)]
pub struct Effects {
    /// The wanted setup has changed, and slurmctld is to have these pools with it.
    pub switch_to: Option<Pools>,
    /// The rollout has ended so.
    pub report: Option<RolloutReport>,
}

impl Configuration {
    /// Starts on the accepted setup, whatever has been written since.
    pub fn load(mode: Mode, context: &Context) -> anyhow::Result<Self> {
        let (accepted, present) = (Setup::accepted()?, Setup::present(context));
        let has_accepted = accepted.is_some();
        let is_in_force = has_accepted && accepted.as_ref() == present.as_ref().ok();
        Ok(Self {
            mode,
            accepted: Rc::new(accepted.map_or(present, Ok)?),
            has_accepted,
            changed_at: (!is_in_force).then(Instant::now),
            failure: None,
            rollout: None,
        })
    }

    pub fn accepted(&self) -> &Rc<Setup> {
        &self.accepted
    }

    pub fn has_accepted(&self) -> bool {
        self.has_accepted
    }

    /// The setup that the services and slurmctld are to run with.
    pub fn wanted(&self) -> &Rc<Setup> {
        match &self.rollout {
            Some(Rollout { candidate, phase: Phase::Switching { .. }, .. }) => candidate,
            _ => &self.accepted,
        }
    }

    /// The pools that go with the accepted setup, while slurmctld is being given the candidate's.
    pub fn pools_before_switch(&self) -> Option<&Pools> {
        match &self.rollout.as_ref()?.phase {
            Phase::Switching { pools_before, .. } => Some(pools_before),
            _ => None,
        }
    }

    /// Whether a rollout is under way that changes the pools, and so may take placeholders away. Its check has gone by
    /// the reservations as they were, and Slurm purges one that has been moved onto such a placeholder since.
    pub fn may_remove_placeholders(&self) -> bool {
        let accepted = &self.accepted.config;
        let candidate = self.rollout.as_ref().map(|rollout| &rollout.candidate.config);
        candidate.is_some_and(|candidate| candidate.pools != accepted.pools || candidate.clouds != accepted.clouds)
    }

    pub fn is_rolling_out(&self) -> bool {
        self.rollout.is_some()
    }

    /// Whether what the administrator last wrote has been judged.
    pub fn is_judged(&self) -> bool {
        self.changed_at.is_none() && self.rollout.is_none()
    }

    /// Why the last rollout failed.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_ref().map(|(_, cause)| cause.as_str())
    }

    pub fn problem(&self) -> Option<Problem> {
        let what = if self.has_accepted {
            "the new configuration was rejected, and the last good one is in force"
        } else {
            "the configuration was rejected"
        };
        Some(Problem::new(format!("{what}: {}. Mend it, and run `oneburst config apply`", self.failure()?)))
    }

    /// Has the present setup rolled out, after any rollout that is under way.
    pub fn note_change(&mut self) {
        self.changed_at = Some(Instant::now());
        self.failure = None;
    }

    /// Whether a rollout is to begin though no command asks for one.
    pub fn is_due(&self, slurm_answers: bool) -> bool {
        if self.has_accepted {
            self.changed_at.is_some_and(|at| slurm_answers || at.elapsed() > SLURM_TIMEOUT)
        } else {
            self.failure.as_ref().is_none_or(|(at, _)| at.elapsed() > FIRST_SETUP_RETRY)
        }
    }

    /// Whether the check of a candidate has ended, so that the next step is due at once.
    pub fn has_news(&self) -> bool {
        matches!(&self.rollout, Some(Rollout { phase: Phase::Checking(check), .. }) if check.is_finished())
    }

    /// Whether the next step waits for a reading of Slurm.
    pub fn awaits_a_reading(&self) -> bool {
        self.rollout.as_ref().is_some_and(|rollout| match &rollout.phase {
            Phase::Checking(_) => false,
            Phase::Settling { .. } => true,
            Phase::Switching { switch, .. } | Phase::SwitchingBack { switch, .. } => switch.awaits_a_reading(),
        })
    }

    /// Begins to roll out the present setup. `pools` are those that Slurm has now.
    pub fn begin(&mut self, context: &Context, pools: &Pools, listing: Option<&Listing>) -> Effects {
        self.changed_at = None;
        match self.start_check(context, pools, listing) {
            Ok(rollout) => {
                self.rollout = Some(rollout);
                Effects::default()
            }
            Err(error) => self.end(Verdict::Refused, Review::refusing(error)),
        }
    }

    fn start_check(&self, context: &Context, pools: &Pools, listing: Option<&Listing>) -> anyhow::Result<Rollout> {
        let candidate = Setup::present(context)?;
        let named_pools = pools_named_by(&candidate.config, listing);
        let mode = self.mode;
        let old = self.has_accepted.then(|| Setup::clone(&self.accepted));
        let new = candidate.clone();
        let (pools_now, pools_after) = (pools.clone(), pools | &named_pools);
        let context = context.clone();
        let check = async move || check_setup(mode, old.as_ref(), &new, &pools_now, &pools_after, &context).await;
        let phase = Phase::Checking(Background::start(check)?);
        Ok(Rollout { candidate: Rc::new(candidate), named_pools, review: Review::default(), phase })
    }

    /// Takes the rollout's next step, if one is due. `pools` are those that Slurm has now.
    pub fn step(&mut self, slurm: &SlurmProgress, pools: &Pools) -> Effects {
        let Some(Rollout { candidate, named_pools, mut review, phase }) = self.rollout.take() else {
            return Effects::default();
        };
        let mut switch_to = None;
        let phase = match phase {
            Phase::Checking(check) if check.is_finished() => {
                review = check.join();
                if !review.errors.is_empty() {
                    return self.end(Verdict::Refused, review);
                }
                if !self.has_accepted {
                    return self.accept_first(candidate, pools | &named_pools, review);
                }
                if candidate == self.accepted {
                    return self.end(Verdict::Unchanged, review);
                }
                Phase::Settling { since: Instant::now() }
            }
            Phase::Settling { since } if slurm.is_settled() || since.elapsed() > SETTLE_TIMEOUT => {
                tracing::info!("switching to the new configuration");
                switch_to = Some(pools | &named_pools);
                Phase::Switching { pools_before: pools.clone(), switch: Switch::begin(slurm) }
            }
            Phase::Switching { pools_before, mut switch } => {
                let accept = |worker| self.accept(&candidate).map(|()| worker);
                match switch.step(slurm).map(|result| result.and_then(accept)) {
                    Poll::Pending => Phase::Switching { pools_before, switch },
                    Poll::Ready(Ok(worker)) => {
                        return self.end(Verdict::Applied { worker: worker.map(|name| name.to_string()) }, review);
                    }
                    Poll::Ready(Err(cause)) => {
                        tracing::warn!("going back to the last good configuration, because {cause}");
                        switch_to = Some(pools_before);
                        Phase::SwitchingBack { cause, switch: Switch::begin(slurm) }
                    }
                }
            }
            Phase::SwitchingBack { cause, mut switch } => match switch.step(slurm) {
                Poll::Pending => Phase::SwitchingBack { cause, switch },
                Poll::Ready(result) => return self.end(Verdict::RolledBack { cause, trouble: result.err() }, review),
            },
            waiting @ (Phase::Checking(_) | Phase::Settling { .. }) => waiting,
        };
        self.rollout = Some(Rollout { candidate, named_pools, review, phase });
        Effects { switch_to, report: None }
    }

    /// A cluster's first setup has nothing to go back to, so it is accepted before Slurm has run with it.
    fn accept_first(&mut self, candidate: Rc<Setup>, pools: Pools, review: Review) -> Effects {
        match self.accept(&candidate) {
            Ok(()) => Effects { switch_to: Some(pools), ..self.end(Verdict::Applied { worker: None }, review) },
            Err(error) => self.end(Verdict::Refused, Review::refusing(error)),
        }
    }

    fn accept(&mut self, candidate: &Rc<Setup>) -> Result<(), String> {
        candidate.accept().map_err(|error| format!("{error:#}"))?;
        self.accepted = Rc::clone(candidate);
        self.has_accepted = true;
        Ok(())
    }

    fn end(&mut self, verdict: Verdict, review: Review) -> Effects {
        if let Verdict::Applied { .. } = verdict {
            tracing::info!("accepted the configuration");
            review.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        }
        let report = RolloutReport { verdict, review };
        self.failure = report.failure().map(|cause| (Instant::now(), cause));
        Effects { switch_to: None, report: Some(report) }
    }
}
