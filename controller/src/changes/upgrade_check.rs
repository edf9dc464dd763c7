//! Judges the image that `oneburst upgrade` has booted the controller on, while the upgrade can still be taken back.
//!
//! The real slurmctld does not run until the upgrade is committed, since it would convert its saved state for good.

use std::time::{Duration, Instant};

use oneburst_model::persistent_state::Answer;

use super::background::Background;
use crate::slurmctld::try_saved_state;

/// How long a service that fails at its first start gets to recover.
const SERVICES_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(Default)]
pub enum UpgradeCheck {
    /// Some service has not been tried yet.
    #[default]
    AwaitingServices,
    /// Every service has been tried, and some have failed so far.
    ServicesFailing { since: Instant },
    /// The services work, and a trial slurmctld loads a copy of the saved state.
    TryingSavedState(Background<anyhow::Result<()>>),
    /// What `oneburst upgrade` is told.
    Judged(Answer),
}

impl UpgradeCheck {
    /// Takes the next step, if it is due. `service_failures` is `None` until every service has been tried.
    pub fn step(&mut self, service_failures: Option<&[String]>) {
        *self = match (std::mem::take(self), service_failures) {
            (Self::AwaitingServices | Self::ServicesFailing { .. }, Some([])) => {
                match Background::start(try_saved_state) {
                    Ok(trial) => Self::TryingSavedState(trial),
                    Err(error) => Self::Judged(Answer::TrialFailed(format!("cannot start the trial: {error}"))),
                }
            }
            (Self::AwaitingServices, Some(_)) => Self::ServicesFailing { since: Instant::now() },
            (Self::ServicesFailing { since }, Some(failures)) if since.elapsed() > SERVICES_TIMEOUT => {
                Self::Judged(Answer::TrialFailed(failures.join("; ")))
            }
            (Self::TryingSavedState(trial), _) if trial.is_finished() => Self::Judged(match trial.join() {
                Ok(()) => Answer::TrialPassed,
                Err(error) => Answer::TrialFailed(format!("{error:#}")),
            }),
            (unchanged, _) => unchanged,
        };
    }

    /// Whether a trial slurmctld may be running. The real one must not start beside it.
    pub fn is_trying(&self) -> bool {
        matches!(self, Self::TryingSavedState(_))
    }

    /// Whether the next step is due at once.
    pub fn has_news(&self) -> bool {
        matches!(self, Self::TryingSavedState(trial) if trial.is_finished())
    }

    pub fn verdict(&self) -> Option<&Answer> {
        if let Self::Judged(answer) = self { Some(answer) } else { None }
    }
}
