//! How `config apply` asks the agent, which alone writes Slurm's files, and how it hears back.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use oneburst_appliance::RUN_DIR;
use oneburst_appliance::files::{self, PRIVATE};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::Review;
use crate::time::Time;

/// The agent rests for 30 s at most.
const NOTICE_LIMIT: Duration = Duration::from_secs(45);
const ANSWER_LIMIT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "result", rename_all = "snake_case")]
pub enum Verdict {
    Unchanged,
    Refused,
    Applied {
        /// The one that was seen to take Slurm's new files.
        worker: Option<String>,
    },
    RolledBack {
        cause: String,
        /// What is still wrong after that.
        trouble: Option<String>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    #[serde(flatten)]
    pub verdict: Verdict,
    #[serde(flatten)]
    pub review: Review,
}

impl Outcome {
    /// Why the setup is not in force, if it is not.
    pub fn failure(&self) -> Option<String> {
        match &self.verdict {
            Verdict::Unchanged | Verdict::Applied { .. } => None,
            Verdict::Refused => Some(self.review.errors.join("; ")),
            Verdict::RolledBack { cause, .. } => Some(cause.clone()),
        }
    }
}

/// It tells an answer from one to an earlier command that was interrupted.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Request(u32, Time);

fn path(name: &str) -> PathBuf {
    Path::new(RUN_DIR).join(format!("apply.{name}"))
}

pub fn is_waiting() -> bool {
    path("request").exists()
}

impl Request {
    pub fn take() -> Option<Self> {
        let json = std::fs::read(path("request")).ok()?;
        std::fs::remove_file(path("request")).ok()?;
        serde_json::from_slice(&json).ok()
    }

    pub fn answer(self, outcome: &Outcome) -> anyhow::Result<()> {
        Ok(files::write(path("answer"), serde_json::to_vec(&(self, outcome))?, PRIVATE).map(drop)?)
    }
}

pub async fn ask() -> anyhow::Result<Outcome> {
    let _lock = only_asker().context("is this the controller VM?")?.context("another `config apply` is under way")?;
    let (request, asked_at) = (Request(std::process::id(), Time::now()), Instant::now());
    files::write(path("request"), serde_json::to_vec(&request)?, PRIVATE)?;
    while asked_at.elapsed() < ANSWER_LIMIT {
        let json = std::fs::read(path("answer")).unwrap_or_default();
        match serde_json::from_slice::<(Request, Outcome)>(&json) {
            Ok((answered, outcome)) if answered == request => return Ok(outcome),
            _ if asked_at.elapsed() > NOTICE_LIMIT && std::fs::remove_file(path("request")).is_ok() => {
                bail!("the agent does not answer, so nothing was changed; `oneburst status` may say why")
            }
            _ => sleep(Duration::from_millis(50)).await,
        }
    }
    bail!("the agent began the change and has not said how it ended; see `oneburst status` and its log")
}

fn only_asker() -> anyhow::Result<Option<File>> {
    let lock = files::append(path("lock"), PRIVATE)?;
    match lock.try_lock() {
        Ok(()) => Ok(Some(lock)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}
